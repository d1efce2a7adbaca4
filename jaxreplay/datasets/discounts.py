"""Works out each step's own `discount`, from a column of discounts or from a flag for each agent.

A buffer has one `terminated` and one `truncated` flag for each step. In multi-agent data, the
episode therefore ends when the last agent's does, and an agent that terminates earlier gets a
discount of 0.
"""

import numpy as np

from jaxreplay.datasets.boundaries import Boundaries, Flags, as_flags, rows_after
from jaxreplay.datasets.table import Table

_AGENT_FLAG_ROLES = ("terminated", "truncated", "ends", "masks")
_SPLIT = (
    "If the second axis has several environments side by side, split the data into one dict for "
    "each environment and pass the list of dicts to from_episodes."
)


def team_columns(table: Table) -> dict[str, np.ndarray]:
    """Returns the `[N]` equivalent of each column that has one value for each agent."""
    if not table.agent_columns:
        return {}
    all_done = _agents_done(table).all(1)
    columns: dict[str, np.ndarray] = {}
    for name, values in table.agent_columns.items():
        role = table.roles[name]
        if role in ("discounts", "step_discounts"):
            columns[name] = abs(values).max(1)
        elif role == "truncated":
            columns[name] = _flags(table, name).any(1) & all_done
        elif role in _AGENT_FLAG_ROLES:
            columns[name] = _flags(table, name).all(1) ^ (role == "masks")
        elif (values == values[:, :1]).all():
            columns[name] = values[:, 0]
        else:
            raise ValueError(
                f"data[{name!r}] is read as {role}, so it must be the same for every agent, but it "
                f"is not. {_SPLIT}"
            )
    return columns


def step_discounts(table: Table, found: Boundaries) -> np.ndarray | None:
    """Returns the discount of the step in each row, or None if the steps have none of their own."""
    factors = [at_steps(table, name) for name in table.names_with_role("step_discounts")]
    if any(table.roles[name] in _AGENT_FLAG_ROLES for name in table.agent_columns):
        factors.append(~_agents_terminated(table, found))
    if not factors:
        return None
    # Transposing puts time last, so that an [N] factor broadcasts against an [N, agents] factor.
    return np.stack(np.broadcast_arrays(*(x.T.astype(float) for x in factors))).prod(axis=0).T


def at_steps(table: Table, name: str) -> np.ndarray:
    """Returns the column `name`, with each step's value in the row where the step starts."""
    return _aligned(table, table.agent_columns.get(name, table.boundary_columns[name]))


def nonzero_discounts(table: Table, found: Boundaries) -> dict[str, np.ndarray]:
    """Returns the distinct nonzero values of each column that is read only for its zeros."""
    steps = {x: at_steps(table, x)[~found.is_final_row] for x in table.names_with_role("discounts")}
    return {name: np.unique(x[(x != 0) & (x == x)]) for name, x in steps.items()}


def _aligned(table: Table, values: np.ndarray) -> np.ndarray:
    return np.roll(values, -1, axis=0) if table.is_shifted else values


def _flags(table: Table, name: str) -> Flags:
    """Returns `[N, agents]` booleans, which are True where the column ends an agent's episode."""
    if name in table.agent_columns:
        values = table.agent_columns[name]
        flags = as_flags(name, values.ravel()).reshape(values.shape)
    else:
        flags = as_flags(name, table.boundary_columns[name])[:, None]
    return flags ^ (table.roles[name] == "masks")


def _agents_done(table: Table, roles: tuple[str, ...] = _AGENT_FLAG_ROLES) -> Flags:
    done = np.zeros(next(iter(table.agent_columns.values())).shape, bool)
    for name in table.names_with_role(*roles):
        done |= _flags(table, name)
    return done


def _agents_terminated(table: Table, found: Boundaries) -> Flags:
    """Returns `[N, agents]` booleans, which are True from the step at which an agent terminates."""
    done, terminated, truncated = (
        _aligned(table, _agents_done(table, roles))
        for roles in (_AGENT_FLAG_ROLES, ("terminated", "masks"), ("truncated",))
    )
    goes_on = ~(found.is_episode_end | found.is_final_row)
    names = [name for name in table.agent_columns if table.roles[name] in _AGENT_FLAG_ROLES]
    if (revived := (done & ~np.roll(done, -1, axis=0)).any(1) & goes_on).any():
        raise ValueError(
            f"{names} are read as a flag for each agent, but one agent goes on after its episode "
            f"ended in row {revived.argmax()}, while the others' has not. {_SPLIT} If it has "
            f"agents, keep an agent's flag set until the whole episode ends."
        )
    if (early := (truncated & ~terminated).any(1) & goes_on).any():
        raise ValueError(
            f"{names} truncate only some agents in row {early.argmax()}, but a buffer truncates "
            f"all agents at once. To read each agent separately, split the data into one dict for "
            f"each agent, without its steps after it ended, and pass the list to from_episodes."
        )
    if table.names_with_role("terminated", "masks"):
        return terminated | found.terminated[:, None]
    # The flags do not say how an agent's episode ended. An agent that stops before the others
    # cannot have reached the time limit, so it terminated.
    was_done = np.roll(done, 1, axis=0) & rows_after(goes_on)[:, None]
    is_cut = found.truncated[:, None] & (truncated | ~truncated.any(1, keepdims=True))
    return was_done | (done & ~is_cut)
