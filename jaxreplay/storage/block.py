"""Writing a block of steps, `[time, num_envs, ...]`, to the parts of a buffer or a ring at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.compiling import vary_with
from jaxreplay.records import PyTree, Transition
from jaxreplay.storage import running, wrap
from jaxreplay.storage.observations import slots_taken
from jaxreplay.storage.rows import MAX_STEP, Row, Rows
from jaxreplay.storage.state import Buffer, Ring
from jaxreplay.storage.streams import MOST_RETIRED, Growth, Slots, Streams
from jaxreplay.xla import after, materialize_on_accelerator


def longest_block(store: Buffer | Ring) -> int:
    """The most steps that never push out one of their own, nor a row that they have to read."""
    steps = store._streams.length
    if isinstance(store, Ring):
        return steps
    return min(steps - _look_back(store), store._observations.window // MOST_RETIRED)


def write_items(
    ring: Ring, items: PyTree, mask: jax.Array, fits: jax.Array, priority: jax.Array | None
) -> Ring:
    """Writes the items that `mask` picks, refusing those that do not `fit`."""
    growth = ring._streams.append(mask & fits)
    return ring.replace(
        _streams=growth.after,
        _items=ring._items.write(growth.new, items),
        _priorities=ring._priorities and ring._priorities.add(growth.new, priority),
        _counts=ring._counts.add(**_events(growth, mask & ~fits, priority)),
    )


def write_transitions(
    buffer: Buffer, steps: Transition, mask: jax.Array, fits: jax.Array, priority: jax.Array | None
) -> Buffer:
    """Writes the transitions that `mask` picks, refusing those that do not `fit`."""
    growth, begins, plan = _plan(buffer, steps, mask, fits, priority)
    # A CPU simplifies much if the mask is a constant. An accelerator would spend a kernel on it.
    keep = jax.lax.platform_dependent(
        cpu=lambda: vary_with(growth.new.where, plan.slot), default=lambda: plan.slot >= 0
    )
    streams, number, new = plan.streams, plan.number, Slots(plan.slot, keep)
    next_slots = Slots(plan.next_slot, keep)
    observations = buffer._observations.write(steps.obs, steps.next_obs, next_slots, begins)
    obs_slot = wrap.backward(plan.next_slot, 1, observations.slots)
    row = Row(obs_slot, number, steps.terminated, steps.truncated, steps.reward)
    rows = buffer._rows.write(new, row, plan.cut, plan.last_step)

    leaving = streams.emptied(MOST_RETIRED * len(mask)) if _can_evict(buffer) else None
    starts, joining = buffer._starts, None
    if starts is not None:
        stack_is_full = _start_has_full_stack(buffer, rows, new.slot, number)
        starts, leaving, joining = starts.follow(growth, begins, number, stack_is_full)
        starts = materialize_on_accelerator(starts)  # for the same reason as the plan
        if _look_back(buffer):  # the next write to the rows has to wait for that read
            streams = streams.replace(size=after(streams.size, stack_is_full))
    return buffer.replace(
        _priorities=buffer._priorities and buffer._priorities.add(new, priority, leaving, joining),
        _starts=starts,
        _streams=streams,
        _rows=rows,
        _observations=observations,
        _action=buffer._action.write(new, steps.action),
        _extras=buffer._extras.write(new, steps.extras),
        _episode_steps=plan.episode_steps,
        _counts=buffer._counts.add(**plan.events),
    )


class _Plan(NamedTuple):
    """Where a block goes, and the cursors after it. Arrays are `[time, num_envs]` or `[num_envs]`.

    An accelerator finishes all of this first. XLA would otherwise repeat parts of it in each
    scatter, and copy every cursor so that those can still read the old one.
    """

    streams: Streams
    episode_steps: jax.Array
    events: dict[str, jax.Array]
    slot: jax.Array  # of each step's row; -1 if it is left out
    next_slot: jax.Array  # of its `next_obs`
    number: jax.Array  # in its episode
    cut: Slots  # the rows that now read as truncated
    last_step: jax.Array  # the number of the newest step before the block


def _plan(
    buffer: Buffer, steps: Transition, mask: jax.Array, fits: jax.Array, priority: jax.Array | None
) -> tuple[Growth, jax.Array, _Plan]:
    """Also returns what becomes of the streams, and which steps begin an episode."""
    keep, refused = mask & fits, mask & ~fits
    # A refused step leaves a gap, which no later step may bridge.
    ends = steps.terminated | steps.truncated | refused
    was_open, is_open = running.latest(~ends, mask, buffer._episode_steps > 0)
    begins = buffer._observations.find_beginnings(steps.obs, steps.next_obs, keep, was_open)
    # What follows is elementwise for one step, so that one kernel updates the cursors in place.
    begins, expired = materialize_on_accelerator((begins, _count_expired(buffer, keep, begins)))
    breaks, growth = was_open & begins, buffer._streams.append(keep, expired)
    number, episode_steps = running.count_since(begins, keep, buffer._episode_steps)
    plan = _Plan(
        streams=growth.after,
        # It stops one above the step numbers, so that `last_step` is right even there.
        episode_steps=jnp.where(is_open, jnp.minimum(episode_steps, MAX_STEP + 1), 0),
        events=_events(growth, refused, priority) | {"breaks": breaks.sum(0)},
        slot=jnp.where(keep, growth.new.slot, -1),
        next_slot=buffer._observations.next_slots(keep, begins),
        number=jnp.minimum(number, MAX_STEP),
        cut=growth.preceding(breaks | was_open & refused),
        last_step=buffer._episode_steps - 1,
    )
    return growth, begins, materialize_on_accelerator(plan)


def _events(growth: Growth, refused: jax.Array, priority: jax.Array | None) -> dict[str, jax.Array]:
    if priority is not None:
        refused |= growth.new.where & ~jnp.isfinite(priority)
    overwritten = growth.overwritten
    evicted = growth.retired_by[-1] - overwritten
    return {"overwritten": overwritten, "evicted": evicted, "refused": refused.sum(0)}


def _can_evict(buffer: Buffer) -> bool:
    return buffer._observations.window < MOST_RETIRED * buffer._streams.length


def _count_expired(buffer: Buffer, keep: jax.Array, begins: jax.Array) -> jax.Array | None:
    """How many transitions have lost their observation by each step."""
    if not _can_evict(buffer):
        return None
    streams = buffer._streams
    oldest = streams.oldest(streams.size, MOST_RETIRED * len(keep))
    obs_slot = buffer._rows.read(streams.envs[None], oldest.slot).obs_slot
    return buffer._observations.count_expired(obs_slot, oldest.where, slots_taken(keep, begins))


def _look_back(buffer: Buffer) -> int:
    """How far before a new step the row lies that tells if its start has a full stack."""
    rule = buffer._starts and buffer._starts.rule
    return rule.length - 1 if rule and rule.full_stack and rule.cross_episodes else 0


def _start_has_full_stack(
    buffer: Buffer, rows: Rows, slot: jax.Array, number: jax.Array
) -> jax.Array:
    """Whether the start that each new step completes passes `full_stack`."""
    assert buffer._starts is not None
    rule, streams, stack = buffer._starts.rule, buffer._streams, buffer._observations.frame_stack
    if stack is None or not rule.full_stack:
        return jnp.ones(slot.shape, bool)
    first = number - (rule.length - 1)
    if distance := _look_back(buffer):
        first = rows.read(streams.envs[None], wrap.backward(slot, distance, streams.length)).step
        first = materialize_on_accelerator(first)
    return first >= stack.size - 1
