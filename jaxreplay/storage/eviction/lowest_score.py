"""Evicting the item with the lowest score, which keeps the best items that a pool has seen."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.runtime.barriers import materialize_on_accelerator
from jaxreplay.runtime.mapped import vary_with
from jaxreplay.storage.eviction.rule import Arrivals, EvictionRule


class LowestScore(EvictionRule):
    """The rule for a pool that keeps the items with the highest scores, by evicting the lowest.

    Pass it to `init_pool` as `evict`, and pass scores to `insert`. Once the pool is full, a new
    item replaces the stored item with the lowest score, if the new score is higher. If the two
    scores are equal, the stored item stays. Scores may have any sign, and `update_scores` changes
    them.

    Example:
        >>> pool = jrp.init_pool(0, capacity=2, evict=jrp.LowestScore())
        >>> pool = jrp.insert(pool, jnp.arange(4), score=jnp.array([-5.0, -1.0, -3.0, -9.0]))
        >>> sorted(jrp.peek(pool).data.tolist())
        [1, 2]
    """

    needs_scores = True
    largest_batch = 256  # the time of `choose_slots` grows with the square of the batch size

    def choose_slots(self, new: Arrivals) -> jax.Array:
        assert new.score is not None and new.stored_scores is not None
        score, count = new.score, len(new.score)
        # A batch of n items can evict only the n lowest stored items, or items of the same batch.
        # The loop below therefore needs only those candidates, and never reads the whole pool.
        slots, scores = materialize_on_accelerator(new.stored_scores.lowest(count))
        slots = jnp.concatenate([slots, new.free_slot])
        scores = jnp.concatenate([scores, jnp.where(new.free_slot >= 0, score, jnp.inf)])
        item, candidate = (jnp.arange(n, dtype=jnp.int32) for n in (count, len(slots)))

        def next_winner(scores: jax.Array, after: jax.Array | int) -> jax.Array:
            wins = new.competing & (item > after) & (score > scores.min())
            return jnp.where(wins, item, count).min()

        def replace_lowest(state: _Contest) -> _Contest:
            # The candidates are ordered by slot, so a tie goes to the same slot in any batch.
            lowest = jnp.where(state.scores == state.scores.min(), candidate, len(slots)).min()
            scores = jnp.where(candidate == lowest, score[state.winner], state.scores)
            chosen = jnp.where(item == state.winner, slots[lowest], state.chosen)
            return _Contest(scores, chosen, next_winner(scores, state.winner))

        first = _Contest(scores, jnp.full(count, -1, jnp.int32), next_winner(scores, -1))
        return jax.lax.while_loop(
            lambda state: state.winner < count, replace_lowest, vary_with(first, slots)
        ).chosen


class _Contest(NamedTuple):
    """The state of a loop that runs once for each new item that replaces another item."""

    scores: jax.Array  # the score that each candidate slot now has
    chosen: jax.Array  # the slot that each new item has taken, or -1
    winner: jax.Array  # the next new item that replaces another, or the batch size if none does
