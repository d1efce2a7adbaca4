"""gymnax and Brax inside a scan, against the same physics stepped with no resets at all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY

STEPS = 80


def play(adapter, actions):
    """Returns what the buffer holds, and the states that the steps were taken from."""

    def one_step(carry, x):
        buffer, before = carry
        state, step = adapter.step(x[0], before, x[1])
        return (jrp.add(buffer, step.transition, mask=step.mask), state), before

    buffer = jrp.init(adapter.example, STEPS * (adapter.num_envs or 1), num_envs=adapter.num_envs)
    xs = jax.random.split(KEY, STEPS), actions
    (buffer, _), states = jax.lax.scan(one_step, (buffer, adapter.reset(KEY)[1]), xs)
    held = jax.device_get(jrp.peek(buffer))
    assert held.valid.all()
    assert jrp.stats(buffer).breaks == 0
    np.testing.assert_array_equal(held.data.action, actions)
    return held.data, states


def assert_ends(steps, terminated, limit):
    np.testing.assert_array_equal(steps.terminated, terminated)
    assert terminated.any()
    assert (steps.truncated & ~terminated).any()
    age = np.zeros(terminated.shape[1:], int)
    for ended, truncated in zip(terminated, steps.truncated, strict=True):
        np.testing.assert_array_equal(truncated & ~ended, (age + 1 == limit) & ~ended)
        age = np.where(ended | truncated, 0, age + 1)


def over(function, dims):
    return function if dims == 0 else jax.vmap(over(function, dims - 1))


@pytest.mark.parametrize("shape", [(STEPS,), (STEPS, 3)])
def test_gymnax(shape):
    import gymnax

    env, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=15)
    adapter = jrp.envs.GymnaxAdapter(env, params, num_envs=shape[1] if shape[1:] else None)
    actions = jax.random.bernoulli(KEY, 0.65, shape).astype(int)
    steps, (_, states) = play(adapter, actions)
    raw = over(lambda state, action: env.step_env(KEY, state, action, params), len(shape))
    next_obs, _, reward, terminated, _ = jax.device_get(raw(states, actions))
    np.testing.assert_allclose(steps.obs, over(env.get_obs, len(shape))(states), atol=1e-6)
    np.testing.assert_allclose(steps.next_obs, next_obs, atol=1e-6)
    np.testing.assert_array_equal(steps.reward, reward)
    assert_ends(steps, terminated, 15)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_brax(batch_size):
    import brax.envs

    env = brax.envs.create(
        "inverted_pendulum", episode_length=8, batch_size=batch_size, backend="mjx"
    )
    actions = jax.random.uniform(KEY, (STEPS, 3, 1), minval=-0.5, maxval=0.5)
    steps, states = play(jrp.envs.BraxAdapter(env, num_envs=3), actions)
    raw = jax.device_get(jax.jit(over(env.unwrapped.step, 2))(states, actions))
    np.testing.assert_array_equal(steps.obs, states.obs)
    np.testing.assert_allclose(steps.next_obs, raw.obs, atol=1e-4)
    np.testing.assert_array_equal(steps.reward, raw.reward)
    assert_ends(steps, raw.done > 0, 8)


@pytest.mark.parametrize("num_envs", [None, 2])
def test_brax_wrapped_in_other_ways(num_envs):
    import brax.envs

    env = brax.envs.create("fast", episode_length=3, auto_reset=False)
    if num_envs:
        env = brax.envs.training.wrap(env.unwrapped, episode_length=3)
    actions = jnp.ones((STEPS, *filter(None, [num_envs]), 1))
    steps, _ = play(jrp.envs.BraxAdapter(env, num_envs=num_envs), actions)
    assert ((np.arange(STEPS) % 3 == 2) == steps.truncated.T).all()
    assert (steps.next_obs[..., 1] > steps.obs[..., 1]).all()


def test_bad_input():
    import brax.envs

    with pytest.raises(ValueError, match="auto_reset=False"):
        jrp.envs.BraxAdapter(brax.envs.training.EvalWrapper(brax.envs.create("fast")))
    with pytest.raises(ValueError, match="batch_size 2"):
        jrp.envs.BraxAdapter(brax.envs.create("fast", batch_size=2), num_envs=3)
    with pytest.raises(TypeError, match=r"gymnax.make"):
        jrp.envs.GymnaxAdapter("CartPole-v1")
