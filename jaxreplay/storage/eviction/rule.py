"""The interface between a pool and its eviction rule."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax

from jaxreplay.checks.scalars import INT32_MAX
from jaxreplay.storage.parts.score_tree import ScoreTree


class Arrivals(NamedTuple):
    """A batch of new items, as an eviction rule sees them. The arrays have the shape `[batch]`.

    A *slot* is a position in the pool, from 0 to `capacity - 1`. An item that is masked out or
    rejected has no `free_slot`, and is not `competing`.
    """

    capacity: int
    # The empty slot that the item fills, or -1. A later item of the same batch may replace it.
    free_slot: jax.Array
    competing: jax.Array  # true for an item that arrives when the pool is full
    # The item is number `seen_high * 2**32 + seen_low` of all that the pool has seen, from 1.
    seen_high: jax.Array
    seen_low: jax.Array
    key: jax.Array | None  # one PRNG key, if the rule has `needs_key`
    score: jax.Array | None  # the new items' scores, if the rule has `needs_scores`
    stored_scores: ScoreTree | None  # the scores that the pool stored before this batch


@dataclasses.dataclass(frozen=True)
class EvictionRule(abc.ABC):
    """Decides which stored item each new item replaces, once a pool is full.

    A rule has no state and writes nothing. The pool fills its empty slots by itself, and writes the
    items, scores and priorities at the slots that the rule chooses. A checkpoint records only the
    name of the rule's class, so a rule must be a direct subclass and must have no options.
    """

    needs_key: ClassVar[bool] = False
    needs_scores: ClassVar[bool] = False
    # The pool splits a larger batch, and calls `choose_slots` for one part after another.
    largest_batch: ClassVar[int] = INT32_MAX

    @abc.abstractmethod
    def choose_slots(self, new: Arrivals) -> jax.Array:
        """Returns the slot that each competing item takes, or -1 if the item is not kept.

        The result is int32, with the shape `[batch]`, and is ignored where `new.competing` is
        false. The items take their slots in order, so the last item that names a slot stays there.
        """


def rule_named(name: str) -> EvictionRule:
    """Returns the rule that a checkpoint calls `name`."""
    rules: dict[str, type] = {rule.__name__: rule for rule in EvictionRule.__subclasses__()}
    if name not in rules:
        raise ValueError(f"its pool has the unknown eviction rule {name}. Upgrade jaxreplay.")
    return rules[name]()
