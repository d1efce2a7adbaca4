"""Converts a table to transitions, a chunk at a time, so that a file need not fit in memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.datasets.episode_ends import Flags, rows_before, with_role
from jaxreplay.datasets.gather import Gathered, count_rows, without_column_axis
from jaxreplay.datasets.schema import Schema, step_discounts
from jaxreplay.datasets.sources import errors_located_in, read
from jaxreplay.records import Transition

_COUNTS = ("episodes", "transitions", "terminations", "truncations", "dropped_rows")
_MAX_LEFT_OUT_SHOWN = 12


@dataclasses.dataclass(frozen=True)
class Summary:
    """A report of what `from_arrays` or another reader found in a dataset.

    The counts cover the whole dataset, including any transitions that `keep_newest` discarded.

    Attributes:
        episodes: The number of episodes with at least one transition. This can exceed
            `terminations + truncations`, because an episode may end at an unflagged reset, and the
            last episode may still be running.
        transitions: The number of transitions that were read.
        terminations: The number of episodes that ended in a terminal state.
        truncations: The number of episodes that reached a time limit, or whose end is flagged
            without saying which kind of end it is.
        dropped_rows: The number of rows whose action or reward is not stored, for example because
            the data lacks their next observation. A row that has only zeros or NaNs beside an
            episode's first or final observation does not count.
        columns: A dict from the name of each column that was read to its role, in the form that the
            `columns` argument takes.
        left_out: The names of the columns that were not read.

    Example:
        >>> episode = {"obs": [0, 1, 2], "action": [0, 0], "terminated": True, "note": "hi"}
        >>> buffer = jrp.datasets.from_episodes([episode], progress=False, report=print)
        Episodes: 1 (1 terminated, 0 truncated). Transitions: 2. Dropped rows: 0.
        Read: obs as observations, action as actions, terminated.
        Left out: note.
    """

    episodes: int = 0
    transitions: int = 0
    terminations: int = 0
    truncations: int = 0
    dropped_rows: int = 0
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    left_out: tuple[str, ...] = ()

    def __str__(self) -> str:
        read = [x if x == role else f"{x} as {role}" for x, role in self.columns.items()]
        more = ["..."] * (len(self.left_out) > _MAX_LEFT_OUT_SHOWN)
        left_out = [*self.left_out[:_MAX_LEFT_OUT_SHOWN], *more]
        unflagged = self.episodes - self.terminations - self.truncations
        lines = [
            f"Episodes: {self.episodes:,} ({self.terminations:,} terminated, {self.truncations:,} "
            f"truncated{f', {unflagged:,} with no flag' if unflagged else ''}). "
            f"Transitions: {self.transitions:,}. Dropped rows: {self.dropped_rows:,}.",
            read and f"Read: {', '.join(read)}.",
            left_out and f"Left out: {', '.join(left_out)}.",
        ]
        return "\n".join(line for line in lines if line)


def combined(first: Summary, second: Summary) -> Summary:
    return Summary(
        **{name: getattr(first, name) + getattr(second, name) for name in _COUNTS},
        columns={**first.columns, **second.columns},
        left_out=tuple(dict.fromkeys(first.left_out + second.left_out)),
    )


class Chunk(NamedTuple):
    """Consecutive transitions in NumPy arrays of shape `[time, ...]`."""

    steps: Transition
    cut: Flags  # true for the last step of what is only a part of an episode


class Part(NamedTuple):
    """The transitions of one source. Its file must stay open until the chunks have been read."""

    name: str
    chunks: Iterable[Chunk]
    lengths: np.ndarray  # the number of transitions in each episode
    summary: Summary


def convert(table: Gathered, schema: Schema) -> Part:
    with errors_located_in(table.source.name):
        roles, found, dropped_rows = schema.read(table)
        table.boundaries.clear()
        discount = step_discounts(table, roles, found)
    # A step without its next observation is kept only if it terminated, because no target then
    # needs that observation. Otherwise its episode ends one step earlier.
    terminated, lacks_next_obs = found.terminated, found.lacks_next_obs
    dropped = lacks_next_obs & ~terminated
    truncated = found.truncated | (rows_before(dropped & found.truncated) & ~found.is_end)
    kept = ~found.is_final_row & ~dropped
    lengths = np.diff(np.cumsum(kept)[found.is_end], prepend=0)
    if (cut := found.headless | found.unfinished).any():
        episode = np.cumsum(found.first_rows)
        cut = np.isin(episode, episode[cut]) & (terminated | truncated)
    without_axis = _without_discrete_axis if schema.keeps_axis else lambda tree: tree

    def aligned(role: str, rows: slice) -> PyTree:
        if with_role(roles, f"previous_{role}"):
            return _with_following(table.data[role], rows)[1]
        return read(table.data.get(role), rows)

    def chunk(rows: slice) -> Chunk:
        obs, next_obs = without_axis(_observations(table, rows, lacks_next_obs[rows]))
        action, reward = without_axis(aligned("actions", rows)), aligned("rewards", rows)
        reward = np.zeros(len(kept[rows])) if reward is None else without_column_axis(reward)
        extras, own_discount = read((table.data.get("extras"), discount), rows)
        flags = terminated[rows], truncated[rows]
        steps = Transition(obs, action, reward, *flags, next_obs, extras, own_discount)
        return take_rows(Chunk(steps, cut[rows]), kept[rows])

    summary = Summary(
        episodes=int(np.count_nonzero(lengths)),
        transitions=int(kept.sum()),
        terminations=int(terminated.sum()),
        truncations=int((truncated & ~terminated & kept).sum()),
        dropped_rows=dropped_rows,
        columns=roles,
        left_out=tuple(table.unread),
    )
    return Part(table.source.name, map(chunk, table.chunks()), lengths[lengths > 0], summary)


def take_rows(tree: PyTree, rows: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _with_following(column: PyTree, rows: slice) -> tuple[PyTree, PyTree]:
    """Returns `column[t]` and `column[t + 1]` for each t in `rows`. The last row is repeated."""
    both, count = read(column, slice(rows.start, rows.stop + 1)), rows.stop - rows.start
    following = np.minimum(np.arange(1, count + 1), count_rows(both) - 1)
    return take_rows(both, slice(count)), take_rows(both, following)


def _observations(table: Gathered, rows: slice, lacks_next_obs: Flags) -> tuple[PyTree, PyTree]:
    """Returns `obs` and `next_obs`. A step that lacks its next observation gets its own."""
    if "next_observations" in table.data:
        return read((table.data["observations"], table.data["next_observations"]), rows)
    obs, following = _with_following(table.data["observations"], rows)
    for own, leaf in zip(*map(jax.tree.leaves, (obs, following)), strict=True):
        leaf[lacks_next_obs] = own[lacks_next_obs]
    return obs, following


def _without_discrete_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: without_column_axis(x) if x.dtype.kind in "iu" else x, tree)
