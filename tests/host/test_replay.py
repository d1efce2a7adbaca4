"""Tests that a `Replay` returns exactly what a pure buffer returns, and rejects bad input."""

import copy
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.host import Closed, Replay
from tests.host.comparing import assert_same, assert_samples_alike
from tests.scripts import Setup, World, random_script, recorded

OBS = np.zeros(2, np.int32)
EXAMPLE = jrp.Transition(OBS, 0, 0.0, False, False, OBS, 0)
STEP = jrp.Transition(OBS + 1, 0, 1.0, False, False, OBS + 2, 0)


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize(
    ("capacity", "options"),
    [
        (21, {"frame_stack": jrp.FrameStack(3), "min_episode_length": 4}),
        (3, {}),
        (21, {"priority": jrp.Prioritized(), "min_episode_length": 100}),
        (21, {"frame_stack": jrp.FrameStack(3, -1, padding="repeat")}),
        (21, {"frame_stack": jrp.FrameStack(2, concatenate=True), "starts": jrp.Starts(length=2)}),
        (21, {"frame_stack": jrp.FrameStack(2, 1)}),
        (30, {"starts": jrp.Starts(episodes=True)}),
    ],
)
def test_every_step_matches_the_pure_buffer(capacity, options, tmp_path):
    world, rng = World(Setup(capacity, 3)), np.random.default_rng(0)
    buffer = jrp.init(EXAMPLE, capacity, num_envs=3, **options)
    with Replay(EXAMPLE, capacity, num_envs=3, directory=tmp_path, **options) as replay:
        for t, events in enumerate(random_script(0, 100, 3)):
            step, mask = world.step(events)
            priority = rng.random(3) if "priority" in options and t % 2 else None
            buffer = jrp.add(buffer, step, mask=mask, priority=priority)
            for envs in np.split(rng.permutation(3), [rng.integers(4)]):
                own = jax.tree.map(lambda leaf, envs=envs: leaf[envs], (step, mask, priority))
                replay.add(own[0], envs=envs, mask=own[1], priority=own[2])
            batch = assert_samples_alike(replay, buffer, t)
            if "priority" in options:
                buffer = jrp.update_priorities(buffer, batch.index, batch.reward)
                replay.update_priorities(batch.index, batch.reward)
        assert_same(replay.stats(), jrp.stats(buffer))
        assert replay.stats().breaks > 0


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize("capacity", [21, 3, 600])
def test_extend_matches_the_pure_buffer(capacity):
    steps, mask, _ = recorded(Setup(capacity, 3, discount_shape=()), 1, 300)
    example = EXAMPLE.replace(discount=1.0)
    buffer = jrp.extend(jrp.init(example, capacity, num_envs=3), steps, mask=mask)
    replay = Replay(example, capacity, num_envs=3)
    for envs, times in [([2, 0], slice(7)), (1, slice(300)), ([0, 2], slice(7, 300))]:
        own, own_mask = jax.tree.map(lambda x, t=times, e=envs: x[t, e], (steps, mask))
        replay.extend(own, envs=envs, mask=own_mask)
    assert_samples_alike(replay, buffer)
    assert_same(replay.stats(), jrp.stats(buffer))


def test_nested_observations_with_one_stacked_leaf(tmp_path):
    rng = np.random.default_rng(0)
    obs = {
        "pixels": rng.integers(1, 255, (13, 4, 5, 3), np.uint8),
        "state": (rng.random((13, 2)).astype(jnp.bfloat16), rng.random(13) < 0.5),
        "empty": np.zeros((13, 0), np.float32),
    }
    before, after = (jax.tree.map(lambda x, t=t: x[t], obs) for t in (slice(12), slice(1, 13)))
    t, keys = np.arange(12), jax.random.split(jax.random.key(0), 12)
    steps = jrp.Transition(before, t, t, t == 5, t < 0, after, {"key": keys})
    example = jax.tree.map(lambda leaf: leaf[0], steps)
    stack = jrp.FrameStack(3, axis=-1, concatenate=True, leaves=["pixels"])
    replay = Replay(example, 8, frame_stack=stack, directory=tmp_path)
    replay.extend(steps)
    buffer = jrp.extend(jrp.init(example, 8, frame_stack=stack), steps)
    assert assert_samples_alike(replay, buffer).obs["pixels"].shape == (32, 4, 5, 9)
    for shape in [(), (2, 3)]:
        assert_same(replay.sample(shape, key=keys[0]), jrp.sample(buffer, keys[0], shape))


@pytest.mark.parametrize("on_disk", [False, True])
def test_rounding_errors_and_nan_are_not_resets(on_disk, tmp_path):
    one, near = np.float32(1), np.nextafter(np.float32(1), np.float32(2))
    obs, next_obs = [0, near, np.nan, -0.0, 1.001, near], [one, np.nan, 0.0, one, one, 2]
    t = np.arange(6)
    steps = jrp.Transition(np.float32(obs), t, t, t == 4, t < 0, np.float32(next_obs))
    example = jax.tree.map(lambda leaf: leaf[0], steps)
    replay = Replay(example, 8, directory=tmp_path if on_disk else None)
    replay.extend(steps)
    assert replay.stats().breaks == 1
    assert_samples_alike(replay, jrp.extend(jrp.init(example, 8), steps))


def test_staged_steps_and_jax_arrays_are_accepted():
    replay, staging = Replay(EXAMPLE, 12, num_envs=3), jrp.Staging(EXAMPLE, 4, num_envs=2)
    pair = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), STEP)
    staging.add(pair)
    replay.extend(staging.take(), envs=range(1, 3))
    replay.add(pair, envs=jnp.array([0, 1]), mask=jnp.array([False, True]))
    assert replay.stats().sizes.tolist() == [0, 2, 1]


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize(
    ("on_disk", "options"),
    [
        (True, {"priority": jrp.Prioritized(), "frame_stack": jrp.FrameStack(2)}),
        (False, {"priority": jrp.Prioritized(), "starts": jrp.Starts(length=2)}),
        (False, {"starts": jrp.Starts(episodes=True)}),
        (True, {"min_episode_length": 4}),
    ],
)
def test_a_few_of_many_environments_match_the_pure_buffer(on_disk, options, tmp_path):
    world, rng = World(Setup(4200, 700)), np.random.default_rng(0)
    buffer = jrp.init(EXAMPLE, 4200, num_envs=700, **options)
    replay = Replay(EXAMPLE, 4200, num_envs=700, directory=tmp_path if on_disk else None, **options)
    for t, events in enumerate(random_script(0, 80, 12)):
        every = np.full(700, "masked", object)
        every[[0, 1, 2, 7, 8, 9, 300, 301, 500, 697, 698, 699]] = events
        step, mask = world.step(every)
        priority = 9 * rng.random(700) if "priority" in options and t % 3 == 0 else None
        buffer = jrp.add(buffer, step, mask=mask, priority=priority)
        for env in rng.permutation(np.flatnonzero(mask)):
            own = jax.tree.map(lambda leaf, env=env: leaf[env], (step, priority))
            replay.add(own[0], envs=env, priority=own[1])
        if rng.random() < 0.3:
            assert_samples_alike(replay, buffer, t)
    assert_same(replay.stats(), jrp.stats(buffer))


def test_other_environments_and_lengths_compile_nothing(caplog):
    replay = Replay(EXAMPLE, 4000, num_envs=4)

    def add(envs, time):
        steps = jax.tree.map(lambda x: np.broadcast_to(x, (time, len(envs), *np.shape(x))), STEP)
        replay.extend(steps, envs=envs)
        replay.add(jax.tree.map(lambda leaf: leaf[0], steps), envs=envs)
        return len(replay)

    add([0], 2)
    add([1, 2], 300)
    with jax.log_compiles():
        add([3, 1], 5)
        assert add([0, 1, 2, 3], 150) == 1221
    assert not caplog.records


def test_the_caller_may_reuse_its_arrays_at_once(tmp_path):
    replay, obs = Replay(EXAMPLE, 8, directory=tmp_path), np.zeros((2, 2), np.int32)
    for t in range(3):
        obs[0], obs[1] = t, t + 1
        replay.add(STEP.replace(obs=obs[0], next_obs=obs[1]))
    obs[:] = -1
    assert replay.read(lambda buffer, _: jrp.peek(buffer, 3).data.obs[:, 0]).tolist() == [0, 1, 2]


def test_waiting_steps_take_bounded_memory():
    frame = np.zeros(2**16, np.uint8)
    replay = Replay(step := STEP.replace(obs=frame, next_obs=frame), 4)
    for _ in range(100):
        replay.add(step)
    tracemalloc.start()
    try:
        for _ in range(600):
            replay.add(step)
        assert tracemalloc.get_traced_memory()[1] < 600 * 2 * frame.nbytes / 3
    finally:
        tracemalloc.stop()
    assert replay.stats().overwritten == 696


def test_sampling_nothing_raises():
    replay = Replay(EXAMPLE, 8, starts=jrp.Starts(length=2))
    for _ in range(2):
        for call in (replay.sample, replay.sample_sequences):
            with pytest.raises(ValueError, match=r"nothing to sample.*can_sample.*rate_limit"):
                call(2)
        with pytest.raises(ValueError, match="nothing to sample"):
            replay.read(lambda buffer, key: jrp.draw(buffer, key, 2), count=2)
        replay.add(STEP.replace(next_obs=STEP.obs))
    assert replay.sample_sequences(2).valid.all()


def test_a_seed_repeats_its_batches_and_later_adds_do_not_change_them():
    steps, mask, _ = recorded(Setup(21, 3), 1, 20)
    replays = [Replay(EXAMPLE, 21, num_envs=3, seed=seed) for seed in (1, 1, 2)]
    for replay in replays:
        replay.extend(steps, mask=mask)
    first, same, other = (replay.sample(32) for replay in replays)
    assert first.extras.tolist() != other.extras.tolist()
    assert first.extras.tolist() != replays[0].sample(32).extras.tolist()
    replays[0].extend(jax.tree.map(np.zeros_like, steps))
    assert_same(first, same)
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(first))


@pytest.mark.parametrize(
    ("step", "options", "error", "message"),
    [
        (STEP, {"envs": 3}, ValueError, "numbered from 0 to 2"),
        (STEP, {"envs": -1}, ValueError, "numbered from 0 to 2"),
        (STEP, {"envs": [1, 1]}, ValueError, "twice"),
        (STEP, {"envs": [True, False]}, TypeError, "use mask"),
        (STEP, {"envs": [0, 1]}, ValueError, r"transition.obs has shape \(2,\)"),
        (STEP, {"envs": 0, "priority": 1.0}, ValueError, "no priorities"),
        (STEP, {"envs": 0, "timeout": -1}, ValueError, "timeout"),
        (STEP.replace(next_obs=OBS + 0.5), {"envs": 0}, TypeError, "next_obs has dtype"),
    ],
)
def test_a_bad_add_raises_and_changes_nothing(step, options, error, message):
    replay = Replay(EXAMPLE, 3, num_envs=3)
    replay.add(STEP, envs=0)
    before = replay.sample(4, key=jax.random.key(0))
    with pytest.raises(error, match=message):
        replay.add(step, **options)
    assert_same(replay.sample(4, key=jax.random.key(0)), before)


def test_use_under_jit_raises_and_loses_nothing():
    replay = Replay(EXAMPLE, 8)
    replay.add(STEP)
    for call in (lambda: replay.add(STEP), lambda: replay.sample(2)):
        with pytest.raises(TypeError, match="inside jit"):
            jax.jit(call)()
    assert len(replay) == 1
    assert replay.sample(1).obs.tolist() == [[1, 1]]


def test_a_closed_replay_raises_and_cannot_be_copied():
    with Replay(EXAMPLE, 8, priority=jrp.Prioritized()) as replay:
        assert not replay.can_sample()
        replay.add(STEP)
        index = replay.sample(1).index
        assert repr(replay) == "Replay(1 of 8 transitions, in RAM)"
        for duplicate in (copy.copy, pickle.dumps):
            with pytest.raises(TypeError, match="between threads"):
                duplicate(replay)
    for call in (
        lambda: replay.add(STEP),
        lambda: replay.sample(1),
        lambda: replay.sample_sequences(1, 2),
        lambda: replay.update_priorities(index, [1.0]),
    ):
        with pytest.raises(Closed):
            call()
    replay.close()
    assert len(replay) == 1
