"""Compiling a function of a buffer or ring, and running it where that store lives."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxreplay.checks import options
from jaxreplay.checks.index import as_index
from jaxreplay.records import Draw, Index, PyTree
from jaxreplay.shards import WHOLE, Shards
from jaxreplay.storage.state import Store

# Takes the arguments by name. Returns the sharded axis of each that has one, and the results'.
Layout: TypeAlias = Callable[..., tuple[dict[str, int], PyTree]]


def compiled(layout: Layout, static: tuple[str, ...] = ()) -> Callable[..., Callable[..., Any]]:
    """Jits `function(store, *args)`, adding the keyword `donate`, which gives up the store.

    For a sharded store the function runs on each shard, and sees that shard alone.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        names = [*inspect.signature(function).parameters][1:]

        def dims_of(args: tuple[Any, ...]) -> tuple[dict[str, int], PyTree]:
            dims, out_dims = layout(**dict(zip(names, args, strict=True)))
            return {name: dims.get(name, WHOLE) for name in names if name not in static}, out_dims

        @functools.wraps(function)
        def on_shards(store: Store, *args: Any) -> Any:
            if store._shards is None or store._shards.are_entered:
                return function(store, *args)
            given, (dims, out_dims) = dict(zip(names, args, strict=True)), dims_of(args)
            mapped = {name: given[name] for name in dims}
            return store._shards.map(
                lambda store, own: function(store, **given | own),
                (store, mapped),
                (0, dims),
                out_dims,
            )

        numbers = [1 + names.index(name) for name in static]
        copying = jax.jit(on_shards, static_argnums=numbers)
        donating = jax.jit(on_shards, static_argnums=numbers, donate_argnums=0)

        def call(store: Store, *args: Any, donate: bool = False) -> Any:
            shards, probe = store._shards, store._streams.size
            if shards is not None and not shards.are_entered:
                dims = dims_of(args)[0]
                args = tuple(
                    _spread(shards, arg, dims[name]) if name in dims else arg
                    for name, arg in zip(names, args, strict=True)
                )
            elif _is_committed(probe) and len(devices := probe.sharding.device_set) == 1:
                args = jax.tree.map(functools.partial(_move, *devices), args)
            return (donating if options.switch("donate", donate) else copying)(store, *args)

        return call

    return decorate


def batch_axis(chosen: Draw | Index) -> int:
    """The axis of a batch that is spread over shards."""
    return len(as_index(chosen).shape) - 1


def by_row(chosen: Draw | Index, **_: Any) -> tuple[dict[str, int], int]:
    """The layout of a view, whose every result has a row for each of `chosen`'s."""
    return {"chosen": batch_axis(chosen)}, batch_axis(chosen)


def _is_committed(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not options.is_traced(leaf) and leaf.committed


def _move(device: Any, leaf: Any) -> Any:
    return (
        jax.device_put(leaf, device)
        if _is_committed(leaf) and leaf.sharding.device_set != {device}
        else leaf
    )


def _spread(shards: Shards, tree: PyTree, dim: int) -> PyTree:
    """Sends each shard its part of whatever is on the host, or on other devices."""

    def send(leaf: Any) -> Any:
        if isinstance(tree, Draw | Index):
            shards.check_divides("The index's last axis", options.last_axis(leaf.shape))
        sharding = shards.sharding(dim)
        on_host = isinstance(leaf, np.ndarray) and sharding.is_fully_addressable
        elsewhere = _is_committed(leaf) and leaf.sharding.device_set != sharding.device_set
        return jax.device_put(leaf, sharding) if on_host or elsewhere else leaf

    return jax.tree.map(send, tree)
