"""Type aliases for the public signatures."""

from collections.abc import Callable, Hashable, Sequence
from types import EllipsisType
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax
import numpy as np

Shape: TypeAlias = tuple[int, ...]
AnyArray: TypeAlias = jax.Array | np.ndarray
# An array, a Python number, or nested lists of those.
ArrayLike: TypeAlias = AnyArray | np.generic | complex | Sequence[Any]
# One real number, which may be traced.
Scalar: TypeAlias = float | np.number | AnyArray
# One integer, which may be traced.
Integer: TypeAlias = int | np.integer | AnyArray
# One PRNG key, from `jax.random.key` or `jax.random.PRNGKey`.
Key: TypeAlias = jax.Array
BatchSize: TypeAlias = int | Sequence[int]
# Anything that can index an array, as in `array[subscript]`.
Subscript: TypeAlias = ArrayLike | slice | EllipsisType | None
# The name of an axis of `vmap` or `shard_map`.
AxisName: TypeAlias = Hashable
# Where a buffer is stored: on one device, or with its environments divided among several devices.
Device: TypeAlias = jax.Device | jax.sharding.NamedSharding

# Nested dicts, lists, tuples and registered classes. Python's type system cannot describe these.
PyTree: TypeAlias = Any
# The type of a field such as `Transition.reward`. Users may set the field to a number, a list, an
# array or a `jax.ShapeDtypeStruct`, but always get an array back from a buffer. A union of these
# types would make type checkers demand a cast at every use, so the alias is `Any`.
Leaf: TypeAlias = Any
# A result that is None unless the caller passed a certain option. For example, `Batch.discount` is
# None without `gamma`. The alias says `Any` instead of `None`, so that type checkers do not make
# callers test for None at every use.
ArrayOrNone: TypeAlias = jax.Array | Any


class FlashbaxState(Protocol):
    """The type of a flashbax buffer's or queue's state.

    It matches the states of the flashbax library, and those of jaxreplay's replacement for
    flashbax.
    """

    @property
    def experience(self) -> Any: ...

    @property
    def is_full(self) -> Any: ...


@runtime_checkable
class ReplayLike(Protocol):
    """A `jaxreplay.host.Replay`, as the layers below that class see it."""

    def _inspect(self, function: Callable[[Any], Any]) -> Any:
        """Returns `function(buffer)`, for a read-only buffer with the `Replay`'s contents."""


REPLAY_ADVICE = (
    " To read from a Replay, write a function of (buffer, key), and pass it to replay.read. To "
    "change or save it, use its own methods, and for its size, use len(replay). For anything else, "
    "such as another capacity, save it and open the checkpoint with Replay.load or jaxreplay.load."
)
