"""Checks on the options that buffers and rings share."""

from typing import Any

from jaxreplay.checks import options
from jaxreplay.prioritized import Prioritized
from jaxreplay.storage.layout import leaves_for


def check_capacity(capacity: Any, num_envs: Any) -> tuple[int, int]:
    """Returns the number of environments, and the room that each has."""
    envs = 1 if num_envs is None else options.whole_number("num_envs", num_envs)
    return envs, -(-options.whole_number("capacity", capacity) // envs)


def check_prioritized(priority: Any, num_envs: int, length: int, fan_out: int) -> Prioritized:
    if not isinstance(priority, Prioritized):
        raise TypeError(
            f"priority must be a Prioritized, such as Prioritized(alpha=0.6), got {priority!r}."
        )
    if (leaves := leaves_for(length, fan_out)[0] * num_envs) > options.INT32_MAX:
        raise ValueError(
            f"capacity {length * num_envs:,} needs a priority tree of {leaves:,} leaves, and an "
            f"int32 index can address 2**31 - 1. Lower capacity."
        )
    return Prioritized(**{name: options.scalar(name, x) for name, x in vars(priority).items()})
