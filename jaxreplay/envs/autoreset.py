"""Finds a Gymnasium vector environment's autoreset mode and its final observations.

In "NextStep" mode, the step that ends an episode returns the final observation, and the following
step only resets. In "SameStep" mode, the step that ends an episode also resets, and the final
observation is in `info`. In "Disabled" mode, the caller has to reset.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.packages import require

NEXT_STEP, SAME_STEP, DISABLED = MODES = "NextStep", "SameStep", "Disabled"
# The keys of `info` that may contain the final observation. The first is Gymnasium's, and the
# others are used by older versions of Gymnasium and by Stable-Baselines3.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_PROBE_STEPS = 10


def _layers_of(env: Any) -> list[Any]:
    """Returns a vector environment's wrappers, outermost first, and then the environment itself."""
    wrapper = require("gymnasium", "gymnasium").vector.VectorWrapper
    return [env, *_layers_of(env.env)] if isinstance(env, wrapper) else [env]


def transforms_observations(env: Any) -> bool:
    wrapper = require("gymnasium", "gymnasium").vector.VectorObservationWrapper
    return any(isinstance(layer, wrapper) for layer in _layers_of(env))


def find_mode(env: Any, given: Any) -> str:
    """Returns how a Gymnasium vector environment resets: "NextStep", "SameStep" or "Disabled"."""
    # Prefer the user's argument and the environment's attribute to `env.metadata`. Some versions of
    # Gymnasium share one metadata dict between environments, so it may give another environment's
    # mode.
    mode = given or getattr(env.unwrapped, "autoreset_mode", None)
    if not mode and not _is_shared(env.metadata):
        mode = env.metadata.get("autoreset_mode")
    if not mode:
        raise ValueError(
            "env declares no autoreset mode, so the adapter cannot tell where an episode's final "
            "observation is. Pass autoreset_mode='NextStep' if env resets in the step after an "
            "episode ends, 'SameStep' if it resets in the step that ends the episode, or "
            "'Disabled' if it never resets itself."
        )
    if (name := getattr(mode, "value", mode)) not in MODES:
        raise ValueError(
            f"autoreset_mode must be one of {MODES} or an AutoresetMode, got {mode!r}."
        )
    if name == SAME_STEP and transforms_observations(env):
        raise ValueError(
            "env has autoreset_mode='SameStep', and its observation wrapper does not transform the "
            "final observation in info. Wrap each single environment instead of the vector "
            "environment, or create env with autoreset_mode='NextStep'."
        )
    return name


def _is_shared(metadata: Any) -> bool:
    """Returns whether another vector environment may have written its own mode into `metadata`.

    That can happen to the dict that `VectorEnv`s inherit, and to the dict of a single environment's
    class.
    """
    gymnasium = require("gymnasium", "gymnasium")
    classes = [gymnasium.Env]
    for each in classes:
        classes += [
            x for x in each.__subclasses__() if not issubclass(x, gymnasium.vector.VectorEnv)
        ]
    return any(metadata is each.metadata for each in [gymnasium.vector.VectorEnv, *classes])


def wrong_mode_error(mode: str, evidence: str, advice: str) -> ValueError:
    """Returns the error for an environment whose behaviour contradicts its autoreset mode."""
    return ValueError(f"env is expected to have autoreset_mode={mode!r}, but {evidence}. {advice}.")


def final_observation(info: Any, row: int) -> Any:
    """Returns the last observation of the episode that just ended in environment number `row`.

    A vector environment that resets automatically puts that observation in `info`. The result is
    None if it is not there. `info` may be a dict of batched values, or a list with one dict for
    each environment.
    """
    is_list = not isinstance(info, Mapping)
    entries = info[row] if is_list else info
    final = next((entries[key] for key in _FINAL_KEYS if key in entries), None)
    if is_list or final is None:
        return final
    return jax.tree.map(lambda x: x[row], final) if isinstance(final, Mapping) else final[row]


@contextlib.contextmanager
def steps_copied(env: Any) -> Iterator[None]:
    """Inside the `with` block, makes each environment of a `SyncVectorEnv` copy its observations.

    Some environments write every observation into the same array. When such an environment is reset
    right after its last step, the reset would overwrite the final observation unless it was copied.
    """
    members = env.envs
    env.envs = [_CopyingEnv(member) for member in members]
    try:
        yield
    finally:
        env.envs = members


class _CopyingEnv:
    """Wraps one environment so that `step` returns a copy of the observation."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, *rest = self._env.step(action)
        return copy.deepcopy(obs), *rest


def reset_overwrites(make_env: Any) -> bool:
    """Returns whether an environment's `reset` overwrites the array that its last `step` returned.

    If so, an automatic reset destroys each episode's final observation. The test runs a few random
    steps on a new environment from `make_env`, so the user's environments are not disturbed.
    """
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
    """Returns whether each pair of arrays in two pytrees is equal. NaN equals NaN."""
    pairs = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    return [np.array_equal(a, b, equal_nan=True) for a, b in pairs]


def is_envpool(env: Any) -> bool:
    return hasattr(env, "all_env_ids")


def is_functional(env: Any) -> bool:
    """Returns whether a vector environment is Gymnasium's `FunctionalJaxVectorEnv`."""
    return hasattr(env, "func_env") and hasattr(env, "prev_done")


def check_supported(env: Any, mode: str) -> None:
    """Raises ValueError if the adapter cannot step a vector environment in this autoreset mode."""
    options = env.config if is_envpool(env) else {}
    batch_size = options.get("batch_size", getattr(env, "batch_size", env.num_envs))
    if batch_size != env.num_envs:
        raise ValueError(
            f"env must step all of its environments at once, but it has num_envs={env.num_envs} "
            f"and batch_size={batch_size}. Create it without batch_size."
        )
    if options.get("max_num_players", 1) != 1:
        raise ValueError(
            f"env has max_num_players={options['max_num_players']}, so it returns an observation "
            f"for each player, but the adapter needs one for each environment. Step env yourself, "
            f"and build each Transition from its players' observations."
        )
    if is_functional(env) and mode != NEXT_STEP:
        raise wrong_mode_error(
            mode,
            "Gymnasium's JAX environments always reset in the next step, and ignore reset_mask",
            "Pass autoreset_mode='NextStep'",
        )


@contextlib.contextmanager
def steps_kept(env: Any) -> Iterator[None]:
    """Inside the `with` block, stops a `FunctionalJaxVectorEnv` from undoing steps when it resets.

    Its `step` writes the reset states into `env.state`, which still has the states from before the
    step. So whenever one environment resets, all the others stand still, although they report the
    reward and the flags of a step. `transition_info` is the last function that `step` calls before
    it resets, so that is where this function stores the new states.
    """
    functions = env.func_env

    def transition_info(state: Any, action: Any, next_state: Any) -> Any:
        env.state = next_state
        return functions.transition_info(state, action, next_state)

    env.func_env = copy.copy(functions)
    env.func_env.transition_info = transition_info
    try:
        yield
    finally:
        env.func_env = functions
