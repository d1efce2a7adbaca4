"""Tests `GymnasiumAdapter` on EnvPool, against Gymnasium's physics and EnvPool's step counter."""

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import pick

envpool = pytest.importorskip("envpool")
gym = pytest.importorskip("gymnasium")

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")  # from EnvPool's spaces


def adapter_for(name="CartPole-v1", mode=None, **options):
    env = envpool.make_gymnasium(name, num_envs=4, seed=0, max_episode_steps=15, **options)
    return jrp.envs.GymnasiumAdapter(env, autoreset_mode=mode)


def assert_real_cartpole_steps(steps):
    reference = gym.make("CartPole-v1").unwrapped
    for t, obs in enumerate(steps.obs):
        reference.reset()
        reference.state = obs
        next_obs, reward, terminated, *_ = reference.step(steps.action[t])
        np.testing.assert_allclose(steps.next_obs[t], next_obs, atol=1e-5)
        assert steps.reward[t] == reward
        # EnvPool reports only the truncation if the pole falls just as time runs out.
        assert steps.terminated[t] == terminated or steps.truncated[t]


@pytest.mark.parametrize("resets_by_hand", [False, True])
@pytest.mark.parametrize("mode", [None, "Disabled"])
def test_every_stored_cartpole_step_is_real(mode, resets_by_hand):
    adapter, rng = adapter_for(mode=mode), np.random.default_rng(0)
    buffer, obs, real = jrp.init(adapter.example, 800, num_envs=4), adapter.reset(), 0
    for _ in range(200):
        step = adapter.step(rng.integers(2, size=4))
        np.testing.assert_array_equal(step.transition.obs, obs)
        np.testing.assert_array_equal(step.mask, step.info["elapsed_step"] > 0)
        buffer = jrp.add(buffer, step.transition, mask=step.mask, donate=True)
        obs, real = step.obs, real + step.mask.sum()
        if resets_by_hand and (mask := rng.random(4) < 0.1).any():
            obs = adapter.reset(options={"reset_mask": mask})
            np.testing.assert_array_equal((obs != step.obs).any(1), mask)
    stored = jax.device_get(jrp.peek(buffer))
    steps = pick(stored.data, stored.valid)
    assert len(steps.obs) == real
    assert steps.terminated.any()
    assert steps.truncated.any()
    assert (jrp.stats(buffer).breaks > 0) == resets_by_hand
    assert_real_cartpole_steps(steps)


@pytest.mark.parametrize("name", ["Pendulum-v1", "Pong-v5", "MiniGrid-Empty-5x5-v0", "Hopper-v4"])
def test_other_kinds_of_observation_and_action_are_stored(name):
    adapter = adapter_for(name)
    buffer, space = jrp.init(adapter.example, 160, num_envs=4), adapter.env.single_action_space
    space.seed(0)
    adapter.reset()
    adapter.reset(options={"reset_mask": np.array([False, True, False, True])})
    real = 0
    for _ in range(40):
        step = adapter.step([space.sample() for _ in range(4)])
        buffer = jrp.add(buffer, step.transition, mask=step.mask, donate=True)
        real += (step.info["elapsed_step"] > 0).sum()
    assert real < 160
    assert (jrp.size(buffer), jrp.stats(buffer).breaks) == (real, 0)


def test_a_batch_size_below_num_envs_raises():
    with pytest.raises(ValueError, match=r"num_envs=4 and batch_size=2.*without batch_size"):
        adapter_for(batch_size=2)
    assert adapter_for(batch_size=4).reset().shape == (4, 4)


def test_several_players_raise():
    with pytest.raises(ValueError, match="max_num_players=2"):
        adapter_for(max_num_players=2)


def test_a_deepmind_control_task_resets_after_its_time_limit():
    env = envpool.make_gymnasium("CartpoleBalance-v1", num_envs=2, seed=0, max_episode_steps=5)
    adapter = jrp.envs.GymnasiumAdapter(env)
    buffer, _ = jrp.init(adapter.example, 32, num_envs=2), adapter.reset()
    steps = [adapter.step(np.zeros((2, 1))) for _ in range(12)]
    assert [step.mask.all() for step in steps] == ([True] * 5 + [False]) * 2
    for step in steps:
        buffer = jrp.add(buffer, step.transition)
    assert jrp.episodes(buffer).length.tolist() == [5] * 4
