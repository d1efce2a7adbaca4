import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, assert_frequencies, counting_ring
from tests.scripts import Setup, World, scripts

SIDES = jrp.validation_split(KEY, 0.4)


def test_only_the_newest_items_are_drawn_and_they_are_equally_likely():
    batch = jrp.sample(counting_ring(10), KEY, 2000, newest=2)
    items, counts = np.unique(batch.data, return_counts=True)
    assert items.tolist() == [8, 9]
    assert_frequencies(counts, [1, 1])
    assert (batch.probability == 0.5).all()
    assert (batch.weight == 1).all()


@pytest.mark.parametrize("rule", [None, jrp.Starts(2, period=2), jrp.Starts(episodes=True)])
@given(data=st.data(), count=st.sampled_from([1, 2, 3, 5, 2**40]))
@pytest.mark.slow
@pytest.mark.gate_cases(0)
def test_newest_draws_the_same_transitions_as_the_reference_model(rule, data, count):
    setup = Setup(12, 2, min_episode_length=4)
    world, buffer = World(setup), setup.buffer(starts=rule)

    def drawn(**options):
        batch = jax.device_get(jrp.sample(buffer, KEY, 256, **options))
        return set(batch.extras[batch.valid].tolist()), batch

    for events in data.draw(scripts(setup.num_envs)):
        buffer = world.play(buffer, events)
        expected = world.model.newest(count, rule and world.model.starts(rule))
        names, batch = drawn(newest=count)
        assert names == expected
        np.testing.assert_allclose(batch.probability * len(expected), batch.valid, rtol=1e-6)
    assert drawn(newest=count, per_env=True)[0] == expected
    for side in SIDES:
        assert drawn(newest=count, split=side)[0] == expected & drawn(split=side)[0]


def test_a_traced_newest_is_clipped_to_the_number_of_stored_items():
    ring = counting_ring(10, capacity=6)
    swept = jax.vmap(lambda k: jrp.sample(ring, KEY, 200, newest=k))(jnp.array([-1, 0, 3, 99]))
    seen = [set(data[valid].tolist()) for data, valid in zip(swept.data, swept.valid, strict=True)]
    assert seen == [set(), set(), {7, 8, 9}, {4, 5, 6, 7, 8, 9}]


@pytest.mark.slow
def test_sample_mixed_takes_a_separate_newest_for_each_buffer():
    rings = counting_ring(3), counting_ring(3, first=10)
    for newest, expected in [((None, 1), {0, 1, 2, 12}), (2, {1, 2, 11, 12})]:
        assert set(jrp.sample_mixed(rings, KEY, 200, newest=newest)[0].data.tolist()) == expected
    with pytest.raises(ValueError, match="one for each buffer"):
        jrp.sample_mixed(rings, KEY, 200, newest=(1,))


def test_newest_on_a_prioritized_buffer_raises_unless_uniform_is_true():
    ring = counting_ring(10, priority=PLAIN)
    assert set(jrp.sample(ring, KEY, 50, newest=1, uniform=True).data.tolist()) == {9}
    with pytest.raises(ValueError, match="pass uniform=True"):
        jrp.draw(ring, KEY, 4, newest=1)
    with pytest.raises(ValueError, match="pass uniform=True"):
        jrp.sample_mixed((counting_ring(3), ring), KEY, 4, newest=(None, 1))


def test_newest_raises_if_it_is_zero_or_not_an_integer():
    ring = counting_ring(10)
    with pytest.raises(ValueError, match="newest must be at least 1"):
        jrp.draw(ring, KEY, 4, newest=0)
    with pytest.raises(TypeError, match=r"newest must be one integer.*astype\(int\)"):
        jax.jit(lambda k: jrp.draw(ring, KEY, 4, newest=k))(2.5)
