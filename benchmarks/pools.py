"""Times `insert` into a full pool, against TorchRL's writer that keeps the highest values."""

import itertools
import logging
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictMaxValueWriter, TensorDictReplayBuffer

import jaxreplay as jrp
from benchmarks.results import Result, Row
from benchmarks.timing import Timer, race, take_turns
from benchmarks.workload import BATCH_SIZE, OBS_SIZE

CAPACITIES = 2**10, 2**15, 2**20
CALLS = 16  # the number of inserts in one timed run

# TorchRL's log messages would otherwise appear in the middle of the printed table.
logging.getLogger("torchrl").setLevel(logging.WARNING)


def batches(size: int, all_kept: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields `(observations, scores)` for ever, the same ones for each library.

    With `all_kept`, every batch has higher scores than the one before, so every item replaces
    another. Otherwise the scores are below those that filled the pool, so every item is dropped.
    """
    rng = np.random.default_rng(0)
    for number in itertools.count(1):
        obs, score = rng.random((size, OBS_SIZE), np.float32), rng.random(size, np.float32)
        yield obs, score + (number if all_kept else -1)


def first_items(capacity: int) -> tuple[np.ndarray, np.ndarray]:
    score = np.random.default_rng(1).random(capacity, np.float32)
    return np.zeros((capacity, OBS_SIZE), np.float32), score


def ours(rule: Any, capacity: int, size: int, all_kept: bool) -> Timer:
    """Returns a timer of a jitted `insert` that is called from Python, as TorchRL's is."""

    def insert(pool: jrp.Pool, obs: jax.Array, score: jax.Array) -> jrp.Pool:
        if rule == jrp.Reservoir():
            return jrp.insert(pool, obs, jax.random.key(0))
        return jrp.insert(pool, obs, score=score)

    jitted, new = jax.jit(insert, donate_argnums=0), batches(size, all_kept)
    pool = jrp.init_pool(np.zeros(OBS_SIZE, np.float32), capacity, evict=rule)
    pool = jitted(pool, *first_items(capacity))

    def timer() -> float:
        nonlocal pool
        inputs = jax.block_until_ready(jax.device_put([*itertools.islice(new, CALLS)]))
        start = time.perf_counter()
        for obs, score in inputs:
            pool = jitted(pool, obs, score)
        jax.block_until_ready(pool)
        return (time.perf_counter() - start) / CALLS

    return timer


def full_torchrl_buffer(capacity: int) -> TensorDictReplayBuffer:
    writer = TensorDictMaxValueWriter(rank_key="score")
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(capacity), writer=writer)
    buffer.extend(as_tensordict(*first_items(capacity)))
    return buffer


def as_tensordict(obs: np.ndarray, score: np.ndarray) -> TensorDict:
    return TensorDict({"obs": torch.tensor(obs), "score": torch.tensor(score)}, [len(score)])


def theirs(buffer: TensorDictReplayBuffer, size: int, all_kept: bool) -> Timer:
    new = batches(size, all_kept)

    def timer() -> float:
        inputs = [as_tensordict(*batch) for batch in itertools.islice(new, CALLS)]
        start = time.perf_counter()
        for batch in inputs:
            buffer.extend(batch)
        return (time.perf_counter() - start) / CALLS

    return timer


def run() -> Iterator[Result | Row]:
    cases = [(1, True), (BATCH_SIZE, False), (BATCH_SIZE, True)]
    for capacity, (size, all_kept) in itertools.product(CAPACITIES, cases):
        work = f"`insert` of {size} into {capacity:,}, all {'kept' if all_kept else 'dropped'}"
        peer = theirs(full_torchrl_buffer(capacity), size, all_kept)
        timer = ours(jrp.LowestScore(), capacity, size, all_kept)
        yield from race(work, timer, {"TorchRL": {"TensorDictMaxValueWriter": peer}})
    for capacity in CAPACITIES:
        [seconds] = take_turns([ours(jrp.Reservoir(), capacity, BATCH_SIZE, True)]).values()
        work = f"`Reservoir`, `insert` of {BATCH_SIZE} into {capacity:,}"
        yield Row({"Work": work}, {"jaxreplay, µs": float(np.median(seconds)) * 1e6})
