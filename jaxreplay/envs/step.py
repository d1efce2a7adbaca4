"""What every adapter's step returns."""

from typing import Any, NamedTuple

from jaxreplay.records import PyTree, Transition


class Step(NamedTuple):
    """One step of all environments: `add(buffer, step.transition, mask=step.mask)`.

    Attributes:
        obs: What the policy acts on next; after an episode's end, it may be the reset one.
        transition: What happened, with the true next observation.
        mask: False for an environment that spent this step on a reset.
        info: The environment's own.
    """

    obs: PyTree
    transition: Transition
    mask: Any
    info: Any
