"""The buffer: a pytree of its parts."""

from typing import Any

import jax
from flax import struct

from jaxreplay.records import PyTree, Transition
from jaxreplay.storage.counts import Counts
from jaxreplay.storage.observations import Observations
from jaxreplay.storage.priorities import Priorities
from jaxreplay.storage.ring import Rings
from jaxreplay.storage.rows import Rows
from jaxreplay.storage.streams import Streams


class Buffer(struct.PyTreeNode):
    """An immutable replay buffer, made by `init`. All but `capacity` and `num_envs` is private."""

    _streams: Streams
    _rows: Rows
    _observations: Observations
    _action: Rings
    _extras: Rings
    _episode_steps: jax.Array  # steps in each running episode; 0 if the last one has ended
    _counts: Counts
    _priorities: Priorities | None
    _has_env_axis: bool = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        """The most transitions it holds: `init`'s, rounded up to a multiple of `num_envs`."""
        return self._streams.length * self._streams.num_envs

    @property
    def num_envs(self) -> int | None:
        """As given to `init`."""
        return self._streams.num_envs if self._has_env_axis else None


def check_buffer(buffer: Any) -> None:
    if not isinstance(buffer, Buffer):
        raise TypeError(
            f"buffer must be a Buffer from jaxreplay.init, got {type(buffer).__name__}. "
            f"The buffer is the first argument."
        )
    if stacked := buffer._episode_steps.shape[:-1]:
        raise ValueError(
            f"buffer is a stack of buffers, of shape {stacked}. Call this function under jax.vmap."
        )


def transition_spec(buffer: Buffer) -> Transition:
    """The shapes and dtypes of one stored transition."""
    obs, action, extras = buffer._observations.frames.spec, buffer._action.spec, buffer._extras.spec
    flag = jax.ShapeDtypeStruct((), bool)
    return Transition(obs, action, buffer._rows.reward_spec, flag, flag, obs, extras)


def large_arrays(buffer: Buffer) -> dict[str, PyTree]:
    """The arrays that grow with capacity, under the names that users know them by."""
    return {
        "obs": buffer._observations.frames.items,
        "action": buffer._action.items,
        "extras": buffer._extras.items,
        "reward and flags": buffer._rows.words.items,
        "priority tree": buffer._priorities and buffer._priorities.tree.levels,
    }
