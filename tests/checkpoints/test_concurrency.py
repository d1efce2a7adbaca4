"""Tests with real processes that save concurrently, die while saving, or save during a load."""

import gc
import itertools
import signal
import subprocess
import threading
import time

import jax
import pytest

import jaxreplay as jrp
from tests.backend import FIRST_FILE
from tests.checkpoints.test_safety import first_item, linux_only, python
from tests.helpers import counting_ring

SAVER = """
import os, random, time
saved, stop, mine = *sys.argv[1:3], ring(int(sys.argv[3]))
while not os.path.exists(stop):
    if sys.argv[3] == "1":
        jrp.save(saved, mine)
    else:
        jrp.save(saved, mine, wait=False).result()
    time.sleep(random.random() / 10)
"""
HANGING_SAVER = """
import signal
from tests.backend import LAST_FILE, Backend
def hang():
    print("saving", flush=True)
    signal.pause()
Backend().before("write", LAST_FILE, hang)
jrp.save(sys.argv[1], ring(1))
"""


@pytest.mark.slow
def test_loads_are_complete_while_two_processes_keep_saving(tmp_path):
    saved, stop, seen = tmp_path / "saved", tmp_path / "stop", [0]
    jrp.save(saved, counting_ring(1000))
    with python(SAVER, saved, stop, 1) as one, python(SAVER, saved, stop, 2) as other:
        try:
            while len(seen) < 12 and one.poll() is None and other.poll() is None:
                if (first := first_item(saved)) != seen[-1]:
                    seen.append(first)
        finally:
            stop.touch()
    assert (one.returncode, other.returncode) == (0, 0)
    assert set(seen) == {0, 1, 2}
    assert first_item(saved) in (1, 2)
    assert len([*saved.glob("jaxreplay-data-*")]) == 1


@pytest.mark.slow
@linux_only
def test_a_second_saver_waits_until_the_first_is_killed(tmp_path):
    jrp.save(tmp_path, counting_ring(1000, first=7))
    second = threading.Thread(target=jrp.save, args=(tmp_path, counting_ring(1000, first=2)))
    with python(HANGING_SAVER, tmp_path) as first:
        try:
            assert first.stdout.readline() == "saving\n"
            second.start()
            time.sleep(1)
            assert second.is_alive()
            assert first_item(tmp_path) == 7
        finally:
            first.send_signal(signal.SIGKILL)
    second.join(60)
    assert first_item(tmp_path) == 2
    assert len([*tmp_path.glob("jaxreplay-data-*")]) == 1


@pytest.mark.parametrize("name", ["streams-0-0", "items-0-0"])
def test_a_load_interrupted_by_a_save_returns_the_new_checkpoint(name, tmp_path, backend):
    jrp.save(tmp_path, counting_ring(1000, first=1))
    backend.before(
        "read", name, lambda: jrp.save(tmp_path, counting_ring(1000, first=2)), once=True
    )
    assert first_item(tmp_path) == 2


def test_nonstop_saves_restart_a_load_only_a_few_times(tmp_path, backend):
    rings, stop = [counting_ring(1000, first=n) for n in range(50)], threading.Event()
    jrp.save(tmp_path, rings[-1])
    loader, attempts = threading.current_thread(), []

    def keep_saving():
        for ring in itertools.cycle(rings):
            jrp.save(tmp_path, ring)
            if stop.is_set():
                return

    def slow_down():
        if threading.current_thread() is loader:
            attempts.append(None)
            assert len(attempts) <= 3
            time.sleep(0.3)  # long enough for several saves

    backend.before("read", FIRST_FILE, slow_down)
    (saver := threading.Thread(target=keep_saving)).start()
    try:
        assert first_item(tmp_path) in range(50)
    finally:
        stop.set()
        saver.join()


@linux_only
def test_a_read_only_checkpoint_loads(tmp_path):
    jrp.save(tmp_path, counting_ring(1000, first=4))
    (tmp_path / "jaxreplay.lock").unlink()  # release 0.1 did not write a lock file
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    before = {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}
    try:
        assert first_item(tmp_path) == 4
        # The root user can write despite the permissions, so also check that no file changed.
        assert before == {x: x.stat().st_mtime_ns for x in [tmp_path, *tmp_path.rglob("*")]}
    finally:
        subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)


def test_a_load_that_starts_again_lets_go_of_its_first_buffer(tmp_path, backend):
    def count_buffers():
        counts.append(sum(array.shape == (1238,) for array in jax.live_arrays()))

    counts = []
    jrp.save(tmp_path, counting_ring(1237))
    backend.before("read", "items-0-0", lambda: jrp.save(tmp_path, counting_ring(1000)), once=True)
    backend.before("read", FIRST_FILE, count_buffers)
    gc.collect()
    gc.disable()
    try:
        jrp.load(tmp_path)
    finally:
        gc.enable()
    assert counts == [1, 0]
