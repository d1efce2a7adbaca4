"""The buffer: its parts, and how one step is written to them."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.records import Transition
from jaxreplay.storage import ring
from jaxreplay.storage.counts import Counts
from jaxreplay.storage.observations import Observations
from jaxreplay.storage.ring import Rings
from jaxreplay.storage.rows import MAX_STEP, Row, Rows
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


def write_step(buffer: Buffer, step: Transition, mask: jax.Array, fits: jax.Array) -> Buffer:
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
    return buffer.replace(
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


def _count_expiring(buffer: Buffer, appended: jax.Array) -> jax.Array:
    """How many transitions lose their observation to `appended` new ones: two at most."""
    streams, observations = buffer._streams, buffer._observations
    if observations.window >= 2 * streams.length:
        return jnp.zeros_like(appended)
    offset = jnp.arange(2, dtype=jnp.int32)[:, None]
    envs = streams.envs[None]
    oldest = buffer._rows.read(envs, streams.slot_at(envs, offset))
    expiring = (offset < streams.size[None]) & observations.expires(oldest.obs_slot, appended)
    return expiring.sum(0, dtype=jnp.int32)
