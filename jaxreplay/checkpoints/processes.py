"""Splits a sharded buffer into one piece per device, and synchronizes several processes."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax

from jaxreplay.checkpoints.arguments import Saved, per_env_array
from jaxreplay.xla import versions

_teams = itertools.count()
# How long a process waits for the others. JAX itself ends the program if one of them dies.
_PATIENCE_MS = 24 * 3600 * 1000


def spans_processes(value: Any) -> bool:
    """Returns whether some shards of `value` are on the devices of other processes."""
    return not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(value))


def local_pieces(value: Saved, with_replicas: bool) -> list[tuple[range, Any]]:
    """Returns `(envs, piece)` for each of this process's shards, or for all of `value`.

    `value` is split only if all its arrays are sharded alike along axis 0. Of several devices with
    the same environments, only one is listed, unless `with_replicas` is true.
    """
    per_env, (leaves, structure) = per_env_array(value), jax.tree.flatten(value)
    if (
        not all(_is_sharded_like(leaf, per_env) for leaf in leaves)
        or len(per_env.sharding.device_set) == 1
    ):
        if spans_processes(value):
            raise ValueError(
                "A buffer that spans several processes must have all its leaves sharded in the "
                "same way along their first axis. Create it with init(..., device=sharding)."
            )
        return [(range(per_env.size), value)]
    pieces, inner = [], math.prod(per_env.shape[1:])
    by_device = [{shard.device: shard.data for shard in leaf.addressable_shards} for leaf in leaves]
    for shard in per_env.addressable_shards:
        if with_replicas or shard.replica_id == 0:
            first = inner * (shard.index[0].start or 0) if per_env.ndim else 0
            piece = jax.tree.unflatten(structure, [each[shard.device] for each in by_device])
            pieces.append((range(first, first + shard.data.size), piece))
    return pieces


def assemble(shapes: Any, pieces: list[Any]) -> Any:
    """Undoes `local_pieces(..., with_replicas=True)`, without copying any data."""
    return jax.tree.map(
        lambda like, *shards: jax.make_array_from_single_device_arrays(
            like.shape, like.sharding, [*shards]
        ),
        shapes,
        *pieces,
    )


class Team:
    """The processes that take part in one save or load. They must all create it in the same order.

    They talk through JAX's key-value service and not through the devices. A background save that
    used the devices could interleave with the training step differently on each process, and hang.
    """

    def __init__(self, multiprocess: bool) -> None:
        self.is_first = not multiprocess or jax.process_index() == 0
        self._name = f"jaxreplay/{next(_teams)}" if multiprocess else None
        self._steps = itertools.count()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Waits at the end of the block for every process. If one of them raises, all do."""
        outcome = "failed"
        try:
            yield
            outcome = "done"
        finally:
            outcomes = self.exchange(outcome)
        if "failed" in outcomes:
            raise OSError(
                f"Process {outcomes.index('failed')} failed to save or load this checkpoint. See "
                f"that process's error for the cause."
            )

    def exchange(self, message: str) -> list[str]:
        """Returns every process's `message`, in the order of the processes."""
        if self._name is None:
            return [message]
        client, key = versions.key_value_client(), f"{self._name}/{next(self._steps)}"
        client.key_value_set(f"{key}/{jax.process_index()}", message)
        processes = range(jax.process_count())
        return [client.blocking_key_value_get(f"{key}/{x}", _PATIENCE_MS) for x in processes]


def _is_sharded_like(leaf: Any, per_env: Any) -> bool:
    """Returns whether only the first axis of `leaf` is divided, and as that of `per_env` is."""
    if not isinstance(leaf, jax.Array) or not isinstance(per_env, jax.Array):
        return False
    only_first_axis = leaf.sharding.shard_shape(leaf.shape)[1:] == leaf.shape[1:]
    return only_first_axis and (
        not leaf.size or _slice_per_device(leaf) == _slice_per_device(per_env)
    )


def _slice_per_device(leaf: jax.Array) -> dict[Any, tuple[int, int]]:
    """Returns each device's share of axis 0, as `(1, 4)` for the second of four slices."""
    rows, whole = (*leaf.sharding.shard_shape(leaf.shape), 1)[0], (*leaf.shape, 1)[0]
    return {
        device: (((index[0].start or 0) if index else 0) // rows, whole // rows)
        for device, index in leaf.sharding.devices_indices_map(leaf.shape).items()
    }
