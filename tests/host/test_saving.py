"""Tests that a `Replay` and a pure buffer open each other's checkpoints."""

import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.host import Closed, RateLimit, Replay
from jaxreplay.host.contents import Contents
from tests.backend import FIRST_FILE
from tests.host.comparing import PATIENCE, assert_same, assert_samples_alike
from tests.scripts import Setup, recorded

OBS = np.zeros(2, np.int32)
EXAMPLE = jrp.Transition(OBS, 0, 0.0, False, False, OBS, 0)
STEP = jrp.Transition(1, 0, 1.0, False, False, 2)


class Camera(NamedTuple):
    pixels: Any
    depth: Any


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"frame_stack": jrp.FrameStack(3, -1), "priority": jrp.Prioritized(0.3)},
        {"starts": jrp.Starts(length=2), "min_episode_length": 5},
    ],
)
def test_each_opens_the_others_checkpoint_and_goes_on_alike(options, tmp_path):
    steps, mask, _ = recorded(Setup(30, 3), 2, 72)
    mask[:20, 1] = False  # so that one environment is empty at the first saves
    buffer = jrp.init(EXAMPLE, 30, num_envs=3, **options)
    replay = Replay(EXAMPLE, 30, num_envs=3, **options)
    for start in range(0, 72, 6):
        replay.save(tmp_path / "replay", metadata={"step": start})
        jrp.save(tmp_path / "buffer", buffer)
        replay.close()
        replay = Replay.load(tmp_path / "buffer", directory=tmp_path / "files")
        assert_samples_alike(replay, buffer, start)
        assert_samples_alike(replay, buffer := jrp.load(tmp_path / "replay"), start)
        assert jrp.load_metadata(tmp_path / "replay") == {"step": start}
        own, kept = jax.tree.map(lambda leaf, t=start: leaf[t : t + 6], (steps, mask))
        priority = own.action if "priority" in options else None
        replay.extend(own, mask=kept, priority=priority)
        buffer = jrp.extend(buffer, own, mask=kept, priority=priority)
        assert_same(replay.stats(), jrp.stats(buffer))


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0", "0.4.0"])
def test_the_buffers_of_earlier_releases_open(release, tmp_path):
    with zipfile.ZipFile(
        Path(__file__).parents[1] / "migrations" / f"release-{release}.zip"
    ) as archive:
        archive.extractall(tmp_path)
    opened = 0
    for manifest in sorted(tmp_path.rglob("jaxreplay.json")):
        if isinstance(buffer := jrp.load(manifest.parent), jrp.Buffer):
            assert_samples_alike(Replay.load(manifest.parent), buffer)
            opened += 1
    assert opened


def test_classes_of_your_own_need_the_example(tmp_path):
    obs = Camera(np.ones(3, np.uint8), jnp.bfloat16(0.5))
    step = jrp.Transition(obs, 0, 1.0, False, False, obs)
    replay = Replay(step, 4)
    replay.add(step)
    replay.save(tmp_path)
    with pytest.raises(ValueError, match="like"):
        Replay.load(tmp_path)
    with pytest.raises(ValueError, match="does not match like"):
        Replay.load(tmp_path, step.replace(action=0.5))
    for like in (step, jrp.init(step, 4)):
        assert_same(Replay.load(tmp_path, like).sample(2), replay.sample(2))


@pytest.fixture
def resume(backend):
    """An event that every save of a `Replay` waits for before it reads any observation."""
    event = threading.Event()
    backend.before("write", FIRST_FILE, lambda: event.wait(PATIENCE))
    yield event
    event.set()


def counting(first, count, width=2):
    frames = np.arange(first, first + count + 1, dtype=np.int32).repeat(width).reshape(-1, width)
    t = frames[:-1, 0]
    return jrp.Transition(frames[:-1], t, 0 * t, t < 0, t < 0, frames[1:], t)


def test_the_random_stream_goes_on_after_a_load(tmp_path):
    replay = Replay(EXAMPLE, 64, seed=3)
    replay.extend(counting(0, 64))
    first = replay.sample(16)
    replay.save(tmp_path)
    assert_same(Replay.load(tmp_path).sample(16), replay.sample(16))
    assert_same(Replay.load(tmp_path, seed=3).sample(16), first)


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize(
    ("capacity", "on_disk", "options"),
    [
        (15, True, {}),
        (90, True, {"frame_stack": jrp.FrameStack(2), "priority": jrp.Prioritized()}),
        (15, False, {"priority": jrp.Prioritized()}),
        (90, True, {"min_episode_length": 3}),
    ],
)
def test_loading_with_another_capacity_is_a_resize(capacity, on_disk, options, tmp_path):
    steps, mask, _ = recorded(Setup(30, 3), 2, 40)
    halves = [jax.tree.map(lambda x, t=t: x[t : t + 20], (steps, mask)) for t in (0, 20)]
    buffer = jrp.init(EXAMPLE, 30, num_envs=3, **options)
    jrp.save(tmp_path / "saved", buffer := jrp.extend(buffer, halves[0][0], mask=halves[0][1]))
    directory = tmp_path / "files" if on_disk else None
    replay = Replay.load(tmp_path / "saved", capacity=capacity, directory=directory)
    buffer = jrp.resize(buffer, capacity=capacity)
    assert replay.capacity == capacity
    for t in range(20):
        assert_samples_alike(replay, buffer, t)
        step, kept = jax.tree.map(lambda leaf, t=t: leaf[t], halves[1])
        replay.add(step, mask=kept)
        buffer = jrp.add(buffer, step, mask=kept)
    assert_same(replay.stats(), jrp.stats(buffer))


def test_quick_background_saves_share_one_waiting_copy(tmp_path, resume):
    replay = Replay(EXAMPLE, 64, directory=tmp_path / "files")
    futures = set()
    for t in range(30):
        replay.extend(counting(t, 1), timeout=0)
        futures.add(replay.save(tmp_path / "saved", wait=False))
    assert len(futures) == 2
    resume.set()
    assert [future.result(PATIENCE) for future in futures] == [None, None]
    assert jrp.size(jrp.load(tmp_path / "saved")) == 30


def test_actors_overwrite_the_oldest_steps_as_soon_as_they_are_saved(tmp_path, backend):
    steps = counting(0, 1000, 2**10)
    example = jax.tree.map(lambda leaf: leaf[0], steps)
    replay = Replay(example, 1000, directory=tmp_path / "files", min_episode_length=1000)
    replay.extend(steps)
    halfway, resume = threading.Event(), threading.Event()

    def pause():
        halfway.set()
        assert resume.wait(PATIENCE)

    backend.before("write", "observations-0-6-", pause)
    done = replay.save(tmp_path / "saved", wait=False)
    try:
        assert halfway.wait(PATIENCE)
        replay.extend(counting(1000, 100, 2**10), timeout=0)
        with pytest.raises(TimeoutError, match="being saved"):
            replay.extend(counting(1100, 800, 2**10), timeout=0.01)
    finally:
        resume.set()
    replay.extend(counting(1100, 800, 2**10), timeout=PATIENCE)
    done.result(PATIENCE)
    saved = jrp.peek(jrp.load(tmp_path / "saved")).data
    np.testing.assert_array_equal(saved.obs, steps.obs)
    np.testing.assert_array_equal(saved.next_obs, steps.next_obs)


def test_an_actor_goes_on_if_the_save_ends_just_as_it_begins_to_wait(tmp_path, resume, monkeypatch):
    has_room = Contents.has_room

    def finish_the_save_afterwards(contents, envs):
        if not (answer := has_room(contents, envs)):
            resume.set()
            done.result(PATIENCE)
        return answer

    monkeypatch.setattr(Contents, "has_room", finish_the_save_afterwards)
    with ThreadPoolExecutor() as pool, Replay(STEP, 1, directory=tmp_path / "files") as replay:
        replay.add(STEP)
        done = replay.save(tmp_path / "saved", wait=False)
        pool.submit(replay.add, STEP.replace(obs=9)).result(PATIENCE)
        assert replay.sample(1).obs == [9]


def test_a_save_holds_back_actors_but_not_the_learner(tmp_path, resume):
    with Replay(STEP, 1, directory=tmp_path / "files", priority=jrp.Prioritized()) as replay:
        replay.add(STEP, priority=2.0)
        done = replay.save(tmp_path / "saved", wait=False)
        with pytest.raises(TimeoutError, match="being saved"):
            replay.add(STEP.replace(obs=9), timeout=0.01)
        index = replay.sample(1, timeout=0).index
        replay.update_priorities(index, [7.0])
    resume.set()
    done.result()
    buffer = jrp.load(tmp_path / "saved")
    assert jrp.transitions(buffer, index).next_obs.item() == 2
    assert jrp.priorities(buffer, index).item() == pytest.approx(2, rel=1e-3)
    with pytest.raises(Closed):
        replay.save(tmp_path / "saved")


def test_a_failed_save_or_load_leaves_everything_usable(tmp_path):
    replay = Replay(STEP, 4, directory=tmp_path / "files")
    with pytest.raises(ValueError, match="inside this Replay's directory"):
        replay.save(tmp_path / "files" / "saved")
    with pytest.raises(FileExistsError):
        replay.save(tmp_path)
    replay.add(STEP, timeout=0)
    replay.save(tmp_path / "saved")
    next((tmp_path / "saved").rglob("observations-*")).write_bytes(b"damaged")
    with pytest.raises(ValueError, match="Cannot load"):
        Replay.load(tmp_path / "saved", directory=tmp_path / "other")
    assert not [*(tmp_path / "other").glob("*")]
    jrp.save(tmp_path / "ring", jrp.init_ring(0, 4))
    with pytest.raises(ValueError, match="contains a ring"):
        Replay.load(tmp_path / "ring")


@pytest.mark.parametrize("wait", [True, False])
def test_actors_go_on_after_a_failed_save(wait, tmp_path):
    replay = Replay(EXAMPLE, 4, directory=tmp_path / "files")
    replay.extend(counting(0, 4))
    with pytest.raises(FileExistsError) as raised:
        replay.save(tmp_path, wait=wait).result()
    replay.extend(counting(4, 40), timeout=5)
    assert raised.value  # It is still alive, and so is its traceback.
    assert replay.stats().overwritten == 40


def test_loaded_transitions_count_towards_min_size_only(tmp_path):
    jrp.save(tmp_path, jrp.extend(jrp.init(STEP, 9), jax.tree.map(lambda x: np.full(9, x), STEP)))
    replay = Replay.load(tmp_path, rate_limit=RateLimit(1, min_size=5, tolerance=2))
    replay.add(STEP, timeout=0)
    replay.sample(3, timeout=0)
    with pytest.raises(TimeoutError):
        replay.sample(1, timeout=0)


@pytest.mark.slow
def test_saving_and_loading_never_hold_all_observations(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (101, 2**16), np.uint8)
    t = np.arange(100)
    steps = jrp.Transition(frames[:-1], t, t, t == 99, t < 0, frames[1:])
    replay = Replay(jax.tree.map(lambda leaf: leaf[0], steps), 2000, directory=tmp_path / "a")
    for _ in range(20):
        replay.extend(steps)
    tracemalloc.start()
    try:
        replay.save(tmp_path / "saved")
        loaded = Replay.load(tmp_path / "saved", directory=tmp_path / "b")
        assert tracemalloc.get_traced_memory()[1] < 2000 * 2**16 / 4
    finally:
        tracemalloc.stop()
    assert_same(loaded.sample(8), replay.sample(8))
