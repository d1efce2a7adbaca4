import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, assert_frequencies, counting_ring, epoch
from tests.scripts import Setup, World, scripts


@pytest.mark.parametrize("starts", [None, jrp.Starts(2)])
@given(data=st.data())
@pytest.mark.slow
@pytest.mark.gate_cases(0)
def test_an_epoch_visits_each_transition_of_the_reference_model_once(starts, data):
    setup = Setup(14, 2, min_episode_length=3)
    world, buffer = World(setup), setup.buffer(starts=starts, priority=PLAIN)
    for events in data.draw(scripts(setup.num_envs)):
        buffer = world.play(buffer, events)
    names = sorted(world.model.starts(starts or jrp.Starts()))
    count = int(jrp.num_batches(buffer, (2, 4)))
    assert count == -(-len(names) // 4)
    batches = [jrp.transitions(buffer, jrp.draw_epoch(buffer, KEY, i, (2, 4))) for i in range(5)]
    seen = jax.tree.map(lambda *leaves: np.concatenate(leaves, 1), *batches)
    assert (seen.valid == (np.arange(20) < len(names))).all()
    assert (seen.weight == seen.valid).all()
    np.testing.assert_allclose(seen.probability * len(names), seen.valid, rtol=1e-6)
    for member in seen.extras:
        assert sorted(member[: len(names)]) == names


@pytest.mark.slow
def test_each_ensemble_member_visits_the_items_in_a_different_order():
    first, second = epoch(counting_ring(8), KEY, (2, 4))
    assert sorted(first) == sorted(second) == list(range(8))
    assert first != second


@pytest.mark.slow
def test_bootstrap_resamples_differ_between_members_but_not_between_epochs():
    ring, options = counting_ring(100), {"bootstrap": jax.random.key(7)}
    one, two = (epoch(ring, jax.random.key(seed), (2, 32), **options) for seed in range(2))
    assert one != two
    assert list(map(sorted, one)) == list(map(sorted, two))
    assert set(one[0]) != set(one[1])
    assert all(len(rows) == 100 and 53 <= len(set(rows)) <= 73 for rows in one)


@pytest.mark.slow
def test_orders_and_resamples_are_uniform_in_a_mostly_empty_ring():
    ring = counting_ring(4, capacity=1000)
    orders = jrp.items(ring, jrp.draw_epoch(ring, KEY, 0, (10_000, 4))).data
    assert_frequencies(np.unique(orders, axis=0, return_counts=True)[1], np.ones(24))
    chosen = jrp.draw_epoch(ring, KEY, 0, (10_000, 4), bootstrap=jax.random.key(1))
    resamples = np.asarray(jrp.items(ring, chosen).data)
    assert_frequencies(np.bincount(resamples @ 4 ** np.arange(4)), np.ones(256))


def test_an_epoch_loop_is_traced_only_once_as_the_buffer_fills():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def total(ring):
        def add_batch(i, total):
            return total + jrp.items(ring, jrp.draw_epoch(ring, KEY, i, 3)).data.sum()

        return jax.lax.fori_loop(0, jrp.num_batches(ring, 3), add_batch, 0)

    ring = jrp.init_ring(0, 8)
    for n in range(1, 12):
        assert total(ring) == sum(range(1, n)[-8:])
        ring = jrp.add(ring, n)


@pytest.mark.parametrize("i", [-1, 2**30, 2**31 - 1])
def test_a_traced_batch_number_out_of_range_gives_invalid_rows(i):
    ring = counting_ring(8)
    assert not jax.jit(lambda i: jrp.draw_epoch(ring, KEY, i, 4))(jnp.int32(i)).valid.any()


@pytest.mark.parametrize(
    ("i", "options", "error", "message"),
    [
        (-1, {}, ValueError, "i must be at least 0"),
        (0.5, {}, TypeError, "whole number"),
        (0, {"bootstrap": True}, TypeError, "bootstrap must be a PRNG key"),
        (0, {"split": jrp.validation_split}, TypeError, "one side"),
    ],
)
def test_draw_epoch_raises_for_invalid_arguments(i, options, error, message):
    with pytest.raises(error, match=message):
        jrp.draw_epoch(counting_ring(8), KEY, i, 4, **options)
