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
from jaxreplay.datasets.layouts import Given, advice, looks_like_episode_id
from jaxreplay.datasets.sources import errors_located_in

# With one of these roles, an episode is read as terminated only where a flag ends it.
_FLAGS_EVERY_END = ("ends", "is_last", "step_type", "valids")
_MAX_SHOWN = 10


class _Episodes(NamedTuple):
    """Arrays with one entry for each episode."""

    source: np.ndarray  # the name of the file or dict
    steps: np.ndarray
    is_short: Flags  # read as terminated only because it ends before the time limit
    ids: dict[str, np.ndarray]
    first: dict[str, np.ndarray]  # each counter's value in the first step
    last: dict[str, np.ndarray]


class _Group(NamedTuple):
    """What tables must have in common for their episodes to be compared."""

    names: frozenset[str]
    roles: frozenset[tuple[str, str]]
    stream: str  # each environment's recording numbers its own episodes


class WholeEpisodes:
    """Remembers every episode's ids and the ends of its step counters, and then checks them."""

    def __init__(self) -> None:
        self._tables: dict[_Group, list[_Episodes]] = {}

    def record(self, table: Gathered, roles: Roles, found: Boundaries) -> None:
        if found.is_short is None:
            return
        ends, starts = np.flatnonzero(found.is_end), np.flatnonzero(found.first_rows)
        starts = starts[np.searchsorted(starts, ends, "right") - 1]
        ids = {
            name: np.array([*map(repr, values.reshape(table.rows, -1)[ends, 0].tolist())], object)
            for name, values in table.flags.items()
            if (roles[name] == "episode_index" if name in roles else looks_like_episode_id(name))
        }
        counters = step_counters(table, roles).items()
        first, last = ({name: x[at].astype(float) for name, x in counters} for at in (starts, ends))
        if names := frozenset(ids | first):
            source = np.full(len(ends), table.source.name, object)
            episodes = _Episodes(source, ends - starts + 1, found.is_short[ends], ids, first, last)
            stream = table.source.name if table.source.kind == "stream" else ""
            group = _Group(names, frozenset(roles.items()), stream)
            self._tables.setdefault(group, []).append(episodes)

    def check(self, limit: int, columns: Given) -> None:
        """Raises ValueError if an episode that was read as terminated seems to be only a part."""
        for group, tables in self._tables.items():
            episodes = jax.tree.map(lambda *each: np.concatenate(each), *tables)
            if episodes.is_short.any():
                _check(episodes, dict(group.roles), limit, columns)


def _check(episodes: _Episodes, roles: Roles, limit: int, columns: Given) -> None:
    following = _next_with_same_ids(episodes)
    goes_on, counters = following >= 0, []
    for name, first in episodes.first.items():
        if stride := _stride_within_episodes(episodes, name, limit, name in roles):
            last, starts_late = episodes.last[name], first > min(first.min(), stride)
            may_be_at_limit = starts_late & (last >= (limit - 1) * stride)
            _refuse(episodes, may_be_at_limit, "lack its first steps", [name], roles, columns)
            goes_on &= starts_late[following] & (first[following] >= last)
            counters.append(name)
    ids = [name for name, values in episodes.ids.items() if _names_each_episode(values)]
    names = counters or ([] if with_role(roles, "starts") else ids)
    if names and not with_role(roles, *_FLAGS_EVERY_END):
        _refuse(episodes, goes_on, "go on later in the data", names, roles, columns)


def _next_with_same_ids(episodes: _Episodes) -> np.ndarray:
    """Returns the position of the next episode with the same ids, if there are any, or else -1."""
    following, latest = np.full(len(episodes.steps), -1), dict[tuple[str, ...], int]()
    for at in range(len(following)):
        if (ids := tuple(values[at] for values in episodes.ids.values())) in latest:
            following[latest[ids]] = at
        latest[ids] = at
    return following


def _names_each_episode(ids: np.ndarray) -> bool:
    """Returns False if the id never changes, or if ids return, as when each file starts at 0."""
    return 0 < int(np.count_nonzero(ids[1:] != ids[:-1])) == len({*ids}) - 1


def _stride_within_episodes(
    episodes: _Episodes, name: str, limit: int, has_role: bool
) -> float | None:
    """Returns a counter's rise in one step, or None if it does not count each episode's steps."""
    first, last, is_long = episodes.first[name], episodes.last[name], episodes.steps > 1
    rises = (last - first)[is_long] / (episodes.steps[is_long] - 1)
    stride = rises.min() if len(rises) else 1.0
    # A counter of the whole run passes the limit, and a clock mostly rises by uneven amounts.
    restarts = (first[1:] <= last[:-1]).any() and last.max() <= limit * stride
    is_even = 2 * np.count_nonzero(rises == stride) > len(rises)
    return stride if has_role or (restarts and is_even) else None


def _refuse(
    episodes: _Episodes, parts: Flags, fault: str, names: list[str], roles: Roles, columns: Given
) -> None:
    if not len(parts := np.flatnonzero(parts & episodes.is_short)):
        return
    at, others = parts[0], [*dict.fromkeys(episodes.source[parts[1:]])]
    last = {name: f"{x[at]:g}" for name, x in episodes.last.items()}
    last |= {name: x[at] for name, x in episodes.ids.items()}
    # A column with a role may be all that separates two episodes, so it cannot be left out.
    remedy = f"correct the values in {names}"
    if not roles.keys() & names:
        remedy = f"pass {advice(columns, dict.fromkeys(names))}"
    where = " and ".join(f"data[{name!r}] is {last[name]}" for name in names)
    count = f" The same is true of {len(parts) - 1:,} more" if others else ""
    places = f", starting in {', '.join(others[:_MAX_SHOWN])}" if any(others) else ""
    with errors_located_in(episodes.source[at]):
        raise ValueError(
            f"The episode that ends where {where} seems to {fault}, so max_episode_steps cannot "
            f"show whether it terminated.{count}{places}{'.' * bool(count)} Pass each episode in "
            f"one file or dict, and leave out any that lacks a part. If every episode is already "
            f"whole and in one piece, {remedy}."
        )
