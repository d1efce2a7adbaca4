"""Choosing transitions at random."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.checks import options
from jaxreplay.dispatch import compiled
from jaxreplay.records import Draw
from jaxreplay.sampling.candidates import Candidates
from jaxreplay.sampling.proportional import draw_proportional
from jaxreplay.sampling.split import Split, check_split
from jaxreplay.sampling.uniform import draw_uniform, draw_uniform_per_env
from jaxreplay.storage.state import Buffer, Ring, Store, across, check_store


def draw(
    buffer: Buffer | Ring,
    key: jax.Array,
    batch_size: options.BatchSize,
    *,
    beta: Any = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    per_env: bool = False,
    split: Split | None = None,
    axis_name: Hashable | None = None,
) -> Draw:
    """Chooses transitions, with replacement, for a view such as `transitions` to read.

    Every transition held is equally likely, the newest included, however they are spread over
    the environments. With priorities, chances are proportional to mass and the batch is
    stratified. With `init`'s `starts`, only eligible starts are drawn, and `size` below counts
    those. With nothing to draw, every row is invalid.

    Args:
        buffer: From `init` or `init_ring`.
        key: One PRNG key, typed or legacy.
        batch_size: An int or a shape: `(members, 256)` gives each member its own batch. Static.
        beta: `weight` is `(size * probability) ** -beta`, so 1 in a uniform draw. May be traced.
        uniform: Draw uniformly, even from a buffer with priorities.
        normalize: Divide the weights by their maximum in the batch.
        per_env: Draw as many from each environment, in order, in equal blocks of the last axis.
            Weights make up for environments that hold more or less; an empty one gives invalid
            rows.
        split: Draw only from one side of a `validation_split`. With priorities, needs `uniform`.
        axis_name: Inside `shard_map` or `vmap`: the axis along which the buffer's other shards
            lie. `batch_size` is then that of all shards, and each draws its part of the last axis.

    Returns:
        A `Draw` whose fields have the shape `batch_size`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.add(jrp.init(step, 8), step), step)
        >>> jrp.draw(buffer, jax.random.key(0), (2, 3)).probability.tolist()
        [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]]
    """
    check_store(buffer)
    request = check_request(
        buffer, key, batch_size, beta, uniform, normalize, per_env, split, axis_name
    )
    return draw_requested(buffer, request)


class Request(struct.PyTreeNode):
    """A draw's checked arguments."""

    key: jax.Array
    beta: jax.Array
    split: Split | None
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    uniform: bool = struct.field(pytree_node=False)
    normalize: bool = struct.field(pytree_node=False)
    per_env: bool = struct.field(pytree_node=False)
    axis_name: Hashable | None = struct.field(pytree_node=False)


def check_request(
    store: Store,
    key: Any,
    batch_size: Any,
    beta: Any,
    uniform: Any,
    normalize: Any,
    per_env: Any = False,
    split: Any = None,
    axis_name: Hashable | None = None,
) -> Request:
    request = Request(
        options.prng_key(key),
        options.scalar("beta", beta),
        check_split(split),
        options.batch_shape(batch_size),
        options.switch("uniform", uniform),
        options.switch("normalize", normalize),
        options.switch("per_env", per_env),
        axis_name,
    )
    if request.per_env:
        envs = store._streams.num_envs * across(store, axis_name).count
        if options.last_axis(request.shape) % envs:
            raise ValueError(
                f"per_env draws as many from each of the {envs} environments, so batch_size's last "
                f"axis must be a multiple of {envs}, got {batch_size}."
            )
    if split is not None and store._priorities is not None and not request.uniform:
        raise ValueError("A split is drawn uniformly: with priorities, pass uniform=True as well.")
    return request


@compiled(lambda request: ({}, len(request.shape) - 1))
def draw_requested(store: Store, request: Request) -> Draw:
    shards, normalize = across(store, request.axis_name), request.normalize
    key, shape = shards.own_key(request.key), shards.own_shape(request.shape)
    if not request.uniform and store._priorities is not None:
        beta = request.beta.astype(jnp.float32)
        return draw_proportional(store, key, shape, beta, normalize, request.per_env, shards)
    draw_from = draw_uniform_per_env if request.per_env else draw_uniform
    return draw_from(Candidates(store, request.split), key, shape, normalize, shards)
