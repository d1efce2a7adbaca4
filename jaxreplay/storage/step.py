"""Writing one step of every environment to the parts of a buffer."""

import jax
import jax.numpy as jnp

from jaxreplay.records import Transition
from jaxreplay.storage import ring
from jaxreplay.storage.priorities import Priorities
from jaxreplay.storage.rows import MAX_STEP, Row
from jaxreplay.storage.state import Buffer

# A step stores at most two observations, and no two transitions start at the same one.
_MOST_RETIRED = 2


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
    slot = streams.head

    observations, obs_slot = observations.append(step.obs, step.next_obs, begins, keep)
    number = jnp.where(continues, buffer._episode_steps, 0)
    rows = buffer._rows.truncate(ring.backward(slot, 1, streams.length), interrupted)
    rows = rows.write(
        slot, Row(obs_slot, number, step.terminated, step.truncated, step.reward), keep
    )
    ends = step.terminated | step.truncated | refused
    episode_steps = jnp.where(ends, 0, jnp.minimum(number + 1, MAX_STEP))
    if priority is not None:
        refused |= keep & ~jnp.isfinite(priority)
    return buffer.replace(
        _priorities=_prioritize(buffer, slot, keep, retired, priority),
        _streams=streams.grow(keep),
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
    offset = jnp.arange(_MOST_RETIRED, dtype=jnp.int32)[:, None]
    envs = streams.envs[None]
    oldest = buffer._rows.read(envs, streams.slot_at(envs, offset))
    expiring = (offset < streams.size[None]) & observations.expires(oldest.obs_slot, appended)
    return expiring.sum(0, dtype=jnp.int32)


def _prioritize(
    buffer: Buffer, slot: jax.Array, keep: jax.Array, retired: jax.Array, priority: jax.Array | None
) -> Priorities | None:
    """Gives the new transitions their mass, and takes it from those that `buffer` retires."""
    priorities, streams = buffer._priorities, buffer._streams
    if priorities is None:
        return None
    priority = priorities.or_default(priority)
    changes = [(slot, priorities.mass(priority), keep)]
    if _can_evict(buffer):
        for offset in range(_MOST_RETIRED):
            oldest = ring.forward(streams.tail, offset, streams.length)
            changes.append((oldest, jnp.zeros_like(priority), offset < retired))
    slots, masses, where = (jnp.stack(column) for column in zip(*changes, strict=True))
    return priorities.seen(priority, keep).set_masses(streams.envs[None], slots, masses, where)
