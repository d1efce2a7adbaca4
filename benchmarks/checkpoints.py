"""Times saving a buffer of frames, beside Orbax's asynchronous save and a bare write.

The files go to the system's temporary folder. Set TMPDIR to measure another disk.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

import jaxreplay as jrp
from benchmarks.results import Row
from benchmarks.timing import few_rounds

CAPACITY, NUM_ENVS, FRAME = 64_000, 8, (84, 84)
# Starts some work, and returns a function that waits for the rest of it, if there is any.
Work = Callable[[], Callable[[], Any] | None]


def add_one_percent(buffer: jrp.Buffer, rng: np.random.Generator) -> jrp.Buffer:
    """Adds one episode of random frames to each environment. Random frames do not compress."""
    steps = max(buffer.capacity // NUM_ENVS // 100, 1)
    frames = rng.integers(0, 256, (steps + 1, NUM_ENVS, *FRAME), np.uint8)
    reward = rng.random((steps, NUM_ENVS))
    ends = np.broadcast_to(np.arange(steps)[:, None] == steps - 1, reward.shape)
    episode = jrp.Transition(frames[:-1], ends * 1, reward, ends, ends & False, frames[1:])
    return jax.block_until_ready(jrp.extend(buffer, episode, donate=True))


def measure(work: Work, folder: Path) -> dict[str, float]:
    """Returns how long `work` blocks its caller, how long it takes in all, and what it writes."""
    before = set(folder.rglob("*"))
    start = time.perf_counter()
    wait = work()
    blocked = time.perf_counter() - start
    if wait:
        wait()
    total = time.perf_counter() - start
    written = sum(x.stat().st_size for x in set(folder.rglob("*")) - before if x.is_file())
    return {"Blocks, ms": blocked * 1e3, "In all, ms": total * 1e3, "Written, MiB": written / 2**20}


def one_round(
    buffer: jrp.Buffer, rng: np.random.Generator, folder: Path
) -> tuple[jrp.Buffer, dict[str, dict[str, float]]]:
    def copy() -> None:
        for leaf in jax.tree.leaves(buffer):
            np.array(leaf)

    def bare_write() -> None:
        with (folder / "bare").open("wb") as file:
            file.writelines(np.asarray(leaf).data for leaf in jax.tree.leaves(buffer))
            file.flush()
            os.fsync(file.fileno())

    def orbax() -> Callable[[], Any]:
        checkpointer = ocp.StandardCheckpointer()
        checkpointer.save(folder / "orbax", {"replay": buffer})
        return checkpointer.close

    def save() -> None:
        jrp.save(folder / "blocking", buffer)

    def save_in_background() -> Callable[[], Any]:
        return jrp.save(folder / "background", buffer, wait=False).result

    def load() -> None:
        jax.block_until_ready(jrp.load(folder / "blocking"))

    first: dict[str, Work] = {
        "One copy to host memory": copy,
        "A bare write and `fsync`": bare_write,
        "Orbax, asynchronous": orbax,
        "`save`, first": save,
        "`save(wait=False)`, first": save_in_background,
    }
    later: dict[str, Work] = {
        "`save`, 1% new": save,
        "`save(wait=False)`, 1% new": save_in_background,
        "`load`": load,
    }
    figures = {name: measure(work, folder) for name, work in first.items()}
    buffer = add_one_percent(buffer, rng)
    return buffer, figures | {name: measure(work, folder) for name, work in later.items()}


def run() -> Iterator[Row]:
    frame, rng, rounds = np.zeros(FRAME, np.uint8), np.random.default_rng(0), []
    example = jrp.Transition(frame, 0, 0.0, False, False, frame)
    options = {"num_envs": NUM_ENVS, "priority": jrp.Prioritized(), "min_episode_length": 16}
    buffer = jrp.init(example, CAPACITY, **options)
    for _ in range(130):  # The ring wraps around.
        buffer = add_one_percent(buffer, rng)
    for _ in range(1 + few_rounds()):
        with tempfile.TemporaryDirectory() as folder:
            buffer, figures = one_round(buffer, rng, Path(folder))
        rounds.append(figures)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(buffer)) / 2**20
    for name, figures in rounds[0].items():  # The first round compiles, so it does not count.
        medians = {x: statistics.median(each[name][x] for each in rounds[1:]) for x in figures}
        yield Row({f"Checkpoint of {size:,.0f} MiB": name}, medians)
