"""Each transition's reward, flags and links, packed in one row so that a read is one cache miss."""

import math
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.storage.columns import Columns
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.streams import Slots
from jaxreplay.xla import put

# Step numbers stop here, to share a word with the flags.
MAX_STEP = 2**29 - 1
_OBS_SLOT, _STATUS, _REWARD = 0, 1, 2
_TERMINATED, _TRUNCATED, _STEP_SHIFT = 1, 2, 2


class Row(NamedTuple):
    obs_slot: jax.Array  # where `obs` is stored; `next_obs` is in the slot after
    step: jax.Array  # 0 for an episode's first transition
    terminated: jax.Array
    truncated: jax.Array
    reward: jax.Array


class Rows(struct.PyTreeNode):
    words: Columns  # each item is int32 [2 + words of reward]
    reward_spec: jax.ShapeDtypeStruct = struct.field(pytree_node=False)

    @classmethod
    def allocate(
        cls, reward_spec: jax.ShapeDtypeStruct, num_envs: int, length: int, layout: Layout
    ) -> Self:
        width = _REWARD + math.prod(reward_spec.shape) * reward_spec.dtype.itemsize // 4
        spec = jax.ShapeDtypeStruct((width,), jnp.int32)
        return cls(Columns.allocate(spec, num_envs, length, layout), reward_spec)

    def read(self, env: jax.Array, slot: jax.Array, lazily: bool = False) -> Row:
        words = self.words.read(env, slot, lazily)
        status, spec = words[..., _STATUS], self.reward_spec
        halves = (2,) if spec.dtype.itemsize == 8 else ()
        reward = words[..., _REWARD:].reshape(*slot.shape, *spec.shape, *halves)
        return Row(
            obs_slot=words[..., _OBS_SLOT],
            step=status >> _STEP_SHIFT,
            terminated=status & _TERMINATED != 0,
            truncated=status & _TRUNCATED != 0,
            reward=jax.lax.bitcast_convert_type(reward, spec.dtype),
        )

    def write(self, at: Slots, row: Row, cut: Slots, last_step: jax.Array) -> Self:
        """Writes a block of rows, and sets `truncated` on those of `cut`, which have no flag yet.

        `last_step` is the step number of each environment's newest row before the block.
        """
        address, cut_address = map(self.words.write_address, (at, cut))

        def in_two_scatters(rows: Self) -> Self:
            flag, word = (jnp.full_like(cut_address, x) for x in (_TRUNCATED, _STATUS))
            return rows.write_at(address, row)._write_words(cut_address, word, flag, "add")

        def in_one_launch(rows: Self) -> Self:
            # One step can cut only that newest row, whose whole status is known without a read.
            status = last_step << _STEP_SHIFT | _TRUNCATED
            values = jnp.concatenate([_pack(row), status[None, :, None]], axis=-1)
            word = jax.lax.broadcasted_iota(jnp.int32, values.shape, 2)
            is_cut = word == values.shape[-1] - 1
            both = jnp.where(is_cut, cut_address[..., None], address[..., None])
            return rows._write_words(both, jnp.where(is_cut, _STATUS, word), values, "set")

        if len(address) > 1:
            return in_two_scatters(self)
        return jax.lax.platform_dependent(self, cpu=in_two_scatters, default=in_one_launch)

    def write_at(self, address: jax.Array, row: Row) -> Self:
        return self.replace(words=self.words.write_at(address, _pack(row)))

    def _write_words(
        self, address: jax.Array, word: jax.Array, values: jax.Array, how: Literal["set", "add"]
    ) -> Self:
        [packing] = self.words.packings
        items = put(self.words.items, packing.locate(address, word), values, how)
        return self.replace(words=self.words.replace(items=items))


def _pack(row: Row) -> jax.Array:
    status = (
        row.step << _STEP_SHIFT
        | row.terminated.astype(jnp.int32) * _TERMINATED
        | row.truncated.astype(jnp.int32) * _TRUNCATED
    )
    reward = jax.lax.bitcast_convert_type(row.reward, jnp.int32).reshape(*status.shape, -1)
    return jnp.concatenate([row.obs_slot[..., None], status[..., None], reward], axis=-1)
