"""Tests `JaxAdapter` on a counting environment, against the same episodes in plain Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, pick

STEPS, LIMIT = 40, 4


def reset(key):
    name = jax.random.randint(key, (), 1, 2**30)
    return {"episode": name, "x": 0}, {"episode": name, "x": 0, "key": key}


def step(key, state, action):
    # Like many real environments, this modifies the state in place and turns an int into a float.
    state["x"] += action
    obs = {"episode": state["episode"], "x": state["x"]}
    return obs, state, action, jnp.float32(state["x"] >= 3), state["x"] < 0, {"x": state["x"]}


def adapter(**options):
    return jrp.envs.JaxAdapter(reset, step, action=0.0, max_episode_steps=LIMIT, **options)


def play(env, key, actions, same_key=False):
    def one_step(carry, x):
        buffer, state = carry
        state, taken = env.step(x[0], state, x[1])
        return (jrp.add(buffer, taken.transition, mask=taken.mask), state), taken

    buffer = jrp.init(env.example, actions.size, num_envs=env.num_envs)
    keys = jnp.stack([key] * STEPS) if same_key else jax.random.split(key, STEPS)
    (buffer, _), taken = jax.lax.scan(one_step, (buffer, env.reset(key)[1]), (keys, actions))
    return jrp.peek(buffer).data, taken, jrp.stats(buffer).breaks


def some_actions(*shape):
    return np.random.default_rng(0).choice(np.float32([-1, 0, 0, 1, 1, 2]), shape)


def episodes_of(stored, taken, actions):
    """Checks one environment's steps, and returns the random id of each of its episodes."""
    x, age, names = 0, 0, []
    for t, action in enumerate(actions):
        if age == 0:
            names.append(stored.obs["episode"][t])
        flags = x + action >= 3, x + action < 0 or age + 1 == LIMIT
        assert pick(stored.obs, t) == {"episode": names[-1], "x": x}
        assert pick(stored.next_obs, t) == {"episode": names[-1], "x": x + action}
        assert (stored.terminated[t], stored.truncated[t]) == flags
        assert (stored.reward[t], taken.info["x"][t]) == (action, x + action)
        x, age = (0, 0) if any(flags) else (x + action, age + 1)
        assert taken.obs["x"][t] == x
    assert stored.terminated.any()
    assert stored.truncated.any()
    return names


@pytest.mark.parametrize("same_key", [False, True])
@pytest.mark.parametrize(("num_envs", "pool"), [(None, None), (3, None), (None, 2), (3, 3)])
def test_every_step_is_exact_and_every_episode_new(num_envs, pool, same_key):
    actions = some_actions(STEPS, *filter(None, [num_envs]))
    *played, breaks = play(adapter(num_envs=num_envs, reset_pool=pool), KEY, actions, same_key)
    columns = [np.s_[:, e] for e in range(num_envs)] if num_envs else [np.s_[:]]
    names = [name for at in columns for name in episodes_of(*pick((*played, actions), at))]
    assert (len(set(names)), breaks) == (len(names), 0)


@pytest.mark.parametrize("pool", [None, 1])
def test_the_adapter_works_under_vmap_with_legacy_keys(pool):
    actions, keys = some_actions(2, STEPS, 3), jax.random.split(jax.random.PRNGKey(0))
    *played, _ = jax.vmap(lambda *x: play(adapter(num_envs=3, reset_pool=pool), *x))(keys, actions)
    one, other = (episodes_of(*pick((*played, actions), np.s_[k, :, 0])) for k in range(2))
    assert not set(one) & set(other)


@pytest.mark.parametrize("cut", [None, 2, 9])
@pytest.mark.parametrize("lasts", [LIMIT, LIMIT + 1])
def test_the_environments_own_time_limit_becomes_a_truncation(lasts, cut):
    def timed(key, clock, action):
        return clock + 1, clock + 1, 0.0, (action == 2) | (clock + 1 == lasts), action < 0, {}

    limits = {"env_time_limit": LIMIT, "max_episode_steps": cut}
    env = jrp.envs.JaxAdapter(lambda key: (0, 0), timed, action=0.0, num_envs=8, **limits)
    actions = some_actions(STEPS, 8)
    stored, _, breaks = jax.device_get(play(env, KEY, actions))
    age = np.zeros(8, int)
    for t, action in enumerate(actions):
        age += 1
        done = (action == 2) | (age == lasts)
        np.testing.assert_array_equal(stored.next_obs[t], age)
        np.testing.assert_array_equal(stored.terminated[t], done & (age < LIMIT))
        truncated = (done & (age >= LIMIT)) | (action < 0) | (age == cut)
        np.testing.assert_array_equal(stored.truncated[t], truncated)
        age[done | truncated] = 0
    assert (stored.next_obs.max(), breaks) == (min(lasts, cut or lasts), 0)


def test_a_time_limit_that_is_not_a_positive_integer_raises():
    with pytest.raises(ValueError, match="env_time_limit"):
        adapter(env_time_limit=0)


def test_a_pool_is_shared_evenly_and_computed_only_when_needed():
    resets = []

    def counted(key):
        jax.debug.callback(resets.append, jax.random.key_data(key))
        return reset(key)

    env = jrp.envs.JaxAdapter(counted, step, action=0.0, num_envs=6, reset_pool=2)
    state = env.reset(KEY)[1]
    state, _ = env.step(KEY, state, np.ones(6))
    jax.effects_barrier()
    assert len(resets) == 6
    state, taken = env.step(KEY, state, [2, 0, 2, 2, 0, 2])
    jax.effects_barrier()
    assert len(resets) == 8
    started = np.asarray(taken.obs["episode"])[[0, 2, 3, 5]]
    assert np.unique(started, return_counts=True)[1].tolist() == [2, 2]
    assert state.env_state["x"].tolist() == [0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda *x: x[:5], TypeError, "got 5 values"),
        (lambda o, s, r, *x: (o, s, {"a": r}, *x), TypeError, "stack the agents"),
        (lambda o, s, r, t, *x: (o, s, r, jnp.stack([t, t]), *x), ValueError, "one flag"),
        (lambda o, s, *x: (o, s | {"new": 0}, *x), ValueError, r"Not in reset's.*'new'"),
        (lambda o, *x: (o | {"x": jnp.zeros(2)}, *x), ValueError, r"obs/x has shape \(\) from"),
    ],
)
def test_a_step_function_with_the_wrong_outputs_raises(change, error, message):
    with pytest.raises(error, match=message):
        jrp.envs.JaxAdapter(reset, lambda *args: change(*step(*args)), action=0.0)


def test_invalid_actions_states_and_resets_raise_helpful_errors():
    env = adapter(num_envs=2)
    with pytest.raises(ValueError, match=r"action has shape \(2, 1\), expected \(2,\)"):
        env.step(KEY, env.reset(KEY)[1], np.zeros((2, 1)))
    with pytest.raises(TypeError, match="state must be from"):
        env.step(KEY, env.reset(KEY), np.zeros(2))
    with pytest.raises(TypeError, match=r"reset must return \(obs, state\)"):
        jrp.envs.JaxAdapter(lambda key: 0, step, action=0.0)


@pytest.mark.parametrize("limit", ["max_episode_steps", "env_time_limit"])
@pytest.mark.parametrize(("num_envs", "first"), [(3, [2, 4, 5]), (7, [1, 2, 3, 3, 4, 5, 5])])
@pytest.mark.quick_cases(0)
def test_staggering_shortens_only_the_first_episodes(num_envs, first, limit):
    def tick(key, clock, action):
        return clock + 1, clock + 1, 0.0, (clock == 4) & (limit == "env_time_limit"), False, {}

    options = {"action": 0, "num_envs": num_envs, "stagger": True, limit: 5}
    env = jrp.envs.JaxAdapter(lambda key: (0, 0), tick, **options)
    stored, _, breaks = play(env, KEY, np.zeros((STEPS, num_envs), np.int32))
    assert not breaks and not stored.terminated.any()
    for ends, length in zip(stored.truncated.T, first, strict=True):
        assert (np.flatnonzero(ends) + 1).tolist() == [*range(length, STEPS + 1, 5)]


def test_staggering_needs_a_time_limit_and_several_environments():
    with pytest.raises(ValueError, match="needs num_envs"):
        adapter(stagger=True)
    with pytest.raises(ValueError, match="needs max_episode_steps or env_time_limit"):
        jrp.envs.JaxAdapter(reset, step, action=0.0, num_envs=2, stagger=True)
