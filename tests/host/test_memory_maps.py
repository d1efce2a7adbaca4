"""Tests the directory of a `Replay`, and filling a `Replay` from a dataset."""

import errno
import gc
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.host import RateLimit, Replay
from tests.backend import limit_chunks
from tests.host.comparing import assert_samples_alike

STEP = jrp.Transition(1, 0, 1.0, False, False, 2)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def episodes(count, length=10, frame=(2,)):
    rng = np.random.default_rng(0)
    for number in range(count):
        yield {
            "observations": rng.integers(0, 255, (length + 1, *frame), np.uint8),
            "actions": np.arange(length),
            "rewards": rng.random(length),
            "terminated": number % 2 == 0,
        }


def test_a_directory_in_use_raises_and_is_untouched(tmp_path):
    replay = Replay(STEP, 8, directory=tmp_path / "new" / "folder")
    replay.add(STEP)
    before = contents(tmp_path / "new" / "folder")
    with pytest.raises(FileExistsError, match="Another Replay"):
        Replay(STEP, 8, directory=tmp_path / "new" / "folder")
    assert contents(tmp_path / "new" / "folder") == before
    assert replay.sample(1).next_obs.item() == 2


def test_a_directory_with_other_files_raises_and_is_untouched(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        Replay(STEP, 8, directory=tmp_path)
    assert contents(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.skipif(os.name != "posix", reason="makes flock fail")
def test_a_file_system_without_locks_is_named_as_the_cause(tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(OSError, match="does not support file locks"):
        Replay(STEP, 8, directory=tmp_path)


def test_closing_from_any_thread_or_dropping_frees_the_directory(tmp_path):
    replay = Replay(STEP, 8, directory=tmp_path)
    closer = threading.Thread(target=replay.close)
    closer.start()
    closer.join()
    assert not contents(tmp_path)
    Replay(STEP, 8, directory=str(tmp_path)).add(STEP)
    gc.collect()
    assert not contents(tmp_path)


@pytest.mark.slow
def test_the_directory_of_a_killed_process_is_used_again(tmp_path):
    program = (
        "import sys, jaxreplay as jrp\n"
        "step = jrp.Transition((7, 7), 0, 1.0, False, False, (7, 7))\n"
        "replay = jrp.host.Replay(step, 8, directory=sys.argv[1])\n"
        "print('ready', flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) as owner:
        try:
            assert owner.stdout.readline().strip() == b"ready"
            with pytest.raises(FileExistsError, match="Another Replay"):
                Replay(STEP, 8, directory=tmp_path)
        finally:
            owner.kill()
    with Replay(STEP, 8, directory=tmp_path) as replay:
        assert len(replay) == 0
        assert len(contents(tmp_path)) == 2


def test_too_little_disk_space_raises_at_the_start(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match=r"need 7\.8\d+ KiB .* 100 bytes free") as raised:
        Replay(STEP, 1000, directory=tmp_path)
    assert raised.value.errno == errno.ENOSPC
    assert not contents(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="counts the blocks that Linux has reserved")
def test_every_block_is_reserved_at_the_start(tmp_path, monkeypatch):
    with Replay(STEP, 100_000, directory=tmp_path):
        [file] = (path.stat() for path in tmp_path.glob("*.bin"))
        assert 512 * file.st_blocks >= file.st_size > 800_000

    def over_quota(*arguments):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "posix_fallocate", over_quota)
    with pytest.raises(OSError, match=r"quota exceeded\. The observations need"):
        Replay(STEP, 8, directory=tmp_path)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("container", "options"),
    [(list, {}), (iter, {}), (iter, {"capacity": 25, "keep_newest": True})],
)
def test_from_episodes_matches_the_pure_reader(container, options, tmp_path):
    summaries = []
    options = options | {"progress": False, "report": summaries.append}
    options["frame_stack"] = jrp.FrameStack(2)
    buffer = jrp.datasets.from_episodes(episodes(5), **options)
    replay = Replay.from_episodes(container(episodes(5)), directory=tmp_path / "new", **options)
    assert replay.capacity == buffer.capacity
    assert summaries[0] == summaries[1]
    assert_samples_alike(replay, buffer)


def test_from_arrays_shows_progress_and_starts_a_rate_limit_in_balance(capsys):
    t = np.arange(50)
    data = {"observations": t, "actions": t, "rewards": t, "terminals": t % 10 == 9}
    replay = Replay.from_arrays(data, rate_limit=RateLimit(1, min_size=5, tolerance=48))
    assert "Filling the buffer" in capsys.readouterr().err
    assert_samples_alike(replay, jrp.datasets.from_arrays(data, progress=False))
    with pytest.raises(TimeoutError):
        replay.sample(9, timeout=0)


@pytest.mark.parametrize("container", [list, iter, None])
def test_a_warning_counts_each_loss_once_and_points_at_the_caller(container):
    demo = {"observations": [0, 1], "actions": [0, 0], "rewards": [0, 1], "truncated": [0, 1]}
    demo["terminated"] = [0, 0]
    read = Replay.from_episodes if container else Replay.from_arrays
    with pytest.warns(UserWarning, match="dropped the action and the reward in 1 row") as caught:
        read(container([demo]) if container else demo, progress=False, incomplete_steps="warn")
    assert [warning.filename for warning in caught] == [__file__]


def test_a_dataset_that_fails_leaves_no_files(tmp_path):
    with pytest.raises(ValueError, match="more than capacity"):
        Replay.from_episodes(episodes(5), directory=tmp_path, capacity=20, progress=False)
    assert not contents(tmp_path)


@pytest.mark.slow
def test_a_dataset_is_never_in_memory_at_once(tmp_path, monkeypatch):
    limit_chunks(monkeypatch, size=2**21)
    # The first use imports and compiles, which takes memory of its own.
    Replay.from_episodes(episodes(200, frame=(2**15,)), directory=tmp_path, progress=False).close()
    tracemalloc.start()
    try:
        data = episodes(200, frame=(2**15,))
        with Replay.from_episodes(data, directory=tmp_path, progress=False) as replay:
            assert len(replay) == 2000
        assert tracemalloc.get_traced_memory()[1] < 2000 * 2**15 / 4
    finally:
        tracemalloc.stop()
