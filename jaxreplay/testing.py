"""`assert_in_place`, which finds hidden copies of a buffer in a user's compiled training step."""

from __future__ import annotations

import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.arrays import format_bytes, size_of
from jaxreplay.core.validate import is_flashbax_state
from jaxreplay.storage.store import Store
from jaxreplay.xla.versions import shape_and_dtype, used_arguments

__all__ = ["assert_in_place"]

_NO_DONATION = (
    "no donation. JAX can update a buffer in place only if the buffer is donated. Compile the step "
    "with jax.jit(step, donate_argnums=...), naming the argument that holds the buffer."
)
_COND = (
    "lax.cond under vmap, or jnp.where over the buffer. Both compute the whole buffer for each "
    "outcome and then select one. Call add in every step instead, and use mask= to skip the "
    "environments that have nothing to add."
)
_DTYPE = (
    "a conversion of dtype, which rewrites the whole array. If you cast your training state, leave "
    "the buffer out of the cast. To choose the stored dtypes, give init an example that has them."
)
_LAYOUT = (
    "a conversion of layout. XLA transposes the whole array in memory, either to write to it or to "
    "return it. Make the buffer on the platform where it will be used, or move it there with "
    "jaxreplay.upgrade. Do not request a custom memory layout from jax.jit."
)
_GATHER = (
    "an index into a population of vmapped buffers, such as x[source]. That builds every member's "
    "buffer anew. Copy only the member that is replaced, as in x.at[loser].set(x[winner])."
)
_BY_OPERATION = {"gather": _GATHER, "select": _COND, "convert": _DTYPE, "transpose": _LAYOUT}
_READ_BEFORE_WRITE = (
    "a read before a write, or an older buffer that is still in use. XLA keeps a copy so that the "
    "read sees the old data. After a write, use only the buffer that the write returned. Add "
    "before you sample, or put `buffer, batch = jaxreplay.finish_reads(buffer, batch)` between "
    "sampling and adding. If a write is inside lax.cond, move it out, and turn it off with mask= "
    "or with index.where(condition)."
)

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(ROOT )?%([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(,.*)?$")
_NAME = re.compile(r"%([\w.\-]+)")

# These operations do not copy their first input, because their result reuses its memory. If the old
# contents are still needed, XLA puts a `copy` instruction first, and that one is reported.
_IN_PLACE = {"bitcast", "opt-barrier", "scatter", "dynamic-update-slice"}
# These operations read part of an array, so their result is not a copy of the array.
_READS = {"gather", "dynamic-slice", "slice"}


# What is known about a value in the program. It is a `_Tracked` for an array that is being checked
# for copies, None for any other array, and a list for a tuple of values.
_Value: TypeAlias = "_Tracked | list[_Value] | None"


def assert_in_place(
    fn: Callable[..., Any],
    /,
    *args: PyTree,
    donate_argnums: int | Sequence[int] | None = None,
    **kwargs: PyTree,
) -> None:
    """Asserts that a compiled function makes no full copy of a buffer's data or priorities.

    A hidden copy gives correct results, but makes every training step cost time and memory in
    proportion to the buffer's capacity. This function compiles `fn(*args, **kwargs)` and inspects
    the compiled program for such copies.

    Nothing is run, allocated or donated. Any array may therefore be a `jax.ShapeDtypeStruct`, as
    `jax.eval_shape` returns, which lets you check at your real capacity. Only `eqx.filter_jit`
    needs real arrays. The result applies only to the installed version of JAX and to the platform
    that the arguments are on.

    Args:
        fn: Your training step. If it is jitted, by `jax.jit`, `nnx.jit` or `eqx.filter_jit`, its
            own donation settings are checked.
        *args: The positional arguments of `fn`. Every `Buffer`, `Ring`, `Pool` and flashbax state
            among the arguments is checked, however deeply it is nested.
        donate_argnums: The positions of the arguments to donate, if `fn` is not jitted, as with the
            body of a scan.
        **kwargs: The keyword arguments of `fn`.

    Raises:
        AssertionError: If a buffer is copied. The message names each copied array, its size and the
            likely cause.

    Example:
        >>> step = jrp.Transition(jnp.zeros(17), 0, 1.0, False, False, jnp.ones(17))
        >>> buffer = jax.eval_shape(lambda: jrp.init(step, 10**6))
        >>> jrp.testing.assert_in_place(jrp.add, buffer, step, donate_argnums=0)
        >>> jrp.testing.assert_in_place(jrp.add, buffer, step)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: add copies a buffer:
          args[0]: obs, 129.7 MiB
        ...
        Likely cause: no donation. ...
    """
    jitted: Any = fn
    if not hasattr(fn, "lower"):
        jitted = _jit_for((args, kwargs))(
            fn, donate_argnums=() if donate_argnums is None else donate_argnums
        )
    elif donate_argnums is not None:
        raise TypeError(
            "fn is already jitted, so the donation given to jax.jit is what gets checked. Leave "
            "out donate_argnums."
        )
    lowered = jitted.lower(*args, **kwargs)
    lowered = getattr(lowered, "lowered", lowered)  # Flax NNX and Equinox wrap JAX's own object.
    arrays = {id(info): array for info, array in _large_arrays_in(lowered.args_info)}
    # Those libraries may also take a buffer apart. Its arrays are then recognized by their shapes.
    if len(arrays) < len(found := [*_large_arrays_in((args, kwargs))]):
        given = {_outline(leaf): array for leaf, array in found}
        infos = jax.tree.leaves(lowered.args_info)
        outlines = {id(info): _outline(shape_and_dtype(info)) for info in infos}
        arrays = {k: given[x] for k, x in outlines.items() if x in given} | arrays
    if not arrays:
        raise ValueError(
            "There is no Buffer or Ring among the arguments, and no Pool, so there is nothing to "
            "check. If fn creates its own buffer, check the inner step that takes the buffer as an "
            "argument, such as the body of its scan."
        )
    compiled = lowered.compile()
    used = used_arguments(compiled)
    watched = {n: arrays[id(info)].members for n, info in enumerate(used) if id(info) in arrays}
    copies = _find_copies(compiled.as_text(), watched)
    if not copies:
        return

    lines, causes = [], []
    sizes = {number: size_of(shape_and_dtype(used[number])) for number in copies}
    for number in sorted(copies, key=lambda number: -sizes[number]):
        info = used[number]
        lines.append(f"  {arrays[id(info)].name}, {format_bytes(sizes[number])}")
        causes.append(_likely_cause(info.donated, copies[number]))
    lines += [f"Likely cause: {cause}" for cause in dict.fromkeys(causes)]
    raise AssertionError("\n".join([f"{getattr(fn, '__name__', 'fn')} copies a buffer:", *lines]))


def _jit_for(arguments: PyTree) -> Callable[..., Any]:
    """Returns `nnx.jit` for an NNX module, because `jax.jit` would drop the changes made to it."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return jax.jit
    kinds = nnx.Module, nnx.Variable
    nodes = jax.tree.leaves(arguments, lambda node: isinstance(node, kinds))
    return nnx.jit if any(isinstance(node, kinds) for node in nodes) else jax.jit


class _LargeArray(NamedTuple):
    name: str
    members: int  # the number of vmapped buffers that share the array


def _large_arrays_in(arguments: Any) -> Iterator[tuple[Any, _LargeArray]]:
    """Yields each large array in `(args, kwargs)`, or JAX's description of it if those have one."""
    for kind, tree in zip(("args", "kwargs"), arguments, strict=True):
        for path, node in jax.tree_util.tree_leaves_with_path(tree, _is_buffer):
            if not _is_buffer(node):
                continue
            if isinstance(node, Store):
                parts, stack = node._large_arrays, shape_and_dtype(node._streams.size).shape[:-1]
            else:
                sums = getattr(node, "sum_tree_state", None)
                parts = {"experience": node.experience, "priority tree": sums and sums.nodes}
                stack = np.shape(shape_and_dtype(node.is_full))
            for part, arrays in parts.items():
                for inner, leaf in jax.tree_util.tree_leaves_with_path(arrays):
                    where, name = jax.tree_util.keystr(path), jax.tree_util.keystr(inner)
                    yield leaf, _LargeArray(f"{kind}{where}: {part}{name}", math.prod(stack))


def _is_buffer(node: Any) -> bool:
    return isinstance(node, Store) or is_flashbax_state(node)


def _outline(array: Any) -> tuple[Any, ...]:
    return tuple(array.shape), array.dtype


def _likely_cause(donated: bool, operations: set[str]) -> str:
    """Returns the part of the error message that says why an array was copied, and what to do."""
    if not donated:
        return _NO_DONATION
    causes = (cause for operation, cause in _BY_OPERATION.items() if operation in operations)
    return next(causes, _READ_BEFORE_WRITE)


class _Instruction(NamedTuple):
    """One line of a compiled XLA program, such as `%name = f32[4,8] opcode(%a, %b), attributes`.

    `elements` is the size of the result, and `is_root` says whether the function returns it.
    """

    name: str
    elements: int
    opcode: str
    operands: list[str]
    arguments: str
    attributes: str
    is_root: bool

    def called(self, *attributes: str) -> list[str]:
        """Returns the names of the functions that this instruction calls through `attributes`."""
        found = (re.search(rf"\b{a}=(\{{.*?\}}|%[\w.\-]+)", self.attributes) for a in attributes)
        return [name for match in found if match for name in _NAME.findall(match[1])]


class _Tracked(NamedTuple):
    """Marks an array in the compiled program that holds one of the inputs being checked for copies.

    The array is either the input itself, or was computed from the input and is at least as large.

    Attributes:
        parameter: The input's position among the program's parameters.
        elements: The number of elements in the input.
        members: The number of vmapped buffers that share the input.
        is_member: Whether this array has only some of those buffers.
        rewritten_by: The operations, such as "select", that computed this array from the input.
            `_Program._record` reports them as copies once the array is written to memory.
    """

    parameter: int
    elements: int
    members: int
    is_member: bool = False
    rewritten_by: frozenset[str] = frozenset()


def _find_copies(text: str, members: Mapping[int, int]) -> dict[int, set[str]]:
    """Finds the input arrays that a compiled program copies in full.

    `text` is the program as `compiled.as_text()` prints it, and `members` has an entry for the
    position of each input to check. The result maps the position of each copied input to the
    operations that copy it, as in `{0: {"copy"}}`.
    """
    program = _Program(text)
    entry = [each for each in program.computations[program.entry] if each.opcode == "parameter"]
    elements = {int(each.arguments): each.elements for each in entry}
    program.run(
        program.entry,
        [_Tracked(n, elements[n], members[n]) if n in members else None for n in range(len(entry))],
    )
    return dict(program.copies)


class _Program:
    """A compiled XLA program, parsed from its text. `run` collects its `copies` by input."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[_Instruction]] = {}
        self.copies: dict[int, set[str]] = defaultdict(set)
        self.entry = ""
        body: list[_Instruction] = []
        # `orders` maps an instruction's name to the order of its result's axes in memory, such as
        # "1,0" for a row-major matrix.
        orders: dict[str, str] = {}
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                body = self.computations[header[2]] = []
                self.entry = header[2] if header[1] else self.entry
            elif match := _INSTRUCTION.match(line):
                root, name, shape, opcode, arguments, attributes = match.groups("")
                dims = re.match(r"\w+\[([\d,]*)\]", shape)
                elements = math.prod(map(int, re.findall(r"\d+", dims[1]))) if dims else 0
                operands = _NAME.findall(arguments)
                orders[name] = "".join(re.findall(r"\]\{([\d,]*)", shape))
                if opcode == "copy" and orders[name] != orders[operands[0]]:
                    # This copy changes the order of the axes in memory. Calling it a transpose lets
                    # the error message name that as the cause.
                    opcode = "transpose"
                body.append(
                    _Instruction(
                        name, elements, opcode, operands, arguments, attributes, bool(root)
                    )
                )
        if not self.entry:
            raise RuntimeError(
                "jaxreplay cannot parse the compiled program, so it cannot check for copies. This "
                "version of JAX or this platform may print programs in an unsupported format."
            )

    def run(self, computation: str, arguments: list[_Value], fused: bool = False) -> _Value:
        """Goes through one function of the program, and records the copies that it makes.

        Nothing is executed. Only some arrays, such as a buffer's, are checked for copies.

        - `arguments` says which arguments hold a checked array.
        - `fused` is true if XLA compiled the whole function into one kernel.

        Returns which parts of the function's result hold a checked array.
        """
        values: dict[str, _Value] = {}
        result = None
        for instruction in self.computations[computation]:
            if instruction.opcode == "parameter":
                value = arguments[int(instruction.arguments)]
            else:
                value = self._apply(instruction, [values[name] for name in instruction.operands])
            # In a fused function (one compiled into a single kernel), intermediate values are never
            # written to memory. They are not copies, so they are not recorded.
            values[instruction.name] = value if fused else self._record(value)
            if instruction.is_root:
                result = values[instruction.name]
        return result

    def _apply(self, instruction: _Instruction, operands: list[_Value]) -> _Value:
        """Follows the arrays that are being checked for copies through one instruction.

        `operands` describes the inputs, and the return value describes the output:

        - A `_Tracked` stands for a checked array.
        - None stands for any other array.
        - A list stands for a tuple of values.
        """
        if all(operand is None for operand in operands):
            return None
        first = operands[0]
        match instruction.opcode:
            case "tuple":
                return operands
            case "get-tuple-element":
                assert isinstance(first, list)
                return first[int(re.findall(r"index=(\d+)", instruction.attributes)[0])]
            case "while":
                return _merge(first, self.run(instruction.called("body")[0], operands))
            case "conditional":
                branches = instruction.called(
                    "branch_computations", "true_computation", "false_computation"
                )
                result = None
                for branch, operand in zip(branches, operands[1:], strict=True):
                    result = _merge(result, self.run(branch, [operand]))
                return result
            case "call":
                return self.run(instruction.called("to_apply")[0], operands)
            case "fusion":
                return self.run(instruction.called("calls")[0], operands, fused=True)
            case opcode if opcode in _READS:
                if not isinstance(first, _Tracked) or not _takes_members(instruction, first):
                    return None
                operands = [first._replace(is_member=True)]
            case opcode if opcode in _IN_PLACE and first is not None:
                return first
        tracked = [operand for operand in operands if isinstance(operand, _Tracked)]
        if not tracked:
            return None
        if (array := tracked[0]).is_member:
            if instruction.elements >= array.elements:
                return array._replace(is_member=False, rewritten_by=frozenset({"gather"}))
            return array if instruction.elements * array.members >= array.elements else None
        if instruction.elements < array.elements:
            return None
        rewritten_by = frozenset({instruction.opcode}).union(*(x.rewritten_by for x in tracked))
        return array._replace(rewritten_by=rewritten_by)

    def _record(self, value: _Value) -> _Value:
        """Records a copy if `value` is a new full-size array made from one of a buffer's arrays.

        The returned value has an empty `rewritten_by`, so the same copy is not reported again.
        """
        if isinstance(value, list):
            return [self._record(item) for item in value]
        if value is not None and value.rewritten_by:
            self.copies[value.parameter] |= value.rewritten_by
            return value._replace(rewritten_by=frozenset())
        return value


def _takes_members(read: _Instruction, array: _Tracked) -> bool:
    """Returns whether an instruction reads whole buffers of a population, and not single steps."""
    sizes = re.search(r"slice_sizes=\{([\d,]*)\}", read.attributes)
    elements = math.prod(map(int, re.findall(r"\d+", sizes[1]))) if sizes else read.elements
    return array.members > 1 and elements * array.members >= array.elements


def _merge(a: _Value, b: _Value) -> _Value:
    """Describes a result that may be either `a` or `b`, as after the two branches of a `cond`."""
    if isinstance(a, list) and isinstance(b, list):
        return [_merge(*pair) for pair in zip(a, b, strict=True)]
    return b if a is None else a
