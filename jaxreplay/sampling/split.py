"""A validation split that needs no table, and in which either side can be counted and numbered.

Each environment's stream is cut into blocks, and a hash picks one place in each block for the
smaller side. A span of 2**16 places has `blocks` of them, as equal as whole places allow.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.checks import options
from jaxreplay.sampling.bits import hashed, high_word, set_apart
from jaxreplay.storage.streams import Streams

_SPAN_BITS = 16
_SPAN = 1 << _SPAN_BITS


class Split(struct.PyTreeNode):
    """One side of a `validation_split`, for the samplers' `split`. Its fields are private."""

    _seeds: jax.Array  # uint32 [3, 2]
    _blocks: jax.Array  # uint32, at most half a span
    _is_smaller: jax.Array


def validation_split(key: jax.Array, share: Any) -> tuple[Split, Split]:
    """Returns the training side and the validation side, for the samplers' `split` option.

    A transition's side depends only on the key and on its place in its environment's stream, so
    it never changes. Each environment holds out its share to within two transitions.

    Args:
        key: One PRNG key. Keep it, or the sides, for as long as the split should last.
        share: The validation side's, in [0, 1]; rounded to a multiple of 2**-16. May be traced.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 100), jnp.arange(100))
        >>> train, validation = jrp.validation_split(jax.random.key(0), 0.25)
        >>> seen = set(jrp.sample(ring, jax.random.key(1), 500, split=train).data.tolist())
        >>> seen & set(jrp.sample(ring, jax.random.key(2), 500, split=validation).data.tolist())
        set()
    """
    return _validation_split(options.prng_key(key), options.scalar("share", share, maximum=1))


def check_split(split: Any) -> Split | None:
    if split is not None and not isinstance(split, Split):
        raise TypeError(
            f"split must be one side of `train, validation = validation_split(key, 0.1)`, got "
            f"{type(split).__name__}."
        )
    return split


def count_members(split: Split, streams: Streams) -> jax.Array:
    """How many of each environment's items are on this side."""
    cut = _Cut.of(split, streams)
    end = cut.oldest + streams.size.astype(jnp.uint32)
    return (cut.members_before(end) - cut.members_before(cut.oldest)).astype(jnp.int32)


def offset_of_member(split: Split, streams: Streams, env: jax.Array, rank: jax.Array) -> jax.Array:
    """Where in its environment this side's `rank`-th item is, counting from the oldest."""
    cut = _Cut.of(split, streams)
    number = cut.members_before(cut.oldest)[env] + rank.astype(jnp.uint32)
    cut = _Cut(split, cut.salt[env], cut.base[env], cut.oldest[env])
    return (cut.place_of(number) - cut.oldest).astype(jnp.int32)


@jax.jit
def _validation_split(key: jax.Array, share: jax.Array) -> tuple[Split, Split]:
    held_out = jnp.round(share.astype(jnp.float32).clip(0, 1) * _SPAN).astype(jnp.uint32)
    blocks, few = jnp.minimum(held_out, _SPAN - held_out), held_out <= _SPAN // 2
    seeds = jax.random.bits(set_apart(key, "split"), (3, 2), jnp.uint32)
    return Split(seeds, blocks, ~few), Split(seeds, blocks, few)


class _Cut(NamedTuple):
    """The blocks of some environments. Places count from the span that holds the oldest item."""

    split: Split
    salt: jax.Array
    base: jax.Array  # that span's first place in the whole stream, modulo 2**32
    oldest: jax.Array

    @classmethod
    def of(cls, split: Split, streams: Streams) -> "_Cut":
        # The random phase gives every item the same chance, also where blocks differ in width.
        phase, salt = (hashed(seed, streams.name_of(streams.envs)) for seed in split._seeds[:2])
        place = phase + streams.lap * streams.length + streams.tail.astype(jnp.uint32)
        return cls(split, salt, place - place % _SPAN, place % _SPAN)

    def members_before(self, place: jax.Array) -> jax.Array:
        blocks, span, within = self.split._blocks, place >> _SPAN_BITS, place % _SPAN
        block = within * blocks >> _SPAN_BITS
        picked = span * blocks + block + (self._pick(span, block) < within).astype(jnp.uint32)
        return jnp.where(self.split._is_smaller, picked, place - picked)

    def place_of(self, number: jax.Array) -> jax.Array:
        """The place of the member that has `number` members before it."""
        blocks, smaller = self.split._blocks, self.split._is_smaller
        per_span = jnp.maximum(jnp.where(smaller, blocks, _SPAN - blocks), 1)
        span, number = jnp.divmod(number, per_span)
        block = number * blocks // per_span
        pick, unpicked = self._pick(span, block), number + block
        within = jnp.where(smaller, pick, unpicked + (unpicked >= pick).astype(jnp.uint32))
        return (span << _SPAN_BITS) + within

    def _pick(self, span: jax.Array, block: jax.Array) -> jax.Array:
        """The smaller side's place within the span. With no blocks, it is past the span's end."""
        blocks = jnp.maximum(self.split._blocks, 1)
        first, end = (((b << _SPAN_BITS) + blocks - 1) // blocks for b in (block, block + 1))
        word = hashed(self.split._seeds[2], self.base + (span << _SPAN_BITS) + block + self.salt)
        return jnp.where(self.split._blocks > 0, first + high_word(word, end - first), _SPAN)
