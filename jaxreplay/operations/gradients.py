"""Raises an error when storing a value would silently lose its gradient.

Some floats are stored as raw bits in integer arrays, and JAX gives integers no gradient. A value
that is read back would then have a gradient of 0, and nothing would say why.
"""

from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxreplay.aliases import PyTree
from jaxreplay.checks.paths import names_of
from jaxreplay.checks.scalars import is_traced
from jaxreplay.storage import stored_dtype


class GradientGuard:
    """Raises TypeError if JAX differentiates an array that loses its gradient when it is stored.

    Call this object on the arrays that are about to be written.

    Args:
        name: What the error calls the written pytree, such as "transition".
        spec: The shapes and dtypes of the arrays that are written.
        in_header: The paths of the arrays, such as `("reward",)`, that the buffer keeps in the same
            integer array as each step's flags. `differentiable=True` stores those as floats.
    """

    def __init__(
        self, name: str, spec: PyTree, in_header: tuple[tuple[str, ...], ...] = ()
    ) -> None:
        self._messages = {}
        for number, (path, leaf) in enumerate(jax.tree_util.tree_leaves_with_path(spec)):
            if names_of(path) in in_header:
                remedy = "make the buffer with init(..., differentiable=True)"
            elif stored_dtype(leaf.dtype) != leaf.dtype:
                remedy = (
                    f"store it as float16 or float32 instead of {leaf.dtype}, which has no "
                    f"gradient even in a buffer with differentiable=True"
                )
            else:
                continue
            self._messages[number] = (
                f"No gradient can flow through the stored {name}{jax.tree_util.keystr(path)}. If "
                f"you need that gradient, {remedy}. Otherwise, apply jax.lax.stop_gradient to the "
                f"value before you store it."
            )

    def __call__(self, leaves: list[Any]) -> list[Any]:
        """Returns the arrays in `leaves` with the same values."""
        leaves = [*leaves]
        for number, message in self._messages.items():
            if is_traced(leaves[number]):
                leaves[number] = _forbid_gradient(leaves[number], message)
        return leaves


def _forbid_gradient(value: jax.Array, message: str) -> jax.Array:
    """Returns `value` through an identity function that raises when JAX differentiates it."""

    def check(values: tuple[jax.Array], tangents: tuple[Any]) -> tuple[jax.Array, Any]:
        if not isinstance(tangents[0], SymbolicZero) and tangents[0].dtype != jax.dtypes.float0:
            raise TypeError(message)
        return values[0], tangents[0]

    identity: Any = jax.custom_jvp(lambda value: value)
    identity.defjvp(check, symbolic_zeros=True)
    return identity(value)
