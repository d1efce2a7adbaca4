"""The names that each library gives its columns, and the choice of the columns to read."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

NamedColumns: TypeAlias = dict[str, Any]

# Each standard name, with the spellings that are recognized for it. A standard name is also a role,
# except for "terminals" and "dones", which mean different things in different libraries.
NAMES = {
    "observations": "observations observation obs",
    "next_observations": "next_observations next_observation next_obs",
    "actions": "actions action acts",
    "rewards": "rewards reward rews next.reward",
    "previous_actions": "",
    "previous_rewards": "",
    "terminated": "terminated terminations termination",
    "truncated": "truncated truncations truncation timeouts timeout",
    "ends": "episode_terminals dones_float",
    "masks": "masks not_dones not_done",
    "discounts": "discounts discount",
    "step_discounts": "",
    "step_index": "",
    "starts": "episode_starts episode_start is_first",
    "episode_index": "episode_index episode_ids episode_id",
    "is_last": "is_last",
    "is_terminal": "is_terminal",
    "step_type": "step_type step_types",
    "valids": "valids",
    "terminals": "terminals terminal",
    "dones": "dones done next.done",
}
ROLES, DATA_ROLES = tuple(NAMES)[:-2], tuple(NAMES)[:6]

Meanings = Mapping[str, str]  # from standard names to roles

_NEXT = {"actions": "actions", "rewards": "rewards"}
_PREVIOUS = {"actions": "previous_actions", "rewards": "previous_rewards"}
_MIXED = {"actions": "actions", "rewards": "previous_rewards"}
_IN_FINAL_ROW = {"is_last": "is_last", "is_terminal": "is_terminal"}
_IN_LAST_STEP = {"is_last": "ends", "is_terminal": "terminated"}
# The columns whose names leave a doubt, with every way in which such a dataset can be read.
DOUBTS: dict[str, list[Meanings]] = {
    "terminals": [{"terminals": "terminated"}, {"terminals": "ends"}],
    "dones": [{"dones": "terminated"}, {"dones": "ends"}],
    "is_last|is_terminal": [_IN_LAST_STEP, _IN_FINAL_ROW, _IN_FINAL_ROW | _MIXED],
    "step_type": [_PREVIOUS, _NEXT, _MIXED],
}


_D4RL = {"terminals": "terminated", "dones": "ends", **_IN_LAST_STEP}
_ENDS = {"terminals": "ends", "dones": "ends"}
_NOT_D4RL, _NOT_OGBENCH = "masks valids terminated", "rewards truncated ends dones masks terminal"
_DREAMER_COLUMNS = {
    **dict.fromkeys(["log_*", "log/*", "logprob", "id", "stepid", "reset", "consec"]),
    **dict.fromkeys(["deter", "stoch", "dyn/*", "enc/*", "dec/*"]),  # the agent's latent state
    "*": "observations",
}
_TORCHRL_COLUMNS = {
    # Outside of "next", the reward and the flags are those of the step before.
    **dict.fromkeys(["reward", "done", "terminated", "truncated", "is_init", "step_count"]),
    **dict.fromkeys(["episode_reward", "info", "mask", "collector/mask"]),
    "next/reward": "rewards",
    "next/done": "dones",
    "next/terminated": "terminated",
    "next/truncated": "truncated",
    "collector/traj_ids": "episode_index",
    "*": "observations",
}
_RLLIB_COLUMNS = {
    "new_obs": "next_observations",
    "terminateds": "terminated",
    "truncateds": "truncated",
    "eps_id": "episode_index",
}
_LEROBOT_COLUMNS = {"observation.*": "observations", "next.done": None}


_EPISODE = "(^|[_.])(episode|ep|traj|trajectory|demo|rollout)s?"
_EPISODE_ID = rf"{_EPISODE}(_?(ids?|idx|index|num|number|no))?$"
# Patterns for other names that seem to be about episode ends, with the roles that they suggest.
_LOOKALIKES = {
    _EPISODE_ID: "episode_index",
    r"^(env|worker|actor)_?(ids?|idx|index)$": "episode_index",
    r"^((episode|ep|time|env)_?)?steps?(_?(count|ids?|idx|index))?$|^t$|frame_index": "step_index",
    rf"{_EPISODE}_?(lengths?|lens?|offsets|indices|boundaries)|^indices$": "offsets",
    r"trunc|timed?_?out|time_?limit": "truncated",
    r"(^|_)discounts?(_factors?)?$": "step_discounts",
    r"mask|valids?($|_)|discount|alive|continu|not_?(done|term)|non_?term": "masks",
    r"termin": "terminated",
    r"reset": "starts ends",
    r"first|start|begin|new_ep": "starts",
    r"done|game_?over|finish|(^|[_.]|episode)(end|ends|ended|last|final|boundary)($|_)": "ends",
}

Given = Mapping[str, str | None]  # the user's `columns`


@dataclasses.dataclass(frozen=True)
class Form:
    """One form in which a library writes its data.

    Attributes:
        needs: The columns by which the form is recognized. "a|b" stands for either column.
        meanings: The roles of the standard names that other libraries use differently.
        lacks: The columns that rule this form out, unless the user names the layout.
        columns: The roles of the library's own names, which may be glob patterns. The first match
            counts, and None leaves a column out.
        padding: What fills a row in which no action or reward belongs.
        drops_incomplete: Whether the library's own loader leaves out a step whose next observation
            was not recorded.
        assumed: Whether data that fits this form alone is read without `layout=`.
        ends_with_reward: Whether the form is recognized only if each episode's first step has no
            reward and its last row has an action and a reward.
        next_group: The name of a dict that has the next value of each observation.
        interleaved: Whether the fragments of several episodes may alternate.
        keeps_axis: Whether a discrete action or observation has an axis of length 1 to remove.
    """

    needs: str
    meanings: Meanings = dataclasses.field(default_factory=dict)
    lacks: str = ""
    columns: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    padding: Literal["zeros", "nans", "anything"] = "zeros"
    drops_incomplete: bool = False
    assumed: bool = True
    ends_with_reward: bool = False
    next_group: str | None = None
    interleaved: bool = False
    keeps_axis: bool = False

    def fits(self, present: Collection[str]) -> bool:
        return has(present, self.needs) and not any(has(present, x) for x in self.lacks.split())


_dreamer = functools.partial(Form, columns=_DREAMER_COLUMNS, assumed=False)

LAYOUTS: dict[str, list[Form]] = {
    "d4rl": [
        Form("terminals timeouts|timeout", _D4RL, "valids terminated", drops_incomplete=True),
        Form(
            "terminals rewards",
            _D4RL,
            f"{_NOT_D4RL} truncated dones is_last",
            drops_incomplete=True,
        ),
        Form("terminals truncated|dones|is_last", _D4RL, _NOT_D4RL),
    ],
    "iql": [
        Form("terminals masks|terminated", _ENDS),
        Form("dones masks|terminated|discounts", {"dones": "ends"}),
    ],
    "ogbench": [
        Form("terminals valids", _ENDS, padding="anything"),
        Form("terminals next_observations", _ENDS, _NOT_OGBENCH),
        Form("terminals", {"terminals": "is_last"}, f"{_NOT_OGBENCH} valids", padding="anything"),
    ],
    "d3rlpy": [Form("terminals episode_terminals", _D4RL, _NOT_D4RL, drops_incomplete=True)],
    # "dones" is set in every step in which the task is solved, and the episode goes on.
    "robomimic": [Form("states dones", columns={"dones": None}, assumed=False)],
    "dreamerv2": [
        _dreamer("is_last|is_terminal", {**_PREVIOUS, **_IN_FINAL_ROW, "dones": "ends"}),
        _dreamer("discounts", {**_PREVIOUS, "dones": "ends"}, "terminated step_type"),  # DreamerV1
    ],
    "dreamerv3": [
        _dreamer("is_last|is_terminal", _MIXED | _IN_FINAL_ROW, "discounts", drops_incomplete=True)
    ],
    "dm_env": [
        Form("step_type", _PREVIOUS, "next_step_type"),  # V-D4RL
        Form("step_type next_step_type", _NEXT, padding="anything"),  # TF-Agents
        Form("discounts", _PREVIOUS, "terminated step_type", assumed=False),  # DrQ-v2 and ExORL
    ],
    "tdmpc2": [Form("actions rewards", _PREVIOUS, padding="nans", assumed=False)],
    "rlds": [Form("is_last", _NEXT | _IN_FINAL_ROW)],
    "open_x": [Form("is_last", _NEXT | _IN_LAST_STEP, ends_with_reward=True)],
    "lerobot": [Form("episode_index frame_index", columns=_LEROBOT_COLUMNS, assumed=False)],
    "sb3": [
        Form("dones timeouts", {"dones": "ends"}, keeps_axis=True),
        Form("dones truncated", {"dones": "ends"}),
    ],
    "torchrl": [
        Form(
            "next",
            {"dones": "ends"},
            columns=_TORCHRL_COLUMNS,
            assumed=False,
            next_group="next",
            interleaved=True,
        )
    ],
    "rllib": [
        Form(
            "new_obs|terminateds",
            {"dones": "ends"},
            columns=_RLLIB_COLUMNS,
            assumed=False,
            interleaved=True,
        )
    ],
}


@functools.lru_cache(1024)
def normalized(name: str) -> str:
    """Removes case and separators, so that "Next Obs" equals "next_obs"."""
    return re.sub(r"[\s_.-]", "", name.lower())


_STANDARD_NAMES = {normalized(x): name for name, each in NAMES.items() for x in each.split()}


def standard_name(name: str) -> str | None:
    """Returns the key of `NAMES` for a column, such as "observations" for "Obs", or None."""
    return _STANDARD_NAMES.get(normalized(name))


def has(present: Collection[str], columns: str) -> bool:
    """Returns whether a dataset has `columns`, as `Form.needs` lists them.

    `present` has the `normalized` form of each column's own name and of its standard name.
    """
    return all(any(normalized(x) in present for x in each.split("|")) for each in columns.split())


@functools.lru_cache(1024)
def looks_like(path: str) -> str:
    """Returns the roles that a name suggests, such as "truncated" for "infos/was_truncated"."""
    name = _own_name(path)
    return next((roles for pattern, roles in _LOOKALIKES.items() if re.search(pattern, name)), "")


def looks_like_episode_id(path: str) -> bool:
    """Returns whether a name suggests an episode's id, and not an environment's or a worker's."""
    return bool(re.search(_EPISODE_ID, _own_name(path)))


def _own_name(path: str) -> str:
    return re.sub(r"[\s-]+", "_", path.rpartition("/")[2].strip().lower())


def check_columns(columns: object) -> dict[str, str | None]:
    """Validates the user's `columns`, and gives each role its standard spelling."""
    if not isinstance(columns, Mapping | None):
        raise TypeError(
            f"columns must be a dict from your column names to roles, such as "
            f"{{'state': 'observations'}}, got {columns!r}."
        )
    checked = {}
    for name, role in (columns or {}).items():
        if not isinstance(name, str):
            raise TypeError(
                f"Each key of columns must be the name of one column, got {name!r}. To read "
                f"several columns as one vector, pass a dict such as {{'obs': frame[['x', 'y']]}} "
                f"as the data."
            )
        checked[name] = role if role in (*ROLES, None) else standard_name(str(role))
        if role is not None and checked[name] not in ROLES:
            raise ValueError(
                f"columns must map each of your column names to a role, as in "
                f"{{'state': 'observations'}}, but {role!r} is not a role. Use one of "
                f"{', '.join(ROLES)}, or None to leave a column out."
            )
    return checked


def advice(columns: Given, changes: Given) -> str:
    """Returns the whole `columns` argument that an error suggests."""
    return f"columns={ {**columns, **changes} }"


def names_present(names: Collection[str], roles: Given, columns: Given) -> set[str]:
    """Returns what `layouts.has` looks for, in a dataset whose columns are `names`."""
    present = [x for x in names if not standard_name(x) and x not in columns]
    for name, role in roles.items():
        if role and (standard := standard_name(name)) in ("terminals", "dones"):
            present += [str(standard), name]
        elif role:
            present += [role.removeprefix("previous_").replace("step_disc", "disc")]
            present += [name] * (name not in columns)
    return {*map(normalized, present)}


def fitting_forms(present: Collection[str], columns: Given) -> Iterator[tuple[str, Form]]:
    """Yields each form that fits the names and the user's roles, with the name of its layout."""
    given = [
        (str(key), role)
        for name, role in columns.items()
        if role is not None
        for key in (standard_name(name), role.removeprefix("previous_"))
    ]
    for layout, forms in LAYOUTS.items():
        for form in forms:
            if form.fits(present) and all(form.meanings.get(x, role) == role for x, role in given):
                yield layout, form


def form_of(layout: str, present: Collection[str]) -> Form:
    forms = LAYOUTS[layout]
    fitting = [form for form in forms if form.fits(present)]
    return [*fitting, *(form for form in forms if has(present, form.needs)), forms[0]][0]


def choose_columns(
    source: NamedColumns, form: Form, columns: Given, extras: Sequence[str], is_named: bool
) -> Given:
    """Returns the user's role, or else the standard name, of each column that is known.

    The user's columns replace those that would have had the same role. Only if the layout
    `is_named`, and it names its observations too, do the user's observations add to them.
    """
    taken = {role.removeprefix("previous_") for role in columns.values() if role in DATA_ROLES}
    known = {name: standard for name in source if (standard := standard_name(name))}
    nested = [f"{x}/{key}" for x in source if isinstance(source[x], dict) for key in source[x]]
    own: dict[str, str | None] = {}
    for pattern, role in form.columns.items():
        names = fnmatch.filter([*source, *nested] if "/" in pattern else source, pattern)
        if pattern == "*":
            is_needed = "observations" not in (taken if is_named else {*taken, *known.values()})
            names = [x for x in names if is_needed and x not in known and x not in extras]
            names = [x for x in names if not form.next_group or f"{form.next_group}/{x}" in nested]
        own = dict.fromkeys(names, role) | own
    roles = dict(columns)
    for name, role in sorted((known | own).items(), key=lambda x: [*NAMES, None].index(x[1])):
        is_parent = any(x.startswith(f"{name}/") and columns[x] == role for x in columns)
        adds = is_named and str(role).endswith("observations") and "*" not in form.columns
        if name in roles or (role in taken and (is_parent or not adds)):
            continue
        other = next((x for x in roles if roles[x] == role and x not in {*columns, *own}), None)
        if role in DATA_ROLES and other and name not in own:
            raise ValueError(
                f"data has both {other!r} and {name!r}. To say which has the {role}, pass "
                f"{advice(columns, {name: None})} or {advice(columns, {other: None})}."
            )
        roles[name] = role
    for name in [x for x in roles if form.next_group and roles[x] == "observations"]:
        roles.setdefault(f"{form.next_group}/{name}", "next_observations")
    return roles
