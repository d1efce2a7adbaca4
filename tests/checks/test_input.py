"""Ordinary input is accepted. Bad input raises a clear error and leaves the buffer unchanged."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, contents, filled, path, pick, step
from tests.scripts import stack

OBS = {"image": np.ones(3, np.uint8), "speed": np.float32(1)}
EXAMPLE = jrp.Transition(OBS, np.int32(1), np.float32(1), np.True_, np.False_, OBS)
PAIR = stack([EXAMPLE] * 2)


def pair_buffer():
    return jrp.init(EXAMPLE, 8, num_envs=2)


def with_image(image):
    return PAIR.replace(obs={**PAIR.obs, "image": image})


@pytest.mark.parametrize("add", [jrp.add, jax.jit(jrp.add)], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "transition",
    [
        jax.tree.map(jnp.asarray, PAIR),
        PAIR.replace(reward=np.ones(2, np.float64), action=np.ones(2, np.int64)),
        PAIR.replace(reward=np.ones(2, np.int64), action=np.ones(2, np.uint8)),
        PAIR.replace(terminated=np.ones(2, np.float32), truncated=np.zeros(2, np.int8)),
        PAIR.replace(reward=[1, 1.0], terminated=[True, 1], action=(1, 1)),
        with_image(np.ones((2, 3), np.int64)),
    ],
)
def test_add_accepts_lists_and_other_dtypes(add, transition):
    actual = add(pair_buffer(), transition, mask=[1.0, 1.0])
    chex.assert_trees_all_equal(actual, jrp.add(pair_buffer(), PAIR), strict=True)


def test_an_array_may_be_reused_after_the_call():
    obs = np.zeros(4096, np.float32)
    buffer = jrp.init(step(obs, obs), 16, min_episode_length=1)
    for t in range(16):
        obs[:] = t
        buffer = jrp.add(buffer, step(obs, obs), donate=True)
    obs[:] = -1
    np.testing.assert_array_equal(contents(buffer).obs.T, np.tile(np.arange(16), (4096, 1)))


BAD_STEPS = [
    (with_image(np.ones((2, 1), np.uint8)), ValueError, r"obs\['image'\].*\(2, 1\).*\(2, 3\)"),
    (with_image(np.ones((2, 3), np.float32)), TypeError, r"obs\['image'\].*float32.*uint8"),
    (EXAMPLE, ValueError, "leading num_envs axis"),
    (stack([PAIR] * 5), ValueError, "use extend"),
    (PAIR.replace(reward=1.0), ValueError, r"transition.reward has shape \(\)"),
    (PAIR.replace(reward=np.ones((2, 1))), ValueError, "transition.reward"),
    (PAIR.replace(reward=np.ones(2, np.complex64)), TypeError, "transition.reward"),
    (PAIR.replace(truncated=False), ValueError, "transition.truncated"),
    (PAIR.replace(truncated=None), TypeError, "transition.truncated"),
    (PAIR.replace(action={"a": np.ones(2)}), TypeError, "transition.action.*dict"),
    (PAIR.replace(obs={"image": PAIR.obs["image"]}), ValueError, r"Missing.*obs\['speed'\]"),
    (PAIR.replace(extras={"a": np.ones(2)}), ValueError, r"Not in the example.*extras\['a'\]"),
    (tuple(vars(PAIR).values()), TypeError, "Transition"),
]


@pytest.mark.parametrize(("transition", "error", "message"), BAD_STEPS)
def test_bad_steps_raise_and_leave_the_buffer_unchanged(transition, error, message):
    buffer = jrp.add(pair_buffer(), PAIR)
    with pytest.raises(error, match=message):
        jrp.add(buffer, transition, donate=True)
    with pytest.raises(error, match=message):
        jax.jit(jrp.add, donate_argnums=0)(buffer, transition)
    chex.assert_trees_all_equal(buffer, jrp.add(pair_buffer(), PAIR))


@pytest.mark.parametrize(
    ("transition", "message"),
    [
        (with_image(np.full((2, 3), 256)), r"obs\['image'\] holds 256.*uint8"),
        (with_image(jnp.full((2, 3), -1)), r"obs\['image'\] holds -1.*uint8"),
        (PAIR.replace(action=np.array([0, 2**31])), "action holds 2147483648.*int32"),
        (PAIR.replace(action=np.array([0, 2**31], np.uint32)), "action holds 2147483648"),
    ],
)
def test_a_concrete_integer_out_of_range_raises(transition, message):
    with pytest.raises(ValueError, match=message):
        jrp.add(pair_buffer(), transition)
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda buffer: jrp.extend(buffer, stack([transition])))(pair_buffer())


def test_masked_rows_are_not_range_checked():
    transition = with_image(np.array([[1, 1, 1], [-1, -1, -1]]))
    for add in (jrp.add, jax.jit(jrp.add)):
        stats = jrp.stats(add(pair_buffer(), transition, mask=np.array([1, 0])))
        assert (stats.sizes.tolist(), stats.refused) == ([1, 0], 0)


def test_a_traced_integer_out_of_range_is_rejected_and_counted():
    buffer = jrp.init(step(0, 0, action=np.uint8(0)), 8)
    for each in [step(0, 1, 1), step(1, 1, 10, action=300), step(1, 2, 100)]:
        buffer = jax.jit(jrp.add)(buffer, each)
    batch = contents(buffer, n_step=3, gamma=1)
    assert (batch.reward.tolist(), batch.truncated.tolist()) == ([1, 100], [True, False])
    assert jrp.stats(buffer).refused == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"capacity": 0}, ValueError, "capacity must be at least 1"),
        ({"capacity": 2.5}, TypeError, "capacity must be a whole number"),
        ({"capacity": float("inf")}, TypeError, "capacity"),
        ({"capacity": True}, TypeError, "capacity"),
        ({"capacity": 2**31}, ValueError, "capacity.*int32"),
        ({"capacity": 2**30 + 1}, ValueError, "capacity.*int32.*min_episode_length"),
        ({"capacity": 10**30, "num_envs": 1000}, ValueError, "capacity.*int32"),
        ({"num_envs": 2**31}, ValueError, "num_envs.*limit"),
        ({"num_envs": 2**24, "capacity": 2**31 - 1}, ValueError, "capacity.*int32"),
        ({"num_envs": 0}, ValueError, "num_envs"),
        ({"min_episode_length": 0}, ValueError, "min_episode_length"),
        ({"frame_stack": 4}, TypeError, r"FrameStack\(4\)"),
        ({"frame_stack": jrp.FrameStack(4), "num_envs": 3}, ValueError, "capacity to at least 12"),
        ({"frame_stack": jrp.FrameStack(2, leaves="x")}, ValueError, "'x'.*image"),
        ({"example": PAIR}, ValueError, "example.terminated.*num_envs"),
        ({"example": {"obs": 1}}, TypeError, "Transition"),
        ({"example": EXAMPLE.replace(next_obs=1)}, ValueError, "example.next_obs"),
        ({"example": step(np.ones(2), np.ones(3))}, ValueError, r"next_obs.*\(3,\).*\(2,\)"),
        ({"example": EXAMPLE.replace(extras={"a": "text"})}, TypeError, r"extras\['a'\].*str"),
        ({"example": EXAMPLE.replace(reward={"a": 1})}, TypeError, "example.reward"),
    ],
)
def test_init_raises_for_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jrp.init(**{"example": EXAMPLE, "capacity": 8, **arguments})


def test_a_billion_transitions_are_addressable():
    assert jax.eval_shape(lambda: jrp.init(EXAMPLE, 10**9, num_envs=1000)).capacity == 10**9


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: jrp.add(b, step(0, 1), mask=[1, 0]), ValueError, "mask"),
        (lambda b: jrp.add(b, stack(path(0, 2))), ValueError, "pass num_envs to init"),
        (lambda b: jrp.add(b, step(0, 1), donate="yes"), TypeError, "donate"),
        (lambda b: jrp.add(step(0, 1), b), TypeError, "first argument"),
        (lambda b: jrp.extend(b, step(0, 1)), ValueError, "time axis"),
        (lambda b: jrp.extend(b, stack(path(0, 2)).replace(action=[1])), ValueError, "action"),
        (lambda b: jrp.size(stack([b, b])), ValueError, "jax.vmap"),
        (lambda b: jrp.sample(b, KEY, 0), ValueError, "batch_size"),
        (lambda b: jrp.sample(b, KEY, (2**16, 2**16)), ValueError, "batch_size"),
        (lambda b: jax.jit(jrp.sample)(b, KEY, 4), TypeError, "batch_size.*static_argnames"),
        (lambda b: jrp.sample(b, 4, KEY), TypeError, "key"),
        (lambda b: jrp.sample(b, jax.random.split(KEY), 4), ValueError, "single PRNG key"),
        (lambda b: jrp.sample(b, KEY, 4, n_step=3), ValueError, "needs gamma"),
        (lambda b: jrp.sample(b, KEY, 4, n_step=0), ValueError, "n_step"),
        (lambda b: jrp.sample(b, KEY, 4, gamma=1.5), ValueError, "gamma"),
        (lambda b: jrp.sample(b, KEY, 4, gamma=np.nan), ValueError, "gamma"),
        (lambda b: jrp.sample(b, KEY, 4, gamma=np.ones(4)), ValueError, "gamma must be a scalar"),
        (lambda b: jrp.draw(b, KEY, 4, beta=-1), ValueError, "beta"),
        (lambda b: jrp.transitions(b, jnp.arange(4)), TypeError, "Draw or an Index"),
    ],
)
def test_other_functions_raise_for_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(filled(path(0, 2)))


def test_extend_raises_if_the_environment_axis_is_missing():
    with pytest.raises(ValueError, match="time, num_envs"):
        jrp.extend(pair_buffer(), pick(PAIR, [0, 0, 0]))
