"""`sequences`, which reads consecutive steps around each index."""

from __future__ import annotations

from typing import Any, overload

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree
from jaxreplay.checks import scalars
from jaxreplay.core.validate import as_draw
from jaxreplay.records import Draw, Index, ItemSequence, Sequence
from jaxreplay.storage.read import BufferCursor, Cursor
from jaxreplay.storage.store import Buffer, Ring, check_store, compiled
from jaxreplay.xla.indexing import select
from jaxreplay.xla.sharding import Partition

# These fields of a `Sequence` or an `ItemSequence` have one value for each whole sequence, and so
# have no time axis.
PER_SEQUENCE = ("start", "weight", "probability")
_MAX_LENGTH = 2**20


@overload
def sequences(
    buffer: Buffer,
    index: Draw | Index,
    length: int,
    *,
    burn_in: int = 0,
    cross_episodes: bool = False,
) -> Sequence: ...
@overload
def sequences(
    buffer: Ring,
    index: Draw | Index,
    length: int,
    *,
    burn_in: int = 0,
    cross_episodes: bool = False,
) -> ItemSequence: ...
def sequences(
    buffer: Buffer | Ring,
    index: Draw | Index,
    length: int,
    *,
    burn_in: int = 0,
    cross_episodes: bool = False,
) -> Sequence | ItemSequence:
    """Reads a sequence of consecutive steps at each index, with time as the first axis.

    Each sequence has `burn_in` steps before the index, followed by `length` steps that begin at the
    index. A step that is not stored is returned as zeros with `valid=False`. So is a step of
    another episode, unless you pass `cross_episodes=True`. To draw only complete sequences, make
    the buffer with a `Starts`. To draw and read in one call, use `sample_sequences`.

    Args:
        buffer: A buffer from `init`, or a ring from `init_ring`.
        index: A `Draw` or an `Index`, of any shape. A `Draw`'s weights and probabilities are copied
            to the result.
        length: The number of steps from the index on, including the step at the index. It is
            static.
        burn_in: The number of steps before the index, for warming up a recurrent state. It is
            static, and `burn_in + length` may be at most 2**20.
        cross_episodes: Whether a sequence continues into other episodes. The result's `is_first`
            marks where each episode begins. A ring has no episodes, so its sequences are limited
            only by what is stored.

    Returns:
        A `Sequence`, or an `ItemSequence` for a ring. Leaves that have a value for each step have
        the shape `[burn_in + length, *index.shape, ...]`.

    Example:
        >>> step = jrp.Transition(1, 0, 1.0, False, False, 2)
        >>> buffer = jrp.add(jrp.init(step, 8), step)
        >>> first = jrp.draw(buffer, jax.random.key(0), ())
        >>> buffer = jrp.add(buffer, step.replace(obs=2, terminated=True, next_obs=3))
        >>> buffer = jrp.add(buffer, step.replace(obs=7, next_obs=8))
        >>> window = jrp.sequences(buffer, first, 3)
        >>> window.obs.tolist(), window.valid.tolist()
        ([1, 2, 0], [True, True, False])
        >>> jrp.sequences(buffer, first, 3, cross_episodes=True).is_first.tolist()
        [True, False, True]
    """
    check_store(buffer, Buffer | Ring)
    drawn = as_draw(index)
    length, burn_in, cross_episodes = check_window(length, burn_in, cross_episodes)
    if isinstance(buffer, Ring):
        return _ring_sequences(buffer, drawn, length, burn_in)
    return Sequence(**_sequence_fields(buffer, drawn, length, burn_in, cross_episodes))


def check_window(length: Any, burn_in: Any, cross_episodes: Any) -> tuple[int, int, bool]:
    length = scalars.whole_number("length", length)
    burn_in = scalars.whole_number("burn_in", burn_in, minimum=0)
    if burn_in + length > _MAX_LENGTH:
        raise ValueError(
            f"burn_in + length is {burn_in + length:,}, which is past the limit of 2**20 steps. "
            "Read shorter sequences."
        )
    return length, burn_in, scalars.switch("cross_episodes", cross_episodes)


def read_sequences(
    buffer: Buffer, drawn: Draw, length: int, burn_in: int, cross_episodes: bool
) -> Sequence:
    """This is `sequences` for a `Buffer`, without the checks and the jit."""
    start = BufferCursor.at(buffer, drawn.index)
    window = start.window(burn_in, length, fused=True)
    headers = window.header()
    if not cross_episodes:
        # Mark the steps of other episodes as invalid. `time` is a step's offset from the drawn
        # step, and `step` counts from 0 at the start of each episode. Two steps that are k apart
        # are in the same episode exactly when the later one has `step >= k`. During burn-in (`time
        # < 0`), the later of the two is the drawn step.
        time = jax.lax.broadcasted_iota(jnp.int32, window.valid.shape, 0) - burn_in
        step = headers.step
        window = window.only(jnp.where(time < 0, step[burn_in][None] >= -time, step >= time))
    valid, (extras, index, first) = window.valid, window.extras(window.index(), drawn.index)
    return Sequence(
        obs=window.obs(headers),
        action=window.action(),
        reward=select(valid, headers.reward, 0),
        terminated=valid & headers.terminated,
        truncated=valid & headers.truncated,
        next_obs=window.obs(headers, later=1),
        extras=extras,
        is_first=valid & (headers.step == 0),
        valid=valid,
        index=index,
        start=first,
        discount=jax.tree.map(lambda each: select(valid, each, 0), headers.discount),
        **start.weights(drawn),
    )


def _partitions(record: type[Sequence | ItemSequence]) -> dict[str, PyTree]:
    """Says which axis of each field of `record` is divided among the shards."""
    names = record.__dataclass_fields__
    return {
        name: Partition.BATCH if name in PER_SEQUENCE else Partition.BATCH_AFTER_TIME
        for name in names
    }


@compiled(
    drawn=Partition.BATCH,
    returns=_partitions(Sequence),
    static=("length", "burn_in", "cross_episodes"),
)
def _sequence_fields(
    buffer: Buffer, drawn: Draw, length: int, burn_in: int, cross_episodes: bool
) -> dict[str, PyTree]:
    """Returns a `Sequence`'s fields as a dict, which has one structure even without a discount."""
    return {**vars(read_sequences(buffer, drawn, length, burn_in, cross_episodes))}


@compiled(
    drawn=Partition.BATCH,
    returns=ItemSequence(**_partitions(ItemSequence)),
    static=("length", "burn_in"),
)
def _ring_sequences(ring: Ring, drawn: Draw, length: int, burn_in: int) -> ItemSequence:
    start = Cursor.at(ring, drawn.index)
    window = start.window(burn_in, length, fused=True)
    data, index, first = window.items(window.index(), drawn.index)
    return ItemSequence(data, window.valid, index, first, **start.weights(drawn))
