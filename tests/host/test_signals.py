"""Tests that a `Replay` survives real signals, whichever moment they arrive at."""

import contextlib
import itertools
import os
import random
import signal
import threading
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.host import Closed, RateLimit, Replay
from tests.backend import LAST_FILE
from tests.host.comparing import PATIENCE
from tests.signals import handled

STEP = jrp.Transition(1, 0, 1.0, False, False, 2)
pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def steps_from(first, count):
    """Returns steps whose every field follows from their number, in episodes of five steps."""
    t = np.arange(first, first + count)
    return jrp.Transition(t, t, 0 * t, t % 5 == 4, t < 0, np.where(t % 5 == 4, -t, t + 1))


def everything(buffer, key=None):
    return jrp.peek(buffer)


def assert_whole(stored):
    """Checks that the stored steps are consecutive, and each is as `steps_from` made it."""
    got = jax.tree.map(lambda leaf: np.asarray(leaf)[np.asarray(stored.valid)], stored.data)
    expected = steps_from(got.action[0], len(got.action))
    for name in ("obs", "action", "terminated", "next_obs"):
        assert getattr(got, name).tolist() == getattr(expected, name).tolist()


def train(replay):
    """Makes every kind of call once. It can be interrupted, and then called again."""
    batch = replay.sample(4)
    assert (batch.obs == batch.action).all()
    replay.update_priorities(batch.index, np.ones(4))
    t = int(replay.read(everything).data.action.max()) + 1
    replay.add(jax.tree.map(lambda leaf: leaf[0], steps_from(t, 1)))
    replay.extend(steps_from(t + 1, 7))


@pytest.fixture
def replay(tmp_path):
    with Replay(STEP, 16, directory=tmp_path / "files", priority=jrp.Prioritized()) as replay:
        replay.extend(steps_from(0, 16))
        for _ in range(2):
            train(replay)
        yield replay


@contextlib.contextmanager
def signals(number, handler):
    """Sends this process one signal after another, each at a random moment after `handler` ends."""
    ready, stop, rng = threading.Semaphore(), threading.Event(), random.Random(0)

    def send():
        while ready.acquire() and not stop.wait(rng.random() * 0.004):
            os.kill(os.getpid(), number)

    with handled(number, lambda: handler(ready.release)):
        (sender := threading.Thread(target=send)).start()
        try:
            yield ready.release
        finally:
            signal.signal(number, signal.SIG_IGN)
            stop.set()
            ready.release()
            sender.join()


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize("count", [30, 2000])
def test_a_handler_saves_a_correct_checkpoint_at_any_moment(replay, count, tmp_path):
    checked = []

    def save(send_next):
        if saving := replay.save(tmp_path / "saved", wait=len(checked) % 2 == 0):
            pending.append(saving)  # The interrupted call goes on while this is written.
        checked.append(None)

    pending = []
    with signals(signal.SIGUSR1, save) as send_next:
        for done in range(count):
            while len(checked) == done:
                train(replay)
            while pending:
                pending.pop().result(PATIENCE)
            assert_whole(everything(jrp.load(tmp_path / "saved")))
            send_next()
    assert_whole(replay.read(everything))


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize("count", [200, 4000])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_whole_steps_and_other_handlers(replay, count, tmp_path):
    armed, turns = [], itertools.count()

    def interrupt(send_next):
        send_next()
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    with handled(signal.SIGTERM, list), signals(signal.SIGINT, interrupt):
        handlers = [*map(signal.getsignal, (signal.SIGTERM, signal.SIGINT))]
        for _ in range(count):
            try:
                armed.append(True)
                while armed:  # Python ignores an error in a callback of the garbage collector.
                    train(replay) if next(turns) % 50 else replay.save(tmp_path / "saved")
            except KeyboardInterrupt:
                pass
            assert_whole(replay.read(everything))
        assert [*map(signal.getsignal, (signal.SIGTERM, signal.SIGINT))] == handlers
    assert replay.stats().breaks == 0
    replay.save(tmp_path / "saved")
    assert_whole(everything(jrp.load(tmp_path / "saved")))


def test_a_handler_closes_at_any_moment(tmp_path):
    for _ in range(10):
        replay = Replay(STEP, 16, directory=tmp_path, priority=jrp.Prioritized())
        replay.extend(steps_from(0, 16))
        train(replay)
        with pytest.raises(Closed), signals(signal.SIGTERM, lambda _, x=replay: x.close()):
            while True:
                train(replay)
        assert not [*tmp_path.iterdir()]


def test_a_handler_saves_while_the_interrupted_call_waits_for_the_rate_limit(tmp_path):
    replay = Replay(STEP, 4, rate_limit=RateLimit(1, min_size=2, tolerance=1))
    replay.add(STEP)

    def save_and_close():
        replay.save(tmp_path)
        replay.close()

    with handled(signal.SIGTERM, save_and_close), pytest.raises(Closed):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
        replay.sample(1, timeout=PATIENCE)
    assert jrp.size(jrp.load(tmp_path)) == 1


def test_a_handler_can_save_over_the_save_that_it_interrupts(tmp_path, backend):
    replay = Replay(STEP, 4)
    replay.add(STEP)

    def save_again():
        replay.save(tmp_path, wait=False, metadata={"by": "handler"}).result(PATIENCE)

    backend.before("write", LAST_FILE, lambda: signal.raise_signal(signal.SIGTERM), once=True)
    with handled(signal.SIGTERM, save_again):
        replay.save(tmp_path, metadata={"by": "loop"})
    assert jrp.load_metadata(tmp_path) == {"by": "handler"}


def test_ctrl_c_gives_up_a_save_and_keeps_the_earlier_one(tmp_path, backend):
    replay, interrupted = Replay(STEP, 4), threading.Event()
    replay.save(tmp_path, metadata={"step": 1})

    def interrupt():
        signal.raise_signal(signal.SIGINT)
        assert interrupted.wait(PATIENCE)

    backend.before("write", LAST_FILE, interrupt)
    with pytest.raises(KeyboardInterrupt):
        replay.save(tmp_path, metadata={"step": 2})
    interrupted.set()
    assert jrp.load_metadata(tmp_path) == {"step": 1}
    replay.add(STEP, timeout=0)


def test_ctrl_c_ends_the_wait_for_another_process_to_save(tmp_path):
    ring = jrp.init_ring(0, 4)
    jrp.save(tmp_path, ring, metadata={"step": 1})
    with filelock.FileLock(tmp_path / "jaxreplay.lock"):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            jrp.save(tmp_path, ring, metadata={"step": 2})
        for thread in [x for x in threading.enumerate() if x.name == "jaxreplay"]:
            thread.join(PATIENCE)
            assert not thread.is_alive()
    assert jrp.load_metadata(tmp_path) == {"step": 1}


def test_the_package_never_sets_a_handler():
    """Even restoring a Python handler removes one from C, such as JAX's for pre-emption."""
    sources = [path.read_text() for path in Path(jrp.__file__).parent.rglob("*.py")]
    assert not [text for text in sources if "import signal" in text or "from signal" in text]
