"""Finds where a dataset's episodes end, and how, once every column has a role."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxreplay.datasets.gather import Gathered
from jaxreplay.datasets.layouts import Given, advice, looks_like
from jaxreplay.datasets.sources import read

_END_FLAGS = ("ends", "truncated", "terminated", "is_terminal")
_FINAL_FLAGS = ("is_last", "step_type", "valids")
_WITH_FINAL_ROWS = (*_FINAL_FLAGS, "is_terminal", "previous_actions", "previous_rewards")

Flags = np.ndarray
Roles = Mapping[str, str]  # from column names to roles

# A 0 in these columns stops the bootstrap, which it may also do in the middle of an episode.
DISCOUNTS = ("masks", "discounts", "step_discounts")
AGENT_FLAGS = ("terminated", "truncated", "ends", "masks")
FIRST, LAST = 0, 2  # dm_env's step types
SPLIT_ADVICE = (
    "If the second axis has several environments side by side, split the data into one dict for "
    "each environment and pass the list of dicts to from_episodes."
)


class Boundaries(NamedTuple):
    """Where a table's episodes end, and how.

    In most datasets every row is a step. In the others an episode has one more row, its *final
    row*, which contains only the observation that the last step led to. These are the same two
    episodes:

                          without final rows        with final rows
        observation       0    1    10   11         0    1    2    10   11   12
        is_end            .    x    .    x          .    x    .    .    x    .
        is_final_row      .    .    .    .          .    .    x    .    .    x

    Attributes:
        is_end: True for an episode's last step, even if only an unflagged reset or the end of the
            data follows it.
        terminated: True for a step that terminated its episode.
        truncated: True for a step that truncated its episode.
        is_final_row: True for a final row, in which the three fields above are False.
        lacks_next_obs: True for a step whose next observation is not in the table.
        is_short: True for a step that terminated only because it came before the time limit. It is
            None if there is no such limit, or if a column flags the terminations.
        uncounted: True for a last step that may or may not be at the time limit, because earlier
            rows are missing. It is in `lacks_next_obs` too, since it cannot be stored as it is.
        flagged: True in a row in which a flag or the time limit says that the episode ends.
        unfinished: True in the last row of an episode that went on after the recording stopped.
        headless: True in the first row, if its episode began before the recording did.
        has_starts: Whether a column shows where each episode begins.
        first_rows: True in each episode's first row.
        last_rows: True in each episode's last row, which is its final row if it has one.
    """

    is_end: Flags
    terminated: Flags
    truncated: Flags
    is_final_row: Flags
    lacks_next_obs: Flags
    is_short: Flags | None
    uncounted: Flags
    flagged: Flags
    unfinished: Flags
    headless: Flags
    has_starts: bool
    first_rows: Flags
    last_rows: Flags

    def with_last_steps_terminated(self) -> Boundaries:
        """Returns the boundaries for `incomplete_steps="terminate"`."""
        ended = self.lacks_next_obs & self.truncated & ~self.unfinished & ~self.terminated
        return self._replace(terminated=self.terminated | ended, truncated=self.truncated & ~ended)


class Terminations:
    """Checks that a dataset's columns agree on its terminations, however it is cut into tables.

    A column that never flags a termination is ignored, because many datasets fill unused columns
    with a constant.
    """

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._missed: dict[str, ValueError] = {}

    def union(self, columns: dict[str, Flags], roles: Roles, rows: int) -> Flags:
        terminated = any_of(columns.values(), rows)
        for name, flags in columns.items():
            if flags.any():
                self._used.add(name)
            if name not in self._missed and (missed := terminated & ~flags).any():
                other = next(x for x in columns if columns[x][missed.argmax()])
                self._missed[name] = _disagreement(name, other, missed, roles)
            if name in self._used and name in self._missed:
                raise self._missed[name]
        return terminated


def find_boundaries(
    table: Gathered, roles: Roles, limit: int | None, terminations: Terminations
) -> Boundaries:
    """Returns the table's episode ends. Raises ValueError if its columns contradict each other."""
    rows, kind = table.rows, table.source.kind
    first_row, last_row = np.arange(rows) == 0, np.arange(rows) == rows - 1
    flags = {name: _team_flags(table, roles, name) for name in table.flags if name in roles}

    def of(*wanted: str) -> dict[str, Flags]:
        return {name: own for name, own in flags.items() if roles[name] in wanted}

    # These columns show every episode's last row, but not how the episode ended.
    starts, markers = _starts(table, roles, flags), of("episode_index", "step_index", *_FINAL_FLAGS)
    markers |= {x: rows_before(starts[x]) | markers.get(x, False) for x in starts}
    last = any_of(markers.values(), rows) | (last_row & bool(markers or kind == "episode"))
    flagged = any_of(of(*_FINAL_FLAGS, *_END_FLAGS).values(), rows)
    if not (shows_every_end := bool(markers or of("ends"))):
        flagged |= any_of(of(*DISCOUNTS).values(), rows) & ~(first_row & _is_shifted(roles))
    final = _final_rows(table, roles, flags, last | last_row, flagged)

    def on_steps(marked: Flags) -> Flags:
        return (marked | rows_before(marked & final)) & ~final

    for name, own in of(*_END_FLAGS, *DISCOUNTS).items() if final.any() else ():
        has_fixed_row = roles[name] in DISCOUNTS or _is_shifted(roles)
        flags[name] = at_steps(own, roles) & ~final if has_fixed_row else on_steps(own)
    is_end, data_end = on_steps(last | (final & ~last_row)), on_steps(last_row)
    for name, ends in of("ends").items():
        others = {x: own & ~ends for x, own in of("ends", "truncated", "terminated").items()}
        for other, differ in (others | dict.fromkeys(markers, ends & ~is_end)).items():
            if differ.any():
                raise _disagreement(name, other, differ, roles)
    is_end |= any_of(of(*_END_FLAGS).values(), rows)
    ends, truncated = (any_of(of(role).values(), rows) for role in ("ends", "truncated"))

    terminating = of("terminated", "is_terminal", "masks", "discounts")
    if of("ends") and of("truncated") and not of("terminated", "is_terminal", "masks"):
        terminating[with_role(roles, "ends")[0]] = ends & ~truncated
    terminating = terminating or of("step_discounts")
    if shows_every_end:
        terminating = {name: own & is_end for name, own in terminating.items()}
    terminated = terminations.union(terminating, roles, rows)
    is_end |= terminated
    headless = first_row & (table.source.headless or not all(x[0] for x in starts.values()))
    is_short, uncounted = None, np.zeros(rows, bool)
    if limit is not None:
        stops = is_end | table.resets | final
        first = np.maximum.accumulate(np.where(rows_after(stops), np.arange(rows), 0))
        at_limit = _at_limit(table, roles, first, stops | data_end, limit) & ~final
        if not terminating:
            # An episode that ends before the time limit has terminated, unless the data stops.
            is_over = ends if of("ends") else is_end & on_steps(flagged)
            if not of("ends", "is_last", "step_type"):
                is_over |= is_end & (~data_end | (kind == "episode"))
            gaps = stops & ~is_over & ~at_limit & ~final
            after_gap = headless | rows_after(gaps) & ~any_of(starts.values(), rows)
            counters = _trusted_counters(table, roles, stops & ~rows_before(final))
            in_doubt = _may_be_at_limit(counters, first, after_gap, limit)
            uncounted = is_over & ~at_limit & in_doubt
            terminated = is_short = is_over & ~at_limit & ~in_doubt
        is_end, flagged = is_end | at_limit, flagged | at_limit | rows_after(at_limit) & final
    flagged |= terminated | rows_after(terminated) & final
    unfinished = last_row & (kind == "stream" or (kind == "flat" and not markers))
    unfinished |= last & bool(of("is_last", "step_type"))
    truncated |= (is_end | data_end & (kind != "flat")) & ~terminated
    is_end |= table.resets & ~final | data_end
    last_rows = final | (is_end & ~rows_before(final))
    has_no_final_obs = "next_observations" not in table.data and not final.any()
    return Boundaries(
        is_end,
        terminated,
        truncated,
        final,
        lacks_next_obs=is_end & has_no_final_obs | uncounted,
        is_short=is_short,
        uncounted=uncounted,
        flagged=flagged,
        unfinished=unfinished & ~flagged,
        headless=headless,
        has_starts=bool(starts or of("episode_index", "step_index")),
        first_rows=first_row | rows_after(last_rows),
        last_rows=last_rows,
    )


def _starts(table: Gathered, roles: Roles, flags: dict[str, Flags]) -> dict[str, Flags]:
    """Returns each episode's first row, according to each column that shows it."""
    starts = {name: flags[name] for name in with_role(roles, "starts")}
    for name in with_role(roles, "step_type"):
        starts[name] = (table.flags[name] == FIRST).reshape(table.rows, -1).all(1)
    for name in with_role(roles, "previous_rewards"):
        rewards = read(table.data["rewards"], slice(None)).reshape(table.rows, -1)
        if (is_padding := (rewards != rewards).all(1)).any():
            starts[name] = is_padding
    return starts


def _final_rows(
    table: Gathered, roles: Roles, flags: dict[str, Flags], last: Flags, flagged: Flags
) -> Flags:
    names, valids = with_role(roles, *_WITH_FINAL_ROWS), with_role(roles, "valids")
    for name in valids:
        if (flags[name] & rows_before(flags[name])).any():
            raise ValueError(
                f"data[{name!r}] is 0 in adjacent rows, but it may be 0 only in the row of an "
                f"episode's final observation. Remove any padding rows, or leave the column out "
                f"with columns={{{name!r}: None}}."
            )
    if not names or "next_observations" in table.data:
        if others := [name for name in names if name not in valids]:
            raise ValueError(
                f"data[{others[0]!r}] is read as {roles[others[0]]}, a role for datasets that keep "
                f"each episode's final observation in an extra row. But in this data every row "
                f"has its next observation. Give the column another role in columns=."
            )
        return any_of((flags[name] for name in valids), table.rows)
    if _is_shifted(roles):
        return last | flagged
    return last | any_of((flags[name] for name in with_role(roles, "is_terminal")), table.rows)


def _at_limit(table: Gathered, roles: Roles, first: np.ndarray, stops: Flags, limit: int) -> Flags:
    """Returns True in every `limit`-th row of an episode, given each row's `first` row."""
    if given := with_role(roles, "truncated"):
        raise ValueError(
            f"data already flags its time limits in {given}. Leave out max_episode_steps."
        )
    for name in with_role(roles, "step_index"):
        counter = table.flags[name]
        if (_team_flags(table, roles, name)[:-1] & (counter[1:] > counter[:-1])).any():
            raise ValueError(
                f"data[{name!r}] skips steps, so the reader cannot count up to max_episode_steps. "
                f"Leave out max_episode_steps, and flag the time limits in a 'truncated' column."
            )
    at_limit = (np.arange(table.rows) + 1 - first) % limit == 0
    exact = with_role(roles, "ends", "starts", "episode_index", "step_index", *_WITH_FINAL_ROWS)
    if exact and (unflagged := at_limit & ~stops).any():
        raise ValueError(
            f"According to data[{exact[-1]!r}], an episode continues past "
            f"max_episode_steps={limit} in row {unflagged.argmax()}. Pass the environment's true "
            f"time limit, or leave out max_episode_steps."
        )
    return at_limit


def _may_be_at_limit(
    counters: list[np.ndarray], first: np.ndarray, after_gap: Flags, limit: int
) -> Flags:
    """Returns True where earlier rows of the episode are missing, so that counting rows fails."""
    possible = after_gap[first]
    for counter in counters:
        # A counter starts at 0 or at its first step.
        stride = stride_of(counter)
        possible |= counter[first] > min(counter.min(), stride)
        possible &= counter >= (limit - 1) * stride
    return possible


def step_counters(table: Gathered, roles: Roles) -> dict[str, np.ndarray]:
    """Returns the columns that count steps, and the unread ones whose names say that they do."""
    return {
        name: values.reshape(table.rows, -1)[:, 0]
        for name, values in table.flags.items()
        if roles.get(name, looks_like(name)) == "step_index" and values.dtype.kind in "iuf"
    }


def _trusted_counters(table: Gathered, roles: Roles, last_rows: Flags) -> list[np.ndarray]:
    """Returns the step counters, with any unread one that starts again after every episode."""
    counters = []
    for name, values in step_counters(table, roles).items():
        counter = values.astype(float)
        rises = np.diff(counter)
        fits = np.where(last_rows[:-1], rises <= 0, rises == stride_of(counter))
        if name in roles or (fits.all() and last_rows[:-1].any()):
            counters.append(counter)
    return counters


def stride_of(counter: np.ndarray) -> float:
    """Returns how much a counter rises in one step, which is more than 1 if it counts frames."""
    rises = np.diff(counter.astype(float))
    return rises[rises > 0].min() if (rises > 0).any() else 1.0


def _disagreement(name: str, other: str, rows: Flags, roles: Roles) -> ValueError:
    return ValueError(
        f"data[{name!r}], read as {roles[name]}, and data[{other!r}], read as {roles[other]}, "
        f"disagree in row {rows.argmax()}. Give one of the two columns another role in columns=, "
        f"or leave out the one that is wrong with columns={{{name!r}: None}} or "
        f"columns={{{other!r}: None}}."
    )


def rows_before(flags: Flags) -> Flags:
    """Shifts an array one row earlier, so `[0, 0, 1, 0]` becomes `[0, 1, 0, 0]`."""
    return np.concatenate([flags[1:], np.zeros((1, *flags.shape[1:]), flags.dtype)])


def rows_after(flags: Flags) -> Flags:
    """Shifts an array one row later, so `[0, 1, 0, 0]` becomes `[0, 0, 1, 0]`."""
    return np.concatenate([np.zeros((1, *flags.shape[1:]), flags.dtype), flags[:-1]])


def rows_before_change(values: np.ndarray) -> Flags:
    return np.append(values[1:] != values[:-1], False)


def any_of(flags: Iterable[Flags], shape: int | tuple[int, ...]) -> Flags:
    return functools.reduce(np.logical_or, flags, np.zeros(shape, bool))


def with_role(roles: Roles, *wanted: str) -> list[str]:
    return [name for name, role in roles.items() if role in wanted]


def _is_shifted(roles: Roles) -> bool:
    """Returns whether a step's reward and flags are in the row of the observation it led to."""
    has_previous = with_role(roles, "previous_actions", "previous_rewards")
    return bool(has_previous) and not with_role(roles, "rewards")


def at_steps(values: np.ndarray, roles: Roles) -> np.ndarray:
    """Moves a column of flags or discounts to the rows in which their steps start."""
    return rows_before(values) if _is_shifted(roles) else values


def as_flags(name: str, values: np.ndarray) -> Flags:
    kind = values.dtype.kind
    if kind != "b" and (kind in "OSU" or not ((values == 0) | (values == 1)).all()):
        raise ValueError(
            f"data[{name!r}] is read as a flag for episode boundaries, so it must contain only 0 "
            f"and 1. If it is not such a flag, leave it out with columns={{{name!r}: None}}."
        )
    return values.astype(bool)


def _team_flags(table: Gathered, roles: Roles, name: str) -> Flags:
    """Returns True where a column marks an episode's end. That is when every agent's has ended."""
    role, values = roles[name], table.flags[name]
    if values.ndim > 1 and role not in (*AGENT_FLAGS, *DISCOUNTS):
        if (values != values[:, :1]).any():
            raise ValueError(
                f"data[{name!r}] is read as {role}, so it must be the same for every agent, but it "
                f"is not. {SPLIT_ADVICE}"
            )
        values = values[:, 0]
    flags = _flags(name, values, roles)
    if flags.ndim > 1 and role == "truncated":
        return flags.any(1) & agents_done(table, roles, *AGENT_FLAGS).all(1)
    return flags.all(1) if flags.ndim > 1 else flags


def agents_done(table: Gathered, roles: Roles, *wanted: str) -> Flags:
    """Returns `[rows, agents]` booleans, which are True where a column with such a role is set."""
    each = (_flags(name, table.flags[name], roles) for name in with_role(roles, *wanted))
    return any_of((x.reshape(table.rows, -1) for x in each), table.data["rewards"].shape)


def _flags(name: str, values: np.ndarray, roles: Roles) -> Flags:
    role = roles[name]
    if role == "episode_index":
        return rows_before_change(values)
    if role not in ("discounts", "step_discounts", "step_type", "step_index"):
        if values.dtype.kind == "f" and _is_shifted(roles):
            values = np.nan_to_num(values, nan=role == "masks")  # a first row's flag is padding
        return as_flags(name, values) ^ (role in ("masks", "valids"))
    if values.dtype.kind in "OSU" or (role == "step_type" and not np.isin(values, (0, 1, 2)).all()):
        raise ValueError(
            f"data[{name!r}] is read as {role}, so its values must be "
            f"{'0, 1 or 2' if role == 'step_type' else 'numbers'}. If it is something else, leave "
            f"it out with columns={{{name!r}: None}}."
        )
    if role == "step_index":
        return np.append(np.diff(values.astype(float)) != stride_of(values), False)
    return values == (LAST if role == "step_type" else 0)


def check_lookalikes(
    table: Gathered, roles: Roles, found: Boundaries, limit: int | None, columns: Given
) -> None:
    """Checks the episode ends that were found against unread columns, such as "was_truncated".

    Such a column is never used to split the data. If it contradicts the ends, the data was probably
    misread, so the reader raises an error.
    """
    for name, values in (table.flags | table.offsets).items():
        suggested, where = looks_like(name).split(), ""
        if name in roles or (values.dtype.kind not in "biuf" and suggested != ["episode_index"]):
            continue
        if name in table.offsets:
            if suggested[0] in ("masks", "step_discounts", "step_index") or _offsets_agree(
                values, found
            ):
                continue
            remedy = "split the arrays where it says, and pass them to from_episodes"
        else:
            rows = [_contradictions(role, values, table, found) for role in suggested]
            if not all(each.any() for each in rows):
                continue
            where, works = f" in row {rows[-1].argmax()}", []
            for role in suggested:
                with contextlib.suppress(ValueError):
                    find_boundaries(table, {**roles, name: role}, limit, Terminations())
                    works.append(f"pass {advice(columns, {name: role})}")
            remedy = " or ".join(works) or "give it a role, and leave out what contradicts it"
            if role == "episode_index" and rows_before_change(values).sum() >= len({*values}):
                remedy = "make one dict of the rows with each value, and pass them to from_episodes"
        raise ValueError(
            f"data[{name!r}] looks like an episode boundary, but it disagrees{where} with the "
            f"episode ends that were read from "
            f"{[x for x in roles if x in table.flags] or 'the episode itself'}. If it is right, "
            f"{remedy}. If it says nothing about episodes, leave it out with "
            f"{advice(columns, {name: None})}."
        )


def _offsets_agree(values: np.ndarray, found: Boundaries) -> bool:
    """Returns whether `values` could be the episodes' lengths, their first rows or last rows."""
    if values.dtype.kind not in "iu":
        return True
    starts = [0, *(np.flatnonzero(found.last_rows) + 1)]
    offsets = [values, values + 1] if (values[1:] > values[:-1]).all() else []
    return any(np.isin(each, starts).all() for each in [np.cumsum(values), *offsets])


def _contradictions(role: str, values: np.ndarray, table: Gathered, found: Boundaries) -> Flags:
    within = ~found.last_rows
    if role == "episode_index":
        return rows_before_change(values) & within
    if role == "step_index":
        rises = np.append(np.diff(values.astype(float)), 0)
        skips = within & (rises > stride_of(values))
        # A counter may count frames. If it mostly rises by uneven amounts, it is a clock.
        is_even = (rises[within] == 1).any() or 2 * skips.sum() < within.sum()
        counts_steps = is_even and (values % 1 == 0).all() and "next_observations" not in table.data
        return within & (rises < 0) | skips & counts_steps
    if role == "step_discounts":
        return (values != 1) & (values == values) & ~found.terminated & ~found.is_final_row
    if role == "offsets" or not np.isin(values, (0, 1)).all():
        return np.zeros(table.rows, bool)
    if role == "masks":
        return (values == 0) & ~found.terminated & ~found.is_final_row
    if role == "starts":
        return (values == 1) & ~found.first_rows
    steps = {"ends": found.is_end, "terminated": found.terminated, "truncated": found.truncated}
    # A dataset may set a step's flag in the row of the final observation.
    return (values == 1) & ~(steps[role] | rows_after(steps[role]) & found.is_final_row)
