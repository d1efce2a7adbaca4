"""Reads flat arrays or episodes into a new buffer, or into a new `host.Replay`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxreplay.datasets.filling import Filled, ShapeChecker, fill_new, progress_bar
from jaxreplay.datasets.joining import whole_episodes
from jaxreplay.datasets.sources import Source, open_source
from jaxreplay.datasets.steps import IncompleteSteps, Reader, errors_located_in
from jaxreplay.datasets.summary import Report, Summary, joined, make_reporter
from jaxreplay.records import Transition

# The d3rlpy library saves each episode under numbered names. For example, "observations_7_1" is
# element 1 of the tuple observation in episode 7. This pattern captures those three parts, of which
# the last is optional.
_NUMBERED = re.compile(r"(.*?)_(\d+)(?:_(\d+))?")

# A dataset's batches of consecutive transitions, and the lengths of its episodes.
Counted: TypeAlias = tuple[Iterable[Transition], np.ndarray]


class Loader:
    """Loads one dataset. The arguments are the options of `from_arrays`.

    `from_arrays` and `from_episodes` add the dataset to `make(example, capacity, **settings)`, and
    return that object. The public function then calls `findings.warn`, so that the warnings point
    at the user's line.
    """

    def __init__(
        self,
        capacity: int | None = None,
        keep_newest: bool = False,
        max_episode_steps: int | None = None,
        columns: Mapping[str, str | None] | None = None,
        extras: Sequence[str] = (),
        incomplete_steps: IncompleteSteps = "warn",
        progress: bool = True,
        report: Report | None = None,
        **settings: Any,
    ) -> None:
        self._reader = Reader.checked(columns, extras, max_episode_steps, incomplete_steps)
        self._report = make_reporter(progress, report)
        self._capacity, self._progress, self._settings = capacity, progress, settings
        self._fill_options = capacity, keep_newest, progress, settings
        self.findings = self._reader.findings

    def from_arrays(self, make: Callable[..., Filled], data: Source) -> Filled:
        with open_source(data) as source:
            if "observations" not in source and "terminated_0" in source:
                return self.from_episodes(make, list(_numbered_episodes(source)))
            pieces, lengths, summary = self._reader.read(source, is_episode=False)
            filled = fill_new(make, pieces, lengths, *self._fill_options)
        self._report(summary)
        return filled

    def from_episodes(self, make: Callable[..., Filled], episodes: Iterable[Source]) -> Filled:
        _check_episodes(episodes)
        stream = EpisodeStream(episodes, self._reader)
        if self._capacity is None:
            with self._counted(stream) as (pieces, lengths):
                filled = fill_new(make, pieces, lengths, *self._fill_options)
        else:
            filled = fill_new(make, stream.pieces(), None, *self._fill_options)
        self._report(stream.summary)
        return filled

    @contextlib.contextmanager
    def _counted(self, stream: EpisodeStream) -> Iterator[Counted]:
        """Counts the steps of `stream`, and keeps them in memory until they are added."""
        pieces: list[Transition] = []
        lengths = stream.count(pieces.append, self._progress)
        yield pieces, lengths


class EpisodeStream:
    """Reads `episodes` once, in order. `summary` describes those that have been read so far."""

    def __init__(self, episodes: Iterable[Source], reader: Reader) -> None:
        self.episodes, self._reader, self.summary = episodes, reader, Summary()

    def pieces(self, lengths: list[np.ndarray] | None = None) -> Iterator[Transition]:
        """Yields batches of consecutive transitions, and appends episode lengths to `lengths`."""
        shapes = ShapeChecker()
        for number, (name, source) in enumerate(whole_episodes(self.episodes, self._reader)):
            with errors_located_in(name):
                steps = self._reader.read(source, is_episode=True)
                if number and _has_rewards(steps.summary) != _has_rewards(self.summary):
                    ours = "has" if _has_rewards(steps.summary) else "has no"
                    raise ValueError(
                        f"the episode {ours} 'rewards', unlike the episodes before it. Give "
                        f"rewards for every episode or for none."
                    )
                yield from map(shapes.checked, steps.pieces)
            self.summary = joined(self.summary, steps.summary)
            if lengths is not None:
                lengths.append(steps.episode_lengths)

    def count(self, keep: Callable[[Transition], None], progress: bool) -> np.ndarray:
        """Passes each batch of transitions to `keep`, and returns the lengths of the episodes."""
        lengths = [np.zeros(0, int)]
        with progress_bar("Reading episodes", None, progress) as advance:
            for piece in self.pieces(lengths):
                keep(piece)
                advance(len(piece.reward))
        return np.concatenate(lengths)


def _has_rewards(summary: Summary) -> bool:
    return not {"rewards", "previous_rewards"}.isdisjoint(summary.columns.values())


def _check_episodes(episodes: object) -> None:
    """Raises TypeError if `episodes` is one path or one dict, which can also be iterated."""
    if isinstance(episodes, str | os.PathLike) or hasattr(episodes, "keys"):
        raise TypeError(
            f"episodes must be an iterable of episodes, got a {type(episodes).__name__}. Pass a "
            f"list of dicts or of paths, or the values() of an HDF5 group. For flat arrays that "
            f"contain many episodes, use from_arrays."
        )


def _numbered_episodes(source: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields one dict of arrays for each episode in a file that was saved by d3rlpy 2.

    Such a file puts the episode number in each name, as in "rewards_0" and "rewards_1". The yielded
    dicts use the names without the number. An observation that is a tuple becomes a dict with the
    keys "0", "1" and so on.
    """
    names: dict[int, list[re.Match[str]]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, source)):
        names.setdefault(int(match[2]), []).append(match)
    for number in sorted(names):
        episode: dict[str, Any] = {}
        for match in names[number]:
            within = episode if match[3] is None else episode.setdefault(match[1], {})
            within[match[3] or match[1]] = source[match[0]]
        yield episode
