"""Allocates a buffer that fits a dataset, and adds the dataset to it in chunks."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar

import jax
import numpy as np
from rich.console import Console
from rich.progress import Progress

from jaxreplay.aliases import Device, PyTree
from jaxreplay.checks import scalars
from jaxreplay.checks.arrays import kind_of, size_of
from jaxreplay.checks.overflow import first_overflow
from jaxreplay.checks.pytrees import check_structure
from jaxreplay.chunks import rows_per_chunk
from jaxreplay.core.add import extend_with_cuts
from jaxreplay.core.create import init
from jaxreplay.core.size import size
from jaxreplay.core.validate import describe_example
from jaxreplay.datasets.convert import Chunk, Part, Summary, combined, take_rows
from jaxreplay.datasets.sources import errors_located_in
from jaxreplay.options import FrameStack, Prioritized, Starts
from jaxreplay.records import Transition

Report: TypeAlias = Callable[[Summary], object]


class InitOptions(TypedDict, total=False):
    """The keyword arguments that `from_arrays` and the other readers pass on to `init`."""

    frame_stack: FrameStack | None
    priority: Prioritized | None
    min_episode_length: int | None
    starts: Starts | None
    device: Device | None
    differentiable: bool


class Destination(Protocol):
    """What a dataset is added to: a buffer or a `Replay`."""

    def write(self, steps: Transition, mask: np.ndarray, cut: np.ndarray) -> None: ...

    def __len__(self) -> int: ...


Filled = TypeVar("Filled", bound=Destination)


class NewBuffer:
    def __init__(self, example: Transition, capacity: int, **settings: Any) -> None:
        self.buffer = init(example, capacity, **settings)

    def write(self, steps: Transition, mask: np.ndarray, cut: np.ndarray) -> None:
        # Waiting keeps chunks from piling up in memory when reading is faster than writing.
        self.buffer = jax.block_until_ready(extend_with_cuts(self.buffer, steps, mask, cut))

    def __len__(self) -> int:
        return int(size(self.buffer))


class Filler:
    """Fills a new buffer or `Replay`. The arguments are those of `from_arrays`."""

    def __init__(
        self, capacity: Any, keep_newest: Any, progress: Any, report: Any, settings: Any
    ) -> None:
        if report is not None and not callable(report):
            raise TypeError(f"report must be a function, such as print, got {report!r}.")
        if "num_envs" in settings:
            raise TypeError(
                "A dataset is loaded as a single environment, so you cannot pass num_envs. To go "
                "on collecting in several environments, resize the buffer."
            )
        self.capacity = None if capacity is None else scalars.whole_number("capacity", capacity)
        self._keep_newest = scalars.switch("keep_newest", keep_newest)
        self.progress = scalars.switch("progress", progress)
        self._report, self._settings = report, dict(settings)

    def fill(
        self, make: Callable[..., Filled], parts: Iterable[Part], lengths: np.ndarray | None
    ) -> Filled:
        """Adds `parts` to `make(example, capacity, **settings)`, and returns that object.

        `lengths` has the length of every episode. It may be None if a capacity was given.
        """
        total = None if lengths is None else int(lengths.sum())
        capacity, summaries = self.capacity or total or 0, [Summary()]
        self._check_fits(total or 0, capacity, "")
        chunks = _checked_chunks(parts, summaries)
        if (first := next(chunks, None)) is None:
            raise ValueError(
                "The dataset contains no complete transition. Check that it is not empty, and that "
                "at least one step has a next observation or terminates its episode."
            )
        example, settings = take_rows(first.steps, 0), self._settings
        if settings.get("min_episode_length") is None:
            settings = settings | {"min_episode_length": _min_episode_length(lengths, capacity)}
        filled, added, stored = make(example, capacity, **settings), 0, describe_example(example)
        rows = min(rows_per_chunk(size_of(example)), total or capacity)
        with progress_bar("Filling the buffer", total, self.progress) as advance:
            for chunk, count in _rechunked(itertools.chain([first], chunks), rows):
                self._check_fits(added := added + count, capacity, "at least ")
                check_no_overflow(chunk.steps, stored)
                filled.write(chunk.steps, np.arange(rows) < count, chunk.cut)
                advance(count)
        if len(filled) < added and not self._keep_newest:
            raise ValueError(
                f"Only {len(filled):,} of {added:,} transitions fit, because min_episode_length "
                f"is too large for these episodes. Leave out min_episode_length, or pass "
                f"keep_newest=True."
            )
        if self._report:
            self._report(summaries[0])
        elif self.progress:
            print(summaries[0], file=sys.stderr)
        return filled

    def _check_fits(self, count: int, capacity: int, prefix: str) -> None:
        if count > capacity and not self._keep_newest:
            raise ValueError(
                f"The dataset has {prefix}{count:,} transitions, more than capacity {capacity:,}. "
                f"Increase capacity, or pass keep_newest=True to keep only the last transitions."
            )


def check_no_overflow(steps: PyTree, stored: PyTree) -> None:
    """Raises ValueError if a value in `steps` is too large for its leaf's dtype in `stored`."""
    leaves = jax.tree_util.tree_leaves_with_path(steps)
    for (path, leaf), like in zip(leaves, jax.tree.leaves(stored), strict=True):
        dtype = jax.dtypes.canonicalize_dtype(like.dtype)
        if leaf.dtype != dtype and (value := first_overflow(leaf, dtype)) is not None:
            fixes = [f"convert it to {leaf.dtype} in the first episode too"] * (
                like.dtype != leaf.dtype and dtype.itemsize < 4
            )
            if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
                fixes.append("enable jax_enable_x64 if it needs 64 bits")
            raise ValueError(
                f"{jax.tree_util.keystr(path).lstrip('.')} contains {value}, which would "
                f"overflow the {dtype} that it is stored as. Rescale it, or "
                f"{' and '.join(fixes) or 'give every episode the same dtype'}."
            )


@contextlib.contextmanager
def progress_bar(title: str, total: int | None, shown: bool) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar on stderr if `shown`, and yields a function that advances it."""
    if not scalars.switch("progress", shown):
        yield lambda _: None
        return
    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)
        bar.update(task, total=bar.tasks[0].completed)


def _checked_chunks(parts: Iterable[Part], summaries: list[Summary]) -> Iterator[Chunk]:
    """Yields the chunks that are not empty, and adds each part's summary to `summaries[0]`."""
    first, had_rewards = None, None
    for part in parts:
        with errors_located_in(part.name):
            has_rewards = any(role.endswith("rewards") for role in part.summary.columns.values())
            if had_rewards not in (None, has_rewards):
                raise ValueError(
                    f"the episode has {'' if has_rewards else 'no '}'rewards', unlike the episodes "
                    f"before it. Give rewards for every episode or for none."
                )
            for chunk in (chunk for chunk in part.chunks if len(chunk.cut)):
                if first is None:
                    # The buffer stores rewards as floats, even if the first ones are integers.
                    first = take_rows(chunk.steps, [0])
                    first = first.replace(reward=first.reward.astype(float))
                _check_same_shapes(chunk.steps, first)
                yield chunk
        had_rewards, summaries[0] = has_rewards, combined(summaries[0], part.summary)


def _check_same_shapes(steps: Transition, first: Transition) -> None:
    """Integers may follow floats, but not the reverse, because `first` gives the stored dtypes."""
    if (steps.discount is None) != (first.discount is None):
        raise ValueError("Only some episodes have discounts. Give them for every episode or none.")
    check_structure("data", steps, "the first episode", first)
    for number, (leaf, like) in enumerate(zip(*map(jax.tree.leaves, (steps, first)), strict=True)):
        fits = leaf.dtype == like.dtype or (kind_of(leaf.dtype) or 0) <= (kind_of(like.dtype) or 0)
        if leaf.shape[1:] != like.shape[1:] or not fits:
            came, expected = (f"{x.dtype}{[*x.shape[1:]]}" for x in (leaf, like))
            name = jax.tree_util.keystr(jax.tree_util.tree_leaves_with_path(steps)[number][0])[1:]
            raise ValueError(
                f"{name} has rows of {came}, but in the first episode it has rows of {expected}. "
                f"Give every episode the same shapes and dtypes."
            )


def _min_episode_length(lengths: np.ndarray | None, capacity: int) -> int | None:
    """Returns the largest `min_episode_length` with which the buffer fills, which saves memory."""
    if lengths is None:
        return 1
    if capacity > (total := int(lengths.sum())):
        return None  # The episodes that the user adds later may have any length.
    episodes = int((np.cumsum(lengths) > total - capacity).sum())
    return max((capacity - 1) // max(episodes - 1, 1), 1)


def _rechunked(chunks: Iterable[Chunk], rows: int) -> Iterator[tuple[Chunk, int]]:
    """Yields chunks of exactly `rows` transitions, so that writing them is compiled only once.

    The last chunk is padded, so each comes with the number of transitions that are not padding.
    """

    def joined() -> Chunk:
        return jax.tree.map(lambda *x: np.concatenate(x) if x[1:] else x[0], *waiting)

    waiting, count = list[Chunk](), 0
    for chunk in chunks:
        waiting.append(chunk)
        if (count := count + len(chunk.cut)) >= rows:
            both, whole = joined(), count - count % rows
            for start in range(0, whole, rows):
                yield take_rows(both, slice(start, start + rows)), rows
            waiting, count = [take_rows(both, slice(whole, None))] * (whole < count), count - whole
    if count:
        yield take_rows(joined(), np.arange(rows) % count), count
