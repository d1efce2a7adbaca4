"""Replacements for the helper functions in `flashbax.utils`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree, Shape


def get_tree_shape_prefix(tree: PyTree, n_axes: int = 1) -> Shape:
    """Returns the lengths of the first `n_axes` axes, which all arrays in `tree` must share.

    Raises:
        AssertionError: The arrays differ in those axes. flashbax raises the same type of error.

    Example:
        >>> from jaxreplay.compat.flashbax import utils
        >>> utils.get_tree_shape_prefix({"obs": jnp.zeros((2, 8, 3)), "r": jnp.zeros((2, 8))}, 2)
        (2, 8)
    """
    prefixes = {jnp.shape(leaf)[:n_axes] for leaf in jax.tree.leaves(tree)}
    if len(prefixes) != 1:
        shapes = jax.tree.map(jnp.shape, tree)
        raise AssertionError(f"All leaves must share their first {n_axes} axes, got {shapes}.")
    return prefixes.pop()


def get_timestep_count(buffer_state: Any) -> jax.Array:
    """Returns the number of steps that a buffer stores, summed over all environments.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> buffer = fbx.make_flat_buffer(8, 1, 1, add_batch_size=2)
        >>> int(fbx.utils.get_timestep_count(buffer.add(buffer.init(0), jnp.array([5, 6]))))
        2
    """
    # A state made under `vmap` has extra leading axes, which are the axes of `is_full`.
    axes = jnp.ndim(buffer_state.is_full) + 2
    rows, max_length = get_tree_shape_prefix(buffer_state.experience, axes)[-2:]
    return rows * jnp.where(buffer_state.is_full, max_length, buffer_state.current_index)


def get_max_index(buffer_state: Any) -> int:
    """Returns the number of steps that a buffer can store for each environment.

    Example:
        >>> from jaxreplay.compat import flashbax as fbx
        >>> fbx.utils.get_max_index(fbx.make_flat_buffer(8, 1, 1, add_batch_size=2).init(0))
        4
    """
    return get_tree_shape_prefix(buffer_state.experience, 2)[1]


def add_dim_to_args(
    func: Callable[..., Any],
    axis: int = 1,
    starting_arg_index: int | None = 1,
    ending_arg_index: int | None = None,
    kwargs_on_device_keys: Container[str] | None = None,
) -> Callable[..., Any]:
    """Wraps `func` so that some of its arguments get a new axis of length 1 before each call.

    An argument may be a pytree, in which case each of its arrays gets the new axis.

    Args:
        func: The function to wrap.
        axis: Where the new axis is inserted in positional arguments. In keyword arguments it is
            always inserted at position 1, as in flashbax.
        starting_arg_index: The positional arguments `args[starting_arg_index:ending_arg_index]` get
            the new axis.
        ending_arg_index: The end of that slice. None includes all the remaining arguments.
        kwargs_on_device_keys: The names of the keyword arguments that get the new axis. None means
            all of them.

    Example:
        >>> from jaxreplay.compat.flashbax import utils
        >>> utils.add_dim_to_args(lambda state, batch: batch.shape)(None, jnp.zeros((2, 3)))
        (2, 1, 3)
    """

    def expanded(tree: PyTree, axis: int) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axis), tree)

    @functools.wraps(func)
    def with_axes(*args: Any, **kwargs: Any) -> Any:
        chosen = range(len(args))[starting_arg_index:ending_arg_index]
        names = kwargs if kwargs_on_device_keys is None else kwargs_on_device_keys
        return func(
            *(expanded(x, axis) if number in chosen else x for number, x in enumerate(args)),
            **{name: expanded(x, 1) if name in names else x for name, x in kwargs.items()},
        )

    return with_axes
