"""What every adapter's step returns."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from jaxreplay.aliases import Leaf, PyTree
from jaxreplay.records import Transition

# An environment of the adapter's library, which may not be installed to give it a type.
Env: TypeAlias = Any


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
    mask: Leaf
    info: PyTree
