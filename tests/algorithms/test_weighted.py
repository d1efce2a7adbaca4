import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, counting_ring
from tests.versions import needs_shards
from tests.xla.test_sharded import over

WEIGHTS = np.float32([4, 0, 1, 2, 0, 1, 9, 9, 9, 9, 9, 9])


def uneven_ring(**options):
    """Environment 0 has wrapped around and stores 3 to 8. Environment 1 stores 100 to 103."""
    items = np.arange(9)[:, None] + np.array([[0, 100]])
    ring = jrp.init_ring(0, 12, num_envs=2, **options)
    return jrp.extend(ring, items, mask=items < 104)


def shares(store, drawn):
    found = np.asarray(jrp.items(store, drawn).data)[np.asarray(drawn.valid)]
    return {k: count / found.size for k, count in collections.Counter(found.tolist()).items()}


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize("scale", [1, 1e-30, 3e37, 1e-300, 1e300])
def test_a_transition_is_drawn_in_proportion_to_its_weight(scale):
    ring, weights = uneven_ring(), np.array([[1, 0, 2, 0, 0, 3], [0, 4, 0, 0, np.nan, 7]]).T
    drawn = jrp.draw_weighted(ring, KEY, (2, 20_000), weights * scale)
    expected = {3: 0.1, 5: 0.2, 8: 0.3, 101: 0.4}
    assert shares(ring, drawn) == pytest.approx(expected, abs=0.01)
    probability = np.vectorize(expected.get)(jrp.items(ring, drawn).data)
    np.testing.assert_allclose(drawn.probability, probability, rtol=1e-5)
    assert (drawn.weight == 1).all()


def test_without_replacement_each_row_is_drawn_from_what_is_left():
    ring, keys = counting_ring(6, 12), jax.random.split(KEY, 20_000)
    drawn = jax.vmap(lambda key: jrp.draw_weighted(ring, key, 14, WEIGHTS, replace=False))(keys)
    found = np.asarray(jrp.items(ring, drawn).data)
    np.testing.assert_array_equal(drawn.valid, np.tile(np.arange(14) < 4, (20_000, 1)))
    assert (np.sort(found[:, :4]) == [0, 2, 3, 5]).all()
    assert not drawn.weight[:, 4:].any() and not drawn.probability[:, 4:].any()
    for a, b in itertools.permutations([0, 2, 3, 5], 2):
        expected = WEIGHTS[a] / 8 * WEIGHTS[b] / (8 - WEIGHTS[a])
        assert (found[:, :2] == [a, b]).all(1).mean() == pytest.approx(expected, abs=0.012)


@pytest.mark.parametrize(
    "weights", [np.exp([300.0, 700, -700, -300]), jnp.array([1e10, 3e38, 1e-37, 1e-15])]
)
def test_weights_of_very_different_sizes_keep_their_order(weights):
    ring = counting_ring(4)
    drawn = jrp.items(ring, jrp.draw_weighted(ring, KEY, 4, weights, replace=False))
    assert drawn.valid.all() and drawn.data.tolist() == [1, 0, 3, 2]
    assert shares(ring, jrp.draw_weighted(ring, KEY, 100, weights)) == {1: 1}


@pytest.mark.slow
@pytest.mark.parametrize("replace", [True, False])
def test_millions_of_weights_are_all_reached_and_zeros_never(replace):
    ring = counting_ring(2**22)
    weights = jrp.peek(ring).data % 3 == 0
    drawn = jrp.draw_weighted(ring, KEY, 60_000, weights, replace=replace)
    found = np.asarray(jrp.items(ring, drawn).data)
    assert drawn.valid.all() and not (found % 3).any()
    for bins in (found >> 19, found % 8):
        np.testing.assert_allclose(np.bincount(bins) / len(found), 1 / 8, atol=0.006)


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize("replace", [True, False])
def test_starts_are_respected_and_priorities_are_not(replace):
    ring = uneven_ring(starts=jrp.Starts(3, burn_in=1), priority=jrp.Prioritized())
    weights = jrp.peek(ring).data != 5
    drawn = jrp.draw_weighted(ring, KEY, 9000, weights, replace=replace)
    assert shares(ring, drawn) == pytest.approx(dict.fromkeys([4, 6, 101], 1 / 3), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("replace", [True, False])
def test_pools_and_empty_stores_inside_a_scan(replace):
    def insert_and_draw(pool, key):
        weights = jnp.where(jrp.peek(pool).data == 2, 1.0, jnp.array([jnp.nan, -1, jnp.inf]))
        drawn = jrp.items(pool, jrp.draw_weighted(pool, key, (), weights, replace=replace))
        return jrp.insert(pool, jrp.size(pool)[None], key), drawn

    pool = jrp.init_pool(0, 3, evict=jrp.Reservoir())
    _, drawn = jax.lax.scan(insert_and_draw, pool, jax.random.split(KEY, 4))
    assert (drawn.valid.tolist(), drawn.data[-1]) == ([False, False, False, True], 2)
    assert drawn.weight.tolist() == drawn.probability.tolist() == [0, 0, 0, 1]


@needs_shards
@pytest.mark.slow
def test_the_weights_of_a_sharded_draw_correct_for_unequal_shards():
    ring = uneven_ring(device=over(2, False))
    drawn = jrp.draw_weighted(ring, KEY, 1000, np.isin(jrp.peek(ring).data, [3, 4, 5, 100]))
    assert shares(ring, drawn).keys() == {3, 4, 5, 100}
    np.testing.assert_allclose(drawn.weight, np.repeat([1, 1 / 3], 500), rtol=1e-5)
    np.testing.assert_allclose(drawn.probability, np.repeat([1 / 6, 1 / 2], 500), rtol=1e-5)
    once = jrp.draw_weighted(ring, KEY, 4, np.isin(jrp.peek(ring).data, [3, 4, 100]), replace=False)
    assert once.weight.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(6), r"has shape \(6,\), expected \(12,\)"),
        (-WEIGHTS, "at least 0, got -4"),
        (WEIGHTS * np.nan, "finite"),
    ],
)
def test_bad_weights_raise(weights, message):
    with pytest.raises(ValueError, match=message):
        jrp.draw_weighted(counting_ring(6, 12), KEY, 2, weights)
