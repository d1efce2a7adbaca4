"""Tests the gymnax and Brax adapters in a scan, against the same physics without resets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY

STEPS = 80


def play(adapter, actions):
    """Plays the actions, and returns the stored transitions and the state before each step."""

    def one_step(carry, x):
        buffer, before = carry
        state, step = adapter.step(x[0], before, x[1])
        return (jrp.add(buffer, step.transition, mask=step.mask), state), before

    buffer = jrp.init(adapter.example, STEPS * (adapter.num_envs or 1), num_envs=adapter.num_envs)
    xs = jax.random.split(KEY, STEPS), actions
    (buffer, _), states = jax.lax.scan(one_step, (buffer, adapter.reset(KEY)[1]), xs)
    stored = jax.device_get(jrp.peek(buffer))
    assert stored.valid.all()
    assert jrp.stats(buffer).breaks == 0
    np.testing.assert_array_equal(stored.data.action, actions)
    return stored.data, states


def assert_ends(steps, terminated, limit):
    np.testing.assert_array_equal(steps.terminated, terminated)
    assert terminated.any()
    assert (steps.truncated & ~terminated).any()
    age = np.zeros(terminated.shape[1:], int)
    for ended, truncated in zip(terminated, steps.truncated, strict=True):
        np.testing.assert_array_equal(truncated & ~ended, (age + 1 == limit) & ~ended)
        age = np.where(ended | truncated, 0, age + 1)


def vmap_over(function, dims):
    return function if dims == 0 else jax.vmap(vmap_over(function, dims - 1))


@pytest.mark.parametrize("shape", [(STEPS,), (STEPS, 3)])
def test_gymnax_transitions_match_the_raw_environment(shape):
    import gymnax

    env, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=15)
    adapter = jrp.envs.GymnaxAdapter(env, params, num_envs=shape[1] if shape[1:] else None)
    actions = jax.random.bernoulli(KEY, 0.65, shape).astype(int)
    steps, (_, states) = play(adapter, actions)
    raw = vmap_over(lambda state, action: env.step_env(KEY, state, action, params), len(shape))
    next_obs, _, reward, terminated, _ = jax.device_get(raw(states, actions))
    np.testing.assert_allclose(steps.obs, vmap_over(env.get_obs, len(shape))(states), atol=1e-6)
    np.testing.assert_allclose(steps.next_obs, next_obs, atol=1e-6)
    np.testing.assert_array_equal(steps.reward, reward)
    assert_ends(steps, terminated, 15)


@pytest.mark.parametrize(("batch_size", "backend"), [(None, {}), (3, {"backend": "mjx"})])
def test_brax_transitions_match_the_raw_environment(batch_size, backend):
    import brax.envs

    env = brax.envs.create("inverted_pendulum", episode_length=8, batch_size=batch_size, **backend)
    actions = jax.random.uniform(KEY, (STEPS, 3, 1), minval=-0.5, maxval=0.5)
    steps, states = play(jrp.envs.BraxAdapter(env, num_envs=3), actions)
    raw = jax.device_get(jax.jit(vmap_over(env.unwrapped.step, 2))(states, actions))
    np.testing.assert_array_equal(steps.obs, states.obs)
    np.testing.assert_allclose(steps.next_obs, raw.obs, atol=1e-4)
    np.testing.assert_array_equal(steps.reward, raw.reward)
    assert_ends(steps, raw.done > 0, 8)


@pytest.mark.parametrize("num_envs", [None, 2])
def test_brax_works_without_auto_reset_and_with_training_wrap(num_envs):
    import brax.envs

    env = brax.envs.create("fast", episode_length=3, auto_reset=False)
    if num_envs:
        env = brax.envs.training.wrap(env.unwrapped, episode_length=3)
    actions = jnp.ones((STEPS, *filter(None, [num_envs]), 1))
    steps, _ = play(jrp.envs.BraxAdapter(env, num_envs=num_envs), actions)
    assert ((np.arange(STEPS) % 3 == 2) == steps.truncated.T).all()
    assert (steps.next_obs[..., 1] > steps.obs[..., 1]).all()


def test_invalid_brax_arguments_raise_helpful_errors():
    import brax.envs

    with pytest.raises(ValueError, match="auto_reset=False"):
        jrp.envs.BraxAdapter(brax.envs.training.EvalWrapper(brax.envs.create("fast")))
    with pytest.raises(ValueError, match="batch_size 2"):
        jrp.envs.BraxAdapter(brax.envs.create("fast", batch_size=2), num_envs=3)


def test_a_name_instead_of_a_gymnax_environment_raises():
    with pytest.raises(TypeError, match=r"gymnax.make"):
        jrp.envs.GymnaxAdapter("CartPole-v1")


@pytest.mark.parametrize(("num_envs", "batch_size"), [(None, None), (2, None), (2, 2)])
def test_brax_episodes_start_from_new_states_only_with_fresh_resets(num_envs, batch_size):
    import brax.envs

    class RandomStart(type(brax.envs.get_environment("fast"))):
        """Draws a random number at each reset, keeps it in `info` and shows it in `obs[0]`."""

        def reset(self, rng):
            state, name = super().reset(rng), jax.random.uniform(rng)
            return state.replace(obs=state.obs.at[0].set(name), info={"name": name})

        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(obs=state.obs.at[0].set(state.info["name"]))

    env = brax.envs.training.EpisodeWrapper(RandomStart(), 4, 1)
    env = brax.envs.training.VmapWrapper(env, batch_size) if batch_size else env
    actions = jnp.ones((STEPS, *filter(None, [num_envs]), 1))
    for fresh, starts in [(False, 1), (True, STEPS // 4)]:
        steps, _ = play(jrp.envs.BraxAdapter(env, num_envs=num_envs, fresh_resets=fresh), actions)
        assert ((np.arange(STEPS) % 4 == 3) == steps.truncated.T).all()
        np.testing.assert_array_equal(steps.next_obs[..., 0], steps.obs[..., 0])
        assert len(np.unique(steps.obs[..., 0])) == starts * (num_envs or 1)
        assert (steps.obs[::4, ..., 1] == 0).all()


@pytest.mark.parametrize("default", ["threefry2x32", "rbg"])
def test_brax_accepts_rbg_keys(default):
    import brax.envs

    with jax.default_prng_impl(default):
        env = jrp.envs.BraxAdapter(brax.envs.create("fast", batch_size=2), fresh_resets=True)
        key = jax.random.key(0, impl="rbg")
        assert env.step(key, env.reset(key)[1], jnp.ones((2, 1)))[1].obs.shape == (2, 2)


def test_gymnax_wrappers_must_keep_the_final_observation():
    import gymnax
    from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper

    class Changed(GymnaxWrapper):
        def step(self, *args):
            return self.change(*self._env.step(*args))

    env = Changed(gymnax.make("CartPole-v1")[0])
    env.change = lambda obs, state, reward, a, b, info: (obs, state, reward, a | b, info)
    with pytest.raises(TypeError, match=r"returned 5 values.*JaxAdapter"):
        jrp.envs.GymnaxAdapter(env)
    env.change = lambda obs, *rest: (2 * obs, *rest)
    with pytest.raises(ValueError, match="but not info"):
        jrp.envs.GymnaxAdapter(env)
    assert jrp.envs.GymnaxAdapter(LogWrapper(env._env)).example.obs.shape == (4,)


def gymnax_adapter():
    import gymnax

    return jrp.envs.GymnaxAdapter(*gymnax.make("CartPole-v1"), num_envs=2)


def brax_adapter():
    import brax.envs

    return jrp.envs.BraxAdapter(brax.envs.create("fast"), num_envs=2)


def pure_adapter():
    def step(key, x, action):
        return x, x, 0.0, False, False, {}

    return jrp.envs.JaxAdapter(lambda key: (0, 0), step, action=0, num_envs=2)


@pytest.mark.parametrize("make", [gymnax_adapter, brax_adapter, pure_adapter])
def test_the_observation_and_the_state_can_be_donated_together(make):
    adapter = make()
    donate = jax.jit(lambda carry: jax.tree.map(jnp.flip, carry), donate_argnums=0)
    _, state = donate(adapter.reset(KEY))
    example = jnp.zeros_like(adapter.example.action)
    state, step = adapter.step(KEY, state, jnp.stack([example] * 2))
    donate((step.obs, state))
    assert step.obs.is_deleted()
