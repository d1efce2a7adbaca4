"""Measures how much of its time a learner waits for batches, with and without `host.prefetch`."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxreplay as jrp
from benchmarks import timing
from benchmarks.results import Row

CAPACITY = 2**14
STEP_SECONDS = 0.03  # how long the learner's step takes
STEPS = 100  # the number of learner steps in one round
EPISODE_LENGTH = 500
BATCH_SIZE, SEQUENCES, LENGTH = 256, 16, 64


def full_replay(frame: tuple[int, ...]) -> jrp.host.Replay:
    obs = jax.ShapeDtypeStruct(frame, np.uint8)
    example = jrp.Transition(obs, 0, 0.0, False, False, obs)
    replay = jrp.host.Replay(example, CAPACITY, min_episode_length=16)
    frames = np.random.default_rng(0).integers(0, 256, (EPISODE_LENGTH + 1, *frame), np.uint8)
    t = np.arange(EPISODE_LENGTH)
    episode = jrp.Transition(frames[:-1], t, 1.0 * t, t == t[-1], t < 0, frames[1:])
    for _ in range(-(-CAPACITY // EPISODE_LENGTH)):
        replay.extend(episode)
    return replay


def share_waited(next_batch: Callable[[], Any]) -> float:
    """Returns the percentage of its time that a learner spends getting batches onto its device."""
    waited, start = 0.0, time.perf_counter()
    for _ in range(STEPS):
        before = time.perf_counter()
        jax.block_until_ready(next_batch())
        waited += time.perf_counter() - before
        # Sleeping stands for a step on an accelerator, during which the host's cores are free.
        time.sleep(STEP_SECONDS)
    return 100 * waited / (time.perf_counter() - start)


def compare(work: str, sample: Callable[[], Any]) -> Row:
    sample()  # compiles the sampler
    direct, prefetched = [], []
    for _ in range(timing.few_rounds()):
        direct.append(share_waited(lambda: jax.device_put(sample())))
        with jrp.host.prefetch(sample) as batches:
            prefetched.append(share_waited(functools.partial(next, batches)))
    figures = {
        "Time waiting, %": statistics.median(direct),
        "Time waiting with prefetch, %": statistics.median(prefetched),
    }
    return Row({"Work": work}, figures)


def run() -> Iterator[Row]:
    with full_replay((84, 84, 9)) as replay:
        sample = functools.partial(replay.sample, BATCH_SIZE)
        yield compare(f"{BATCH_SIZE} transitions of 84x84x9", sample)
    with full_replay((64, 64, 3)) as replay:
        sample = functools.partial(replay.sample_sequences, SEQUENCES, LENGTH)
        yield compare(f"{SEQUENCES} sequences of {LENGTH} frames of 64x64x3", sample)
