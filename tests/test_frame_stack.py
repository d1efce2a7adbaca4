import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, contents, filled, path, step


@pytest.mark.parametrize(
    ("padding", "obs"), [("zeros", [[0, 1], [0, 2]]), ("repeat", [[1, 1], [2, 2]])]
)
def test_stacks_stop_at_a_truncation(padding, obs):
    frames = jrp.FrameStack(2, padding=padding)
    batch = contents(filled([step(1, 5, truncated=True), step(2, 3)], frame_stack=frames))
    assert batch.obs.tolist() == obs
    assert batch.next_obs.tolist() == [[1, 5], [2, 3]]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
@pytest.mark.quick_cases(2)
def test_a_new_episode_starts_a_new_stack(size):
    steps = [*path(1, 4), step(4, 5, terminated=True), *path(6, 8)]
    batch = contents(filled(steps, frame_stack=jrp.FrameStack(size)))
    actual = [batch.next_obs[3], batch.obs[4], batch.obs[5], batch.next_obs[5]]
    episodes = [[1, 2, 3, 4, 5], [6], [6, 7], [6, 7, 8]]
    assert [each.tolist() for each in actual] == [([0] * size + e)[-size:] for e in episodes]


def test_the_oldest_transition_keeps_its_earlier_frames():
    batch = contents(filled(path(1, 30), capacity=4, frame_stack=jrp.FrameStack(4)))
    assert batch.obs[0].tolist() == [23, 24, 25, 26]


@pytest.mark.parametrize("concatenate", [False, True])
@pytest.mark.parametrize("axis", [0, 1, -1, -2])
@pytest.mark.quick_cases(2, 5)
def test_axis_and_concatenate_match_numpy(axis, concatenate):
    frames = np.arange(4 * 2 * 5).reshape(4, 2, 5)
    stacking = jrp.FrameStack(3, axis, concatenate)
    join = np.concatenate if concatenate else np.stack
    batch = contents(filled([step(*frames[t : t + 2]) for t in range(3)], frame_stack=stacking))
    np.testing.assert_array_equal(batch.next_obs[2], join(frames[1:], axis))
    running = stacking.reset(frames[0])
    for frame in frames[1:]:
        running = stacking.push(running, frame, False)
    np.testing.assert_array_equal(running, join(frames[1:], axis))


@pytest.mark.parametrize(
    ("frames", "stacks"),
    [
        (None, [1, 2, 3, 7]),
        (jrp.FrameStack(1), [[1], [2], [3], [7]]),
        (jrp.FrameStack(3), [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 7]]),
        (jrp.FrameStack(2, axis=-1, padding="repeat"), [[1, 1], [1, 2], [2, 3], [7, 7]]),
    ],
    ids=str,
)
@pytest.mark.quick_cases(2)
def test_the_read_path_for_large_frames_gives_correct_stacks(frames, stacks):
    pixels = np.random.default_rng(0).integers(1, 25, (36, 36), np.uint8)
    steps = [*path(1, 3), step(3, 4, truncated=True), step(7, 8)]
    steps = [each.replace(obs=each.obs * pixels, next_obs=each.next_obs * pixels) for each in steps]
    buffer, expected = filled(steps, frame_stack=frames), np.multiply.outer(stacks, pixels)
    if frames and frames.axis:
        expected = np.moveaxis(expected, 1, -1)
    np.testing.assert_array_equal(contents(buffer).obs, expected)
    np.testing.assert_array_equal(contents(buffer).next_obs[:2], expected[1:3])
    assert not jrp.sample(jrp.clear(buffer), KEY, (2, 3)).obs.any()


@pytest.mark.parametrize(
    ("leaves", "stacked"),
    [("camera", {"left", "right"}), (["camera/left", "cam"], {"left", "cam"})],
)
def test_only_the_named_leaves_are_stacked(leaves, stacked):
    def obs(t):
        return {"camera": {"left": t, "right": t}, "cam": t}

    frames = jrp.FrameStack(2, leaves=leaves)
    batch = jrp.sample(filled([step(obs(1), obs(2))], frame_stack=frames), KEY, ())
    for path_, leaf in jax.tree_util.tree_leaves_with_path(batch.next_obs):
        assert leaf.tolist() == ([1, 2] if path_[-1].key in stacked else 2)


@pytest.mark.parametrize(
    "frames",
    [
        jrp.FrameStack(1),
        jrp.FrameStack(4, axis=-1, padding="repeat"),
        jrp.FrameStack(3, axis=-1, concatenate=True, leaves=["image"]),
    ],
    ids=str,
)
@pytest.mark.quick_cases(2)
def test_the_actor_sees_what_the_buffer_returns(frames):
    rng, steps, envs = np.random.default_rng(0), 30, 3

    def random_obs(*shape):
        return {
            "image": rng.integers(1, 255, (*shape, 2, 3), np.uint8),
            "speed": rng.normal(size=shape),
        }

    def choose(flag, a, b):
        return jax.tree.map(jax.vmap(jnp.where, (0, 0, 0)), dict.fromkeys(a, flag), a, b)

    def act(carry, x):
        buffer, obs, running = carry
        name, next_obs, reset_obs, done, mask = x
        transition = jrp.Transition(obs, name, name, done, jnp.zeros(envs), next_obs)
        obs = choose(mask, choose(done, reset_obs, next_obs), obs)
        pushed = frames.push(running, obs, done, mask=mask)
        return (jrp.add(buffer, transition, mask=mask), obs, pushed), running

    first, example = random_obs(envs), random_obs()
    buffer = jrp.init(step(example, example), 60, num_envs=envs, frame_stack=frames)
    names = np.arange(steps * envs).reshape(steps, envs)
    done, mask = rng.random((steps, envs)) < 0.2, rng.random((steps, envs)) < 0.8
    xs = names, random_obs(steps, envs), random_obs(steps, envs), done, mask
    start = buffer, first, frames.reset(first, num_envs=envs)
    (buffer, _, _), seen = jax.lax.scan(act, start, xs)

    batch = jrp.sample(buffer, KEY, 512)
    expected = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[batch.action], seen)
    chex.assert_trees_all_equal(batch.obs, expected, strict=True)


def test_reset_and_push_work_under_vmap():
    frames = jrp.FrameStack(2)
    running = jax.vmap(frames.reset)(jnp.array([1, 2]))
    running = jax.vmap(frames.push)(running, jnp.array([3, 4]), jnp.array([0, 1]))
    assert running.tolist() == [[1, 3], [0, 4]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jrp.FrameStack(0), ValueError, "size must be at least 1"),
        (lambda: jrp.FrameStack(2, padding="edge"), ValueError, "padding"),
        (lambda: jrp.FrameStack(2, leaves=[]), TypeError, "leaves"),
        (lambda: jrp.FrameStack(2, leaves="a").reset({"b": 1}), ValueError, r"'a'.*\['b'\]"),
        (lambda: jrp.FrameStack(2, axis=2).reset(np.ones(3)), ValueError, "axis 2"),
        (lambda: jrp.FrameStack(2, concatenate=True).reset({"a": 1}), ValueError, r"obs\['a'\]"),
        (lambda: jrp.FrameStack(2).reset(np.ones(3), num_envs=4), ValueError, "num_envs"),
        (
            lambda: jrp.FrameStack(2).push(np.ones((2, 3, 5)), np.ones((3, 5)), np.zeros(3)),
            ValueError,
            r"reset\(obs, num_envs",
        ),
        (lambda: jrp.FrameStack(2).push(np.ones(2, np.uint8), 0.5, False), TypeError, "uint8"),
        (lambda: jrp.FrameStack(2).push(np.ones(2, np.uint8), 300, False), ValueError, "300"),
    ],
)
def test_bad_input_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
