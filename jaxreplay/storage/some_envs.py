"""Adds steps to a few of a buffer's environments, at a cost that the others do not add to.

The write sees a buffer of those environments alone, which shares the large arrays of the whole.
"""

from typing import Any

import jax
import jax.numpy as jnp
from typing_extensions import Self

from jaxreplay.storage.appending import append
from jaxreplay.storage.parts.columns import Columns
from jaxreplay.storage.parts.streams import Slots
from jaxreplay.storage.parts.tree import SumTree
from jaxreplay.storage.store import Buffer


class _SomeColumns(Columns):
    envs: jax.Array

    def address(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        return super().address(self.envs[env], slot)


class _SomeTree(SumTree):
    envs: jax.Array

    def set(self, at: Slots, values: jax.Array, distinct: bool = False) -> Self:
        return super().set(at._replace(env=self.envs[at.envs]), values, distinct)


def append_to_some(buffer: Buffer, envs: jax.Array, *steps: Any) -> Buffer:
    """Does what `append` does, for steps whose axis 1 has the different environments `envs`."""

    def is_shared(part: Any) -> bool:
        return isinstance(part, Columns | SumTree)

    def narrow(part: Any) -> Any:
        if not is_shared(part):
            return part[envs]
        return (_SomeColumns if isinstance(part, Columns) else _SomeTree)(**vars(part), envs=envs)

    def widen(whole: Any, part: Any) -> Any:
        if not is_shared(whole):
            return whole.at[envs].set(part, unique_indices=True)
        return type(whole)(**{name: getattr(part, name) for name in vars(whole)})

    some = jax.tree.map(narrow, buffer, is_leaf=is_shared)
    if (priorities := buffer._priorities) is not None:
        largest = jnp.full(envs.shape, priorities.largest.max())
        some = some.replace(_priorities=some._priorities.replace(largest=largest))
    parts = jax.tree.leaves(append(some, *steps), is_leaf=is_shared)
    wholes, structure = jax.tree.flatten(buffer, is_leaf=is_shared)
    return jax.tree.unflatten(structure, [*map(widen, wholes, parts)])
