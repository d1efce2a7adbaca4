"""Stores each transition's *header*: its reward, discount, flags and other small fields.

The fields lie next to each other in int32 values, called *words*, so one memory access reads all:

    word    0            1                                        2 ...
          [ obs_slot   | cut, step, truncated, terminated       | the bits of reward, discount ]
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from typing_extensions import Self

from jaxreplay.aliases import PyTree, Shape
from jaxreplay.checks.arrays import size_of
from jaxreplay.records import Transition
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.packing import Layout
from jaxreplay.storage.slots import Slots
from jaxreplay.xla.barriers import after, materialize
from jaxreplay.xla.indexing import put

# The second word, the *status*, has `cut` in bit 31, `step` in bits 30 to 2, `truncated` in bit 1
# and `terminated` in bit 0. A step's number is therefore capped.
MAX_STEP = 2**29 - 1
_OBS_SLOT, _STATUS, _REWARD = 0, 1, 2
_TERMINATED, _TRUNCATED, _STEP_SHIFT = 0b01, 0b10, 2


class Header(NamedTuple):
    """The small fields of a batch of transitions, which are stored and read together."""

    obs_slot: jax.Array  # the position at which `obs` is stored; `next_obs` is at the next position
    step: jax.Array  # 0 for an episode's first transition
    terminated: jax.Array
    truncated: jax.Array
    reward: jax.Array
    discount: jax.Array | None
    # Whether this is the last step of an incomplete episode, from `resize` or from a dataset. None
    # stands for all false.
    cut: jax.Array | None = None

    @property
    def signed_step(self) -> jax.Array:
        """`step` with `cut` as its sign bit, which is how a checkpoint stores the two."""
        return self.step if self.cut is None else self.step | _sign_bit(self.cut)


class Headers(struct.PyTreeNode):
    """Stores the reward, flags and other small fields of each transition as one int32 vector."""

    words: Columns
    reward_spec: jax.ShapeDtypeStruct = struct.field(pytree_node=False)
    discount_spec: jax.ShapeDtypeStruct | None = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, spec: Transition, num_envs: int, capacity_per_env: int, layout: Layout) -> Self:
        width = _REWARD + size_of((spec.reward, spec.discount)) // 4
        words = Columns.empty(
            jax.ShapeDtypeStruct((width,), jnp.int32), num_envs, capacity_per_env, layout
        )
        return cls(words, spec.reward, spec.discount)

    @property
    def arrays(self) -> PyTree:
        return self.words.items

    def write_address(self, at: Slots) -> jax.Array:
        return self.words.write_address(at)

    def read(self, env: jax.Array, slot: jax.Array, fused: bool = False) -> Header:
        words, discount = self.words.read(env, slot, fused), self.discount_spec
        status, end = words[..., _STATUS], _REWARD + size_of(self.reward_spec) // 4
        return Header(
            obs_slot=words[..., _OBS_SLOT],
            step=status >> _STEP_SHIFT & MAX_STEP,
            terminated=status & _TERMINATED != 0,
            truncated=status & _TRUNCATED != 0,
            reward=_from_words(words[..., _REWARD:end], self.reward_spec),
            discount=None if discount is None else _from_words(words[..., end:], discount),
            cut=status < 0,
        )

    def write(self, at: Slots, header: Header) -> Self:
        return self.replace(words=self.words.write(at, _pack(header)))

    def write_block(
        self, at: Slots, header: Header, to_truncate: Slots, step_before: jax.Array
    ) -> Self:
        """Writes new transitions' small fields, and sets `truncated` at `to_truncate`.

        The transitions at `to_truncate` must have neither `terminated` nor `truncated` set yet.
        `step_before` is, for each environment, the position in its episode of the last transition
        stored before this write, or -1 if that episode has ended.
        """
        address, flag_address = map(self.write_address, (at, to_truncate))

        def in_two_scatters(headers: Self) -> Self:
            headers = headers.replace(words=headers.words.write_at(address, _pack(header)))
            # The `truncated` bit is known to be 0, so adding `_TRUNCATED` sets it. Reading the old
            # value, changing it and writing it back would make XLA copy the whole array.
            flag, word = (jnp.full_like(flag_address, x) for x in (_TRUNCATED, _STATUS))
            return headers._write_words(flag_address, word, flag, "add")

        def in_one_scatter(headers: Self) -> Self:
            # One scatter for the new step and the previous step's `truncated` flag is one kernel
            # launch fewer on a GPU. `status` is the previous step's word, with that flag set.
            status = step_before << _STEP_SHIFT | _TRUNCATED
            values = jnp.concatenate([_pack(header), status[None, :, None]], axis=-1)
            word = jax.lax.broadcasted_iota(jnp.int32, values.shape, 2)
            is_flag = word == values.shape[-1] - 1
            both = jnp.where(is_flag, flag_address[..., None], address[..., None])
            return headers._write_words(both, jnp.where(is_flag, _STATUS, word), values, "set")

        if len(address) > 1:
            return in_two_scatters(self)
        return jax.lax.platform_dependent(self, cpu=in_two_scatters, default=in_one_scatter)

    def write_rewards(self, address: jax.Array, reward: jax.Array) -> Self:
        """Overwrites the rewards at the flat indices in `address`, which must all be different."""
        words = _to_words(reward, address.shape)
        word = _REWARD + jax.lax.broadcasted_iota(jnp.int32, words.shape, address.ndim)
        return self._write_words(
            jnp.broadcast_to(address[..., None], word.shape), word, words, "set"
        )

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
    if header.cut is not None:
        status |= _sign_bit(header.cut)
    floats = [_to_words(x, status.shape) for x in jax.tree.leaves((header.reward, header.discount))]
    return jnp.concatenate([header.obs_slot[..., None], status[..., None], *floats], axis=-1)


def _sign_bit(flags: jax.Array) -> jax.Array:
    return flags.astype(jnp.int32) << 31


def _to_words(floats: jax.Array, rows: Shape) -> jax.Array:
    words = jax.lax.bitcast_convert_type(floats, jnp.int32)
    return words.reshape(*rows, math.prod(words.shape[len(rows) :]))


def _from_words(words: jax.Array, spec: jax.ShapeDtypeStruct) -> jax.Array:
    halves = (2,) if spec.dtype.itemsize == 8 else ()  # a float64 is stored as two int32s
    words = words.reshape(*words.shape[:-1], *spec.shape, *halves)
    return jax.lax.bitcast_convert_type(words, spec.dtype)


class FloatHeaders(struct.PyTreeNode):
    """`Headers` for a buffer with `differentiable=True`, with rewards and discounts kept as floats.

    Gradients do not flow through the integers of `Headers`. Separate arrays cost more reads and
    writes.
    """

    integers: Headers  # every field except the reward and the discount
    floats: Columns  # stores a dict with the keys "reward" and "discount"

    @classmethod
    def empty(cls, spec: Transition, num_envs: int, capacity_per_env: int, layout: Layout) -> Self:
        bare = spec.replace(reward=jax.ShapeDtypeStruct((0,), jnp.float32), discount=None)
        floats = Columns.empty(_floats_of(spec), num_envs, capacity_per_env, layout)
        return cls(Headers.empty(bare, num_envs, capacity_per_env, layout), floats)

    @property
    def words(self) -> Columns:
        return self.integers.words

    @property
    def reward_spec(self) -> jax.ShapeDtypeStruct:
        return self.floats.spec["reward"]

    @property
    def discount_spec(self) -> jax.ShapeDtypeStruct | None:
        return self.floats.spec["discount"]

    @property
    def arrays(self) -> PyTree:
        return {"flags": self.integers.arrays, **self.floats.items}

    def write_address(self, at: Slots) -> jax.Array:
        return self.floats.write_address(at)

    def read(self, env: jax.Array, slot: jax.Array, fused: bool = False) -> Header:
        floats = jax.tree.map(materialize, self.floats.read(env, slot, fused))
        # `after` makes the read of the integers wait for the read of the floats. Later writes
        # already wait for the integers, so they then wait for the floats too. XLA can therefore
        # update the float arrays in place and does not copy them.
        return self.integers.read(env, after(slot, floats), fused)._replace(**floats)

    def write(self, at: Slots, header: Header) -> Self:
        integers = self.integers.write(at, _without_floats(header))
        return self.replace(integers=integers, floats=self.floats.write(at, _floats_of(header)))

    def write_block(
        self, at: Slots, header: Header, to_truncate: Slots, step_before: jax.Array
    ) -> Self:
        integers = self.integers.write_block(at, _without_floats(header), to_truncate, step_before)
        return self.replace(integers=integers, floats=self.floats.write(at, _floats_of(header)))

    def write_rewards(self, address: jax.Array, reward: jax.Array) -> Self:
        only_reward = {"reward": reward, "discount": None}
        return self.replace(floats=self.floats.write_at(address, only_reward))


def _floats_of(step: Transition | Header) -> dict[str, PyTree]:
    return {"reward": step.reward, "discount": step.discount}


def _without_floats(header: Header) -> Header:
    return header._replace(reward=jnp.zeros((*header.step.shape, 0), jnp.float32), discount=None)
