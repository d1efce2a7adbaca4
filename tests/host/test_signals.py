"""Tests that a signal handler can save a `Replay`, whichever call the signal interrupts."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxreplay as jrp
from jaxreplay.host import Replay, saving
from jaxreplay.host.observations import Observations
from jaxreplay.io import places
from jaxreplay.operations import updating
from tests.signals import handled, signal_at_next_call

STEP = jrp.Transition(1, 0, 1.0, False, False, 2)
PATIENCE = 60  # seconds after which a test fails instead of hanging


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_a_handler_saves_only_whole_steps(name, tmp_path, monkeypatch):
    if (number := getattr(signal, name, None)) is None:
        pytest.skip(f"this platform has no {name}")
    replay = Replay(STEP, 4)
    signal_at_next_call(monkeypatch, Observations, "write", number)
    with handled(number, lambda: replay.save(tmp_path)):
        replay.add(STEP)
    assert Replay.load(tmp_path).sample(1).next_obs.item() == 2


def test_a_handler_can_wait_for_a_background_save(tmp_path, monkeypatch):
    resume, write = threading.Event(), saving.write
    monkeypatch.setattr(saving, "write", lambda *args: resume.wait(PATIENCE) and write(*args))
    replay = Replay(STEP, 4, priority=jrp.Prioritized())
    replay.add(STEP)
    index = replay.sample(1).index
    earlier = replay.save(tmp_path, wait=False)

    def save_again():
        resume.set()
        earlier.result(PATIENCE)  # `save` waits for this too, but without a limit
        replay.save(tmp_path)

    signal_at_next_call(monkeypatch, updating, "update_priorities")
    with handled(signal.SIGTERM, save_again):
        replay.update_priorities(index, [7.0])
    assert jrp.priorities(jrp.load(tmp_path), index).item() == pytest.approx(7, rel=1e-3)
    replay.add(STEP, timeout=0)


def test_a_handler_can_save_while_an_actor_waits_for_the_interrupted_sample(tmp_path, monkeypatch):
    replay = Replay(STEP, 1)
    replay.add(STEP)

    def overwrite():
        pool.submit(replay.add, STEP.replace(obs=8, next_obs=9))
        time.sleep(0.2)

    signal_at_next_call(monkeypatch, Observations, "read", first=overwrite)
    with (
        ThreadPoolExecutor(2) as pool,
        handled(signal.SIGTERM, lambda: pool.submit(replay.save, tmp_path).result(PATIENCE)),
    ):
        assert replay.sample(1).next_obs.item() == 2
    assert jrp.size(jrp.load(tmp_path)) == 1


def test_a_handler_can_save_over_the_save_that_it_interrupts(tmp_path, monkeypatch):
    replay = Replay(STEP, 4)
    replay.add(STEP)

    def save_again():
        replay.save(tmp_path, wait=False, metadata={"by": "handler"}).result(PATIENCE)

    signal_at_next_call(monkeypatch, places, "commit")
    with handled(signal.SIGTERM, save_again):
        replay.save(tmp_path, metadata={"by": "loop"})
    assert jrp.load_metadata(tmp_path) == {"by": "handler"}


def test_ctrl_c_ends_a_save_at_once(tmp_path, monkeypatch):
    replay = Replay(STEP, 4)
    replay.save(tmp_path, metadata={"step": 1})
    signal_at_next_call(monkeypatch, places, "commit", signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        replay.save(tmp_path, metadata={"step": 2})
    assert jrp.load_metadata(tmp_path) == {"step": 1}
    replay.add(STEP, timeout=0)
