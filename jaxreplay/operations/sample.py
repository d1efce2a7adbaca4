"""`sample`: the usual sampler and the usual view, in one compiled call."""

from __future__ import annotations

from typing import overload

import jax

from jaxreplay.aliases import AxisName, BatchSize, Key, Scalar, Shape
from jaxreplay.checks import scalars
from jaxreplay.records import Batch, Items
from jaxreplay.sampling.draw import Request, check_request, draw_requested
from jaxreplay.sampling.split import Split
from jaxreplay.storage import Buffer, Cut, Ring, check_store, compiled
from jaxreplay.views.items import read_items
from jaxreplay.views.transitions import check_horizon, read_transitions


@overload
def sample(
    buffer: Buffer,
    key: Key,
    batch_size: BatchSize,
    *,
    n_step: int = 1,
    gamma: Scalar | None = None,
    beta: Scalar = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    per_env: bool = False,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> Batch: ...
@overload
def sample(
    buffer: Ring,
    key: Key,
    batch_size: BatchSize,
    *,
    beta: Scalar = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    per_env: bool = False,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> Items: ...
def sample(
    buffer: Buffer | Ring,
    key: Key,
    batch_size: BatchSize,
    *,
    n_step: int = 1,
    gamma: Scalar | None = None,
    beta: Scalar = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    per_env: bool = False,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> Batch | Items:
    """Returns a random batch, with replacement: `draw`, then `transitions`.

    Args:
        buffer: From `init` or `init_ring`.
        key: One PRNG key, typed or legacy.
        batch_size: An int or a shape. Static.
        n_step: The most steps to read as one transition. Static.
        gamma: The discount, a scalar in [0, 1] that may be traced. Needed if `n_step > 1`.
        beta: The exponent of the importance weights, with priorities. May be traced.
        uniform: Draw uniformly, even from a buffer with priorities.
        normalize: Divide the weights by their maximum in the batch.
        per_env: Draw as many from each environment, as in `draw`.
        split: Draw only from one side of a `validation_split`.
        axis_name: For a buffer sharded inside `shard_map` or `vmap`, as in `draw`.

    Returns:
        A `Batch`, or a ring's `Items`. Every leaf starts with the shape `batch_size`.

    Example:
        >>> step = jrp.Transition(jnp.zeros(3), 0, 1.0, False, False, jnp.ones(3))
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> batch = jrp.sample(buffer, jax.random.key(0), 2, gamma=0.5)
        >>> batch.obs.shape, batch.discount.tolist()
        ((2, 3), [0.5, 0.5])
    """
    check_store(buffer)
    n_step, gamma = check_horizon(buffer, n_step, gamma)
    key, shape = scalars.prng_key(key), scalars.batch_shape(batch_size)
    request = check_request(buffer, shape, beta, uniform, normalize, per_env, split, axis_name)
    return _sample(buffer, key, shape, request, n_step, gamma)


@compiled(returns=Cut.BATCH, static=("shape", "n_step"))
def _sample(
    store: Buffer | Ring,
    key: Key,
    shape: Shape,
    request: Request,
    n_step: int,
    gamma: jax.Array | None,
) -> Batch | Items:
    drawn = draw_requested(store, key, shape, request)
    if isinstance(store, Ring):
        return read_items(store, drawn)
    return read_transitions(store, drawn, n_step, gamma)
