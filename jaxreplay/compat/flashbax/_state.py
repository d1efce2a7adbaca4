"""The classes of the buffers' states, their validation, and their form in a checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from typing_extensions import Self

from jaxreplay.aliases import PyTree
from jaxreplay.checks.arrays import describe
from jaxreplay.checks.pytrees import names_of
from jaxreplay.compat.flashbax import _ring
from jaxreplay.compat.flashbax._counts import COUNTS, first_counts, holds_arrays
from jaxreplay.compat.flashbax._experience import Fields, shape_of
from jaxreplay.compat.flashbax._heap import SumTreeState, depth_for, known_windows, with_windows
from jaxreplay.compat.flashbax._record import Record, register
from jaxreplay.compat.flashbax._sizes import rows_and_length
from jaxreplay.migrations.raw_arrays import from_raw_state, look_up, look_up_array
from jaxreplay.storage.store import Ring
from jaxreplay.xla.sharding import was_donated

Experience = TypeVar("Experience")


class State(Record):
    """The base class of the flashbax buffers' states.

    Do not rename their fields, because users' Orbax and Flax checkpoints contain those names.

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
            fields = _ring.with_ring(names, fields)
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
        return _ring.to_ring(fields_of(self))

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
    """Returns the fields of an empty state. `indices` names the integers that start at 0."""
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


def checked(state: Any, kind: type[State], period: int | None = None, stacks: bool = False) -> Any:
    """Returns `state`, or a dict of its fields, as a state that has the fields of `kind`.

    The state may be one of jaxreplay's, one of the real flashbax's, or a dict of the same fields.

    A dict's sum tree is rebuilt with `period`. `stacks` allows leading axes from `vmap` or `pmap`.
    """
    found = kind_of(state)
    if found is None or not issubclass(found, kind):
        is_old = isinstance(state, Mapping) and "ring" in state
        hint = " Open this checkpoint with jaxreplay.upgrade(state, like=buffer.init(example))."
        raise TypeError(
            f"state must have the fields of the {kind.__name__} that this buffer's init gives, "
            f"{(*kind.__dataclass_fields__,)}, got a {type(state).__name__}.{hint * is_old}"
        )
    if isinstance(state, Mapping) and not dataclasses.is_dataclass(state):
        state = found(_with_tree({**state}, period))
    if any(map(was_donated, jax.tree.leaves((state.experience, state.is_full)))):
        raise RuntimeError(
            "This state was donated to a jitted function, and its arrays have been deleted. Assign "
            "that function's result, and go on with it: state = add(state, batch)."
        )
    if (stack := np.shape(state.is_full)) and not stacks:
        raise ValueError(
            f"state is a stack of states, of shape {stack}. Call this function under jax.vmap."
        )
    return state


def _with_tree(state: Fields, period: int | None) -> Fields:
    """Returns `state` with its "sum_tree_state" converted from a dict to a `SumTreeState`.

    A checkpoint saves the sum tree's arrays, but not its depth and capacity. They are worked out
    here from the shapes of the arrays and from `period`.
    """
    if not isinstance(tree := state.get("sum_tree_state"), Mapping):
        return state
    rows, max_length = shape_of(state["experience"], np.ndim(state["is_full"]))
    depth = np.shape(tree["nodes"])[-1].bit_length() - 1
    if period is None:
        divisors = (x for x in range(1, max_length + 1) if max_length % x == 0)
        period = next((x for x in divisors if depth_for(rows * max_length // x) <= depth), 1)
    capacity = rows * (max_length // period)
    tree = SumTreeState(tree["nodes"], tree["max_recorded_priority"], depth, capacity)
    return state | {"sum_tree_state": tree}


def to_dict(state: Any) -> Fields:
    """Returns a state's fields as a nested dict, including any that a user's subclass has added."""
    children = jax.tree_util.tree_leaves_with_path(state, is_leaf=lambda node: node is not state)
    fields = {names_of(path)[0]: child for path, child in children}
    if "sum_tree_state" in fields:
        fields["sum_tree_state"] = to_dict(fields["sum_tree_state"])
    return fields


def from_dict(like: Any, fields: Fields) -> Any:
    """Builds a state of the same class as `like` from a nested dict that `to_dict` returned."""
    fields = {name: x for name, x in fields.items() if name != COUNTS or hasattr(like, COUNTS)}
    if hasattr(like, COUNTS) and COUNTS not in fields:
        fields[COUNTS] = first_counts(fields)
    if "sum_tree_state" in fields:
        fields["sum_tree_state"] = like.sum_tree_state.replace(**fields["sum_tree_state"])
    return like.replace(**fields)


def restore(saved: Mapping[str, Any], like: Any) -> Any:
    """Returns a state of the same class as `like`, with the arrays in the nested dict `saved`."""
    like = jax.eval_shape(lambda state: state, like)
    if "ring" in saved:
        return from_dict(like, to_dict(_from_release_0_2(saved, like)))
    expected = {name: x for name, x in to_dict(like).items() if name != COUNTS or name in saved}
    fields = jax.tree_util.tree_map_with_path(
        lambda keys, leaf: look_up_array(saved, names_of(keys), leaf), expected
    )
    if len(jax.tree.leaves({**saved, COUNTS: None})) > len(
        jax.tree.leaves(fields | {COUNTS: None})
    ):
        raise ValueError("it has more arrays than like.")
    return from_dict(like, fields)


def _from_release_0_2(saved: Mapping[str, Any], like: Any) -> State:
    kind = kind_of(like)
    assert kind is not None
    ring = from_raw_state(saved["ring"], _ring.to_ring(fields_of(like)))
    largest = look_up(saved, ("_largest",)) if hasattr(like, "sum_tree_state") else 1.0
    names = (*kind.__dataclass_fields__,)
    return kind(_ring.from_ring(ring, names, look_up(saved, ("_dropped",)), largest))


def _to_flax(state: State) -> Any:
    return serialization.to_state_dict(to_dict(state))


def _from_flax(like: State, saved: dict[str, Any]) -> Any:
    if "ring" in saved:
        return restore(saved, like)
    expected = {name: x for name, x in to_dict(like).items() if name != COUNTS or name in saved}
    return from_dict(like, serialization.from_state_dict(expected, saved))


for _kind in KINDS:
    serialization.register_serialization_state(_kind, _to_flax, _from_flax, override=True)
