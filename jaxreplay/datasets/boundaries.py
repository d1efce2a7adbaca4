"""Finds where a dataset's episodes end, and whether each episode terminated or was truncated.

A dataset is treated as a table, in which each array is a column and each time index is a row. The
episode ends are read from columns such as "terminals" and "timeouts".

In most datasets every row is a step. In the others an episode has one extra row, called its final
row, which contains only the observation that the last step led to. Here are the same two episodes
in both layouts, with each row shown by its observation:

                      without final rows        with final rows
    observation       0    1    10   11         0    1    2    10   11   12
    is_episode_end    .    x    .    x          .    x    .    .    x    .
    is_final_row      .    .    .    .          .    .    x    .    .    x
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreplay.datasets import conventions
from jaxreplay.datasets.table import Table

Flags = np.ndarray  # one boolean for each row (time index) of a dataset

_PREVIOUS = ("previous_actions", "previous_rewards")
# These kinds of column are used by datasets that end each episode with an extra row. That row is
# not a step, and contains only the observation that the last step led to.
_WITH_FINAL_ROWS = ("is_last", "is_terminal", "step_type", "valids", *_PREVIOUS)
_FIRST, _LAST = 0, 2  # the numbers by which dm_env marks an episode's first and last observation


class Boundaries(NamedTuple):
    """Where a dataset's episodes end, and how. Each field has one boolean for each dataset row.

    Attributes:
        is_episode_end: True for an episode's last step. That includes the step before a reset that
            the dataset does not flag, and the last step of the data.
        terminated: True for a step that terminated its episode.
        truncated: True for a step that truncated its episode.
        is_final_row: True for a row that is not a step, and contains only the observation that an
            episode's last step led to. The other three fields are False in such a row.
    """

    is_episode_end: Flags
    terminated: Flags
    truncated: Flags
    is_final_row: Flags


def rows_before(flags: Flags) -> Flags:
    """Shifts a boolean array one position earlier, so `[0, 0, 1, 0]` becomes `[0, 1, 0, 0]`."""
    return np.append(flags[1:], False)[: len(flags)]


def rows_after(flags: Flags) -> Flags:
    """Shifts a boolean array one position later, so `[0, 1, 0, 0]` becomes `[0, 0, 1, 0]`."""
    return np.append(False, flags[:-1])[: len(flags)]


def rows_before_change(values: np.ndarray) -> Flags:
    """Returns a boolean array that is True at each `i` where `values[i] != values[i + 1]`.

    For example, the episode ids `[7, 7, 8, 8]` give `[False, True, False, False]`.
    """
    return np.append(values[1:] != values[:-1], False)[: len(values)]


def rows_before_jump(counter: np.ndarray) -> Flags:
    """Returns True in each row after which a step counter does not rise by its usual amount.

    For example, `[0, 1, 2, 7, 8, 0]` gives True in the rows of 2 and 8.
    """
    rises = np.diff(counter.astype(float))
    usual = rises[rises > 0].min(initial=np.inf)
    return np.append(rises != usual, False)[: len(counter)]


def find_boundaries(
    table: Table, discontinuities: Flags, limit: int | None, is_episode: bool
) -> Boundaries:
    """Returns where a dataset's episodes end, and whether each terminated or was truncated.

    Args:
        table: The dataset's columns.
        discontinuities: True at each step t where `next_observations[t]` differs from
            `observations[t + 1]`. The environment must have been reset there, so the episode ends
            even if no flag says so.
        limit: The user's `max_episode_steps`, or None.
        is_episode: Whether the table is a single episode passed to `from_episodes`. If so, its last
            row ends the episode even without a flag.
    """
    column_flags = _BoundaryFlags(table, is_episode)
    ends, truncated = column_flags.any_with_role("ends"), column_flags.any_with_role("truncated")
    terminated = _terminations(column_flags, ends, truncated)
    is_episode_end = column_flags.is_episode_end | ends | truncated | terminated
    if limit is not None:
        stops = is_episode_end | discontinuities | column_flags.is_final_row
        at_limit = _at_limit(column_flags, stops, limit, terminated)
        if not column_flags.with_role(*_TERMINATING):
            # The dataset does not say which episodes terminated, so assume that every episode that
            # ends before the time limit did. The exception is a last episode that is unfinished
            # because the recording stopped.
            terminated = (
                is_episode_end & ~at_limit & (ends | is_episode | ~column_flags.is_data_end)
            )
        is_episode_end = is_episode_end | at_limit
    truncated |= is_episode_end & ~terminated
    return Boundaries(
        is_episode_end | discontinuities | column_flags.is_data_end,
        terminated,
        truncated,
        column_flags.is_final_row,
    )


def as_flags(name: str, values: np.ndarray) -> Flags:
    """Converts a dataset column of zeros and ones to booleans.

    Raises ValueError if the column is not 1-D or contains any other value.
    """
    if values.ndim != 1:
        raise ValueError(
            f"data[{name!r}] has shape {values.shape}, but must be [N] or [N, 1]. If the data has "
            f"several environments side by side, split it into one dict for each environment and "
            f"pass the list of dicts to from_episodes. If it has a flag for each agent, the "
            f"rewards need the same shape, so repeat a team's reward for each agent."
        )
    if values.dtype.kind in "OSU" or not np.isin(values, (0, 1)).all():
        raise ValueError(
            f"data[{name!r}] is read as a flag for episode boundaries, so it must contain only 0 "
            f"and 1. If it is not such a flag, leave it out with columns={{{name!r}: None}}."
        )
    return values.astype(bool)


def _zero_discounts(name: str, values: np.ndarray) -> Flags:
    """Finds terminations in a column of discounts, by returning True where the discount is 0."""
    if values.ndim != 1 or values.dtype.kind in "OSU":
        raise ValueError(
            f"data[{name!r}] is read as discounts, so it must be numbers of shape [N], or have the "
            f"shape of the rewards. If it is something else, leave it out with "
            f"columns={{{name!r}: None}}."
        )
    return values == 0


def _last_step_types(name: str, values: np.ndarray) -> Flags:
    """Returns True in each episode's last row, given dm_env's "step_type" column.

    In that column, 0 marks an episode's first row, 1 a middle row and 2 the last row.
    """
    if values.ndim != 1 or values.dtype.kind in "OSU" or not np.isin(values, (0, 1, 2)).all():
        raise ValueError(
            f"data[{name!r}] is read as dm_env's step types, so each row must be 0, 1 or 2. If it "
            f"is something else, leave it out with columns={{{name!r}: None}}."
        )
    return (values == _LAST) | rows_before(values == _FIRST)


def _invalid_rows(name: str, values: np.ndarray) -> Flags:
    """Returns True where the "valids" column of an OGBench dataset is 0.

    Such a row is not a step. It contains only the observation that an episode's last step led to.
    """
    invalid = ~as_flags(name, values)
    if (invalid & rows_before(invalid)).any():
        raise ValueError(
            f"data[{name!r}] is 0 in adjacent rows, but it may be 0 only in the row of an "
            f"episode's final observation. Remove any padding rows, or leave the column out with "
            f"columns={{{name!r}: None}}."
        )
    return invalid


_Reader = Callable[[str, np.ndarray], Flags]
# These kinds of column show where one episode stops and the next begins, but not whether the
# episode terminated. Each function converts such a column to booleans that are True in every
# episode's last row.
_LAST_ROW_READERS: dict[str, _Reader] = {
    "starts": lambda name, values: rows_before(as_flags(name, values)),
    "episode_index": lambda _, values: rows_before_change(values),
    "step_index": lambda _, values: rows_before_jump(values),
    "is_last": as_flags,
    "step_type": _last_step_types,
    "valids": _invalid_rows,
}
# These kinds of column say whether a step ended its episode, for example by terminating it. Each
# function converts such a column to booleans that are True for the steps that did.
_STEP_FLAG_READERS: dict[str, _Reader] = {
    "ends": as_flags,
    "truncated": as_flags,
    "terminated": as_flags,
    "is_terminal": as_flags,
    "masks": lambda name, values: ~as_flags(name, values),
    "discounts": _zero_discounts,
    "step_discounts": _zero_discounts,
}
_TERMINATING = ("terminated", "is_terminal", "masks", "discounts", "step_discounts")
# A mask or discount of 0 is read as a termination, but these columns need special care. They
# may be 0 in the middle of an episode, only to stop bootstrapping there. Their value may also be
# arbitrary in a row that contains only an episode's final observation.
_DISCOUNT_ROLES = ("masks", "discounts", "step_discounts")


class _BoundaryFlags:
    """Converts the dataset columns that mark episode ends, such as "timeouts", to booleans.

    Some datasets end each episode with an extra row for its final observation, and set their flags
    in that row. This class moves such flags to the row of the step that they describe, so that all
    datasets can be handled alike.

    Attributes:
        is_episode_end: True for the steps that are already known to end an episode, for example
            because the episode id changes after them. `find_boundaries` adds the ends that other
            flags and the time limit imply.
        is_final_row: True for the rows that contain only an episode's final observation.
        is_data_end: True for the last step of the dataset.
    """

    def __init__(self, table: Table, is_episode: bool) -> None:
        self.table, self._none = table, np.zeros(table.rows, bool)
        readers = _LAST_ROW_READERS | _STEP_FLAG_READERS
        self._flags = {x: readers[table.roles[x]](x, v) for x, v in table.boundary_columns.items()}
        if not (is_episode or self.with_role(*_LAST_ROW_READERS, *_TERMINATING, "ends")):
            raise ValueError(
                f"data has no 'terminals', nor another column that says where episodes end. Its "
                f"columns are {[*table.roles, *table.left_out]}. Pass "
                f"columns={{'your_column': 'ends'}} for a flag that is set at every episode's end, "
                f"or columns={{'your_column': 'terminated'}} for a flag that is not set at time "
                f"limits."
            )
        last_row = np.arange(table.rows) == table.rows - 1
        self.is_episode_end = self.any_with_role(*_LAST_ROW_READERS) | (
            last_row & bool(is_episode or self.with_role(*_LAST_ROW_READERS))
        )
        self.is_final_row, self.is_data_end = self._none, last_row
        if with_final_rows := table.names_with_role(*_WITH_FINAL_ROWS):
            if table.has_next_obs and table.names_with_role("valids") != with_final_rows:
                name = with_final_rows[0]
                raise ValueError(
                    f"data[{name!r}] is read as {table.roles[name]}, a role for datasets that keep "
                    f"each episode's final observation in an extra row. But in this data every row "
                    f"has its next observation. Give the column another role in columns=."
                )
            self._move_to_steps(last_row)
        for name, ends in self.with_role("ends").items():
            if exact := self.with_role(*_LAST_ROW_READERS):
                check_agree(name, next(iter(exact)), ends & ~self.is_episode_end, table)

    def with_role(self, *roles: str) -> dict[str, Flags]:
        """Returns `{column name: boolean array}` for the dataset columns that have one of `roles`.

        A role says what a column means. For example, a "timeouts" column has the role "truncated".
        """
        return {name: self._flags[name] for name in self.table.names_with_role(*roles)}

    def any_with_role(self, *roles: str) -> Flags:
        """Returns the elementwise OR of the dataset columns that have one of `roles`.

        A role says what a column means, such as "truncated". If no column matches, the result is
        all False.
        """
        return functools.reduce(np.logical_or, self.with_role(*roles).values(), self._none.copy())

    def _move_to_steps(self, last_row: Flags) -> None:
        """Handles a dataset that ends each episode with an extra row for its final observation.

        Sets `is_final_row` for those rows. They are not steps, so an end flag that is set in such a
        row is moved one row earlier, to the episode's last step.
        """
        table = self.table
        is_shifted = table.is_shifted
        ended = self.is_episode_end | self.any_with_role("is_terminal")
        if is_shifted:
            ended |= self.any_with_role("ends", "truncated", "terminated")
        if is_shifted and not self.with_role(*_LAST_ROW_READERS):
            # A mask or discount of 0 ends an episode, except in row 0. No step led to that row, so
            # its value is only a placeholder.
            ended[1:] |= self.any_with_role(*_DISCOUNT_ROLES)[1:]
        self.is_final_row = self.any_with_role("valids") if table.has_next_obs else ended | last_row
        for name, flags in self.with_role(*_STEP_FLAG_READERS).items():
            if is_shifted:
                flags = rows_before(flags)
            elif table.roles[name] not in _DISCOUNT_ROLES:
                flags = flags | rows_before(flags & self.is_final_row)
            self._flags[name] = flags & ~self.is_final_row
        self.is_episode_end = (ended | rows_before(ended & self.is_final_row)) & ~self.is_final_row
        data_end = last_row | rows_before(last_row & self.is_final_row)
        self.is_data_end = data_end & ~self.is_final_row


def check_agree(name: str, other: str, differ: Flags, table: Table) -> None:
    """Raises ValueError if two dataset columns disagree about where or how an episode ends.

    `name` and `other` are the columns' names, and `differ` is True in each row where they disagree.
    """
    if differ.any():
        raise ValueError(
            f"data[{name!r}], read as {table.roles[name]}, and data[{other!r}], read as "
            f"{table.roles[other]}, disagree in row {differ.argmax()}. Give one of the two columns "
            f"another role in columns=, or leave out the one that is wrong with "
            f"columns={{{name!r}: None}} or columns={{{other!r}: None}}."
        )


def _terminations(column_flags: _BoundaryFlags, ends: Flags, truncated: Flags) -> Flags:
    """Returns True for each step that terminated its episode.

    A dataset may record terminations in several columns, such as "terminals" and "masks". Raises
    ValueError if those columns disagree.
    """
    candidates = column_flags.with_role(*_TERMINATING)
    ends_column = next(iter(column_flags.with_role("ends")), None)
    if ends_column is not None:
        for name, flags in column_flags.with_role("terminated").items():
            check_agree(name, ends_column, flags & ~ends, column_flags.table)
        # An "ends" column normally marks both terminations and truncations. If it is False at a
        # truncated step, it must mark only terminations, so it is used as a column of terminations.
        if (truncated & ~ends).any():
            candidates[ends_column] = ends
        elif not candidates and column_flags.with_role("truncated"):
            return ends & ~truncated
    # Ignore a column that reports no termination at all. Many datasets fill unused columns with a
    # constant, and that should not count as disagreeing with the other columns.
    used = [(name, flags) for name, flags in candidates.items() if flags.any()]
    # A discount that is stored with its step may be 0 without ending the episode, so it gives way
    # to any other column that flags terminations.
    used = [x for x in used if column_flags.table.roles[x[0]] != "step_discounts"] or used
    for name, flags in used[1:]:
        check_agree(name, used[0][0], flags != used[0][1], column_flags.table)
    return used[0][1] if used else np.zeros_like(ends)


def _at_limit(column_flags: _BoundaryFlags, stops: Flags, limit: int, terminated: Flags) -> Flags:
    """Returns True for each step at which an episode reaches the time limit of `limit` steps.

    `stops` is True where an episode is already known to end, and the count of steps restarts after
    each such row. Raises ValueError if the dataset's own flags contradict the limit.
    """
    if given := column_flags.with_role("truncated"):
        raise ValueError(
            f"data already flags its time limits in {[*given]}. Leave out max_episode_steps."
        )
    row = np.arange(len(stops))
    age = row + 1 - np.maximum.accumulate(np.where(rows_after(stops), row, 0))
    at_limit = (age % limit == 0) & ~column_flags.is_final_row
    unflagged = at_limit & ~stops & ~column_flags.is_data_end
    if (exact := column_flags.with_role("ends", *_LAST_ROW_READERS)) and unflagged.any():
        raise ValueError(
            f"According to data[{next(iter(exact))!r}], an episode continues past "
            f"max_episode_steps={limit} in row {unflagged.argmax()}. Pass the environment's true "
            f"time limit, or leave out max_episode_steps."
        )
    always_set = at_limit.any() and terminated[at_limit].all()
    if always_set and (name := ambiguous_done_column(column_flags.table)):
        raise ValueError(
            f"data[{name!r}] is set wherever an episode reaches max_episode_steps, so it may "
            f"include time limits. If it does, pass columns={{{name!r}: 'ends'}}. If it flags only "
            f"terminations, pass columns={{{name!r}: 'terminated'}}."
        )
    return at_limit


def ambiguous_done_column(table: Table) -> str | None:
    """Returns the name of a "done" column whose meaning had to be guessed, or None.

    If the user does not say what "done" means, it may be read as "terminated". That guess can be
    wrong, because many datasets also set "done" at time limits.
    """
    names = [name for name in table.names_with_role("terminated") if name not in table.explicit]
    return next((name for name in names if conventions.canonical_name(name) == "dones"), None)
