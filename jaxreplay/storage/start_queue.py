"""The transitions where a draw may start, in a queue for each environment.

Starts become eligible in the order they were added, and stop being so in that order too.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.starts import Starts
from jaxreplay.storage import wrap
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.streams import MOST_RETIRED, Slots, Streams


class StartQueue(struct.PyTreeNode):
    streams: Streams
    slots: Columns | None  # each start's slot; None if the rule spaces them evenly
    newest: jax.Array  # [num_envs]: the newest start's slot
    phase: jax.Array  # [num_envs]: where in the period the next step falls
    rule: Starts = struct.field(pytree_node=False)

    @classmethod
    def allocate(cls, rule: Starts, num_envs: int, length: int) -> Self:
        slots = None
        if rule.full_stack or not rule.cross_episodes:
            slots = Columns.allocate(jax.ShapeDtypeStruct((), jnp.int32), num_envs, length)
        newest, phase = (jnp.zeros(num_envs, jnp.int32) for _ in range(2))
        return cls(Streams.empty(num_envs, length), slots, newest, phase, rule)

    def slot_of(self, env: jax.Array, rank: jax.Array) -> jax.Array:
        """The slot of the environment's `rank`-th oldest start."""
        if self.slots is not None:
            return self.slots.read(env, self.streams.slot_at(env, rank))
        newer = jnp.maximum(self.streams.size[env] - 1 - rank, 0)
        return wrap.backward(self.newest[env], newer * self.rule.period, self.streams.length)

    def drop(self, transitions: Streams, retired: jax.Array) -> tuple[Self, Slots]:
        """Drops the starts whose window loses a step when `transitions` retires its oldest."""
        envs = self.streams.envs[:, None]
        rank = jnp.arange(min(MOST_RETIRED, transitions.length), dtype=jnp.int32)[None]
        slot = self.slot_of(envs, rank)
        offset = wrap.backward(slot, transitions.tail[envs], transitions.length)
        lost = (rank < self.streams.size[envs]) & (offset < retired[envs] + self.rule.burn_in)
        return self.replace(streams=self.streams.retire(lost.sum(1, jnp.int32))), Slots(slot, lost)

    def admit(
        self, transitions: Streams, added: jax.Array, number: jax.Array, stack_is_full: jax.Array
    ) -> tuple[Self, Slots]:
        """Admits the start whose window is completed by the newest of `transitions`.

        That step was just `added`, and is step `number` of its episode.
        """
        rule, window = self.rule, self.rule.burn_in + self.rule.length
        phase = self.phase if rule.cross_episodes else jnp.where(number == 0, 0, self.phase)
        eligible = (
            added
            & stack_is_full
            & (transitions.size >= window)
            & (rule.cross_episodes or number >= window - 1)
            & (phase == (rule.length - 1) % rule.period)
        )
        slot = wrap.backward(transitions.head, rule.length, transitions.length)
        queue = self.replace(
            streams=self.streams.grow(eligible),
            slots=self.slots and self.slots.write(self.streams.head, slot, eligible),
            newest=jnp.where(eligible, slot, self.newest),
            phase=jnp.where(added, wrap.forward(phase, 1, rule.period), self.phase),
        )
        return queue, Slots(slot[:, None], eligible[:, None])

    def cleared(self) -> Self:
        return self.replace(streams=self.streams.cleared(), phase=jnp.zeros_like(self.phase))
