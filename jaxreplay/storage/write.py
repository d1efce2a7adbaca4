"""Adds steps to a buffer or ring, and finds where their episodes begin.

Steps are written in *blocks*, whose leading axes are `[time, num_envs]`. `add` writes a block of
one time step. A longer block needs no loop over time either. Running values, such as each step's
position in its episode, are computed for all steps at once, and each array gets one or two
scatters.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.overflow import cast, may_not_fit, rows_that_fit
from jaxreplay.storage.headers import MAX_STEP, FloatHeaders, Header, Headers
from jaxreplay.storage.observations import MAX_SLOTS_PER_STEP, slots_taken
from jaxreplay.storage.slots import MAX_REMOVED_PER_STEP, Growth, Slots, Streams
from jaxreplay.storage.starts import EpisodeMarks, adds_starts_at_ends
from jaxreplay.storage.store import AnyStore, Buffer, BufferOrRing, Ring, Store
from jaxreplay.xla import cumulative
from jaxreplay.xla.barriers import after, materialize_on_accelerator, materialize_on_cpu
from jaxreplay.xla.indexing import select, wrap_backward
from jaxreplay.xla.sharding import vary_with


def append(
    store: BufferOrRing,
    steps: PyTree,
    mask: jax.Array | None,
    priority: jax.Array | None,
    cut: jax.Array | None = None,
) -> BufferOrRing:
    """Returns `store` with checked steps added, in as many blocks as they need. Time is axis 0.

    `cut` marks the last step of an incomplete episode, from `resize` or from a dataset.
    """
    (steps, cut), mask, priority = _with_env_axis(store, (steps, cut), mask, priority)
    return write_in_parts(_append_block, store, (steps, priority, cut), mask, _longest_block(store))


def enqueue(
    ring: Ring, items: PyTree, mask: jax.Array | None, priority: jax.Array | None
) -> tuple[Ring, jax.Array]:
    """Adds items to a ring without overwriting any, and also returns which items were added."""
    block = _block(ring, *_with_env_axis(ring, items, mask, priority))
    free = ring._capacity_per_env - ring._streams.size
    too_many = block.kept & (cumulative.count(block.kept) > free[None])
    block = block._replace(kept=block.kept & ~too_many, rejected=block.rejected | too_many)
    return _write_items(ring, block), block.kept[:, 0] if ring.num_envs is None else block.kept


def _with_env_axis(
    store: Store, steps: PyTree, mask: jax.Array | None, priority: jax.Array | None
) -> tuple[PyTree, jax.Array, jax.Array | None]:
    """Returns the arguments with the leading axes `[time, num_envs]`, and always a mask."""
    if store.num_envs is None:
        steps, mask, priority = jax.tree.map(lambda leaf: leaf[:, None], (steps, mask, priority))
    rows = jax.tree.leaves(steps)[0].shape[:2]
    # A NumPy mask is known at trace time, so the code for a block of steps can skip all masking.
    all_true: Any = np.ones(rows, bool) if rows[0] > 1 else jnp.ones(rows, bool)
    return steps, all_true if mask is None else mask, priority


def _append_block(store: Any, data: PyTree, mask: jax.Array, _key: jax.Array | None) -> Any:
    steps, priority, cut = data
    block = _block(store, steps, mask, priority)._replace(cut=cut)
    return _write_transitions(store, block) if store._has_episodes else _write_items(store, block)


def _block(store: Store, steps: PyTree, mask: jax.Array, priority: jax.Array | None) -> Block:
    """Casts new steps to the stored dtypes, and rejects overflows and non-finite discounts."""
    spec = store._spec
    has_discount = store._has_episodes and steps.discount is not None
    can_reject = has_discount or may_not_fit(steps, spec)
    fits = rows_that_fit(steps, spec, mask.shape)
    steps = cast(steps, spec)
    if has_discount:
        fits &= jnp.isfinite(steps.discount).all(range(2, steps.discount.ndim))
    if cumulative.is_all_true(mask) and not can_reject:
        fits = mask
    elif len(mask) > 1:
        # A mask may be a constant, and later code takes its cumulative sums. XLA can spend a minute
        # evaluating those sums at compile time, so the barriers hide the mask's values from it.
        mask = materialize_on_accelerator(materialize_on_cpu(jnp.asarray(mask)))
    # A priority is often a TD error. `stop_gradient` keeps gradients from flowing through the
    # stored priorities back to the network that computed that error.
    return Block(steps, mask & fits, mask & ~fits, jax.lax.stop_gradient(priority))


def write_in_parts(
    write: Callable[[AnyStore, PyTree, jax.Array, jax.Array | None], AnyStore],
    store: AnyStore,
    data: PyTree,
    mask: jax.Array,
    longest: int,
    key: jax.Array | None = None,
) -> AnyStore:
    """Calls `write(store, data, mask, key)` on consecutive parts of axis 0, and returns the store.

    No part has more than `longest` entries. If there are several parts, each gets its own key.
    """
    total = len(mask)
    parts = -(-total // longest)
    if parts <= 1:
        return write(store, data, mask, key) if parts else store
    length = -(-total // parts)

    def write_next(store: AnyStore, number: jax.Array) -> tuple[AnyStore, None]:
        # `scan` needs every part to have the same length. If `length` does not divide `total`, the
        # last part starts early and overlaps the one before it. `is_new` masks out the overlap, so
        # that nothing is written twice.
        start = jnp.minimum(number * length, total - length)
        own_data, own_mask = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, length), (data, mask)
        )
        is_new = start + jnp.arange(length, dtype=jnp.int32) >= number * length
        own_key = None if key is None else jax.random.fold_in(key, number)
        return write(store, own_data, select(is_new, own_mask, False), own_key), None

    first = vary_with(store, (data, mask, key))
    return jax.lax.scan(write_next, first, jnp.arange(parts, dtype=jnp.int32))[0]


class Block(NamedTuple):
    """New steps that are written together. A masked step is neither `kept` nor `rejected`."""

    steps: PyTree
    kept: jax.Array
    # True for a step that was passed in but cannot be stored. Either one of its values is invalid,
    # or `push` found that its environment was full.
    rejected: jax.Array
    priority: jax.Array | None
    cut: jax.Array | None = None  # as in `Header`


def _longest_block(store: Buffer | Ring) -> int:
    """Returns the most steps per environment that one write may have.

    A longer block could wrap around the array. It would overwrite its own first steps, or old steps
    that it still has to read.
    """
    capacity_per_env = store._capacity_per_env
    if isinstance(store, Ring):
        return capacity_per_env
    if store._starts is not None and adds_starts_at_ends(store._starts.rule):
        # Writing n steps can end n + 1 episodes, counting the one that was already running. Each
        # ended episode takes an entry in a queue of `capacity_per_env` entries, so n must be at
        # most `capacity_per_env - 1`.
        capacity_per_env = max(capacity_per_env - 1, 1)
    return min(
        capacity_per_env - _look_back(store), store._observations.readable // MAX_SLOTS_PER_STEP
    )


def _write_items(ring: Ring, block: Block) -> Ring:
    growth, shard_axis = ring._streams.grow(block.kept), ring._shard_axis()
    priorities, starts, leaving, completed = ring._priorities, ring._starts, None, None
    if starts is not None:
        # `starts` lists the items at which a sequence may start. `materialize_on_accelerator`
        # computes its update once. Otherwise XLA would redo the update in each write below, and
        # copy the old `starts` to do so.
        starts, leaving, completed = materialize_on_accelerator(starts.update_items(growth))
    if priorities is not None:
        priorities = priorities.add(growth.new, block.priority, shard_axis, leaving, completed)
    return ring.replace(
        _streams=growth.grown,
        _items=ring._items.write(growth.new, block.steps),
        _priorities=priorities,
        _starts=starts,
        _counts=ring._counts.add(**_events(block, growth)),
    )


def _write_transitions(buffer: Buffer, block: Block) -> Buffer:
    steps, priorities = block.steps, buffer._priorities
    growth, begins, interrupts, plan = _plan(buffer, block)
    # Both expressions give the mask of steps to store. For a single step it is derived from
    # `plan.slot`, because a constant `block.kept` makes a GPU launch one more kernel.
    kept = block.kept if len(block.kept) > 1 else plan.slot >= 0
    streams, new = plan.streams, Slots(plan.slot, kept)

    next_obs_at = Slots(plan.next_obs_slot, kept)
    observations = buffer._observations.write(steps.obs, steps.next_obs, next_obs_at, begins)
    obs_slot = wrap_backward(plan.next_obs_slot, 1, observations.slots)
    flags = steps.terminated, steps.truncated
    header = Header(obs_slot, plan.step, *flags, steps.reward, steps.discount, block.cut)
    headers = buffer._rows.write_block(new, header, plan.to_truncate, plan.step_before)

    # Transitions that are evicted early are not overwritten, so `leaving` lists them to have their
    # priorities set to zero.
    leaving = streams.last_emptied(MAX_REMOVED_PER_STEP * len(kept)) if buffer._can_evict else None
    starts, completed = buffer._starts, None
    if starts is not None:
        ends = kept & (steps.terminated | steps.truncated)
        if block.cut is not None and starts.rule.episodes:
            ends &= ~block.cut  # A part of an episode must not be sampled as a whole one.
        marks = EpisodeMarks(plan.step, plan.step_before, begins, ends, interrupts)
    if starts is not None and starts.rule.episodes:
        starts, leaving, completed = starts.update_episodes(growth, marks)
    elif starts is not None:
        stack = buffer._observations.frame_stack if starts.rule.full_stack else None
        stack_size = stack.size if stack else 1
        stack_is_full = _start_has_full_stack(buffer, headers, plan, stack_size)
        starts, leaving, completed = starts.update_windows(growth, marks, stack_is_full, stack_size)
        if _look_back(buffer):
            # `stack_is_full` was read from the `headers` arrays, which the next `add` writes to.
            # `after` makes `size`, and so the next `add`, wait for that read. Otherwise XLA would
            # copy those arrays to keep their old values.
            streams = streams.replace(size=after(streams.size, stack_is_full))
    # `materialize_on_accelerator` computes the updated `starts` once. Otherwise XLA would redo the
    # update in each write below, and copy the old `starts` to do so.
    starts = materialize_on_accelerator(starts)
    if priorities is not None:
        shard_axis = buffer._shard_axis()
        priorities = priorities.add(new, block.priority, shard_axis, leaving, completed)
    counts = buffer._counts.add(**plan.events)
    if buffer._can_evict:
        counts = counts.after_evicting(plan.events["evicted"])
    return buffer.replace(
        _streams=streams,
        _rows=headers,
        _observations=observations,
        _action=buffer._action.write(new, steps.action),
        _extras=buffer._extras.write(new, steps.extras),
        _priorities=priorities,
        _starts=starts,
        _episode_steps=plan.episode_steps,
        _counts=counts,
    )


class _WritePlan(NamedTuple):
    """Where each new step will be stored, and the counters' values after the write.

    A GPU or TPU computes all of this before anything is written. Otherwise XLA would compute it
    again inside each write, and would copy the old counters to do so.
    """

    # These arrays have the shape [num_envs]:
    streams: Streams
    episode_steps: jax.Array  # the running episode's length, or 0 if it has ended
    events: dict[str, jax.Array]
    # These arrays have the shape [time, num_envs]:
    slot: jax.Array  # the position in its environment's storage, or -1 if the step is not stored
    next_obs_slot: jax.Array
    step: jax.Array  # the step's position in its episode, from 0
    # The transitions to mark as `truncated`, because their episode stops without a flag. Either the
    # environment was reset after them, or the next step could not be stored.
    to_truncate: Slots
    # [num_envs]: the `step` of the last transition that was stored before this write, or -1 if that
    # transition's episode has ended.
    step_before: jax.Array


def _plan(buffer: Buffer, block: Block) -> tuple[Growth, jax.Array, jax.Array, _WritePlan]:
    """Decides where each new step will be stored, and returns `(growth, begins, interrupts, plan)`.

    `begins` marks the steps that begin an episode. `interrupts` marks those that cut the running
    episode short, because they follow an unflagged reset or cannot be stored.
    """
    (steps, kept, rejected, *_), observations = block, buffer._observations
    # A rejected step is not stored and would leave a gap in its episode, so it ends the episode.
    ends = steps.terminated | steps.truncated | rejected
    was_running, is_running = cumulative.latest(~ends, kept | rejected, buffer._episode_steps > 0)
    begins = observations.find_beginnings(steps.obs, steps.next_obs, kept, was_running)
    # `materialize_on_accelerator` finishes `begins` and `evicted`, which read stored data, before
    # the arithmetic below. Otherwise a GPU would split that arithmetic over several kernels.
    begins, evicted = materialize_on_accelerator((begins, _count_unreadable(buffer, kept, begins)))
    unflagged_resets, growth = was_running & begins, buffer._streams.grow(kept, evicted)
    step, episode_steps = cumulative.count_since(begins, kept, buffer._episode_steps)
    interrupts = unflagged_resets | was_running & rejected
    plan = _WritePlan(
        streams=growth.grown,
        # Step numbers count from 0 and are capped at MAX_STEP. `episode_steps` is the newest step's
        # number plus 1, so its cap is MAX_STEP + 1.
        episode_steps=jnp.where(is_running, jnp.minimum(episode_steps, MAX_STEP + 1), 0),
        events=_events(block, growth) | {"breaks": unflagged_resets.sum(0)},
        slot=jnp.where(kept, growth.new.slot, -1),
        next_obs_slot=observations.next_obs_slots(kept, begins),
        step=jnp.minimum(step, MAX_STEP),
        to_truncate=growth.preceding(interrupts),
        step_before=buffer._episode_steps - 1,
    )
    return growth, begins, interrupts, materialize_on_accelerator(plan)


def _events(block: Block, growth: Growth) -> dict[str, jax.Array]:
    """Returns what this write adds to each environment's counters."""
    refused, overwritten = block.rejected, growth.overwritten
    if block.priority is not None:
        # A step with a NaN or infinite priority is stored, but its priority counts as refused.
        refused |= block.kept & ~jnp.isfinite(block.priority)
    evicted = growth.removed_by[-1] - overwritten
    return {"overwritten": overwritten, "evicted": evicted, "refused": refused.sum(0)}


def _count_unreadable(buffer: Buffer, kept: jax.Array, begins: jax.Array) -> jax.Array | None:
    """Counts the old transitions that lose their `obs`, as a running total over the new steps."""
    if not buffer._can_evict:
        return None
    streams = buffer._streams
    oldest = streams.oldest(streams.size, MAX_REMOVED_PER_STEP * len(kept))
    obs_slot = buffer._rows.read(streams.envs[None], oldest.slot).obs_slot
    return buffer._observations.count_unreadable(obs_slot, oldest.used, slots_taken(kept, begins))


def _start_has_full_stack(
    buffer: Buffer, headers: Headers | FloatHeaders, plan: _WritePlan, stack_size: int
) -> jax.Array:
    """For each new step, checks `Starts.full_stack` for the sequence that ends with that step."""
    assert buffer._starts is not None
    rule, streams = buffer._starts.rule, buffer._streams
    if not rule.full_stack:
        return jnp.ones(plan.slot.shape, bool)
    start_step = plan.step - (rule.length - 1)
    if distance := _look_back(buffer):
        slot = wrap_backward(plan.slot, distance, streams.capacity_per_env)
        # `materialize_on_accelerator` makes this read happen once, now. Otherwise a GPU may repeat
        # the read after the next write, and copy `headers` to keep the old values.
        start_step = materialize_on_accelerator(headers.read(streams.envs[None], slot).step)
    return start_step >= stack_size - 1


def _look_back(buffer: Buffer) -> int:
    """Returns how far back `add` must read to check `Starts(full_stack=True)`, or 0.

    Within one episode, the first step's number follows from the last step's. If sequences can
    cross episodes, it must be read from storage.
    """
    rule = buffer._starts and buffer._starts.rule
    return rule.length - 1 if rule and rule.full_stack and rule.cross_episodes else 0
