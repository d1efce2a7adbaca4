"""Converts a dataset's arrays, such as "observations" and "actions", to `Transition`s.

The transitions are produced a chunk at a time, so a large file never has to fit in memory.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from typing_extensions import Self

from jaxreplay.aliases import PyTree
from jaxreplay.checks import scalars
from jaxreplay.checks.trees import check_structure
from jaxreplay.datasets import conventions, discounts, validation
from jaxreplay.datasets.boundaries import (
    Boundaries,
    Flags,
    ambiguous_done_column,
    find_boundaries,
    rows_before,
)
from jaxreplay.datasets.dropping import find_losses
from jaxreplay.datasets.filling import rows_per_chunk, take_rows
from jaxreplay.datasets.findings import Findings
from jaxreplay.datasets.sources import read
from jaxreplay.datasets.summary import Summary
from jaxreplay.datasets.table import Table, count_rows, find_table, without_column_axis
from jaxreplay.records import Transition
from jaxreplay.storage import ULPS

IncompleteSteps: TypeAlias = Literal["warn", "drop", "terminate"]


class Steps(NamedTuple):
    """The transitions that were read from a dataset, or from one of its episodes.

    Attributes:
        pieces: Batches of consecutive transitions, with NumPy arrays of shape `[time, ...]`. Each
            batch is read on demand, so the dataset's file must stay open while you iterate.
        episode_lengths: The number of transitions in each episode.
        summary: The report for the user, which says what was found and how each column was read.
    """

    pieces: Iterable[Transition]
    episode_lengths: np.ndarray
    summary: Summary


@dataclasses.dataclass
class Reader:
    """Converts a dataset's arrays to transitions, for `from_arrays` and the other loaders.

    The first four fields are the user's arguments. One reader reads all episodes of one dataset. It
    collects the warnings for them in `findings`, and adds to `columns` any role that it works out
    from the first episode's values, so that all episodes are read alike.
    """

    columns: dict[str, str | None]
    extras: Sequence[str]
    limit: int | None
    incomplete_steps: IncompleteSteps = "warn"
    findings: Findings = dataclasses.field(default_factory=Findings)
    has_read: bool = False

    @classmethod
    def checked(
        cls,
        columns: Any,
        extras: Sequence[str],
        max_episode_steps: Any,
        incomplete_steps: IncompleteSteps = "warn",
    ) -> Self:
        """Validates the user's arguments, and returns a reader that uses them."""
        limit = max_episode_steps
        if incomplete_steps not in ("warn", "drop", "terminate"):
            raise ValueError(
                f"incomplete_steps must be 'warn', 'drop' or 'terminate', got {incomplete_steps!r}."
            )
        return cls(
            conventions.check_columns(columns),
            [extras] if isinstance(extras, str) else [*extras],
            None if limit is None else scalars.whole_number("max_episode_steps", limit),
            incomplete_steps,
        )

    def read(self, source: Mapping[str, Any], is_episode: bool) -> Steps:
        """Converts `source`, a mapping from column names to arrays, to transitions.

        `is_episode` is True if `source` is a single episode, and False if it has many episodes one
        after another.
        """
        table, found = self._interpret(source, is_episode)
        discount = discounts.step_discounts(table, found)
        is_episode_end, terminated, truncated, is_final_row = found
        # A dataset can give an episode's final observation in a column of next observations, or in
        # an extra row after the last step. If it does neither, each episode's last step has no
        # `next_obs`. That step is dropped unless it terminated, because its target would need
        # `next_obs` to bootstrap.
        lacks_next_obs = is_episode_end & (not table.has_next_obs and not is_final_row.any())
        if self.incomplete_steps == "terminate":
            terminated = terminated | (lacks_next_obs & truncated)
            truncated = truncated & ~(terminated & ~found.terminated)
        dropped = lacks_next_obs & ~terminated
        dropped_rows, lost_rewards = find_losses(source, table, found, dropped)
        self._note(table, found, lost_rewards)
        # If an episode's truncated last step is dropped, mark the step before it as truncated, so
        # that the episode still ends with a flag.
        truncated = truncated | (rows_before(dropped & truncated) & ~is_episode_end)
        kept = ~is_final_row & ~dropped
        lengths = np.diff(np.cumsum(kept)[is_episode_end], prepend=0)

        def piece(rows: slice) -> Transition:
            obs, next_obs = _observations(table, rows, lacks_next_obs[rows])
            action, reward = (_read_aligned(table, name, rows) for name in ("actions", "rewards"))
            extras, flags = read(table.data["extras"], rows), (terminated[rows], truncated[rows])
            reward = np.zeros(len(flags[0])) if reward is None else without_column_axis(reward)
            step = Transition(obs, action, reward, *flags, next_obs, extras, read(discount, rows))
            return take_rows(step, kept[rows])

        summary = Summary(
            episodes=int(np.count_nonzero(lengths)),
            transitions=int(kept.sum()),
            terminations=int(terminated.sum()),
            truncations=int((truncated & ~terminated & kept).sum()),
            dropped_rows=dropped_rows,
            columns=table.roles,
            left_out=tuple(table.left_out),
        )
        return Steps(map(piece, _chunks(table)), lengths[lengths > 0], summary)

    def _interpret(self, source: Mapping[str, Any], is_episode: bool) -> tuple[Table, Boundaries]:
        """Returns the columns of `source` and its episode ends, or raises if they are unclear."""

        def parse(roles: Mapping[str, str]) -> tuple[Table, Boundaries]:
            table = find_table(source, {**self.columns, **roles}, self.extras, is_episode)
            table.boundary_columns |= discounts.team_columns(table)
            resets = _find_discontinuities(table)
            if self.limit is not None:
                validation.check_no_steps_are_missing(table)
            return table, find_boundaries(table, resets, self.limit, is_episode)

        def can_read(name: str, role: str) -> bool:
            try:
                parse({name: role})
            except ValueError:
                return False
            return True

        table, found = parse({})
        if validation.has_steps_in_last_rows(table, found):
            self._adopt(validation.last_row_as_step(table), "its last row is a real step")
            table, found = parse({})
        for name, values in discounts.nonzero_discounts(table, found).items():
            # One fractional value may be gamma, unless other episodes have had a different one.
            constant = self.findings.constant_discounts.get(name, values)
            if len(np.union1d(values, constant)) > 1 or name in table.agent_columns:
                self._adopt({name: "step_discounts"}, f"data[{name!r}] varies from step to step")
                table, found = parse({})
        validation.check_lookalikes(table, found, can_read)
        validation.check_alignment(table, found, self.columns)
        if self.incomplete_steps != "drop":
            validation.check_previous_actions(table, found)
        self.has_read = True
        return table, found

    def _adopt(self, roles: Mapping[str, str], reason: str) -> None:
        """Uses `roles` from now on, or raises if earlier episodes were read without them."""
        columns = {**self.columns, **roles}
        if self.has_read:
            raise ValueError(
                f"{reason}, which the episodes before it did not show. To read them all alike, "
                f"pass columns={columns}."
            )
        self.columns = columns

    def _note(self, table: Table, found: Boundaries, lost_rewards: Mapping[str, int]) -> None:
        """Adds to `findings` what the user may have to be warned about."""
        findings = self.findings
        if self.incomplete_steps != "drop":
            findings.lost_rewards.update(lost_rewards)
        for name, values in discounts.nonzero_discounts(table, found).items():
            if name not in table.explicit and (values != 1).any():
                findings.constant_discounts[name] = float(values[0])
        if self.limit is None and not table.names_with_role("truncated", "ends"):
            lengths = np.diff(np.cumsum(~found.is_final_row)[found.is_episode_end], prepend=0)
            findings.done_column = ambiguous_done_column(table)
            findings.done_lengths.update(lengths[found.terminated[found.is_episode_end]].tolist())
            findings.longest = max(findings.longest, int(lengths.max(initial=0)))


@contextlib.contextmanager
def errors_located_in(part: str) -> Iterator[None]:
    """Adds a location to any TypeError or ValueError that is raised in the `with` block.

    For example, with `part="episode 3"` the message starts with "In episode 3: ".
    """
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"In {part}: {error}") from error


def _chunks(table: Table) -> Iterator[slice]:
    step = rows_per_chunk(read(table.data, slice(1)))
    return (slice(start, min(start + step, table.rows)) for start in range(0, table.rows, step))


def _with_following(column: PyTree, rows: slice) -> tuple[PyTree, PyTree]:
    """Returns `column[t]` and `column[t + 1]` for each row t in `rows`.

    The column's last row has no following row, so that row is repeated.
    """
    both, count = read(column, slice(rows.start, rows.stop + 1)), rows.stop - rows.start
    following = np.minimum(np.arange(1, count + 1), count_rows(both) - 1)
    return take_rows(both, slice(count)), take_rows(both, following)


def _read_aligned(table: Table, role: str, rows: slice) -> PyTree:
    """Returns the actions or rewards for the steps in the slice `rows`.

    `role` is "actions" or "rewards". Some datasets store the action and reward of step t at index t
    + 1, next to the observation that they led to. For those datasets, this function reads one index
    later.
    """
    if (column := table.data.get(f"previous_{role}")) is not None:
        return _with_following(column, rows)[1]
    return read(table.data.get(role), rows)


def _observations(table: Table, rows: slice, lacks_next_obs: Flags) -> tuple[PyTree, PyTree]:
    """Returns `obs` and `next_obs` for the steps in the slice `rows`.

    If the dataset has no next observations, `next_obs` is the following step's `obs`. That would be
    wrong at an episode's last step, where `lacks_next_obs` is True, so such a step gets its own
    `obs` as a placeholder.
    """
    if "next_observations" in table.data:
        return read((table.data["observations"], table.data["next_observations"]), rows)
    obs, following = _with_following(table.data["observations"], rows)
    for own, leaf in zip(*map(jax.tree.leaves, (obs, following)), strict=True):
        leaf[lacks_next_obs] = own[lacks_next_obs]
    return obs, following


def _find_discontinuities(table: Table) -> Flags:
    """Returns True at each step t where `next_observations[t] != observations[t + 1]`.

    The environment must have been reset after such a step, even if no flag says so. If the dataset
    has no next observations, the result is all False.
    """
    differs = np.zeros(table.rows, bool)
    for rows in _chunks(table) if "next_observations" in table.data else ():
        following = _with_following(table.data["observations"], rows)[1]
        next_obs = read(table.data["next_observations"], rows)
        check_structure("next_observations", next_obs, "observations", following)
        for a, b in zip(*map(jax.tree.leaves, (following, next_obs)), strict=True):
            if a.shape != b.shape:
                raise ValueError(
                    f"next_observations has rows of shape {b.shape[1:]}, but observations has rows "
                    f"of shape {a.shape[1:]}. Give both columns the same shape."
                )
            differs[rows] |= ~_same(a, b).reshape(len(a), -1).all(1)
    return differs


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns True for each element where two arrays of observations are equal.

    This is the comparison that the buffer uses to detect a reset. NaN equals NaN. Floats are first
    cast to the dtype that JAX will store. Floats of 32 bits or more may differ by a rounding error
    of up to `ULPS` units in the last place.
    """
    dtype = jax.dtypes.canonicalize_dtype(a.dtype)
    if dtype.kind != "f":
        return (a == b) | ((a != a) & (b != b))
    with np.errstate(invalid="ignore", over="ignore"):
        a, b = a.astype(dtype), b.astype(dtype)
        slack = ULPS * np.spacing(np.minimum(abs(a), abs(b))) * (dtype.itemsize > 2)
        return (a == b) | (np.isnan(a) & np.isnan(b)) | (abs(a - b) <= slack)
