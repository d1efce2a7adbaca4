"""Priorities: the masses they stand for, and the largest seen so far."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.prioritized import Prioritized
from jaxreplay.shards import Across
from jaxreplay.storage import running
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.streams import Slots
from jaxreplay.storage.tree import SumTree
from jaxreplay.xla import after, put_largest

# 2**31 masses of this size still have a finite sum in float32.
MAX_MASS = 2.0**96


class Gate(struct.PyTreeNode):
    """With a rule for starts, a mass waits here until its transition is eligible."""

    masses: Columns
    eligible: Columns

    @classmethod
    def allocate(cls, num_envs: int, length: int, layout: Layout) -> Self:
        specs = jax.ShapeDtypeStruct((), jnp.float32), jax.ShapeDtypeStruct((), bool)
        return cls(*(Columns.allocate(spec, num_envs, length, layout) for spec in specs))


class Priorities(struct.PyTreeNode):
    """In the tree, a slot that may not be drawn always has mass 0."""

    tree: SumTree
    gate: Gate | None
    largest: jax.Array  # [num_envs]; the largest priority seen is their maximum
    options: jax.Array  # [num_envs, 3]: alpha, epsilon and floor, the same in every row
    across: Across = struct.field(pytree_node=False, default=Across())

    @classmethod
    def allocate(
        cls, options: Prioritized, num_envs: int, length: int, layout: Layout, gated: bool
    ) -> Self:
        values = options.alpha, options.epsilon, options.floor
        row = jnp.stack([jnp.asarray(value).astype(jnp.float32) for value in values])
        return cls(
            tree=SumTree.zeros(num_envs, length, layout),
            gate=Gate.allocate(num_envs, length, layout) if gated else None,
            largest=jnp.ones(num_envs, jnp.float32),
            options=jnp.tile(row, (num_envs, 1)),
        )

    def add(
        self,
        new: Slots,
        priority: jax.Array | None,
        leaving: Slots | None = None,
        joining: Slots | None = None,
    ) -> Self:
        """Gives a block of new items their masses, and takes them from those `leaving`.

        With a gate, it is those `joining` that enter the tree, rather than the new items. Only then
        may a slot that leaves also get a new mass.
        """
        largest, gate, default = self.largest, self.gate, self.largest.max()
        if priority is not None:
            finite = jnp.isfinite(priority)
            seen = running.largest(self._largest_of(priority, new.where & finite, axis=1))
            default = running.before(jnp.maximum(seen, default), default)
            default = jnp.where(finite, priority, default[:, None])
            largest = jnp.maximum(largest, seen[-1])
        mass = self._mass(jnp.broadcast_to(default, new.slot.shape))
        if gate is not None:
            assert leaving is not None and joining is not None
            gate, mass = self._pass_gate(gate, new, mass, leaving, joining)
            new = joining
        if leaving is not None:
            new, mass = jax.tree.map(
                lambda *both: jnp.concatenate(both),
                (new, mass),
                (leaving, jnp.zeros(leaving.slot.shape, jnp.float32)),
            )
        tree = self.tree.set(self._envs, new.slot, mass, new.where, distinct=gate is None)
        return self.replace(tree=tree, gate=gate, largest=largest)

    def update(
        self, env: jax.Array, slot: jax.Array, priority: jax.Array, where: jax.Array
    ) -> Self:
        """Sets the priorities that `where` picks. The largest duplicate wins."""
        largest = jnp.maximum(self.largest, self._largest_of(priority, where))
        mass, gate = self._mass(priority), self.gate
        if gate is not None:
            address = after(jnp.where(where, gate.masses.address(env, slot), -1), self.tree.top)
            masses = gate.masses.replace(items=put_largest(gate.masses.items, address, mass))
            gate, where = gate.replace(masses=masses), where & gate.eligible.read(env, slot)
        return self.replace(tree=self.tree.set(env, slot, mass, where), gate=gate, largest=largest)

    def remove(self, leaving: Slots) -> Self:
        nothing = jnp.zeros(leaving.slot.shape, jnp.float32)
        return self.replace(tree=self.tree.set(self._envs, leaving.slot, nothing, leaving.where))

    def cleared(self) -> Self:
        tree, gate = jax.tree.map(jnp.zeros_like, (self.tree, self.gate))
        return self.replace(tree=tree, gate=gate, largest=jnp.ones_like(self.largest))

    @property
    def _envs(self) -> jax.Array:
        return jnp.arange(len(self.largest), dtype=jnp.int32)[None]

    def _mass(self, priority: jax.Array) -> jax.Array:
        alpha, epsilon, floor = self.options[0]
        mass = jnp.maximum(jnp.abs(priority) + epsilon, floor) ** alpha
        # Traced options cannot be checked, and a NaN from them would spread through the tree.
        return jnp.where(mass > 0, jnp.minimum(mass, MAX_MASS), 0)

    def _largest_of(
        self, priority: jax.Array, where: jax.Array, axis: int | None = None
    ) -> jax.Array:
        return self.across.max(jnp.where(where, jnp.abs(priority), 0).max(axis, initial=0))

    def _pass_gate(
        self, gate: Gate, new: Slots, mass: jax.Array, leaving: Slots, joining: Slots
    ) -> tuple[Gate, jax.Array]:
        """Returns the gate after a block of steps, and the masses of those `joining`."""
        # The tree's top depends on every earlier read of the gate, so these writes follow them.
        new, leaving = after((new, leaving), self.tree.top)
        masses = gate.masses.write(new, mass)
        eligible = gate.eligible.write(leaving, jnp.zeros_like(leaving.where))
        eligible = eligible.write(joining, joining.where)
        return Gate(masses, eligible), masses.read(self._envs, joining.slot)
