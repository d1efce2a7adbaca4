"""Allocates the arrays of an empty buffer, ring or pool."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import Device, PyTree
from jaxreplay.checks.scalars import INT32_MAX
from jaxreplay.options import FrameStack, Prioritized, Starts
from jaxreplay.runtime.placement import make_on, platform_of, shards_for
from jaxreplay.storage.eviction.rule import EvictionRule
from jaxreplay.storage.layout import fingerprint
from jaxreplay.storage.layout.platforms import Layout, tree_size_for
from jaxreplay.storage.parts.columns import Columns
from jaxreplay.storage.parts.counts import Counts
from jaxreplay.storage.parts.float_headers import FloatHeaders
from jaxreplay.storage.parts.headers import Headers
from jaxreplay.storage.parts.observations import Observations, readable_slots_for, slots_for
from jaxreplay.storage.parts.occupancy import Occupancy
from jaxreplay.storage.parts.priorities import Priorities
from jaxreplay.storage.parts.score_tree import ScoreTree
from jaxreplay.storage.parts.start_queue import StartQueue
from jaxreplay.storage.parts.streams import Streams
from jaxreplay.storage.store import AnyKind, Buffer


def empty(
    kind: type[AnyKind],
    spec: PyTree,
    num_envs: int | None,
    capacity_per_env: int,
    priority: Prioritized | None,
    device: Device | None,
    min_episode_length: int = 1,
    frame_stack: FrameStack | None = None,
    starts: Starts | None = None,
    differentiable: bool = False,
    rule: EvictionRule | None = None,
) -> AnyKind:
    """Returns an empty store of the class `kind`, from arguments that are already checked.

    `spec` gives the shapes and dtypes of one transition or item. `min_episode_length`,
    `frame_stack` and `differentiable` apply only to a buffer, and `rule` only to a pool.
    """
    all_envs, readable = num_envs or 1, readable_slots_for(capacity_per_env, min_episode_length)
    has_episodes = issubclass(kind, Buffer)
    shards = shards_for(device, num_envs, capacity_per_env * all_envs)
    envs = all_envs // (shards.count if shards else 1)  # the number of environments on one device
    layout = Layout.for_platform(platform_of(device), capacity_per_env)

    def check_addressable(per_env: int, what: str, advice: str = "") -> None:
        """Raises if one device would need more entries than an int32 can index."""
        if per_env * envs > INT32_MAX:
            raise ValueError(
                f"capacity {capacity_per_env * all_envs:,} needs {what.format(per_env * envs)}, "
                f"but an int32 index can address at most 2**31 - 1 on one device. "
                f"Lower capacity{advice}."
            )

    if has_episodes:
        slots = slots_for(readable, frame_stack) + 1
        check_addressable(slots, "{:,} observation slots", ", or raise min_episode_length")
    check_addressable(capacity_per_env + 1, "{:,} slots")
    scored = rule is not None and rule.needs_scores
    if has_tree := priority is not None or scored:
        tree = f"a {'score' if priority is None else 'priority'} tree of {{:,}} leaves"
        check_addressable(tree_size_for(capacity_per_env, layout.fan_out)[0], tree)
    options: tuple[Any, ...] = (readable, frame_stack, starts) if has_episodes else ()
    if starts and not has_episodes:
        options = (starts,)
    if has_episodes and spec.discount is not None:
        # The checksum below covers shapes and dtypes, but not field names. So it cannot tell a
        # discount from an extra of the same shape. This marker keeps such buffers from accepting
        # each other's checkpoints.
        options += ("discount",)
    if differentiable:
        options += ("differentiable",)
    if rule is not None:
        options += (type(rule).__name__, priority is not None)
    layout_key = fingerprint.make(layout, spec, all_envs, capacity_per_env, has_tree, options)

    def one_shard(priority: Prioritized | None) -> AnyKind:
        first_env = jax.lax.axis_index(shards.axis_name) * envs if shards else None
        streams = functools.partial(Streams.empty, envs, capacity_per_env, first_env)
        columns = functools.partial(
            Columns.empty, num_envs=envs, slots=capacity_per_env, layout=layout
        )
        parts: dict[str, Any] = {
            "_streams": streams(),
            "_counts": Counts.zeros(envs),
            "_priorities": priority
            and Priorities.empty(priority, envs, capacity_per_env, layout, starts),
            "_starts": starts and StartQueue.empty(starts, streams(), layout),
            "_layout": {layout_key: jnp.zeros(envs, bool)},
        }
        if has_episodes:
            headers = FloatHeaders if differentiable else Headers
            parts |= {
                "_rows": headers.empty(spec, envs, capacity_per_env, layout),
                "_observations": Observations.empty(spec.obs, envs, readable, frame_stack, layout),
                "_action": columns(spec.action),
                "_extras": columns(spec.extras),
                "_episode_steps": jnp.zeros(envs, jnp.int32),
            }
        else:
            parts["_items"] = columns(spec)
        if rule is not None:
            parts |= {
                "_streams": Occupancy.unoccupied(capacity_per_env, layout),
                "_scores": ScoreTree.empty(1, capacity_per_env, layout) if scored else None,
                "_rule": rule,
            }
        return kind(**parts, _has_env_axis=num_envs is not None, _shards=shards)

    return make_on(device, one_shard, priority)
