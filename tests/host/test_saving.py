"""Tests that a `Replay` and a pure buffer open each other's checkpoints."""

import threading
import tracemalloc
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.host import Closed, RateLimit, Replay, saving
from tests.host.comparing import assert_same, assert_samples_alike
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
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_the_buffers_of_earlier_releases_open(release, tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "io" / f"release-{release}.zip") as archive:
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


def test_a_save_holds_back_actors_but_not_the_learner(tmp_path, monkeypatch):
    resume, write = threading.Event(), saving.write
    monkeypatch.setattr(saving, "write", lambda *args: resume.wait(60) and write(*args))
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
