"""Fills a `Replay` from a dataset, of which only a small part is in memory at any time."""

import pickle
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypedDict

from jaxreplay.datasets.convert import Part
from jaxreplay.datasets.fill import Filled, Filler, Report
from jaxreplay.datasets.load import load_episodes
from jaxreplay.datasets.schema import IncompleteSteps, Schema
from jaxreplay.host.rate_limit import RateLimit
from jaxreplay.options import FrameStack, Prioritized, Starts


class ReaderOptions(TypedDict, total=False):
    """The keyword arguments of `Replay.from_episodes` and `Replay.from_arrays`."""

    layout: str | None
    capacity: int | None
    keep_newest: bool
    max_episode_steps: int | None
    columns: Mapping[str, str | None] | None
    extras: Sequence[str]
    incomplete_steps: IncompleteSteps
    progress: bool
    report: Report | None
    rate_limit: RateLimit | None
    seed: int
    frame_stack: FrameStack | None
    priority: Prioritized | None
    min_episode_length: int | None
    starts: Starts | None


def split_options(
    *,
    layout: Any = None,
    capacity: Any = None,
    keep_newest: Any = False,
    max_episode_steps: Any = None,
    columns: Any = None,
    extras: Any = (),
    incomplete_steps: Any = "raise",
    progress: Any = True,
    report: Any = None,
    **settings: Any,
) -> tuple[Schema, Filler]:
    schema = Schema(layout, columns, extras, max_episode_steps, incomplete_steps)
    return schema, Filler(capacity, keep_newest, progress, report, settings)


def load_episodes_through_disk(
    make: Callable[..., Filled], episodes: Any, schema: Schema, filler: Filler, directory: Any
) -> Filled:
    """Reads a list twice to count it, and copies any other iterable to the disk of `directory`."""
    if isinstance(episodes, Collection) or filler.capacity is not None:
        return load_episodes(make, episodes, schema, filler, None)
    if directory is not None:
        path = Path(directory).expanduser().absolute()
        directory = next(folder for folder in (path, *path.parents) if folder.is_dir())
    with tempfile.TemporaryFile(dir=directory) as file:
        return load_episodes(make, episodes, schema, filler, lambda parts: _spilled(parts, file))


def _spilled(parts: Iterable[Part], file: IO[bytes]) -> Iterator[Part]:
    """Writes all parts to `file` at once, and returns an iterator that reads them back."""
    counts = []
    for part in parts:
        pickle.dump(part._replace(chunks=()), file)
        counts.append(0)
        for chunk in part.chunks:
            pickle.dump(chunk, file)
            counts[-1] += 1
    file.seek(0)
    return (
        pickle.load(file)._replace(chunks=(pickle.load(file) for _ in range(count)))
        for count in counts
    )
