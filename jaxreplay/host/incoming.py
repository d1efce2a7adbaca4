"""Validates the steps that an actor passes to a `Replay`, and copies them into NumPy records.

A record has one step of one environment. Records of many calls can be joined as plain bytes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.aliases import Shape
from jaxreplay.checks import arrays
from jaxreplay.core.staging import HostChecker, Staged, host_specs, reject_staged
from jaxreplay.core.validate import StepChecker, check_priorities
from jaxreplay.host.transfers import to_host
from jaxreplay.records import Transition
from jaxreplay.storage.store import Buffer

_HEADER = [("env", np.int32), ("priority", np.float32), ("has_priority", bool), ("cut", bool)]


def record_of(spec: Transition) -> np.dtype[Any]:
    leaves = [(f"leaf_{n}", x.dtype, x.shape) for n, x in enumerate(host_specs(spec))]
    return np.dtype([*_HEADER, *leaves], align=True)


class Steps(NamedTuple):
    """Validated steps, whose arrays are still the caller's and have the leading axes `shape`."""

    shape: Shape
    envs: Any  # the number of each environment on the last axis, or one number
    leaves: list[Any]
    mask: Any
    priority: Any
    cut: Any = None

    def records(self, record: np.dtype[Any]) -> np.ndarray:
        """Returns a copy of the steps whose mask is true, in the order of time."""
        result = np.zeros(self.shape, record)
        result["env"] = self.envs
        for name, leaf in zip(record.names[len(_HEADER) :], self.leaves, strict=True):  # type: ignore[index]
            result[name] = leaf
        if self.priority is not None:
            result["priority"], result["has_priority"] = self.priority, True
        if self.cut is not None:
            result["cut"] = self.cut
        return result.ravel() if self.mask is None else result[self.mask]

    def chunks(self, length: int) -> Iterator["Steps"]:
        """Yields the steps in parts of at most `length` along the time axis."""
        for start in range(0, self.shape[0], length):
            own = jax.tree.map(lambda x, start=start: x[start : start + length], self[2:])
            yield Steps((min(length, self.shape[0] - start), *self.shape[1:]), self.envs, *own)


class StepReader:
    """Turns the arguments of `Replay.add` and `Replay.extend` into `Steps`."""

    def __init__(self, spec: Transition, shapes: Buffer) -> None:
        self._spec, self._shapes, self._num_envs = spec, shapes, shapes.num_envs
        self._all_envs = 0 if self._num_envs is None else np.arange(self._num_envs)
        self._checkers: dict[tuple[int | None, bool], HostChecker] = {}

    def read(self, steps: Any, envs: Any, mask: Any, priority: Any, has_time_axis: bool) -> Steps:
        envs, count = self._check_envs(envs)
        if has_time_axis and isinstance(steps, Staged):
            steps, mask = steps.unpack(count, mask)
        reject_staged(steps)
        if (checker := self._checkers.get((count, has_time_axis))) is None:
            full = StepChecker(self._spec, count, True, has_time_axis)
            checker = self._checkers[count, has_time_axis] = HostChecker(full, self._spec, to_host)
        leaves, mask, shape = (checker.check_fully if has_time_axis else checker.check)(steps, mask)
        if priority is not None:
            each = "step" if has_time_axis else "environment"
            priority = check_priorities(self._shapes, to_host(priority), shape, each)
        return Steps(shape, envs, leaves, mask, priority)

    def _check_envs(self, envs: Any) -> tuple[Any, int | None]:
        """Returns the environments' numbers, and the length of their axis or None for no axis."""
        if envs is None:
            return self._all_envs, self._num_envs
        if self._num_envs is None:
            raise ValueError(
                "envs was given, but this Replay was made without num_envs. Pass num_envs to "
                "Replay, with the total number of environments of all actors."
            )
        if type(envs) is int and 0 <= envs < self._num_envs:
            return envs, None
        numbers = np.array(envs if type(envs) in (list, range) else arrays.as_array("envs", envs))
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
        return numbers, len(listed) if numbers.ndim else None
