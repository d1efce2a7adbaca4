"""The classes of the flashbax buffers' states.

Do not rename their fields, because users' Orbax and Flax checkpoints contain those names.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from typing_extensions import Self

from jaxreplay.aliases import PyTree
from jaxreplay.checks.arrays import describe
from jaxreplay.compat.flashbax.core import rings
from jaxreplay.compat.flashbax.core.counts import COUNTS, first_counts, holds_arrays
from jaxreplay.compat.flashbax.core.extent import Fields
from jaxreplay.compat.flashbax.core.record import Record, register
from jaxreplay.compat.flashbax.core.sizes import rows_and_length
from jaxreplay.compat.flashbax.core.tree import SumTreeState, known_windows, with_windows
from jaxreplay.storage import Ring

Experience = TypeVar("Experience")


class State(Record):
    """The base class of the flashbax buffers' states.

    A state can be constructed from its fields, by name or in order, or from one dict of its fields.
    It can also be constructed from a jaxreplay `Ring`, whose contents are then converted.
    """

    # jaxreplay adds an attribute that flashbax's states lack. Declaring it in `__slots__` hides
    # it from `vars(state)` and `**state`, so programs see only flashbax's fields there.
    __slots__ = (COUNTS,)

    def __init__(self, *args: Any, **fields: Any) -> None:
        names = tuple(self.__dataclass_fields__)
        first = args[0] if args else None
        if len(args) == 1 and not fields and isinstance(first, Mapping):
            args, fields = (), {**first}
        positional = ("ring",) if isinstance(first, Ring) else names
        fields = dict(**dict(zip(positional[: len(args)], args, strict=True)), **fields)
        if "ring" in fields:
            fields = rings.with_ring(names, fields)
        if fields.keys() - {COUNTS} != {*names}:
            raise TypeError(f"{type(self).__name__} has the fields {names}, got {(*fields,)}.")
        if COUNTS not in fields:
            fields[COUNTS] = first_counts(fields)
        for name in (*names, COUNTS):
            object.__setattr__(self, name, fields[name])

    @property
    def ring(self) -> Ring:
        """Returns a copy of the stored steps and priorities as a jaxreplay `Ring`.

        Use the ring to call jaxreplay's own functions on the data. It has `add_batch_size`
        environments.
        """
        return rings.to_ring(fields_of(self))

    def replace(self, **changes: Any) -> Self:
        """Returns a copy of the state with the given fields changed.

        Passing `ring=` replaces all stored steps and priorities with the contents of that `Ring`.
        """
        # A new tree must have the old one's pytree structure, as inside `cond`.
        known = known_windows(self.get("sum_tree_state"))
        if known and "sum_tree_state" in changes and not known_windows(changes["sum_tree_state"]):
            changes["sum_tree_state"] = with_windows(changes["sum_tree_state"], known)
        # A user's subclass lacks the counters, so the plain dataclass `replace` is enough.
        if not hasattr(self, COUNTS):
            return super().replace(**changes)
        fields = self.__getstate__() | changes
        if COUNTS not in changes and _outline(fields) != _outline(vars(self)):
            del fields[COUNTS]
        return type(self)(**fields)

    def __getstate__(self) -> Fields:
        return vars(self) | ({COUNTS: getattr(self, COUNTS)} if hasattr(self, COUNTS) else {})

    def __setstate__(self, fields: Fields) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True, init=False)
class TrajectoryBufferState(State, Generic[Experience]):
    """The state of a trajectory, flat or item buffer.

    Attributes:
        experience: The stored steps, as a pytree of arrays with the shape `[add_batch_size,
            max_length_time_axis, ...]`. The first axis is the environment.
        current_index: The position on the time axis where the next step will be written.
        is_full: Whether every position has been written, so that new steps overwrite the oldest.
    """

    experience: Experience
    current_index: jax.Array
    is_full: jax.Array


@dataclasses.dataclass(frozen=True, init=False)
class PrioritisedTrajectoryBufferState(TrajectoryBufferState[Experience]):
    """The state of a prioritised buffer. It adds two fields to `TrajectoryBufferState`.

    Attributes:
        sum_tree_state: The sum tree that is used for sampling. It stores `priority **
            priority_exponent` for each sequence that can be sampled.
        running_index: The number of steps that were ever added for each environment.
    """

    sum_tree_state: SumTreeState
    running_index: jax.Array


@dataclasses.dataclass(frozen=True, init=False)
class TrajectoryQueueState(State, Generic[Experience]):
    """The state of a first-in, first-out queue of steps.

    Attributes:
        experience: The stored steps, as a pytree of arrays with the shape `[add_batch_size,
            max_length_time_axis, ...]`. The first axis is the environment.
        write_index: The position on the time axis where the next step will be written.
        read_index: The position of the oldest step that has not been sampled.
        is_full: Whether every position holds a step that has not been sampled.
    """

    experience: Experience
    write_index: jax.Array
    read_index: jax.Array
    is_full: jax.Array


# `kind_of` returns the first of these classes whose fields a state has. So a subclass must be
# listed before its base class, which would match too.
KINDS: tuple[type[State], ...] = (
    PrioritisedTrajectoryBufferState,
    TrajectoryBufferState,
    TrajectoryQueueState,
)
for _kind in KINDS:
    register(_kind, more=(COUNTS,))


def empty_fields(
    example: PyTree, add_batch_size: int, max_length_time_axis: int, *indices: str
) -> Fields:
    """Returns the fields of an empty state, with storage for steps that are shaped like `example`.

    `indices` names the state's integer fields, such as "current_index". Each of them starts at 0.
    """
    spec, shape = (
        describe("experience", example),
        rows_and_length(add_batch_size, None, max_length_time_axis),
    )
    if not jax.tree.leaves(spec):
        raise ValueError(f"experience must hold at least one array, got {example!r}.")
    experience = jax.tree.map(lambda leaf: jnp.zeros(shape + leaf.shape, leaf.dtype), spec)
    # The dtype `int` is int64 if `jax_enable_x64` is on, and otherwise int32, as in flashbax.
    return {"experience": experience, "is_full": jnp.zeros((), bool)} | {
        x: jnp.zeros((), int) for x in indices
    }


def kind_of(state: Any) -> type[State] | None:
    """Returns the first state class whose field names all appear in `state`, or None.

    Only the fields' names are compared. So `state` may also be a state of the real flashbax, an
    instance of a user's subclass, or a dict.
    """
    names = state.keys() if isinstance(state, Mapping) else {*dir(state)}
    return next((kind for kind in KINDS if kind.__dataclass_fields__.keys() <= names), None)


def fields_of(state: Any) -> Fields:
    """Returns the state's fields as a dict, leaving out any that a user's subclass has added."""
    kind = kind_of(state)
    assert kind is not None
    names = (*kind.__dataclass_fields__, COUNTS)
    return {name: getattr(state, name) for name in names if hasattr(state, name)}


def _outline(fields: Fields) -> Any:
    """Returns a value that `replace` compares to decide whether it can keep the state's counters.

    The array of counters must be rebuilt if the state gains or loses `vmap` axes. It must also be
    rebuilt if the other fields change between arrays and placeholders, such as `ShapeDtypeStruct`s
    or `vmap`'s `in_axes`.
    """
    if not holds_arrays(fields):
        return [fields["is_full"]]
    return np.shape(fields["is_full"]), isinstance(fields["is_full"], jax.ShapeDtypeStruct)
