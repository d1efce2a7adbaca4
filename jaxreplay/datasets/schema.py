"""Decides what a dataset's columns mean, and raises an error unless there is just one answer.

A *reading* gives a role to every column. The readings to consider are those of the layouts that the
columns' names fit. The first rows of the dataset rule out each reading that they contradict, and
the remaining readings must all give the same transitions.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks import scalars
from jaxreplay.datasets.episode_ends import (
    AGENT_FLAGS,
    SPLIT_ADVICE,
    Boundaries,
    Flags,
    Roles,
    Terminations,
    agents_done,
    at_steps,
    check_lookalikes,
    find_boundaries,
    rows_after,
    rows_before,
    step_counters,
    with_role,
)
from jaxreplay.datasets.gather import Gathered, check_unread, read_table
from jaxreplay.datasets.join import join, regroup
from jaxreplay.datasets.layouts import (
    DOUBTS,
    LAYOUTS,
    ROLES,
    Form,
    Given,
    Meanings,
    advice,
    check_columns,
    choose_columns,
    fitting_forms,
    form_of,
    has,
    names_present,
    normalized,
    standard_name,
)
from jaxreplay.datasets.sources import Source, errors_located_in, paths_in, read
from jaxreplay.datasets.whole_episodes import WholeEpisodes

IncompleteSteps: TypeAlias = Literal["raise", "warn", "drop", "terminate"]

_NO_LAYOUT = Form("")
# A layout says what "dones" means only beside one of these, which tells the two kinds of end apart.
_BESIDE_DONES = "terminated|truncated|masks|discounts|terminals|is_terminal"
_DESCRIPTIONS = {
    "terminated": "is set only at terminations",
    "ends": "is set in every episode's last step",
    "is_last": "is set in an extra row after the last step",
    "is_terminal": "is set in an extra row after a termination",
    "actions": "is taken after the observation in its row",
    "rewards": "is received after the observation in its row",
    "previous_actions": "is taken before the observation in its row",
    "previous_rewards": "is received together with the observation in its row",
}


@dataclasses.dataclass
class _Reading:
    meanings: Meanings
    form: Form = _NO_LAYOUT
    terminations: Terminations = dataclasses.field(default_factory=Terminations)


class Schema:
    """What the columns of one dataset mean. The arguments are those of `from_arrays`."""

    def __init__(
        self, layout: Any, columns: Any, extras: Any, max_episode_steps: Any, incomplete_steps: Any
    ) -> None:
        if layout not in (None, *LAYOUTS):
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, got {layout!r}.")
        if incomplete_steps not in ("raise", "warn", "drop", "terminate"):
            raise ValueError(
                f"incomplete_steps must be 'raise', 'warn', 'drop' or 'terminate', got "
                f"{incomplete_steps!r}."
            )
        if max_episode_steps is not None:
            max_episode_steps = scalars.whole_number("max_episode_steps", max_episode_steps)
        self.layout, self._columns = layout, check_columns(columns)
        self._extras = [extras] if isinstance(extras, str) else [*(extras or ())]
        self._limit, self._incomplete_steps = max_episode_steps, incomplete_steps
        self._form, self._readings = _NO_LAYOUT, list[_Reading]()
        self._chosen: dict[tuple[str, ...], Given] = {}  # keyed by all of a source's names
        self._present: set[str] = set()
        self._gammas: dict[str, float | None] = {}  # None for a column that is stored
        self._whole_episodes = WholeEpisodes()
        self._rows_to_warn_about = 0

    @property
    def keeps_axis(self) -> bool:
        return any(reading.form.keeps_axis for reading in self._readings)

    def tables(self, sources: Iterable[Source]) -> Iterator[Gathered]:
        """Yields the dataset as tables of whole episodes, after deciding how to read them."""
        tables: Iterator[Gathered] = (table for table in map(self._table, sources) if table.rows)
        tables = itertools.chain([*itertools.islice(tables, 1)], tables)  # This chooses the form.
        tables = regroup(tables) if self._form.interleaved else tables
        tables = join(tables, self._columns, self._limit)
        # Looking at a whole chunk of rows gives a small dataset one reading, however it is cut up.
        head, rows = list[Gathered](), 0
        while (not head or rows < head[0].chunk_rows) and (table := next(tables, None)):
            rows += table.rows
            head.append(table.copied() if rows < (head or [table])[0].chunk_rows else table)
        if head:
            self._decide(head)
        while head:
            yield head.pop(0)
        yield from tables
        if self._limit:
            self._whole_episodes.check(self._limit, self._columns)

    def read(self, table: Gathered) -> tuple[Roles, Boundaries, int]:
        """Returns the roles, the episode ends, and the number of rows that will be dropped."""
        for name, role in self._roles(table, self._readings[0]).items():
            if role not in ROLES:
                raise ValueError(
                    f"The episodes before this one had no {name!r}. Give it the role 'terminated' "
                    f"or 'ends' in columns=, or pass {advice(self._columns, {name: None})}."
                )
        if self._readings[1:] and len({str(self._roles(table, x)) for x in self._readings}) > 1:
            self._readings = self._possible(self._readings, [table], []) or self._readings[:1]
            self._check_agreement(table)
        roles, found = self._find(table, self._readings[0])
        self._check_discounts(table, roles, found)
        check_lookalikes(table, roles, found, self._limit, self._columns)
        if self._incomplete_steps == "raise" and found.uncounted.any():
            message = (
                f"The episode that ends in row {found.uncounted.argmax()} seems to lack earlier "
                f"steps, so the reader cannot tell whether it reached max_episode_steps. Pass "
                f"incomplete_steps='drop' to leave out that last step, or 'terminate' if it "
                f"terminated. If the rows of several environments are mixed, separate them."
            )
            for name in (x for x in step_counters(table, roles) if x not in roles):
                message += (
                    f" If data[{name!r}] counts each episode's steps from its start, it may settle "
                    f"this when you pass {advice(self._columns, {name: 'step_index'})}. If you "
                    f"know that no steps are missing, leave it out with "
                    f"{advice(self._columns, {name: None})}."
                )
            raise ValueError(message)
        if self._incomplete_steps == "terminate":
            found = found.with_last_steps_terminated()
        else:
            self._whole_episodes.record(table, roles, found)
        return roles, found, self._check_losses(table, roles, found)

    def warn(self, stacklevel: int = 3) -> None:
        """Gives the warning that `incomplete_steps="warn"` asks for, at the user's line."""
        if count := self._rows_to_warn_about:
            warnings.warn(
                f"The reader dropped the action and the reward in {count:,} "
                f"row{'s' * (count > 1)}, because the data lacks an observation of that step.",
                stacklevel=stacklevel,
            )

    def _table(self, source: Source) -> Gathered:
        with errors_located_in(source.name):
            if is_new := (paths := tuple(paths_in(source.columns))) not in self._chosen:
                self._chosen[paths] = self._choose_columns(source)
            table = read_table(source, self._chosen[paths], self._columns, self._extras)
            if is_new or not self._readings:
                check_unread(table, source.columns, self._chosen[paths], self._columns)
            if is_new:
                self._present |= names_present(source.columns, table.roles, self._columns)
            return table

    def _choose_columns(self, source: Source) -> Given:
        if not self._chosen and (layout := self.layout or source.layout):
            known = {x: role for x in source.columns if (role := standard_name(x))}
            self.layout = layout
            self._form = form_of(layout, names_present(source.columns, known, {}))
            # Actions or rewards under another name are still in the rows where the layout has them.
            for name, role in self._columns.items():
                if role in ("actions", "rewards") and standard_name(name) != role:
                    self._columns[name] = self._form.meanings.get(role, role)
        options = self._columns, self._extras
        chosen = choose_columns(source.columns, self._form, *options, bool(self.layout))
        if not self.layout:
            self._check_no_layout_differs(source, chosen)
        return chosen

    def _check_no_layout_differs(self, source: Source, chosen: Given) -> None:
        """Raises ValueError if a layout that fits the names would read other columns."""
        ways, likely, names = dict[str, str](), dict[str, str](), dict[str, None]()
        present = names_present(source.columns, chosen, self._columns)
        for layout, form in fitting_forms(present, self._columns):
            theirs = choose_columns(source.columns, form, self._columns, self._extras, False)
            if differing := {
                x: None for x in {**chosen, **theirs} if chosen.get(x) != theirs.get(x)
            }:
                roles = {x: form.meanings.get(role, role) for x, role in theirs.items() if role}
                changed = [x for x in roles if x in differing or theirs[x] in form.meanings]
                changes = differing | {x: roles[x] for x in changed if roles[x] in ROLES}
                way = f"layout={layout!r}, which stands for {advice(self._columns, changes)}"
                ways.setdefault(layout, way)
                names |= differing
                with contextlib.suppress(TypeError, ValueError):
                    table = read_table(source, theirs, self._columns, ())
                    if self._is_written_as(table, form):
                        likely.setdefault(layout, way)
        if ways:
            raise ValueError(
                f"The columns {[*names]} have no clear role. If the data is in a library's layout, "
                f"pass {', or '.join((likely or ways).values())}. Otherwise give those columns "
                f"their roles in columns=, where None leaves a column out."
            )

    def _is_written_as(self, table: Gathered, form: Form) -> bool:
        """Returns whether `form` would read `table` with no value in any row of padding."""
        standard = {name: standard_name(name) or role for name, role in table.roles.items()}
        roles = {name: form.meanings.get(role, role) for name, role in standard.items()}
        with contextlib.suppress(ValueError):
            found = find_boundaries(table, roles, self._limit, Terminations())
            return form.ends_with_reward or _is_padded_as(form, table, roles, found)
        return False

    def _decide(self, head: list[Gathered]) -> None:
        if any(table.chained for table in head):
            self._present.add(normalized("next_observations"))
        choices = [self._readings_of(self._form, self._form.meanings)]
        if not self.layout:
            forms = [form for _, form in fitting_forms(self._present, self._columns)]
            each = (self._readings_of(form, form.meanings) for form in forms)
            settled = [readings[0] for readings in each if len(readings) == 1]
            # If the rows rule out every layout, "terminals" still means what its neighbours say.
            kept = {x: y for form in forms for x, y in form.meanings.items() if x == "terminals"}
            rivals = [reading for reading in settled if not reading.form.assumed]
            choices = [settled, self._readings_of(self._form, kept) + rivals]
        errors: list[ValueError] = []
        for readings in choices:
            self._readings = self._possible(readings, head, errors)
            if self._readings and self._may_assume(self._readings[0].form):
                break
        if not self._readings:
            raise errors[0]
        if not self._may_assume(self._readings[0].form):
            self._check_agreement(head[0])
        if head[0].source.kind != "episode":
            with errors_located_in(head[0].source.name):
                self._check_shows_ends(head)
        self._decide_discounts(head)

    def _readings_of(self, form: Form, meanings: Meanings) -> list[_Reading]:
        """Returns one reading for each way to settle the doubts that `meanings` leaves open."""
        meanings = dict(meanings)
        if not has(self._present, _BESIDE_DONES):
            meanings.pop("dones", None)
        if "previous_actions" in self._columns.values():
            meanings["rewards"] = "previous_rewards"
        if any(str(role).startswith("previous_") for role in self._columns.values()):
            meanings |= {"is_last": "is_last", "is_terminal": "is_terminal"}
        chosen = [pair for roles in self._chosen.values() for pair in roles.items()]
        unsettled = {role for name, role in chosen if name not in self._columns} - {*meanings}
        doubts = [
            x for names, x in DOUBTS.items() if has(self._present, names) and unsettled & {*x[0]}
        ]
        return [
            _Reading({key: role for way in (*ways, meanings) for key, role in way.items()}, form)
            for ways in itertools.product(*doubts)
        ]

    def _possible(
        self, readings: list[_Reading], tables: list[Gathered], errors: list[ValueError]
    ) -> list[_Reading]:
        """Returns the readings that fit `tables`, beginning with those that may be assumed."""

        def fits(reading: _Reading) -> bool:
            padded = []
            for table in tables:
                try:
                    with errors_located_in(table.source.name):
                        roles, found = self._find(table, reading)
                except ValueError as error:
                    errors.extend([error] * self._may_assume(reading.form))
                    return False
                padded.append(
                    reading.form is self._form or _is_padded_as(reading.form, table, roles, found)
                )
                if not (padded[-1] or reading.form.ends_with_reward):
                    return False
            return any(padded)

        left = filter(fits, readings)
        return sorted(left, key=lambda reading: not reading.form.assumed)

    def _may_assume(self, form: Form) -> bool:
        return form.assumed or form is self._form

    def _roles(self, table: Gathered, reading: _Reading) -> dict[str, str]:
        roles = {
            name: role if name in self._columns else reading.meanings.get(role, role)
            for name, role in table.roles.items()
        }
        return roles | {x: "step_discounts" for x in roles if self._gammas.get(x, 1) is None}

    def _find(self, table: Gathered, reading: _Reading) -> tuple[Roles, Boundaries]:
        roles = self._roles(table, reading)
        if (key := (id(reading), *roles.values())) not in table.boundaries:
            table.boundaries[key] = find_boundaries(table, roles, self._limit, reading.terminations)
        return roles, table.boundaries[key]

    def _check_agreement(self, table: Gathered) -> None:
        """Raises a ValueError that lists the readings, if they give different transitions."""
        results: dict[tuple[Any, ...], tuple[Roles, Boundaries]] = {}
        for roles, found in (self._find(table, reading) for reading in self._readings):
            rewards = read(table.data.get("rewards", np.zeros(table.rows)), slice(None))
            rewards = np.roll(rewards, -len(with_role(roles, "previous_rewards")), 0)
            steps = found.is_end, found.terminated, found.is_final_row, rewards[~found.is_final_row]
            key = *(x.tobytes() for x in steps), *with_role(roles, "previous_actions")
            results.setdefault(key, (roles, found))
        if len(results) == 1 and self._may_assume(self._readings[0].form):
            return
        each = [roles for roles, _ in results.values()] + [table.roles] * (len(results) == 1)
        names = [name for name in table.roles if len({roles[name] for roles in each}) > 1]
        lines = ["The columns' names do not settle how to read this data."]
        for roles, found in reversed(results.values()):
            if ways := self._ways_to_ask_for(table, roles, found, names):
                what = [
                    f"{x!r} {_DESCRIPTIONS[roles[x]]}" for x in names if roles[x] in _DESCRIPTIONS
                ]
                lines.append(f"- If {' and '.join(what)}, pass {' or '.join(ways)}.")
                if [roles[name] for name in names] == ["ends"] and not found.terminated.any():
                    lines[-1] += (
                        " If some episodes terminate, add the time limit as max_episode_steps."
                    )
        raise ValueError("\n".join(lines))

    def _ways_to_ask_for(
        self, table: Gathered, roles: Roles, found: Boundaries, names: list[str]
    ) -> list[str]:
        """Returns the arguments with which a reader gives the columns `names` these `roles`."""
        losses, ways = _find_losses(table, roles, found), {}
        for layout, form in () if self.layout else fitting_forms(self._present, self._columns):
            fits = form.assumed or _is_padded_as(form, table, roles, found)
            if fits and self._roles(table, _Reading(form.meanings)) == roles:
                ways[f"layout={layout!r}"] = unexpected(losses, table, found, [form], True)
        if not (
            losses.padding.any() or (with_role(roles, "rewards") and _starts_with_nan(table, found))
        ):
            ways[advice(self._columns, {name: roles[name] for name in names})] = losses
        drop = ", incomplete_steps='drop'" * (self._incomplete_steps == "raise")
        return [way + drop * bool((x.incomplete | x.padding).any()) for way, x in ways.items()]

    def _check_shows_ends(self, head: list[Gathered]) -> None:
        """Raises ValueError if nothing shows where the episodes in flat arrays end."""
        roles, found = self._find(head[0], self._readings[0])
        names = [name for name in roles if name in head[0].flags]
        if found.has_starts:
            return
        # A row of padding could be anywhere, unless a column flags the time limits too.
        is_padded = with_role(roles, "previous_actions")
        if (names == with_role(roles, "truncated") and not self._limit) or (
            is_padded and not with_role(roles, "ends", "truncated", "is_last", "valids")
        ):
            raise ValueError(
                f"data has no 'terminals', nor another column that says where episodes end. Its "
                f"columns are {[*roles, *head[0].unread]}. Pass columns={{'your_column': 'ends'}} "
                f"for a flag that is set at every episode's end, or "
                f"columns={{'your_column': 'terminated'}} for a flag that is not set at time "
                f"limits. If you have each episode separately, use from_episodes."
            )
        flagged = (self._find(table, self._readings[0])[1].flagged.any() for table in head)
        if not (self._limit or "next_observations" in head[0].data or any(flagged)):
            raise ValueError(
                f"No episode ends anywhere in {names}, and the data has no next observations that "
                f"would reveal a reset. If the episodes reached a time limit, pass "
                f"max_episode_steps. If the data is one episode, use from_episodes([data])."
            )

    def _decide_discounts(self, head: list[Gathered]) -> None:
        """Decides to store each column of discounts that says more than where steps terminate."""
        seen: dict[str, set[float]] = {}
        for table in (x for x in head if with_role(x.roles, "masks", "discounts")):
            for name, values in _unstored_discounts(table, *self._find(table, self._readings[0])):
                seen.setdefault(name, set()).update(values)
        for name, values in seen.items():
            if len(values) > 1 or 0 in values:
                self._gammas[name] = None
            elif name in self._columns:
                self._gammas[name] = values.pop()

    def _check_discounts(self, table: Gathered, roles: Roles, found: Boundaries) -> None:
        for name, values in _unstored_discounts(table, roles, found):
            if others := values - {self._gammas.get(name, 1)}:
                message = (
                    f"data[{name!r}] is {min(others):g} in a step that does not terminate. To "
                    f"store it as each step's own discount, which multiplies gamma, pass "
                    f"{advice(self._columns, {name: 'step_discounts'})}."
                )
                if len(values) == 1 and 0 not in values and name not in self._columns:
                    message += (
                        f" If it is gamma, which you will pass when you sample, pass "
                        f"{advice(self._columns, {name: 'discounts'})}."
                    )
                raise ValueError(message)

    def _check_losses(self, table: Gathered, roles: Roles, found: Boundaries) -> int:
        """Returns the number of dropped rows, or raises ValueError if nobody agreed to drop one."""
        losses, forms = _find_losses(table, roles, found), [x.form for x in self._readings]
        incomplete, padding, _ = unexpected(losses, table, found, forms, bool(self.layout))
        if self._incomplete_steps == "warn":
            self._rows_to_warn_about += int((incomplete | padding).sum())
        elif padding.any() and self._incomplete_steps != "drop":
            fitting = {
                x: 0
                for x, form in fitting_forms(self._present, {})
                if x != self.layout and self._is_written_as(table, form)
            }
            row, better = padding.argmax(), " or ".join(f"layout={x!r}" for x in fitting)
            end = "final" if found.is_final_row[row] else "first"
            raise ValueError(
                f"Row {row} is read as an episode's {end} observation, whose action or reward is "
                f"only padding. But this row has one that is not 0, which would be lost. "
                f"{f'The data fits {better}.' if better else 'Check the roles in columns=.'} "
                f"If that value means nothing, pass incomplete_steps='drop'."
            )
        elif incomplete.any() and self._incomplete_steps == "raise":
            row = incomplete.argmax()
            which = "before" if found.headless[row] and not found.is_end[row] else "after"
            message = (
                f"The data lacks the observation {which} the step in row {row}, so that step's "
                f"action and reward cannot be stored. Pass incomplete_steps='drop' to leave out "
                f"such steps."
            )
            if (incomplete & found.with_last_steps_terminated().terminated).any():
                message += (
                    " If an episode's last step finishes its task, pass "
                    "incomplete_steps='terminate' to keep that step as a termination."
                )
            raise ValueError(message)
        return int((losses.incomplete | losses.padding).sum())


class Losses(NamedTuple):
    incomplete: Flags  # steps of which one observation was not recorded
    padding: Flags  # rows that should have only padding, but have an action or a reward
    # Whether those values suggest another layout. No library pads a first reward with a number.
    misplaced: bool


def _find_losses(table: Gathered, roles: Roles, found: Boundaries) -> Losses:
    # An action of 0 is an ordinary action, so an incomplete step counts unless it is all NaN.
    values = table.data["actions"], table.data.get("rewards")
    incomplete = _has_value(values, found.lacks_next_obs & ~found.terminated, counts_zero=True)
    padding, misplaced = np.zeros_like(incomplete), False
    for role in ("actions", "rewards") if found.is_final_row.any() else ():
        column = table.data.get(role)
        padded, other = found.is_final_row & ~found.unfinished, found.first_rows & ~found.headless
        if is_previous := with_role(roles, f"previous_{role}"):
            padded, other = other, padded
        incomplete |= _has_value(column, found.headless if is_previous else found.unfinished)
        if (filled := _has_value(column, padded)).any():
            padding |= filled
            is_blank_opposite = other.any() and not _has_value(column, other).any()
            misplaced |= bool(is_blank_opposite or (is_previous and role == "rewards"))
    return Losses(incomplete, padding, misplaced)


def unexpected(
    losses: Losses, table: Gathered, found: Boundaries, forms: Sequence[Form], is_named: bool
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


def _is_padded_as(form: Form, table: Gathered, roles: Roles, found: Boundaries) -> bool:
    """Returns whether the episodes' first and last rows look as they do in `form`."""
    actions, rewards = table.data["actions"], table.data.get("rewards")
    if form.padding == "nans":
        return _starts_with_nan(table, found)
    if form.ends_with_reward:
        at_end = all(_has_value(column, found.last_rows).any() for column in (actions, rewards))
        return at_end and not _has_value(rewards, found.first_rows).any()
    return form.padding == "anything" or not _find_losses(table, roles, found).padding.any()


def _starts_with_nan(table: Gathered, found: Boundaries) -> bool:
    rewards = table.data.get("rewards")
    return rewards is not None and not _has_value(rewards, found.first_rows, counts_zero=True).any()


def _has_value(column: PyTree, rows: Flags, counts_zero: bool = False) -> Flags:
    """Returns True in those of `rows` where `column` has something other than NaN or 0."""
    result, at = np.zeros(len(rows), bool), rows.nonzero()[0]
    for leaf in jax.tree.leaves(read(column, at)) if len(at) else ():
        result[at] |= ((leaf == leaf) & ((leaf != 0) | counts_zero)).reshape(len(at), -1).any(1)
    return result


def step_discounts(table: Gathered, roles: Roles, found: Boundaries) -> np.ndarray | None:
    """Returns the discount of the step in each row, or None if the steps have none of their own.

    A buffer has one `terminated` and one `truncated` flag for each step. In multi-agent data, the
    episode therefore ends when the last agent's does, and an agent that terminates earlier gets a
    discount of 0.
    """
    factors = [at_steps(table.flags[x], roles) for x in with_role(roles, "step_discounts")]
    if names := [x for x in with_role(roles, *AGENT_FLAGS) if table.flags[x].ndim > 1]:
        factors.append(~_agents_terminated(table, roles, found, names))
    if not factors:
        return None
    # Transposing puts time last, so that an [N] factor broadcasts against an [N, agents] factor.
    return functools.reduce(np.multiply, (x.T.astype(float) for x in factors)).T


def _unstored_discounts(
    table: Gathered, roles: Roles, found: Boundaries
) -> Iterator[tuple[str, set[float]]]:
    """Yields each column that is read only for its terminations, and its other values' range."""
    for name in with_role(roles, "masks", "discounts"):
        values = at_steps(table.flags[name], roles)
        is_termination = (found.terminated & (values == 0).T).T
        values = values[(~found.is_final_row & ~is_termination.T).T & (values == values)]
        if len(values) and (roles[name] == "discounts" or table.flags[name].ndim == 1):
            yield name, {float(values.min()), float(values.max())}


def _agents_terminated(table: Gathered, roles: Roles, found: Boundaries, names: list[str]) -> Flags:
    """Returns `[rows, agents]` booleans, which are True from an agent's termination on."""
    done, terminated, truncated = (
        at_steps(agents_done(table, roles, *wanted), roles)
        for wanted in (AGENT_FLAGS, ("terminated", "masks"), ("truncated",))
    )
    goes_on = ~(found.is_end | found.is_final_row)
    if (revived := (done & ~rows_before(done)).any(1) & goes_on).any():
        raise ValueError(
            f"{names} are read as a flag for each agent, but one agent goes on after its episode "
            f"ended in row {revived.argmax()}, while the others' has not. {SPLIT_ADVICE} If it has "
            f"agents, keep an agent's flag set until the whole episode ends."
        )
    if (early := (truncated & ~terminated).any(1) & goes_on).any():
        raise ValueError(
            f"{names} truncate only some agents in row {early.argmax()}, but a buffer truncates "
            f"all agents at once. To read each agent separately, split the data into one dict for "
            f"each agent, without its steps after it ended, and pass the list to from_episodes."
        )
    if with_role(roles, "terminated", "masks"):
        return terminated | found.terminated[:, None]
    # The flags do not say how an agent's episode ended. An agent that stops before the others
    # cannot have reached the time limit, so it terminated.
    is_cut = found.truncated[:, None] & (truncated | ~truncated.any(1, keepdims=True))
    return rows_after(done & goes_on[:, None]) | (done & ~is_cut)
