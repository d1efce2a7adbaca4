"""Tests `GymnasiumAdapter` on vector environments that reset in awkward ways.

In the test environment, episode e has the observations 100e, 100e + 1 and 100e + 2.
"""

import functools

import numpy as np
import pytest

import jaxreplay as jrp

gym = pytest.importorskip("gymnasium")

MODES = ["NextStep", "SameStep", "Disabled"]
BOX = gym.spaces.Box(0, np.inf, (1,))
# Forking is safe here, because the worker processes do not use JAX.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Counting(gym.Env):
    observation_space, action_space = BOX, gym.spaces.Discrete(2)

    def __init__(self, reuses=False, stride=100):
        self.reuses, self.stride, self.episode, self.obs = reuses, stride, -1, np.zeros(1, "f")

    def reset(self, *, seed=None, options=None):
        self.episode, self.age = self.episode + 1, 0
        return self.shown(), {}

    def step(self, action):
        self.age += 1
        return self.shown(), 1.0, False, self.age == 2, {}

    def shown(self):
        self.obs[:] = self.stride * self.episode + self.age
        return self.obs if self.reuses else self.obs.copy()


class Undeclared(gym.vector.VectorEnv):
    """Hides a vector environment's mode, and may rename or drop its final observations."""

    def __init__(self, mode, final_key="final_obs"):
        self.inner, self.final_key = vector(mode), final_key
        self.metadata, self.num_envs = {}, 2
        self.single_observation_space, self.single_action_space = BOX, Counting.action_space
        self.observation_space, self.action_space = (
            self.inner.observation_space,
            self.inner.action_space,
        )
        self.reset = self.inner.reset

    def step(self, actions):
        *outcome, info = self.inner.step(actions)
        return *outcome, {self.final_key: info["final_obs"]} if "final_obs" in info else {}


def vector(mode, kind=gym.vector.SyncVectorEnv, make=Counting, **options):
    return kind([make] * 2, autoreset_mode=mode, **options)


def stored(adapter, steps, reset=True):
    """Steps the adapter, and returns the first environment's unmasked `(obs, next_obs)` pairs."""
    if reset:
        adapter.reset()
    taken = [adapter.step([0, 0]) for _ in range(steps)]
    return [(x.transition.obs[0, 0], x.transition.next_obs[0, 0]) for x in taken if x.mask[0]]


FIRST_FOUR = [(0, 1), (1, 2), (100, 101), (101, 102)]


@pytest.mark.parametrize("how", [("NextStep",), ("SameStep",), ("SameStep", "lost")])
def test_an_undeclared_mode_raises(how):
    with pytest.raises(ValueError, match=r"declares no autoreset mode.*autoreset_mode="):
        jrp.envs.GymnasiumAdapter(Undeclared(*how))


@pytest.mark.parametrize("how", [("SameStep",), ("SameStep", "lost")])
def test_a_wrong_next_step_mode_raises(how):
    adapter = jrp.envs.GymnasiumAdapter(Undeclared(*how), autoreset_mode="NextStep")
    with pytest.raises(ValueError, match="autoreset_mode='SameStep'"):
        stored(adapter, 3)


@pytest.mark.parametrize("owner", [gym.vector.VectorEnv, Counting])
def test_a_mode_in_metadata_that_environments_share_is_not_trusted(owner, monkeypatch):
    monkeypatch.setitem(owner.metadata, "autoreset_mode", "NextStep")
    env = Undeclared("NextStep")
    env.metadata = owner.metadata
    with pytest.raises(ValueError, match="declares no autoreset mode"):
        jrp.envs.GymnasiumAdapter(env)


@pytest.mark.parametrize("given", MODES)
@pytest.mark.parametrize("true", MODES[:2])
def test_a_given_mode_works_if_it_fits_the_environment_and_raises_otherwise(true, given):
    env = Undeclared(true, "final_observation")
    adapter = jrp.envs.GymnasiumAdapter(env, autoreset_mode=gym.vector.AutoresetMode(given))
    if given == true or (true, given) == ("NextStep", "Disabled"):
        assert stored(adapter, 5)[:4] == FIRST_FOUR
    else:
        with pytest.raises(ValueError, match=f"expected to have autoreset_mode='{given}'"):
            stored(adapter, 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("as_list", [False, True])
def test_reused_observation_arrays_and_list_infos_give_correct_steps(mode, as_list):
    env = vector(mode, make=functools.partial(Counting, reuses=True), copy=False)
    members = [*env.envs]
    wrapped = gym.wrappers.vector.DictInfoToList(env) if as_list else env
    assert stored(jrp.envs.GymnasiumAdapter(wrapped), 5)[:4] == FIRST_FOUR
    assert env.envs == members


def test_a_worker_that_overwrites_its_final_observation_raises():
    env = vector("SameStep", gym.vector.AsyncVectorEnv, functools.partial(Counting, reuses=True))
    with pytest.raises(ValueError, match="reuses one array"):
        stored(jrp.envs.GymnasiumAdapter(env), 2)
    env.close()


def test_a_worker_whose_final_and_reset_observations_are_equal_is_accepted():
    env = vector("SameStep", gym.vector.AsyncVectorEnv, functools.partial(Counting, stride=2))
    assert stored(jrp.envs.GymnasiumAdapter(env), 4) == [(0, 1), (1, 2), (2, 3), (3, 4)]
    env.close()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shared_memory", [None, False, True])
@pytest.mark.parametrize("options", [None, {"reset_mask": np.array([True, False])}])
def test_a_manual_reset_just_after_an_episode_end_gives_correct_steps(mode, shared_memory, options):
    workers = {"kind": gym.vector.AsyncVectorEnv, "shared_memory": shared_memory}
    env = vector(mode, **({} if shared_memory is None else workers))
    adapter = jrp.envs.GymnasiumAdapter(env)
    assert stored(adapter, 2) == FIRST_FOUR[:2]
    adapter.reset(options=options)
    later = stored(adapter, 5, reset=False)[:3]
    env.close()
    assert [(obs % 100, next_obs - obs) for obs, next_obs in later] == [(0, 1), (1, 1), (0, 1)]


def test_a_wrapper_that_adds_a_reward_to_reset_steps_is_accepted():
    env = gym.wrappers.vector.TransformReward(vector("NextStep"), lambda reward: reward - 1)
    assert stored(jrp.envs.GymnasiumAdapter(env), 5) == FIRST_FOUR


def test_a_reward_on_reset_steps_raises_with_advice_that_works():
    class Leaving(Undeclared):
        def step(self, actions):
            obs, reward, *rest = super().step(actions)
            return obs, reward + 1, *rest

    with pytest.raises(ValueError, match="VectorWrapper and pass 'NextStep'"):
        stored(jrp.envs.GymnasiumAdapter(Leaving("NextStep"), autoreset_mode="NextStep"), 3)
    env = gym.vector.VectorWrapper(Leaving("NextStep"))
    assert stored(jrp.envs.GymnasiumAdapter(env, autoreset_mode="NextStep"), 5) == FIRST_FOUR


def test_a_wrapper_that_drops_the_reset_mask_raises():
    class Dropping(gym.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed)

    adapter = jrp.envs.GymnasiumAdapter(Dropping(vector("NextStep")))
    first_only = {"reset_mask": np.array([True, False])}
    with pytest.raises(RuntimeError, match="without a reset_mask first"):
        adapter.reset(options=first_only)
    adapter.reset()
    with pytest.raises(ValueError, match=r"reset_mask has shape \(1,\), expected \(2,\)"):
        adapter.reset(options={"reset_mask": np.array([False])})
    with pytest.raises(ValueError, match=r"only environments \[0\].*without a reset_mask"):
        adapter.reset(options=first_only)
    with pytest.raises(RuntimeError, match="reset"):
        adapter.step([0, 0])
    assert stored(adapter, 2) == [(200, 201), (201, 202)]


def test_observation_noise_is_not_taken_for_an_ignored_reset_mask():
    rng = np.random.default_rng(0)
    env = gym.wrappers.vector.TransformObservation(
        vector("Disabled"), lambda x: x + rng.random(x.shape, "f") / 2
    )
    adapter = jrp.envs.GymnasiumAdapter(env)
    adapter.reset()
    obs = adapter.reset(options={"reset_mask": np.array([True, False])})
    assert obs.astype(int).tolist() == [[100], [0]]


def test_invalid_actions_and_modes_raise_helpful_errors():
    adapter = jrp.envs.GymnasiumAdapter(vector("NextStep"))
    adapter.reset()
    with pytest.raises(ValueError, match=r"action has shape \(\), expected \(2,\)"):
        adapter.step(0)
    with pytest.raises(ValueError, match="Discrete"):
        adapter.step([0.5, 1])
    with pytest.raises(ValueError, match="must be one of"):
        jrp.envs.GymnasiumAdapter(adapter.env, autoreset_mode="next")
    with pytest.raises(ValueError, match="single environment"):
        jrp.envs.GymnasiumAdapter(Counting(), autoreset_mode="NextStep")
    env = vector("SameStep")
    # This imitates another environment overwriting a shared metadata dict.
    env.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    with pytest.raises(ValueError, match="does not transform the final"):
        jrp.envs.GymnasiumAdapter(gym.wrappers.vector.TransformObservation(env, np.negative))
