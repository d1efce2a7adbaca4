"""Runs a user's function on a buffer of handles, as if the buffer had the observations themselves.

The function is traced with the observations' real shapes, so it is written as for any buffer. Its
trace is then evaluated with a `Placeholder` in place of each batch of large observations. An
operation that only moves or selects whole observations is applied to their handles instead, so only
the observations in the function's result are ever read.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxreplay.aliases import Key, PyTree, Shape
from jaxreplay.checks.arrays import size_of
from jaxreplay.host.frames import Frames
from jaxreplay.options import arrange
from jaxreplay.storage.observations import Observations
from jaxreplay.storage.store import Buffer, Store
from jaxreplay.xla.versions import bind_equation

_LARGE_BYTES = 2**10
_MARKER = "jaxreplay_frames_"  # begins the name of the jitted call that reads a large leaf
_CALLS = ("pjit", "jit", "closed_call", "custom_jvp_call", "custom_vmap_call", "remat2")
_IDENTITIES = ("copy", "copy_p", "stop_gradient", "optimization_barrier", "jaxreplay_barrier")
_REPEATING = ("broadcast_in_dim", "convert_element_type")
_SIZE_PARAMETERS = ("new_sizes", "shape", "limit_indices", "slice_sizes")
# The operations that move data, and which of their arguments are that data.
_MOVES = {
    **dict.fromkeys(["concatenate", "stack"], slice(None)),
    **dict.fromkeys(
        ["reshape", "squeeze", "transpose", "rev", "broadcast_in_dim", "tile"], slice(1)
    ),
    **dict.fromkeys(["slice", "dynamic_slice", "gather", "split", "unstack"], slice(1)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}


class Placeholder(struct.PyTreeNode):
    """A batch of one leaf of the observations.

    For stacks of 4 frames with the shape `[32, 4, 84, 84]`, `codes` has the shape `[32, 5, 1, 1]`,
    so that an operation's axes mean the same for both. The 5 numbers are the leaf's number plus
    one, and the frames' handles. A first number of 0 stands for zeros, and -1 for a bad index.
    """

    codes: Any
    shape: Shape = struct.field(pytree_node=False)  # of one observation's leaf, after stacking
    dtype: Any = struct.field(pytree_node=False)
    is_stacked: bool = struct.field(pytree_node=False)

    @property
    def form(self) -> tuple[Any, ...]:
        """Placeholders of equal form can be joined."""
        return self.shape, self.codes.shape[-len(self.shape) :], self.is_stacked

    def read(self, frames: Frames) -> np.ndarray:
        codes = self.codes.reshape(self.codes.shape[: 1 - len(self.shape) or None])
        leaf, handles = codes[..., 0], codes[..., 1:] if self.is_stacked else codes[..., 1]
        if (leaf < 0).any():
            raise IndexError(
                "The function that you passed to read takes an observation at an index that is out "
                "of range. Clip the index, or pass fill_value=0."
            )
        if len(numbers := np.unique(leaf[leaf > 0])) == 1:  # Handle 0 of any leaf is zeros.
            return frames.read_leaf(numbers[0] - 1, handles, self.is_stacked)
        result = np.zeros(leaf.shape + self.shape, self.dtype)
        for number in numbers:
            own = leaf == number
            result[own] = frames.read_leaf(number - 1, handles[own], self.is_stacked)
        return result


@dataclasses.dataclass(frozen=True)
class _Repeated:
    """An array whose last `axes` axes only repeat its values, as after a broadcast."""

    value: Any
    axes: float
    is_zero: bool


class FrameSource:
    """The `ObservationSource` that gives a buffer's views the observations in `frames`."""

    def __init__(self, frames: Frames) -> None:
        self.spec = jax.tree.unflatten(frames.structure, frames.specs)
        self.allocated = jax.tree.unflatten(frames.structure, frames.allocated)
        self._frames, self._reader = frames, functools.cache(self._make_reader)

    def read(self, handles: PyTree, stacked: bool) -> PyTree:
        leaves = enumerate(jax.tree.leaves(handles))
        read = [self._reader(n, stacked and bool(self._frames.stacks[n]))(x) for n, x in leaves]
        return jax.tree.unflatten(self._frames.structure, read)

    def _make_reader(self, leaf: int, is_stacked: bool) -> Callable[[jax.Array], jax.Array]:
        spec, stack = self._frames.specs[leaf], self._frames.stacks[leaf]

        def read(handles: jax.Array) -> jax.Array:
            shape = jax.ShapeDtypeStruct(handles.shape + spec.shape, spec.dtype)
            take = lambda rows: self._frames.read_leaf(leaf, np.asarray(rows), False)  # noqa: E731
            values = jax.pure_callback(take, shape, handles)
            return arrange(stack, values, handles.ndim - 1) if stack and is_stacked else values

        if size_of(spec) >= _LARGE_BYTES:
            read.__name__ = f"{_MARKER}{leaf}_{int(is_stacked)}"
        batched = jax.custom_batching.custom_vmap(jax.jit(read))
        batched.def_vmap(lambda _size, _is_batched, handles: (batched(handles), True))
        return batched


def run(
    buffer: Buffer, key: Key, function: Callable[..., Any], source: FrameSource | None, *args: Any
) -> PyTree:
    """Returns `function(buffer, key, *args)`, with a `Placeholder` for each large leaf."""

    def checked(buffer: Buffer, key: Key, *args: Any) -> PyTree:
        result = function(with_source(buffer, source) if source else buffer, key, *args)
        parts = jax.tree.leaves(result, is_leaf=lambda node: isinstance(node, Store))
        if any(isinstance(part, Store) for part in parts):
            raise TypeError(
                "The function that you passed to read returns a buffer, but read cannot change or "
                "copy a Replay. Use methods such as update_extras, or save."
            )
        return result

    if source is None:
        return checked(buffer, key, *args)
    traced, shapes = jax.make_jaxpr(checked, return_shape=True)(buffer, key, *args)
    results = _evaluate(traced, jax.tree.leaves((buffer, key, args)))
    return jax.tree.unflatten(jax.tree.structure(shapes), [*map(_plain, results)])


def resolved(result: PyTree, frames: Frames | None) -> PyTree:
    """Replaces each `Placeholder` in the result of `run` with the observations it stands for."""

    def is_placeholder(node: Any) -> bool:
        return isinstance(node, Placeholder)

    return jax.tree.map(
        lambda x: x.read(frames) if is_placeholder(x) else x, result, is_leaf=is_placeholder
    )


def _evaluate(program: Any, inputs: list[Any]) -> list[Any]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", [])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=False))

    def value_of(atom: Any) -> Any:
        if not hasattr(atom, "val"):
            return values[atom]
        return atom.val if np.ndim(atom.val) else _Repeated(atom.val, math.inf, not atom.val)

    for equation in jaxpr.eqns:
        results = _apply(equation, [*map(value_of, equation.invars)])
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(value_of, jaxpr.outvars)]


def _apply(equation: Any, inputs: list[Any]) -> list[Any]:
    name, parameters = equation.primitive.name, equation.params
    if str(parameters.get("name")).startswith(_MARKER):
        return [_placeholder(equation, _plain(inputs[-1]))]
    if name in _CALLS:
        [program] = (parameters[x] for x in ("jaxpr", "call_jaxpr", "call") if x in parameters)
        return _evaluate(program, inputs)
    if not any(isinstance(each, Placeholder) for each in inputs):
        results = bind_equation(equation, [*map(_plain, inputs)], parameters)
        return [_with_repeats(equation, inputs[0], *results)] if name in _REPEATING else results
    if name in _IDENTITIES or (name == "convert_element_type" and _keeps_dtype(equation)):
        return inputs
    if name == "cond":

        def branch(program: Any) -> list[Any]:
            return [*map(_plain, _evaluate(program, inputs[1:]))]

        branches = [functools.partial(branch, each) for each in parameters["branches"]]
        return jax.lax.switch(_plain(inputs[0]), branches)
    if name in _MOVES and (moved := _moved(equation, inputs)) is not None:
        return moved
    raise TypeError(
        f"The function that you passed to read applies {name} to a large leaf of an observation. "
        f"Such a leaf is read only after the function has returned, so the function can index, "
        f"reshape, join or select along its batch axes, or drop it, but cannot compute on it or "
        f"mix it with another array. Return the leaf, and compute on it afterwards."
    )


def _placeholder(equation: Any, handles: Any) -> Placeholder:
    leaf, is_stacked = map(int, equation.params["name"].removeprefix(_MARKER).split("_"))
    handles = handles if is_stacked else handles[..., None]
    shape, dtype = (aval := equation.outvars[0].aval).shape[handles.ndim - 1 :], aval.dtype
    codes = jnp.concatenate([jnp.full_like(handles[..., :1], leaf + 1), handles], -1)
    return Placeholder(codes[(..., *[None] * (len(shape) - 1))], shape, dtype, bool(is_stacked))


def _moved(equation: Any, inputs: list[Any]) -> list[Placeholder] | None:
    """Applies an operation to handles, or returns None unless it moves whole observations."""
    name, parameters = equation.primitive.name, dict(equation.params)
    like = next(each for each in inputs if isinstance(each, Placeholder))
    rank, arguments = len(like.shape), [*map(_plain, inputs)]
    tail = like.codes.shape[-rank:]
    is_resized = any(x.aval.shape[-rank:] != like.shape for x in equation.outvars)
    if is_resized or _touches(equation, rank):
        return None
    for position in range(len(inputs))[_MOVES[name]]:
        each, shape = inputs[position], equation.invars[position].aval.shape
        if isinstance(each, _Repeated) and each.is_zero and shape[-rank:] == like.shape:
            arguments[position] = jnp.zeros(shape[:-rank] + tail, jnp.int32)
        elif isinstance(each, Placeholder) and each.form == like.form:
            arguments[position] = each.codes
        else:
            return None
    if name == "select_n" and (shape := equation.invars[0].aval.shape):
        if not (isinstance(inputs[0], _Repeated) and inputs[0].axes >= rank):
            return None
        arguments[0] = jnp.broadcast_to(
            arguments[0][(..., *[slice(1)] * rank)], shape[:-rank] + tail
        )
    parameters |= {x: (*parameters[x][:-rank], *tail) for x in _SIZE_PARAMETERS if x in parameters}
    if name == "gather":
        parameters["fill_value"] = 0 if parameters["fill_value"] == 0 else -1
    results = bind_equation(equation, arguments, parameters)
    return [like.replace(codes=codes) for codes in results]


def _touches(equation: Any, rank: int) -> bool:
    """Returns whether an operation, such as a flip, acts on an observation's own `rank` axes."""
    name, parameters = equation.primitive.name, equation.params
    before, after = (len(each[0].aval.shape) - rank for each in (equation.invars, equation.outvars))
    if name == "gather":
        numbers = parameters["dimension_numbers"]
        is_whole = (
            tuple(parameters["slice_sizes"][before:]) == equation.invars[0].aval.shape[before:]
        )
        is_last = tuple(numbers.offset_dims[-rank:]) == tuple(range(after, after + rank))
        return not (is_whole and is_last) or any(x >= before for x in numbers.collapsed_slice_dims)
    if name in ("transpose", "broadcast_in_dim"):
        order = parameters["permutation" if name == "transpose" else "broadcast_dimensions"]
        return tuple(order[-rank:]) != tuple(range(after, after + rank))
    axes = parameters.get("dimensions") or [
        parameters[x] for x in ("axis", "dimension") if x in parameters
    ]
    return any(axis >= max(before, after) for axis in axes)


def _keeps_dtype(equation: Any) -> bool:
    return bool(equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype)


def _with_repeats(equation: Any, operand: Any, result: Any) -> _Repeated:
    """Notes along which last axes the result of a broadcast or a cast is known to be constant."""
    known = operand if isinstance(operand, _Repeated) else _Repeated(operand, 0, False)
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    places = equation.params.get("broadcast_dimensions", range(len(before)))
    varying = [
        place
        for axis, place in enumerate(places)
        if before[axis] > 1 and axis < len(before) - known.axes
    ]
    return _Repeated(result, len(after) - 1 - max(varying, default=-1), known.is_zero)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, _Repeated) else value


class ObservationSource(Protocol):
    """Where the observations are. `allocated` has the shapes of the arrays that contain them."""

    spec: PyTree
    allocated: PyTree

    def read(self, handles: PyTree, stacked: bool) -> PyTree: ...


class _FromSource(Observations):
    source: ObservationSource = struct.field(pytree_node=False)

    @property
    def spec(self) -> PyTree:
        return self.source.spec

    @property
    def arrays(self) -> PyTree:
        return self.source.allocated

    def find_beginnings(self, *args: Any, **kwargs: Any) -> jax.Array:
        raise TypeError("Steps cannot be added inside Replay.read. Call replay.add instead.")

    def read(self, *args: Any, **kwargs: Any) -> PyTree:
        return self.source.read(super().read(*args, **kwargs), stacked=True)

    def read_frames(self, env: jax.Array, slot: jax.Array) -> PyTree:
        return self.source.read(super().read_frames(env, slot), stacked=False)


def with_source(buffer: Buffer, source: ObservationSource) -> Buffer:
    """Returns a buffer of handles whose views give observations. It must not be written to."""
    return buffer.replace(_observations=_FromSource(**vars(buffer._observations), source=source))
