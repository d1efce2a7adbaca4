"""Buffers and rings: pytrees of their parts."""

from collections.abc import Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.prioritized import Prioritized
from jaxreplay.records import PyTree, Transition
from jaxreplay.shards import Across, Shards
from jaxreplay.starts import Starts
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.counts import Counts
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.observations import Observations
from jaxreplay.storage.priorities import Priorities
from jaxreplay.storage.rows import Rows
from jaxreplay.storage.start_queue import StartQueue
from jaxreplay.storage.streams import Streams


class Store(struct.PyTreeNode, repr=False):
    """What buffers and rings share, which is all that a sampler needs."""

    _streams: Streams
    _counts: Counts
    _priorities: Priorities | None
    _starts: StartQueue | None
    _layout: dict[str, jax.Array]
    _has_env_axis: bool = struct.field(pytree_node=False)
    _shards: Shards | None = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        """The most it holds: the capacity asked for, rounded up to a multiple of `num_envs`."""
        return self._streams.length * self._streams.num_envs

    @property
    def num_envs(self) -> int | None:
        """As given when it was made."""
        return self._streams.num_envs if self._has_env_axis else None

    def __repr__(self) -> str:
        from jaxreplay.storage.summary import summarize  # which needs this module

        return summarize(self)  # type: ignore[arg-type]


class Buffer(Store, repr=False):
    """An immutable replay buffer, made by `init`. All but `capacity` and `num_envs` is private."""

    _rows: Rows
    _observations: Observations
    _action: Columns
    _extras: Columns
    _episode_steps: jax.Array  # steps in each running episode; 0 if the last one has ended


class Ring(Store, repr=False):
    """An immutable ring of any pytrees, made by `init_ring`. It knows nothing of episodes.

    All but `capacity` and `num_envs` is private.
    """

    _items: Columns


AnyStore = TypeVar("AnyStore", Buffer, Ring)


def shared_parts(
    num_envs: int,
    length: int,
    layout: Layout,
    mark: str,
    priority: Prioritized | None,
    starts: Starts | None = None,
) -> dict[str, Any]:
    """The fields of an empty `Store`, but for `_has_env_axis`."""
    priorities = None
    if priority is not None:
        priorities = Priorities.allocate(priority, num_envs, length, layout, starts is not None)
    return {
        "_streams": Streams.empty(num_envs, length),
        "_counts": Counts.zeros(num_envs),
        "_priorities": priorities,
        "_starts": starts and StartQueue.allocate(starts, num_envs, length, layout),
        "_layout": {mark: jnp.zeros(num_envs, bool)},
        "_shards": None,
    }


def check_store(value: Any, kind: type[Store] = Store) -> None:
    if not isinstance(value, kind):
        name = "ring" if kind is Ring else "buffer"
        made = {Buffer: "a Buffer from jaxreplay.init", Ring: "a Ring from jaxreplay.init_ring"}
        expected = " or ".join(text for each, text in made.items() if issubclass(each, kind))
        hint = "" if isinstance(value, Store) else f" The {name} is the first argument."
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}.{hint}")
    if stacked := value._streams.size.shape[:-1]:
        raise ValueError(
            f"buffer is a stack of buffers, of shape {stacked}. Call this function under jax.vmap."
        )


def across(store: Store, axis_name: Hashable | None = None) -> Across:
    """The axis along which there are more parts of this store, seen from inside one part."""
    if (shards := store._shards) is None:
        return Across(axis_name)
    if axis_name not in (None, shards.axis_name):
        raise ValueError(f"axis_name is {axis_name!r}, but the shards' is {shards.axis_name!r}.")
    return Across(shards.axis_name if shards.are_entered else None)


def drawable(store: Store) -> Streams:
    """The streams of what may be drawn: the eligible starts, or else all that is held."""
    return store._streams if store._starts is None else store._starts.streams


def item_spec(store: Buffer | Ring) -> PyTree:
    """The shapes and dtypes of one stored transition or item."""
    if isinstance(store, Ring):
        return store._items.spec
    obs, action, extras = store._observations.frames.spec, store._action.spec, store._extras.spec
    flag = jax.ShapeDtypeStruct((), bool)
    return Transition(obs, action, store._rows.reward_spec, flag, flag, obs, extras)


def large_arrays(store: Buffer | Ring) -> dict[str, PyTree]:
    """The arrays that grow with capacity, under the names that users know them by."""
    priorities = store._priorities
    shared = {
        "priority tree": priorities and priorities.tree.levels,
        "priorities of starts": priorities and jax.tree.leaves(priorities.gate),
        "starts": store._starts and jax.tree.leaves(store._starts.slots),
    }
    if isinstance(store, Ring):
        return {"items": store._items.items, **shared}
    return {
        "obs": store._observations.frames.items,
        "action": store._action.items,
        "extras": store._extras.items,
        "reward and flags": store._rows.words.items,
        **shared,
    }
