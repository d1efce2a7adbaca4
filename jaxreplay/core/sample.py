"""`sample` and `sample_sequences`, which combine a sampler with a view."""

from __future__ import annotations

from typing import Any, overload

from jaxreplay.aliases import AxisName, BatchSize, Integer, Key, Scalar, Shape
from jaxreplay.checks import scalars
from jaxreplay.core.nstep import Horizon, check_horizon, read_transitions
from jaxreplay.core.samplers import Request, compiled_draw, draw_requested
from jaxreplay.core.sequences import check_window, sequences
from jaxreplay.core.split import Split, check_split, check_stays_on_side
from jaxreplay.core.views import read_items
from jaxreplay.options import Starts
from jaxreplay.records import Batch, Items, ItemSequence, Sequence
from jaxreplay.storage.store import Buffer, Pool, Ring, Store, check_store, compiled
from jaxreplay.xla.sharding import Partition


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
    key = scalars.prng_key(key)
    request = Request(beta, uniform, normalize, per_env, newest, split, axis_name)
    checked = check_sample(buffer, batch_size, request, n_step, max_n_step, gamma)
    return compiled_sample(buffer, key, *checked)


def check_sample(
    buffer: Store, batch_size: Any, request: Request, n_step: Any, max_n_step: Any, gamma: Any
) -> tuple[Shape, Request, Horizon]:
    horizon = check_horizon(buffer, n_step, max_n_step, gamma)
    shape = scalars.batch_shape(batch_size)
    request = request.checked(buffer, shape)
    if request.split is not None:
        read = f"{'n_step' if max_n_step is None else 'max_n_step'}={max_n_step or n_step}"
        check_stays_on_side(buffer, horizon.max_steps, 0, False, read)
    return shape, request, horizon


@compiled(returns=Partition.BATCH, static=("shape",))
def compiled_sample(
    store: Buffer | Ring | Pool, key: Key, shape: Shape, request: Request, horizon: Horizon
) -> Batch | Items:
    drawn = draw_requested(store, key, shape, request)
    if not isinstance(store, Buffer):
        return read_items(store, drawn)
    return read_transitions(store, drawn, horizon)


@overload
def sample_sequences(
    buffer: Buffer,
    key: Key,
    batch_size: BatchSize,
    length: int | None = None,
    *,
    burn_in: int | None = None,
    cross_episodes: bool | None = None,
    beta: Scalar = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    per_env: bool = False,
    newest: Integer | None = None,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> Sequence: ...
@overload
def sample_sequences(
    buffer: Ring,
    key: Key,
    batch_size: BatchSize,
    length: int | None = None,
    *,
    burn_in: int | None = None,
    cross_episodes: bool | None = None,
    beta: Scalar = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    per_env: bool = False,
    newest: Integer | None = None,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> ItemSequence: ...
def sample_sequences(
    buffer: Buffer | Ring,
    key: Key,
    batch_size: BatchSize,
    length: int | None = None,
    *,
    burn_in: int | None = None,
    cross_episodes: bool | None = None,
    beta: Scalar = 1.0,
    uniform: bool = False,
    normalize: bool = True,
    per_env: bool = False,
    newest: Integer | None = None,
    split: Split | None = None,
    axis_name: AxisName | None = None,
) -> Sequence | ItemSequence:
    """Returns a random batch of sequences of consecutive steps, with time as the first axis.

    This is `draw`, which picks one step for each sequence, followed by `sequences`, which reads the
    steps around it. If the buffer was made with a `Starts`, then `length`, `burn_in` and
    `cross_episodes` default to the values given there, so every sequence is complete. Steps that a
    sequence lacks are zeros with `valid=False`.

    Args:
        buffer: A buffer from `init`, or a ring from `init_ring`.
        key: One PRNG key.
        batch_size: The number of sequences, or the shape of the batch. It is static.
        length: The number of steps from the drawn step on. It is static. You must pass it if the
            buffer has no `Starts`, or has `Starts(episodes=True)`.
        burn_in: The number of steps before the drawn step, for warming up a recurrent state. It is
            static. Without a `Starts`, the default is 0.
        cross_episodes: Whether a sequence continues into other episodes. Without a `Starts`, the
            default is False.
        beta: The exponent of the importance weights in a prioritized buffer. It may be traced.
        uniform: Whether to ignore priorities and draw uniformly.
        normalize: Whether to divide the importance weights by their maximum in the batch.
        per_env: Whether to draw equally many sequences from each environment.
        newest: If given, the drawn steps come from each environment's newest `newest` steps. Only
            steps that the buffer's `Starts` allows to begin a sequence are counted.
        split: The training set or the validation set from `validation_split`. If given, all steps
            come from that set. This needs a `Starts` whose sequences cannot overlap, such as
            `Starts(episodes=True)`, and otherwise raises ValueError.
        axis_name: Inside `shard_map` or `vmap`, the name of the mapped axis over which the buffer
            is divided. See `draw`.

    Returns:
        A `Sequence`, or an `ItemSequence` for a ring. Leaves that have a value for each step have
        the shape `[burn_in + length, batch_size, ...]`.

    Example:
        >>> t, zeros = jnp.arange(3), jnp.zeros(3, int)
        >>> example = jrp.Transition(0, 0, 0.0, False, False, 0)
        >>> buffer = jrp.init(example, 8, starts=jrp.Starts(length=2, burn_in=1))
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, zeros, zeros, t + 1))
        >>> jrp.sample_sequences(buffer, jax.random.key(0), 2).obs.tolist()
        [[0, 0], [1, 1], [2, 2]]
    """
    check_store(buffer, Buffer | Ring)
    length, burn_in, cross_episodes = check_sequences(
        buffer, length, burn_in, cross_episodes, split
    )
    key, shape = scalars.prng_key(key), scalars.batch_shape(batch_size)
    request = Request(beta, uniform, normalize, per_env, newest, split, axis_name)
    drawn = compiled_draw(buffer, key, shape, request.checked(buffer, shape))
    return sequences(buffer, drawn, length, burn_in=burn_in, cross_episodes=cross_episodes)


def check_sequences(
    buffer: Buffer | Ring, length: Any, burn_in: Any, cross_episodes: Any, split: Any
) -> tuple[int, int, bool]:
    """Validates the window of `sample_sequences`, and fills in the defaults from its `Starts`."""
    starts = buffer._starts_option
    if length is None and (starts is None or starts.episodes):
        raise ValueError(
            "sample_sequences needs a length, because the buffer was not made with one. Pass "
            "length=, which for whole episodes is the most steps that an episode can have."
        )
    defaults = starts or Starts()
    length, burn_in, cross_episodes = check_window(
        defaults.length if length is None else length,
        defaults.burn_in if burn_in is None else burn_in,
        defaults.cross_episodes if cross_episodes is None else cross_episodes,
    )
    if check_split(split) is not None:
        check_stays_on_side(buffer, length, burn_in, cross_episodes, "Each sequence")
    return length, burn_in, cross_episodes
