"""Finds the rows of a table whose action or reward would not reach the buffer."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.datasets.boundaries import Boundaries
from jaxreplay.datasets.flags import Flags, Roles, with_role
from jaxreplay.datasets.layouts import Form
from jaxreplay.datasets.sources import read
from jaxreplay.datasets.table import Table


class Losses(NamedTuple):
    incomplete: Flags  # steps of which one observation was not recorded
    padding: Flags  # rows that should have only padding, but have an action or a reward
    # Whether those values suggest another layout. No library pads a first reward with a number.
    misplaced: bool


def find_losses(table: Table, roles: Roles, found: Boundaries) -> Losses:
    # An action of 0 is an ordinary action, so an incomplete step counts unless it is all NaN.
    values = table.data["actions"], table.data.get("rewards")
    incomplete = has_value(values, found.lacks_next_obs & ~found.terminated, counts_zero=True)
    padding, misplaced = np.zeros_like(incomplete), False
    for role in ("actions", "rewards") if found.is_final_row.any() else ():
        column = table.data.get(role)
        padded, other = found.is_final_row & ~found.unfinished, found.first_rows & ~found.headless
        if is_previous := with_role(roles, f"previous_{role}"):
            padded, other = other, padded
        incomplete |= has_value(column, found.headless if is_previous else found.unfinished)
        if (filled := has_value(column, padded)).any():
            padding |= filled
            is_blank_opposite = other.any() and not has_value(column, other).any()
            misplaced |= bool(is_blank_opposite or (is_previous and role == "rewards"))
    return Losses(incomplete, padding, misplaced)


def unexpected(
    losses: Losses, table: Table, found: Boundaries, forms: Sequence[Form], is_named: bool
) -> Losses:
    """Returns `losses` without the rows that the libraries of `forms` leave out too."""
    incomplete, padding, misplaced = losses
    if table.source.kind == "stream":
        incomplete = incomplete & ~found.unfinished
    if any(form.drops_incomplete for form in forms):
        # An episode that ends with no flag may be a demonstration that only shares the names.
        is_unsure = found.lacks_next_obs & ~found.flagged & ~found.unfinished
        incomplete = incomplete & is_unsure & (not is_named)
    is_free = any(form.padding == "anything" for form in forms) or "valids" in table.roles.values()
    return Losses(incomplete, padding & (not is_free and (misplaced or not is_named)), misplaced)


def is_padded_as(form: Form, table: Table, roles: Roles, found: Boundaries) -> bool:
    """Returns whether the episodes' first and last rows look as they do in `form`."""
    actions, rewards = table.data["actions"], table.data.get("rewards")
    if form.padding == "nans":
        return starts_with_nan(table, found)
    if form.ends_with_reward:
        at_end = all(has_value(column, found.last_rows).any() for column in (actions, rewards))
        return at_end and not has_value(rewards, found.first_rows).any()
    return form.padding == "anything" or not find_losses(table, roles, found).padding.any()


def starts_with_nan(table: Table, found: Boundaries) -> bool:
    rewards = table.data.get("rewards")
    return rewards is not None and not has_value(rewards, found.first_rows, counts_zero=True).any()


def has_value(column: PyTree, rows: Flags, counts_zero: bool = False) -> Flags:
    """Returns True in those of `rows` where `column` has something other than NaN or 0."""
    result, at = np.zeros(len(rows), bool), rows.nonzero()[0]
    for leaf in jax.tree.leaves(read(column, at)) if len(at) else ():
        result[at] |= ((leaf == leaf) & ((leaf != 0) | counts_zero)).reshape(len(at), -1).any(1)
    return result
