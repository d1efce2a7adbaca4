"""Writes a *block* of new steps, with leading axes `[time, num_envs]`, into a buffer or ring.

`add` writes a block whose time axis has length 1. Longer blocks are also written without a loop
over time. Running values, such as each step's position in its episode, are computed for all steps
at once by `parts/running.py`. Each array can then be updated with one or two scatters.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree
from jaxreplay.runtime.barriers import after, materialize_on_accelerator
from jaxreplay.runtime.indexing import wrap_backward
from jaxreplay.storage.metadata import Metadata
from jaxreplay.storage.parts import running
from jaxreplay.storage.parts.float_headers import FloatHeaders
from jaxreplay.storage.parts.headers import MAX_STEP, Header, Headers
from jaxreplay.storage.parts.observations import MAX_SLOTS_PER_STEP, slots_taken
from jaxreplay.storage.parts.start_queue import EpisodeMarks, adds_starts_at_ends
from jaxreplay.storage.parts.streams import MAX_REMOVED_PER_STEP, Growth, Slots, Streams
from jaxreplay.storage.store import Buffer, Ring


class Block(NamedTuple):
    """New steps that are added to a buffer or ring together, with leading axes `[time, num_envs]`.

    `kept` is true for the steps that will be stored. A step that the user masked out is neither
    `kept` nor `rejected`.
    """

    steps: PyTree
    kept: jax.Array
    # True for a step that was passed in but cannot be stored. Either one of its values is invalid,
    # or `push` found that its environment was full.
    rejected: jax.Array
    priority: jax.Array | None
    cut: jax.Array | None = None  # as in `Header`


def longest_block(store: Buffer | Ring) -> int:
    """Returns the largest number of steps per environment that can safely be written at once.

    If more steps were written at once, the last ones could wrap around the circular storage. They
    would then overwrite the first ones, or old transitions that the write still has to read.
    """
    capacity_per_env = store._streams.capacity_per_env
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


def write_items(ring: Ring, block: Block) -> Ring:
    """Returns `ring` after adding the items in `block`, which have the axes `[time, num_envs]`."""
    growth, shard_axis = ring._streams.grow(block.kept), Metadata(ring).shard_axis()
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


def write_transitions(buffer: Buffer, block: Block) -> Buffer:
    """Returns `buffer` after adding the steps in `block`, whose axes are `[time, num_envs]`."""
    steps, priorities = block.steps, buffer._priorities
    growth, begins, interrupts, plan = _plan(buffer, block)
    # Both expressions give the mask of steps to store. For a single step it is derived from
    # `plan.slot`, because a constant `block.kept` makes a GPU launch 14 kernels where 13 would do.
    kept = block.kept if len(block.kept) > 1 else plan.slot >= 0
    streams, new = plan.streams, Slots(plan.slot, kept)

    next_obs_at = Slots(plan.next_obs_slot, kept)
    observations = buffer._observations.write(steps.obs, steps.next_obs, next_obs_at, begins)
    obs_slot = wrap_backward(plan.next_obs_slot, 1, observations.slots)
    flags = steps.terminated, steps.truncated
    header = Header(obs_slot, plan.step, *flags, steps.reward, steps.discount, block.cut)
    headers = buffer._rows.write_block(new, header, plan.to_truncate, plan.step_before)

    # When observations run out of space, old transitions are evicted before anything overwrites
    # them. `leaving` lists their positions, so that their priorities are set to zero and they are
    # never sampled. An overwritten transition needs no such step, because its priority is
    # overwritten too.
    leaving = streams.last_emptied(MAX_REMOVED_PER_STEP * len(kept)) if can_evict(buffer) else None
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
        shard_axis = Metadata(buffer).shard_axis()
        priorities = priorities.add(new, block.priority, shard_axis, leaving, completed)
    counts = buffer._counts.add(**plan.events)
    if can_evict(buffer):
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


class _Plan(NamedTuple):
    """Says where each new step will be stored, and gives the counters' values after the write.

    On a GPU or TPU, `_plan` forces XLA to compute all of these arrays before anything is written.
    Otherwise XLA would recompute them inside each write, and would have to copy the old counters so
    that those later computations could still read them.
    """

    # These arrays have the shape [num_envs]:
    streams: Streams
    episode_steps: jax.Array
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


def _plan(buffer: Buffer, block: Block) -> tuple[Growth, jax.Array, jax.Array, _Plan]:
    """Decides where each new step in `block` will be stored, without writing anything.

    Returns `(growth, begins, interrupts, plan)`. `growth` records how many transitions each
    environment gains and loses. `begins` is true for a step that begins an episode. `interrupts` is
    true for a step that cuts the running episode short, either because the environment was reset
    with no `terminated` or `truncated` flag, or because the step is invalid and cannot be stored.
    """
    (steps, kept, rejected, *_), observations = block, buffer._observations
    # A rejected step is not stored and would leave a gap in its episode, so it ends the episode.
    ends = steps.terminated | steps.truncated | rejected
    was_running, is_running = running.latest(~ends, kept | rejected, buffer._episode_steps > 0)
    begins = observations.find_beginnings(steps.obs, steps.next_obs, kept, was_running)
    # `materialize_on_accelerator` finishes `begins` and `evicted`, which read stored data, before
    # the arithmetic below. Otherwise a GPU would split that arithmetic over several kernels.
    begins, evicted = materialize_on_accelerator((begins, _count_unreadable(buffer, kept, begins)))
    unflagged_resets, growth = was_running & begins, buffer._streams.grow(kept, evicted)
    step, episode_steps = running.count_since(begins, kept, buffer._episode_steps)
    interrupts = unflagged_resets | was_running & rejected
    plan = _Plan(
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
    """Returns how many transitions this write overwrites, evicts and rejects in each environment.

    The amounts are added to the counters that `stats` reports.
    """
    rejected, overwritten = block.rejected, growth.overwritten
    if block.priority is not None:
        # A step with a NaN or infinite priority is stored, but its priority counts as rejected.
        rejected |= block.kept & ~jnp.isfinite(block.priority)
    evicted = growth.removed_by[-1] - overwritten
    return {"overwritten": overwritten, "evicted": evicted, "refused": rejected.sum(0)}


def can_evict(buffer: Buffer) -> bool:
    """Returns whether the buffer can run out of space for observations before it is full.

    Each episode stores one extra observation, so this can happen if episodes are short. The oldest
    transitions are then evicted early.
    """
    return buffer._observations.readable < MAX_SLOTS_PER_STEP * buffer._streams.capacity_per_env


def _count_unreadable(buffer: Buffer, kept: jax.Array, begins: jax.Array) -> jax.Array | None:
    """Counts the old transitions that must be evicted because their `obs` is being overwritten.

    The result has the shape `[time, num_envs]`, and entry t is the total for new steps 0 to t. The
    result is None if the buffer has so much space for observations that it never evicts.
    """
    if not can_evict(buffer):
        return None
    streams = buffer._streams
    oldest = streams.oldest(streams.size, MAX_REMOVED_PER_STEP * len(kept))
    obs_slot = buffer._rows.read(streams.envs[None], oldest.slot).obs_slot
    return buffer._observations.count_unreadable(obs_slot, oldest.used, slots_taken(kept, begins))


def _start_has_full_stack(
    buffer: Buffer, headers: Headers | FloatHeaders, plan: _Plan, stack_size: int
) -> jax.Array:
    """For each new step, checks the frame stack at the start of the sequence that this step ends.

    The result is true if the sequence starts far enough into its episode that the stack needs no
    padding, as `Starts(full_stack=True)` requires. Without that option, the result is all true.
    """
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
    """Returns how many steps back `add` must look to check `Starts(full_stack=True)`, or 0.

    The check needs to know how far into its episode a sequence's first step is. If sequences can
    cross episodes, that number must be read from the transition stored `length - 1` steps back.
    Otherwise it is just the new step's number minus `length - 1`, and nothing is read.
    """
    rule = buffer._starts and buffer._starts.rule
    return rule.length - 1 if rule and rule.full_stack and rule.cross_episodes else 0
