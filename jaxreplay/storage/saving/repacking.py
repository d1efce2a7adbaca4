"""Restores a Flax or Orbax checkpoint that was saved on another platform or by an older release.

Such a checkpoint's arrays can have different shapes from those that the buffer needs. They are
converted with NumPy on the host, because in their saved shapes they may not fit on a TPU.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.checks.keys import keys_from_data
from jaxreplay.checks.paths import names_of
from jaxreplay.checks.raw_state import look_up, look_up_array
from jaxreplay.checks.scalars import is_key
from jaxreplay.storage.layout import fingerprint
from jaxreplay.storage.layout.packing import LANES, Flat, Grouped, Natural, Padded
from jaxreplay.storage.metadata import Metadata
from jaxreplay.storage.parts.columns import Columns
from jaxreplay.storage.parts.tree import SumTree, Tree
from jaxreplay.storage.saving.widening import find_widening
from jaxreplay.storage.store import Store


def has_layout_of(state: Mapping[str, Any], like: Store) -> bool:
    """Returns whether the saved `state` arranges its arrays exactly as the buffer `like` does."""
    return [*state.get("_layout", ())] == [*like._layout]


def from_raw_state(state: Mapping[str, Any], like: Store) -> Any:
    """Returns a buffer or ring with the array shapes of `like` and the data of the saved `state`.

    Raises `ValueError` if the saved buffer and `like` were created with different arguments. The
    message starts in lower case because `jaxreplay.upgrade` puts its own text in front.
    """
    saved, expected = fingerprint.read(look_up(state, ("_layout",))), fingerprint.read(like._layout)
    widening = None if saved == expected else find_widening(state, like)
    for what in saved:
        if saved[what] != expected[what] and not widening:
            raise ValueError(
                f"in the saved state, {what} is {saved[what]}, and not {expected[what]}. Restore "
                f"the state into a buffer or ring that was created with the same arguments, so "
                f"that its _layout matches."
            )
    look_up_array(state, ("_streams", "size"), like._streams.size)  # raises if the vmap axes differ
    num_envs = like._streams.num_envs
    unpack = functools.partial(_unpack, vmapped=Metadata(like).vmapped_shape, num_envs=num_envs)

    def repack(path: tuple[str, ...], packing: Natural, array: Any, saved: Any) -> Any:
        spec, slots = packing.spec, packing.slots
        if widening and path[0] == "_observations":
            values = widening.observations(unpack(saved, spec, slots - widening.extra))
        elif widening and path[-1] == "words":
            values = widening.headers(unpack(saved, spec, slots))
        elif (saved.shape, saved.dtype) == (array.shape, array.dtype):
            return saved
        else:
            values = unpack(saved, spec, slots)
        return _pack(values, packing, array)

    def restore(keys: Any, part: Any) -> Any:
        path = names_of(keys)
        if isinstance(part, Columns):
            arrays = jax.tree_util.tree_map_with_path(
                lambda keys, _: look_up(state, (*path, "items", *names_of(keys))), part.items
            )
            return part.replace(items=part.map(functools.partial(repack, path), arrays))
        if isinstance(part, Tree):
            leaves = ("levels", "0") if look_up(state, path).get("levels") else ("top",)
            return _rebuild_tree(
                part, look_up(state, path + leaves), like._streams.capacity_per_env
            )
        # Two kinds of array hold no user data, so they are recreated and not loaded. The array
        # under `_layout` is always zeros, and `names` just numbers the environments.
        if path[0] == "_layout":
            return np.zeros(part.shape, part.dtype)
        if path[-2:] in [("_streams", "names"), ("streams", "names")]:
            return np.broadcast_to(np.arange(num_envs, dtype=part.dtype), part.shape)
        return look_up_array(state, path, part)

    return jax.tree_util.tree_map_with_path(
        restore, like, is_leaf=lambda x: isinstance(x, Columns | Tree)
    )


def _unpack(
    saved: Any, spec: jax.ShapeDtypeStruct, slots: int, vmapped: tuple[int, ...], num_envs: int
) -> np.ndarray:
    """Returns the values in the array `saved` from a checkpoint, as `[envs, slots, width]`.

    How `saved` arranges them, for example padded for a TPU, is inferred from its shape and dtype.
    """
    flat, kinds = Flat(spec, slots), (Natural, Padded, Flat, Grouped)
    shapes = {kind: (*vmapped, *kind(spec, slots).shape(num_envs)) for kind in kinds}
    dtype, width = flat.element_spec.dtype, flat.width
    if saved.shape not in shapes.values() or saved.dtype not in (spec.dtype, dtype):
        raise ValueError(
            f"a saved array has dtype {saved.dtype} and shape {saved.shape}, which matches no "
            f"layout for items of dtype {spec.dtype} and shape {spec.shape}. Check that the state "
            f"was saved from a buffer or ring that was created with the same arguments."
        )
    values: Any = np.asarray(jax.random.key_data(saved) if is_key(saved.dtype) else saved)
    is_integer = jnp.issubdtype(values.dtype, jnp.integer)
    values = values.astype(dtype, copy=False) if is_integer else values.view(dtype)
    if saved.shape == shapes[Padded]:
        values = values[..., :width]
    envs = math.prod(vmapped) * num_envs
    return values.reshape(envs, -1)[:, : slots * width].reshape(envs, slots, width)


def _pack(values: np.ndarray, packing: Natural, like: Any) -> Any:
    """Arranges the result of `_unpack` as `packing` describes, in the shape of the array `like`."""
    if is_key(like.dtype):
        return keys_from_data(values.reshape(*like.shape, -1), like.dtype)
    if isinstance(packing, Padded):
        values = np.pad(values, [(0, 0), (0, 0), (0, packing.padding)])
    elif isinstance(packing, Grouped):
        values = np.pad(values, [(0, 0), (0, -packing.slots % LANES), (0, 0)])
    return values.reshape(like.shape)


def _rebuild_tree(like: Tree, leaves: Any, capacity_per_env: int) -> Tree:
    """Returns a tree with the type and shape of `like`, computed from the saved `leaves`.

    Only each environment's first `capacity_per_env` leaves are used, since the rest are padding.
    """
    arrays, structure = jax.tree.flatten(like)
    envs = math.prod(arrays[0].shape) // like.leaves_per_env
    nodes = np.asarray(leaves).reshape(envs, -1)[:, :capacity_per_env]
    padding = [(0, 0), (0, like.leaves_per_env - capacity_per_env)]
    levels = [np.pad(nodes, padding, constant_values=like.EMPTY)]
    # `accumulate` adds children from left to right, as the buffer's own updates do, so the rounding
    # is identical. `sum` may use another order.
    combine = np.add if isinstance(like, SumTree) else np.minimum
    for _ in like.levels:
        levels.append(combine.accumulate(levels[-1].reshape(-1, like.fan_out), axis=1)[:, -1])
    shaped = [level.reshape(array.shape) for level, array in zip(levels, arrays, strict=True)]
    return jax.tree.unflatten(structure, shaped)
