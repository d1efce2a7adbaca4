"""Tests that a pool with `Reservoir` is a uniform sample of all the items that it has seen."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.core.pool_model import having_seen, kept, reservoir
from tests.helpers import KEY, assert_frequencies


@pytest.mark.parametrize(("batches", "same_key"), [(1, False), (5, False), (5, True)])
@pytest.mark.quick_cases(0)
@pytest.mark.gate_cases(1)
def test_every_pair_of_five_items_is_equally_likely(batches, same_key):
    def run(key):
        keys = jnp.stack([key] * batches) if same_key else jax.random.split(key, batches)
        xs = jnp.arange(5).reshape(batches, -1), keys
        pool, _ = jax.lax.scan(lambda pool, x: (jrp.insert(pool, *x), None), reservoir(2), xs)
        return jrp.peek(pool).data

    pairs = np.sort(jax.jit(jax.vmap(run))(jax.random.split(KEY, 20_000)))
    counts = [(pairs == [pair]).all(1).sum() for pair in itertools.combinations(range(5), 2)]
    assert sum(counts) == 20_000  # no item is ever kept twice
    assert_frequencies(counts, np.ones(10))


@pytest.mark.slow
def test_old_and_new_items_are_kept_alike_and_masked_items_do_not_count():
    pool, items = reservoir(4000), np.arange(200_000).reshape(20, -1)
    for number, batch in enumerate(items):
        pool = jrp.insert(pool, batch, jax.random.key(number), mask=batch % 2 == 0)
    stored, stats = np.array(kept(pool)), jrp.stats(pool)
    assert len(set(stored)) == 4000 and not (stored % 2).any()
    assert_frequencies(np.bincount(stored // 4000), np.ones(50))
    assert stats.overwritten + stats.evicted == 100_000 - 4000


@pytest.mark.slow
@pytest.mark.parametrize("seen", [2**31 - 2**19, 2**32 - 2**19, 3 * 2**32 + 5])
@pytest.mark.gate_cases(1)
def test_the_probability_is_right_after_billions_of_items(seen):
    capacity, batch = 2**22, 2**20
    pool = jrp.insert(reservoir(capacity), np.zeros(capacity, np.int32), KEY)
    pool = jrp.insert(having_seen(pool, seen), 1 + np.arange(batch), KEY)
    stored = np.array(jrp.peek(pool).data)
    halves = np.bincount(stored[stored > 0] > batch // 2)
    share = capacity / (seen + batch)
    assert_frequencies([*halves, batch - halves.sum()], [share / 2, share / 2, 1 - share])
    assert f"{seen + batch:,} seen" in str(jrp.describe(pool))
