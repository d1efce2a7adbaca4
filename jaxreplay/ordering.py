"""Reading before writing in one compiled step, without a copy of the buffer."""

from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxreplay.checks.options import is_traced
from jaxreplay.records import PyTree
from jaxreplay.shards import WHOLE, Shards
from jaxreplay.storage.state import AnyStore, check_store
from jaxreplay.xla import after, materialize

Reads = TypeVar("Reads")


def finish_reads(buffer: AnyStore, reads: Reads) -> tuple[AnyStore, Reads]:
    """Returns both unchanged, but ordered: `reads` is complete before the next write to `buffer`.

    In a compiled step that samples and then adds, XLA may not see that the read comes first, and
    copy the whole buffer. Put this between the two, and go on with both of its results. A step
    that adds, samples and then updates that batch's priorities does not need it.

    Args:
        buffer: The buffer or ring that was read.
        reads: Any pytree of all that was read from it, such as a batch or a tuple of batches.

    Example:
        >>> def sample_then_add(buffer, key, step):
        ...     buffer, batch = jrp.finish_reads(buffer, jrp.sample(buffer, key, 32))
        ...     return jrp.add(buffer, step), batch
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> compiled = jax.jit(sample_then_add, donate_argnums=0)
        >>> jrp.testing.assert_in_place(compiled, jrp.init(step, 1000), jax.random.key(0), step)
    """
    check_store(buffer)
    if not any(map(is_traced, jax.tree.leaves((buffer, reads)))):
        return buffer, reads  # calls from Python run in order anyway
    if buffer._shards is not None and not buffer._shards.are_entered:
        return _finish_sharded_reads(buffer._shards, buffer, reads)
    reads = jax.tree.map(lambda x: materialize(x) if isinstance(x, jax.Array) else x, reads)
    return after(buffer, _arrays(reads)), reads


def _finish_sharded_reads(shards: Shards, buffer: AnyStore, reads: Reads) -> tuple[AnyStore, Reads]:
    # However the reads are sharded, a reduction over all of them moves only scalars.
    probes = [(leaf == jnp.zeros((), leaf.dtype)).any() for leaf in _arrays(reads)]
    return shards.map(after, (buffer, probes), (0, WHOLE), 0), reads


def _arrays(tree: PyTree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
