"""The options of a buffer or a read: `Prioritized`, `Starts` and `FrameStack`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import struct

from jaxreplay.aliases import ArrayLike, PyTree, Scalar
from jaxreplay.checks import arrays, overflow, pytrees, scalars
from jaxreplay.checks.pytrees import path_name
from jaxreplay.xla.indexing import select
from jaxreplay.xla.jitting import jit


class Prioritized(struct.PyTreeNode):
    """The options of prioritized replay, the `priority` of `init`, `init_ring` or `init_pool`.

    A transition is sampled with a probability that is proportional to its scaled priority,
    `max(abs(priority) + epsilon, floor) ** alpha`.

    Each option is a scalar of at least 0. An option may be traced when you create the buffer, for
    example to try several values of `alpha` with `jax.vmap`. It cannot change afterwards.

    Attributes:
        alpha: How strongly priorities affect sampling. With 0, sampling is uniform.
        epsilon: A small number that is added to every priority, so that a transition with an error
            of 0 can still be sampled.
        floor: A lower bound on every priority. `floor=1, epsilon=0` gives loss-adjusted prioritized
            replay (LAP).

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 0.0)
        >>> buffer = jrp.init(step, 8, priority=jrp.Prioritized(alpha=1.0, epsilon=0.0))
        >>> buffer = jrp.add(jrp.add(buffer, step, priority=1.0), step, priority=3.0)
        >>> sorted(jrp.draw(buffer, jax.random.key(0), 4).probability.tolist())
        [0.25, 0.75, 0.75, 0.75]
    """

    alpha: Scalar = 0.6
    epsilon: Scalar = 1e-6
    floor: Scalar = 0.0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Starts:
    """Restricts sampling to certain steps, such as the steps that begin a complete sequence.

    Pass a `Starts` to `init` or `init_ring`. A step is then sampled only if it meets all the
    conditions below, and such a step is called a start. The buffer keeps track of its starts as you
    add steps, so the sampling probabilities and importance weights that it reports are exact.

    Attributes:
        length: The start and the `length - 1` steps after it must be stored.
        burn_in: This many steps before the start must also be stored.
        cross_episodes: Whether the `burn_in + length` steps may span more than one episode. If this
            is False, they must all be in the start's episode. For a ring it is always true.
        period: Only every `period`-th step is a start. Steps are counted from the first step of
            their episode, or with `cross_episodes` from the first step of their environment.
            Without `cross_episodes`, the sequence that ends with an episode's last step is allowed
            too, so that the final reward can always be sampled.
        full_stack: Whether a start must be far enough into its episode that its frame stack has no
            padding.
        episodes: Whether a start must be the first step of an episode that has ended and is
            completely stored. `length` is then the length of the shortest episode to sample, and
            the other options must keep their defaults.

    Example:
        >>> t, zeros = jnp.arange(7), jnp.zeros(7, int)
        >>> buffer = jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 5, starts=jrp.Starts(3))
        >>> buffer = jrp.extend(buffer, jrp.Transition(t, zeros, zeros, zeros, zeros, t + 1))
        >>> sorted(set(jrp.sample(buffer, jax.random.key(0), 100).obs.tolist()))
        [2, 3, 4]
    """

    length: int = 1
    _: dataclasses.KW_ONLY
    burn_in: int = 0
    cross_episodes: bool = False
    period: int = 1
    full_stack: bool = False
    episodes: bool = False

    def __post_init__(self) -> None:
        normalized = {
            "length": scalars.whole_number("Starts' length", self.length),
            "burn_in": scalars.whole_number("Starts' burn_in", self.burn_in, minimum=0),
            "cross_episodes": scalars.switch("cross_episodes", self.cross_episodes),
            "period": scalars.whole_number("Starts' period", self.period),
            "full_stack": scalars.switch("full_stack", self.full_stack),
            "episodes": scalars.switch("episodes", self.episodes),
        }
        for field, value in normalized.items():
            object.__setattr__(self, field, value)
        if self.episodes and (
            self.burn_in or self.cross_episodes or self.period > 1 or self.full_stack
        ):
            raise ValueError(
                "With episodes=True every start is an episode's first step, so Starts takes no "
                "burn_in, cross_episodes, period or full_stack."
            )

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in settings_of(self).items())
        return f"{type(self).__qualname__}({settings})"


def settings_of(starts: Starts) -> dict[str, int]:
    """Returns the options of a `Starts` as a dict, which is how a checkpoint saves them.

    `episodes` is left out when it is False. Release 0.1 had no such option, and a checkpoint from
    that release must still match the dict of a `Starts` with the same settings.
    """
    return {name: value for name, value in vars(starts).items() if name != "episodes" or value}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FrameStack:
    """Describes how to stack the last `size` frames into one observation, with the oldest first.

    If you pass a `FrameStack` to `init`, you add single frames to the buffer. The buffer does not
    store the overlapping stacks, but builds them when you read. While acting, use `reset` and
    `push` to maintain the policy's current stack. That stack equals the one that the buffer later
    returns for the same step.

    Attributes:
        size: The number of frames in a stack.
        axis: The axis along which frames are stacked, not counting batch axes. Frames of shape
            `(84, 84)` give stacks of `(size, 84, 84)` with 0, and `(84, 84, size)` with -1.
        concatenate: Whether to join the frames along their existing `axis`, such as the colour
            channels, instead of along a new axis.
        padding: What fills the stack at the start of an episode, when there are too few frames.
            "zeros" uses frames of zeros, and "repeat" repeats the episode's first frame.
        leaves: Which arrays to stack if the observation is a dict or another pytree, such as
            `["pixels"]` or `["camera/left"]`. The name of a nested dict selects every array in it.
            The other arrays are returned unstacked. None stacks every array.

    Example:
        >>> frames = jrp.FrameStack(3)
        >>> stack = frames.reset(jnp.array([1, 10]), num_envs=2)
        >>> frames.push(stack, jnp.array([2, 50]), reset=jnp.array([False, True])).tolist()
        [[0, 1, 2], [0, 0, 50]]
    """

    size: int
    axis: int = 0
    concatenate: bool = False
    padding: Literal["zeros", "repeat"] = "zeros"
    leaves: Sequence[str] | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.padding not in ("zeros", "repeat"):
            raise ValueError(f'padding must be "zeros" or "repeat", got {self.padding!r}.')
        normalized = {
            "size": scalars.whole_number("FrameStack's size", self.size),
            "axis": scalars.whole_number("FrameStack's axis", self.axis, minimum=None),
            "concatenate": scalars.switch("concatenate", self.concatenate),
            "leaves": _leaf_names(self.leaves),
        }
        for field, value in normalized.items():
            object.__setattr__(self, field, value)

    def reset(self, obs: PyTree, *, num_envs: int | None = None) -> PyTree:
        """Returns the stack for the first step of an episode, which is one frame plus padding.

        Args:
            obs: The episode's first frame. Each leaf has the shape `[num_envs, ...]`, or `[...]`
                without `num_envs`.
            num_envs: The number of environments, or None if `obs` has no environment axis.

        Returns:
            A pytree like `obs`, in which each stacked leaf contains `size` frames.

        Example:
            >>> jrp.FrameStack(3, padding="repeat").reset(7).tolist()
            [7, 7, 7]
        """
        if num_envs is not None:
            num_envs = scalars.num_envs(num_envs)
        axes = arrays.Axes.of({"num_envs": num_envs})
        return _reset(self, _conform_frame(obs, obs, axes), len(axes.shape))

    def push(
        self, stack: PyTree, obs: PyTree, reset: ArrayLike, *, mask: ArrayLike | None = None
    ) -> PyTree:
        """Appends a new frame to the actor's stack, and drops the oldest frame.

        Args:
            stack: The current stack, from the last call of `reset` or `push`.
            obs: The frame that the actor sees next. If an episode just ended, pass the first frame
                of the new episode.
            reset: Booleans of shape `[num_envs]`, or a scalar without an environment axis. Where
                this is true, `obs` begins an episode and the old frames are replaced by padding.
            mask: Booleans with the shape of `reset`. An environment whose entry is false did not
                step, and keeps its stack unchanged.

        Returns:
            The new stack, with the same shapes and dtypes as `stack`.

        Example:
            >>> frames = jrp.FrameStack(2)
            >>> frames.push(frames.reset(1), 5, reset=False).tolist()
            [1, 5]
        """
        reset = arrays.flags("reset", reset)
        axes = arrays.Axes(("num_envs",) * reset.ndim, reset.shape)
        mask = arrays.mask(mask, axes)
        return _push(self, stack, _conform_frame(obs, stack, axes), reset, mask)


def stacked_leaves(frame_stack: FrameStack, obs: PyTree, batch_dims: int = 0) -> PyTree:
    """Returns which arrays of `obs` are stacked, or raises if `frame_stack` does not fit it."""
    leaves = jax.tree_util.tree_leaves_with_path(obs)
    paths = [path_name(path) for path, _ in leaves]
    chosen = [frame_stack.leaves is None] * len(leaves)
    for name in frame_stack.leaves or ():
        named = [f"{path}/".startswith(f"{name}/") for path in paths]
        if not any(named):
            choices = f"its leaves are {paths}" if any(paths) else "it is a single array"
            raise ValueError(f"FrameStack's leaves names {name!r}, which obs lacks: {choices}.")
        chosen = [a or b for a, b in zip(chosen, named, strict=True)]
    for (path, leaf), stacked in zip(leaves, chosen, strict=True):
        frame = leaf.shape[batch_dims:]
        rank = len(frame) + (not frame_stack.concatenate)
        if stacked and not -rank <= frame_stack.axis < rank:
            raise ValueError(
                f"FrameStack's axis {frame_stack.axis} does not fit obs"
                f"{jax.tree_util.keystr(path)}, whose frames have shape {frame}. Choose another "
                f"axis, or name the leaves to stack with leaves=[...]."
            )
    return jax.tree.unflatten(jax.tree.structure(obs), chosen)


def arrange(frame_stack: FrameStack, frames: jax.Array, batch_dims: int) -> jax.Array:
    """Moves the frames of `[*batch, size, *frame]` to the stack's axis, and may join them."""
    axis = _stack_axis(frame_stack, frames.ndim - 1, batch_dims)
    frames = jnp.moveaxis(frames, batch_dims, axis)
    return jax.lax.collapse(frames, axis, axis + 2) if frame_stack.concatenate else frames


def _stack_axis(frame_stack: FrameStack, frame_ndim: int, batch_dims: int) -> int:
    """Returns the stack's axis in a batch of stacks. `frame_ndim` includes the batch axes."""
    if frame_stack.axis >= 0:
        return batch_dims + frame_stack.axis
    return frame_ndim + (not frame_stack.concatenate) + frame_stack.axis


def _leaf_names(leaves: Any) -> tuple[str, ...] | None:
    if leaves is None:
        return None
    names = leaves if isinstance(leaves, list | tuple | set | frozenset) else [leaves]
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f'leaves must be None or names such as ["pixels"], got {leaves!r}.')
    return tuple(sorted(names))


def _conform_frame(obs: PyTree, like: PyTree, axes: arrays.Axes) -> PyTree:
    """Validates the new frame `obs`, and returns it with the dtypes of `like`."""
    frames, stacks = arrays.describe("obs", obs), arrays.describe("stack", like)
    pytrees.check_structure("obs", frames, "the running stack", stacks)
    spec = jax.tree.map(
        lambda frame, stack: jax.ShapeDtypeStruct(frame.shape[len(axes.shape) :], stack.dtype),
        frames,
        stacks,
    )
    return overflow.cast(pytrees.conform("obs", obs, spec, axes), spec)


@jit("batch_dims")
def _reset(frame_stack: FrameStack, obs: PyTree, batch_dims: int) -> PyTree:
    def first_stack(frame: jax.Array, stacked: bool) -> jax.Array:
        if not stacked:
            return frame
        pad = frame if frame_stack.padding == "repeat" else jnp.zeros_like(frame)
        frames = jnp.stack([pad] * (frame_stack.size - 1) + [frame], batch_dims)
        return arrange(frame_stack, frames, batch_dims)

    return jax.tree.map(first_stack, obs, stacked_leaves(frame_stack, obs, batch_dims))


@jit()
def _push(
    frame_stack: FrameStack, stack: PyTree, obs: PyTree, reset: jax.Array, mask: jax.Array | None
) -> PyTree:
    batch_dims = reset.ndim
    first = _reset(frame_stack, obs, batch_dims)
    _check_stack(stack, first)

    def shift(old: jax.Array, frame: jax.Array, stacked: bool) -> jax.Array:
        if not stacked:
            return frame
        axis = _stack_axis(frame_stack, frame.ndim, batch_dims)
        frame = frame if frame_stack.concatenate else jnp.expand_dims(frame, axis)
        kept = jax.lax.slice_in_dim(old, frame.shape[axis], None, axis=axis)
        return jnp.concatenate([kept, frame], axis)

    pushed = jax.tree.map(shift, stack, obs, stacked_leaves(frame_stack, obs, batch_dims))
    pushed = jax.tree.map(functools.partial(select, reset), first, pushed)
    return pushed if mask is None else jax.tree.map(functools.partial(select, mask), pushed, stack)


def _check_stack(stack: PyTree, expected: PyTree) -> None:
    for (path, leaf), fresh in zip(
        jax.tree_util.tree_leaves_with_path(stack), jax.tree.leaves(expected), strict=True
    ):
        if leaf.shape != fresh.shape:
            raise ValueError(
                f"stack{jax.tree_util.keystr(path)} has shape {leaf.shape}, but obs stacks to "
                f"{fresh.shape}. Start the stack with FrameStack.reset(obs, num_envs=...), and "
                f"give the reset argument of push one flag for each environment."
            )
