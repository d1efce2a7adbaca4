"""Writing a block of steps, `[time, num_envs, ...]`, to the parts of a buffer or a ring at once."""

import jax
import jax.numpy as jnp

from jaxreplay.records import PyTree, Transition
from jaxreplay.storage import running, wrap
from jaxreplay.storage.counts import Counts
from jaxreplay.storage.observations import slots_taken
from jaxreplay.storage.rows import MAX_STEP, Row, Rows
from jaxreplay.storage.state import Buffer, Ring, Store
from jaxreplay.storage.streams import MOST_RETIRED, Growth
from jaxreplay.xla import after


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
        _counts=_counted(ring, growth, mask & ~fits, priority),
    )


def write_transitions(
    buffer: Buffer, steps: Transition, mask: jax.Array, fits: jax.Array, priority: jax.Array | None
) -> Buffer:
    """Writes the transitions that `mask` picks, refusing those that do not `fit`."""
    keep, refused = mask & fits, mask & ~fits
    # A refused step leaves a gap, which no later step may bridge.
    ends = steps.terminated | steps.truncated | refused
    was_open, is_open = running.latest(~ends, mask, buffer._episode_steps > 0)
    observations, obs_slot, begins = buffer._observations.append(
        steps.obs, steps.next_obs, keep, was_open
    )
    breaks = was_open & begins
    number, episode_steps = running.count_since(begins, keep, buffer._episode_steps)
    number = jnp.minimum(number, MAX_STEP)

    growth = buffer._streams.append(keep, _count_expired(buffer, keep, begins))
    streams, new = growth.after, growth.new
    row = Row(obs_slot, number, steps.terminated, steps.truncated, steps.reward)
    rows = buffer._rows.write(new, row).truncate(growth.preceding(breaks | was_open & refused))

    starts, joining = buffer._starts, None
    leaving = growth.retired if _can_evict(buffer) else None
    if starts is not None:
        stack_is_full = _start_has_full_stack(buffer, rows, new.slot, number)
        starts, leaving, joining = starts.follow(growth, begins, number, stack_is_full)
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
        _episode_steps=jnp.where(is_open, jnp.minimum(episode_steps, MAX_STEP), 0),
        _counts=_counted(buffer, growth, refused, priority, breaks=breaks.sum(0)),
    )


def _counted(
    store: Store, growth: Growth, refused: jax.Array, priority: jax.Array | None, **more: jax.Array
) -> Counts:
    if priority is not None:
        refused |= growth.new.where & ~jnp.isfinite(priority)
    overwritten = growth.overwritten
    evicted = growth.retired_by[-1] - overwritten
    return store._counts.add(
        overwritten=overwritten, evicted=evicted, refused=refused.sum(0), **more
    )


def _can_evict(buffer: Buffer) -> bool:
    return buffer._observations.window < MOST_RETIRED * buffer._streams.length


def _count_expired(buffer: Buffer, keep: jax.Array, begins: jax.Array) -> jax.Array | int:
    """How many transitions have lost their observation by each step."""
    if not _can_evict(buffer):
        return 0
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
    return first >= stack.size - 1
