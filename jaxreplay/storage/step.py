"""Writing one step of every environment to the parts of a buffer or a ring."""

import jax
import jax.numpy as jnp

from jaxreplay.records import PyTree, Transition
from jaxreplay.storage import wrap
from jaxreplay.storage.rows import MAX_STEP, Row
from jaxreplay.storage.state import Buffer, Ring
from jaxreplay.storage.streams import MOST_RETIRED
from jaxreplay.xla import after


def write_item(
    ring: Ring, item: PyTree, mask: jax.Array, fits: jax.Array, priority: jax.Array | None
) -> Ring:
    """Writes leaves `[num_envs, ...]` where `mask` is set, refusing rows that do not `fit`."""
    keep, refused = mask & fits, mask & ~fits
    overwritten = (keep & (ring._streams.size == ring._streams.length)).astype(jnp.int32)
    streams = ring._streams.retire(overwritten)
    if priority is not None:
        refused |= keep & ~jnp.isfinite(priority)
    return ring.replace(
        _streams=streams.grow(keep),
        _items=ring._items.write(streams.head, item, keep),
        _priorities=ring._priorities and ring._priorities.add(streams.head, keep, priority),
        _counts=ring._counts.add(overwritten=overwritten, refused=refused),
    )


def write_step(
    buffer: Buffer, step: Transition, mask: jax.Array, fits: jax.Array, priority: jax.Array | None
) -> Buffer:
    """Writes leaves `[num_envs, ...]` where `mask` is set, refusing rows that do not `fit`."""
    streams, observations = buffer._streams, buffer._observations
    keep, refused = mask & fits, mask & ~fits
    running = buffer._episode_steps > 0
    continues = keep & running & observations.ends_with(step.obs)
    begins = keep & ~continues
    # A refused step leaves a gap, which no later step may bridge.
    interrupted = running & mask & ~continues

    overwritten = (keep & (streams.size == streams.length)).astype(jnp.int32)
    appended = keep.astype(jnp.int32) + begins.astype(jnp.int32)
    retired = jnp.maximum(overwritten, _count_expiring(buffer, appended))
    streams = streams.retire(retired)
    # The slot now depends on the rows read above, which lets XLA write them in place.
    slot, streams = streams.head, streams.grow(keep)
    number = jnp.where(continues, buffer._episode_steps, 0)

    starts, joining = buffer._starts, None
    leaving = buffer._streams.oldest(retired, MOST_RETIRED) if _can_evict(buffer) else None
    if starts is not None:
        stack_is_full, slot = _start_has_full_stack(buffer, slot, number)
        starts, leaving = starts.drop(buffer._streams, retired)
        starts, joining = starts.admit(streams, keep, number, stack_is_full)

    observations, obs_slot = observations.append(step.obs, step.next_obs, begins, keep)
    rows = buffer._rows.truncate(wrap.backward(slot, 1, streams.length), interrupted)
    rows = rows.write(
        slot, Row(obs_slot, number, step.terminated, step.truncated, step.reward), keep
    )
    ends = step.terminated | step.truncated | refused
    episode_steps = jnp.where(ends, 0, jnp.minimum(number + 1, MAX_STEP))
    if priority is not None:
        refused |= keep & ~jnp.isfinite(priority)
    priorities = buffer._priorities
    return buffer.replace(
        _priorities=priorities and priorities.add(slot, keep, priority, leaving, joining),
        _starts=starts,
        _streams=streams,
        _rows=rows,
        _observations=observations,
        _action=buffer._action.write(slot, step.action, keep),
        _extras=buffer._extras.write(slot, step.extras, keep),
        _episode_steps=jnp.where(mask, episode_steps, buffer._episode_steps),
        _counts=buffer._counts.add(
            overwritten=overwritten,
            evicted=retired - overwritten,
            breaks=interrupted & keep,
            refused=refused,
        ),
    )


def _can_evict(buffer: Buffer) -> bool:
    return buffer._observations.window < 2 * buffer._streams.length


def _count_expiring(buffer: Buffer, appended: jax.Array) -> jax.Array:
    """How many transitions lose their observation to `appended` new ones."""
    streams, observations = buffer._streams, buffer._observations
    if not _can_evict(buffer):
        return jnp.zeros_like(appended)
    offset = jnp.arange(MOST_RETIRED, dtype=jnp.int32)[:, None]
    envs = streams.envs[None]
    oldest = buffer._rows.read(envs, streams.slot_at(envs, offset))
    expiring = (offset < streams.size[None]) & observations.expires(oldest.obs_slot, appended)
    return expiring.sum(0, dtype=jnp.int32)


def _start_has_full_stack(
    buffer: Buffer, slot: jax.Array, number: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Whether the start that a new step completes passes `full_stack`. Also returns `slot`."""
    assert buffer._starts is not None
    rule, streams, stack = buffer._starts.rule, buffer._streams, buffer._observations.frame_stack
    if stack is None or not rule.full_stack:
        return jnp.ones(slot.shape, bool), slot
    first = number - (rule.length - 1)
    if rule.cross_episodes and rule.length > 1:
        start = wrap.backward(slot, rule.length - 1, streams.length)
        first = buffer._rows.read(streams.envs, start).step
        slot = after(slot, first)
    return first >= stack.size - 1, slot
