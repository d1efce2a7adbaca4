"""Measures each stored field's memory and range, and how concentrated the priorities are."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxreplay.aliases import PyTree
from jaxreplay.checks.arrays import size_of
from jaxreplay.checks.scalars import is_key
from jaxreplay.inspection.episodes import Episodes
from jaxreplay.records import Transition
from jaxreplay.storage.read import BufferCursor, Cursor, Ranked, sampling_priority, scan
from jaxreplay.storage.store import Buffer, Pool, Ring, Store


@dataclasses.dataclass
class Field:
    """What is known about one array of a transition or item, such as `obs['pixels']`."""

    spec: jax.ShapeDtypeStruct
    nbytes: int
    low: float | None = None  # the smallest finite value, or None if there is none
    high: float | None = None
    non_finite: int = 0
    # Where the first NaN or infinity is: the number of stored transitions before it, counted
    # through the environments in order, and whether it is in that transition's `next_obs`.
    first_non_finite: tuple[int, bool] | None = None

    def include(self, values: Any, positions: NDArray[np.int64], is_next_obs: bool) -> None:
        """Updates the measurements with `values`, which have one entry for each of `positions`."""
        if values.dtype.kind not in "biufc" or values.dtype.name.startswith("float8"):
            # NumPy cannot reduce JAX's own dtypes, such as bfloat16 and int4.
            values = values.astype(np.int8 if jnp.issubdtype(values.dtype, jnp.integer) else "f4")
        if values.dtype.kind in "fc" and not (finite := np.isfinite(values)).all():
            self.non_finite += int(finite.size - np.count_nonzero(finite))
            row = finite.reshape(len(finite), -1).all(1).argmin()
            place = int(positions[row]), is_next_obs
            self.first_non_finite = min(self.first_non_finite or place, place)
            values = values[finite]
        if values.size and values.dtype.kind != "c":  # complex numbers have no order
            low, high = values.min().item(), values.max().item()
            self.low = low if self.low is None else min(self.low, low)
            self.high = high if self.high is None else max(self.high, high)


def measure_fields(store: Buffer | Ring | Pool, stored: Episodes | None) -> dict[str, Field]:
    """Returns the measurements of every field by name. `stored` is None for a ring."""
    spec, memory = store._spec, _memory(store)
    specs = named(spec, is_transition=stored is not None)
    fields = {name: Field(leaf, memory[name]) for name, leaf in specs.items()}
    for positions, data in scan(store, _read_items if stored is None else _read_steps, specs):
        for name, values in data.items():
            fields[name].include(values, positions, is_next_obs=False)
    if stored is not None:
        # Every other `next_obs` is also the following step's `obs`, and has been counted above.
        last_steps = stored.length.cumsum() - 1
        for positions, data in scan(store, _read_next_obs, spec.obs, last_steps):
            for name, values in data.items():
                fields[name].include(values, positions, is_next_obs=True)
    return fields


def named(tree: PyTree, is_transition: bool) -> dict[str, Any]:
    """Returns the arrays of a transition or a ring's item by name, without flags and `next_obs`."""
    if not is_transition:
        return _with_prefix("item", tree)
    names = "obs", "action", "reward", "discount", "extras"
    return {k: v for name in names for k, v in _with_prefix(name, getattr(tree, name)).items()}


def _with_prefix(prefix: str, tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {prefix + jax.tree_util.keystr(path): leaf for path, leaf in leaves}


def _memory(store: Buffer | Ring | Pool) -> dict[str, int]:
    """Returns the number of bytes that are allocated for each field."""
    arrays, spec = store._large_arrays, store._spec
    if not store._has_episodes:
        return {name: size_of(x) for name, x in _with_prefix("item", arrays["items"]).items()}
    # Rewards and discounts share an array with the flags, so their sizes are calculated.
    reward, discount = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((store.capacity, *leaf.shape), leaf.dtype),
        (spec.reward, spec.discount),
    )
    allocated = Transition(
        arrays["obs"], arrays["action"], reward, False, False, None, arrays["extras"], discount
    )
    return {name: size_of(x) for name, x in named(allocated, is_transition=True).items()}


def _without_keys(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Leaves out PRNG keys, which have no range and cannot be converted to NumPy."""
    return {name: array for name, array in arrays.items() if not is_key(array.dtype)}


def _read_items(at: Cursor) -> dict[str, jax.Array]:
    return _without_keys(named(at.as_added(), is_transition=False))


def _read_steps(at: BufferCursor) -> dict[str, jax.Array]:
    return _without_keys(named(at.as_added(), is_transition=True))


def _read_next_obs(at: BufferCursor) -> dict[str, jax.Array]:
    return _without_keys(_with_prefix("obs", at.as_added().next_obs))


class Concentration(NamedTuple):
    """A summary of the priorities of a buffer or ring that is not empty."""

    priorities: NDArray[np.float32]  # of every stored transition, as `priorities` reads them
    candidates: int  # how many transitions the `Starts` option allows, or all if there is none
    # `1 / sum(probability ** 2)`. Uniform sampling from this many transitions would draw the same
    # transition twice equally often. It is 0 if nothing can be sampled.
    effective_size: float
    top_count: int  # 1% of the candidates, rounded up
    top_share: float  # the probability of drawing one of the `top_count` likeliest transitions


def measure_priorities(store: Store) -> Concentration:
    size, candidates = (
        int(np.asarray(Ranked(store, drawable=drawable).sizes).sum()) for drawable in (False, True)
    )
    priorities, scaled = np.empty(size, np.float32), np.empty(size, np.float32)
    total = squares = 0.0
    for positions, chunk in scan(store, _read_priorities):
        priorities[positions], scaled[positions] = chunk
        wide = chunk[1].astype(np.float64)  # a large priority's square overflows float32
        total, squares = total + wide.sum(), squares + np.square(wide).sum()
    top_count = -(-candidates // 100)
    if not total:
        return Concentration(priorities, candidates, 0.0, top_count, 0.0)
    scaled.partition(size - top_count)
    top_share = float(scaled[-top_count:].sum(dtype=np.float64) / total)
    return Concentration(priorities, candidates, float(total**2 / squares), top_count, top_share)


def _read_priorities(at: Cursor) -> tuple[jax.Array, jax.Array]:
    return at.priority(), sampling_priority(at)
