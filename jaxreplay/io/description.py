"""What a checkpoint holds, apart from its data: the arguments that would allocate it."""

import dataclasses
import functools
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.buffer import init
from jaxreplay.frame_stack import FrameStack
from jaxreplay.io import structure
from jaxreplay.io.structure import Json
from jaxreplay.prioritized import Prioritized
from jaxreplay.records import PyTree
from jaxreplay.ring import init_ring
from jaxreplay.starts import Starts
from jaxreplay.statistics.normalizer import Normalizer
from jaxreplay.storage.observations import min_episode_length_for
from jaxreplay.storage.state import Buffer, Ring, item_spec

Saved: TypeAlias = Buffer | Ring | Normalizer


def stack_shape(value: Saved) -> tuple[int, ...]:
    """The leading axes that `vmap` gave it."""
    return value._epsilon.shape if isinstance(value, Normalizer) else value._streams.size.shape[:-1]


def example_of(value: Saved) -> PyTree:
    dims = len(stack_shape(value))
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[dims:], x.dtype), value)
    return one.mean if isinstance(one, Normalizer) else item_spec(one)


def check_saveable(name: str, value: Any) -> None:
    if not isinstance(value, Saved):
        raise TypeError(f"{name} must be a Buffer, Ring or Normalizer, got {type(value).__name__}.")


def describe(name: str, value: Any) -> Json:
    check_saveable(name, value)
    options: Json
    kind, options = "normalizer", {}
    if not isinstance(value, Normalizer):
        kind, options = (
            "ring",
            {
                "capacity": value.capacity,
                "num_envs": value.num_envs,
                "prioritized": value._priorities is not None,
            },
        )
    if isinstance(value, Buffer):
        stack, window = value._observations.frame_stack, value._observations.window
        kind = "buffer"
        options |= {
            "min_episode_length": min_episode_length_for(value._streams.length, window),
            "frame_stack": stack and {**vars(stack), "leaves": stack.leaves and [*stack.leaves]},
            "starts": value._starts and dataclasses.asdict(value._starts.rule),
        }
    example = structure.encode(example_of(value))
    return {"kind": kind, "stack": [*stack_shape(value)], "options": options, "example": example}


def check_alike(saved: Json, like: Json) -> None:
    ours, theirs = (
        {"the kind": each["kind"], "the vmapped shape": tuple(each["stack"]), **each["options"]}
        | dict(structure.outline(each["example"], "example"))
        for each in (saved, like)
    )
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise ValueError(
                f"it does not match like: {name} is {ours.get(name, 'missing')} in the checkpoint, "
                f"but {theirs.get(name, 'missing')} in like."
            )


def allocate(description: Json, example: PyTree, device: Any) -> Any:
    """An empty one. A sharding cuts a stack by members, and replicates a lone normalizer."""
    options, stack = dict(description["options"]), description["stack"]
    if options.pop("prioritized", False):
        options["priority"] = Prioritized()
    for name, kind in [("frame_stack", FrameStack), ("starts", Starts)]:
        if options.get(name):
            options[name] = kind(**options[name])
    makers: dict[str, Any] = {"buffer": init, "ring": init_ring, "normalizer": Normalizer.init}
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
    return math.prod(description["stack"]) * (description["options"].get("num_envs") or 1)
