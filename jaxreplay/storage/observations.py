"""A ring that stores each observation once: an episode of n steps takes n + 1 adjacent slots."""

import functools
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.checks.options import INT32_MAX
from jaxreplay.frame_stack import FrameStack, arrange, stacked_leaves
from jaxreplay.records import PyTree
from jaxreplay.storage import running, wrap
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.dtypes import decode, encode
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.matching import same_observation
from jaxreplay.storage.packing import Natural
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
        cls,
        spec: PyTree,
        num_envs: int,
        window: int,
        frame_stack: FrameStack | None,
        layout: Layout,
    ) -> Self:
        return cls(
            frames=Columns.allocate(spec, num_envs, slots_for(window, frame_stack), layout),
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
        count = functools.partial(count_at_most, copies=len(self.newest_slot))
        return jax.vmap(count, 1, 1)(lasts, appended)

    def find_beginnings(
        self, obs: PyTree, next_obs: PyTree, where: jax.Array, may_continue: jax.Array
    ) -> jax.Array:
        """Which steps begin an episode, as their `obs` does not continue the step before."""
        previous, _ = running.latest(next_obs, where, self.newest)
        return where & ~(may_continue & same_observation(previous, obs, where.shape))

    def next_slots(self, where: jax.Array, begins: jax.Array) -> jax.Array:
        """Where each step's `next_obs` goes. Its `obs` is in the slot before."""
        return wrap.forward(self.newest_slot[None], slots_taken(where, begins), self.slots)

    def write(self, obs: PyTree, next_obs: PyTree, at: Slots, begins: jax.Array) -> Self:
        """Stores each step's `next_obs` at its slot, and `obs` too where an episode begins."""
        before = Slots(wrap.backward(at.slot, 1, self.slots), begins)
        writes = [(before, jax.tree.map(encode, obs)), (at, jax.tree.map(encode, next_obs))]
        if len(begins) == 1:
            # JAX 0.12.1 makes one kernel of a loop only if its scatters span few enough bytes.
            writes = [jax.tree.map(lambda *both: jnp.concatenate(both), *writes)]
        frames = self.frames
        for slots, items in writes:
            frames = frames.write(slots, items)
        newest = running.latest(next_obs, at.where, self.newest)[1]
        return self.replace(frames=frames, newest_slot=at.slot[-1], newest=newest)

    def read(
        self,
        env: jax.Array,
        slot: jax.Array,
        step: jax.Array,
        valid: jax.Array,
        lazily: bool = False,
    ) -> PyTree:
        """Reads the observations that come `step` steps into their episode; zeros if invalid."""

        def read_leaf(packing: Natural, array: jax.Array, stacked: bool) -> jax.Array:
            def at(slots: jax.Array) -> jax.Array:
                return packing.read(array, self.frames.address(env, slots), lazily)

            def in_two_parts(slots: jax.Array) -> jax.Array:
                # A CPU fuses only a gather with one user, and the newest frame often has a second.
                parts = jnp.split(slots, [slots.shape[-1] - 1], axis=-1)
                return jnp.concatenate([at(part) for part in parts], slot.ndim)

            stack, dtype = self.frame_stack, packing.spec.dtype
            if stack is None or not stacked:
                return decode(at(jnp.where(valid, slot, self.slots)), dtype)
            slots = self._stack_slots(stack, slot[..., None], step[..., None], valid[..., None])
            if lazily or not has_wide_rows(array) or stack.size == 1:
                frames = at(slots)
            else:
                frames = jax.lax.platform_dependent(slots, cpu=in_two_parts, default=at)
            return decode(arrange(stack, frames, slot.ndim), dtype)

        return self.frames.map(read_leaf, stacked_leaves(self.frame_stack, self.frames.spec))

    def _stack_slots(
        self, stack: FrameStack, slot: jax.Array, step: jax.Array, valid: jax.Array
    ) -> jax.Array:
        age = jnp.arange(stack.size - 1, -1, -1, dtype=jnp.int32)
        age = jnp.expand_dims(age, range(slot.ndim - 1))
        if stack.padding == "zeros":
            valid = valid & (age <= step)
        return jnp.where(valid, wrap.backward(slot, jnp.minimum(age, step), self.slots), self.slots)
