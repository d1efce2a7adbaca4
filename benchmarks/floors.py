"""Times the *floor* of a replay cycle, which is a lower bound on any library's time.

The floor writes and gathers as many bytes as a real cycle does, and does no other work.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workload
from benchmarks.timing import Cycles, Shared, Timer
from jaxreplay.xla.barriers import materialize
from jaxreplay.xla.indexing import gather_in_range

# Maps each field's name to the rows that one sample reads, as offsets from a random first row.
Reads = Mapping[str, Sequence[int]]


def _gather(array: jax.Array, rows: jax.Array) -> jax.Array:
    return gather_in_range(array, rows, array.shape[1:])


# XLA may fuse a gather into the operation that uses its result. Whether that is faster depends on
# the rows and on JAX's version, so both forms are timed.
GATHERS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "fused gather": _gather,
    "separate gather": lambda array, rows: materialize(_gather(array, materialize(rows))),
}


def n_step_reads(n_step: int, stack: int = 1) -> Reads:
    obs = [*range(stack), *range(n_step, n_step + stack)]
    return {"obs": obs, "action": [0], "reward": range(n_step), "done": range(n_step)}


def cycles(
    items: Mapping[str, jax.Array],
    reads: Reads,
    batch_size: int = workload.BATCH_SIZE,
    capacity: int = workload.CAPACITY,
) -> list[Timer]:
    """Returns a timer of the floor for each form of gather.

    `items` has the shape `[cycles, rows, ...]`. Each cycle writes its rows as one contiguous slice,
    and then gathers the rows in `reads` for `batch_size` random samples.
    """
    written = len(items["obs"][0])
    last = capacity - max((max(offsets) for offsets in reads.values()), default=0)

    @functools.partial(jax.jit, static_argnums=1)
    def indices(key: jax.Array, steps: int) -> tuple[jax.Array, dict[str, jax.Array]]:
        write_key, read_key = jax.random.split(key)
        slots = capacity // written
        cursor = (jax.random.randint(write_key, (), 0, slots) + jnp.arange(steps)) % slots
        first = jax.random.randint(read_key, (steps, batch_size, 1), 0, last)
        rows = {name: (first + np.array(at)).reshape(steps, -1) for name, at in reads.items()}
        return cursor * written, rows

    def cycle(gather: Any, arrays: Any, item: Any, index: Any) -> tuple[Any, Any]:
        cursor, rows = index
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=cursor, axis=0)
        arrays = jax.tree.map(write, arrays, item)
        return arrays, {name: gather(arrays[name], rows[name]) for name in rows}

    # The arrays are filled with ones. The operating system could map all untouched pages of zeros
    # to a single page, which would make reads unrealistically fast.
    state = Shared(jax.tree.map(lambda x: jnp.ones((capacity, *x.shape[2:]), x.dtype), items))
    gathers = GATHERS.values() if reads else [None]
    return [Cycles(functools.partial(cycle, gather), state, items, indices) for gather in gathers]
