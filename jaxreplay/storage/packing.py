"""The ways in which the items of one leaf can lie in an array. `Layout` chooses among them.

Each environment has `slots` items, and an item's address is `env * slots + slot`. For items of
three elements, and if a TPU's rows had four lanes:

    Natural    Padded       Flat                   Grouped
    a a a      a a a .      a a a b b b c c c      a a a b b b c c c . . .
    b b b      b b b .
    c c c      c c c .

In each, an environment takes whole entries of the first axis, which shards can therefore divide.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxreplay import xla
from jaxreplay.checks.options import is_key
from jaxreplay.storage.dtypes import stored_dtype

LANES = 128  # a TPU stores an array in tiles this wide


@dataclasses.dataclass(frozen=True)
class Natural:
    """One item to a row, in its own shape. Values go in and come out in their `stored_dtype`."""

    spec: jax.ShapeDtypeStruct  # one item, as users see it
    slots: int

    @property
    def element_spec(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of the elements that an item is stored as."""
        return jax.ShapeDtypeStruct(self.spec.shape, stored_dtype(self.spec.dtype))

    @property
    def width(self) -> int:
        return math.prod(self.element_spec.shape)

    def shape(self, num_envs: int) -> tuple[int, ...]:
        return num_envs * self.slots, *self.spec.shape

    def zeros(self, num_envs: int) -> jax.Array:
        return jnp.zeros(self.shape(num_envs), self.element_spec.dtype)

    def read(self, array: jax.Array, address: jax.Array, lazily: bool = False) -> jax.Array:
        return (xla.take_lazily if lazily or xla.has_wide_rows(array) else xla.take)(array, address)

    def write(self, array: jax.Array, address: jax.Array, values: jax.Array) -> jax.Array:
        """Writes at distinct addresses, dropping negative ones."""
        return xla.put(array, address, values)

    def locate(self, address: jax.Array, element: jax.Array) -> tuple[jax.Array, ...]:
        """The array's index for one element of each item, a vector. A negative address stays so."""
        return address, element


class _InLanes(Natural):
    """Items lose their shape, and PRNG keys their dtype, which hides an axis of two words."""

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
            return jax.random.wrap_key_data(values, dtype=self.spec.dtype)
        return values


class Padded(_InLanes):
    """One item to a row, flattened, and padded to whole tiles."""

    def shape(self, num_envs: int) -> tuple[int, ...]:
        return num_envs * self.slots, self.width + self.padding

    @property
    def padding(self) -> int:
        return -self.width % LANES

    def read(self, array: jax.Array, address: jax.Array, lazily: bool = False) -> jax.Array:
        return self._from_vectors(super().read(array, address, lazily)[..., : self.width])

    def write(self, array: jax.Array, address: jax.Array, values: jax.Array) -> jax.Array:
        padding = [(0, 0)] * address.ndim + [(0, self.padding)]
        return xla.put(array, address, jnp.pad(self._to_vectors(values, address), padding))


class Flat(_InLanes):
    """Items end to end on one axis, read and written element by element."""

    def shape(self, num_envs: int) -> tuple[int, ...]:
        return (num_envs * self.slots * self.width,)

    def locate(self, address: jax.Array, element: jax.Array) -> tuple[jax.Array, ...]:
        return (address * self.width + element,)

    def read(self, array: jax.Array, address: jax.Array, lazily: bool = False) -> jax.Array:
        return self._from_vectors(array.at[self.locate(*self._elements(address))].get(mode="clip"))

    def write(self, array: jax.Array, address: jax.Array, values: jax.Array) -> jax.Array:
        vectors = self._to_vectors(values, address)
        return xla.put(array, self.locate(*self._elements(address)), vectors)

    def _elements(self, address: jax.Array) -> tuple[jax.Array, jax.Array]:
        shape = (*address.shape, self.width)
        element = jax.lax.broadcasted_iota(jnp.int32, shape, address.ndim)
        return jnp.broadcast_to(address[..., None], shape), element


class Grouped(Flat):
    """`LANES` items to a row, for more elements than an int32 can number along one axis."""

    @property
    def _rows_per_env(self) -> int:
        return -(-self.slots // LANES)

    def shape(self, num_envs: int) -> tuple[int, ...]:
        return num_envs * self._rows_per_env, LANES * self.width

    def locate(self, address: jax.Array, element: jax.Array) -> tuple[jax.Array, ...]:
        env, slot = jnp.divmod(address, self.slots)
        return env * self._rows_per_env + slot // LANES, slot % LANES * self.width + element


@dataclasses.dataclass(frozen=True)
class Stacked(Flat):
    """The flat arrays of vmapped stores as one, each a row. End to end they could pass an int32."""

    items_per_row: int

    def locate(self, address: jax.Array, element: jax.Array) -> tuple[jax.Array, ...]:
        row, item = jnp.divmod(address, self.items_per_row)
        return row, item * self.width + element
