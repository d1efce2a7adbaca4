"""Checks and casts for the time-major arrays that the estimators take."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import AnyArray, Shape
from jaxreplay.checks import arrays


def check_alike(reward: Any, **others: Any) -> dict[str, AnyArray]:
    """Checks that `reward` is `[time, ...]` and that the others have its shape."""
    reward = floats("reward", reward)
    if reward.ndim == 0:
        raise ValueError("reward has shape (), expected [time, ...]. Add a leading time axis.")
    series = {"reward": reward} | {name: floats(name, value) for name, value in others.items()}
    for name, array in series.items():
        if array.shape != reward.shape:
            raise ValueError(
                f"{name} has shape {array.shape}, expected reward's {reward.shape}: one entry "
                f"for each step, with no trailing axis of size 1."
            )
    return series


def check_flags(name: str, value: Any, shape: Shape, like: str = "reward's") -> AnyArray:
    """Checks flags for rewards of `shape`. Agents that share an environment may share its flags."""
    flags = arrays.flags(name, value)
    _check_per_step(name, flags, shape, like)
    return flags


def optional_flags(name: str, value: Any, shape: Shape, like: str = "reward's") -> AnyArray | None:
    return None if value is None else check_flags(name, value, shape, like)


def optional_discount(value: Any, shape: Shape) -> AnyArray | None:
    """Checks the steps' own discounts: shaped as flags are, or one number for all steps."""
    if value is None:
        return None
    discount = floats("discount", value)
    if discount.ndim:
        _check_per_step("discount", discount, shape, "reward's")
    return discount


def _check_per_step(name: str, array: AnyArray, shape: Shape, like: str) -> None:
    if array.shape != shape[: max(array.ndim, 2)]:
        shared = f", or {shape[:2]} for all agents alike" if len(shape) > 2 else ""
        raise ValueError(f"{name} has shape {array.shape}, expected {like} {shape}{shared}.")


def widen(*series: jax.Array) -> list[jax.Array]:
    """Casts to one float type, float32 or wider."""
    wide = any(each.dtype == jnp.float64 for each in series)
    return [each.astype(jnp.float64 if wide else jnp.float32) for each in series]


def spread(flags: jax.Array | None, like: jax.Array, default: bool = False) -> jax.Array:
    """Gives checked flags or discounts the shape of `like`. None stands for `default`."""
    if flags is None:
        return jnp.full(like.shape, default)
    return jax.lax.broadcast_in_dim(flags, like.shape, range(flags.ndim))


def floats(name: str, value: Any) -> AnyArray:
    array = arrays.real_array(name, value)
    # jit would wrap a large int64 around on its way to int32.
    return array.astype("float32") if array.dtype in ("int64", "uint64") else array
