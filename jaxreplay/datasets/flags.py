"""Converts a column that marks episode ends to *flags*, which are one boolean for each row."""

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from jaxreplay.datasets.table import Table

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


def is_shifted(roles: Roles) -> bool:
    """Returns whether a step's reward and flags are in the row of the observation it led to."""
    has_previous = with_role(roles, "previous_actions", "previous_rewards")
    return bool(has_previous) and not with_role(roles, "rewards")


def at_steps(values: np.ndarray, roles: Roles) -> np.ndarray:
    """Moves a column of flags or discounts to the rows in which their steps start."""
    return rows_before(values) if is_shifted(roles) else values


def as_flags(name: str, values: np.ndarray) -> Flags:
    kind = values.dtype.kind
    if kind != "b" and (kind in "OSU" or not ((values == 0) | (values == 1)).all()):
        raise ValueError(
            f"data[{name!r}] is read as a flag for episode boundaries, so it must contain only 0 "
            f"and 1. If it is not such a flag, leave it out with columns={{{name!r}: None}}."
        )
    return values.astype(bool)


def team_flags(table: Table, roles: Roles, name: str) -> Flags:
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


def agents_done(table: Table, roles: Roles, *wanted: str) -> Flags:
    """Returns `[rows, agents]` booleans, which are True where a column with such a role is set."""
    each = (_flags(name, table.flags[name], roles) for name in with_role(roles, *wanted))
    return any_of((x.reshape(table.rows, -1) for x in each), table.data["rewards"].shape)


def _flags(name: str, values: np.ndarray, roles: Roles) -> Flags:
    role = roles[name]
    if role == "episode_index":
        return rows_before_change(values)
    if role not in ("discounts", "step_discounts", "step_type", "step_index"):
        if values.dtype.kind == "f" and is_shifted(roles):
            values = np.nan_to_num(values, nan=role == "masks")  # a first row's flag is padding
        return as_flags(name, values) ^ (role in ("masks", "valids"))
    if values.dtype.kind in "OSU" or (role == "step_type" and not np.isin(values, (0, 1, 2)).all()):
        raise ValueError(
            f"data[{name!r}] is read as {role}, so its values must be "
            f"{'0, 1 or 2' if role == 'step_type' else 'numbers'}. If it is something else, leave "
            f"it out with columns={{{name!r}: None}}."
        )
    if role == "step_index":
        rises = np.diff(values.astype(float))
        return np.append(rises != rises[rises > 0].min(initial=np.inf), False)
    return values == (LAST if role == "step_type" else 0)
