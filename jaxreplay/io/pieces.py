"""The pieces of a saved value that this process's devices hold, and agreeing with the others."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxreplay.io.description import Saved, per_stream


def is_shared(value: Saved) -> bool:
    """Whether other processes hold parts of it."""
    return not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(value))


def local_pieces(value: Saved, with_replicas: bool) -> list[tuple[range, Any]]:
    """Each device's streams, and the piece that holds them.

    Unless all leaves are cut alike along their first axis, the whole is one piece.
    """
    probe, (leaves, structure) = per_stream(value), jax.tree.flatten(value)
    if not all(_is_cut_like(leaf, probe) for leaf in leaves) or len(probe.sharding.device_set) == 1:
        if is_shared(value):
            raise ValueError(
                "Across processes, all leaves must be sharded alike on their first axis."
            )
        return [(range(probe.size), value)]
    pieces, inner = [], math.prod(probe.shape[1:])
    by_device = [{shard.device: shard.data for shard in leaf.addressable_shards} for leaf in leaves]
    for shard in probe.addressable_shards:
        if with_replicas or shard.replica_id == 0:
            first = inner * (shard.index[0].start or 0) if probe.ndim else 0
            piece = jax.tree.unflatten(structure, [each[shard.device] for each in by_device])
            pieces.append((range(first, first + shard.data.size), piece))
    return pieces


def assemble(shapes: Any, pieces: list[Any]) -> Any:
    """The inverse of `local_pieces`, with replicas. `shapes` has the shardings."""
    return jax.tree.map(
        lambda like, *own: jax.make_array_from_single_device_arrays(
            like.shape, like.sharding, [*own]
        ),
        shapes,
        *pieces,
    )


def together(step: Callable[[], str | None], shared: bool, only_first: bool = False) -> list[str]:
    """Runs a step, waits for the other processes', and fails on all if it failed on any.

    Returns the short text that the step returned on each process.
    """
    if not shared:
        return [step() or ""]
    text, error = "", None
    try:
        if not only_first or jax.process_index() == 0:
            text = step() or ""
    except Exception as caught:  # the others must not be left waiting
        error = caught
    # A flag and the text, padded, since every process must send the same number of bytes.
    message = np.frombuffer(bytes([error is not None]) + text.encode().ljust(63), np.uint8)
    messages = multihost_utils.process_allgather(message)
    if error is not None:
        raise error
    if failed := np.flatnonzero(messages[:, 0]).tolist():
        raise OSError(f"Process {failed[0]} failed at this checkpoint; its own error says why.")
    return [row[1:].tobytes().decode().strip() for row in messages]


def _is_cut_like(leaf: Any, probe: Any) -> bool:
    if not isinstance(leaf, jax.Array) or not isinstance(probe, jax.Array):
        return False
    only_first_axis = leaf.sharding.shard_shape(leaf.shape)[1:] == leaf.shape[1:]
    return only_first_axis and (not leaf.size or _shares(leaf) == _shares(probe))


def _shares(leaf: jax.Array) -> dict[Any, tuple[int, int]]:
    """For each device: which of how many equal parts of the first axis it holds."""
    rows, whole = (*leaf.sharding.shard_shape(leaf.shape), 1)[0], (*leaf.shape, 1)[0]
    return {
        device: (((index[0].start or 0) if index else 0) // rows, whole // rows)
        for device, index in leaf.sharding.devices_indices_map(leaf.shape).items()
    }
