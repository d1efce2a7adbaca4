"""Making an empty store, for checked arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import Device, PyTree
from jaxreplay.checks.scalars import INT32_MAX
from jaxreplay.options import FrameStack, Prioritized, Starts
from jaxreplay.records import Transition
from jaxreplay.runtime.placement import check_device, make_on, platform_of
from jaxreplay.storage.layout import marks
from jaxreplay.storage.layout.platforms import Layout, leaves_for
from jaxreplay.storage.parts.columns import Columns
from jaxreplay.storage.parts.counts import Counts
from jaxreplay.storage.parts.headers import Headers
from jaxreplay.storage.parts.observations import Observations, readable_for, slots_for
from jaxreplay.storage.parts.priorities import Priorities
from jaxreplay.storage.parts.start_queue import StartQueue
from jaxreplay.storage.parts.streams import Streams
from jaxreplay.storage.store import Buffer, Ring


def empty_buffer(
    spec: Transition,
    num_envs: int | None,
    room: int,
    priority: Prioritized | None,
    device: Device | None,
    min_episode_length: int,
    frame_stack: FrameStack | None,
    starts: Starts | None,
) -> Buffer:
    """A buffer in which each environment has `room` for that many transitions."""
    shard, readable = _Shard(num_envs, room, device), readable_for(room, min_episode_length)
    envs, layout = shard.envs, shard.layout
    advice = "Lower capacity, or raise min_episode_length."
    shard.check_addressable(slots_for(readable, frame_stack) + 1, "{:,} observation slots", advice)

    def buffer(**shared: Any) -> Buffer:
        return Buffer(
            **shared,
            _rows=Headers.empty(spec.reward, envs, room, layout),
            _observations=Observations.empty(spec.obs, envs, readable, frame_stack, layout),
            _action=Columns.empty(spec.action, envs, room, layout),
            _extras=Columns.empty(spec.extras, envs, room, layout),
            _episode_steps=jnp.zeros(envs, jnp.int32),
        )

    return shard.allocate(buffer, spec, (readable, frame_stack, starts), priority, starts)


def empty_ring(
    spec: PyTree,
    num_envs: int | None,
    room: int,
    priority: Prioritized | None,
    device: Device | None,
) -> Ring:
    shard = _Shard(num_envs, room, device)
    shard.check_addressable(room + 1, "{:,} slots")

    def ring(**shared: Any) -> Ring:
        return Ring(**shared, _items=Columns.empty(spec, shard.envs, room, shard.layout))

    return shard.allocate(ring, spec, (), priority, None)


class _Shard:
    """The part of a new store that one device holds, which is all of it unless it is sharded."""

    def __init__(self, num_envs: int | None, room: int, device: Device | None) -> None:
        self._num_envs, self._room, self._device = num_envs, room, device
        self._capacity = room * (num_envs or 1)
        self._shards = check_device(device, num_envs, self._capacity)
        self.envs = (num_envs or 1) // (self._shards.count if self._shards else 1)
        self.layout = Layout.for_platform(platform_of(device), room)

    def check_addressable(self, per_env: int, what: str, advice: str = "Lower capacity.") -> None:
        if per_env * self.envs > INT32_MAX:
            raise ValueError(
                f"capacity {self._capacity:,} needs {what.format(per_env * self.envs)}, and an "
                f"int32 index can address 2**31 - 1. {advice}"
            )

    def allocate(
        self,
        finish: Callable[..., Any],
        spec: PyTree,
        options: tuple[Any, ...],
        priority: Prioritized | None,
        starts: Starts | None,
    ) -> Any:
        """Makes the fields that buffers and rings share, and has `finish` add the others."""
        envs, room, layout, shards = self.envs, self._room, self.layout, self._shards
        if priority is not None:
            leaves, _ = leaves_for(room, layout.fan_out)
            self.check_addressable(leaves, "a priority tree of {:,} leaves")
        mark = marks.make(layout, spec, self._num_envs or 1, room, priority is not None, options)

        def make(priority: Prioritized | None) -> Any:
            first_env = jax.lax.axis_index(shards.axis_name) * envs if shards else None
            queue = starts and StartQueue.empty(
                starts, Streams.empty(envs, room, first_env), layout
            )
            return finish(
                _streams=Streams.empty(envs, room, first_env),
                _counts=Counts.zeros(envs),
                _priorities=priority
                and Priorities.empty(priority, envs, room, layout, bool(starts)),
                _starts=queue,
                _layout={mark: jnp.zeros(envs, bool)},
                _has_env_axis=self._num_envs is not None,
                _shards=shards,
            )

        return make_on(self._device, make, priority)
