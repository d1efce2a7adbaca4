"""`sample_mixed`, which samples one batch from several buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxreplay.aliases import ArrayLike, BatchSize, Integer, Key, PyTree, Scalar, Shape
from jaxreplay.checks import arrays, scalars
from jaxreplay.core.nstep import Horizon, check_horizon, compiled_transitions
from jaxreplay.core.samplers import Request, compiled_draw, deal_rows
from jaxreplay.core.sequences import PER_SEQUENCE
from jaxreplay.core.views import compiled_items
from jaxreplay.records import Batch, Draw, Items, ItemSequence, Sequence
from jaxreplay.storage.store import Buffer, Pool, Ring, Store, check_store
from jaxreplay.xla.indexing import select
from jaxreplay.xla.jitting import jit

Read: TypeAlias = Batch | Sequence | Items | ItemSequence


def sample_mixed(
    buffers: tuple[Buffer | Ring | Pool, ...] | list[Any],
    key: Key,
    batch_size: BatchSize,
    *,
    shares: ArrayLike | None = None,
    n_step: Integer = 1,
    max_n_step: int | None = None,
    gamma: Scalar | None = None,
    beta: Scalar = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    newest: Integer | tuple[Integer | None, ...] | list[Any] | None = None,
    view: Callable[[Any, Draw], Read] | None = None,
) -> tuple[Any, jax.Array]:
    """Samples one batch from several buffers, rings or pools, in the given proportions.

    A typical use is to mix offline data with online experience. If a buffer has nothing to sample,
    the other buffers fill its share of the batch. The buffers may have different capacities and
    options, but what is read from them must have the same shapes and dtypes.

    Args:
        buffers: A tuple or list of buffers, or of rings and pools.
        key: One PRNG key.
        batch_size: The total number of samples (rows) in the batch, or the shape of the batch. It
            is static. For a shape, the last axis is divided among the buffers.
        shares: The relative number of rows from each buffer. With `(1, 3)`, a quarter of the rows
            come from the first buffer. The shares must be at least 0, may be traced, and are equal
            by default. A fractional number of rows is rounded up or down at random.
        n_step: The largest number of steps to combine into each transition. It is static unless you
            pass `max_n_step`.
        max_n_step: A static upper bound on `n_step`, which allows `n_step` to be traced.
        gamma: The discount factor. You must pass it to read more than one step.
        beta: The exponent of the importance weights. A row's weight corrects for the priorities
            within its own buffer, and does not correct for `shares`.
        uniform: Whether to ignore priorities and sample uniformly within each buffer.
        normalize: Whether to divide the importance weights by their maximum in the batch.
        newest: If given, only each environment's newest `newest` transitions are sampled. Pass one
            number for all buffers, or a tuple with a number or None for each buffer.
        view: A function `view(buffer, draw)` that reads the sampled rows instead of `transitions`.
            For sequences, pass `lambda buffer, draw: jrp.sequences(buffer, draw, length)`.

    Returns:
        A pair `(batch, source)`. `source` has the shape `batch_size`, and gives the position in
        `buffers` that each row came from, or -1 if there was nothing to sample.

        `batch.index` is a tuple with one `Index` for each buffer, and so is `start` in a batch of
        sequences. `batch.index[k]` is invalid in the rows that came from other buffers. You can
        therefore pass the errors of the whole batch to `update_priorities(buffers[k],
        batch.index[k], td_error)`.

    Example:
        >>> offline, online = (jrp.add(jrp.init_ring(0, 8), item) for item in (10, 20))
        >>> batch, source = jrp.sample_mixed((offline, online), jax.random.key(0), 4, shares=(1, 3))
        >>> sorted(zip(source.tolist(), batch.data.tolist()))
        [(0, 10), (1, 20), (1, 20), (1, 20)]
    """
    if not isinstance(buffers, tuple | list) or not buffers:
        raise TypeError(
            f"buffers must be a tuple or list with at least one buffer or ring, got "
            f"{type(buffers).__name__}."
        )
    horizons = []
    for buffer in buffers:
        check_store(buffer)
        horizons.append(check_horizon(buffer, n_step, max_n_step, gamma))
        if buffer._shard_axis().name is not None:
            raise ValueError(
                "sample_mixed cannot mix sharded buffers inside your own shard_map. Call it from "
                "jax.jit, outside the shard_map."
            )
    if view is not None and (max_n_step is not None or n_step != 1 or gamma is not None):
        raise ValueError(
            "With view=, sample_mixed does not use n_step, max_n_step or gamma. Pass them inside "
            "your view function instead."
        )
    key, shape = scalars.prng_key(key), scalars.batch_shape(batch_size)
    newest = newest if isinstance(newest, tuple | list) else [newest] * len(buffers)
    if len(newest) != len(buffers):
        raise ValueError(f"newest has {len(newest)} entries, expected one for each buffer.")
    requests = [
        Request(beta, uniform, normalize, newest=count).checked(buffer, shape)
        for buffer, count in zip(buffers, newest, strict=True)
    ]
    checked = _check_shares(shares, len(buffers))

    def read(buffer: Store, drawn: Draw, horizon: Horizon) -> Read:
        if view is not None:
            return view(buffer, drawn)
        if not isinstance(buffer, Buffer):
            return compiled_items(buffer, drawn)
        return compiled_transitions(buffer, drawn, horizon)

    draws, source = _draw_mixed(tuple(buffers), key, shape, requests, checked)
    return _merge(list(map(read, buffers, draws, horizons)), source), source


def _check_shares(shares: Any, count: int) -> list[Any]:
    if shares is None:
        return [1.0] * count
    array = arrays.real_array("shares", shares)
    if array.shape != (count,):
        raise ValueError(
            f"shares has shape {array.shape}, expected ({count},): one for each buffer."
        )
    checked = [scalars.scalar(f"shares[{k}]", share) for k, share in enumerate(array)]
    if not scalars.is_traced(array) and not any(checked):
        raise ValueError("shares are all 0: give at least one buffer a share.")
    return checked


@jit("shape")
def _draw_mixed(
    stores: tuple[Store, ...],
    key: Key,
    shape: Shape,
    requests: list[Request],
    given: list[jax.Array],
) -> tuple[list[Draw], jax.Array]:
    """Returns a `Draw` from each store, and the number of the store that fills each row.

    Shapes are static, so every store draws a whole batch, which is invalid in the others' rows.
    """
    source_key, *keys = jax.random.split(key, 1 + len(stores))
    # Each buffer needs its own compiled call, because the buffers may be sharded differently.
    draws = [
        compiled_draw(store, key, shape, request.replace(normalize=False))
        for store, key, request in zip(stores, keys, requests, strict=True)
    ]
    shares = jnp.stack([share.astype(jnp.float32) for share in given])
    usable = jnp.stack([each.valid.any() for each in draws]) & (shares > 0) & jnp.isfinite(shares)
    shares = jnp.where(usable, shares, 0)
    source = jnp.where(usable.any(), deal_rows(source_key, shape, shares), -1)
    fractions = shares / shares.sum()

    def keep_own_rows(k: int, each: Draw) -> Draw:
        valid = each.valid & (source == k)
        weight = jnp.where(valid, each.weight, 0)
        probability = jnp.where(valid, each.probability * fractions[k], 0)
        return Draw(each.index.where(valid), valid, weight, probability)

    draws = [keep_own_rows(k, each) for k, each in enumerate(draws)]
    if requests[0].normalize:
        weights = jnp.stack([each.weight for each in draws])
        largest = weights.max(initial=jnp.finfo(jnp.float32).tiny)
        draws = [each.replace(weight=each.weight / largest) for each in draws]
    return draws, source


@jit()
def _merge(reads: list[Any], source: jax.Array) -> Any:
    """Takes row `i` from `reads[source[i]]`. Each `Index` field becomes a tuple of them all."""
    _check_same_leaves(reads)

    def merged(name: str) -> PyTree:
        values = tuple(getattr(read, name) for read in reads)
        if name in ("index", "start"):
            return values
        per_step = isinstance(reads[0], Sequence | ItemSequence) and name not in PER_SEQUENCE
        rows, result = source[None] if per_step else source, values[0]
        for k in range(1, len(values)):
            result = jax.tree.map(functools.partial(select, rows == k), values[k], result)
        return result

    return reads[0].replace(**{name: merged(name) for name in reads[0].__dataclass_fields__})


def _check_same_leaves(reads: list[Any]) -> None:
    if not isinstance(reads[0], Read):
        raise TypeError(
            f"view must return a Batch, Sequence or Items, or a ring's ItemSequence, got "
            f"{type(reads[0]).__name__}."
        )
    first = _describe_leaves(reads[0])
    for k, other in enumerate(map(_describe_leaves, reads)):
        for path in first | other:
            if first.get(path) != other.get(path):
                raise ValueError(
                    f"batch{path} is {first.get(path, 'missing')} from buffers[0], but "
                    f"{other.get(path, 'missing')} from buffers[{k}]. Make the buffers from "
                    f"examples with the same shapes and dtypes, or pass a view= that converts them."
                )


def _describe_leaves(read: Any) -> dict[str, str]:
    """Returns a dict such as `{".obs": "float32 of shape (32, 4)"}` for the arrays in a batch."""
    return {
        jax.tree_util.keystr(path): f"{leaf.dtype} of shape {leaf.shape}"
        for path, leaf in jax.tree_util.tree_leaves_with_path(read)
    }
