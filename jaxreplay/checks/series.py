"""Validates and casts the `[time, ...]` arrays that estimators such as `compute_gae` take."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import AnyArray, Shape
from jaxreplay.checks import arrays


def check_alike(reward: Any, **others: Any) -> dict[str, AnyArray]:
    """Returns the arguments by name, after checking that they have the shape of `reward`."""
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
    """Returns flags of `shape` as booleans. Agents may share flags of shape `[time, num_envs]`."""
    flags = arrays.flags(name, value)
    _check_per_step(name, flags, shape, like)
    return flags


def optional_flags(name: str, value: Any, shape: Shape, like: str = "reward's") -> AnyArray | None:
    return None if value is None else check_flags(name, value, shape, like)


def optional_discount(value: Any, shape: Shape) -> AnyArray | None:
    """Validates a discount, which may be None, a scalar, or shaped as `check_flags` allows."""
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
    """Casts all the arrays to float32, or to float64 if any of them is float64."""
    wide = any(each.dtype == jnp.float64 for each in series)
    return [each.astype(jnp.float64 if wide else jnp.float32) for each in series]


def spread(flags: jax.Array | None, like: jax.Array, default: bool = False) -> jax.Array:
    """Broadcasts `flags` to `like` by adding axes at the end. None is filled with `default`."""
    if flags is None:
        return jnp.full(like.shape, default)
    return jax.lax.broadcast_in_dim(flags, like.shape, range(flags.ndim))


def floats(name: str, value: Any) -> AnyArray:
    """Returns `value` as an array of real numbers, with 64-bit integers converted to float32."""
    array = arrays.real_array(name, value)
    # Unless JAX's 64-bit mode is on, `jit` converts int64 to int32, and a large value would
    # overflow. Converting to float32 first only rounds such a value.
    return array.astype("float32") if array.dtype in ("int64", "uint64") else array
