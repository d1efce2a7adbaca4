"""The rules by which a full pool decides which items to keep, and the arrays that they need."""

from __future__ import annotations

import abc
import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from typing_extensions import Self

from jaxreplay.checks.scalars import INT32_MAX
from jaxreplay.records import Index
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.counters import add_with_carry
from jaxreplay.storage.packing import Layout
from jaxreplay.storage.priority_tree import Tree
from jaxreplay.storage.slots import Streams
from jaxreplay.xla.barriers import materialize_on_accelerator
from jaxreplay.xla.indexing import put
from jaxreplay.xla.random import hashed, hashed_below, scramble, set_apart
from jaxreplay.xla.sharding import vary_with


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


class Reservoir(EvictionRule):
    """The rule for a pool that keeps a uniform random sample of all the items ever inserted.

    Pass it to `init_pool` as `evict`, and pass a key to `insert`. Once the pool is full, item
    number `n` replaces a random stored item with probability `capacity / n`. After `n` items, each
    of them is therefore in the pool with that probability, however old it is. This is Algorithm R
    in Vitter, "Random sampling with a reservoir" (1985).

    Example:
        >>> pool = jrp.init_pool(0, capacity=100, evict=jrp.Reservoir())
        >>> pool = jrp.insert(pool, jnp.arange(10_000), jax.random.key(0))
        >>> 30 < int((jrp.peek(pool).data < 5000).sum()) < 70  # about half are from the first half
        True
    """

    needs_key = True

    def choose_slots(self, new: Arrivals) -> jax.Array:
        assert new.key is not None
        # An item's random numbers depend on how many items came before it, and not on its position
        # in the batch. So a user who passes the same key again does not repeat the same choices.
        counter = new.seen_low + scramble(new.seen_high)
        slot = hashed_below(set_apart(new.key, "slot"), counter, jnp.int32(new.capacity))
        # `capacity / n` can be far below 2**-32, so it is compared with 64 random bits.
        seeds = jax.random.bits(set_apart(new.key, "keep"), (2, 2), jnp.uint32)
        fraction = _as_float(hashed(seeds[0], counter), hashed(seeds[1], counter)) * 2.0**-64
        keep = fraction * _as_float(new.seen_high, new.seen_low) < float(new.capacity)
        return jnp.where(keep, slot, -1)


def _as_float(high: jax.Array, low: jax.Array) -> jax.Array:
    """Returns `high * 2**32 + low` as a float32, which has seven correct digits."""
    return high.astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)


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


class ScoreTree(Tree):
    """The scores of a pool's items, in a tree that finds the lowest ones without reading them all.

    The tree has the shape of the sum tree in `priority_tree.py`, but each node holds the minimum of
    its children. An empty slot has the score infinity, so it is never the one to be evicted.
    """

    EMPTY = math.inf

    @staticmethod
    def parents_of(sibling_groups: jax.Array) -> jax.Array:
        return sibling_groups.min(1)

    def lowest(self, count: int) -> tuple[jax.Array, jax.Array]:
        """Returns the slots and the scores of the `count` lowest leaves, ordered by slot.

        Among equal scores, a lower slot counts as lower. A tree with fewer leaves returns them all.
        The lowest `count` leaves all lie under the lowest `count` nodes of any level, so the search
        follows only those nodes down the tree.
        """
        child = np.arange(self.fan_out, dtype=np.int32)[None]
        node, values = _lowest_of(jnp.arange(len(self.top), dtype=jnp.int32), self.top, count)
        for height in reversed(range(len(self.levels))):
            children = node[:, None] * self.fan_out + child
            node, values = _lowest_of(children.ravel(), self.children(height, node).ravel(), count)
        return node, values


def _lowest_of(node: jax.Array, values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    if len(values) <= count:
        return node, values
    # `top_k` prefers earlier entries in a tie, so the nodes must stay in order for the next level.
    chosen = jnp.sort(jax.lax.top_k(-values, count)[1])
    return node[chosen], values[chosen]


def as_stored(score: jax.Array) -> jax.Array:
    """Returns scores without their gradients, and with 0.0 in place of -0.0.

    `lax.top_k` ranks -0.0 below 0.0, although the two are equal in every other comparison.
    """
    return jax.lax.stop_gradient(jnp.where(score == 0, 0, score))


class Occupancy(Streams):
    """The `Streams` of a pool. The generation in an item's index is `lap + writes[slot]`.

    A pool fills its slots from 0 upwards, and afterwards overwrites them in any order. It is
    described as one circular array whose oldest position never moves, so every sampler can count
    its items as it counts a ring's. But whether an index is stale no longer follows from the slot's
    position, so each slot counts the items that have been written to it.
    """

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
        return add_with_carry(self.seen_high, self.seen_low, count.astype(jnp.uint32))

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
