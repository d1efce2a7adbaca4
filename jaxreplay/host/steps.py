"""Validates the steps that an actor passes to a `Replay`, and cuts them into blocks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.checks import arrays
from jaxreplay.host.observations import Handles, NewSteps
from jaxreplay.host.transfers import to_host
from jaxreplay.operations.staging import reject_staged
from jaxreplay.operations.steps import StepChecker, check_priorities
from jaxreplay.records import Transition
from jaxreplay.storage import Buffer


class Steps(NamedTuple):
    """Validated steps of some environments, in arrays with the leading axes `[time, len(envs)]`."""

    transitions: Transition
    mask: np.ndarray
    priority: np.ndarray | None
    envs: np.ndarray
    cut: np.ndarray | None = None  # as in `extend_with_cuts`

    def blocks(self, length: int) -> Iterator["Steps"]:
        """Yields the steps in order, at most `length` at a time, and skips empty blocks."""
        for start in range(0, len(self.mask), length):
            times = slice(start, start + length)
            if self.mask[times].any():
                *block, cut = jax.tree.map(lambda x, times=times: x[times], (*self[:3], self.cut))
                yield Steps._make([*block, self.envs, cut])

    def observations(self) -> NewSteps:
        """Returns the observations of the steps whose mask is true."""
        (column, time), steps = np.nonzero(self.mask.T), self.transitions
        obs, next_obs = (
            [leaf[time, column] for leaf in jax.tree.leaves(tree)]
            for tree in (steps.obs, steps.next_obs)
        )
        ends = (steps.terminated | steps.truncated)[time, column]
        return NewSteps(self.envs[column], ends, obs, next_obs)

    def for_buffer(
        self, handles: Handles, length: int, num_envs: int | None
    ) -> tuple[Transition, np.ndarray, np.ndarray | None, np.ndarray | None]:
        """Returns the `(transitions, mask, priority, cut)` to write to a buffer of handles.

        The arrays are padded to `[length, num_envs]` whichever environments and however many steps
        an actor passed, so that `extend` is not compiled again for each actor.
        """
        column, time = np.nonzero(self.mask.T)
        shape: tuple[int, ...] = length, num_envs or 1
        # `source` gives the position in `self` that each padded step is copied from. The padding
        # repeats a real step, whose values are known to be valid.
        source, mask = np.zeros(shape, int), np.zeros(shape, bool)
        source[time, self.envs[column]], mask[time, self.envs[column]] = np.arange(len(time)), True
        if num_envs is None:
            source, mask = source[:, 0], mask[:, 0]
        rest = self.transitions.replace(obs=None, next_obs=None), self.priority, self.cut
        at = time[source], column[source]
        steps, priority, cut = jax.tree.map(lambda leaf: leaf[at], rest)
        obs, next_obs = (
            jax.tree.map(lambda _, rows=rows: rows[source], self.transitions.obs)
            for rows in (handles.obs, handles.next_obs)
        )
        return steps.replace(obs=obs, next_obs=next_obs), mask, priority, cut


class StepReader:
    """Turns the arguments of `Replay.add` and `Replay.extend` into `Steps`."""

    def __init__(self, spec: Transition, num_envs: int | None) -> None:
        self._spec, self._num_envs = spec, num_envs
        self._checkers: dict[tuple[int | None, bool], StepChecker] = {}

    def read(
        self, buffer: Buffer, steps: Any, envs: Any, mask: Any, priority: Any, has_time_axis: bool
    ) -> Steps:
        """Validates the arguments. Only the options of `buffer` are used, and not its arrays."""
        reject_staged(steps)
        envs, count = self.check_envs(envs)
        if (checker := self._checkers.get((count, has_time_axis))) is None:
            checker = StepChecker(self._spec, count, True, has_time_axis)
            self._checkers[count, has_time_axis] = checker
        steps, mask, priority = to_host((steps, mask, priority))
        leaves, mask, rows = checker.leaves(steps, mask)
        checker.check_discount(leaves, mask)
        if priority is not None:
            each = "step" if has_time_axis else "environment"
            priority = check_priorities(buffer, priority, rows, each)
        shape = rows[0] if has_time_axis else 1, len(envs)
        steps, mask, priority = jax.tree.map(
            lambda leaf: leaf.reshape(*shape, *leaf.shape[len(rows) :]),
            (checker.schema.unflatten(leaves), mask, priority),
        )
        return Steps(steps, np.ones(shape, bool) if mask is None else mask, priority, envs)

    def check_envs(self, envs: Any) -> tuple[np.ndarray, int | None]:
        """Returns the environments' numbers, and the length of their axis or None for no axis."""
        if envs is None:
            return np.arange(self._num_envs or 1), self._num_envs
        if self._num_envs is None:
            raise ValueError(
                "envs was given, but this Replay was made without num_envs. Pass num_envs to "
                "Replay, with the total number of environments of all actors."
            )
        numbers = np.asarray(arrays.as_array("envs", envs))
        if (numbers.size and numbers.dtype.kind not in "iu") or numbers.ndim > 1:
            raise TypeError(
                f"envs must be an integer or a list of integers, got {envs!r}. To choose "
                f"environments with booleans, use mask."
            )
        listed = numbers.ravel().tolist()
        if outside := [env for env in listed if not 0 <= env < self._num_envs]:
            raise ValueError(
                f"envs contains {outside[0]}, but this Replay's environments are numbered from 0 "
                f"to {self._num_envs - 1}."
            )
        if len(set(listed)) < len(listed):
            raise ValueError(
                f"envs lists an environment twice: {listed}. To add several steps of one "
                f"environment, use extend."
            )
        return np.array(listed, int), len(listed) if numbers.ndim else None
