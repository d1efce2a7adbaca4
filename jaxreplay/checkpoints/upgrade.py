"""`upgrade`, which restores a buffer from the raw arrays in a user's Orbax or Flax checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import flax.serialization
import jax

from jaxreplay.algorithms.normalize import Normalizer
from jaxreplay.aliases import FlashbaxState, PyTree
from jaxreplay.checkpoints.arguments import check_saveable, sharding_of
from jaxreplay.checks.pytrees import names_of
from jaxreplay.core.validate import is_flashbax_state
from jaxreplay.migrations.raw_arrays import from_raw_state, look_up_array
from jaxreplay.storage.store import Buffer, Pool, Ring, Store
from jaxreplay.xla.sharding import is_pinned
from jaxreplay.xla.versions import copy_to

Like = TypeVar("Like", bound=Buffer | Ring | Pool | Normalizer | FlashbaxState)


def upgrade(state: Mapping[str, Any], *, like: Like) -> Like:
    """Rebuilds a buffer, ring, pool or normalizer from raw arrays in an Orbax or Flax checkpoint.

    The layout of a buffer's internal arrays depends on the jaxreplay release and on the platform
    (CPU, GPU or TPU). Orbax can restore a buffer directly only if the layout is unchanged, and
    otherwise raises an error about `_layout`. In that case, restore the checkpoint without a
    target, and pass the buffer's part of the result to `upgrade`.

    `flax.serialization` calls `upgrade` for you. A checkpoint that `save` wrote never needs it.

    Args:
        state: The saved buffer as a nested dict of arrays. Orbax returns such a dict when you
            restore without a target, and so does `flax.serialization.msgpack_restore`.
        like: An object that was created with the same arguments as the saved one, and under the
            same `vmap`s, or its shapes from `jax.eval_shape`. Its contents are ignored. `like` may
            also be a state of the drop-in for flashbax. In that case, `state` may come from any
            release of the drop-in, or from flashbax itself.

    Returns:
        An object with the contents of `state`, and with the type, layout and devices of `like`.

    Raises:
        ValueError: `state` and `like` differ in their kind, capacity, example or options. If the
            saved `min_episode_length` is 16, however, `like` may have a smaller one.

    Example:
        >>> from flax import serialization
        >>> data = serialization.to_bytes({"replay": jrp.add(jrp.init_ring(0, 4), 7)})
        >>> state = serialization.msgpack_restore(data)
        >>> jrp.peek(jrp.upgrade(state["replay"], like=jrp.init_ring(0, 4))).data.tolist()
        [7, 0, 0, 0]
    """
    if is_flashbax_state(like):
        from jaxreplay.compat.flashbax import _state

        restore: Any = _state.restore
    else:
        check_saveable("like", like)
        restore = from_raw_state if isinstance(like, Store) else _restore_normalizer
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a nested dict of arrays, got {type(state).__name__}.")
    try:
        restored = restore(state, like)
    except ValueError as error:
        kind = type(like).__name__
        raise ValueError(
            f"jaxreplay.upgrade cannot convert this state to a {kind}: {error}"
        ) from None
    # Copy the arrays, so that the result shares no memory with `state`. Otherwise, donating the
    # result to a jitted function would also delete the caller's arrays in `state`.
    return copy_to(restored, sharding_of(like) or _shardings(like))


def _restore_normalizer(state: Mapping[str, Any], like: Normalizer) -> Normalizer:
    restored = jax.tree_util.tree_map_with_path(
        lambda keys, x: look_up_array(state, names_of(keys), x), like
    )
    if len(jax.tree.leaves(state)) > len(jax.tree.leaves(like)):
        raise ValueError(
            "the saved normalizer has more leaves than like. Create like from the example that the "
            "saved normalizer was created from."
        )
    return restored


def _shardings(like: Any) -> PyTree:
    """Returns the sharding of each leaf of `like`, for placing the restored arrays.

    An array that was never explicitly put on a device gives None, which leaves the choice to JAX.
    """

    def sharding(leaf: Any) -> Any:
        is_placed = isinstance(leaf, jax.ShapeDtypeStruct) or is_pinned(leaf)
        return leaf.sharding if is_placed else None

    return jax.tree.map(sharding, like)


def _array_fields(store: Store) -> dict[str, Any]:
    fields = (x for x in dataclasses.fields(store) if x.metadata.get("pytree_node", True))
    return {field.name: getattr(store, field.name) for field in fields}


def _from_flax(like: Any, state: dict[str, Any]) -> Any:
    """Restores a buffer or ring when `flax.serialization` loads a checkpoint that contains one.

    Another jaxreplay release or platform may have arranged the buffer's internal arrays
    differently. Flax's default would raise in that case, so this function converts the arrays with
    `upgrade`.
    """
    if [*state.get("_layout", ())] != [*like._layout]:
        return upgrade(state, like=like)
    return like.replace(**flax.serialization.from_state_dict(_array_fields(like), state))


def _to_flax(store: Store) -> dict[str, Any]:
    return flax.serialization.to_state_dict(_array_fields(store))


for _kind in (Buffer, Ring, Pool):
    flax.serialization.register_serialization_state(_kind, _to_flax, _from_flax, override=True)
