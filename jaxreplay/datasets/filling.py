"""Allocates a buffer that fits a dataset, and adds the dataset to it in chunks."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import Progress

from jaxreplay.aliases import Device, PyTree
from jaxreplay.checks import scalars
from jaxreplay.checks.arrays import kind_of, size_of
from jaxreplay.checks.records import describe_example
from jaxreplay.checks.trees import check_structure
from jaxreplay.operations.adding import extend
from jaxreplay.operations.making import init
from jaxreplay.operations.queries import size
from jaxreplay.options import FrameStack, Prioritized, Starts
from jaxreplay.records import Transition
from jaxreplay.storage import Buffer

_CHUNK_BYTES, _CHUNK_ROWS = 16 * 2**20, 2**15


class InitOptions(TypedDict, total=False):
    """The keyword arguments that `from_arrays` and the other loaders pass on to `init`."""

    frame_stack: FrameStack | None
    priority: Prioritized | None
    min_episode_length: int | None
    starts: Starts | None
    device: Device | None
    differentiable: bool


def rows_per_chunk(row: PyTree) -> int:
    """Returns how many steps of a dataset to process at once, so that memory use stays small.

    `row` is one example step, which is used to measure the bytes per step.
    """
    return max(min(_CHUNK_BYTES // max(size_of(row), 1), _CHUNK_ROWS), 1)


class ShapeChecker:
    """Checks that all episodes of a dataset have the same structure and the same shapes per step.

    Pass each batch of transitions to `checked` as it is read. The first batch is remembered, and
    later batches are compared with it.
    """

    def __init__(self) -> None:
        self._first: Transition | None = None

    def checked(self, piece: Transition) -> Transition:
        """Returns the batch of transitions `piece`, after comparing it with the first batch seen.

        Raises ValueError if the structure or the shapes per step differ. The dtypes may differ in
        one direction: integers may follow floats, but floats may not follow integers, because the
        buffer takes its dtypes from the first batch.
        """
        if not len(piece.reward):
            return piece
        if self._first is None:
            # Remember the first reward as a float, even if it is an integer. The buffer always
            # stores rewards as floats, so later episodes with float rewards must not be rejected.
            self._first = take_rows(piece, [0]).replace(reward=piece.reward[:1].astype(float))
        check_structure("data", piece, "the first episode", self._first)
        pairs = zip(
            jax.tree_util.tree_leaves_with_path(piece), jax.tree.leaves(self._first), strict=True
        )
        for (path, leaf), first in pairs:
            fits = (kind_of(leaf.dtype) or 0) <= (kind_of(first.dtype) or 0)
            if leaf.shape[1:] != first.shape[1:] or not fits:
                came, expected = (f"{x.dtype}{[*x.shape[1:]]}" for x in (leaf, first))
                name = jax.tree_util.keystr(path)[1:]
                raise ValueError(
                    f"{name} has rows of {came}, but in the first episode it has rows of "
                    f"{expected}. Give every episode the same shapes and dtypes."
                )
        return piece


class Fillable(Protocol):
    """What `fill_new` can add a dataset to. A `host.Replay` has these methods too."""

    def extend(self, transitions: Transition, *, mask: np.ndarray) -> None: ...

    def __len__(self) -> int: ...


Filled = TypeVar("Filled", bound=Fillable)


class FillableBuffer:
    """Gives an ordinary buffer the methods of `Fillable`."""

    def __init__(self, example: Transition, capacity: int, **settings: Any) -> None:
        self.buffer = init(example, capacity, **settings)

    def extend(self, transitions: Transition, *, mask: np.ndarray) -> None:
        self.buffer = extend(self.buffer, transitions, mask=mask, donate=True)
        # JAX runs `extend` asynchronously. Wait for it to finish before reading the next chunk, or
        # the chunks that are waiting to be added could fill the memory.
        jax.block_until_ready(self.buffer)

    def __len__(self) -> int:
        return int(size(self.buffer))


def fill(
    pieces: Iterable[Transition],
    episode_lengths: np.ndarray | None,
    capacity: int | None,
    keep_newest: bool,
    progress: bool,
    settings: InitOptions,
) -> Buffer:
    """Creates a buffer, adds a whole dataset to it in order, and returns the buffer.

    `pieces` yields the dataset as batches of consecutive transitions, with NumPy arrays of shape
    `[time, ...]`. The batches may differ in length. `episode_lengths` is used to size the buffer,
    and may be None only if `capacity` is given. The other arguments are those of `from_arrays`.
    """
    options = capacity, keep_newest, progress, {**settings}
    return fill_new(FillableBuffer, pieces, episode_lengths, *options).buffer


def fill_new(
    make: Callable[..., Filled],
    pieces: Iterable[Transition],
    episode_lengths: np.ndarray | None,
    capacity: int | None,
    keep_newest: bool,
    progress: bool,
    settings: dict[str, Any],
) -> Filled:
    """Does what `fill` does, but with `make(example, capacity, **settings)` as the buffer."""
    keep_newest = scalars.switch("keep_newest", keep_newest)
    if "num_envs" in settings:
        raise TypeError(
            "A dataset is loaded as a single environment, so you cannot pass num_envs. To train on "
            "a dataset together with vectorized environments, give the environments their own "
            "buffer and sample from both buffers with sample_mixed."
        )
    total = None if episode_lengths is None else int(episode_lengths.sum())
    capacity_per_env = (
        (total or 0) if capacity is None else scalars.whole_number("capacity", capacity)
    )

    def check_fits(count: int) -> None:
        if count > capacity_per_env and not keep_newest:
            raise ValueError(
                f"The dataset has {'' if total else 'at least '}{count:,} transitions, more than "
                f"capacity {capacity_per_env:,}. Increase capacity, or pass keep_newest=True to "
                f"keep only the last transitions."
            )

    check_fits(total or 0)
    pieces = (piece for piece in pieces if len(piece.reward))
    if (first := next(pieces, None)) is None:
        raise ValueError(
            "The dataset contains no complete transition. Check that it is not empty, and that at "
            "least one step has a next observation or terminates its episode."
        )
    example = jax.tree.map(lambda leaf: leaf[0], first)
    settings.setdefault(
        "min_episode_length", _largest_min_episode_length(episode_lengths, capacity_per_env)
    )
    buffer, added = make(example, capacity_per_env, **settings), 0
    stored = describe_example(example)
    rows = min(rows_per_chunk(example), total or capacity_per_env)
    with progress_bar("Filling the buffer", total, progress) as advance:
        for chunk, count in _rechunk(itertools.chain([first], pieces), rows):
            check_fits(added := added + count)
            check_no_overflow(chunk, stored)
            buffer.extend(chunk, mask=np.arange(rows) < count)
            advance(count)
    if len(buffer) < added and not keep_newest:
        raise ValueError(
            f"Only {len(buffer):,} of {added:,} transitions fit, because min_episode_length "
            f"is too large for these episodes. Leave out min_episode_length, or pass "
            f"keep_newest=True."
        )
    return buffer


def check_no_overflow(steps: PyTree, stored: PyTree) -> None:
    """Raises ValueError if a value in `steps` is too large for its leaf's dtype in `stored`."""
    leaves = jax.tree_util.tree_leaves_with_path(steps)
    for (path, leaf), like in zip(leaves, jax.tree.leaves(stored), strict=True):
        dtype = jax.dtypes.canonicalize_dtype(like.dtype)
        if leaf.dtype == dtype:
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            cast = leaf.astype(dtype)
        is_float = jnp.issubdtype(dtype, jnp.inexact)
        if (lost := np.isfinite(leaf) & ~np.isfinite(cast) if is_float else cast != leaf).any():
            fixes = [f"convert it to {leaf.dtype} in the first episode too"] * (
                like.dtype != leaf.dtype and dtype.itemsize < 4
            )
            if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
                fixes.append("enable jax_enable_x64 if it needs 64 bits")
            raise ValueError(
                f"{jax.tree_util.keystr(path).lstrip('.')} contains {leaf[lost][0]}, which would "
                f"overflow the {dtype} that it is stored as. Rescale it, or "
                f"{' and '.join(fixes) or 'give every episode the same dtype'}."
            )


def _largest_min_episode_length(episode_lengths: np.ndarray | None, capacity: int) -> int:
    """Chooses the `min_episode_length` to pass to `init`, given the dataset's episode lengths.

    The buffer needs extra space for each episode's final observation, and reserves that space for
    one episode per `min_episode_length` steps. A larger value therefore saves memory. This function
    returns the largest value that still leaves space for every episode that will be stored, which
    is about their mean length.
    """
    if episode_lengths is None:
        return 1
    total = int(episode_lengths.sum())
    kept = min(total, capacity)
    episodes = int((np.cumsum(episode_lengths) > total - kept).sum())
    return max((kept - 1) // max(episodes - 1, 1), 1)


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


def _rechunk(pieces: Iterable[Transition], rows: int) -> Iterator[tuple[Transition, int]]:
    """Regroups batches of transitions of any length into chunks of exactly `rows` transitions.

    Equal lengths mean that `extend` compiles only once. The last chunk is padded to that length, so
    each chunk is yielded as `(chunk, number of transitions that are not padding)`.
    """
    waiting: list[Transition] = []
    count = 0
    for piece in pieces:
        waiting.append(piece)
        count += len(piece.reward)
        if count >= rows:
            joined, whole = _join(waiting), count - count % rows
            for start in range(0, whole, rows):
                yield take_rows(joined, slice(start, start + rows)), rows
            waiting, count = [take_rows(joined, slice(whole, None))], count - whole
    if count:
        yield take_rows(_join(waiting), np.arange(rows) % count), count


def take_rows(tree: PyTree, rows: Any) -> PyTree:
    """Returns `tree` with each array `x` replaced by `x[rows]`."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _join(pieces: list[Transition]) -> Transition:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)
