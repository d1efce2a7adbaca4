"""Stores the priorities of a prioritized buffer or ring.

The stored value is the *scaled priority*, `max(abs(priority) + epsilon, floor) ** alpha`. A
transition is drawn with a probability that is proportional to its scaled priority.
"""

import jax
import jax.numpy as jnp
from flax import struct
from typing_extensions import Self

from jaxreplay.options import Prioritized, Starts
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.packing import Layout
from jaxreplay.storage.priority_tree import SumTree
from jaxreplay.storage.slots import Slots
from jaxreplay.xla import cumulative
from jaxreplay.xla.barriers import after
from jaxreplay.xla.indexing import put_largest
from jaxreplay.xla.sharding import MappedAxis

# Stored priorities are capped here, so that even 2**31 of them have a finite sum in float32.
MAX_SCALED_PRIORITY = 2.0**96


class PendingPriorities(struct.PyTreeNode):
    """Keeps the priorities of all transitions, including those that cannot be sampled yet.

    With a `Starts` option, a transition can be sampled only once the whole sequence that starts
    there has been added. Until then, its priority waits here and its leaf in the sum tree is 0. The
    priority is then copied to the tree, and also stays here.
    """

    # Every transition's scaled priority. Do not rename `masses`, because
    # users' checkpoints contain the name.
    masses: Columns
    # Whether each transition can be sampled. Only then is its priority also in the sum tree.
    eligible: Columns


class Priorities(struct.PyTreeNode):
    """The sum tree that a prioritized buffer samples from, and the state needed to update it."""

    tree: SumTree  # a position that is empty or must not be sampled always has the value 0 here
    # The priorities of all transitions, including those whose sequence is still incomplete. This is
    # None without a `Starts` option. Do not rename `gate`, because users' checkpoints contain it.
    gate: PendingPriorities | None
    largest: jax.Array  # [num_envs]: `largest.max()` is the largest priority seen so far
    # [num_envs, 3]: alpha, epsilon and floor. They are repeated for each environment so that this
    # array can be sharded like all the others.
    options: jax.Array

    @classmethod
    def empty(
        cls,
        options: Prioritized,
        num_envs: int,
        capacity_per_env: int,
        layout: Layout,
        starts: Starts | None,
    ) -> Self:
        values = options.alpha, options.epsilon, options.floor
        row = jnp.stack([jnp.asarray(value).astype(jnp.float32) for value in values])
        specs = jax.ShapeDtypeStruct((), jnp.float32), jax.ShapeDtypeStruct((), bool)
        pending = (
            PendingPriorities(
                *(Columns.empty(x, num_envs, capacity_per_env, layout) for x in specs)
            )
            if starts
            else None
        )
        return cls(
            tree=SumTree.empty(num_envs, capacity_per_env, layout),
            gate=pending,
            largest=jnp.ones(num_envs, jnp.float32),
            options=jnp.tile(row, (num_envs, 1)),
        )

    def add(
        self,
        new: Slots,
        priority: jax.Array | None,
        shard_axis: MappedAxis,
        leaving: Slots | None = None,
        completed: Slots | None = None,
    ) -> Self:
        """Sets the priorities at the slots `new`, by default to the largest, and zeroes `leaving`.

        With a `Starts` option, a priority enters the sum tree only once its whole sequence has been
        added. `completed` has the slots for which that has just happened.
        """
        largest, pending, default = self.largest, self.gate, self.largest.max()
        if priority is None:
            priority = jnp.broadcast_to(default, new.slot.shape)
        else:
            # A NaN or infinite priority is replaced by the largest priority seen before its step.
            finite = jnp.isfinite(priority)
            seen = cumulative.largest(_largest_of(priority, new.used & finite, shard_axis, axis=1))
            fallback = cumulative.previous(jnp.maximum(seen, default), default)
            priority = jnp.where(finite, priority, fallback[:, None])
            largest = jnp.maximum(largest, seen[-1])
        to_set, scaled_priority = new, self._scale(priority)
        if pending is not None:
            assert leaving is not None and completed is not None
            # `after` delays the writes to `pending` until `self.tree.top` is ready. The previous
            # update read `pending` to compute `tree.top`, so that read is then finished. Otherwise
            # XLA would copy `pending` to keep the old values for the read.
            new, left = after((new, leaving), self.tree.top)
            scaled_priorities = pending.masses.write(new, scaled_priority)
            eligible = pending.eligible.write(left, jnp.zeros_like(left.used))
            pending = PendingPriorities(
                scaled_priorities, eligible.write(completed, completed.used)
            )
            to_set, scaled_priority = (
                completed,
                scaled_priorities.read(completed.envs, completed.slot),
            )
        if leaving is not None:
            nothing = jnp.zeros(leaving.slot.shape, jnp.float32)
            both = (to_set, scaled_priority), (leaving, nothing)
            to_set, scaled_priority = jax.tree.map(lambda *x: jnp.concatenate(x), *both)
        # `distinct=True` is faster, but needs each position to appear only once. With a `Starts`
        # option (`pending` is not None), a position can be in both `leaving` and `completed`.
        tree = self.tree.set(to_set, scaled_priority, distinct=pending is None)
        return self.replace(tree=tree, gate=pending, largest=largest)

    def update(self, at: Slots, priority: jax.Array, shard_axis: MappedAxis) -> Self:
        """Sets the priorities at the positions `at`. A repeated position gets its largest value."""
        largest = jnp.maximum(self.largest, _largest_of(priority, at.used, shard_axis))
        scaled_priority, pending = self._scale(priority), self.gate
        if pending is not None:
            # `after` delays this write until the previous update, which ends by computing
            # `tree.top`, has finished reading `pending`. Otherwise XLA would copy `pending`.
            address = after(pending.masses.write_address(at), self.tree.top)
            scaled_priorities = pending.masses.replace(
                items=put_largest(pending.masses.items, address, scaled_priority)
            )
            at = at._replace(used=at.used & pending.eligible.read(at.envs, at.slot))
            pending = pending.replace(masses=scaled_priorities)
        return self.replace(tree=self.tree.set(at, scaled_priority), gate=pending, largest=largest)

    def scaled_priorities(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        """Returns the scaled priorities, even for transitions not yet ready to sample."""
        return self.gate.masses.read(env, slot) if self.gate else self.tree.get(env, slot)

    def priority_of(self, scaled_priority: jax.Array) -> jax.Array:
        """Converts a scaled priority back to the priority.

        The sign cannot be recovered, and neither can a priority that was clipped to a lower or
        upper limit. If alpha is 0, all stored values are equal, and the result is 1.
        """
        alpha, epsilon, _ = self.options[0]
        priority = jnp.where(alpha > 0, scaled_priority ** (1 / alpha) - epsilon, 1)
        return priority.clip(0, jnp.finfo(jnp.float32).max)

    def remove(self, leaving: Slots) -> Self:
        """Sets the priorities at the positions `leaving` to 0, so that they are never sampled."""
        if (pending := self.gate) is not None:
            # `after` delays this write until the previous update, which ends by computing
            # `tree.top`, has finished reading `pending`. Otherwise XLA would copy `pending`.
            left = after(leaving, self.tree.top)
            pending = pending.replace(
                eligible=pending.eligible.write(left, jnp.zeros_like(left.used))
            )
        nothing = jnp.zeros(leaving.slot.shape, jnp.float32)
        return self.replace(tree=self.tree.set(leaving, nothing), gate=pending)

    def cleared(self) -> Self:
        tree, pending = jax.tree.map(jnp.zeros_like, (self.tree, self.gate))
        return self.replace(tree=tree, gate=pending, largest=jnp.ones_like(self.largest))

    def _scale(self, priority: jax.Array) -> jax.Array:
        alpha, epsilon, floor = self.options[0]
        scaled_priority = jnp.maximum(jnp.abs(priority) + epsilon, floor) ** alpha
        # If alpha, epsilon or floor was a traced value, `init` could not check it, and a bad value
        # can give NaN. `scaled_priority > 0` is false for NaN, so NaN becomes 0 and does not spread
        # through the sum tree.
        return jnp.where(scaled_priority > 0, jnp.minimum(scaled_priority, MAX_SCALED_PRIORITY), 0)


def _largest_of(
    priority: jax.Array, used: jax.Array, shard_axis: MappedAxis, axis: int | None = None
) -> jax.Array:
    """Returns the largest absolute priority where `used` is true, taken across all devices."""
    return shard_axis.max(jnp.where(used, jnp.abs(priority), 0).max(axis, initial=0))
