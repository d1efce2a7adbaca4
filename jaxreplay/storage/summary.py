"""The few lines that stand for a buffer or a ring when it is printed."""

import math
from typing import Any

import jax
import numpy as np

from jaxreplay.checks.options import is_traced
from jaxreplay.storage.state import Buffer, Ring, item_spec

_MOST_FIELDS = 12


def summarize(store: Buffer | Ring) -> str:
    """Never raises, as error messages print stores whose leaves are shapes, axes or deleted."""
    name, leaves = type(store).__name__, jax.tree.leaves(store, lambda leaf: leaf is None)
    if not _holds_arrays(store):
        return f"{name}(<{len(leaves)} leaves that are not its arrays>)"
    stack = store._streams.size.shape[:-1]
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[len(stack) :], x.dtype), store)
    envs, unit = one._streams.num_envs, "items" if isinstance(store, Ring) else "transitions"
    facts = [
        f"{_held(store._streams.size)} of {one.capacity * math.prod(stack):,} {unit}",
        f"{envs:,} environment{'s' * (envs != 1)}",
        format_bytes(sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(store))),
    ]
    if stack:
        facts.insert(0, f"a stack of shape {stack}")
    lines = [f"{name}({', '.join(facts)})", *_fields(one), *_options(one)]
    return "\n  ".join(lines)


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def _holds_arrays(store: Buffer | Ring) -> bool:
    lead = getattr(store._streams.size, "shape", ())[:-1]
    return hasattr(store._streams.size, "dtype") and all(
        hasattr(x, "dtype") and x.ndim > len(lead) and x.shape[: len(lead)] == lead
        for x in jax.tree.leaves(store)
    )


def _held(sizes: Any) -> str:
    if isinstance(sizes, jax.Array) and not is_traced(sizes):
        if sizes.is_deleted():
            return "donated; ?"
        if not sizes.is_fully_addressable:
            return "?"
    elif not isinstance(sizes, np.ndarray):
        return "?"
    return f"{np.asarray(sizes).sum(dtype=np.int64):,}"


def _fields(store: Buffer | Ring) -> list[str]:
    spec, prefix = item_spec(store), "item"
    if isinstance(store, Buffer):
        spec, prefix = spec.replace(terminated=None, truncated=None, next_obs=None), ""
    fields = [
        f"{(prefix + jax.tree_util.keystr(path)).lstrip('.')}: {leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(spec)
    ]
    if len(fields) > _MOST_FIELDS:
        fields[_MOST_FIELDS - 1 :] = [f"and {len(fields) - _MOST_FIELDS + 1} more fields"]
    return fields


def _options(store: Buffer | Ring) -> list[str]:
    stack = store._observations.frame_stack if isinstance(store, Buffer) else None
    options = [
        store._priorities and "priorities",
        stack and f"stacks of {stack.size} frames",
        store._starts and str(store._starts.rule),
        store._shards and f"{store._shards.count} shards",
    ]
    named = [option for option in options if option]
    return [f"with {', '.join(named)}"] if named else []
