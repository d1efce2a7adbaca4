"""Checks the episode ends that were found against unread columns, such as "was_truncated".

Such a column is never used to split the data. If it contradicts the ends, the data was probably
misread, so the reader raises an error.
"""

import contextlib

import numpy as np

from jaxreplay.datasets.boundaries import Boundaries, Terminations, find_boundaries
from jaxreplay.datasets.columns import Given, advice
from jaxreplay.datasets.flags import Flags, Roles, rows_after, rows_before_change
from jaxreplay.datasets.layouts import looks_like
from jaxreplay.datasets.table import Table


def check_lookalikes(
    table: Table, roles: Roles, found: Boundaries, limit: int | None, columns: Given
) -> None:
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


def _contradictions(role: str, values: np.ndarray, table: Table, found: Boundaries) -> Flags:
    within = ~found.last_rows
    if role == "episode_index":
        return rows_before_change(values) & within
    if role == "step_index":
        rises = np.append(np.diff(values.astype(float)), 0)
        skips = within & (rises > rises[rises > 0].min(initial=np.inf))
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
