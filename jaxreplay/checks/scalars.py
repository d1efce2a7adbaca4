"""Validates scalar arguments, such as sizes, booleans, coefficients and PRNG keys."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import Shape

INT32_MAX = 2**31 - 1
_MAX_ENVS = 2**24


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def whole_number(name: str, value: Any, minimum: int | None = 1) -> int:
    """Returns a static whole number of at least `minimum` as an int. `1e6` is accepted."""
    if type(value) is not int:
        if is_traced(value):
            raise TypeError(
                f"{name} fixes a shape, so it cannot be traced. Pass a Python int: close over it, "
                f"or list it in jax.jit's static_argnames."
            )
        if isinstance(value, np.ndarray | jax.Array) and value.shape == ():
            value = np.asarray(value)[()]
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or float(value) % 1 != 0:
            raise TypeError(f"{name} must be a whole number, got {value!r}.")
        value = math.floor(value)
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return value


def num_envs(value: Any) -> int | None:
    if value is not None and (value := whole_number("num_envs", value)) > _MAX_ENVS:
        raise ValueError(f"num_envs is {value:,}, which is past the limit of 2**24 environments.")
    return value


def counter(name: str, value: Any, minimum: int = 0) -> Any:
    """Validates an integer that may be traced, and clips it to the range of int32."""
    if not is_traced(value):
        return min(whole_number(name, value, minimum), INT32_MAX)
    if value.shape != () or not jnp.issubdtype(value.dtype, jnp.integer):
        hint = " Round it, and convert it with .astype(int)." * (value.shape == ())
        raise TypeError(
            f"{name} must be one integer, got {value.dtype} of shape {value.shape}.{hint}"
        )
    return saturated(value)


def saturated(integers: Any) -> Any:
    """Converts integers to int32, and clips those that do not fit instead of overflowing.

    The lower limit is -(2**31 - 1) and not -2**31, because negating -2**31 would overflow int32.
    """
    limits = jnp.iinfo(integers.dtype)
    bounds = max(limits.min, -INT32_MAX), min(limits.max, INT32_MAX)
    return integers.clip(*np.array(bounds, integers.dtype)).astype(np.int32)


def horizon(n_step: Any, max_n_step: Any) -> tuple[int, Any]:
    """Returns the static number of steps to read, and the number to sum or None for all."""
    if max_n_step is None:
        if is_traced(n_step):
            raise TypeError(
                "n_step fixes a shape, so it cannot be traced. Pass a Python int, or give its "
                "largest value as max_n_step."
            )
        return whole_number("n_step", n_step), None
    most, n_step = whole_number("max_n_step", max_n_step), counter("n_step", n_step, minimum=1)
    if not is_traced(n_step) and n_step > most:
        raise ValueError(f"n_step is {n_step}, but max_n_step is {most}. Raise max_n_step.")
    return most, n_step


def batch_shape(batch_size: Any) -> Shape:
    sizes = batch_size if isinstance(batch_size, tuple | list) else (batch_size,)
    shape = tuple(whole_number("batch_size", size) for size in sizes)
    if math.prod(shape) > INT32_MAX:
        raise ValueError(f"batch_size {shape} is past the limit of 2**31 - 1 rows.")
    return shape


def last_axis(shape: Shape) -> int:
    return shape[-1] if shape else 1


def instance(name: str, value: Any, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, such as {example}, got {value!r}.")


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a Python True or False, got {value!r}.")
    return bool(value)


def scalar(name: str, value: Any, maximum: float = math.inf) -> Any:
    """Validates a finite number in `[0, maximum]`. Of a traced one, only the type is checked."""
    if not isinstance(value, float | int):
        if not isinstance(value, np.ndarray | np.generic | jax.Array) or not is_real(value.dtype):
            raise TypeError(f"{name} must be a real number, got {value!r}.")
        if value.shape != ():
            raise ValueError(
                f"{name} must be a scalar, got shape {value.shape}. Use jax.vmap for a sweep."
            )
        if is_traced(value):
            return value
    number = float(value)
    if not (0 <= number <= maximum and math.isfinite(number)):
        bounds = "finite and at least 0" if maximum == math.inf else f"between 0 and {maximum:g}"
        raise ValueError(f"{name} must be {bounds}, got {number}.")
    return number


@functools.cache
def is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


@functools.cache
def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def prng_key(key: Any, name: str = "key") -> Any:
    """Returns `key` after checking that it is one key from `jax.random.key` or `PRNGKey`."""
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and is_key(dtype)
    if not typed and (dtype != np.uint32 or key.ndim == 0):
        raise TypeError(f"{name} must be a PRNG key such as jax.random.key(0), got {key!r}.")
    if key.ndim != (0 if typed else 1):
        raise ValueError(
            f"{name} must be a single PRNG key, got shape {key.shape}. Use jax.vmap for several."
        )
    return key


def generator_name(dtype: Any) -> str:
    """Returns the name of a key dtype's random generator, such as "threefry2x32"."""
    name = str(_generator(dtype))
    # Some versions of JAX give a short name such as "fry", which `jax.random.key(impl=...)` does
    # not accept. Replace it with the full name.
    return {"fry": "threefry2x32", "urbg": "unsafe_rbg"}.get(name, name)


def keys_from_data(data: Any, dtype: Any) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=_generator(dtype))


def _generator(dtype: Any) -> Any:
    return jax.random.key_impl(jnp.zeros((), dtype))
