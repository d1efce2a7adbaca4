"""Joins the parts of an episode that goes on in a later file or dict."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.datasets.episode_ends import (
    LAST,
    Flags,
    any_of,
    rows_after,
    rows_before_change,
    step_counters,
    stride_of,
)
from jaxreplay.datasets.gather import Gathered, differ
from jaxreplay.datasets.layouts import Given, advice
from jaxreplay.datasets.sources import errors_located_in, read

_END_FLAGS = ("terminated", "truncated", "ends", "terminals", "dones", "is_last", "is_terminal")


def join(tables: Iterable[Gathered], columns: Given, limit: int | None) -> Iterator[Gathered]:
    """Yields the same rows in the same order, but with no episode split between two tables.

    Two tables are joined only if the files' names or the rows show that they are consecutive.
    """
    parts: list[Gathered] = []  # the last episode so far, if it may go on
    was_open = False
    for table in tables:
        if parts and not (parts[-1].source.goes_on or _continues(parts[-1], table)):
            before, parts = _concatenate(parts), []
            if _lacks_rows_between(before, table, limit):
                table = dataclasses.replace(table, source=table.source._replace(headless=True))
            yield before
        if was_open and not parts:
            _check_begins_episode(table, columns)
        is_open = table.source.goes_on is not False and not _ends(table)[-1]
        was_open = is_open and table.source.goes_on is None
        kept = _last_episode_start(table) if is_open and _may_continue(table) else table.rows
        if kept:
            head = table if kept == table.rows else table.part(0, kept)
            yield _concatenate([*parts, head])
            parts = []
        if kept < table.rows:
            parts.append(table.part(kept, table.rows).copied())
    if parts:
        yield _concatenate(parts)


def regroup(tables: Iterable[Gathered]) -> Iterator[Gathered]:
    """Yields one table for each episode, from fragments that an episode's id links together."""
    running: dict[Any, list[Gathered]] = {}
    for table in tables:
        if (ids := _column(table, "episode_index")) is None:
            yield table
            continue
        ends = _ends(table)
        stops = np.flatnonzero(rows_before_change(ids) | ends) + 1
        for start, stop in itertools.pairwise(sorted({0, *stops.tolist(), table.rows})):
            part = table.part(start, stop, kind="stream", goes_on=False)
            parts = running.pop(ids[start].item(), [])
            if parts and not _connects(parts[-1], part):
                yield _concatenate(parts)
                parts = []
            if ends[stop - 1]:
                yield _concatenate([*parts, part])
            else:
                running[ids[start].item()] = [*parts, part.copied()]
    yield from map(_concatenate, running.values())


def _column(table: Gathered, role: str) -> np.ndarray | None:
    """Returns a column with `role`. An unread column may stand in for a step counter."""
    if role == "step_index":
        return next(iter(step_counters(table, table.roles).values()), None)
    columns = (values for name, values in table.flags.items() if table.roles.get(name) == role)
    return next((values.reshape(table.rows, -1)[:, 0] for values in columns), None)


class _Across(NamedTuple):
    last: Any  # a column's value in the last row of one table
    first: Any  # its value in the first row of the next table


def _across(before: Gathered, after: Gathered, role: str) -> _Across | None:
    """Returns the values on either side of the cut, if both tables have a column with `role`."""
    old, new = _column(before, role), _column(after, role)
    return None if old is None or new is None else _Across(old[-1], new[0])


def _ends(table: Gathered) -> Flags:
    """Returns True in each row that has a flag for the end of an episode, for every agent."""
    marks = dict.fromkeys(_END_FLAGS, 1) | {"step_type": LAST}
    each = (table.flags[x] == marks[role] for x, role in table.roles.items() if role in marks)
    return any_of((flags.reshape(table.rows, -1).all(1) for flags in each), table.rows)


def _may_continue(table: Gathered) -> bool:
    """Returns whether the columns could show that the next table continues an unflagged end."""
    roles = {*table.roles.values()}
    counts = _column(table, "step_index") is not None and roles & {"episode_index", "starts"}
    shows_every_end = roles & {"truncated", "ends", "starts"} or (
        "masks" in roles and roles & {"dones", "terminals"}
    )
    connects = shows_every_end and "next_observations" in table.data
    return bool(table.source.goes_on or counts or connects)


def _last_episode_start(table: Gathered) -> int:
    ended = _ends(table)
    if (ids := _column(table, "episode_index")) is not None:
        ended |= rows_before_change(ids)
    starts = _column(table, "starts")
    begins = rows_after(ended) if starts is None else starts == 1
    return int(np.flatnonzero(begins).max(initial=0))


def _shows_new_episode(before: Gathered, after: Gathered) -> bool:
    """Returns whether a flag, an id or a step counter shows that `after` begins an episode."""
    starts = _column(after, "starts")
    ids, steps = _across(before, after, "episode_index"), _across(before, after, "step_index")
    return bool(
        (starts is not None and starts[0])
        or (ids and ids.first != ids.last)
        or (steps and steps.first <= steps.last)
    )


def _continues(before: Gathered, after: Gathered) -> bool:
    """Returns whether the first row of `after` directly follows the last row of `before`."""
    if _shows_new_episode(before, after):
        return False
    if (steps := _across(before, after, "step_index")) and "next_observations" not in before.data:
        return steps.first == steps.last + 1
    return _connects(before, after)


def _lacks_rows_between(before: Gathered, after: Gathered, limit: int | None) -> bool:
    """Returns whether `after` goes on with the last episode of `before`, though not directly."""
    # An episode that has reached the time limit is over, even if the next one has the same id.
    is_at_limit = limit and before.rows >= limit and not before.resets[-limit:].any()
    if is_at_limit or _shows_new_episode(before, after):
        return False
    has_same_id = _across(before, after, "episode_index") is not None
    return has_same_id or (limit is not None and _skips_steps(before, after, limit))


def _skips_steps(before: Gathered, after: Gathered, limit: int) -> bool:
    """Returns whether a counter jumps between the tables, to a step that an episode can reach."""
    old, new = _column(before, "step_index"), _column(after, "step_index")
    if old is None or new is None:
        return False
    counter = np.append(old, new)
    stride, is_clock = stride_of(counter), (counter % 1).any()
    return not is_clock and old[-1] + stride < new[0] <= limit * stride


def _connects(before: Gathered, after: Gathered) -> bool:
    if not all("next_observations" in table.data for table in (before, after)):
        return False
    obs = read(after.data["observations"], slice(1))
    next_obs = read(before.data["next_observations"], slice(-1, None))
    same_shapes = jax.tree.map(np.shape, obs) == jax.tree.map(np.shape, next_obs)
    return same_shapes and not differ(obs, next_obs)[0]


def _check_begins_episode(table: Gathered, columns: Given) -> None:
    for name, role in table.roles.items():
        if role == "starts" and name not in columns and not table.flags[name][0].all():
            with errors_located_in(table.source.name):
                raise ValueError(
                    f"According to data[{name!r}], this item begins in the middle of an episode, "
                    f"but nothing shows that it continues the item before it. If the items are "
                    f"consecutive, concatenate them and use from_arrays. If they are DreamerV3's "
                    f"files, pass their paths. To read them as separate episodes, pass "
                    f"{advice(columns, {name: 'starts'})}."
                )


def _concatenate(parts: list[Gathered]) -> Gathered:
    first, last = parts[0], parts[-1]
    if len(parts) == 1:
        return first
    each = [(read(part.data, slice(None)), part.flags) for part in parts]
    if len({*map(jax.tree.structure, each)}) > 1:
        with errors_located_in(last.source.name):
            raise ValueError(
                "The episode before goes on here, but with other columns. Give every part of an "
                "episode the same columns."
            )
    data, flags = jax.tree.map(lambda *leaves: np.concatenate(leaves), *each)
    source = last.source._replace(name=first.source.name, headless=first.source.headless)
    chained = all(part.chained for part in parts)
    flags = {name: flags[name] for name in first.flags}
    return dataclasses.replace(first, source=source, data=data, flags=flags, chained=chained)
