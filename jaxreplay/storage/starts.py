"""Tracks the *starts*, which are the transitions that a `Starts` option allows a sampler to draw.

A start's *window* is the sequence of steps that is read when the start is sampled, including the
burn-in steps before it. With `Starts(episodes=True)`, the window is the start's whole episode. The
picture shows `Starts(3, burn_in=1)` in an episode whose steps 4 to 9 are stored. In it, b is the
burn-in step and s is the start:

    step       4   5   6   7   8   9
    start          *   *   *
                       [b  s   .   .]     the window of start 7, which step 9 completed

A transition becomes a start when a new step completes its window. It stops being a start when the
first step of its window is removed. Both events happen in the order in which the steps were added,
so each environment's starts form a first-in, first-out queue.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from typing_extensions import Self

from jaxreplay.options import Starts
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.packing import Layout
from jaxreplay.storage.slots import MAX_REMOVED_PER_STEP, Growth, Slots, Streams
from jaxreplay.xla import cumulative
from jaxreplay.xla.barriers import materialize_on_accelerator
from jaxreplay.xla.indexing import wrap_backward


class EpisodeMarks(NamedTuple):
    """Says where new steps lie in their episodes. All but `step_before` are `[time, num_envs]`."""

    step: jax.Array  # the step's position in its episode
    step_before: jax.Array  # [num_envs]: the same for the last step that was already stored
    begins: jax.Array
    ends: jax.Array  # whether the step is stored with `terminated` or `truncated` set
    # Whether the step ends the previous episode, as an unflagged reset or a rejected step does.
    interrupts: jax.Array


def adds_starts_at_ends(rule: Starts) -> bool:
    """Returns whether the end of an episode can make a transition a start."""
    return rule.episodes or (rule.period > 1 and not rule.cross_episodes)


def _interleave(
    interrupted: tuple[jax.Array, ...], flagged: tuple[jax.Array, ...]
) -> list[jax.Array]:
    """Gives every new step two entries on the time axis, one from each argument.

    One step can end two episodes: the previous one, by revealing an unflagged reset, and its own.
    """
    return [jax.lax.collapse(jnp.stack(x, 1), 0, 2) for x in zip(interrupted, flagged, strict=True)]


class StartQueue(struct.PyTreeNode):
    """Lists the transitions that the option `rule` allows to be sampled, oldest first."""

    streams: Streams  # where each queue begins in its own circular array, and the queue's length
    # The position in the buffer of each transition in the queue. This is None if those transitions
    # are exactly `rule.period` steps apart, because their positions then follow from `newest`.
    slots: Columns | None
    newest: jax.Array  # [num_envs]: the position in the buffer of the queue's newest transition
    # [num_envs]: a step counter modulo `rule.period`, used to allow only every `period`-th step.
    phase: jax.Array
    rule: Starts = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, rule: Starts, streams: Streams, layout: Layout) -> Self:
        slots, spec = None, jax.ShapeDtypeStruct((), jnp.int32)
        if rule.full_stack or not rule.cross_episodes:
            slots = Columns.empty(spec, streams.num_envs, streams.capacity_per_env, layout)
        newest, phase = (jnp.zeros(streams.num_envs, jnp.int32) for _ in range(2))
        return cls(streams, slots, newest, phase, rule)

    def slot_at(self, env: jax.Array, rank: jax.Array) -> jax.Array:
        """Returns the buffer position of the `rank`-th oldest allowed sequence start in `env`."""
        if self.slots is not None:
            return self.slots.read(env, self.streams.slot_at(env, rank))
        newer = jnp.maximum(self.streams.size[env] - 1 - rank, 0)
        return wrap_backward(
            self.newest[env], newer * self.rule.period, self.streams.capacity_per_env
        )

    def update_windows(
        self, growth: Growth, marks: EpisodeMarks, stack_is_full: jax.Array, stack_size: int
    ) -> tuple[Self, Slots, Slots]:
        """Updates the queue after an add, and returns it with the slots that left it and joined it.

        `stack_is_full` is false for a new step that ends a sequence whose first frame stack has
        fewer than `stack_size` frames.
        """
        rule, kept, capacity = self.rule, growth.new.used, self.streams.capacity_per_env
        window, restarts = rule.burn_in + rule.length, marks.begins & (not rule.cross_episodes)
        phase, last_phase = cumulative.count_since(restarts, kept, self.phase)
        queue = self.replace(phase=last_phase % rule.period)
        # A new step is the last step of the sequence that starts `length - 1` positions earlier, so
        # that start may have become allowed. `complete` checks all conditions but the period.
        slot = wrap_backward(growth.new.slot, rule.length - 1, capacity)
        complete = (
            kept
            & stack_is_full
            & (growth.sizes >= window)
            & (rule.cross_episodes or marks.step >= window - 1)
        )
        in_period = phase % rule.period == (rule.length - 1) % rule.period
        still_stored = growth.sizes_kept >= window
        if not adds_starts_at_ends(rule):
            return queue._update(growth, slot, complete & in_period, still_stored)
        # The sequence that ends an episode is allowed whatever the period. If no flag ends the
        # episode, only the step after that sequence shows that it was the last.
        first_step = cumulative.latest(marks.step, kept, marks.step_before)[0] - (rule.length - 1)
        since = window + kept.astype(jnp.int32)
        interrupted = (
            wrap_backward(growth.new.slot, rule.length, capacity),
            marks.interrupts
            & (first_step >= max(rule.burn_in, stack_size - 1))
            & (first_step % rule.period != 0)
            & (growth.sizes >= since),
            growth.sizes_kept >= since,
        )
        ended = slot, complete & (in_period | marks.ends), still_stored
        return queue._update(growth, *_interleave(interrupted, ended))

    def update_items(self, growth: Growth) -> tuple[Self, Slots, Slots]:
        """Does what `update_windows` does, for a ring, in which no step begins an episode."""
        none, zeros = jnp.zeros_like(growth.new.used), jnp.zeros_like(growth.new.slot)
        return self.update_windows(growth, EpisodeMarks(zeros, zeros[0], *[none] * 3), ~none, 1)

    def update_after_pop(
        self, before: Streams, count: jax.Array, max_count: int
    ) -> tuple[Self, Slots]:
        """Returns the queue without the sequences that `pop` took an item of, and their slots."""
        leaving = self._leaving(before, count, max_count)
        return self.replace(
            streams=self.streams.remove_oldest(leaving.used.sum(0, jnp.int32))
        ), leaving

    def update_episodes(self, growth: Growth, marks: EpisodeMarks) -> tuple[Self, Slots, Slots]:
        """Does what `update_windows` does, for the first steps of the episodes that have ended."""
        kept, capacity_per_env = growth.new.used, self.streams.capacity_per_env

        def ended(where: jax.Array, length: jax.Array, back: jax.Array) -> tuple[jax.Array, ...]:
            """Returns the arguments of `_update` for the episodes that ended at the steps `where`.

            Each has `length` steps, and began `back` slots earlier.
            """
            slot = wrap_backward(
                growth.new.slot, jnp.minimum(back, capacity_per_env), capacity_per_env
            )
            since = back + kept.astype(jnp.int32)  # the steps added since the episode began
            eligible = where & (length >= self.rule.length) & (growth.sizes >= since)
            return slot, eligible, growth.sizes_kept >= since

        length_before = cumulative.latest(marks.step, kept, marks.step_before)[0] + 1
        interrupted = ended(marks.interrupts, length_before, length_before)
        flagged = ended(marks.ends, marks.step + 1, marks.step)
        return self._update(growth, *_interleave(interrupted, flagged))

    def _update(
        self, growth: Growth, slot: jax.Array, eligible: jax.Array, still_stored: jax.Array
    ) -> tuple[Self, Slots, Slots]:
        """Adds each `eligible` slot to the queue, and drops the starts that have lost a step.

        A start that is not `still_stored` was overwritten by the same add, and is dropped at once.
        """
        stays, max_count = eligible & still_stored, MAX_REMOVED_PER_STEP * len(growth.added_by)
        leaving = self._leaving(growth.before, growth.removed_by[-1], max_count)
        lost = leaving.used.sum(0, jnp.int32) + (eligible & ~stays).sum(0, jnp.int32)
        joined = self.streams.grow(eligible, lost[None])
        queue = self.replace(
            streams=joined.grown,
            slots=self.slots and self.slots.write(joined.new, slot),
            newest=cumulative.latest(slot, eligible, self.newest)[1],
        )
        return queue, leaving, Slots(slot, stays)

    def cleared(self) -> Self:
        return self.replace(streams=self.streams.cleared(), phase=jnp.zeros_like(self.phase))

    def _leaving(self, before: Streams, removed: jax.Array, max_count: int) -> Slots:
        """Returns the starts whose windows have a step among the oldest `removed` transitions."""
        streams = self.streams
        rank = jnp.arange(min(max_count, streams.capacity_per_env), dtype=jnp.int32)[:, None]
        slot = self.slot_at(streams.envs[None], rank)
        if self.slots is not None:
            # `materialize_on_accelerator` reads `slot` from the queue once, now. Otherwise a GPU
            # may repeat the read after the queue is updated, and copy the queue to keep its old
            # values.
            slot = materialize_on_accelerator(slot)
        rank_in_buffer = wrap_backward(slot, before.tail[None], streams.capacity_per_env)
        lost = rank_in_buffer - self.rule.burn_in < removed[None]
        return Slots(slot, lost & (rank < streams.size[None]))
