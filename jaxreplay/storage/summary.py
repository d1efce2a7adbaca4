"""Builds the text that is shown when a buffer or ring is printed."""

import math
from typing import Any

import jax
import numpy as np

from jaxreplay.checks.arrays import format_bytes, size_of
from jaxreplay.checks.scalars import is_traced
from jaxreplay.runtime.placement import was_donated
from jaxreplay.storage.metadata import Metadata
from jaxreplay.storage.symptoms import (
    eviction_warning,
    memory_warning,
    read_counters,
    reset_warning,
)

_MAX_FIELDS = 12


def summarize(store: Any) -> str:
    """Returns a few lines that describe a buffer's or ring's size, fields, options and problems.

    This function must never raise, because JAX calls it when it builds error messages. The buffer's
    arrays may then have been deleted, or replaced by other objects such as shapes or `vmap` axes.
    """
    name, leaves, sizes = type(store).__name__, jax.tree.leaves(store), store._streams.size
    vmapped = getattr(sizes, "shape", ())[:-1]
    if not all(_has_leading_axes(vmapped, leaf) for leaf in [sizes, *leaves]):
        count = len(jax.tree.leaves(store, lambda leaf: leaf is None))
        return f"{name}(<{count} leaves, which are not all arrays of the expected shapes>)"
    metadata, envs = Metadata(store), sizes.shape[-1]
    unit = "transitions" if metadata.has_episodes else "items"
    heading = [
        f"a stack of shape {vmapped}" * bool(vmapped),
        f"{_stored(sizes)} of {store.capacity * math.prod(vmapped):,} {unit}",
        f"{envs:,} environment{'s' * (envs != 1)}" * (metadata.rule is None),
        format_bytes(size_of(store)),
    ]
    options: list[Any] = [
        metadata.rule and str(metadata.rule),
        metadata.prioritized and "priorities",
        metadata.frame_stack and f"stacks of {metadata.frame_stack.size} frames",
        metadata.starts and str(metadata.starts),
        metadata.differentiable and "differentiable rewards",
        metadata.shards and f"{metadata.shards.count} shards",
    ]
    lines = [f"{name}({', '.join(filter(None, heading))})", *_fields(metadata)]
    if any(options):
        lines.append(f"with {', '.join(filter(None, options))}")
    if metadata.has_episodes:
        lines.extend(filter(None, _warnings(store)))
    return "\n  ".join(lines)


def _has_leading_axes(axes: tuple[int, ...], leaf: Any) -> bool:
    """Returns whether `leaf` is an array whose shape is `axes` plus at least one more axis."""
    return hasattr(leaf, "dtype") and leaf.ndim > len(axes) and leaf.shape[: len(axes)] == axes


def _is_readable(array: Any) -> bool:
    """Returns whether this process can read the array's values, which it cannot for a tracer."""
    if isinstance(array, jax.Array) and not is_traced(array):
        return not array.is_deleted() and array.is_fully_addressable
    return isinstance(array, np.ndarray)


def _stored(sizes: Any) -> str:
    """Returns the number of stored transitions as text, or "?" if `sizes` is traced or deleted."""
    if _is_readable(sizes):
        return f"{np.asarray(sizes).sum(dtype=np.int64):,}"
    return "donated; ?" if was_donated(sizes) else "?"


def _warnings(buffer: Any) -> list[str | None]:
    """Returns the problems that can be seen without reading any transitions."""
    if not all(map(_is_readable, jax.tree.leaves((buffer._streams, buffer._counts)))):
        return [memory_warning(buffer)]
    counters = read_counters(buffer)
    # Frequent resets make the episodes short, and short episodes need the memory.
    return [reset_warning(counters) or memory_warning(buffer), eviction_warning(counters)]


def _fields(metadata: Metadata) -> list[str]:
    spec, prefix = metadata.spec, "item"
    if metadata.has_episodes:
        spec, prefix = spec.replace(terminated=None, truncated=None, next_obs=None), ""
    fields = [
        f"{(prefix + jax.tree_util.keystr(path)).lstrip('.')}: {leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree_util.tree_leaves_with_path(spec)
    ]
    if len(fields) > _MAX_FIELDS:
        fields[_MAX_FIELDS - 1 :] = [f"and {len(fields) - _MAX_FIELDS + 1} more fields"]
    return fields
