"""Stores the observations of a `Replay` in NumPy arrays, outside its buffer.

In place of each observation, the buffer stores a *handle*, which is the observation's row in these
arrays. The buffer treats handles as it treats any observation, so it finds the ends of episodes,
stacks frames and pads as usual. Sampling gives handles, and `read` replaces them with the data.

    handle     0       1    2    3    4       5    6    7    8
             [ zeros | environment 0        | environment 1        ]

Handle 0 always holds zeros, because the buffer pads with 0. Each environment has as many rows as
the buffer has places for its observations, and uses them in a circle at the same rate. A row is
therefore reused exactly when the buffer drops its handle.
"""

import contextlib
import dataclasses
import weakref
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.host.memory_maps import MappedArray, map_arrays
from jaxreplay.host.transfers import on_cpu
from jaxreplay.options import FrameStack, arrange, stacked_leaves
from jaxreplay.storage.observations import same_values
from jaxreplay.xla.jitting import jit


class NewSteps(NamedTuple):
    """The steps of one write, ordered by environment and then by time."""

    env: np.ndarray
    ends: np.ndarray  # whether the step is terminated or truncated
    obs: list[np.ndarray]  # one array for each leaf of the observation
    next_obs: list[np.ndarray]


class Frames:
    """The arrays of observations, in RAM or as files in `directory`, with a row for each handle."""

    def __init__(
        self,
        spec: PyTree,
        num_envs: int,
        slots: int,
        frame_stack: FrameStack | None,
        directory: Path | None,
    ) -> None:
        self.specs, self.structure = jax.tree.flatten(spec)
        rows, self.slots = 1 + num_envs * slots, slots
        self.allocated = [jax.ShapeDtypeStruct((rows, *x.shape), x.dtype) for x in self.specs]
        self._files: list[MappedArray] = []
        with contextlib.ExitStack() as cleanup:
            if directory is None:
                self.arrays = [np.zeros(each.shape, each.dtype) for each in self.allocated]
            else:
                self._files = map_arrays(directory, self.allocated, cleanup)
                self.arrays = [each.array for each in self._files]
            self.delete_files = weakref.finalize(self, cleanup.pop_all().close)
        # For each environment, the place of its last `next_obs` among its own rows, counted without
        # wrapping around, and whether that observation ended an episode.
        self.newest, self.ended = np.zeros(num_envs, np.int64), np.ones(num_envs, bool)
        stacked = jax.tree.leaves(stacked_leaves(frame_stack, spec)) if frame_stack else None
        self.stacks = [frame_stack if x else None for x in stacked or [False] * len(self.specs)]

    def handle(self, env: np.ndarray, slot: np.ndarray) -> np.ndarray:
        """Returns the handle of row `slot` among the rows of environment `env`."""
        return (1 + env * self.slots + slot % self.slots).astype(np.int32)

    def write(self, steps: NewSteps) -> tuple[np.ndarray, np.ndarray]:
        """Stores steps that need no row twice, and returns the handles of `obs` and `next_obs`.

        A step's `obs` gets the handle of the previous `next_obs` if the two are equal. If they are
        not, it gets a new handle, from which the buffer sees that the environment was reset.
        """
        env = steps.env.astype(np.int64)
        is_first = np.concatenate([[True], env[1:] != env[:-1]])
        first = np.flatnonzero(is_first)
        newest = self.handle(env[first], self.newest[env[first]])
        begins = np.concatenate([[False], steps.ends[:-1]])
        begins[first] = self.ended[env[first]]
        for array, obs, next_obs in zip(self.arrays, steps.obs, steps.next_obs, strict=True):
            begins[1:] |= _differ(next_obs[:-1], obs[1:]) & ~is_first[1:]
            begins[first] |= _differ(array[newest], obs[first])
        taken = np.cumsum(1 + begins)
        slot = self.newest[env] + taken - (taken - 1 - begins)[first][np.cumsum(is_first) - 1]
        before, after = self.handle(env, slot - 1), self.handle(env, slot)
        for array, obs, next_obs in zip(self.arrays, steps.obs, steps.next_obs, strict=True):
            array[before[begins]], array[after] = obs[begins], next_obs
        last = np.append(first[1:], len(env)) - 1
        self.newest[env[last]], self.ended[env[last]] = slot[last], steps.ends[last]
        return before, after

    def read(self, handles: PyTree) -> PyTree:
        """Returns the observations that `handles`, a pytree like an observation, refers to."""
        leaves = enumerate(jax.tree.leaves(handles))
        return jax.tree.unflatten(self.structure, [self.read_leaf(n, x, True) for n, x in leaves])

    def read_leaf(self, leaf: int, handles: np.ndarray, stacked: bool) -> np.ndarray:
        """With `stacked`, the last axis of a stacked leaf's `handles` is that of the stack."""
        frames = np.asarray((self._files or self.arrays)[leaf].take(handles, axis=0))
        stack = self.stacks[leaf]
        return _stacked(stack, frames, handles.ndim - 1) if stack and stacked else frames

    def close(self) -> None:
        self.arrays, self._files = [], []  # A save that is still running has its own references.
        self.delete_files()


def stack_of_handles(stack: FrameStack | None) -> FrameStack | None:
    """Returns the `FrameStack` for a buffer of handles, which are scalars and have no axes."""
    return stack and dataclasses.replace(stack, axis=0, concatenate=False)


def _stacked(stack: FrameStack, frames: np.ndarray, batch_dims: int) -> np.ndarray:
    """Turns frames of shape `[*batch, size, *frame]` into the stacks that `stack` describes."""
    if stack.axis != 0:
        return np.array(_interleave(stack, on_cpu(frames), batch_dims))
    if not stack.concatenate:
        return frames
    size, length, *rest = frames.shape[batch_dims:]
    return frames.reshape(*frames.shape[:batch_dims], size * length, *rest)


@jit("batch_dims")
def _interleave(stack: FrameStack, frames: jax.Array, batch_dims: int) -> jax.Array:
    # For colour images, concatenating single frames is ten times faster than arranging the whole
    # stack at once, and several times faster than NumPy.
    singles = [arrange(stack, x, batch_dims) for x in jnp.split(frames, stack.size, batch_dims)]
    return jnp.concatenate(singles, stack.axis + batch_dims * (stack.axis >= 0))


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns in which rows a buffer would take two batches of frames for different ones."""
    axes = tuple(range(1, a.ndim))
    # Equal values are the usual case, and are quick to test.
    if (result := (a != b).any(axes)).any():
        result[result] = ~same_values(a[result], b[result], np).all(axes)
    return result
