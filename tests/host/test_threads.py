"""Tests a `Replay` under many threads, its rate limit, and everything that ends a wait."""

import itertools
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.host import Closed, RateLimit, Replay
from tests.host.comparing import PATIENCE
from tests.scripts import Setup, recorded

OBS = np.zeros(2, np.int32)
EXAMPLE = jrp.Transition(OBS, 0, 0.0, False, False, OBS, 0)
STEP = jrp.Transition(0, 0, 1.0, False, False, 0)


def steps(count):
    return jax.tree.map(lambda leaf: np.full(count, leaf), STEP)


def until_waiting(replay, call, count=1):
    deadline = time.monotonic() + PATIENCE
    while len(replay._worker.waiting[call]) < count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize("capacity", [64, 1600])
def test_many_actors_and_learners_agree_with_the_model(capacity, tmp_path):
    data, mask, model = recorded(Setup(capacity, 8, min_episode_length=4, stack=3), 0, 150)
    options = {"num_envs": 8, "min_episode_length": 4, "frame_stack": jrp.FrameStack(3)}
    limit = RateLimit(4, min_size=8, tolerance=256)
    replay = Replay(
        EXAMPLE,
        capacity,
        directory=tmp_path,
        rate_limit=limit,
        priority=jrp.Prioritized(),
        **options,
    )

    def act(envs):
        for start in range(0, 150, 5):
            own, kept = jax.tree.map(lambda x, t=start: x[t : t + 5, envs], (data, mask))
            if start % 2:
                replay.extend(own, envs=envs, mask=kept, timeout=PATIENCE)
                continue
            for t in range(5):
                step = jax.tree.map(lambda leaf, t=t: leaf[t], own)
                replay.add(step, envs=envs, mask=kept[t], timeout=PATIENCE)

    def learn():
        batches = []
        try:
            while True:
                batches.append(replay.sample(16, n_step=3, gamma=0.5, timeout=PATIENCE))
                replay.update_priorities(batches[-1].index, batches[-1].reward)
        except Closed:
            return batches

    with ThreadPoolExecutor(8) as pool, replay:
        learners = [pool.submit(learn) for _ in range(3)]
        list(pool.map(act, [[0], [7, 1], [2, 3, 4], [5], [6]]))
        stats = replay.stats()
    batches = [batch for learner in learners for batch in learner.result()]

    assert abs(16 * len(batches) - 4 * (mask.sum() - 8)) <= 256
    assert stats.sizes.tolist() == [len(model.stored(env)) for env in range(8)]
    assert (stats.breaks, stats.overwritten) == (model.breaks, model.overwritten)
    assert stats.sizes.sum() + stats.overwritten + stats.evicted == mask.sum()
    for batch, row in itertools.product(batches, range(16)):
        # The later steps of an n-step return may not have been added yet when it was sampled.
        expected = model.read(batch.extras[row], batch.steps[row], 0.5)
        for name in ("obs", "action", "reward", "discount", "terminated", "steps", "next_obs"):
            np.testing.assert_array_equal(getattr(batch, name)[row], expected[name], err_msg=name)


def test_many_actors_without_a_limit_lose_no_step(tmp_path):
    data, mask, model = recorded(Setup(640, 16), 0, 200)
    replay = Replay(EXAMPLE, 640, num_envs=16, directory=tmp_path)

    def act(env):
        for t in np.flatnonzero(mask[:, env]):
            replay.add(jax.tree.map(lambda leaf, t=t: leaf[t, env], data), envs=env)
            if t % 50 == env:
                assert replay.stats().sizes[env] == min(mask[: t + 1, env].sum(), 40)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(act, range(16)))
    stored = replay.read(lambda buffer, _: jrp.transitions(buffer, jrp.peek(buffer).index, gamma=1))
    assert stored.valid.sum(0).tolist() == [len(model.stored(env)) for env in range(16)]
    for place in zip(*stored.valid.nonzero(), strict=True):
        expected = model.read(stored.extras[place], 1, 1)
        for name in ("obs", "action", "terminated", "truncated", "next_obs"):
            np.testing.assert_array_equal(getattr(stored, name)[place], expected[name])


def test_a_large_actor_is_not_starved_by_a_small_one():
    replay = Replay(STEP, 900, num_envs=9, rate_limit=RateLimit(8, min_size=1, tolerance=64))

    def act(envs):
        while True:
            replay.add(steps(len(envs)), envs=envs)

    with ThreadPoolExecutor(2) as pool, replay:
        actors = [pool.submit(act, envs) for envs in (range(8), [8])]
        for _ in range(100):
            until_waiting(replay, "add", 2)
            replay.sample(8, timeout=PATIENCE)
        sizes = replay.stats().sizes
    assert all(isinstance(actor.exception(), Closed) for actor in actors)
    assert min(sizes[0], sizes[8]) >= 10


def test_the_learner_waits_for_a_whole_sequence_while_the_actors_go_on():
    limit, starts = RateLimit(1, min_size=16, tolerance=4), jrp.Starts(length=8)
    replay = Replay(STEP, 400, num_envs=4, rate_limit=limit, starts=starts)
    for _ in range(5):
        replay.add(steps(4), timeout=0)
    with pytest.raises(TimeoutError, match="nothing to sample"):
        replay.sample_sequences(4, timeout=0.01)
    with ThreadPoolExecutor(1) as pool, replay:
        learner = pool.submit(replay.sample_sequences, 4, timeout=PATIENCE)
        until_waiting(replay, "sample")
        for _ in range(3):
            replay.add(steps(4), timeout=0)
        assert learner.result().valid.all()


def test_a_sample_of_an_empty_split_holds_up_nobody():
    replay = Replay(STEP, 64, rate_limit=RateLimit(1, min_size=1, tolerance=2))
    replay.add(STEP)
    with ThreadPoolExecutor(1) as pool, replay:
        nothing = jrp.validation_split(jax.random.key(0), 1e-6)[1]
        pool.submit(replay.sample, 1, split=nothing, timeout=1e10)
        until_waiting(replay, "sample")
        assert replay.sample(1, timeout=PATIENCE).valid.all()
        for _ in range(8):
            replay.add(STEP, timeout=PATIENCE)


def test_a_failed_sample_uses_no_key():
    replays = [Replay(STEP, 64) for _ in range(2)]
    with pytest.raises(ValueError, match="nothing to sample"):
        replays[0].sample(8)
    for replay in replays:
        replay.extend(steps(64).replace(action=np.arange(64)))
    assert len({tuple(replay.sample(8).action) for replay in replays}) == 1


def test_an_add_in_another_process_raises(monkeypatch):
    replay = Replay(STEP, 4)
    monkeypatch.setattr("os.getpid", lambda: -1)  # as after a fork
    with pytest.raises(RuntimeError, match="process other than"):
        replay.add(STEP)


def test_read_counts_the_rows_that_it_is_told_to():
    replay = Replay(STEP, 16, rate_limit=RateLimit(1, min_size=1, tolerance=4))

    def size(buffer, _):
        return jrp.size(buffer)

    assert replay.read(size, timeout=0) == 0
    replay.add(STEP)
    assert replay.read(size, count=4, timeout=0) == 1
    with pytest.raises(TimeoutError, match="4 rows sampled"):
        replay.read(size, count=1, timeout=0)
    with ThreadPoolExecutor(1) as pool, replay:
        pool.submit(replay.sample, 1)
        until_waiting(replay, "sample")
        assert replay.read(size, timeout=0) == 1


@pytest.mark.parametrize(("numerator", "denominator"), [(2, 1), (1, 10)])
def test_the_rate_limit_admits_exactly_what_its_formula_does(numerator, denominator):
    replay = Replay(
        STEP, 16, rate_limit=RateLimit(numerator / denominator, min_size=5, tolerance=6)
    )
    rng, added, sampled, outcomes = np.random.default_rng(0), 0, 0, set()
    for t in range(400):
        adds = rng.random() < (0.2 if t < 100 else 0.99)
        count = int(rng.integers(1, 4))
        after = (added + count, sampled) if adds else (added, sampled + count)
        ahead = denominator * after[1] - numerator * (after[0] - 5)
        admitted = adds if added < 5 else abs(ahead) <= 6 * denominator
        try:
            replay.extend(steps(count), timeout=0) if adds else replay.sample(count, timeout=0)
            added, sampled = after
            assert admitted
        except TimeoutError as error:
            assert not admitted
            assert f"{added} transitions have been added and {sampled} rows" in str(error)
        outcomes.add((adds, admitted))
    assert len(outcomes) == 4
    assert len(replay) + replay.stats().overwritten == added


def test_masked_steps_and_failed_calls_are_not_counted():
    replay = Replay(STEP, 16, rate_limit=RateLimit(1, min_size=2, tolerance=2))
    replay.extend(steps(9), mask=np.arange(9) < 2)
    with pytest.raises(ValueError, match="gamma"):
        replay.sample(2, n_step=3)
    replay.sample_sequences(2, 5, timeout=0)
    with pytest.raises(TimeoutError):
        replay.sample(1, timeout=0.01)


def test_impossible_requests_raise_at_once():
    replay = Replay(STEP, 200, rate_limit=RateLimit(2, min_size=100, tolerance=4))
    with pytest.raises(ValueError, match="Sampling 9 rows at once would wait forever"):
        replay.sample(9)
    replay.extend(steps(100))
    with pytest.raises(ValueError, match="Raise tolerance to at least 10"):
        replay.extend(steps(5))
    assert len(replay) == 100


def test_calls_that_would_wait_for_each_other_raise():
    replay = Replay(STEP, 16, rate_limit=RateLimit(1, min_size=6, tolerance=4))
    with ThreadPoolExecutor(1) as pool, replay:
        replay.extend(steps(6))
        pool.submit(replay.sample, 6)
        until_waiting(replay, "sample")
        with pytest.raises(ValueError, match="wait for each other"):
            replay.extend(steps(6), timeout=PATIENCE)


def test_a_call_goes_ahead_when_the_one_before_it_times_out():
    replay = Replay(STEP, 16, rate_limit=RateLimit(1, min_size=1, tolerance=8))
    with ThreadPoolExecutor(2) as pool, replay:
        replay.add(STEP)
        replay.sample(1)
        large = pool.submit(replay.sample, 8, timeout=1)
        until_waiting(replay, "sample")
        assert pool.submit(replay.sample, 1).result(PATIENCE).valid.all()
        assert isinstance(large.exception(), TimeoutError)


def test_a_small_sample_that_found_the_buffer_empty_still_ends_a_deadlock():
    replay = Replay(STEP, 16, rate_limit=RateLimit(1, min_size=0, tolerance=8))
    with ThreadPoolExecutor(4) as pool, replay:
        learners = []
        for rows in (2, 8, 1):
            learners.append(pool.submit(replay.sample, rows))
            until_waiting(replay, "sample", len(learners))
        replay.add(STEP)
        pool.submit(replay.extend, steps(10)).result(PATIENCE)
        assert [len(x.result(PATIENCE).valid) for x in learners] == [2, 8, 1]


@pytest.mark.parametrize("call", ["add", "sample"])
def test_close_wakes_a_waiting_call(call):
    replay = Replay(STEP, 16, rate_limit=RateLimit(1, min_size=1, tolerance=1))
    replay.extend(steps(2 if call == "add" else 0))
    with ThreadPoolExecutor(1) as pool, replay:
        waiting = pool.submit(getattr(replay, call), STEP if call == "add" else 1)
        until_waiting(replay, call)
    assert isinstance(waiting.exception(), Closed)


def test_ctrl_c_ends_a_wait():
    replay = Replay(STEP, 16, rate_limit=RateLimit(1, min_size=1, tolerance=1))

    def interrupt():
        until_waiting(replay, "sample")
        signal.raise_signal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        replay.sample(1, timeout=PATIENCE)
    replay.add(STEP)
    assert replay.sample(1, timeout=0).valid.all()


@pytest.mark.parametrize(
    ("ratio", "min_size", "tolerance"), [(0, 1, 1), (-1, 1, 1), (1, -1, 1), (1, 1, np.nan)]
)
def test_a_bad_rate_limit_raises(ratio, min_size, tolerance):
    with pytest.raises(ValueError, match=r"samples_per_insert|min_size|tolerance"):
        RateLimit(ratio, min_size=min_size, tolerance=tolerance)


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize(
    "ending",
    [
        "threading.Thread(target=train, daemon=True).start(); time.sleep(0.2)",
        "replay.close(); del replay",
        "next(generator := batches())",
        "atexit.register(lambda: replay.save(sys.argv[1]) or jrp.load(sys.argv[1]))",
    ],
)
def test_a_program_ends_cleanly_whatever_its_replay_is_doing(ending, tmp_path):
    program = f"""
import atexit, sys, threading, time
import jaxreplay as jrp
replay = jrp.host.Replay(step := jrp.Transition(0, 0, 0.0, False, False, 0), 8)
replay.add(step)
replay.sample(4)
def train():
    while True:
        replay.sample(4)
def batches():
    with replay:
        yield replay.sample(4)
{ending}
"""
    command = [sys.executable, "-c", program, tmp_path]
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
