"""Works out each step's own `discount`, from a column of discounts or from a flag for each agent.

A buffer has one `terminated` and one `truncated` flag for each step. In multi-agent data, the
episode therefore ends when the last agent's does, and an agent that terminates earlier gets a
discount of 0.
"""

import functools
from collections.abc import Iterator

import numpy as np

from jaxreplay.datasets.boundaries import Boundaries
from jaxreplay.datasets.flags import (
    AGENT_FLAGS,
    SPLIT_ADVICE,
    Flags,
    Roles,
    agents_done,
    at_steps,
    rows_after,
    rows_before,
    with_role,
)
from jaxreplay.datasets.table import Table


def step_discounts(table: Table, roles: Roles, found: Boundaries) -> np.ndarray | None:
    """Returns the discount of the step in each row, or None if the steps have none of their own."""
    factors = [at_steps(table.flags[x], roles) for x in with_role(roles, "step_discounts")]
    if names := [x for x in with_role(roles, *AGENT_FLAGS) if table.flags[x].ndim > 1]:
        factors.append(~_agents_terminated(table, roles, found, names))
    if not factors:
        return None
    # Transposing puts time last, so that an [N] factor broadcasts against an [N, agents] factor.
    return functools.reduce(np.multiply, (x.T.astype(float) for x in factors)).T


def unstored_discounts(
    table: Table, roles: Roles, found: Boundaries
) -> Iterator[tuple[str, set[float]]]:
    """Yields each column that is read only for its terminations, and its other values' range."""
    for name in with_role(roles, "masks", "discounts"):
        values = at_steps(table.flags[name], roles)
        is_termination = (found.terminated & (values == 0).T).T
        values = values[(~found.is_final_row & ~is_termination.T).T & (values == values)]
        if len(values) and (roles[name] == "discounts" or table.flags[name].ndim == 1):
            yield name, {float(values.min()), float(values.max())}


def _agents_terminated(table: Table, roles: Roles, found: Boundaries, names: list[str]) -> Flags:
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
