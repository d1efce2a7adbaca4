"""Restores a Flax or Orbax checkpoint that was saved on another platform or by an older release.

Such a checkpoint's arrays can have different shapes from those that the buffer needs. They are
converted with NumPy on the host, because in their saved shapes they may not fit on a TPU.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.checks.pytrees import names_of
from jaxreplay.checks.scalars import is_key, keys_from_data
from jaxreplay.core.create import init
from jaxreplay.migrations.widening import Widening, extra_slots
from jaxreplay.storage import fingerprint
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.observations import USUAL_EPISODE_LENGTH, min_episode_length_for
from jaxreplay.storage.packing import LANES, Flat, Grouped, Natural, Padded
from jaxreplay.storage.priority_tree import SumTree, Tree
from jaxreplay.storage.store import Buffer, Store


def from_raw_state(state: Mapping[str, Any], like: Store) -> Any:
    """Returns a buffer or ring with the array shapes of `like` and the data of the saved `state`.

    Raises `ValueError` if the saved buffer and `like` were created with different arguments. The
    message starts in lower case because `jaxreplay.upgrade` puts its own text in front.
    """
    saved, expected = fingerprint.read(look_up(state, ("_layout",))), fingerprint.read(like._layout)
    widening = None if saved == expected else _find_widening(state, like)
    for what in saved:
        if saved[what] != expected[what] and not widening:
            raise ValueError(
                f"in the saved state, {what} is {saved[what]}, and not {expected[what]}. Restore "
                f"the state into a buffer or ring that was created with the same arguments, so "
                f"that its _layout matches."
            )
    look_up_array(state, ("_streams", "size"), like._streams.size)  # raises if the vmap axes differ
    num_envs = like._streams.num_envs
    unpack = functools.partial(_unpack, vmapped=like._vmapped_shape, num_envs=num_envs)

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
            return _rebuild_tree(part, look_up(state, path + leaves), like._capacity_per_env)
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


def _find_widening(state: Mapping[str, Any], like: Store) -> Widening | None:
    """Returns a `Widening` if `state` matches `like` except for a larger `min_episode_length`."""
    if not isinstance(like, Buffer):
        return None
    observations = like._observations
    # The saved value is not recorded. It is either the earlier default, or it follows from the
    # length of the saved arrays, unless they are packed for a TPU.
    lengths = [USUAL_EPISODE_LENGTH]
    for array in jax.tree.leaves(look_up(state, ("_observations", "frames", "items")))[:1]:
        slots = array.shape[len(like._vmapped_shape)] // like._streams.num_envs - 1
        readable = observations.readable + slots - observations.slots
        lengths.append(min_episode_length_for(like._capacity_per_env, readable))
    for length in filter(lambda length: extra_slots(like, length) > 0, lengths):
        make = functools.partial(init, like._spec, **like._options | {"min_episode_length": length})
        saved, earlier = look_up(state, ("_layout",)), jax.eval_shape(make)._layout
        if fingerprint.read(saved) == fingerprint.read(earlier):
            newest = look_up_array(
                state, ("_observations", "newest_slot"), observations.newest_slot
            )
            return Widening(extra_slots(like, length), np.asarray(newest).reshape(-1, 1))
    return None


def look_up(state: Any, path: tuple[str, ...]) -> Any:
    """Returns `state[path[0]][path[1]]...` from the nested dicts of a restored checkpoint."""
    for depth, name in enumerate(path):
        # Flax restores a list as a dict with the keys "0", "1", ..., while Orbax restores it as a
        # list. Convert both to a dict with string keys, so that the same `path` works for either.
        state = dict(enumerate(state)) if isinstance(state, list | tuple) else state
        entries = {str(key): x for key, x in state.items()} if isinstance(state, Mapping) else {}
        if name not in entries:
            hint = "" if depth else " Pass the entry of your checkpoint that contains it."
            raise ValueError(f"it has no {'/'.join(path[: depth + 1])}, only {[*entries]}.{hint}")
        state = entries[name]
    return state


def look_up_array(state: Any, path: tuple[str, ...], like: Any) -> Any:
    """Returns the array at `path`, after checking that it has the shape and dtype of `like`."""
    array = look_up(state, path)
    shape, dtype = np.shape(array), getattr(array, "dtype", type(array).__name__)
    if (shape, dtype) != (like.shape, like.dtype):
        raise ValueError(
            f"{'/'.join(path)} is {dtype} of shape {shape}, expected {like.dtype} of shape "
            f"{like.shape}."
        )
    return array
