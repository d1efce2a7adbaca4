"""A ring that stores each observation once: an episode of n steps takes n + 1 adjacent slots."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.frame_stack import FrameStack, arrange, stacked_leaves
from jaxreplay.records import PyTree
from jaxreplay.storage import wrap
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.matching import same_observation
from jaxreplay.xla import select


def window_for(length: int, min_episode_length: int) -> int:
    """The most slots that `length` consecutive transitions take, partial episodes included."""
    episodes = 1 + -(-(length - 1) // min_episode_length)
    return length + episodes


def min_episode_length_for(length: int, window: int) -> int:
    """The least that `window_for` turns into this window."""
    return max(-(-(length - 1) // max(window - length - 1, 1)), 1)


def slots_for(window: int, frame_stack: FrameStack | None) -> int:
    return window + (frame_stack.size - 1 if frame_stack else 0)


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

    def ends_with(self, obs: PyTree) -> jax.Array:
        return same_observation(self.newest, obs, len(self.newest_slot))

    def expires(self, slot: jax.Array, appended: jax.Array) -> jax.Array:
        """Whether `slot`, `[..., num_envs]`, leaves the window if `appended` more are written."""
        newer = wrap.backward(self.newest_slot[None], slot, self.slots)
        return newer >= self.window - appended[None]

    def append(
        self, obs: PyTree, next_obs: PyTree, begins: jax.Array, where: jax.Array
    ) -> tuple[Self, jax.Array]:
        """Stores `next_obs`, after `obs` where an episode `begins`. Also returns `obs`'s slot."""
        obs_slot = wrap.forward(self.newest_slot, begins.astype(jnp.int32), self.slots)
        next_slot = wrap.forward(obs_slot, where.astype(jnp.int32), self.slots)
        both = jax.tree.map(
            lambda *pair: jnp.stack(pair, axis=1),
            (obs_slot, obs, begins),
            (next_slot, next_obs, where),
        )
        frames = self.frames.write(*both)
        newest = jax.tree.map(lambda new, old: select(where, new, old), next_obs, self.newest)
        return self.replace(frames=frames, newest_slot=next_slot, newest=newest), obs_slot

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
            return arrange(stack, frames.read(env, slots, lazily), slot.ndim)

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
