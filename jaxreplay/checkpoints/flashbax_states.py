"""Saves and loads the states of the flashbax drop-in, which consist of plain arrays.

An array is written a slice at a time, so that memory never holds a second copy of it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.aliases import PyTree
from jaxreplay.checkpoints.arguments import Json, decode_spec, encode_spec
from jaxreplay.checkpoints.backends import DataFolder
from jaxreplay.checkpoints.compression import read_part
from jaxreplay.checkpoints.tables import DISAGREES
from jaxreplay.checks.arrays import describe as spec_of
from jaxreplay.checks.scalars import is_key, keys_from_data
from jaxreplay.compat.flashbax import _state
from jaxreplay.compat.flashbax._counts import COUNTS, first_counts
from jaxreplay.compat.flashbax._heap import (
    SumTreeState,
    WindowShape,
    depth_for,
    known_windows,
    with_windows,
)
from jaxreplay.compat.flashbax._state import checked
from jaxreplay.xla.jitting import jit


def describe(state: Any) -> Json:
    """Returns the shapes, dtypes and options of a flashbax state as JSON."""
    kind = _state.kind_of(state)
    if kind is None:
        raise TypeError(
            f"This {type(state).__name__} lacks some of the fields of a flashbax state. Pass the "
            f"whole state, as the buffer's init or add returned it."
        )
    checked(state, kind, stacks=True)
    example = encode_spec(spec_of("state", arrays_of(state)))
    description: Json = {
        "kind": "flashbax state",
        "stack": [*np.shape(state.is_full)],
        "options": {},
        "example": example,
    }
    if hasattr(state, "sum_tree_state"):
        description["options"] = {"capacity": state.sum_tree_state.capacity}
        description["windows"] = known_windows(state.sum_tree_state)
    return description


def read(data: DataFolder, saved: Json, like: Any, device: Any) -> Any:
    """Loads the state that the manifest `saved` describes, in the class of `like` if any."""
    spec = decode_spec(saved["example"]) if like is None else spec_of("like", arrays_of(like))
    shardings = _shardings(spec, device, is_stack=bool(saved["stack"]))
    leaves, tree = jax.tree.flatten(spec)
    triples = zip(leaves, saved["arrays"], shardings, strict=True)
    fields = jax.tree.unflatten(tree, [_read_array(data, *each) for each in triples])
    return _from_fields(fields, saved) if like is None else _state.from_dict(like, fields)


def arrays_of(state: Any) -> dict[str, Any]:
    """Returns the state's arrays as a nested dict, in the form in which they are saved.

    jaxreplay's flashbax states have one extra array of counters, which the real flashbax's states
    lack. If that array is missing, zeros are filled in. A checkpoint saved from one kind of state
    can then be loaded into the other kind.
    """
    fields = _state.to_dict(state)
    return fields if COUNTS in fields else fields | {COUNTS: first_counts(fields)}


def _from_fields(fields: dict[str, Any], saved: Json) -> Any:
    """Builds a flashbax state from a dict of its loaded arrays, when `load` was given no `like`."""
    kind = _state.kind_of(fields)
    if kind is None or fields.keys() != {*kind.__dataclass_fields__, COUNTS}:
        raise ValueError(
            "the checkpoint holds a subclass of a flashbax state, which load cannot rebuild by "
            "itself. Pass like= with a state that was created in the same way as the saved one."
        )
    if "sum_tree_state" in fields:
        capacity = saved["options"]["capacity"]
        tree = SumTreeState(
            **fields["sum_tree_state"], tree_depth=depth_for(capacity), capacity=capacity
        )
        windows = saved.get("windows")
        fields = fields | {"sum_tree_state": with_windows(tree, windows and WindowShape(*windows))}
    return kind(fields)


def _shardings(spec: PyTree, device: Any, is_stack: bool) -> list[Any]:
    """Returns each array's sharding. Of a single state, a sharding divides only `experience`."""
    if isinstance(device, jax.Device):
        device = jax.sharding.SingleDeviceSharding(device)
    if not isinstance(device, NamedSharding) or is_stack:
        return [device] * len(jax.tree.leaves(spec))
    repeated = NamedSharding(device.mesh, PartitionSpec())
    paths = [path for path, _ in jax.tree_util.tree_leaves_with_path(spec)]
    return [device if path[0].key == "experience" else repeated for path in paths]


def _read_array(data: DataFolder, spec: Any, entries: list[Json], sharding: Any) -> jax.Array:
    """Loads an array like `spec` from `entries`, which are slices along its longest axis."""
    if is_key(spec.dtype):
        words = _read_array(data, jax.eval_shape(jax.random.key_data, spec), entries, sharding)
        return keys_from_data(words, spec.dtype)
    shape = spec.shape or (1,)
    axis, start = shape.index(max(shape)), 0
    array = jnp.zeros(shape, spec.dtype, device=sharding)
    for entry in entries:
        values = read_part(data, entry)["values"]
        expected = (*shape[:axis], values.shape[axis], *shape[axis + 1 :])
        if (values.shape, values.dtype) != (expected, spec.dtype):
            raise ValueError(f"{DISAGREES} the part {entry['name']} does not fit into a {spec}.")
        # Wait until this slice is written before reading the next one from disk. JAX runs
        # asynchronously, so otherwise many slices could pile up in memory.
        array = _with_part(array, values, start, axis).block_until_ready()
        start += values.shape[axis]
    if start != shape[axis]:
        raise ValueError(f"{DISAGREES} some parts of a {spec} are missing.")
    return array if spec.shape else array[0]


@jit("axis", donate=True)
def _with_part(array: jax.Array, values: jax.Array, start: jax.Array, axis: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, values, start, axis)
