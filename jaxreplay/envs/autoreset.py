"""How a Gymnasium vector environment resets, and where it then leaves the final observation."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.packages import require

NEXT_STEP, SAME_STEP, DISABLED = MODES = "NextStep", "SameStep", "Disabled"
# Gymnasium's name, and those that its older versions and Stable-Baselines3 use.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_PROBE_STEPS = 10


def layers_of(env: Any) -> list[Any]:
    """A vector environment's wrappers from the outside in, and then itself."""
    wrapper = require("gymnasium", "gymnasium").vector.VectorWrapper
    return [env, *layers_of(env.env)] if isinstance(env, wrapper) else [env]


def transforms_observations(env: Any) -> bool:
    wrapper = require("gymnasium", "gymnasium").vector.VectorObservationWrapper
    return any(isinstance(layer, wrapper) for layer in layers_of(env))


def find_mode(env: Any, given: Any) -> tuple[str, bool]:
    """Returns the mode, and whether the user or the environment itself said so."""
    # Some versions share one metadata dict between environments, so it comes last.
    own = given or getattr(env.unwrapped, "autoreset_mode", None)
    mode = own or env.metadata.get("autoreset_mode")
    # The base class's dict holds whatever another environment last wrote into it.
    base = require("gymnasium", "gymnasium").vector.VectorEnv
    declared = bool(own or (mode and env.metadata is not base.metadata))
    name = getattr(mode, "value", mode or NEXT_STEP)
    if name not in MODES:
        raise ValueError(
            f"autoreset_mode must be one of {MODES} or an AutoresetMode, got {mode!r}."
        )
    if not declared:
        warnings.warn(
            f"env declares no autoreset mode, so {name!r} is assumed. If that is wrong, so is the "
            f"last step of each episode. Pass autoreset_mode=, one of {MODES}.",
            stacklevel=3,
        )
    if name == SAME_STEP and transforms_observations(env):
        raise ValueError(
            "env resets in the same step, and its wrapper does not transform the final "
            "observation. Wrap each single environment, or make it with autoreset_mode='NextStep'."
        )
    return name, declared


def contradiction(mode: str, evidence: str, advice: str) -> ValueError:
    return ValueError(f"env is taken to have autoreset_mode={mode!r}, but {evidence}. {advice}.")


def final_observation(info: Any, row: int) -> Any:
    """From a vector environment's info, as a dict or a list. None if it has none."""
    is_list = not isinstance(info, Mapping)
    entries = info[row] if is_list else info
    final = next((entries[key] for key in _FINAL_KEYS if key in entries), None)
    if is_list or final is None:
        return final
    return jax.tree.map(lambda x: x[row], final) if isinstance(final, Mapping) else final[row]


@contextlib.contextmanager
def steps_copied(env: Any) -> Iterator[None]:
    """Has a `SyncVectorEnv`'s members return copies, which their resets cannot overwrite."""
    members = env.envs
    env.envs = [_Copying(member) for member in members]
    try:
        yield
    finally:
        env.envs = members


class _Copying:
    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, *rest = self._env.step(action)
        return copy.deepcopy(obs), *rest


def reset_overwrites(make_env: Any) -> bool:
    """Whether such an environment's reset changes the observation that its step returned."""
    with make_env() as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(_PROBE_STEPS):
            obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                break
        kept = copy.deepcopy(obs)
        env.reset()
        return not all(equal_leaves(obs, kept))


def equal_leaves(left: PyTree, right: PyTree) -> list[bool]:
    pairs = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    return [np.array_equal(a, b, equal_nan=True) for a, b in pairs]
