"""Choosing stored transitions at random, uniformly or by priority."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.aliases import AxisName, BatchSize, Integer, Key, Scalar, Shape
from jaxreplay.checks import scalars
from jaxreplay.records import Draw
from jaxreplay.sampling.proportional import draw_proportional
from jaxreplay.sampling.split import check_split
from jaxreplay.sampling.uniform import Candidates, draw_uniform
from jaxreplay.storage import (
    Buffer,
    Metadata,
    Partition,
    Pool,
    Ring,
    Split,
    Store,
    check_store,
    compiled,
)


def draw(
    buffer: Buffer | Ring | Pool,
    key: Key,
    batch_size: BatchSize,
    *,
    beta: Scalar = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    per_env: bool = False,
    newest: Integer | None = None,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> Draw:
    """Chooses random transitions, with replacement, and returns their indices and weights.

    `draw` reads no data. Pass its result to a view, such as `transitions` or `sequences`, to read
    the chosen transitions.

    Without priorities, every stored transition is equally likely, including the newest, even if
    some environments store more transitions than others. With priorities, a transition's
    probability is proportional to its scaled priority, `priority**alpha` (see `Prioritized`). A
    prioritized batch is stratified: the sum of all scaled priorities is divided into equal
    intervals, and one row is drawn from each interval.

    If the buffer was made with a `Starts`, only the steps at which a sequence is allowed to start
    are drawn. If there is nothing to draw, every row has `valid=False`.

    Args:
        buffer: A buffer, ring or pool.
        key: One PRNG key, from `jax.random.key` or `jax.random.PRNGKey`.
        batch_size: The number of transitions, or the shape of the batch. For example, `(5, 256)`
            gives each of an ensemble's 5 members its own batch of 256. It is static.
        beta: The exponent of the importance weights, which are `(size * probability) ** -beta`
            before normalization. `size` is the number of stored transitions, or of allowed starts
            if the buffer has a `Starts`. It may be traced.
        uniform: Whether to ignore priorities and draw uniformly.
        normalize: Whether to divide the importance weights by their maximum in the batch.
        per_env: Whether to draw equally many transitions from each environment. The batch's last
            axis is then divided into equal blocks, and block `e` comes from environment `e`. The
            weights correct for environments that store more or fewer transitions. An empty
            environment gives invalid rows.
        newest: If given, only the newest `newest` transitions (or allowed starts) of each
            environment are drawn. It may be traced. A prioritized buffer also needs `uniform=True`.
        split: If given, only transitions on this side of a `validation_split` are drawn. A
            prioritized buffer also needs `uniform=True`.
        axis_name: The name of the `shard_map` or `vmap` axis over which the buffer is sharded, if
            you call `draw` inside that transformation. `batch_size` is then the total for all
            shards, and each shard draws an equal part of the last axis.

    Returns:
        A `Draw` whose fields have the shape `batch_size`. In a uniform draw from an unsharded
        buffer without `per_env`, every valid row has a weight of 1.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
        >>> buffer = jrp.add(jrp.add(jrp.init(step, 8), step), step)
        >>> jrp.draw(buffer, jax.random.key(0), (2, 3)).probability.tolist()
        [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]]
    """
    check_store(buffer)
    key, shape = scalars.prng_key(key), scalars.batch_shape(batch_size)
    request = check_request(
        buffer, shape, beta, uniform, normalize, newest, per_env, split, axis_name
    )
    return compiled_draw(buffer, key, shape, request)


class Request(struct.PyTreeNode):
    """The options of `draw` after validation, as one pytree that can be passed to a jitted call."""

    beta: jax.Array
    newest: jax.Array | None
    split: Split | None
    uniform: bool = struct.field(pytree_node=False)
    normalize: bool = struct.field(pytree_node=False)
    per_env: bool = struct.field(pytree_node=False)
    axis_name: AxisName | None = struct.field(pytree_node=False)


def check_request(
    store: Store,
    shape: Shape,
    beta: Any,
    uniform: Any,
    normalize: Any,
    newest: Any,
    per_env: Any = False,
    split: Any = None,
    axis_name: AxisName | None = None,
) -> Request:
    """Validates the options of `draw`, separately and in combination, and returns a `Request`."""
    request = Request(
        scalars.scalar("beta", beta),
        None if newest is None else scalars.counter("newest", newest, minimum=1),
        check_split(split),
        scalars.switch("uniform", uniform),
        scalars.switch("normalize", normalize),
        scalars.switch("per_env", per_env),
        axis_name,
    )
    if newest is not None and isinstance(store, Pool):
        raise ValueError("newest= needs an order in time, which a pool's items do not have.")
    if request.per_env:
        envs = (store.num_envs or 1) * Metadata(store).shard_axis(axis_name).size
        if scalars.last_axis(shape) % envs:
            raise ValueError(
                f"per_env=True draws equally many rows from each of the {envs} environments, so "
                f"the last axis of batch_size must be a multiple of {envs}, got "
                f"{shape[0] if len(shape) == 1 else shape}."
            )
    if (
        (split is not None or newest is not None)
        and not request.uniform
        and Metadata(store).prioritized
    ):
        option = "newest" if split is None else "split"
        raise ValueError(
            f"{option}= works only with uniform sampling, but this buffer is prioritized. Leave "
            f"out {option}=, or pass uniform=True to ignore the priorities."
        )
    return request


def draw_requested(store: Store, key: Key, shape: Shape, request: Request) -> Draw:
    """Chooses a batch of random transitions, by priority or uniformly, as `request` says.

    This is `draw` without the argument checks and the jit, so that `sample` can call it inside its
    own jit.
    """
    metadata = Metadata(store)
    shard_axis = metadata.shard_axis(request.axis_name)
    key, shape = shard_axis.own_key(key), shard_axis.own_shape(shape)
    if metadata.prioritized and not request.uniform:
        beta = request.beta.astype(jnp.float32)
        return draw_proportional(
            store, key, shape, beta, request.per_env, request.normalize, shard_axis
        )
    candidates = Candidates(store, request.split, request.newest)
    return draw_uniform(candidates, key, shape, request.per_env, request.normalize, shard_axis)


compiled_draw = compiled(returns=Partition.BATCH, static=("shape",))(draw_requested)
