"""Tests a pool with `LowestScore` against a plain Python model."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.core.pool_model import BestItems, best_pool, kept
from tests.helpers import KEY, PLAIN
from tests.layouts import accelerator_code, laid_out_for

UNUSUAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]


def test_the_highest_negative_scores_are_kept():
    pool = jrp.insert(best_pool(2), np.arange(4), score=[-5, -1, -3, -9])
    assert sorted(kept(pool)) == [1, 2]
    assert sorted(jrp.scores(pool, jrp.peek(pool).index).tolist()) == [-3, -1]


def test_a_late_update_does_not_reach_the_item_that_replaced_its_target():
    pool = jrp.insert(best_pool(1, priority=PLAIN), [7], score=[0])
    old = jrp.draw(pool, KEY, 1)
    pool = jrp.insert(pool, [8], score=[1], priority=[5])
    pool = jrp.update_priorities(pool, old, [0.01])
    pool = jrp.update_items(jrp.update_scores(pool, old, [-9]), old, [9])
    new = jrp.peek(pool).index
    assert (jrp.priorities(pool, new), jrp.scores(pool, new), kept(pool)) == (5, 1, [8])
    assert not jrp.items(pool, old).valid and jrp.scores(pool, old) == 0


def random_scores(rng, count, level):
    """Returns scores around `level`, with many ties and some unusual values."""
    scores = (level + rng.integers(-6, 7, count)).astype(np.float32)
    return np.where(rng.random(count) < 0.1, rng.choice(UNUSUAL, count), scores).astype(np.float32)


def assert_follows_the_model(pool, batch, seed):
    rng, model, earlier = np.random.default_rng(seed), BestItems(pool.capacity), []
    rounds = max(3 * pool.capacity // batch, 8)
    for number in range(rounds):
        items, mask = number * batch + np.arange(batch), rng.random(batch) < 0.9
        score = random_scores(rng, batch, 12 * number // rounds - 6)
        pool = jrp.insert(pool, items, score=score, mask=mask)
        for item, each in zip(items[mask], score[mask], strict=True):
            model.insert(item, each)
        # The updates go through old indices too, of which some are stale and some are repeated.
        earlier.append(jrp.sample(pool, jax.random.key(number), 4))
        target, score = earlier[rng.integers(len(earlier))], random_scores(rng, 4, 0)
        pool = jrp.update_scores(pool, target.index, score)
        for item, valid, each in zip(
            *jax.device_get((target.data, target.valid)), score, strict=True
        ):
            model.update(item if valid else None, each)
        scores = np.asarray(jrp.scores(pool, jrp.peek(pool).index)).tolist()
        assert [*map(list, zip(kept(pool), scores, strict=False))] == model.entries
    assert {name: getattr(jrp.stats(pool), name) for name in model.counts} == model.counts


@pytest.mark.parametrize(
    ("capacity", "batch", "layout"),
    [
        (150, 5, "cpu"),
        (1, 3, "cpu"),
        (20, 1, "cpu"),
        (9, 40, "cpu"),
        (700, 601, "cpu"),
        (3000, 30, "cpu"),
        (1100, 20, "gpu"),
        (150, 5, "tpu"),
    ],
)
@pytest.mark.quick_cases(0)
@pytest.mark.gate_cases(3, 4)
@pytest.mark.optimized_cases(0)
def test_inserts_and_updates_match_the_model(capacity, batch, layout):
    with laid_out_for(layout):
        pool = best_pool(capacity)
    for seed in range(2):
        assert_follows_the_model(pool, batch, seed)


@pytest.mark.slow
def test_the_code_for_accelerators_matches_the_model():
    with laid_out_for("gpu"), accelerator_code():
        assert_follows_the_model(best_pool(100), 7, 0)


@pytest.mark.slow
@pytest.mark.gate
def test_a_batch_gives_exactly_the_pool_that_single_inserts_give_under_scan_and_vmap():
    rng = np.random.default_rng(0)
    score, priority = (random_scores(rng, 900, 0).reshape(3, 300) for _ in range(2))
    empty, items = best_pool(40, priority=PLAIN), jnp.arange(300)

    def insert(pool, items, score, priority):
        return jrp.insert(pool, items, score=score, priority=priority)

    def one_by_one(score, priority):
        singles = items[:, None], score[:, None], priority[:, None]
        return jax.lax.scan(lambda pool, x: (insert(pool, *x), None), empty, singles)[0]

    at_once = jax.vmap(lambda *x: insert(empty, items, *x))(score, priority)
    chex.assert_trees_all_equal(at_once, jax.vmap(one_by_one)(score, priority))


@pytest.mark.slow
def test_a_pool_works_with_jit_disabled():
    with jax.disable_jit():
        assert kept(jrp.insert(best_pool(2), np.arange(4), score=[1, 0, 3, 2])) == [3, 2]


@pytest.mark.slow
def test_gradients_flow_through_items_and_not_through_scores():
    def total(values):
        pool = jrp.init_pool(0.0, 2, evict=jrp.LowestScore())
        stored = jrp.peek(pool := jrp.insert(pool, values, score=values))
        return stored.data.sum() + jrp.scores(pool, stored.index).sum()

    assert jax.grad(total)(jnp.array([1.0, 3, 0, 2])).tolist() == [0, 1, 0, 1]
