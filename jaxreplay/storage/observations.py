"""A ring that stores each observation once: an episode of n steps takes n + 1 adjacent slots."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.checks.options import INT32_MAX
from jaxreplay.frame_stack import FrameStack, arrange, stacked_leaves
from jaxreplay.records import PyTree
from jaxreplay.storage import running, wrap
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.matching import same_observation
from jaxreplay.storage.streams import Slots
from jaxreplay.xla import count_at_most, has_wide_rows


def window_for(length: int, min_episode_length: int) -> int:
    """The most slots that `length` consecutive transitions take, partial episodes included."""
    episodes = 1 + -(-(length - 1) // min_episode_length)
    return length + episodes


def min_episode_length_for(length: int, window: int) -> int:
    """The least that `window_for` turns into this window."""
    return max(-(-(length - 1) // max(window - length - 1, 1)), 1)


def slots_for(window: int, frame_stack: FrameStack | None) -> int:
    return window + (frame_stack.size - 1 if frame_stack else 0)


def slots_taken(where: jax.Array, begins: jax.Array) -> jax.Array:
    """By each step of a block: one for every step, and one more where an episode begins."""
    return running.count(where) + running.count(begins)


class Observations(struct.PyTreeNode):
    """A transition can be read while its `obs` is among the newest `window` slots.

    With a frame stack the ring is longer than that by the stack's history, so a transition that
    can be read always has all of its frames.
    """

    frames: Columns
    newest_slot: jax.Array  # [num_envs]
    newest: PyTree  # a copy of that slot, so that finding a break reads nothing from the ring
    window: int = struct.field(pytree_node=False)
    frame_stack: FrameStack | None = struct.field(pytree_node=False)

    @classmethod
    def allocate(
        cls, spec: PyTree, num_envs: int, window: int, frame_stack: FrameStack | None
    ) -> Self:
        return cls(
            frames=Columns.allocate(spec, num_envs, slots_for(window, frame_stack)),
            newest_slot=jnp.zeros(num_envs, jnp.int32),
            newest=jax.tree.map(lambda s: jnp.zeros((num_envs, *s.shape), s.dtype), spec),
            window=window,
            frame_stack=frame_stack,
        )

    @property
    def slots(self) -> int:
        return self.frames.length

    def count_expired(self, slot: jax.Array, held: jax.Array, appended: jax.Array) -> jax.Array:
        """How many of these slots, oldest first, leave the window as more are `appended`.

        All arrays have the environments on their second axis.
        """
        newer = wrap.backward(self.newest_slot[None], slot, self.slots)
        lasts = jnp.where(held, self.window - newer, INT32_MAX)
        return jax.vmap(count_at_most, 1, 1)(lasts, appended)

    def append(
        self, obs: PyTree, next_obs: PyTree, where: jax.Array, may_continue: jax.Array
    ) -> tuple[Self, jax.Array, jax.Array]:
        """Stores each step's `next_obs`, after its `obs` unless that continues the step before.

        Also returns the slots of `obs`, and where it was stored, which begins an episode.
        """
        previous, newest = running.latest(next_obs, where, self.newest)
        begins = where & ~(may_continue & same_observation(previous, obs, where.shape))
        next_slot = wrap.forward(self.newest_slot[None], slots_taken(where, begins), self.slots)
        obs_slot = wrap.backward(next_slot, 1, self.slots)
        writes = [(Slots(obs_slot, begins), obs), (Slots(next_slot, where), next_obs)]
        if len(where) == 1:
            # JAX 0.12.1 makes one kernel of a loop only if its scatters span few enough bytes.
            writes = [jax.tree.map(lambda *both: jnp.concatenate(both), *writes)]
        frames = self.frames
        for at, items in writes:
            frames = frames.write(at, items)
        written = self.replace(frames=frames, newest_slot=next_slot[-1], newest=newest)
        return written, obs_slot, begins

    def read(
        self,
        env: jax.Array,
        slot: jax.Array,
        step: jax.Array,
        valid: jax.Array,
        lazily: bool = False,
    ) -> PyTree:
        """Reads the observations that come `step` steps into their episode; zeros if invalid."""

        def read_leaf(items: jax.Array, stacked: bool) -> jax.Array:
            frames, stack = Columns(items, self.slots), self.frame_stack
            if stack is None or not stacked:
                return frames.read(env, jnp.where(valid, slot, self.slots), lazily)
            slots = self._stack_slots(stack, slot[..., None], step[..., None], valid[..., None])
            if lazily or not has_wide_rows(items) or stack.size == 1:
                return arrange(stack, frames.read(env, slots, lazily), slot.ndim)
            # XLA fuses only a gather with one user, and the newest frame often has a second.
            parts = [frames.read(env, part) for part in jnp.split(slots, [stack.size - 1], axis=-1)]
            return arrange(stack, jnp.concatenate(parts, slot.ndim), slot.ndim)

        chosen = stacked_leaves(self.frame_stack, self.frames.spec)
        return jax.tree.map(read_leaf, self.frames.items, chosen)

    def _stack_slots(
        self, stack: FrameStack, slot: jax.Array, step: jax.Array, valid: jax.Array
    ) -> jax.Array:
        age = jnp.arange(stack.size - 1, -1, -1, dtype=jnp.int32)
        age = jnp.expand_dims(age, range(slot.ndim - 1))
        if stack.padding == "zeros":
            valid = valid & (age <= step)
        return jnp.where(valid, wrap.backward(slot, jnp.minimum(age, step), self.slots), self.slots)
