"""Moving raw arrays from any layout into another.

It is done on the host, since an array in the wrong layout may not even fit on a TPU.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.checks.options import is_key
from jaxreplay.storage.packing import LANES, Flat, Grouped, Natural, Padded
from jaxreplay.storage.tree import SumTree


def repack(packing: Natural, like: Any, saved: Any, stack: tuple[int, ...], num_envs: int) -> Any:
    """Packs `saved` as `like` is packed. Its own packing shows in its shape and dtype."""
    if (saved.shape, saved.dtype) == (like.shape, like.dtype):
        return saved
    spec, slots = packing.spec, packing.slots
    flat = Flat(spec, slots)
    known = [
        (*stack, *kind(spec, slots).shape(num_envs)) for kind in (Natural, Padded, Flat, Grouped)
    ]
    if saved.shape not in known or saved.dtype not in (spec.dtype, flat.element_spec.dtype):
        raise ValueError(
            f"an array is {saved.dtype} of shape {saved.shape}, which is no layout of items of "
            f"{spec.dtype} and shape {spec.shape}."
        )
    envs, dtype, width = math.prod(stack) * num_envs, flat.element_spec.dtype, flat.width
    values: Any = np.asarray(jax.random.key_data(saved) if is_key(saved.dtype) else saved)
    is_integer = jnp.issubdtype(values.dtype, jnp.integer)
    values = values.astype(dtype, copy=False) if is_integer else values.view(dtype)
    if saved.shape == known[1]:
        values = values[..., :width]
    values = values.reshape(envs, -1)[:, : slots * width].reshape(envs, slots, width)

    if is_key(like.dtype):
        return jax.random.wrap_key_data(values.reshape(*like.shape, -1), dtype=like.dtype)
    if isinstance(packing, Padded):
        values = np.pad(values, [(0, 0), (0, 0), (0, packing.padding)])
    elif isinstance(packing, Grouped):
        values = np.pad(values, [(0, 0), (0, -slots % LANES), (0, 0)])
    return values.reshape(like.shape)


def rebuild_tree(like: SumTree, leaves: Any, length: int) -> SumTree:
    """A tree like `like`, over the first `length` of each environment's `leaves`."""
    arrays, structure = jax.tree.flatten(like)
    envs = math.prod(arrays[0].shape) // like.leaves_per_env
    nodes = np.asarray(leaves).reshape(envs, -1)[:, :length]
    levels = [np.pad(nodes, [(0, 0), (0, like.leaves_per_env - length)])]
    for _ in like.levels:
        # Summed one by one, as `running_sums` does, so that every bit is the same.
        levels.append(levels[-1].reshape(-1, like.fan_out).cumsum(axis=1)[:, -1])
    shaped = [level.reshape(array.shape) for level, array in zip(levels, arrays, strict=True)]
    return jax.tree.unflatten(structure, shaped)
