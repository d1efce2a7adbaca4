"""Making a buffer that fits a dataset, and filling it in chunks."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypedDict

import jax
import numpy as np

from jaxreplay.aliases import Device, PyTree
from jaxreplay.checks import scalars
from jaxreplay.checks.arrays import size_of
from jaxreplay.checks.packages import require
from jaxreplay.operations.adding import extend
from jaxreplay.operations.making import init
from jaxreplay.operations.queries import size
from jaxreplay.options import FrameStack, Prioritized, Starts
from jaxreplay.records import Transition
from jaxreplay.storage import Buffer

_CHUNK_BYTES, _CHUNK_ROWS = 16 * 2**20, 2**15


class InitOptions(TypedDict, total=False):
    """The options that a reader passes on to `init`."""

    frame_stack: FrameStack | None
    priority: Prioritized | None
    min_episode_length: int | None
    starts: Starts | None
    device: Device | None


def rows_per_chunk(row: PyTree) -> int:
    return max(min(_CHUNK_BYTES // max(size_of(row), 1), _CHUNK_ROWS), 1)


def fill(
    pieces: Iterable[Transition],
    episode_lengths: np.ndarray,
    capacity: int | None,
    keep_newest: bool,
    progress: bool,
    settings: InitOptions,
) -> Buffer:
    """Returns a buffer of `pieces`, which have NumPy leaves `[time, ...]` of any lengths."""
    total, keep_newest = int(episode_lengths.sum()), scalars.switch("keep_newest", keep_newest)
    if not total:
        raise ValueError("The dataset holds no whole transition.")
    if "num_envs" in settings:
        raise TypeError(
            "A dataset is one stream, so it takes no num_envs. To learn from it beside vectorized "
            "environments, give those a buffer of their own and use sample_mixed."
        )
    capacity = total if capacity is None else scalars.whole_number("capacity", capacity)
    if total > capacity and not keep_newest:
        raise ValueError(
            f"The dataset has {total:,} transitions, more than capacity {capacity:,}. Raise "
            f"capacity, or pass keep_newest=True."
        )
    kept = min(total, capacity)
    episodes = int((np.cumsum(episode_lengths) > total - kept).sum())
    # The largest min_episode_length that leaves a slot for each of these episodes' ends.
    fitting = max((kept - 1) // max(episodes - 1, 1), 1)

    pieces = (piece for piece in pieces if len(piece.reward))
    first = next(pieces)
    example = jax.tree.map(lambda leaf: leaf[0], first)
    settings.setdefault("min_episode_length", fitting)
    buffer = init(example, capacity, **settings)
    rows = min(rows_per_chunk(example), total)
    with progress_bar("Filling the buffer", total, progress) as advance:
        for chunk, count in _rechunk(itertools.chain([first], pieces), rows):
            buffer = extend(buffer, chunk, mask=np.arange(rows) < count, donate=True)
            jax.block_until_ready(buffer)  # or chunks could pile up in memory
            advance(count)
    if size(buffer) < kept and not keep_newest:
        raise ValueError(
            f"Only {int(size(buffer)):,} of {kept:,} transitions fit, as min_episode_length is too "
            f"large for these episodes. Leave it out, or pass keep_newest=True."
        )
    return buffer


@contextlib.contextmanager
def progress_bar(title: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    if not scalars.switch("progress", shown):
        yield lambda _: None
        return
    console = require("rich.console", "datasets").Console(stderr=True)
    with require("rich.progress", "datasets").Progress(console=console) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)


def _rechunk(pieces: Iterable[Transition], rows: int) -> Iterator[tuple[Transition, int]]:
    """Yields chunks of one length, so that one program adds them all, and the rows used in each."""
    waiting: list[Transition] = []
    count = 0
    for piece in pieces:
        waiting, count = [*waiting, piece], count + len(piece.reward)
        if count >= rows:
            joined, whole = _join(waiting), count - count % rows
            for start in range(0, whole, rows):
                yield part_of(joined, slice(start, start + rows)), rows
            waiting, count = [part_of(joined, slice(whole, None))], count - whole
    if count:
        yield part_of(_join(waiting), np.arange(rows) % count), count


def nested(source: Any, name: str) -> Any:
    """`source[name]`, where "a/b" may stand for `source["a"]["b"]`. None if it is not there."""
    if not isinstance(source, Mapping):
        return None
    if name in source:
        return source[name]
    head, slash, rest = name.partition("/")
    return nested(source.get(head), rest) if slash else None


def part_of(tree: PyTree, rows: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _join(pieces: list[Transition]) -> Transition:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)
