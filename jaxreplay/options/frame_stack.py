"""Frame stacking, which joins the last few frames into one observation.

The same code builds the stacks that the policy acts on and the stacks that the buffer returns, so
the two are always equal.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxreplay.aliases import ArrayLike, PyTree
from jaxreplay.checks import arrays, casts, scalars, trees
from jaxreplay.checks.paths import path_name
from jaxreplay.runtime.indexing import select
from jaxreplay.runtime.jitting import jit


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
        if mask is not None:
            mask = arrays.flags("mask", mask)
            arrays.check_shape("mask", mask, axes)
        return _push(self, stack, _conform_frame(obs, stack, axes), reset, mask)


def stacked_leaves(frame_stack: FrameStack, obs: PyTree, batch_dims: int = 0) -> PyTree:
    """Returns which arrays of the observation `obs` are frame-stacked, as a pytree of booleans.

    Raises ValueError if `frame_stack.leaves` names an array that `obs` lacks, or if
    `frame_stack.axis` is out of range for a stacked array.
    """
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
    """Turns frames of shape `[*batch, size, *frame]` into the stack that the user asked for.

    The `size` axis moves to `frame_stack.axis`. With `frame_stack.concatenate`, it is merged with
    the frame's own axis there, so 4 RGB frames can become one image with 12 channels.
    """
    axis = _stack_axis(frame_stack, frames.ndim - 1, batch_dims)
    frames = jnp.moveaxis(frames, batch_dims, axis)
    return jax.lax.collapse(frames, axis, axis + 2) if frame_stack.concatenate else frames


def _stack_axis(frame_stack: FrameStack, frame_ndim: int, batch_dims: int) -> int:
    """Converts `frame_stack.axis` to a non-negative axis number in a batch of stacks.

    `frame_stack.axis` ignores the `batch_dims` leading batch axes, and may be negative.
    `frame_ndim` is the number of axes before stacking, including the batch axes.
    """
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
    """Validates the new frame `obs`, and returns it with the same dtypes as the pytree `like`.

    Every array in `obs` must begin with the batch axes in `axes`, such as `[num_envs]`.
    """
    frames, stacks = arrays.describe("obs", obs), arrays.describe("stack", like)
    trees.check_structure("obs", frames, "the running stack", stacks)
    spec = jax.tree.map(
        lambda frame, stack: jax.ShapeDtypeStruct(frame.shape[len(axes.shape) :], stack.dtype),
        frames,
        stacks,
    )
    return casts.cast(trees.conform("obs", obs, spec, axes), spec)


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
