"""Tests of `update_rewards`, `update_items` and `priorities`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.core.test_against_model import assert_rows_match
from tests.helpers import KEY, PLAIN, contents, counting_ring, filled, path, pick, step
from tests.layouts import LAYOUTS, laid_out_for
from tests.scripts import Setup, World, scripts
from tests.versions import enable_x64

SETUP = Setup(12, 2, min_episode_length=3, reward_shape=(2,), discount_shape=())


def test_n_step_reads_use_an_updated_reward():
    buffer = filled(path(0, 3))
    buffer = jrp.update_rewards(buffer, jrp.peek(buffer).index[1], 4)
    assert contents(buffer, n_step=3, gamma=0.5).reward.tolist() == [2, 4, 0]


@pytest.mark.parametrize("layout", LAYOUTS)
@given(data=st.data(), seed=st.integers(0, 100))
@pytest.mark.slow
@pytest.mark.gate_cases(0)
def test_rewards_and_priorities_match_the_log(layout, data, seed):
    with laid_out_for(layout):
        buffer = SETUP.buffer(priority=jrp.Prioritized(), starts=jrp.Starts(2))
    world, rng, earlier = World(SETUP), np.random.default_rng(seed), []
    model, read = world.model, {"n_step": 3, "gamma": 0.5}
    for events in data.draw(scripts(SETUP.num_envs)):
        buffer = world.play(buffer, events)
        earlier.append(jax.tree.map(lambda x: x.reshape(12, -1)[:, 0], jrp.peek(buffer)))
        old = pick(earlier[rng.integers(len(earlier))], rng.integers(0, 12, 5))
        reward, priority = rng.integers(-8, 9, (5, 2)), rng.normal(size=5) * 10
        buffer = jrp.update_rewards(buffer, old.index, reward)
        buffer = jrp.update_priorities(buffer, old.index, priority)
        model.prioritize(old.data.extras, priority)
        for name, new in zip(old.data.extras, reward, strict=True):
            if name in model.names():
                model.entries[name].reward = new.astype(np.float32)

        now = earlier[-1]
        assert_rows_match(jrp.transitions(buffer, now.index, **read), model, **read)
        expected = [model.entries[x].priority if x else 0 for x in now.data.extras.tolist()]
        np.testing.assert_allclose(jrp.priorities(buffer, now.index), expected, rtol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.quick_cases(0)
def test_update_items_matches_a_python_list(layout):
    with laid_out_for(layout):
        ring = jrp.init_ring({"name": 0, "a": jnp.zeros(3, jnp.bfloat16), "b": 0}, 5)
    log, indices, rng = [], [], np.random.default_rng(0)
    for name in range(20):
        log.append({"name": name, "a": [0, 0, 0], "b": 0})
        ring = jrp.add(ring, log[-1])
        indices.append(jrp.peek(ring).index[min(name, 4)])
        names, a, b = (
            rng.integers(0, name + 1, 4),
            rng.integers(0, 9, (4, 3)),
            rng.integers(0, 9, 4),
        )
        new = {"a": a, "b": b} if name % 2 else {"a": a}
        index = jax.tree.map(lambda *x: np.stack(x), *(indices[each] for each in names))
        ring = jrp.update_items(ring, index, new)
        for row, each in enumerate(names):
            log[each] |= {key: values[row].tolist() for key, values in new.items()}
        for key, values in jrp.peek(ring).data.items():
            assert values.tolist()[: name + 1] == [item[key] for item in log[-5:]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (PLAIN, [0, 0.5, 3, 1e20]),
        (jrp.Prioritized(alpha=0.3, epsilon=0.5), [0, 0.5, 3, 1e20]),
        (jrp.Prioritized(alpha=0.4, epsilon=0, floor=1), [1, 1, 3, 1e20]),
        (jrp.Prioritized(alpha=0), [1, 1, 1, 1]),
    ],
)
def test_priorities_read_back_and_can_be_written_again(options, expected):
    ring = counting_ring(4, priority=options)
    index = jrp.peek(ring).index
    ring = jrp.update_priorities(ring, index, [0, 0.5, -3, 1e20])
    read = jrp.priorities(ring, index)
    np.testing.assert_allclose(read, expected, rtol=1e-5, atol=1e-6)
    again = jrp.priorities(jrp.update_priorities(ring, index, read), index)
    np.testing.assert_allclose(again, read, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_update_rewards_keeps_float64_precision():
    with enable_x64():
        buffer = filled([step(0, 1, 0.1, discount=0.3)])
        buffer = jrp.update_rewards(buffer, jrp.draw(buffer, KEY, 2), [0.2, 0.7])
        batch = contents(buffer, gamma=1)
        assert (batch.reward.item(), batch.discount.item()) == (0.7, 0.3)


def test_bad_input_raises():
    buffer, ring = filled(path(0, 3)), counting_ring(3)
    index = jrp.peek(ring).index
    with pytest.raises(ValueError, match=r"reward has shape \(3, 1\), expected \(3,\)"):
        jrp.update_rewards(buffer, index, np.zeros((3, 1)))
    with pytest.raises(TypeError, match="must be a Buffer"):
        jrp.update_rewards(ring, index, np.zeros(3))
    with pytest.raises(TypeError, match="must be a Ring"):
        jrp.update_items(buffer, index, np.zeros(3))
    with pytest.raises(TypeError, match="data has dtype float64, expected int32"):
        jrp.update_items(ring, index, np.zeros(3))
    with pytest.raises(ValueError, match="no priorities to read"):
        jrp.priorities(ring, index)
