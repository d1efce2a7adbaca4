"""The text that is shown when a store is printed, and the warnings that `describe` shares."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt

from jaxreplay.checks.arrays import format_bytes, size_of
from jaxreplay.checks.scalars import is_traced
from jaxreplay.storage.counters import EVENTS, join_halves
from jaxreplay.storage.eviction import Occupancy
from jaxreplay.storage.observations import readable_slots_for
from jaxreplay.storage.slots import RESIZED
from jaxreplay.xla.sharding import was_donated

_MAX_FIELDS = 12

# Resetting an environment by hand is allowed, so occasional unflagged resets are not reported.
_FREQUENT_SHARE, _FEWEST_RESETS = 0.1, 3
# Spare space for observations is reported only if it is large, both in bytes and as a share.
_LARGE_BYTES, _LARGE_SHARE = 128 * 2**20, 1 / 3
LONG_EPISODE = 100  # a larger `min_episode_length` than this saves under 1% more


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
    envs = sizes.shape[-1]
    options = store._options
    heading = [
        f"a stack of shape {vmapped}" * bool(vmapped),
        f"{_stored(sizes)} of {store.capacity * math.prod(vmapped):,} {store._unit}s",
        f"{envs:,} environment{'s' * (envs != 1)}" * ("num_envs" in options),
        format_bytes(size_of(store)),
    ]
    features: list[Any] = [
        options.get("evict"),
        store._prioritized and "priorities",
        (stack := options.get("frame_stack")) and f"stacks of {stack.size} frames",
        options.get("starts"),
        options.get("differentiable") and "differentiable rewards",
        store._shards and f"{store._shards.count} shards",
    ]
    lines = [f"{name}({', '.join(filter(None, heading))})", *_fields(store)]
    if any(features):
        lines.append(f"with {', '.join(map(str, filter(None, features)))}")
    if store._has_episodes:
        lines.extend(filter(None, _warnings(store)))
    return "\n  ".join(lines)


def _has_leading_axes(axes: tuple[int, ...], leaf: Any) -> bool:
    shape = getattr(leaf, "shape", ())
    return hasattr(leaf, "dtype") and len(shape) > len(axes) and shape[: len(axes)] == axes


def _is_readable(array: Any) -> bool:
    """Returns whether this process can read the array's values, which it cannot for a tracer."""
    if isinstance(array, jax.Array) and not is_traced(array):
        return not array.is_deleted() and array.is_fully_addressable
    return isinstance(array, np.ndarray)


def _stored(sizes: Any) -> str:
    if _is_readable(sizes):
        return f"{np.asarray(sizes).sum(dtype=np.int64):,}"
    return "donated; ?" if was_donated(sizes) else "?"


def _warnings(buffer: Any) -> list[str | None]:
    """Returns the problems that can be seen without reading any transitions."""
    if not all(map(_is_readable, jax.tree.leaves((buffer._streams, buffer._counts)))):
        return [memory_warning(buffer)]
    counters = read_counters(buffer)
    # Frequent resets make the episodes short, and short episodes need the memory.
    return [reset_warning(counters) or memory_warning(buffer), _eviction_warning(counters)]


def _fields(store: Any) -> list[str]:
    spec, prefix = store._spec, "item"
    if store._has_episodes:
        spec, prefix = spec.replace(terminated=None, truncated=None, next_obs=None), ""
    fields = [
        f"{(prefix + jax.tree_util.keystr(path)).lstrip('.')}: {leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree_util.tree_leaves_with_path(spec)
    ]
    if len(fields) > _MAX_FIELDS:
        fields[_MAX_FIELDS - 1 :] = [f"and {len(fields) - _MAX_FIELDS + 1} more fields"]
    return fields


# Each `..._warning` function returns a message with a mistake's cause and fix, or None. They need
# only a buffer's counters and shapes, so printing a buffer can afford them.


class Counters(NamedTuple):
    """Exact counts since a buffer or ring was created, with one entry for each environment."""

    added: npt.NDArray[np.int64]
    overwritten: npt.NDArray[np.int64]
    evicted: npt.NDArray[np.int64]
    breaks: npt.NDArray[np.int64]
    refused: npt.NDArray[np.int64]


def read_counters(store: Any) -> Counters:
    streams, counts = store._streams, store._counts
    lap, tail, size = (np.asarray(x, np.int64) for x in (streams.lap, streams.tail, streams.size))
    totals = join_halves(counts.high_count, counts.low).astype(np.int64)
    events = dict(zip(EVENTS, np.moveaxis(totals, -1, 0), strict=True))
    # The oldest transition has moved on by one position for each transition that was removed. A
    # resized buffer starts at another position, so there only the counted removals are known.
    removed = (lap - 1) * streams.capacity_per_env + tail
    added = size + np.where(lap > RESIZED, events["overwritten"] + events["evicted"], removed)
    if isinstance(streams, Occupancy):
        added = join_halves(streams.seen_high, streams.seen_low).astype(np.int64)
    return Counters(added=added, **events)


def _eviction_warning(counters: Counters) -> str | None:
    if not (evicted := counters.evicted.sum()):
        return None
    return (
        f"evicts early: {evicted:,} transitions so far, because episodes are shorter than "
        f"min_episode_length. Pass a lower min_episode_length to init; 1 never evicts early"
    )


def reset_warning(counters: Counters) -> str | None:
    resets = counters.breaks.sum()
    added = max(counters.added.sum(), resets)
    if resets < max(_FEWEST_RESETS, _FREQUENT_SHARE * added):
        return None
    return (
        f"{resets / added:.0%} of the steps added ({resets:,} of {added:,}) are unflagged resets: "
        f"their obs differs from the previous next_obs, although no episode ended. Each one starts "
        f"a new episode, so n-step returns, frame stacks and sequences are cut short there. "
        f"Usually the observations went through a running normalizer, or a flat dataset was "
        f"reshaped or shuffled, or several environments were added as one. Store raw observations "
        f"and normalize them after sampling, and add each environment's steps in order, at its "
        f"own position on the num_envs axis. If the resets are real, set truncated on the step "
        f"before each one."
    )


def memory_warning(store: Any, episode_length: int = LONG_EPISODE) -> str | None:
    """Warns if the default `min_episode_length` takes far more memory than `episode_length`."""
    total = store._nbytes
    obs_bytes = size_of(store._spec.obs)
    if store._min_episode_length > 1:
        return None
    needed = readable_slots_for(store._capacity_per_env, episode_length)
    spare = (store._observations.slots - needed) * math.prod(store._streams.size.shape) * obs_bytes
    if spare < max(_LARGE_BYTES, _LARGE_SHARE * total):
        return None
    return (
        f"The buffer takes {format_bytes(total)}, because min_episode_length is 1, which is the "
        f"default and reserves two observations for each transition. If "
        f"your episodes average at least {episode_length} steps, pass "
        f"min_episode_length={episode_length} to init, and the buffer will take "
        f"{format_bytes(total - spare)}."
    )
