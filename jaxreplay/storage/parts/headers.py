"""A transition's *header*: its small fields, side by side so that a read is one cache miss.

int32 word    0            1                                     2 ...
            [ obs_slot   | step << 2, truncated, terminated    | the reward's bits ]
"""

import math
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.runtime.xla import put
from jaxreplay.storage.layout.platforms import Layout
from jaxreplay.storage.parts.columns import Columns
from jaxreplay.storage.parts.streams import Slots

MAX_STEP = 2**29 - 1  # step numbers stop here, to share a word with the flags
_OBS_SLOT, _STATUS, _REWARD = 0, 1, 2  # words
_TERMINATED, _TRUNCATED, _STEP_SHIFT = 0b01, 0b10, 2


class Header(NamedTuple):
    obs_slot: jax.Array  # in the observations' ring; `next_obs` is in the slot after
    step: jax.Array  # 0 for an episode's first transition
    terminated: jax.Array
    truncated: jax.Array
    reward: jax.Array


class Headers(struct.PyTreeNode):
    words: Columns
    reward_spec: jax.ShapeDtypeStruct = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, reward: jax.ShapeDtypeStruct, num_envs: int, room: int, layout: Layout) -> Self:
        width = _REWARD + math.prod(reward.shape) * reward.dtype.itemsize // 4
        spec = jax.ShapeDtypeStruct((width,), jnp.int32)
        return cls(Columns.empty(spec, num_envs, room, layout), reward)

    def read(self, env: jax.Array, slot: jax.Array, fused: bool = False) -> Header:
        words = self.words.read(env, slot, fused)
        status, spec = words[..., _STATUS], self.reward_spec
        halves = (2,) if spec.dtype.itemsize == 8 else ()  # a float64 takes two words
        reward = words[..., _REWARD:].reshape(*slot.shape, *spec.shape, *halves)
        return Header(
            obs_slot=words[..., _OBS_SLOT],
            step=status >> _STEP_SHIFT,
            terminated=status & _TERMINATED != 0,
            truncated=status & _TRUNCATED != 0,
            reward=jax.lax.bitcast_convert_type(reward, spec.dtype),
        )

    def write(self, at: Slots, header: Header) -> Self:
        return self.replace(words=self.words.write(at, _pack(header)))

    def write_block(
        self, at: Slots, header: Header, to_truncate: Slots, step_before: jax.Array
    ) -> Self:
        """Writes new headers, and sets `truncated` in those `to_truncate`, which lack a flag.

        `step_before` is the step number of each environment's newest header before the block.
        """
        address, flag_address = map(self.words.write_address, (at, to_truncate))

        def in_two_scatters(headers: Self) -> Self:
            headers = headers.replace(words=headers.words.write_at(address, _pack(header)))
            # Adding the bit needs no read of the word, which XLA would copy the array for.
            flag, word = (jnp.full_like(flag_address, x) for x in (_TRUNCATED, _STATUS))
            return headers._write_words(flag_address, word, flag, "add")

        def in_one_scatter(headers: Self) -> Self:
            # This spares an accelerator a kernel. One step can truncate only the header before it,
            # whose whole status is known, so that goes along as one more word.
            status = step_before << _STEP_SHIFT | _TRUNCATED
            values = jnp.concatenate([_pack(header), status[None, :, None]], axis=-1)
            word = jax.lax.broadcasted_iota(jnp.int32, values.shape, 2)
            is_flag = word == values.shape[-1] - 1
            both = jnp.where(is_flag, flag_address[..., None], address[..., None])
            return headers._write_words(both, jnp.where(is_flag, _STATUS, word), values, "set")

        if len(address) > 1:
            return in_two_scatters(self)
        return jax.lax.platform_dependent(self, cpu=in_two_scatters, default=in_one_scatter)

    def _write_words(
        self, address: jax.Array, word: jax.Array, values: jax.Array, how: Literal["set", "add"]
    ) -> Self:
        [packing] = self.words.packings
        items = put(self.words.items, packing.locate(address, word), values, how)
        return self.replace(words=self.words.replace(items=items))


def _pack(header: Header) -> jax.Array:
    status = (
        header.step << _STEP_SHIFT
        | header.terminated.astype(jnp.int32) * _TERMINATED
        | header.truncated.astype(jnp.int32) * _TRUNCATED
    )
    reward = jax.lax.bitcast_convert_type(header.reward, jnp.int32).reshape(*status.shape, -1)
    return jnp.concatenate([header.obs_slot[..., None], status[..., None], reward], axis=-1)
