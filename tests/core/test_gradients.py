"""Gradients flow through a buffer, or an error says why they do not."""

import contextlib

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.core.test_against_model import assert_rows_match, assert_stats_match
from tests.helpers import KEY, PLAIN, over, step
from tests.layouts import LAYOUTS, accelerator_code, laid_out_for
from tests.scripts import Setup, recorded
from tests.versions import needs_shards

STEP = step(0.0, 1.0, reward=1.0, action=0.0, extras=0.0, discount=1.0)
SETUP = Setup(20, 2, min_episode_length=3, n_step=3, reward_shape=(2,), discount_shape=())
STEPS, MASK, MODEL = recorded(SETUP, seed=2, steps=30)


def read_back(field, **options):
    """Returns a function that stores its argument in `field` and samples that field again."""

    def function(value):
        buffer = jrp.add(jrp.init(STEP, 4, **options), STEP.replace(**{field: value}))
        return getattr(jrp.sample(buffer, KEY, (), gamma=1.0), field)

    return function


def rewritten_reward(reward, **options):
    buffer = jrp.add(jrp.init(STEP, 4, **options), STEP)
    buffer = jrp.update_rewards(buffer, jrp.draw(buffer, KEY, ()), reward)
    return jrp.sample(buffer, KEY, ()).reward


def filled_buffer(**options):
    return jrp.extend(SETUP.buffer(differentiable=True, **options), STEPS, mask=MASK)


def assert_matches_the_model(buffer):
    batch = jax.device_get(jrp.sample(buffer, KEY, 512, n_step=3, gamma=0.5))
    assert set(batch.extras) == MODEL.names()
    assert_rows_match(batch, MODEL, 3, 0.5)
    assert_stats_match(buffer, MODEL)


@pytest.mark.slow
def test_obs_action_and_extras_pass_gradients_by_default():
    def total(x):
        buffer = jrp.add(jrp.init(STEP, 4), STEP.replace(obs=x, action=x, extras=x, next_obs=x))
        batch = jrp.sample(buffer, KEY, ())
        return batch.obs + 2 * batch.action + 4 * batch.extras + 8 * batch.next_obs + batch.reward

    assert jax.grad(total)(3.0) == 15


@pytest.mark.parametrize("field", ["reward", "discount"])
@pytest.mark.quick_cases(0)
def test_a_stored_value_has_a_gradient_of_one(field):
    assert jax.value_and_grad(read_back(field, differentiable=True))(3.0) == (3, 1)


@pytest.mark.slow
def test_a_rewritten_reward_has_a_gradient_of_one():
    assert jax.value_and_grad(rewritten_reward)(3.0, differentiable=True) == (3, 1)


@pytest.mark.parametrize(
    "function", [read_back("reward"), read_back("discount"), rewritten_reward], ids=range(3)
)
def test_differentiating_a_reward_or_discount_raises_by_default(function):
    def in_a_scan(x):
        return jax.lax.map(function, jnp.stack([x, x])).sum()

    for each in (function, function, jax.jit(function), in_a_scan):
        with pytest.raises(TypeError, match=r"No gradient .*differentiable=True.*stop_gradient"):
            jax.eval_shape(jax.grad(each), 3.0)
    with pytest.raises(TypeError, match="differentiable=True"):
        jax.eval_shape(jax.vmap(jax.jacfwd(function)), jnp.ones(2))


@pytest.mark.slow
def test_a_reward_that_is_not_differentiated_raises_nothing():
    def stopped(x):
        return x + read_back("reward")(jax.lax.stop_gradient(x))

    def beside_another(x, reward):
        def store(buffer, both):
            return jrp.add(buffer, STEP.replace(obs=both[0], reward=both[1])), None

        buffer, _ = jax.lax.scan(store, jrp.init(STEP, 4), (x[None], reward[None]))
        return jrp.sample(buffer, KEY, ()).obs

    assert jax.grad(stopped)(3.0) == jax.grad(jax.jit(stopped))(3.0) == 1
    assert jax.grad(jax.jit(beside_another))(3.0, 2.0) == 1


def test_differentiating_a_stored_bfloat16_raises():
    half = jnp.zeros((), jnp.bfloat16)
    ring = jrp.add(jrp.init_ring({"x": half}, 2), {"x": half})
    buffer = jrp.init(STEP.replace(extras=half), 2, differentiable=True)
    index = jrp.peek(ring).index[0]
    for write in (
        lambda x: jrp.add(ring, {"x": x}),
        lambda x: jrp.update_items(ring, index, {"x": x}),
        lambda x: jrp.add(buffer, STEP.replace(extras=x)),
        lambda x: jrp.update_extras(buffer, index, x),
        lambda x: jrp.add(jrp.init(step(half, half), 2), step(x, half)),
        lambda x: jrp.insert(jrp.init_pool(half, 2, evict=jrp.Reservoir()), x[None], KEY),
    ):
        with pytest.raises(TypeError, match=r"float32 instead of bfloat16.*stop_gradient"):
            jax.eval_shape(lambda x, write=write: jax.jvp(write, (x,), (x,))[0], half)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_an_n_step_target_has_the_expected_gradient(layout):
    """Steps 0 and 1 are overwritten, and step 3 ends an episode."""
    t = np.arange(6.0)

    def target(reward, discount):
        steps = jrp.Transition(t, t, reward, t < 0, t == 3, t + 1, t, discount)
        buffer = jrp.extend(jrp.init(STEP, 4, differentiable=True), steps)
        return jrp.transitions(buffer, jrp.peek(buffer).index[0], n_step=3, gamma=0.5).target(8.0)

    with laid_out_for(layout), contextlib.nullcontext() if layout == "cpu" else accelerator_code():
        actual = jax.jit(jax.grad(target, (0, 1)))(t, np.array([1, 1, 0.5, 2, 1, 1]))
    # target = r2 + 0.5 * d2 * (r3 + 0.5 * d3 * 8)
    np.testing.assert_array_equal(actual, [[0, 0, 1, 0.25, 0, 0], [0, 0, 5.5, 1, 0, 0]])


@pytest.mark.slow
def test_gradients_flow_through_sequences_and_future_under_vmap_and_scan():
    def total(rewards):
        def store(buffer, reward):
            return jrp.add(buffer, STEP.replace(next_obs=0.0, reward=reward)), None

        empty = jrp.init(STEP, 3, priority=PLAIN, differentiable=True)
        buffer, _ = jax.lax.scan(store, empty, rewards)
        first = jrp.peek(buffer).index[0]
        final = jrp.transitions(buffer, jrp.future(buffer, KEY, first, strategy="final"))
        return (jrp.sequences(buffer, first, 2).reward ** 2).sum() - final.reward

    actual = jax.jit(jax.vmap(jax.grad(total)))(jnp.arange(8.0).reshape(2, 4))
    np.testing.assert_array_equal(actual, [[0, 2, 4, -1], [0, 10, 12, -1]])


@pytest.mark.slow
def test_a_differentiable_buffer_matches_the_model():
    assert_matches_the_model(filled_buffer())
    assert "differentiable rewards" in str(filled_buffer())


@pytest.mark.slow
@needs_shards
def test_a_sharded_differentiable_buffer_matches_the_model():
    assert_matches_the_model(filled_buffer(device=over(2)))


@pytest.mark.slow
def test_load_keeps_differentiable_unless_like_overrides_it(tmp_path):
    jrp.save(tmp_path / "with", filled_buffer())
    jrp.save(tmp_path / "without", jrp.load(tmp_path / "with", like=SETUP.buffer()))
    assert "differentiable" not in str(jrp.load(tmp_path / "without"))
    with laid_out_for("tpu"):
        for_a_tpu = SETUP.buffer(differentiable=True)
    for loaded in (
        jrp.load(tmp_path / "with"),
        jrp.load(tmp_path / "without", like=filled_buffer()),
        flax.serialization.from_bytes(for_a_tpu, flax.serialization.to_bytes(filled_buffer())),
    ):
        assert "differentiable" in str(loaded)
        chex.assert_trees_all_equal(jrp.peek(loaded), jrp.peek(filled_buffer()))
    with pytest.raises(ValueError, match="other options"):
        flax.serialization.from_bytes(SETUP.buffer(), flax.serialization.to_bytes(filled_buffer()))
