"""Tracks which slots of a pool hold items, and which item each slot holds.

A pool fills its slots from 0 upwards, and afterwards overwrites them in any order. It is described
as one circular array whose oldest position never moves, so every sampler can count its items as it
counts a ring's. But whether an index is stale no longer follows from the slot's position, so each
slot counts the items that have been written to it.
"""

import jax
import jax.numpy as jnp
from flax import struct
from typing_extensions import Self

from jaxreplay.records import Index
from jaxreplay.runtime.barriers import materialize_on_accelerator
from jaxreplay.runtime.indexing import put
from jaxreplay.storage.layout.platforms import Layout
from jaxreplay.storage.parts.columns import Columns
from jaxreplay.storage.parts.streams import Streams


class Occupancy(Streams):
    """The `Streams` of a pool. The generation in an item's index is `lap + writes[slot]`."""

    # uint32: how many items each slot has received since the pool was created or cleared
    writes: Columns = struct.field(kw_only=True)
    # uint32 [1]: the pool has seen `seen_high * 2**32 + seen_low` items since then.
    seen_high: jax.Array = struct.field(kw_only=True)
    seen_low: jax.Array = struct.field(kw_only=True)

    @classmethod
    def unoccupied(cls, capacity: int, layout: Layout) -> Self:
        writes = Columns.empty(jax.ShapeDtypeStruct((), jnp.uint32), 1, capacity, layout)
        high, low = (jnp.zeros(1, jnp.uint32) for _ in range(2))
        streams = Streams.empty(1, capacity, None)
        return cls(**vars(streams), writes=writes, seen_high=high, seen_low=low)

    def index(self, env: jax.Array, slot: jax.Array, valid: jax.Array) -> Index:
        return Index(env, jnp.where(valid, slot, -1), self._generation(slot, valid))

    def locate(self, index: Index) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        slot = index._slot
        occupied = (index._env == 0) & (slot >= 0) & (slot < self.size[0])
        valid = occupied & (index._lap == self._generation(slot, occupied))
        return jnp.zeros_like(slot), jnp.where(valid, slot, self.capacity_per_env), slot, valid

    def cleared(self) -> Self:
        # Later generations start above every earlier one, which keeps all earlier indices stale.
        zeroed = "size", "writes", "seen_high", "seen_low"
        zeros = jax.tree.map(jnp.zeros_like, {name: getattr(self, name) for name in zeroed})
        return self.replace(lap=self.lap + self.writes.items.max(), **zeros)

    def seen_after(self, count: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns `(seen_high, seen_low)` as they will be after `count` more items."""
        low = self.seen_low + count.astype(jnp.uint32)
        return self.seen_high + (low < self.seen_low).astype(jnp.uint32), low

    def after_insert(self, slot: jax.Array, count: jax.Array) -> Self:
        """Records that `count` items arrived, and were written to `slot` where it is not -1."""
        high, low = self.seen_after(count)
        writes = put(self.writes.items, slot, jnp.ones_like(slot, jnp.uint32), "add")
        return self.replace(
            size=self.size + jnp.minimum(count, self.capacity_per_env - self.size),
            writes=self.writes.replace(items=writes),
            seen_high=high,
            seen_low=low,
        )

    def _generation(self, slot: jax.Array, valid: jax.Array) -> jax.Array:
        writes = self.writes.read(jnp.zeros_like(slot), jnp.where(valid, slot, self.writes.slots))
        # `materialize_on_accelerator` makes the read happen once, now. Otherwise a GPU may repeat
        # it after the next insert, and copy `writes` to keep the old values.
        return materialize_on_accelerator(self.lap[0] + writes)
