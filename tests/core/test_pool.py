"""Tests how a pool works with the rest of the library, and the errors for wrong use."""

import pickle

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxreplay as jrp
from tests.core.pool_model import best_pool, having_seen, kept, reservoir
from tests.helpers import KEY, PLAIN, assert_frequencies, devices, epoch, over
from tests.layouts import laid_out_for
from tests.versions import shard_map


def three_items():
    pool = best_pool(3, priority=PLAIN)
    return jrp.insert(pool, [1, 2, 3, 4], score=[0, 5, -1, 7], priority=[1, 2, 9, 5])


def test_sampling_follows_priorities_and_not_scores():
    pool = three_items()
    assert_frequencies(np.bincount(jrp.sample(pool, KEY, 4000).data), [0, 1, 2, 0, 5])
    assert jrp.size(pool) == 3 and jrp.can_sample(pool, 3) and not jrp.can_sample(pool, 4)


@pytest.mark.slow
def test_uniform_samples_epochs_and_mixed_batches_cover_the_stored_items():
    pool = jrp.insert(reservoir(8), [1, 2, 3], KEY)
    assert_frequencies(np.bincount(jrp.sample(pool, KEY, 900).data), [0, 1, 1, 1])
    assert sorted(epoch(pool, KEY, (1, 2))[0]) == [1, 2, 3]
    batch, source = jrp.sample_mixed((pool, jrp.add(jrp.init_ring(0, 2), 9)), KEY, 16)
    assert ((batch.data == 9) == (source == 1)).all()
    empty = jrp.sample(reservoir(8), KEY, 2)
    assert not empty.valid.any() and not jrp.can_sample(reservoir(8))


@pytest.mark.slow
def test_clear_forgets_items_and_scores_and_keeps_indices_stale():
    old = jrp.peek(pool := three_items()).index
    pool = jrp.clear(pool)
    for item in range(6):
        pool = jrp.insert(pool, [item], score=[item - 20])
        assert not jrp.items(pool, old).valid.any()
    assert kept(pool) == [3, 4, 5]
    cleared = jrp.clear(having_seen(jrp.insert(reservoir(2), [0, 0], KEY), 2**40))
    assert min(kept(jrp.insert(cleared, np.arange(1000), KEY))) > 1


@pytest.mark.slow
def test_any_pytree_is_stored_and_an_integer_that_does_not_fit_is_rejected():
    example = {"pixels": np.zeros((2, 3), np.uint8), "more": (jnp.bfloat16(0), KEY)}
    items = {
        "pixels": jnp.array([1, 300, 3])[:, None, None] * jnp.ones((1, 2, 3), int),
        "more": (np.arange(3.0), jax.random.split(KEY, 3)),
    }
    pool = jax.jit(jrp.insert)(jrp.init_pool(example, 2, evict=jrp.Reservoir()), items, KEY)
    stored = jrp.peek(pool).data
    assert stored["pixels"][:, 0, 0].tolist() == [1, 3] and stored["more"][0].tolist() == [0, 2]
    assert stored["more"][1][1] == items["more"][1][2] and jrp.stats(pool).refused == 1
    assert jrp.size(jrp.insert(reservoir(2), np.zeros(0, int), KEY)) == 0


@pytest.mark.slow
def test_describe_and_printing_show_the_rule_the_scores_and_rejected_items():
    pool = jrp.insert(three_items(), [5, 6], score=[np.nan, -3])
    text = str(description := jrp.describe(pool))
    assert "Pool: 3 of 3 items" in text and "5 seen, 1 replaced, 1 dropped, 1 rejected" in text
    assert "Scores: min 0, median 5, max 7" in text and "a NaN score" in description.warnings[0]
    assert "with LowestScore(), priorities" in repr(pool)
    assert jrp.describe(best_pool(2)).warnings == jrp.describe(reservoir(2)).warnings == ()


def continued(pool, old):
    """Returns what a pool shows before and after more items, and at the earlier index `old`."""
    score = {"score": jnp.arange(30) % 11 - 4} if "LowestScore" in repr(pool) else {}
    pools = pool, jrp.insert(pool, 500 + jnp.arange(30), KEY, **score)
    return [(jrp.peek(x), jrp.sample(x, KEY, 8), jrp.items(x, old), jrp.stats(x)) for x in pools]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["cpu", "tpu"])
@pytest.mark.parametrize("make", [best_pool, reservoir])
@pytest.mark.gate_cases(0, 3)
def test_a_restored_pool_continues_like_the_original(make, layout, tmp_path):
    def fill(pool, count):
        score = {"score": np.arange(count) * 7 % 13 - 6} if make is best_pool else {}
        return jrp.insert(pool, np.arange(count), KEY, priority=np.arange(count) % 3, **score)

    def build(count):
        first = fill(make(150, priority=PLAIN), 200)
        return fill(jrp.clear(first), count), jrp.peek(first).index

    for count in 140, 200:
        jrp.save(tmp_path, saved := build(count)[0])
        with laid_out_for(layout):
            (expected, old), loaded = build(count), jrp.load(tmp_path)
        like, data = jax.eval_shape(lambda x: x, expected), flax.serialization.to_bytes(saved)
        for pool in (
            loaded,
            flax.serialization.from_bytes(like, data),
            pickle.loads(pickle.dumps(expected)),
        ):
            chex.assert_trees_all_equal(continued(pool, old), continued(expected, old))


@pytest.mark.slow
def test_vmapped_pools_and_counts_above_32_bits_are_saved(tmp_path):
    def fill(score):
        return having_seen(jrp.insert(best_pool(20), jnp.arange(30), score=score), 5 * 2**32 + 3)

    jrp.save(tmp_path, pools := jax.vmap(fill)(jax.random.normal(KEY, (2, 30))))
    chex.assert_trees_all_equal(jrp.load(tmp_path), pools)
    with pytest.raises(ValueError, match="evict is LowestScore in the checkpoint"):
        jrp.load(tmp_path, jax.vmap(lambda _: reservoir(20))(jnp.zeros(2)))


@pytest.mark.slow
def test_each_device_can_have_its_own_pool():
    def best_two(score):
        return jrp.peek(jrp.insert(best_pool(2), jnp.arange(300), score=score)).data

    score, spec = jax.random.normal(KEY, (600,)), PartitionSpec("envs")
    mapped = shard_map(best_two, mesh=over(2).mesh, in_specs=spec, out_specs=spec)
    expected = np.argsort(np.reshape(score, (2, -1)))[:, -2:]
    np.testing.assert_array_equal(np.sort(jax.jit(mapped)(score).reshape(2, 2)), np.sort(expected))
    pool = jrp.insert(reservoir(2, device=devices(2)[1]), [1], KEY)
    assert jrp.peek(pool).data.devices() == {devices(2)[1]}


@pytest.mark.parametrize(
    "call",
    [
        lambda pool, _: jrp.add(pool, 0),
        lambda pool, _: jrp.extend(pool, [0]),
        lambda pool, _: jrp.push(pool, 0),
        lambda pool, _: jrp.pop(pool),
        lambda pool, _: jrp.sample(pool, KEY, 1, uniform=True, newest=1),
        lambda pool, _: jrp.sample_sequences(pool, KEY, 1, 2),
        lambda pool, _: jrp.episodes(pool),
        lambda pool, _: jrp.plot(pool),
        lambda pool, _: jrp.resize(pool, capacity=9),
        lambda pool, index: jrp.sequences(pool, index, 2),
        lambda pool, index: jrp.shift(pool, index, 1),
        lambda pool, index: jrp.future(pool, KEY, index),
        jrp.transitions,
        jrp.locate,
    ],
)
def test_whatever_needs_an_order_in_time_raises(call):
    pool = three_items()
    with pytest.raises((TypeError, ValueError), match="order in time"):
        call(pool, jrp.peek(pool).index)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jrp.insert(reservoir(2), [1]), ValueError, "needs a PRNG key"),
        (lambda: jrp.insert(best_pool(2), [1]), ValueError, "needs a score"),
        (lambda: jrp.insert(reservoir(2), [1], KEY, score=[1]), ValueError, "has no scores"),
        (lambda: jrp.scores(reservoir(2), None), ValueError, "has no scores"),
        (lambda: jrp.insert(reservoir(2), 1, KEY), ValueError, "leading batch axis"),
        (lambda: jrp.insert(reservoir(2), [[1]], KEY), ValueError, r"items has shape \(1, 1\)"),
        (lambda: jrp.insert(reservoir(2), [1.5], KEY), TypeError, "items has dtype"),
        (lambda: jrp.insert(reservoir(2), [1], KEY, mask=True), ValueError, "mask has shape"),
        (lambda: jrp.insert(best_pool(2), [1, 2], score=1), ValueError, "one for each item"),
        (
            lambda: jrp.insert(reservoir(2), [1], KEY, priority=[1]),
            ValueError,
            r"init_pool\(\.\.\., p",
        ),
        (lambda: jrp.insert(jrp.init_ring(0, 2), [1], KEY), TypeError, "must be a Pool"),
        (lambda: jrp.init_pool(0, 2, evict=jrp.Reservoir), TypeError, "parentheses"),
        (lambda: reservoir(2, device=over(2)), ValueError, "cannot be sharded"),
        (lambda: reservoir(2**31), ValueError, r"2\*\*31 - 1"),
    ],
)
def test_wrong_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
