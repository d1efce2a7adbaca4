"""Taking a value out of a user's own checkpoint, whichever release or platform laid it out."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import flax.serialization
import jax
import numpy as np

from jaxreplay.io.description import check_saveable, stack_shape
from jaxreplay.records import PyTree
from jaxreplay.statistics.normalizer import Normalizer
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.layout import read_mark
from jaxreplay.storage.repacking import rebuild_tree, repack
from jaxreplay.storage.state import Buffer, Ring, Store
from jaxreplay.storage.tree import SumTree

Like = TypeVar("Like", Buffer, Ring, Normalizer)
_Path = tuple[str, ...]


def upgrade(state: Mapping[str, Any], *, like: Like) -> Like:
    """Returns the buffer, ring or normalizer in `state`, laid out as `like` is.

    Use it when Orbax refuses to restore one of another release or platform, with an error about
    `_layout`. Flax calls it for you, and `load` never needs it.

    Args:
        state: Its nested dict, from Orbax without a target or `flax.serialization.msgpack_restore`.
        like: One made as the saved one was, vmapped alike; or its shapes from `jax.eval_shape`.
            The result is on its devices, and holds nothing of its contents.

    Raises:
        ValueError: `state` is of another kind, capacity, example or options than `like`.

    Example:
        >>> from flax import serialization
        >>> data = serialization.to_bytes({"replay": jrp.add(jrp.init_ring(0, 4), 7)})
        >>> state = serialization.msgpack_restore(data)
        >>> jrp.peek(jrp.upgrade(state["replay"], like=jrp.init_ring(0, 4))).data.tolist()
        [7, 0, 0, 0]
    """
    check_saveable("like", like)
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a nested dict of arrays, got {type(state).__name__}.")
    restore: Any = _restore_store if isinstance(like, Store) else _restore_normalizer
    try:
        restored = restore(state, like)
    except ValueError as error:
        kind = type(like).__name__
        raise ValueError(f"jaxreplay.upgrade cannot make this state a {kind}: {error}") from None
    # Copied, so that donating the result leaves the user's state alone.
    return jax.device_put(restored, _shardings(like), may_alias=False)


def _restore_store(state: Mapping[str, Any], like: Any) -> Any:
    saved, expected = read_mark(_look_up(state, ("_layout",))), read_mark(like._layout)
    for what in saved:
        if saved[what] != expected[what]:
            raise ValueError(
                f"by its _layout, {what} is {saved[what]}, and not {expected[what]}. Restore it "
                f"into one that was made with the same arguments."
            )
    stack, num_envs = stack_shape(like), like._streams.num_envs

    def restore(keys: Any, part: Any) -> Any:
        path = _names(keys)
        if isinstance(part, Columns):
            arrays = _gather(state, (*path, "items"), part.items)
            convert = functools.partial(repack, stack=stack, num_envs=num_envs)
            return part.replace(items=part.map(convert, arrays))
        if isinstance(part, SumTree):
            lowest = ("levels", "0") if _look_up(state, path).get("levels") else ("top",)
            return rebuild_tree(part, _look_up(state, path + lowest), like._streams.length)
        # These two describe `like`, and not the contents.
        if path[0] == "_layout":
            return np.zeros(part.shape, part.dtype)
        if path[-2:] in [("_streams", "names"), ("streams", "names")]:
            return np.broadcast_to(np.arange(num_envs, dtype=part.dtype), part.shape)
        return _same_form(state, path, part)

    _same_form(state, ("_streams", "size"), like._streams.size)  # which shows the vmapped shape
    return jax.tree.map_with_path(restore, like, is_leaf=lambda x: isinstance(x, Columns | SumTree))


def _restore_normalizer(state: Mapping[str, Any], like: Normalizer) -> Normalizer:
    restored = jax.tree.map_with_path(lambda keys, x: _same_form(state, _names(keys), x), like)
    if len(jax.tree.leaves(state)) > len(jax.tree.leaves(like)):
        raise ValueError("its example has more leaves than like's.")
    return restored


def _names(keys: Any) -> _Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _gather(state: Mapping[str, Any], path: _Path, like: PyTree) -> PyTree:
    return jax.tree.map_with_path(lambda keys, _: _look_up(state, path + _names(keys)), like)


def _look_up(state: Any, path: _Path) -> Any:
    """Flax turns a list into a dict, and Orbax keeps it."""
    for depth, name in enumerate(path):
        state = dict(enumerate(state)) if isinstance(state, list | tuple) else state
        entries = {str(key): x for key, x in state.items()} if isinstance(state, Mapping) else {}
        if name not in entries:
            hint = "" if depth else " Pass the entry of your checkpoint that holds it."
            raise ValueError(f"it has no {'/'.join(path[: depth + 1])}, only {[*entries]}.{hint}")
        state = entries[name]
    return state


def _same_form(state: Mapping[str, Any], path: _Path, like: Any) -> Any:
    array = _look_up(state, path)
    came = np.shape(array), getattr(array, "dtype", type(array).__name__)
    if came != (like.shape, like.dtype):
        raise ValueError(
            f"{'/'.join(path)} is {came[1]} of shape {came[0]}, expected {like.dtype} of shape "
            f"{like.shape}."
        )
    return array


def _shardings(like: Any) -> PyTree:
    if isinstance(like, Buffer | Ring) and like._shards and not stack_shape(like):
        return like._shards.sharding(0)  # which `jax.eval_shape` leaves out of its shapes
    return jax.tree.map(
        lambda x: getattr(x, "sharding", None) if getattr(x, "committed", True) else None, like
    )


def _parts(store: Store) -> dict[str, Any]:
    fields = (x for x in dataclasses.fields(store) if x.metadata.get("pytree_node", True))
    return {field.name: getattr(store, field.name) for field in fields}


def _from_flax(like: Any, state: dict[str, Any]) -> Any:
    """Takes the place of Flax's own restoring, which would refuse another layout."""
    if [*state.get("_layout", ())] != [*like._layout]:
        return upgrade(state, like=like)
    return like.replace(**flax.serialization.from_state_dict(_parts(like), state))


def _to_flax(store: Store) -> dict[str, Any]:
    return flax.serialization.to_state_dict(_parts(store))


for _kind in (Buffer, Ring):
    flax.serialization.register_serialization_state(_kind, _to_flax, _from_flax, override=True)
