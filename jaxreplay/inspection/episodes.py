"""Lists the episodes that a buffer stores, with `episodes`."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from flax import struct
from numpy.typing import NDArray

from jaxreplay.aliases import ReplayLike
from jaxreplay.records import Index
from jaxreplay.storage.read import BufferCursor, check_scannable, scan
from jaxreplay.storage.store import Buffer


class Episodes(struct.PyTreeNode):
    """The episodes that a buffer stores, wholly or in part, as `episodes` returns them.

    Each field has one entry for each episode, in NumPy arrays. The episodes are ordered by
    environment, and then from oldest to newest. An episode that is still running is neither
    `terminated` nor `truncated`.

    Attributes:
        env: The number of the environment that the episode came from.
        length: The number of the episode's steps that are stored.
        reward: The undiscounted sum of the stored steps' rewards, as float64. If a step's reward is
            an array, its axes follow the axis of episodes.
        terminated: Whether the episode reached a terminal state.
        truncated: Whether the episode ended without terminating, because of its `truncated` flag,
            an unflagged reset, a rejected step or a cut by `resize`.
        whole: Whether the episode has ended, its first step is still stored, and `resize` has not
            cut it short. Only then are `length` and `reward` those of a complete episode.
        index: An `Index` of the episode's oldest stored step, for functions such as `sequences`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 2.0, True, False, 1.0)
        >>> stored = jrp.episodes(jrp.add(jrp.init(step, 8), step))
        >>> stored.reward[stored.whole].tolist()
        [2.0]
    """

    env: NDArray[np.int32]
    length: NDArray[np.int64]
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    whole: NDArray[np.bool_]
    index: Index


def episodes(buffer: Buffer | ReplayLike) -> Episodes:
    """Returns the length, total reward and ending of every episode that a buffer stores.

    The result includes episodes that are still running, and episodes whose first steps have been
    overwritten. To leave those out, use its `whole` field as a mask, as in
    `stored.reward[stored.whole]`. This function copies every stored reward to the host, so call it
    between training steps and not inside `jit`.

    Args:
        buffer: A buffer from `init`, which may be sharded, or a `host.Replay`.

    Returns:
        An `Episodes` of NumPy arrays, each with a leading axis of shape `[episodes]`.

    Example:
        >>> t = jnp.arange(5)
        >>> steps = jrp.Transition(t, t, jnp.ones(5), t == 2, t < 0, t + 1)
        >>> buffer = jrp.extend(jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 8), steps)
        >>> stored = jrp.episodes(buffer)
        >>> stored.length.tolist(), stored.whole.tolist()
        ([3, 2], [True, False])
    """
    if isinstance(buffer, ReplayLike):
        return buffer._inspect(episodes)
    check_scannable("episodes", buffer, Buffer)
    reward_spec = buffer._spec.reward
    # Each chunk is reduced at once to one entry for each episode in it, so that memory grows with
    # the number of episodes and not of steps. The second `_join` unites the pieces of the episodes
    # that lie in several chunks.
    pieces = {}
    for positions, (steps, step) in scan(buffer, _read_steps, reward_spec):
        steps = steps.replace(length=np.ones(len(step), np.int64))
        pieces[positions[0]] = _join(steps, step == 0)
    if not pieces:
        return _no_episodes(reward_spec.shape)
    in_order = [pieces[position] for position in sorted(pieces)]
    found, has_first_step = _join(*jax.tree.map(lambda *x: np.concatenate(x), *in_order))
    return found.replace(
        truncated=found.truncated & ~found.terminated,
        whole=has_first_step & found.whole,
    )


def _read_steps(at: BufferCursor) -> tuple[Any, jax.Array]:
    """Returns each step as an episode without `length`, and the step's number.

    `whole` says only whether the step ends its episode.
    """
    header = at.header()
    outcome = header.reward, header.terminated, header.truncated
    fields: tuple[Any, ...] = (at.env(), None, *outcome, at.ends_episode(), at.index())
    return Episodes(*fields), header.step


def _join(pieces: Episodes, has_first_step: NDArray[np.bool_]) -> tuple[Episodes, Any]:
    """Joins consecutive pieces of the same episode, and returns both arguments for the result."""
    begins = has_first_step | (np.diff(pieces.env, prepend=-1) != 0)
    first = np.flatnonzero(begins)
    last = np.append(first[1:], len(begins)) - 1
    with np.errstate(invalid="ignore", over="ignore"):  # rewards may be infinite
        reward = np.add.reduceat(pieces.reward, first, dtype=np.float64)
    joined = pieces.replace(
        env=pieces.env[first],
        length=np.add.reduceat(pieces.length, first),
        reward=reward,
        terminated=pieces.terminated[last],
        truncated=pieces.truncated[last],
        whole=pieces.whole[last],
        index=jax.tree.map(lambda leaf: leaf[first], pieces.index),
    )
    return joined, has_first_step[first]


def _no_episodes(reward_shape: tuple[int, ...]) -> Episodes:
    def none(dtype: Any) -> Any:
        return np.zeros(0, dtype)

    index = Index(none(np.int32), none(np.int32), none(np.uint32))
    reward, flags = np.zeros((0, *reward_shape)), (none(bool), none(bool), none(bool))
    return Episodes(none(np.int32), none(np.int64), reward, *flags, index)
