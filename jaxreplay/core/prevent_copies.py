"""Reading from a buffer and then writing to it in one compiled step, without copying it."""

from __future__ import annotations

from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxreplay.aliases import FlashbaxState
from jaxreplay.checks.scalars import is_traced
from jaxreplay.core.validate import is_flashbax_state
from jaxreplay.storage.store import Buffer, Pool, Ring, Store, check_store
from jaxreplay.xla.barriers import after, materialize
from jaxreplay.xla.sharding import Partition

AnyState = TypeVar("AnyState", bound=Buffer | Ring | Pool | FlashbaxState)
Reads = TypeVar("Reads")


def finish_reads(buffer: AnyState, reads: Reads) -> tuple[AnyState, Reads]:
    """Prevents a copy of the buffer in a jitted function that samples first and then writes.

    If a jitted function samples and then adds, JAX's compiler (XLA) may be unable to prove that the
    read comes first. It then copies the whole buffer at every call. To prevent the copy, call
    `finish_reads` between the read and the write, and use both of its results from then on. You do
    not need it in a function that adds, then samples, and then updates the priorities of that
    batch.

    Args:
        buffer: The buffer, ring or pool that you read from. It can also be a state from jaxreplay's
            replacement for flashbax.
        reads: A pytree of everything that you read from `buffer`, such as a batch or a tuple of
            batches.

    Returns:
        The pair `(buffer, reads)`, with unchanged values.

    Example:
        >>> def sample_then_add(buffer, key, step):
        ...     buffer, batch = jrp.finish_reads(buffer, jrp.sample(buffer, key, 32))
        ...     return jrp.add(buffer, step), batch
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> compiled = jax.jit(sample_then_add, donate_argnums=0)
        >>> jrp.testing.assert_in_place(compiled, jrp.init(step, 1000), jax.random.key(0), step)
    """
    if not is_flashbax_state(buffer):
        check_store(buffer)
    if not any(map(is_traced, jax.tree.leaves((buffer, reads)))):
        return buffer, reads  # outside jit, calls already run in order
    shards = buffer._shards if isinstance(buffer, Store) else None
    if shards is not None and not shards.are_entered:
        # The buffer is divided among devices, and its next write must wait for `reads`. Waiting on
        # the arrays themselves could send them between devices. So reduce every array to one
        # boolean, and make the buffer wait for the booleans.
        probes = [(leaf == jnp.zeros((), leaf.dtype)).any() for leaf in _arrays(reads)]
        return shards.map(
            after, (buffer, probes), (Partition.ENVS, Partition.REPLICATED), Partition.ENVS
        ), reads
    # `materialize` makes XLA compute each array in `reads` here and keep it in memory. Otherwise
    # XLA could delay reading the buffer until the result is used, which may be after the write.
    reads = jax.tree.map(lambda x: materialize(x) if isinstance(x, jax.Array) else x, reads)
    return after(buffer, _arrays(reads)), reads


def _arrays(tree: object) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
