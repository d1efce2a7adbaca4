"""Times a `host.Replay` against cpprb, NumPy and TorchRL, and measures its use of memory and disk.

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
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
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
STEPS = 4096  # the number of small steps that one round adds


@dataclasses.dataclass(frozen=True)
class Work:
    name: str
    frame: tuple[int, ...]
    batch_size: int
    length: int | None = None  # the length of a sequence, or None to sample transitions
    stack: int | None = None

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
            frame_stack=self.stack and jrp.FrameStack(self.stack),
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


def small_steps(work: str, threads: int, num_envs: int | None, samples: bool) -> list[Result]:
    """Times `add`, or four of them and a batch of 256, with observations of 17 floats."""
    import cpprb

    obs = np.random.default_rng(0).random((STEPS + 1, 17), np.float32)
    action, share = np.zeros(6, np.float32), STEPS // threads
    example = jrp.Transition(obs[0], action, 1.0, False, False, obs[0])
    replay = jrp.host.Replay(example, 2**17, num_envs=num_envs)
    shapes = {"obs": 17, "act": 6, "rew": 1, "done": 1, "next_obs": 17}
    peer = cpprb.ReplayBuffer(2**17, {name: {"shape": x} for name, x in shapes.items()})
    lock = threading.Lock()  # cpprb's buffer is not safe for threads without one

    def ours(thread: int) -> None:
        envs = None if num_envs is None else thread
        for t in range(share):
            replay.add(jrp.Transition(obs[t], action, 1.0, False, False, obs[t + 1]), envs=envs)
            if samples and t % 4 == 3:
                replay.sample(256)
        len(replay)  # so that the time includes writing the steps that are still waiting

    def theirs(thread: int) -> None:
        for t in range(share):
            with lock:
                peer.add(obs=obs[t], act=action, rew=1.0, done=False, next_obs=obs[t + 1])
                if samples and t % 4 == 3:
                    peer.sample(256)

    def timer(function: Callable[[int], None]) -> float:
        start = time.perf_counter()
        [*pool.map(function, range(threads))]
        return (time.perf_counter() - start) / (STEPS / 4 if samples else STEPS)

    with replay, ThreadPoolExecutor(threads) as pool:
        return race(work, lambda: timer(ours), {"cpprb": {"ReplayBuffer": lambda: timer(theirs)}})


def without_next_obs() -> list[Result]:
    """Times Dreamer's batch, which is read with `Replay.read`."""
    work = Work("16 sequences of 65 frames of 64x64x3, without `next_obs`", (64, 64, 3), 16, 65)

    def sequences(buffer: jrp.Buffer, key: jax.Array) -> Any:
        return jrp.sample_sequences(buffer, key, work.batch_size).replace(next_obs=None)

    with work.replay(CAPACITY, None) as replay:
        work.fill(replay)
        peers = {"NumPy": {"take": time_calls(bare_take(work, copies=1))}}
        return race(work.name, time_calls(lambda: replay.read(sequences)), peers)


def bare_take(work: Work, copies: int = 2) -> Callable[[], Any]:
    """Returns a function that copies as many observations as a batch has, and does nothing else."""
    frames, rng = np.resize(work.episode().obs, (CAPACITY, *work.frame)), np.random.default_rng(0)
    steps = np.arange(work.length or 1)[:, None]

    def take() -> Any:
        rows = rng.integers(CAPACITY - len(steps), size=work.batch_size) + steps
        return [frames.take(rows + shift, axis=0) for shift in range(copies)]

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
            yield from race(f"Replay {place}, {work.name}", ours, peers, [floor])


def anonymous_mib() -> float:
    """Returns how much of this process's memory the system cannot free by writing to a file."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def bytes_read() -> int:
    return int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


def drop_from_cache(replay: jrp.host.Replay, directory: Path) -> None:
    """Makes the system forget the files' contents, so that the next batch comes from the disk."""
    # The system keeps any page that a process has mapped, so unmap the pages first.
    for file in replay._contents.frames._files:  # noqa: SLF001
        for mapping in file.maps:
            mapping.madvise(mmap.MADV_DONTNEED)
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
        warm, cold, read = time_calls(sample)(), [], []
        for _ in range(CALLS):
            drop_from_cache(replay, directory)
            before, start = bytes_read(), time.perf_counter()
            sample()
            cold.append(time.perf_counter() - start)
            read.append(bytes_read() - before)
    needed = work.batch_size * ((work.length or work.stack or 1) + 1) * math.prod(work.frame)
    return figures | {
        "Warm batch, ms": 1e3 * warm,
        "Cold batch, ms": 1e3 * statistics.median(cold),
        "Bytes read over bytes needed": statistics.median(read) / needed,
    }


def comparisons() -> Iterator[Result]:
    yield from small_steps("`add`", 1, None, False)
    yield from small_steps("`add`, 16 threads", 16, 16, False)
    yield from small_steps("`add`, one environment of 4,096", 1, 4096, False)
    yield from small_steps("Four adds and a batch of 256", 1, None, True)
    yield from small_steps("Four adds and a batch of 256, 16 threads", 16, 16, True)
    yield from without_next_obs()
    for work in WORKS:
        with tempfile.TemporaryDirectory() as folder:
            yield from sampling(work, Path(folder))


def run() -> Iterator[Result | Row]:
    yield from (dataclasses.replace(result, charted=False) for result in comparisons())
    for work in [*WORKS, Work("32 stacks of 4 frames of 84x84", (84, 84), 32, stack=4)]:
        # A new process has no memory left over from other benchmarks.
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            figures = fresh.submit(on_disk, work, DISK_BYTES, Path(folder)).result()
        yield Row({"Work": f"{DISK_BYTES / 2**30:g} GiB on disk, {work.name}"}, figures)
