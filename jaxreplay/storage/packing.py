"""Chooses the shapes of a store's arrays for a CPU, a GPU or a TPU.

Every choice gives correct results on every platform, and affects only speed and memory. `init`
chooses once, and a buffer keeps its shapes if it is later moved to another device.

A *packing* is a way to arrange all stored values of one field in a single array.
An *item* is one step's value of one field, such as one observation. Each environment has space for
`slots` items, and an item's *address* is `env * slots + slot`. CPUs and GPUs always use the
`Natural` packing. The other packings are for TPUs, which store an array's last axis in chunks of
128 elements, called *lanes*.

The picture shows items a, b and c of three elements each, as if a TPU had four lanes:

    Natural    Padded       Flat                   Grouped
    a a a      a a a .      a a a b b b c c c      a a a b b b c c c . . .
    b b b      b b b .
    c c c      c c c .

In every packing, no entry of axis 0 is shared by two environments. An array can therefore be
sharded along axis 0.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from typing_extensions import Self

from jaxreplay.checks.scalars import INT32_MAX, is_key, keys_from_data
from jaxreplay.xla import indexing

LANES = 128  # a TPU stores an array's last axis in runs of this many elements

# On a TPU, arrays are padded for speed only if the padding adds at most this fraction to their
# size. A buffer on a TPU is therefore at most 1.3 times as large as on a CPU.
_MOST_PADDING = 0.29
# The top levels of the priority sum tree are not stored, but are computed when sampling. Going up
# from the leaves, the last stored level is the first that has at most `max(_TOP_WIDTH, fan_out)`
# nodes per environment.
_TOP_WIDTH = 16
CPU_FAN_OUT = 8  # the number of children of each node of the sum tree


@dataclasses.dataclass(frozen=True)
class Natural:
    """Stores one field's values in a plain array of shape `[steps, *value_shape]`.

    `write` takes values from `encode`, and `read` returns values for `decode`.
    """

    spec: jax.ShapeDtypeStruct  # the shape and dtype of one item, as users see it
    # The number of items per environment, including one extra item that always stays zero.
    slots: int

    @property
    def element_spec(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype in which one item is stored."""
        return jax.ShapeDtypeStruct(self.spec.shape, stored_dtype(self.spec.dtype))

    @property
    def width(self) -> int:
        return math.prod(self.element_spec.shape)

    def shape(self, num_envs: int) -> tuple[int, ...]:
        return num_envs * self.slots, *self.spec.shape

    def zeros(self, num_envs: int) -> jax.Array:
        return jnp.zeros(self.shape(num_envs), self.element_spec.dtype)

    def read(self, array: jax.Array, address: jax.Array, fused: bool = False) -> jax.Array:
        return indexing.take(array, address, fused)

    def write(self, array: jax.Array, address: jax.Array, values: jax.Array) -> jax.Array:
        """Writes at addresses that are all different, and skips the negative ones."""
        return indexing.put(array, address, values)

    def locate(self, address: jax.Array, element: jax.Array) -> tuple[jax.Array, ...]:
        """Returns the indices into the array of entry `element` of the vector stored at `address`.

        A negative address gives a negative index, so that `put` still skips the write.
        """
        return address, element


class _InLanes(Natural):
    """The base class of a TPU's packings, which flatten each value or PRNG key to a vector."""

    @property
    def element_spec(self) -> jax.ShapeDtypeStruct:
        if is_key(self.spec.dtype):
            return jax.eval_shape(jax.random.key_data, self.spec)
        return super().element_spec

    def _to_vectors(self, values: jax.Array, address: jax.Array) -> jax.Array:
        values = jax.random.key_data(values) if is_key(self.spec.dtype) else values
        return values.reshape(*address.shape, self.width)

    def _from_vectors(self, vectors: jax.Array) -> jax.Array:
        values = vectors.reshape(vectors.shape[:-1] + self.element_spec.shape)
        if is_key(self.spec.dtype):
            return keys_from_data(values, self.spec.dtype)
        return values


class Padded(_InLanes):
    """Stores each step's value as one row, padded with zeros to a multiple of 128 elements."""

    def shape(self, num_envs: int) -> tuple[int, ...]:
        return num_envs * self.slots, self.width + self.padding

    @property
    def padding(self) -> int:
        return -self.width % LANES

    def read(self, array: jax.Array, address: jax.Array, fused: bool = False) -> jax.Array:
        return self._from_vectors(super().read(array, address, fused)[..., : self.width])

    def write(self, array: jax.Array, address: jax.Array, values: jax.Array) -> jax.Array:
        padding = [(0, 0)] * address.ndim + [(0, self.padding)]
        return indexing.put(array, address, jnp.pad(self._to_vectors(values, address), padding))


class Flat(_InLanes):
    """Stores the values of all steps end to end in a 1-D array, so that a TPU needs no padding."""

    def shape(self, num_envs: int) -> tuple[int, ...]:
        return (num_envs * self.slots * self.width,)

    def locate(self, address: jax.Array, element: jax.Array) -> tuple[jax.Array, ...]:
        return (address * self.width + element,)

    def read(self, array: jax.Array, address: jax.Array, fused: bool = False) -> jax.Array:
        return self._from_vectors(array.at[self.locate(*self._elements(address))].get(mode="clip"))

    def write(self, array: jax.Array, address: jax.Array, values: jax.Array) -> jax.Array:
        vectors = self._to_vectors(values, address)
        return indexing.put(array, self.locate(*self._elements(address)), vectors)

    def _elements(self, address: jax.Array) -> tuple[jax.Array, jax.Array]:
        shape = (*address.shape, self.width)
        element = jax.lax.broadcasted_iota(jnp.int32, shape, address.ndim)
        return jnp.broadcast_to(address[..., None], shape), element


class Grouped(Flat):
    """Stores 128 steps end to end in each row, if `Flat`'s single index would overflow int32."""

    @property
    def _groups_per_env(self) -> int:
        return -(-self.slots // LANES)

    def shape(self, num_envs: int) -> tuple[int, ...]:
        return num_envs * self._groups_per_env, LANES * self.width

    def locate(self, address: jax.Array, element: jax.Array) -> tuple[jax.Array, ...]:
        env, slot = jnp.divmod(address, self.slots)
        return env * self._groups_per_env + slot // LANES, slot % LANES * self.width + element


@dataclasses.dataclass(frozen=True)
class Stacked(Flat):
    """Treats the 1-D arrays of vmapped buffers as one array of shape `[buffers, elements]`.

    Saving and loading use this format to handle all the buffers at once. Joining the arrays end to
    end could give more elements than an int32 can index.
    """

    items_per_store: int

    def locate(self, address: jax.Array, element: jax.Array) -> tuple[jax.Array, ...]:
        store, item = jnp.divmod(address, self.items_per_store)
        return store, item * self.width + element


def stored_dtype(dtype: Any) -> Any:
    """Returns an ordinary integer dtype for bfloat16, float8 and int4, and else `dtype` itself.

    Some platforms cannot update those dtypes in place, even with bitcasts around the write. They
    convert the whole array to a wider dtype and back, which is slow and changes the bits of some
    NaNs.
    """
    if dtype == jnp.bfloat16:
        return jnp.dtype(jnp.uint16)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1:
        return jnp.dtype(jnp.uint8)
    if jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8:
        return jnp.dtype(jnp.int8)
    return dtype


def encode(values: jax.Array) -> jax.Array:
    """Converts to `stored_dtype`. Floats keep their bits, and integers keep their values."""
    stored = stored_dtype(values.dtype)
    if stored == values.dtype:
        return values
    if jnp.issubdtype(values.dtype, jnp.floating):
        values = jax.lax.bitcast_convert_type(values, _unsigned(values.dtype))
    return values.astype(stored)


def decode(values: jax.Array, dtype: Any) -> jax.Array:
    if dtype == values.dtype:
        return values
    if jnp.issubdtype(dtype, jnp.floating):
        return jax.lax.bitcast_convert_type(values.astype(_unsigned(dtype)), dtype)
    return values.astype(dtype)


def _unsigned(floating: Any) -> Any:
    return jnp.dtype(f"uint{jnp.finfo(floating).bits}")


@dataclasses.dataclass(frozen=True)
class Layout:
    """The settings that shape a buffer's arrays differently on a CPU, GPU or TPU, for speed."""

    fan_out: int  # the number of children of each node in the sum tree
    # True for a TPU. Every large array is then made either 1-D, or a multiple of 128 long on its
    # last axis. A TPU keeps arrays of other shapes transposed, and would have to convert the whole
    # array for each write.
    in_lanes: bool

    @classmethod
    def for_platform(cls, platform: str, capacity_per_env: int) -> Self:
        # `fan_out` is the number of children per node in the priority sum tree. A CPU's search time
        # grows with the children it must compare, so it gets 8. A GPU's time grows with the number
        # of levels, as each level launches kernels, so it gets 32 and a shallower tree.
        if platform != "tpu":
            return cls(fan_out=CPU_FAN_OUT if platform == "cpu" else 32, in_lanes=False)
        # The tree's leaves are padded to fill whole subtrees, which can double their number when
        # the fan-out is large. A TPU has little memory, so choose the largest fan-out that needs at
        # most `_MOST_PADDING` more leaves than a fan-out of 8 does.
        max_leaves = (1 + _MOST_PADDING) * tree_size_for(capacity_per_env, 8)[0]
        fan_out = max(
            each for each in (8, 16, 32) if tree_size_for(capacity_per_env, each)[0] <= max_leaves
        )
        return cls(fan_out, in_lanes=True)

    def packing(self, spec: jax.ShapeDtypeStruct, num_envs: int, slots: int) -> Natural:
        """Chooses the packing for a field that has `slots` values like `spec` per environment."""
        padded = Padded(spec, slots)
        if not self.in_lanes or not padded.width or not padded.element_spec.shape:
            return Natural(spec, slots)  # for scalar items, `Natural` already has a single axis
        if padded.padding <= _MOST_PADDING * padded.width:
            return padded
        return (Flat if num_envs * slots * padded.width <= INT32_MAX else Grouped)(spec, slots)

    def tree_packing(self, sibling_groups: int) -> Natural:
        """Chooses the array format for one level of the priority sum tree.

        The level has `sibling_groups` sets of `fan_out` nodes per environment. It never needs the
        `Grouped` format for huge arrays, because `init` checks that an int32 can index every leaf.
        """
        siblings = jax.ShapeDtypeStruct((self.fan_out,), "float32")
        return (Flat if self.in_lanes else Natural)(siblings, sibling_groups)


def tree_size_for(capacity_per_env: int, fan_out: int) -> tuple[int, int]:
    """Returns a sum tree's leaves per environment, and its number of stored levels above them."""
    nodes, depth = capacity_per_env, 0
    while nodes > max(_TOP_WIDTH, fan_out):
        nodes, depth = -(-nodes // fan_out), depth + 1
    return nodes * fan_out**depth, depth
