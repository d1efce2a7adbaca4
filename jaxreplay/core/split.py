"""Splits transitions into a training side and a validation side, without storing any labels.

Each environment's transitions are numbered in order, and these numbers are called *places*. The
places are divided into short runs called *cells*. In each cell, a hash picks one place for the
smaller side of the split. This is a split with a share of one quarter:

    places    . x . . | . . . x | x . . . | . . x .         x is on the smaller side

Every cell has exactly one pick, so the number of picks before any place is the number of earlier
cells, plus at most one. A sampler can therefore count one side's transitions, and find its k-th
transition, with one division and one hash.

The smaller side's share does not have to be 1/2, 1/3, 1/4 and so on. Each *span* of 2**16 places is
divided into `round(share * 2**16)` cells, whose widths differ by at most one place.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.aliases import Key, Scalar
from jaxreplay.checks import scalars
from jaxreplay.options import Starts
from jaxreplay.storage.read import Ranked
from jaxreplay.storage.store import Store
from jaxreplay.xla.barriers import materialize
from jaxreplay.xla.jitting import jit
from jaxreplay.xla.random import hashed, high_word, set_apart

_SPAN_BITS = 16
_SPAN = 1 << _SPAN_BITS


def validation_split(key: Key, share: Scalar) -> tuple[Split, Split]:
    """Returns a random split of any buffer's transitions into a training and a validation side.

    Pass one side as `split=` to `sample`, `draw` or `draw_epoch`, to draw from that side only. A
    transition's side depends only on the key, its environment and the number of transitions that
    the environment added before it. So a transition never changes sides as the buffer fills or
    `resize` changes its capacity. In each environment, the size of the validation side is within
    two transitions of the requested share.

    An n-step return or a sequence would run on into steps of the other side, so `sample` and
    `sample_sequences` raise ValueError for those. To read several steps, make the buffer with
    `Starts(episodes=True)`. The split then holds out whole episodes, and every draw is an
    episode's first step. To read from other steps, move the draws with `shift`.

    Args:
        key: One PRNG key. The same key and share give the same split, so keep the key, or the two
            sides, for as long as you need the split.
        share: The fraction of transitions on the validation side, in [0, 1]. It is rounded to a
            multiple of 2**-16, and may be traced.

    Returns:
        The pair `(train, validation)`, each of which is a `Split`.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 100), jnp.arange(100))
        >>> train, validation = jrp.validation_split(jax.random.key(0), 0.25)
        >>> seen = set(jrp.sample(ring, jax.random.key(1), 500, split=train).data.tolist())
        >>> seen & set(jrp.sample(ring, jax.random.key(2), 500, split=validation).data.tolist())
        set()
    """
    return _make_split(scalars.prng_key(key), scalars.scalar("share", share, maximum=1))


def check_split(split: Any) -> Split | None:
    if split is not None and not isinstance(split, Split):
        raise TypeError(
            f"split must be one side of `train, validation = validation_split(key, 0.1)`, got "
            f"{type(split).__name__}. Pass split=train or split=validation."
        )
    return split


def check_stays_on_side(
    store: Store, length: int, burn_in: int, cross_episodes: bool, read: str
) -> None:
    """Raises ValueError if a read of several steps could include both sides of a split.

    `read` names the argument that asks for those steps, such as "n_step=3".
    """
    starts, steps = store._starts_option or Starts(), burn_in + length
    if steps == 1 or (starts.episodes and not cross_episodes):
        return
    # Each start owns `period` steps, which begin with its burn-in. Without `cross_episodes`, the
    # last start of an episode may be closer than the period.
    if starts.cross_episodes and burn_in <= starts.burn_in <= starts.period - length:
        return
    remedy = (
        "starts=Starts(episodes=True), so that whole episodes are held out. Every draw is then an "
        "episode's first step, so read whole episodes, or move each draw to a random step with "
        "shift"
    )
    if not store._has_episodes or cross_episodes:
        remedy = (
            f"starts=Starts({length}, burn_in={burn_in}, period={steps}, cross_episodes=True), so "
            f"that no reads overlap"
        )
    raise ValueError(
        f"{read} reads {steps} consecutive steps, but split= chooses only one of them, so the "
        f"others could be on the other side of the split. Read single steps, or make the buffer "
        f"with {remedy}."
    )


class Split(struct.PyTreeNode):
    """The training side or the validation side of a split, as returned by `validation_split`.

    Pass a `Split` as the `split` option of a sampler to draw only from that side. A `Split` is a
    small pytree that you can pass through `jit`. It has no public attributes.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, 100), jnp.arange(100))
        >>> train, validation = jrp.validation_split(jax.random.key(0), 0.25)
        >>> jrp.sample(ring, jax.random.key(1), 8, split=validation).data.shape
        (8,)
    """

    # uint32 [3, 2]: the seeds of three hashes. Seeds 0 and 1 make the split differ between
    # environments. Seed 2 picks the transitions for the smaller side of the split.
    _seeds: jax.Array
    # uint32: how many of every 2**16 transitions go to the smaller side of the split.
    _blocks: jax.Array
    _is_smaller: jax.Array


@jit()
def _make_split(key: Key, share: jax.Array) -> tuple[Split, Split]:
    """Returns the training side and the validation side. `share` is the validation fraction."""
    held_out = jnp.round(share.astype(jnp.float32).clip(0, 1) * _SPAN).astype(jnp.uint32)
    cells, few = jnp.minimum(held_out, _SPAN - held_out), held_out <= _SPAN // 2
    seeds = jax.random.bits(set_apart(key, "split"), (3, 2), jnp.uint32)
    return Split(seeds, cells, ~few), Split(seeds, cells, few)


def count_members(split: Split, ranked: Ranked) -> jax.Array:
    """Returns how many transitions in each environment belong to `split`."""
    cells = _Cells.of(split, ranked)
    end = cells.oldest + ranked.sizes.astype(jnp.uint32)
    count = cells.members_before(end) - cells.members_before(cells.oldest)
    # `materialize` computes the counts once. Otherwise XLA would redo the hashing above in every
    # operation that uses them.
    return materialize(count.astype(jnp.int32))


def rank_of_member(split: Split, ranked: Ranked, env: jax.Array, rank: jax.Array) -> jax.Array:
    """Returns the rank, among all transitions of `env`, of the `rank`-th one on this side."""
    cells = _Cells.of(split, ranked)
    members = cells.members_before(cells.oldest)[env] + rank.astype(jnp.uint32)
    cells = _Cells(split, cells.salt[env], cells.base[env], cells.oldest[env])
    return materialize((cells.place_after(members) - cells.oldest).astype(jnp.int32))


class _Cells(NamedTuple):
    """Works out which places are on each side, as the top of this file explains.

    Place 0 begins the span that holds the oldest transition.
    """

    split: Split
    salt: jax.Array  # added to the hash's input, so that each environment gets different picks
    # Adding `base` to a transition's number within this class gives a number that stays the same as
    # old transitions are removed. The hash uses it so that no transition changes sides.
    base: jax.Array
    oldest: jax.Array  # the number of the oldest transition, which is below 2**16

    @classmethod
    def of(cls, split: Split, ranked: Ranked) -> _Cells:
        env, serial = ranked.identify_oldest()
        # One transition is picked from each run of consecutive transitions, and some runs are
        # shorter than others. A transition in a short run is more likely to be picked. Shifting all
        # positions by a random amount gives every transition the same probability.
        shift, salt = (hashed(seed, env) for seed in split._seeds[:2])
        place = shift + serial
        return cls(split, salt, place - place % _SPAN, place % _SPAN)

    def members_before(self, place: jax.Array) -> jax.Array:
        """Returns how many of the positions 0 to `place - 1` are on this side of the split."""
        cells, span, within = self.split._blocks, place >> _SPAN_BITS, place % _SPAN
        cell = within * cells >> _SPAN_BITS
        picked = span * cells + cell + (self._pick(span, cell) < within).astype(jnp.uint32)
        return jnp.where(self.split._is_smaller, picked, place - picked)

    def place_after(self, members: jax.Array) -> jax.Array:
        """Returns the place of this side's transition number `members`, counting from 0."""
        cells, smaller = self.split._blocks, self.split._is_smaller
        per_span = jnp.maximum(jnp.where(smaller, cells, _SPAN - cells), 1)
        span, members = jnp.divmod(members, per_span)
        cell = members * cells // per_span
        # A cell is a run of positions. One of them, `pick`, goes to the smaller side, so the larger
        # side must skip it. `members + cell` skips the picks of the earlier cells. Add 1 if that
        # reaches this cell's pick.
        pick, unpicked = self._pick(span, cell), members + cell
        within = jnp.where(smaller, pick, unpicked + (unpicked >= pick).astype(jnp.uint32))
        return (span << _SPAN_BITS) + within

    def _pick(self, span: jax.Array, cell: jax.Array) -> jax.Array:
        """Returns the place within `span` that `cell` picks, or 2**16 if it picks none."""
        cells = jnp.maximum(self.split._blocks, 1)
        first, end = (((c << _SPAN_BITS) + cells - 1) // cells for c in (cell, cell + 1))
        word = hashed(self.split._seeds[2], self.base + (span << _SPAN_BITS) + cell + self.salt)
        return jnp.where(self.split._blocks > 0, first + high_word(word, end - first), _SPAN)
