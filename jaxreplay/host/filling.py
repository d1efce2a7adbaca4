"""Fills a `Replay` from a dataset, of which only a small part is in memory at any time."""

import contextlib
import copy
import os
import pickle
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TypedDict

from jaxreplay.datasets.loading import Counted, EpisodeStream, Loader
from jaxreplay.datasets.steps import IncompleteSteps
from jaxreplay.datasets.summary import Report
from jaxreplay.host.rate_limit import RateLimit
from jaxreplay.options import FrameStack, Prioritized, Starts
from jaxreplay.records import Transition


class DatasetOptions(TypedDict, total=False):
    """The keyword arguments of `Replay.from_episodes` and `Replay.from_arrays`."""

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


class LowMemoryLoader(Loader):
    """A `Loader` that does not keep the episodes in memory while it counts their steps."""

    @contextlib.contextmanager
    def _counted(self, stream: EpisodeStream) -> Iterator[Counted]:
        if isinstance(stream.episodes, Collection):
            # A reader collects warnings. Counting needs its own, or each would be counted twice.
            counting = EpisodeStream(stream.episodes, copy.deepcopy(self._reader))
            lengths = counting.count(lambda piece: None, self._progress)
            yield stream.pieces(), lengths
        else:
            folder = _folder_on_same_disk(self._settings["directory"])
            with tempfile.TemporaryFile(dir=folder) as file:
                lengths = stream.count(lambda piece: pickle.dump(piece, file), self._progress)
                yield _read_back(file), lengths


def _folder_on_same_disk(directory: str | os.PathLike[str] | None) -> Path | None:
    """Returns the nearest folder above `directory` that exists, or `directory` if it exists."""
    if directory is None:
        return None
    path = Path(directory).expanduser().absolute()
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def _read_back(file: IO[bytes]) -> Iterator[Transition]:
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)
