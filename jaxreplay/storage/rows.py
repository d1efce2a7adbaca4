"""Each transition's reward, flags and links, packed in one row so that a read is one cache miss."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.storage.columns import Columns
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
    def allocate(cls, reward_spec: jax.ShapeDtypeStruct, num_envs: int, length: int) -> Self:
        width = _REWARD + math.prod(reward_spec.shape) * reward_spec.dtype.itemsize // 4
        words = Columns.allocate(jax.ShapeDtypeStruct((width,), jnp.int32), num_envs, length)
        return cls(words, reward_spec)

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

    def write(self, at: Slots, row: Row) -> Self:
        return self.write_at(self.words.write_address(at), row)

    def write_at(self, address: jax.Array, row: Row) -> Self:
        status = (
            row.step << _STEP_SHIFT
            | row.terminated.astype(jnp.int32) * _TERMINATED
            | row.truncated.astype(jnp.int32) * _TRUNCATED
        )
        reward = jax.lax.bitcast_convert_type(row.reward, jnp.int32).reshape(*address.shape, -1)
        words = jnp.concatenate([row.obs_slot[..., None], status[..., None], reward], axis=-1)
        return self.replace(words=self.words.write_at(address, words))

    def truncate(self, at: Slots) -> Self:
        """Sets `truncated` on rows that do not have it yet."""
        address = self.words.write_address(at)
        items = put(self.words.items, address, jnp.full_like(address, _TRUNCATED), _STATUS, "add")
        return self.replace(words=self.words.replace(items=items))
