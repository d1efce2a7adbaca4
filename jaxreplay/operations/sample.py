"""The `sample` function, which picks random transitions and reads them in one compiled call."""

from __future__ import annotations

from typing import Any, overload

from jaxreplay.aliases import AxisName, BatchSize, Integer, Key, Scalar, Shape
from jaxreplay.checks import scalars
from jaxreplay.records import Batch, Items
from jaxreplay.sampling.draw import Request, check_request, draw_requested
from jaxreplay.sampling.split import check_stays_on_side
from jaxreplay.storage import Buffer, Partition, Pool, Ring, Split, Store, check_store, compiled
from jaxreplay.views.horizon import Horizon, check_horizon
from jaxreplay.views.items import read_items
from jaxreplay.views.transitions import read_transitions


@overload
def sample(
    buffer: Buffer,
    key: Key,
    batch_size: BatchSize,
    *,
    n_step: Integer = 1,
    max_n_step: int | None = None,
    gamma: Scalar | None = None,
    beta: Scalar = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    per_env: bool = False,
    newest: Integer | None = None,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> Batch: ...
@overload
def sample(
    buffer: Ring | Pool,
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
) -> Items: ...
def sample(
    buffer: Buffer | Ring | Pool,
    key: Key,
    batch_size: BatchSize,
    *,
    n_step: Integer = 1,
    max_n_step: int | None = None,
    gamma: Scalar | None = None,
    beta: Scalar = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    per_env: bool = False,
    newest: Integer | None = None,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> Batch | Items:
    """Returns a random batch of transitions, sampled with replacement.

    This is `draw` followed by `transitions`, or by `items` for a ring or pool. If there is nothing
    to sample, the batch is all zeros, with `valid=False` and `weight=0`.

    Args:
        buffer: A buffer, ring or pool.
        key: One PRNG key, from `jax.random.key` or `jax.random.PRNGKey`.
        batch_size: The number of transitions, or the shape of the batch. It is static.
        n_step: The number of steps to combine into each n-step transition. A transition has fewer
            steps if it reaches the end of its episode or the newest stored step. `n_step` is static
            unless you pass `max_n_step`.
        max_n_step: A static upper bound on `n_step`, which allows `n_step` to be traced.
        gamma: The discount factor, a scalar in [0, 1] that may be traced. You must pass it to read
            more than one step. Without it, `batch.discount` is None.
        beta: The exponent of the importance weights in a prioritized buffer. It may be traced.
        uniform: Whether to ignore priorities and sample uniformly.
        normalize: Whether to divide the importance weights by their maximum in the batch.
        per_env: Whether to sample equally many transitions from each environment. See `draw`.
        newest: If given, only each environment's newest `newest` transitions are sampled. On a
            prioritized buffer, this needs `uniform=True`.
        split: The training set or the validation set from `validation_split`. If given, only
            transitions in that set are sampled. On a prioritized buffer, this needs `uniform=True`.
            With an `n_step` above 1, it raises ValueError if the steps could lie in both sets.
        axis_name: Inside `shard_map` or `vmap`, the name of the mapped axis over which the buffer
            is divided. See `draw`.

    Returns:
        A `Batch`, or `Items` for a ring or pool. Every leaf has the shape `[batch_size, ...]`.

    Example:
        >>> step = jrp.Transition(jnp.zeros(3), 0, 1.0, False, False, jnp.ones(3))
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> batch = jrp.sample(buffer, jax.random.key(0), 2, gamma=0.5)
        >>> batch.obs.shape, batch.discount.tolist()
        ((2, 3), [0.5, 0.5])
    """
    check_store(buffer)
    key, options = scalars.prng_key(key), (beta, uniform, normalize, newest, per_env, split)
    checked = check_sample(buffer, batch_size, n_step, max_n_step, gamma, *options, axis_name)
    return compiled_sample(buffer, key, *checked)


def check_sample(
    buffer: Store, batch_size: Any, n_step: Any, max_n_step: Any, gamma: Any, *options: Any
) -> tuple[Shape, Request, Horizon]:
    """Validates the arguments of `sample`. `options` are the last ones of `check_request`."""
    horizon, shape = (
        check_horizon(buffer, n_step, max_n_step, gamma),
        scalars.batch_shape(batch_size),
    )
    request = check_request(buffer, shape, *options)
    if request.split is not None:
        read = f"{'n_step' if max_n_step is None else 'max_n_step'}={max_n_step or n_step}"
        check_stays_on_side(buffer, horizon.most, 0, False, read)
    return shape, request, horizon


@compiled(returns=Partition.BATCH, static=("shape",))
def compiled_sample(
    store: Buffer | Ring | Pool, key: Key, shape: Shape, request: Request, horizon: Horizon
) -> Batch | Items:
    drawn = draw_requested(store, key, shape, request)
    if not isinstance(store, Buffer):
        return read_items(store, drawn)
    return read_transitions(store, drawn, horizon)
