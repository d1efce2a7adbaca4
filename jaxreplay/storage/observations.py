"""Stores observations so that a step's `next_obs` and the next step's `obs` share one slot.

Each environment has a circular array of observations, whose positions are called *slots*. An
episode of n steps takes n + 1 adjacent slots. Each transition records the slot of its `obs`, and
its `next_obs` is in the following slot. The picture shows an episode a of 3 steps, followed by the
first 2 steps of an episode b. A3 is the final observation of episode a.

    transitions            a0   a1   a2        b0   b1
                           |    |    |         |    |
    observations    ...    A0   A1   A2   A3   B0   B1   B2   ...
                                                         ^ newest_slot

A transition is evicted once its `obs` is too old. `readable` is the limit: the `obs` must be among
the newest `readable` observations.

With stacks of k frames, the array has k - 1 extra slots. They keep the earlier frames that the
oldest transition's stack needs.
"""

from __future__ import annotations

import collections
import functools
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from typing_extensions import Self

from jaxreplay.aliases import PyTree
from jaxreplay.checks.scalars import INT32_MAX
from jaxreplay.options import FrameStack, arrange, stacked_leaves
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.packing import Layout, Natural, decode, encode
from jaxreplay.storage.slots import Slots
from jaxreplay.xla import cumulative
from jaxreplay.xla.indexing import count_at_most, has_wide_entries, wrap_backward, wrap_forward

# A step stores at most two observations: always its `next_obs`, and also its `obs` if it is the
# first step of an episode.
MAX_SLOTS_PER_STEP = 2
FIRST_SLOT = 1  # where a new buffer stores its first observation
# The `min_episode_length` that errors suggest. Up to release 0.3, it was the default for frame
# stacks and large observations, so stored buffers have it.
USUAL_EPISODE_LENGTH = 16

# XLA may compute the same observation twice, once as `next_obs` and once as `obs`, and round it
# differently. Two float32 or float64 values therefore count as equal if they are at most this many
# representable floats apart (ULPs, or units in the last place).
_ULPS = 4
# Comparing many small arrays one by one is slow to compile. So small arrays of one dtype are
# concatenated, if there are more than `_MAX_SEPARATE_LEAVES` of them. "Small" means at most
# `_SMALL_LEAF_SIZE` elements.
_MAX_SEPARATE_LEAVES, _SMALL_LEAF_SIZE = 8, 256


def readable_slots_for(capacity_per_env: int, min_episode_length: int) -> int:
    """Returns the most observations that `capacity_per_env` consecutive transitions can need.

    Each transition needs one observation, and each episode needs one more. The first and last
    episodes may be only partly stored, and they count too.
    """
    episodes = 1 + -(-(capacity_per_env - 1) // min_episode_length)
    return capacity_per_env + episodes


def min_episode_length_for(capacity_per_env: int, readable: int) -> int:
    """Returns the smallest `min_episode_length` that gives `readable` observations."""
    return max(-(-(capacity_per_env - 1) // max(readable - capacity_per_env - 1, 1)), 1)


def slots_for(readable: int, frame_stack: FrameStack | None) -> int:
    """Returns an environment's number of slots, with room for the oldest stack's frames."""
    return readable + (frame_stack.size - 1 if frame_stack else 0)


def slots_taken(kept: jax.Array, begins: jax.Array) -> jax.Array:
    """Returns the running total of observations that the new steps store, along the time axis.

    Each `kept` step stores its `next_obs`. A step that `begins` an episode also stores its `obs`.
    """
    return cumulative.count(kept) + cumulative.count(begins)


class Observations(struct.PyTreeNode):
    frames: Columns  # all stored observations, whether or not they are images
    newest_slot: jax.Array  # [num_envs]
    # A copy of each environment's latest `next_obs`. If the next step's `obs` differs from it, the
    # environment must have been reset. It is kept separately because reading it from `frames` just
    # before a write would make XLA copy all of `frames`.
    newest: PyTree
    readable: int = struct.field(pytree_node=False)
    frame_stack: FrameStack | None = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, spec: PyTree, num_envs: int, readable: int, stack: FrameStack | None, layout: Layout
    ) -> Self:
        frames = Columns.empty(spec, num_envs, slots_for(readable, stack), layout)
        newest = jax.tree.map(lambda s: jnp.zeros((num_envs, *s.shape), s.dtype), spec)
        return cls(frames, jnp.zeros(num_envs, jnp.int32), newest, readable, stack)

    @property
    def slots(self) -> int:
        return self.frames.slots

    @property
    def spec(self) -> PyTree:
        return self.frames.spec

    @property
    def arrays(self) -> PyTree:
        return self.frames.items

    def read_frames(self, env: jax.Array, slot: jax.Array) -> PyTree:
        """Returns the observations at `slot` as they were added, without stacking them."""
        return self.frames.read(env, slot)

    def find_beginnings(
        self, obs: PyTree, next_obs: PyTree, kept: jax.Array, was_running: jax.Array
    ) -> jax.Array:
        """Marks the new steps that follow an episode's end, or an unflagged reset.

        A reset is unflagged if the step's `obs` differs from the previous `next_obs`.
        """
        if cumulative.is_all_true(kept):
            # Comparing in two parts avoids making a shifted copy of all the observations.
            time, envs = kept.shape
            first = jax.tree.map(lambda x: x[None], self.newest), jax.tree.map(lambda x: x[:1], obs)
            later = jax.tree.map(lambda x: x[:-1], next_obs), jax.tree.map(lambda x: x[1:], obs)
            same = _same_observation(*first, (1, envs)), _same_observation(*later, (time - 1, envs))
            return ~(was_running & jnp.concatenate(same))
        previous, _ = cumulative.latest(next_obs, kept, self.newest)
        return kept & ~(was_running & _same_observation(previous, obs, kept.shape))

    def count_unreadable(self, slot: jax.Array, stored: jax.Array, taken: jax.Array) -> jax.Array:
        """Returns a running total of the old transitions whose `obs` is no longer `readable`.

        `slot` has the `obs` slots of the oldest transitions, as `[n, num_envs]`, and `stored` says
        which of those exist. `taken` is the running total of new observations, as `[time,
        num_envs]`.
        """
        newer = wrap_backward(self.newest_slot[None], slot, self.slots)
        lost_at = jnp.where(stored, self.readable - newer, INT32_MAX)
        count = functools.partial(count_at_most, copies=len(self.newest_slot))
        return jax.vmap(count, 1, 1)(lost_at, taken)

    def next_obs_slots(self, kept: jax.Array, begins: jax.Array) -> jax.Array:
        return wrap_forward(self.newest_slot[None], slots_taken(kept, begins), self.slots)

    def write(self, obs: PyTree, next_obs: PyTree, at: Slots, begins: jax.Array) -> Self:
        """Stores each `next_obs` at `at`, and an episode's first `obs` one slot earlier."""
        before = Slots(wrap_backward(at.slot, 1, self.slots), begins)
        # The concatenation below could change the bits of a NaN in a low-precision dtype such as
        # bfloat16. So `encode` first reinterprets such values as integers.
        writes = [(before, jax.tree.map(encode, obs)), (at, jax.tree.map(encode, next_obs))]
        if len(begins) == 1:
            # For a single step, merge the two writes into one. JAX 0.12.1 compiles a CPU loop into
            # one fast kernel only if the loop touches under 1 GiB. Every write counts as touching
            # the whole array. For several steps, merging would copy all the new observations, so it
            # is not done.
            writes = [jax.tree.map(lambda *both: jnp.concatenate(both), *writes)]
        frames = self.frames
        for slots, items in writes:
            frames = frames.write(slots, items)
        _, newest = cumulative.latest(next_obs, at.used, self.newest)
        return self.replace(frames=frames, newest_slot=at.slot[-1], newest=newest)

    def read(
        self, env: jax.Array, slot: jax.Array, step: jax.Array, valid: jax.Array, fused: bool
    ) -> PyTree:
        """Returns the observations stored at position `slot`, stacking frames if that option is on.

        `step` is each observation's position in its episode. It keeps a stack from reaching back
        into the previous episode. Where `valid` is false, the result is zeros.
        """
        frames, stack, blank = self.frames, self.frame_stack, self.slots
        if stack is None:
            return frames.read(env, jnp.where(valid, slot, blank), fused)

        def read_leaf(packing: Natural, array: jax.Array, stacked: bool) -> jax.Array:
            def at(slots: jax.Array) -> jax.Array:
                return packing.read(array, frames.address(env, slots), fused)

            def history_then_newest(slots: jax.Array) -> jax.Array:
                # Read the newest frame of the stack separately from the older frames, because it is
                # often used twice. A CPU merges a read into the next operation only if the result
                # is used once. If all frames were read together, they would all be written to a
                # temporary array first.
                parts = jnp.split(slots, [slots.shape[-1] - 1], axis=-1)
                return jnp.concatenate([at(part) for part in parts], slot.ndim)

            if not stacked:
                return decode(at(jnp.where(valid, slot, blank)), packing.spec.dtype)
            slots = self._stack_slots(stack, slot[..., None], step[..., None], valid[..., None])
            if fused or not has_wide_entries(array) or stack.size == 1:
                read = at(slots)
            else:
                read = jax.lax.platform_dependent(slots, cpu=history_then_newest, default=at)
            return decode(arrange(stack, read, slot.ndim), packing.spec.dtype)

        return frames.map(read_leaf, stacked_leaves(stack, frames.spec))

    def _stack_slots(
        self, stack: FrameStack, slot: jax.Array, step: jax.Array, valid: jax.Array
    ) -> jax.Array:
        """Returns the slots of the frames in the stack that ends at `slot`, oldest first.

        A frame from before the episode's start is the blank slot, or else the episode's first
        frame.
        """
        age = jnp.arange(stack.size - 1, -1, -1, dtype=jnp.int32)
        age = jnp.expand_dims(age, range(slot.ndim - 1))
        if stack.padding == "zeros":
            valid = valid & (age <= step)
        return jnp.where(valid, wrap_backward(slot, jnp.minimum(age, step), self.slots), self.slots)


def _same_observation(left: PyTree, right: PyTree, rows: tuple[int, ...]) -> jax.Array:
    """Returns whether two batches of observations match, as a boolean array of shape `rows`."""
    differs = jnp.zeros(rows, bool)
    for a, b in zip(_join_small_leaves(left, rows), _join_small_leaves(right, rows), strict=True):
        differs |= _differs(a, b, len(rows))
    return ~differs


def _join_small_leaves(tree: PyTree, rows: tuple[int, ...]) -> list[jax.Array]:
    large: list[jax.Array] = []
    small: dict[jnp.dtype, list[jax.Array]] = collections.defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        (small[leaf.dtype] if leaf.size <= _SMALL_LEAF_SIZE * math.prod(rows) else large).append(
            leaf
        )
    for leaves in small.values():
        if len(leaves) > _MAX_SEPARATE_LEAVES:
            leaves = [jnp.concatenate([leaf.reshape(*rows, -1) for leaf in leaves], -1)]
        large += leaves
    return large


def _differs(a: jax.Array, b: jax.Array, row_axes: int) -> jax.Array:
    """Returns whether `a` and `b` differ anywhere, for each entry of the first `row_axes` axes."""
    # The booleans are cast to integers as wide as the inputs, up to 32 bits. XLA uses a CPU's fast
    # vector instructions for the comparison only if those widths match.
    differ = (~same_values(a, b)).astype(f"uint{8 * min(a.dtype.itemsize, 4)}")
    return differ.max(range(row_axes, a.ndim), initial=0) > 0


def same_values(a: Any, b: Any, xp: ModuleType = jnp) -> Any:
    """Compares two arrays elementwise. With `xp=np`, it does so on the host."""
    if jnp.issubdtype(a.dtype, jnp.complexfloating):
        return same_values(a.real, b.real, xp) & same_values(a.imag, b.imag, xp)
    if not jnp.issubdtype(a.dtype, jnp.floating):
        return a == b
    if a.dtype.itemsize == 1:
        return xp.isnan(a) & xp.isnan(b) | (a == b)
    # Without its sign, a float's bits count up by 1 from zero to infinity, and NaNs come next.
    bits, ulps = np.dtype(f"uint{8 * a.dtype.itemsize}"), _ULPS * (a.dtype.itemsize > 2)
    x, y, infinity = a.view(bits), b.view(bits), np.array(np.inf, a.dtype).view(bits)
    size_x, size_y = (each & bits.type(np.iinfo(bits).max >> 1) for each in (x, y))
    # The subtraction wraps around. The second term is for values on opposite sides of zero.
    close = (x - y + ulps <= 2 * ulps) | (size_x + size_y <= ulps)
    both_finite = xp.maximum(size_x, size_y) < infinity
    return (x == y) | close & both_finite | (xp.minimum(size_x, size_y) > infinity)
