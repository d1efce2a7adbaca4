"""Times sampling from a `host.Replay`, against NumPy and TorchRL, and measures its memory on disk.

This benchmark needs Linux. Its files go to the temporary folder, which must be on a real disk. Set
the environment variable TMPDIR to choose another folder.
"""

import dataclasses
import math
import mmap
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreplay as jrp
from benchmarks.results import Result, Row
from benchmarks.timing import Timer, race

CAPACITY = 2**14
DISK_BYTES = 8 * 2**30
EPISODE_LENGTH = 256
CALLS = 8  # the number of batches in one round


@dataclasses.dataclass(frozen=True)
class Work:
    name: str
    frame: tuple[int, ...]
    batch_size: int
    length: int | None = None  # the length of a sequence, or None to sample transitions

    def episode(self) -> jrp.Transition:
        shape, t = (EPISODE_LENGTH + 1, *self.frame), np.arange(EPISODE_LENGTH, dtype=np.int32)
        frames = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        return jrp.Transition(frames[:-1], t, np.float32(t), t == t[-1], t < 0, frames[1:])

    def replay(self, capacity: int, directory: Path | None) -> jrp.host.Replay:
        example = jax.tree.map(lambda leaf: leaf[0], self.episode())
        return jrp.host.Replay(
            example,
            capacity,
            directory=directory,
            min_episode_length=EPISODE_LENGTH,
            starts=self.length and jrp.Starts(length=self.length),
        )

    def fill(self, replay: jrp.host.Replay) -> None:
        episode = self.episode()
        for _ in range(-(-replay.capacity // EPISODE_LENGTH)):
            replay.extend(episode)

    def sampler(self, replay: jrp.host.Replay) -> Callable[[], Any]:
        sample = replay.sample_sequences if self.length else replay.sample
        return lambda: sample(self.batch_size)


WORKS = [
    Work("256 transitions of 84x84x9", (84, 84, 9), 256),
    Work("16 sequences of 64 frames of 64x64x3", (64, 64, 3), 16, 64),
]


def time_calls(function: Callable[[], Any]) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            function()
        return (time.perf_counter() - start) / CALLS

    return timer


def bare_take(work: Work) -> Callable[[], Any]:
    """Returns a function that copies as many observations as a batch has, and does nothing else."""
    frames, rng = np.resize(work.episode().obs, (CAPACITY, *work.frame)), np.random.default_rng(0)
    steps = np.arange(work.length or 1)[:, None]

    def take() -> Any:
        rows = rng.integers(CAPACITY - len(steps), size=work.batch_size) + steps
        return frames.take(rows, axis=0), frames.take(rows + 1, axis=0)

    return take


def with_torchrl(work: Work, directory: Path) -> Callable[[], Any]:
    """Returns a function that samples the same fields from TorchRL's memory-mapped storage."""
    # PyTorch is imported here, so that the process that measures memory does not load it.
    import torch
    import torchrl.data
    from tensordict import TensorDict

    options = {}
    if work.length:
        options["sampler"] = torchrl.data.SliceSampler(
            slice_len=work.length, end_key="terminated", cache_values=True
        )
    buffer = torchrl.data.ReplayBuffer(
        storage=torchrl.data.LazyMemmapStorage(CAPACITY, scratch_dir=directory),
        batch_size=work.batch_size * (work.length or 1),
        **options,
    )
    fields = {
        name: torch.from_numpy(x) for name, x in vars(work.episode()).items() if x is not None
    }
    for _ in range(CAPACITY // EPISODE_LENGTH):
        buffer.extend(TensorDict(fields, [EPISODE_LENGTH]))
    return buffer.sample


def sampling(work: Work, folder: Path) -> Iterator[Result]:
    floor = time_calls(bare_take(work))
    peers = {"TorchRL": {"LazyMemmapStorage": time_calls(with_torchrl(work, folder / "torchrl"))}}
    for place, directory in {"in RAM": None, "on disk, warm": folder / "replay"}.items():
        with work.replay(CAPACITY, directory) as replay:
            work.fill(replay)
            os.sync()  # or the disk would still be writing during the timing
            ours = time_calls(work.sampler(replay))
            for result in race(f"Replay {place}, {work.name}", ours, peers, [floor]):
                yield dataclasses.replace(result, charted=False)


def anonymous_mib() -> float:
    """Returns how much of this process's memory the system cannot free by writing to a file."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def drop_from_cache(replay: jrp.host.Replay, directory: Path) -> None:
    """Makes the system forget the files' contents, so that the next batch comes from the disk."""
    # The system keeps any page that a process has mapped, so unmap the pages first.
    for array in replay._contents.observations.arrays:  # noqa: SLF001
        array.base.base.madvise(mmap.MADV_DONTNEED)
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def on_disk(work: Work, size: int, directory: Path) -> dict[str, float]:
    """Fills a `Replay` of `size` bytes three times over, and then times warm and cold batches."""
    figures = {}
    with work.replay(size // math.prod(work.frame), directory) as replay:
        sample = work.sampler(replay)
        for fills in (1, 2, 3):
            work.fill(replay)
            time_calls(sample)()
            figures[f"Anonymous MiB after fill {fills}"] = anonymous_mib()
        os.sync()
        warm, cold = time_calls(sample)(), []
        for _ in range(CALLS):
            drop_from_cache(replay, directory)
            start = time.perf_counter()
            sample()
            cold.append(time.perf_counter() - start)
    return figures | {"Warm batch, ms": 1e3 * warm, "Cold batch, ms": 1e3 * statistics.median(cold)}


def run() -> Iterator[Result | Row]:
    for work in WORKS:
        with tempfile.TemporaryDirectory() as folder:
            yield from sampling(work, Path(folder))
    for work in WORKS:
        # A new process has no memory left over from other benchmarks.
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            figures = fresh.submit(on_disk, work, DISK_BYTES, Path(folder)).result()
        yield Row({"Work": f"{DISK_BYTES / 2**30:g} GiB on disk, {work.name}"}, figures)
