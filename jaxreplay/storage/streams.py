"""Which slots of each environment's ring are held, and which transitions they are."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxreplay.records import Index
from jaxreplay.storage import running, wrap
from jaxreplay.xla import materialize_on_cpu

# A step stores at most two observations, and no two transitions start at the same one.
MOST_RETIRED = 2
# In a longer window, it pays to stop XLA from locating the start again for each step.
_SHORT_WINDOW = 4


class Slots(NamedTuple):
    """Some slots of each environment: those of `slot` that `where` picks, `[some, num_envs]`."""

    slot: jax.Array
    where: jax.Array


class Position(NamedTuple):
    """Where an index points now. A dead index points at the blank slot of environment 0."""

    env: jax.Array
    slot: jax.Array
    offset: jax.Array  # 0 for the environment's oldest
    live: jax.Array


class Streams(struct.PyTreeNode):
    """Each environment holds `size` items, the oldest in slot `tail`.

    `lap` counts the tail's trips around the ring, so slot and lap name an item uniquely for
    `length * 2**32` writes.
    """

    tail: jax.Array
    lap: jax.Array
    size: jax.Array
    length: int = struct.field(pytree_node=False)
    names: jax.Array | None = None  # on a shard: the environments' numbers among all shards'

    @classmethod
    def empty(cls, num_envs: int, length: int) -> Self:
        # Laps start at 1, so that an index of zeros (a scan's first carry, say) is dead.
        lap = jnp.ones(num_envs, jnp.uint32)
        return cls(jnp.zeros(num_envs, jnp.int32), lap, jnp.zeros(num_envs, jnp.int32), length)

    @property
    def num_envs(self) -> int:
        return self.size.shape[-1]

    @property
    def envs(self) -> jax.Array:
        return jnp.arange(self.num_envs, dtype=jnp.int32)

    def name_of(self, env: jax.Array) -> jax.Array:
        return env if self.names is None else env + self.names[0]

    def is_elsewhere(self, index: Index) -> jax.Array:
        """Whether the index names an item that only another shard could know."""
        if self.names is None:
            return jnp.zeros(index.shape, bool)
        env = index._env - self.names[0]
        return (index._slot >= 0) & (index._lap != 0) & ((env < 0) | (env >= self.num_envs))

    @property
    def head(self) -> jax.Array:
        """The slot each environment writes next."""
        return wrap.forward(self.tail, self.size, self.length)

    def total(self) -> jax.Array:
        return self.size.sum(dtype=jnp.int32)

    def retire(self, count: jax.Array) -> Self:
        """Lets go of each environment's oldest `count`."""
        wrapped = count >= self.length - self.tail
        return self.replace(
            tail=wrap.forward(self.tail, count, self.length),
            lap=self.lap + wrapped.astype(jnp.uint32),
            size=self.size - count,
        )

    def cleared(self) -> Self:
        return self.retire(self.size)

    def oldest(self, count: jax.Array, most: int) -> Slots:
        """Each environment's oldest `count`, which is at most `most`."""
        offset = jnp.arange(min(most, self.length), dtype=jnp.int32)[:, None]
        return Slots(wrap.forward(self.tail[None], offset, self.length), offset < count[None])

    def emptied(self, most: int) -> Slots:
        """Up to `most` empty slots behind the tail: those whose items were retired last."""
        back = 1 + jnp.arange(min(most, self.length), dtype=jnp.int32)[:, None]
        empty = back <= (self.length - self.size)[None]
        return Slots(wrap.backward(self.tail[None], back, self.length), empty)

    def append(self, where: jax.Array, expired: jax.Array | None = None) -> "Growth":
        """Adds an item for each flag of `[time, num_envs]`, with `time` at most `length`.

        The oldest make room. By each step, at least `expired` of them have left.
        """
        added = running.count(where)
        retired = jnp.maximum(
            self.size[None] - self.length + added, 0 if expired is None else expired
        )
        after = self.retire(retired[-1])
        after = after.replace(size=after.size + added[-1])
        # From the new head, so that writes depend on whatever was read to find `expired`.
        slot = wrap.backward(after.head[None], running.remaining(where), self.length)
        return Growth(self, after, Slots(slot, where), added, retired)

    def slot_at(self, env: jax.Array, offset: jax.Array) -> jax.Array:
        return wrap.forward(self.tail[env], offset, self.length)

    def index(self, env: jax.Array, slot: jax.Array, valid: jax.Array) -> Index:
        """Names the items now in these slots; where not `valid`, the index is dead for good."""
        lap = self.lap[env] + (slot < self.tail[env]).astype(jnp.uint32)
        return Index(self.name_of(env), jnp.where(valid, slot, -1), lap)

    def window(self, at: Position, before: int, length: int) -> Position:
        """The `before` items that precede `at` and the `length` from it on, along a new axis 0."""
        steps = np.arange(-before, length, dtype=np.int32).reshape(-1, *[1] * at.env.ndim)
        ahead = jnp.where(at.live, self.size[at.env] - at.offset, -before)
        env, slot, offset, ahead = (x[None] for x in (at.env, at.slot, at.offset, ahead))
        if len(steps) > _SHORT_WINDOW:
            env, slot, offset, ahead = materialize_on_cpu(jnp.stack([env, slot, offset, ahead]))
        held = (-offset <= steps) & (ahead > steps)
        slot = wrap.forward(slot, jnp.asarray(steps % self.length), self.length)
        return Position(env, jnp.where(held, slot, self.length), offset + steps, held)

    def window_index(self, window: Position, valid: jax.Array) -> Index:
        """Like `index`, for a `window`, with one look-up for each of its columns."""
        tail, lap = (
            materialize_on_cpu(self.tail[window.env]),
            materialize_on_cpu(self.lap[window.env]),
        )
        env = jnp.broadcast_to(window.env, valid.shape)
        lap = lap + (window.slot < tail).astype(jnp.uint32)
        return Index(self.name_of(env), jnp.where(valid, window.slot, -1), lap)

    def locate(self, index: Index) -> Position:
        if self.names is not None:
            index = index.replace(_env=index._env - self.names[0])
        now = self.index(index._env, index._slot, jnp.asarray(True))
        offset = wrap.backward(index._slot, self.tail[index._env], self.length)
        live = (
            (index._env >= 0)
            & (index._env < self.num_envs)
            & (index._slot >= 0)
            & (index._slot < self.length)
            & (index._lap == now._lap)
            & (offset < self.size[index._env])
        )
        return Position(
            env=jnp.where(live, index._env, 0),
            slot=jnp.where(live, index._slot, self.length),
            offset=offset,
            live=live,
        )


class Growth(NamedTuple):
    """What a block of steps does to streams. Arrays are `[time, num_envs]`."""

    before: Streams
    after: Streams
    new: Slots
    added_by: jax.Array  # how many, up to and including each step
    retired_by: jax.Array

    @property
    def sizes(self) -> jax.Array:
        """After each step."""
        return self.before.size[None] - self.retired_by + self.added_by

    @property
    def overwritten(self) -> jax.Array:
        """How many of each environment's new items found it full."""
        was_full = running.before(self.sizes, self.before.size) == self.before.length
        return (self.new.where & was_full).sum(0, dtype=jnp.int32)

    def preceding(self, where: jax.Array) -> Slots:
        """The items that were newest when these steps came, unless the block overwrote them."""
        length, later = self.before.length, running.remaining(self.new.where)
        return Slots(wrap.backward(self.new.slot, 1, length), where & (later < length))
