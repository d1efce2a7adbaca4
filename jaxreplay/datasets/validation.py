"""Checks for signs that a dataset was misread, so that loading fails instead of storing bad data.

The checks look for an unrecognized column, such as "was_truncated", that contradicts the episode
ends that were found, for missing steps, and for actions and rewards that are off by one step.
"""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.datasets import conventions
from jaxreplay.datasets.boundaries import (
    Boundaries,
    Flags,
    rows_after,
    rows_before,
    rows_before_change,
    rows_before_jump,
)
from jaxreplay.datasets.sources import is_numeric, read
from jaxreplay.datasets.table import Table

# To tell whether actions and rewards are off by one step, the first and last rows of at most this
# many episodes are inspected.
_SAMPLED_EPISODES = 64
# A dataset with one of these columns is known to store each observation with the action and reward
# that follow it. It needs no check for values that are off by one step.
_UNAMBIGUOUS_LAYOUT_NAMES = {"terminals", "dones", "terminated", "valids"}
# A dataset with one of these columns has a placeholder action and reward in each episode's first or
# last row. The position of the placeholder shows whether the values are off by one step.
_PADDED_LAYOUT_NAMES = {"is_last", "is_terminal", "discounts", "step_type"}


def check_lookalikes(table: Table, found: Boundaries, can_read: Callable[[str, str], bool]) -> None:
    """Raises ValueError if an unrecognized column contradicts the episode ends in `found`.

    Only columns whose names seem related to episode ends are checked. For example, a column named
    "was_truncated" may be set in the middle of an episode, or at a step that was read as a
    termination. Either suggests that the dataset was misread. `can_read(name, role)` says whether
    the data can be read if the column has that role, so that the error advises only what works.
    """
    for name, values in table.lookalikes.items():
        kind = str(conventions.looks_like(name))
        if (
            values.ndim != 1
            or not len(values)
            or not (is_numeric(values) or kind == "episode_index")
        ):
            continue
        if len(values) != table.rows:
            agrees = kind in ("masks", "counter") or _offsets_agree(values, found)
            where = ""
        else:
            differ = _disagreement(kind, values, found)
            if kind == "counter" and "next_observations" not in table.data:
                differ |= _skipped_steps(values, found)
            agrees, where = not differ.any(), f" in row {differ.argmax()}"
        if not agrees:
            advice = _lookalike_advice(name, kind, values, table, can_read)
            raise ValueError(
                f"data[{name!r}] looks like an episode boundary, but it disagrees{where} with the "
                f"episode ends that were read from "
                f"{[*table.boundary_columns] or 'the episode itself'}. {advice} If it says "
                f"nothing about episodes, leave it out with columns={{{name!r}: None}}."
            )


def _lookalike_advice(
    name: str, kind: str, values: np.ndarray, table: Table, can_read: Callable[[str, str], bool]
) -> str:
    """Returns a sentence that says how to read the data if the column `name` is right."""
    if len(values) != table.rows:
        return "If it is right, split the arrays where it says, and pass them to from_episodes."
    if kind == "episode_index" and rows_before_change(values).sum() >= len(np.unique(values)):
        return (
            "Its values alternate, so if it is right, make one dict of the rows with each value, "
            "and pass the dicts to from_episodes."
        )
    roles = {"counter": ["step_index"], "ends or starts": ["starts", "ends"]}.get(kind, [kind])
    if works := [f"columns={{{name!r}: {role!r}}}" for role in roles if can_read(name, role)]:
        return f"If it is right, pass {' or '.join(works)}."
    return (
        "If it is right, give it a role in columns=, and leave out the columns that contradict it."
    )


def _skipped_steps(counter: np.ndarray, found: Boundaries) -> Flags:
    """Returns True in each row after which `counter` shows that steps of the episode are missing.

    A counter may rise by more than 1, for example if it counts frames. If it mostly rises by uneven
    amounts, it is a clock and shows nothing.
    """
    within = ~_last_rows(found)
    rises = np.append(np.diff(counter.astype(float)), 0)
    jumps = rows_before_jump(counter) & within & (rises > 0)
    counts_steps = (rises[within] == 1).any() or 2 * jumps.sum() < within.sum()
    return jumps & (counts_steps and bool((counter % 1 == 0).all()))


def check_no_steps_are_missing(table: Table) -> None:
    """Raises ValueError if a step counter skips steps, so that a time limit cannot be counted."""
    for name in table.names_with_role("step_index"):
        counter = table.boundary_columns[name]
        if (rows_before_jump(counter)[:-1] & (counter[1:] > counter[:-1])).any():
            raise ValueError(
                f"data[{name!r}] skips steps, so the reader cannot count up to max_episode_steps. "
                f"Leave out max_episode_steps, and flag the time limits in a 'truncated' column."
            )


def last_row_as_step(table: Table) -> dict[str, str]:
    """Returns the roles under which the row that RLDS flags with "is_last" is read as a step."""
    roles = {"is_last": "ends", "is_terminal": "terminated"}
    if not table.names_with_role("is_last") or table.is_shifted:
        return {}
    return {name: roles[table.roles[name]] for name in table.names_with_role(*roles)}


def has_steps_in_last_rows(table: Table, found: Boundaries) -> bool:
    """Returns whether RLDS data has a real step in each "is_last" row, as Open X-Embodiment does.

    The sign is a reward in that row, while neither the first nor the last action is padding.
    """
    if not last_row_as_step(table) or table.explicit & last_row_as_step(table).keys():
        return False
    if table.explicit.issuperset(table.names_with_role("actions", "rewards")):
        return False
    last = table.boundary_columns[table.names_with_role("is_last")[0]].astype(bool)
    first, actions, rewards = first_rows(table, found), *map(table.data.get, ("actions", "rewards"))
    return _is_blank(rewards, first) and not any(
        _is_blank(*each) for each in [(rewards, last), (actions, last), (actions, first)]
    )


def first_rows(table: Table, found: Boundaries) -> Flags:
    """Returns True in each episode's first row, unless the data says that it began earlier."""
    last = _last_rows(found)
    first = ~last & (rows_after(last) | (np.arange(table.rows) == 0))
    for name in table.names_with_role("starts"):
        first &= table.boundary_columns[name].astype(bool)
    return first


def check_previous_actions(table: Table, found: Boundaries) -> None:
    """Raises ValueError if DreamerV3's actions were given the role that DreamerV2's have."""
    names = table.names_with_role("previous_actions")
    if not (names and table.names_with_role("starts") and table.names_with_role("is_last")):
        return
    actions = table.data["previous_actions"]
    last = table.boundary_columns[table.names_with_role("is_last")[0]].astype(bool)
    if not _is_blank(actions, first_rows(table, found)) and _is_blank(actions, last):
        raise ValueError(
            f"data[{names[0]!r}] is read as previous_actions, but an episode's first row has an "
            f"action and its last row has none. If each action was chosen from its row's "
            f"observation, as in DreamerV3, pass columns={dict.fromkeys(names, 'actions')}. If the "
            f"first row's action is only padding, pass incomplete_steps='drop'."
        )


def check_alignment(table: Table, found: Boundaries, columns: Mapping[str, str | None]) -> None:
    """Raises ValueError if a dataset's actions and rewards seem to be off by one step.

    The RLDS and Dreamer formats use the same column names in different ways. RLDS stores each
    observation with the action and reward that follow it, so an episode's last row has no real
    action. Dreamer stores each observation with the action and reward that led to it, so the first
    row has no real action. The missing values are filled with zeros or NaNs, so this check tells
    the formats apart by looking at which of the two rows is filled that way.
    """
    known = {conventions.canonical_name(name) for name in table.boundary_columns}
    names = {
        name: role
        for role in ("actions", "rewards")
        for name in table.names_with_role(role, f"previous_{role}")
    }
    if table.has_next_obs or table.explicit.issuperset(names):
        return
    if any(table.roles[name] == "ends" for name in table.explicit):
        return
    if known & _UNAMBIGUOUS_LAYOUT_NAMES or not known & _PADDED_LAYOUT_NAMES:
        return
    last = found.is_final_row if found.is_final_row.any() else found.is_episode_end
    first = ~last & (rows_after(last) | (np.arange(table.rows) == 0))
    if last[:-1].any():
        # Ignore the dataset's very last row. The recording may have stopped in the middle of an
        # episode, and then that row has a real action and reward instead of zeros.
        last = np.append(last[:-1], False)

    def looks_padded(role: str) -> tuple[bool, bool]:
        """Checks whether the actions or rewards (chosen by `role`) are only zeros and NaNs.

        Returns one answer for the first rows of the episodes, and one for their last rows.
        """
        column = table.data.get(role)
        return _is_blank(column, first), _is_blank(column, last)

    if "previous_actions" in table.data:
        is_ambiguous = looks_padded("previous_actions") == (False, True)
    else:
        reward_first, reward_last = looks_padded("rewards")
        lost_reward = not reward_last and bool(found.is_final_row.any())
        is_ambiguous = reward_first and (lost_reward or looks_padded("actions") == (True, False))
    if is_ambiguous and first.any():
        shifted = {name: f"previous_{role}" for name, role in names.items()}
        mixed = {name: shifted[name] if x == "rewards" else x for name, x in names.items()}
        action, reward = (
            looks_padded(role if role in table.data else f"previous_{role}")
            for role in ("actions", "rewards")
        )
        # Offer only the layouts whose padding the data has, because the others would lose values.
        as_step = last_row_as_step(table)
        layouts = [
            (action[0] and reward[0], "led to its observation, as in DreamerV2 and ExORL", shifted),
            (reward[1] or not reward[0], "follow its observation, as in RLDS", names),
            (reward[0], "are the next action and the previous reward, as in DreamerV3", mixed),
            (as_step, "are a step even in the last row, as in Open X-Embodiment", names | as_step),
        ]
        advice = [
            f"If they {layout}, pass columns={dict(columns) | roles}."
            for fits, layout, roles in layouts
            if fits
        ]
        raise ValueError(
            f"It is not clear which step a row's action and reward belong to. {' '.join(advice)}"
        )


def _is_blank(column: PyTree, rows: Flags) -> bool:
    """Returns whether `column` contains only zeros and NaNs where the mask `rows` is True.

    To save time, only the first `_SAMPLED_EPISODES` such rows are read.
    """
    leaves = jax.tree.leaves(read(column, np.flatnonzero(rows)[:_SAMPLED_EPISODES]))
    return all(((leaf == 0) | (leaf != leaf)).all() for leaf in leaves)


def _last_rows(found: Boundaries) -> Flags:
    """Returns True in the last dataset row of each episode.

    That is the row of the episode's last step, unless the dataset follows that step with an extra
    row for the final observation. In that case it is the extra row.
    """
    return found.is_final_row | (found.is_episode_end & ~rows_before(found.is_final_row))


def _disagreement(kind: str, values: np.ndarray, found: Boundaries) -> Flags:
    """Returns True in each row where the column `values` contradicts the episode ends in `found`.

    `kind` is a guess, made from the column's name, at what the column contains. For example, an
    "episode_index" should change only between episodes, and a step "counter" should fall only
    between episodes.
    """
    last, none = _last_rows(found), np.zeros(len(values), bool)
    if kind == "episode_index":
        return rows_before_change(values) & ~last
    if kind == "counter":
        return np.append(values[1:] < values[:-1], False) & ~last
    if kind == "offsets" or not np.isin(values, (0, 1)).all():
        return none
    flags, first = values.astype(bool), rows_after(last) | (np.arange(len(values)) == 0)

    # Some datasets follow an episode's last step with an extra row for the final observation, and
    # set the end flag in that row too. This function extends a step's flag to that extra row, so
    # that the repeat does not count as a contradiction.
    def with_final_rows(steps: Flags) -> Flags:
        return steps | (rows_after(steps) & found.is_final_row)

    as_start, as_end = flags & ~first, flags & ~with_final_rows(found.is_episode_end)
    return {
        "starts": as_start,
        "ends": as_end,
        "ends or starts": as_end if as_start.any() else none,
        "terminated": flags & ~with_final_rows(found.terminated),
        "truncated": flags & ~with_final_rows(found.truncated),
        "masks": ~flags & ~found.terminated & ~found.is_final_row,
    }[kind]


def _offsets_agree(values: np.ndarray, found: Boundaries) -> bool:
    """Returns whether `values`, which has one entry per episode, fits the episode ends in `found`.

    The entries may be the episodes' lengths, the indices where they start, or the indices where
    they end. It is enough that one of these readings fits.
    """
    if values.dtype.kind not in "iu":
        return True
    starts = [0, *(np.flatnonzero(_last_rows(found)) + 1)]
    offsets = [values, values + 1] if (values[1:] > values[:-1]).all() else []
    return any(np.isin(each, starts).all() for each in [np.cumsum(values), *offsets])
