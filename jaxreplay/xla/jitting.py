"""A `jax.jit` for the package's own functions that also works under `jax.disable_jit()`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Result = TypeVar("Result")


def jit(
    *static: str, donate: bool = False
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Returns a decorator that jits a function, with the arguments `static` static.

    Unlike `jax.jit`, it converts Python numbers and NumPy arrays to JAX arrays even under
    `jax.disable_jit()`. `donate` donates the first argument.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def with_arrays(*args: Any, **kwargs: Any) -> Result:
            bound = signature.bind(*args, **kwargs)
            for name in bound.arguments.keys() - static:
                bound.arguments[name] = jax.tree.map(_as_jax_array, bound.arguments[name])
            return function(*bound.args, **bound.kwargs)

        return jax.jit(with_arrays, static_argnames=static, donate_argnums=(0,) * donate)

    return decorate


def _as_jax_array(leaf: Any) -> jax.Array:
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)


def jit_both_ways(function: Callable[..., Any], static: tuple[str, ...]) -> dict[bool, Any]:
    """Returns `function` jitted without and with donation, under the keys False and True."""
    return {donate: jit(*static, donate=donate)(function) for donate in (False, True)}
