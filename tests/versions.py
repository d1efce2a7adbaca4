"""Test helpers that hide the differences between the supported versions of JAX."""

import functools
import re
import tempfile
from importlib import metadata
from pathlib import Path

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from packaging.version import Version

from jaxreplay.xla.versions import HAS_SHARDS

needs_shards = pytest.mark.skipif(not HAS_SHARDS, reason="sharded buffers need a newer JAX")
rewrites_bfloat16_arrays = pytest.mark.xfail(
    jax.__version__ in ("0.4.38", "0.6.2") and jax.default_backend() == "cpu",
    reason="on this version, even a dynamic_update_slice of bfloat16 rewrites the whole array",
    strict=True,
)
enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64

if hasattr(jax, "shard_map"):
    shard_map = jax.shard_map
else:
    import jax.experimental.shard_map

    # The old shard_map cannot check replication for some operations, such as loops.
    shard_map = functools.partial(jax.experimental.shard_map.shard_map, check_rep=False)


@functools.cache
def has_dtype(name):
    """Returns whether this version of JAX can compute with arrays of the dtype `name`."""
    try:
        jax.jit(lambda x: jnp.stack([x, x])[:, 1:])(np.zeros(2, getattr(jnp, name)))
    except (AttributeError, TypeError, RuntimeError):
        return False
    return True


def require_dtype(name):
    if not has_dtype(name):
        pytest.skip(f"this JAX has no arrays of {name}")


def mesh_of(devices, explicit=False):
    """Returns a mesh of `devices` with a single axis, named "envs"."""
    kinds = {"axis_types": (jax.sharding.AxisType.Explicit,)} if explicit else {}
    return jax.sharding.Mesh(devices, "envs", **kinds)


def use_mesh(mesh):
    return (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh)


def export(function, platform, *args):
    """Lowers `function` for `platform`, which need not be present, and returns the MLIR text."""
    if jax.__version_info__ >= (0, 4, 30):
        from jax import export

        return export.export(jax.jit(function), platforms=[platform])(*args).mlir_module()
    target = jax._src.interpreters.mlir.LoweringParameters(platforms=(platform,))
    return jax.jit(function).lower(*args, _experimental_lowering_parameters=target).as_text()


def temporary_bytes(jitted, *args):
    """Returns the bytes of temporary memory that the compiled function allocates."""
    lowered = jitted.lower(*args)
    if (memory := lowered.compile().memory_analysis()) and memory.argument_size_in_bytes:
        return memory.temp_size_in_bytes
    # An old CPU compiler reports zeros, but still lists its allocations in a dump.
    with tempfile.TemporaryDirectory() as folder:
        lowered.compile({"xla_dump_to": folder})
        [listing] = Path(folder).glob("*buffer-assignment.txt")
        sizes = re.findall(
            r"^allocation .*size (\d+),.*preallocated-temp", listing.read_text(), re.M
        )
    return sum(map(int, sizes))


needs_nnx = pytest.mark.skipif(
    Version(metadata.version("flax")) < Version("0.12.2"), reason="uses the NNX of Flax 0.12.2"
)
