"""Tracks which positions, or *slots*, of each environment's circular array hold transitions.

This environment has a capacity of 6, and stores the transitions a, b, c and d:

    slot         0    1    2    3    4    5    6
               [ c    d    .    .    a    b  | blank ]
    rank         2    3    ^         0    1
                           head      ^ tail
    generation   8    8              7    7

A new transition is written at the head, and the oldest is removed from the tail. A transition's
*rank* is its place in order of age. Its *generation* says on which pass through the array it was
written. An `Index` consists of an environment, a slot and a generation. If the slot has since been
overwritten, the generations differ, and the index is recognized as stale. A stale index could match
a newer transition only after 2**32 passes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from typing_extensions import Self

from jaxreplay.records import Index
from jaxreplay.xla import cumulative
from jaxreplay.xla.barriers import materialize_on_cpu
from jaxreplay.xla.indexing import wrap_backward, wrap_forward

# One new step can remove at most this many old transitions. The step stores up to two observations,
# and each can overwrite the `obs` of one old transition.
MAX_REMOVED_PER_STEP = 2
# A resized buffer starts at a later generation than the original, so that the original's indices
# are stale in it. Those generations lie above `RESIZED`, and at least `_PASSES_PER_RESIZE` apart.
RESIZED, _PASSES_PER_RESIZE = 2**31, 2**24


class Slots(NamedTuple):
    """Slots to write, of which those with `used=False` are skipped.

    Without `env`, the arrays are `[n, num_envs]`. Otherwise `env` has each slot's environment.
    """

    slot: jax.Array
    used: jax.Array
    env: jax.Array | None = None

    @property
    def envs(self) -> jax.Array:
        if self.env is not None:
            return self.env
        return jax.lax.broadcasted_iota(jnp.int32, self.slot.shape, 1)


class Streams(struct.PyTreeNode):
    """Says which slots hold transitions: `size` of them from `tail` on. Arrays are `[num_envs]`."""

    tail: jax.Array
    # The generation of the transition at `tail`. Earlier slots have `lap + 1`. Do not rename `lap`,
    # because users' checkpoints contain the name.
    lap: jax.Array
    size: jax.Array
    capacity_per_env: int = struct.field(pytree_node=False)
    # Each environment's number, counted across all devices. This is None if the buffer is not
    # sharded.
    names: jax.Array | None = None

    @classmethod
    def empty(cls, num_envs: int, capacity_per_env: int, first_env: jax.Array | None) -> Self:
        # `lap` counts the passes through the circular array, and an `Index` is valid only with the
        # right `lap`. Counting from 1 makes an all-zero index invalid. So a placeholder in a scan's
        # initial carry never refers to a real transition.
        lap = jnp.ones(num_envs, jnp.uint32)
        names = None if first_env is None else first_env + jnp.arange(num_envs, dtype=jnp.int32)
        return cls(
            jnp.zeros(num_envs, jnp.int32),
            lap,
            jnp.zeros(num_envs, jnp.int32),
            capacity_per_env,
            names,
        )

    @property
    def num_envs(self) -> int:
        return self.size.shape[-1]

    @property
    def envs(self) -> jax.Array:
        return jnp.arange(self.num_envs, dtype=jnp.int32)

    @property
    def first_env(self) -> jax.Array | int:
        """The number that this device's first environment has overall, or 0 if unsharded."""
        return 0 if self.names is None else self.names[0]

    @property
    def oldest_id(self) -> jax.Array:
        """A number for each environment's oldest transition, which counts up modulo 2**32.

        A transition keeps its number for as long as it is stored, and a validation split uses it.
        """
        return self.lap * self.capacity_per_env + self.tail.astype(jnp.uint32)

    def position_after(self, old: "Streams", oldest_id: np.ndarray) -> dict[str, Any]:
        """Returns a `lap` and a `tail` that give `oldest_id`, and make `old`'s indices stale."""

        def first_from(lap: int) -> Any:
            ahead = (oldest_id - lap * self.capacity_per_env % 2**32) % 2**32
            return np.divmod(ahead, self.capacity_per_env) + np.array([[lap], [0]])

        later = first_from(max(int(np.asarray(old.lap).max()), RESIZED) + _PASSES_PER_RESIZE)
        lap, tail = np.where(later[0] < 2**32 - _PASSES_PER_RESIZE, later, first_from(RESIZED + 1))
        return {"lap": lap, "tail": tail}

    def slot_at(self, env: jax.Array, rank: jax.Array) -> jax.Array:
        return wrap_forward(self.tail[env], rank, self.capacity_per_env)

    def index(self, env: jax.Array, slot: jax.Array, valid: jax.Array) -> Index:
        """Returns the `Index` of the transitions in `slot` of `env`, or of none if not `valid`."""
        tail, lap = self.tail[env], self.lap[env]
        if env.shape != slot.shape:
            # `slot` holds a sequence of steps for each entry of `env`. `materialize_on_cpu` looks
            # up `tail` and `lap` once per sequence. Otherwise XLA would look them up for every
            # step.
            tail, lap = materialize_on_cpu(tail), materialize_on_cpu(lap)
        env = jnp.broadcast_to(env, slot.shape) + self.first_env
        return Index(env, jnp.where(valid, slot, -1), lap + (slot < tail).astype(jnp.uint32))

    def locate(self, index: Index) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """Returns `(env, slot, rank, valid)` for the transitions that `index` refers to.

        `valid` is false if the index is stale. `env` and `slot` then point at a blank slot.
        """
        env, slot = index._env - self.first_env, index._slot
        tail = self.tail[env]
        rank = wrap_backward(slot, tail, self.capacity_per_env)
        valid = (
            (env >= 0)
            & (env < self.num_envs)
            & (slot >= 0)
            & (slot < self.capacity_per_env)
            & (index._lap == self.lap[env] + (slot < tail).astype(jnp.uint32))
            & (rank < self.size[env])
        )
        return jnp.where(valid, env, 0), jnp.where(valid, slot, self.capacity_per_env), rank, valid

    def is_on_another_shard(self, index: Index) -> jax.Array:
        if self.names is None:
            return jnp.zeros(index.shape, bool)
        env = index._env - self.first_env
        return (index._slot >= 0) & (index._lap != 0) & ((env < 0) | (env >= self.num_envs))

    def oldest(self, count: jax.Array, max_count: int) -> Slots:
        """Returns each environment's `count` oldest slots. `max_count` is a static bound."""
        rank = jnp.arange(min(max_count, self.capacity_per_env), dtype=jnp.int32)[:, None]
        return Slots(wrap_forward(self.tail[None], rank, self.capacity_per_env), rank < count[None])

    def last_emptied(self, max_count: int) -> Slots:
        """Returns up to `max_count` of the empty slots just before each environment's oldest."""
        back = 1 + jnp.arange(min(max_count, self.capacity_per_env), dtype=jnp.int32)[:, None]
        empty = back <= (self.capacity_per_env - self.size)[None]
        return Slots(wrap_backward(self.tail[None], back, self.capacity_per_env), empty)

    def remove_oldest(self, count: jax.Array) -> Self:
        """Removes each environment's oldest `count` transitions, without erasing their data."""
        wrapped = count >= self.capacity_per_env - self.tail
        return self.replace(
            tail=wrap_forward(self.tail, count, self.capacity_per_env),
            lap=self.lap + wrapped.astype(jnp.uint32),
            size=self.size - count,
        )

    def cleared(self) -> Self:
        return self.remove_oldest(self.size)

    def grow(self, kept: jax.Array, evicted: jax.Array | None = None) -> "Growth":
        """Chooses a position for each new step, and removes old transitions to make space.

        `kept` marks the steps to store. Its shape is `[time, num_envs]`, and `time` is at most
        `capacity_per_env`. If `evicted` is given, at least `evicted[t]` old transitions are removed
        by step t, even if there is still space.
        """
        added = cumulative.count(kept)
        removed = jnp.maximum(
            self.size[None] - self.capacity_per_env + added, 0 if evicted is None else evicted
        )
        grown = self.remove_oldest(removed[-1])
        grown = grown.replace(size=grown.size + added[-1])
        # `head` is the position just after the last new step. Counting back from `head` gives the
        # same positions as counting forward from the old end, but makes them depend on `evicted`.
        # `evicted` was read from arrays that are about to be written at these positions. The
        # dependency puts that read before the write, so XLA does not copy the arrays.
        head = wrap_forward(grown.tail, grown.size, self.capacity_per_env)
        slot = wrap_backward(head[None], cumulative.count_from(kept), self.capacity_per_env)
        return Growth(self, grown, Slots(slot, kept), added, removed)


class Growth(NamedTuple):
    """The slots before and after an add, and those of the new steps, as `[time, num_envs]`."""

    before: Streams
    grown: Streams
    new: Slots
    added_by: jax.Array  # the number of transitions added up to and including each step
    removed_by: jax.Array  # the number of transitions removed up to and including each step

    @property
    def sizes(self) -> jax.Array:
        """The number of transitions in each environment after each step."""
        return self.before.size[None] - self.removed_by + self.added_by

    @property
    def sizes_kept(self) -> jax.Array:
        """For each new step, how many transitions up to and including it remain after the write.

        Unlike `sizes`, this leaves out old transitions that later steps of the same write remove.
        """
        return self.before.size[None] - self.removed_by[-1:] + self.added_by

    @property
    def overwritten(self) -> jax.Array:
        """The number of old transitions that each environment overwrote because it was full."""
        was_full = cumulative.previous(self.sizes, self.before.size) == self.before.capacity_per_env
        return (self.new.used & was_full).sum(0, dtype=jnp.int32)

    def preceding(self, steps: jax.Array) -> Slots:
        """Returns the slot before each of the new `steps`, unless this write overwrites it."""
        capacity_per_env, later = self.before.capacity_per_env, cumulative.count_from(self.new.used)
        return Slots(
            wrap_backward(self.new.slot, 1, capacity_per_env), steps & (later < capacity_per_env)
        )
