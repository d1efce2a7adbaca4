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
    """Returns a decorator that jits a function and always passes it JAX arrays.

    `jax.jit` converts Python numbers and NumPy arrays to JAX arrays, but not under
    `jax.disable_jit()`. This decorator converts them in both cases.

    Args:
        *static: The names of the static arguments, which are neither traced nor converted.
        donate: Whether the first argument is donated, which lets XLA reuse its memory for the
            result.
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
    """Returns two jitted versions of `function`, as the dict `{False: plain, True: donating}`.

    The donating version lets XLA reuse the first argument's memory for the result. A caller picks a
    version with its `donate` flag.
    """
    return {donate: jit(*static, donate=donate)(function) for donate in (False, True)}
