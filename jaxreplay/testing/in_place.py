"""Finding hidden copies of a buffer in a user's compiled training step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxreplay.aliases import PyTree
from jaxreplay.checks.arrays import format_bytes, size_of
from jaxreplay.checks.records import is_flashbax_state
from jaxreplay.runtime.versions import shape_and_dtype, used_arguments
from jaxreplay.storage import Buffer, Pool, Ring, large_arrays
from jaxreplay.testing.hlo import find_copies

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
_BY_OPERATION = {"select": _COND, "convert": _DTYPE, "transpose": _LAYOUT}
_READ_BEFORE_WRITE = (
    "a read before a write, or an older buffer that is still in use. XLA keeps a copy so that the "
    "read sees the old data. After a write, use only the buffer that the write returned. Add "
    "before you sample, or put `buffer, batch = jaxreplay.finish_reads(buffer, batch)` between "
    "sampling and adding."
)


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
    `jax.eval_shape` returns, which lets you check at your real capacity. The result applies only to
    the installed version of JAX and to the platform that the arguments are on.

    Args:
        fn: Your training step. If it is jitted, its own donation settings are checked.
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
        jitted = jax.jit(fn, donate_argnums=donate_argnums)
    elif donate_argnums is not None:
        raise TypeError(
            "fn is already jitted, so the donation given to jax.jit is what gets checked. Leave "
            "out donate_argnums."
        )
    lowered = jitted.lower(*args, **kwargs)
    names = dict(_watched(lowered.args_info))
    if not names:
        raise ValueError(
            "There is no Buffer or Ring among the arguments, and no Pool, so there is nothing to "
            "check. If fn creates its own buffer, check the inner step that takes the buffer as an "
            "argument, such as the body of its scan."
        )
    compiled = lowered.compile()
    used = used_arguments(compiled)
    watched = [number for number, info in enumerate(used) if id(info) in names]
    copies = find_copies(compiled.as_text(), watched)
    if not copies:
        return

    lines, causes = [], []
    sizes = {number: size_of(shape_and_dtype(used[number])) for number in copies}
    for number in sorted(copies, key=lambda number: -sizes[number]):
        info = used[number]
        lines.append(f"  {names[id(info)]}, {format_bytes(sizes[number])}")
        causes.append(_likely_cause(info.donated, copies[number]))
    lines += [f"Likely cause: {cause}" for cause in dict.fromkeys(causes)]
    raise AssertionError("\n".join([f"{getattr(fn, '__name__', 'fn')} copies a buffer:", *lines]))


def _watched(args_info: Any) -> Iterator[tuple[int, str]]:
    """Finds the arrays to check for copies: the large arrays of every buffer among the arguments.

    `args_info` is `(args, kwargs)`, with JAX's descriptions in place of the arrays.

    Yields `(id(description), name)` per array. `name` is for error messages, such as "args[0]:
    obs".
    """
    for kind, tree in zip(("args", "kwargs"), args_info, strict=True):
        for path, node in jax.tree_util.tree_leaves_with_path(
            tree, lambda x: bool(_large_arrays(x))
        ):
            for part, arrays in _large_arrays(node).items():
                for inner, info in jax.tree_util.tree_leaves_with_path(arrays):
                    where, leaf = jax.tree_util.keystr(path), jax.tree_util.keystr(inner)
                    yield id(info), f"{kind}{where}: {part}{leaf}"


def _large_arrays(node: Any) -> dict[str, PyTree]:
    """Returns the arrays in `node` whose size grows with the capacity, as a dict keyed by name.

    The dict is empty unless `node` is a buffer, a ring, a pool or a flashbax buffer state.
    """
    if isinstance(node, Buffer | Ring | Pool):
        return large_arrays(node)
    if not is_flashbax_state(node):
        return {}
    tree = getattr(node, "sum_tree_state", None)
    return {"experience": node.experience, "priority tree": tree and tree.nodes}


def _likely_cause(donated: bool, operations: set[str]) -> str:
    """Returns the part of the error message that says why an array was copied, and what to do.

    `operations` has the names of the XLA operations that made the copy, such as "select".
    """
    if not donated:
        return _NO_DONATION
    causes = (cause for operation, cause in _BY_OPERATION.items() if operation in operations)
    return next(causes, _READ_BEFORE_WRITE)
