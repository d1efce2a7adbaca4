"""Describes, as JSON, the arguments that a store or a normalizer was created with.

`save` writes this description, and `load` uses it to allocate the object that it then fills.
"""

from __future__ import annotations

import functools
import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.algorithms.normalize import Normalizer
from jaxreplay.aliases import PyTree
from jaxreplay.checks.pytrees import path_name
from jaxreplay.checks.scalars import generator_name, is_key
from jaxreplay.core.create import init, init_ring
from jaxreplay.core.pool import init_pool
from jaxreplay.options import FrameStack, Prioritized, Starts, settings_of
from jaxreplay.records import Transition
from jaxreplay.storage.eviction import rule_named
from jaxreplay.storage.store import Buffer, Pool, Ring, Store
from jaxreplay.xla.sharding import Partition

Saved: TypeAlias = Buffer | Ring | Pool | Normalizer

Json: TypeAlias = Any

_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict}
_NAMES = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()} | {
    Transition: "transition"
}


def per_env_array(value: Saved) -> jax.Array:
    """Returns an array with an entry for each environment, or each vmapped normalizer."""
    return value.count if isinstance(value, Normalizer) else value._streams.size


def spec_of(value: Saved) -> PyTree:
    """Returns the shapes and dtypes of the example that `value` was created with."""
    if not isinstance(value, Normalizer):
        return value._spec
    dims = value.count.ndim
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[dims:], x.dtype), value.mean)


def sharding_of(value: Any) -> NamedSharding | None:
    """Returns the sharding that `init` was given, even for a result of `jax.eval_shape`."""
    if not isinstance(value, Store) or value._vmapped_shape or not value._shards:
        return None
    return value._shards.sharding(Partition.ENVS)


def check_saveable(name: str, value: Any) -> None:
    if not isinstance(value, Saved):
        raise TypeError(
            f"{name} must be a Buffer, Ring, Pool or Normalizer, or a state of the drop-in for "
            f"flashbax, got {type(value).__name__}."
        )


def describe(name: str, value: Any) -> Json:
    """Returns, as JSON, all that `load` needs to allocate an object like `value`, called `name`."""
    check_saveable(name, value)
    example = encode_spec(spec_of(value))
    kind, stack = type(value).__name__.lower(), per_env_array(value).shape
    if isinstance(value, Normalizer):
        return {"kind": "normalizer", "stack": [*stack], "options": {}, "example": example}
    options = value._options
    options["prioritized"] = options.pop("priority") is not None
    if frames := options.get("frame_stack"):
        options["frame_stack"] = {**vars(frames), "leaves": frames.leaves and [*frames.leaves]}
    if starts := options.get("starts"):
        options["starts"] = settings_of(starts)
    if rule := options.get("evict"):
        options["evict"] = type(rule).__name__
    # `differentiable` does not affect the saved data, so it is not among the options to compare.
    more = {"differentiable": True} if options.pop("differentiable", False) else {}
    return {"kind": kind, "stack": [*stack[:-1]], "options": options, "example": example, **more}


def check_matches_like(saved: Json, like: Json) -> None:
    """Raises ValueError at the first difference between two results of `describe`."""
    in_checkpoint, in_like = (
        {"the kind": each["kind"], "the vmapped shape": tuple(each["stack"]), **each["options"]}
        | dict(_outline(each["example"], "example"))
        for each in (saved, like)
    )
    # With a smaller `min_episode_length`, `like` has room for all the saved observations.
    if in_like.get("min_episode_length", math.inf) < in_checkpoint.get("min_episode_length", 0):
        in_like["min_episode_length"] = in_checkpoint["min_episode_length"]
    for name in in_checkpoint | in_like:
        if in_checkpoint.get(name) != in_like.get(name):
            raise ValueError(
                f"the checkpoint does not match like: {name} is "
                f"{in_checkpoint.get(name, 'missing')} in the checkpoint, but "
                f"{in_like.get(name, 'missing')} in like. Create like with the arguments that the "
                f"saved object was created with."
            )


def allocate(description: Json, example: PyTree, device: Any) -> Any:
    """Returns an empty buffer, ring or normalizer that matches `description`, on `device`.

    `device` may be a sharding. If the saved object was made under `vmap`, its vmapped copies are
    then divided among the devices. A single normalizer cannot be divided, so every device gets a
    copy of it.
    """
    options, stack = dict(description["options"]), description["stack"]
    if options.pop("prioritized", False):
        options["priority"] = Prioritized()
    if description.get("differentiable"):
        options["differentiable"] = True
    for name, kind in [("frame_stack", FrameStack), ("starts", Starts)]:
        if options.get(name):
            options[name] = kind(**options[name])
    if "evict" in options:
        options["evict"] = rule_named(options["evict"])
    makers: dict[str, Any] = {
        "buffer": init,
        "ring": init_ring,
        "pool": init_pool,
        "normalizer": Normalizer.init,
    }
    make = functools.partial(makers[description["kind"]], example, **options)
    if not stack and description["kind"] != "normalizer":
        return make(device=device)

    def stacked() -> Any:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*stack, *x.shape)), make())

    if isinstance(device, jax.Device):
        with jax.default_device(device):
            return jax.device_put(jax.jit(stacked)(), device)
    if isinstance(device, NamedSharding) and not stack:
        device = NamedSharding(device.mesh, PartitionSpec())
    return jax.jit(stacked, out_shardings=device)()


def count_streams(description: Json) -> int:
    """Returns the number of environments in all vmapped copies. A normalizer has one."""
    return math.prod(description["stack"]) * (description["options"].get("num_envs") or 1)


def encode_spec(spec: PyTree) -> Json:
    """Converts a pytree of `ShapeDtypeStruct`s to JSON, so that a checkpoint needs no pickle."""
    if spec is None:
        return None
    if isinstance(spec, jax.ShapeDtypeStruct):
        return {"type": "array", "shape": list(spec.shape), **_encode_dtype(spec.dtype)}
    children = jax.tree_util.tree_leaves_with_path(spec, is_leaf=lambda node: node is not spec)
    name = _NAMES.get(type(spec), "class")
    keys: list[Any] = [path_name(path) for path, _ in children]
    if name in _MAPPINGS:
        if all(type(key) in (str, int) for key in spec):
            keys = [path[0].key for path, _ in children]
        else:
            name = "class"
    node = {
        "type": name,
        "children": [[k, encode_spec(x)] for k, (_, x) in zip(keys, children, strict=True)],
    }
    return node | {"name": type(spec).__name__} if name == "class" else node


def decode_spec(node: Json, classes_as_dicts: bool = False) -> PyTree:
    """Undoes `encode_spec`. A user's class raises ValueError, unless `classes_as_dicts` is true."""
    if node is None:
        return None
    name = node["type"]
    if name == "array":
        return jax.ShapeDtypeStruct(tuple(node["shape"]), _decode_dtype(node))
    children = {key: decode_spec(child, classes_as_dicts) for key, child in node["children"]}
    if name in _SEQUENCES:
        return _SEQUENCES[name](children.values())
    if name == "transition":
        return Transition(**children)
    if name == "class" and not classes_as_dicts:
        raise ValueError(
            f"the checkpoint holds a {node['name']}, which is a class that load cannot rebuild by "
            f"itself. Pass like= with an object that was created in the same way as the saved one. "
            f"jax.eval_shape can create that object without allocating memory."
        )
    return _MAPPINGS.get(name, dict)(children)


def _outline(node: Json, path: str) -> Iterator[tuple[str, str]]:
    """Yields a path and a short description for each node of a pytree in `encode`'s JSON form.

    An example is `("example/obs", "float32 of shape (4,)")`. `load` compares these pairs to find
    where two pytrees differ. The descriptions leave out class names, so that a checkpoint still
    loads after the user has renamed a class.
    """
    if node is None:
        yield path, "None"
    elif node["type"] == "array":
        yield path, f"{node.get('impl', node['dtype'])} of shape {tuple(node['shape'])}"
    else:
        for key, child in node["children"]:
            yield from _outline(child, f"{path}/{key}")
        yield path, f"a {node['type']} of {[key for key, _ in node['children']]}"


def _encode_dtype(dtype: Any) -> dict[str, str]:
    if is_key(dtype):
        return {"dtype": "key", "impl": generator_name(dtype)}
    return {"dtype": dtype.name}


def _decode_dtype(node: Json) -> Any:
    if node["dtype"] == "key":
        return jax.random.key(0, impl=node["impl"]).dtype
    dtype = jnp.dtype(node["dtype"])
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"the saved data has the dtype {dtype}, which JAX would cast to fewer bits. Call "
            f"jax.config.update('jax_enable_x64', True) before you load it."
        )
    return dtype
