"""Helpers that make the public functions behave alike under every JAX transformation."""

from collections.abc import Callable
from typing import Any

import jax

from jaxreplay.checks import options
from jaxreplay.records import PyTree


def jit_write(write: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Compiles a write, adding the keyword `donate`, which gives up its first argument."""
    copying, donating = jax.jit(write, **settings), jax.jit(write, donate_argnums=0, **settings)

    def dispatch(*args: Any, donate: bool) -> Any:
        return (donating if options.switch("donate", donate) else copying)(*args)

    return dispatch


def vary_with(carry: PyTree, inputs: PyTree) -> PyTree:
    """Inside `shard_map`, marks a loop's carry as varying over every mesh axis its inputs do."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves((carry, inputs))))
    if not axes:
        return carry
    return jax.tree.map(
        lambda leaf: jax.lax.pcast(leaf, tuple(axes - _varying_axes(leaf)), to="varying"), carry
    )


def _varying_axes(array: jax.Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying
