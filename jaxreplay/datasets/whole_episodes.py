"""Checks that an episode is whole before its length is taken as the sign of a termination.

Without a termination flag, an episode that is shorter than `max_episode_steps` has terminated. But
a part of an episode is short too. One file rarely shows that it has only a part, because a step
counter may start at 0 or at 1, count frames, or count the steps of the whole run. The whole dataset
shows which it does, so this check comes after the last table.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxreplay.datasets.episode_ends import Boundaries, Flags, Roles, step_counters, with_role
from jaxreplay.datasets.gather import Gathered
from jaxreplay.datasets.layouts import Given, advice
from jaxreplay.datasets.sources import errors_located_in


class _Episodes(NamedTuple):
    """Arrays with one entry for each episode."""

    source: np.ndarray  # the name of the file or dict
    last_row: np.ndarray
    steps: np.ndarray
    is_short: Flags  # read as terminated only because it ends before the time limit
    first: dict[str, np.ndarray]  # each counter's or id's value in the first step
    last: dict[str, np.ndarray]


class WholeEpisodes:
    """Remembers the step counters and ids at both ends of every episode, and then checks them."""

    def __init__(self) -> None:
        self._seen: dict[tuple[tuple[str, str | None], ...], list[_Episodes]] = {}

    def record(self, table: Gathered, roles: Roles, found: Boundaries) -> None:
        if found.is_short is None:
            return
        columns = {name: x.astype(float) for name, x in step_counters(table, roles).items()}
        for name in with_role(roles, "episode_index"):
            columns[name] = table.flags[name].reshape(table.rows, -1)[:, 0].astype(object)
        if not columns:
            return
        ends, starts = np.flatnonzero(found.is_end), np.flatnonzero(found.first_rows)
        starts = starts[np.searchsorted(starts, ends, "right") - 1]
        first, last = ({name: x[rows] for name, x in columns.items()} for rows in (starts, ends))
        source = np.full(len(ends), table.source.name, object)
        episodes = _Episodes(source, ends, ends - starts + 1, found.is_short[ends], first, last)
        key = tuple(sorted((dict.fromkeys(columns) | dict(roles)).items()))
        self._seen.setdefault(key, []).append(episodes)

    def check(self, limit: int, columns: Given) -> None:
        """Raises ValueError if an episode that was read as terminated seems to be only a part."""
        for key, tables in self._seen.items():
            episodes = jax.tree.map(lambda *each: np.concatenate(each), *tables)
            roles = {name: role for name, role in key if role}
            goes_on = {}
            for name in episodes.first if episodes.is_short.any() else ():
                first, last = episodes.first[name], episodes.last[name]
                if roles.get(name) == "episode_index":
                    # Many recorders give every episode the same id.
                    if not (is_same := first[1:] == last[:-1]).all():
                        goes_on[name] = is_same
                elif stride := _stride(episodes, name, limit, name in roles):
                    starts_late = first > min(first.min(), stride)
                    may_be_at_limit = starts_late & (last >= (limit - 1) * stride)
                    _refuse(episodes, may_be_at_limit, "lack earlier steps", [name], roles, columns)
                    goes_on[name] = first[1:] > last[:-1]
            if goes_on and not with_role(roles, "ends", "starts", "is_last", "step_type", "valids"):
                is_cut = np.append(np.all([*goes_on.values()], 0), False)
                _refuse(episodes, is_cut, "go on after that row", [*goes_on], roles, columns)


def _stride(episodes: _Episodes, name: str, limit: int, has_role: bool) -> float | None:
    """Returns a counter's rise in one step, or None if it does not count each episode's steps."""
    first, last, is_long = episodes.first[name], episodes.last[name], episodes.steps > 1
    rises = (last - first)[is_long] / (episodes.steps[is_long] - 1)
    stride = rises.min() if len(rises) else 1.0
    # A counter of the whole run passes the limit, and a clock rises unevenly.
    restarts = (first[1:] <= last[:-1]).any() and last.max() <= limit * stride
    return stride if has_role or (restarts and (rises == stride).all()) else None


def _refuse(
    episodes: _Episodes, parts: Flags, fault: str, names: list[str], roles: Roles, columns: Given
) -> None:
    if not (parts := parts & episodes.is_short).any():
        return
    at, remedy = parts.argmax(), f"pass {advice(columns, dict.fromkeys(names))}"
    # Leaving out a column that separates the episodes within a file would merge them.
    if roles.keys() & names and (episodes.last_row >= episodes.steps).any():
        remedy = f"correct the values in {names}"
    with errors_located_in(episodes.source[at]):
        raise ValueError(
            f"According to {names}, the episode that ends in row {episodes.last_row[at]} seems to "
            f"{fault}, so the reader cannot tell from max_episode_steps whether it terminated. "
            f"Concatenate the parts of each episode, and leave out an episode if a part of it is "
            f"missing. If every episode is whole, {remedy}."
        )
