"""All the code that depends on JAX's version. No other module checks the version.

Where possible, write code that every supported version of JAX accepts. Add a branch to this module
only if that is impossible.
"""

import importlib
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from jaxreplay.aliases import PyTree

_VERSION: tuple[int, ...] = jax.__version_info__
_CORE = importlib.import_module("jax._src.core")
OLDEST_WITH_SHARDS = (0, 6, 2)
HAS_SHARDS = _VERSION >= OLDEST_WITH_SHARDS
# A scatter is a write such as `array.at[positions].set(values)`. On a CPU before JAX 0.7, its time
# depends mostly on the number of positions, and little on the amount of data at each. On those
# versions, it is faster to write a few large slices than many small ones.
SCATTER_POSITIONS_ARE_SLOW = _VERSION < (0, 7)
# Whether `optimization_barrier` keeps a CPU from fusing operations. JAX 0.10 removes the barrier
# too early in compilation, and 0.12.2 is the first version on which it was measured to work.
CPU_KEEPS_BARRIERS = _VERSION >= (0, 12, 2)


def check_shards_are_supported() -> None:
    if not HAS_SHARDS:
        needed = ".".join(map(str, OLDEST_WITH_SHARDS))
        raise RuntimeError(
            f"A sharded buffer needs JAX {needed} or later, and this is JAX {jax.__version__}. "
            f"Upgrade JAX, or leave out device= and give each device its own buffer with jax.pmap."
        )


def reshard(tree: PyTree, sharding: jax.sharding.NamedSharding) -> PyTree:
    """Returns `tree` with its arrays divided among the devices as `sharding` says.

    This is JAX's `reshard`, which moved to another module in JAX 0.7. The axes of the sharding's
    mesh must have the type `AxisType.Explicit`.
    """
    home = "jax.sharding" if _VERSION >= (0, 7) else "jax.experimental.shard"
    return importlib.import_module(home).reshard(tree, sharding)


def varying_axes(array: jax.Array) -> frozenset[Any]:
    """Returns the names of the mesh axes along which `array` may differ from device to device.

    Inside `shard_map`, JAX records these axes in each array's type. The set is empty for an array
    that is the same on all devices, and for any array outside `shard_map`.
    """
    if _VERSION < (0, 6):  # Before JAX 0.6, an array's type does not record these axes.
        return frozenset()
    kind: Any = jax.typeof(array)
    return kind.manual_axis_type.varying if _VERSION >= (0, 10) else kind.vma


def mark_as_varying(array: jax.Array, axes: tuple[Any, ...]) -> jax.Array:
    """Records in the type of `array` that it may differ from device to device along `axes`."""
    lax: Any = jax.lax
    return lax.pcast(array, axes, to="varying") if _VERSION >= (0, 8, 2) else lax.pvary(array, axes)


def is_committed(array: Any) -> bool:
    """Returns whether `array` was explicitly placed on its devices, as by `jax.device_put`."""
    return getattr(array, "committed" if _VERSION >= (0, 4, 35) else "_committed")


def copy_to(tree: PyTree, shardings: PyTree) -> PyTree:
    """Works like `jax.device_put`, except that the result never shares memory with `tree`."""
    # `may_alias=False` asks for a real copy. JAX 0.4.38 accepts that option but still shares memory
    # with a NumPy input, so on old versions the arrays are copied by hand.
    if _VERSION >= (0, 6, 2):
        return jax.device_put(tree, shardings, may_alias=False)
    return jax.device_put(jax.tree.map(lambda leaf: leaf.copy(), tree), shardings)


def x64_mode() -> Any:
    """Returns JAX's 64-bit switch. Its `value` is this thread's setting, and calling it sets that.

    The switch has no public name that all supported versions share.
    """
    return importlib.import_module("jax._src.config").enable_x64


def is_tracing() -> bool:
    """Returns whether this thread is inside `jit`, `scan` or `vmap`. This has no public name."""
    return not _CORE.trace_state_clean()


def bind_equation(equation: Any, inputs: list[Any], parameters: dict[str, Any]) -> list[Any]:
    """Applies the primitive of one equation in a jaxpr to `inputs`, and returns its results."""
    primitive, bound = equation.primitive, equation.primitive.get_bind_params(parameters)
    functions, bound = bound if isinstance(bound, tuple) else ([], bound)
    results = primitive.bind(*functions, *inputs, **bound)
    return [*results] if primitive.multiple_results else [results]


def key_value_client() -> Any:
    """Returns the client through which JAX's processes exchange strings. It has no public name."""
    return importlib.import_module("jax._src.distributed").global_state.client


def used_arguments(compiled: Any) -> list[Any]:
    """Returns a description of each input array that the compiled function really uses.

    `compiled` is the result of `jax.jit(f).lower(...).compile()`, and the descriptions are leaves
    of `compiled.args_info`. JAX drops unused inputs when it compiles. With those left out, item `n`
    of the returned list describes parameter `n` of the XLA program.
    """
    if _VERSION < (0, 6, 2):
        infos = jax.tree.leaves(compiled.args_info)
        return [infos[number] for number in sorted(compiled._executable._kept_var_idx)]
    infos, shardings = (
        jax.tree.leaves(tree, is_leaf=lambda node: node is None)
        for tree in (compiled.args_info, compiled.input_shardings)
    )
    return [info for info, sharding in zip(infos, shardings, strict=True) if sharding is not None]


def shape_and_dtype(info: Any) -> Any:
    """Returns the shape and dtype in a leaf of `compiled.args_info`, wherever JAX keeps them."""
    return getattr(info, "aval", info)


def optimization_barrier(tree: PyTree) -> PyTree:
    """Returns `tree` unchanged, and makes XLA compute all its arrays before using any of them."""
    if _VERSION >= (0, 5, 3):
        return jax.lax.optimization_barrier(tree)
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, _BARRIER.bind(*leaves))


def _barrier_primitive() -> Any:
    """Builds a replacement for `jax.lax.optimization_barrier`, for JAX before 0.5.3.

    That operation returns its inputs unchanged, and makes XLA compute them all before using any. In
    the older versions it fails under `vmap` and `grad`. The JAX primitive returned here wraps the
    operation, and adds rules for both transformations.
    """
    core = importlib.import_module("jax.extend.core" if _VERSION >= (0, 4, 30) else "jax.core")
    plain = importlib.import_module("jax._src.ad_checkpoint")
    barrier = getattr(jax.lax, "optimization_barrier", None) or plain._optimization_barrier
    primitive = core.Primitive("jaxreplay_barrier")
    primitive.multiple_results = True
    primitive.def_impl(lambda *arrays: arrays)
    primitive.def_abstract_eval(lambda *types: types)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda *arrays: barrier(arrays)))
    batching.primitive_batchers[primitive] = lambda arrays, axes: (primitive.bind(*arrays), axes)
    ad.primitive_jvps[primitive] = lambda arrays, tangents: (primitive.bind(*arrays), [*tangents])
    return primitive


_BARRIER: Any = _barrier_primitive() if _VERSION < (0, 5, 3) else None
