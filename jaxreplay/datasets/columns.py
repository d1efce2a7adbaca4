"""Chooses which of a dataset's columns to read, by their names and the user's `columns`."""

import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence

from jaxreplay.datasets.layouts import (
    DATA_ROLES,
    LAYOUTS,
    NAMES,
    ROLES,
    Form,
    has,
    normalized,
    standard_name,
)
from jaxreplay.datasets.sources import Columns

Given = Mapping[str, str | None]  # the user's `columns`


def check_columns(columns: object) -> dict[str, str | None]:
    """Validates the user's `columns`, and gives each role its standard spelling."""
    if not isinstance(columns, Mapping | None):
        raise TypeError(
            f"columns must be a dict from your column names to roles, such as "
            f"{{'state': 'observations'}}, got {columns!r}."
        )
    checked = {}
    for name, role in (columns or {}).items():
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
    source: Columns, form: Form, columns: Given, extras: Sequence[str], is_named: bool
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
