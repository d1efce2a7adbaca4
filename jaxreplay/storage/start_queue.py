"""The transitions where a draw may start, in a queue for each environment.

Starts become eligible in the order they were added, and stop being so in that order too.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.starts import Starts
from jaxreplay.storage import running, wrap
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.streams import MOST_RETIRED, Growth, Slots, Streams
from jaxreplay.xla import materialize_on_accelerator


class StartQueue(struct.PyTreeNode):
    streams: Streams
    slots: Columns | None  # each start's slot; None if the rule spaces them evenly
    newest: jax.Array  # [num_envs]: the newest start's slot
    phase: jax.Array  # [num_envs]: where in the period the next step falls
    rule: Starts = struct.field(pytree_node=False)

    @classmethod
    def allocate(cls, rule: Starts, num_envs: int, length: int, layout: Layout) -> Self:
        slots = None
        if rule.full_stack or not rule.cross_episodes:
            slots = Columns.allocate(jax.ShapeDtypeStruct((), jnp.int32), num_envs, length, layout)
        newest, phase = (jnp.zeros(num_envs, jnp.int32) for _ in range(2))
        return cls(Streams.empty(num_envs, length), slots, newest, phase, rule)

    def slot_of(self, env: jax.Array, rank: jax.Array) -> jax.Array:
        """The slot of the environment's `rank`-th oldest start."""
        if self.slots is not None:
            return self.slots.read(env, self.streams.slot_at(env, rank))
        newer = jnp.maximum(self.streams.size[env] - 1 - rank, 0)
        return wrap.backward(self.newest[env], newer * self.rule.period, self.streams.length)

    def follow(
        self, growth: Growth, begins: jax.Array, number: jax.Array, stack_is_full: jax.Array
    ) -> tuple[Self, Slots, Slots]:
        """Follows a block of steps, each of which is step `number` of its episode.

        Returns the queue, the starts that have left it, and those that have joined and stayed.
        """
        rule, added, length = self.rule, growth.new.where, self.streams.length
        window = rule.burn_in + rule.length
        phase, last_phase = running.count_since(
            begins & (not rule.cross_episodes), added, self.phase
        )
        # Each step completes the window of one start.
        slot = wrap.backward(growth.new.slot, rule.length - 1, length)
        eligible = (
            added
            & stack_is_full
            & (growth.sizes >= window)
            & (rule.cross_episodes or number >= window - 1)
            & (phase % rule.period == (rule.length - 1) % rule.period)
        )
        retired_later = growth.retired_by[-1:] - growth.retired_by
        stays = eligible & (growth.sizes - retired_later >= window)
        leaving = self._losing_a_step(growth)
        lost = leaving.where.sum(0, jnp.int32) + (eligible & ~stays).sum(0, jnp.int32)
        joined = self.streams.append(eligible, lost[None])
        queue = self.replace(
            streams=joined.after,
            slots=self.slots and self.slots.write(joined.new, slot),
            newest=running.latest(slot, eligible, self.newest)[1],
            phase=last_phase % rule.period,
        )
        return queue, leaving, Slots(slot, stays)

    def _losing_a_step(self, growth: Growth) -> Slots:
        """The starts whose window reaches back to a transition that is retired."""
        streams = self.streams
        most = min(MOST_RETIRED * len(growth.added_by), streams.length)
        rank = jnp.arange(most, dtype=jnp.int32)[:, None]
        slot = self.slot_of(streams.envs[None], rank)
        if self.slots is not None:  # or a repeat of this read could follow the write
            slot = materialize_on_accelerator(slot)
        offset = wrap.backward(slot, growth.before.tail[None], streams.length)
        lost = offset - self.rule.burn_in < growth.retired_by[-1:]
        return Slots(slot, lost & (rank < streams.size[None]))

    def cleared(self) -> Self:
        return self.replace(streams=self.streams.cleared(), phase=jnp.zeros_like(self.phase))
