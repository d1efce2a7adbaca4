"""What a sampler chooses among, and how a batch's rows are shared among environments."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from jaxreplay.checks.options import last_axis
from jaxreplay.records import Index
from jaxreplay.sampling.split import Split, count_members, offset_of_member
from jaxreplay.storage.state import Store, drawable
from jaxreplay.xla import count_at_most, materialize


@dataclasses.dataclass(frozen=True)
class Candidates:
    """The transitions that may be drawn, numbered oldest first, environment after environment."""

    store: Store
    split: Split | None = None

    @functools.cached_property
    def sizes(self) -> jax.Array:
        streams = drawable(self.store)
        return (
            streams.size if self.split is None else materialize(count_members(self.split, streams))
        )

    def total(self) -> jax.Array:
        return self.sizes.sum(dtype=jnp.int32)

    def index(self, number: jax.Array, valid: jax.Array) -> Index:
        sizes = self.sizes
        ends = jnp.cumsum(sizes, dtype=jnp.int32)
        env = count_at_most(ends[:-1], number)
        return self.index_in(env, number - (ends - sizes)[env], valid)

    def index_in(self, env: jax.Array, rank: jax.Array, valid: jax.Array) -> Index:
        """Names each environment's `rank`-th candidate."""
        if self.split is not None:
            rank = materialize(offset_of_member(self.split, drawable(self.store), env, rank))
        streams, starts = self.store._streams, self.store._starts
        slot = streams.slot_at(env, rank) if starts is None else starts.slot_of(env, rank)
        return streams.index(env, slot, valid)


def share_rows(shape: tuple[int, ...], groups: int) -> tuple[jax.Array, jax.Array]:
    """Cuts the last axis into equal blocks. Returns each row's group, and its number in it."""
    row, block = jnp.arange(math.prod(shape), dtype=jnp.int32), last_axis(shape) // groups
    if groups == 1:
        return jnp.zeros_like(row), row
    return row // block % groups, row // (block * groups) * block + row % block
