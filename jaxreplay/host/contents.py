"""The data of a `Replay`: an ordinary buffer on the CPU, and the frames that it refers to.

Small observations in RAM are stored in the buffer itself. For all others, the buffer stores a
*handle*, which is the number of a row in a NumPy array, as `frames.py` explains.
"""

from __future__ import annotations

import copy
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from typing_extensions import Self

from jaxreplay.aliases import PyTree
from jaxreplay.checkpoints.export import export_streams
from jaxreplay.checks import arrays, scalars
from jaxreplay.checks.scalars import keys_from_data
from jaxreplay.core.create import default_min_episode_length, init
from jaxreplay.core.size import can_sample
from jaxreplay.core.validate import describe_example
from jaxreplay.host.frames import Frames, NewSteps, stack_of_handles
from jaxreplay.host.incoming import record_of
from jaxreplay.host.transfers import Packed, on_cpu
from jaxreplay.options import FrameStack, stacked_leaves
from jaxreplay.records import Transition
from jaxreplay.storage.columns import Columns
from jaxreplay.storage.priority_tree import SumTree
from jaxreplay.storage.slots import Slots
from jaxreplay.storage.store import Buffer
from jaxreplay.storage.write import append
from jaxreplay.xla.sharding import move_beside

_SMALL_OBS_BYTES = 256
# Steps are written in blocks `[time, environments]` of a few shapes, so that little is compiled.
_FEW_STEPS, _MANY_STEPS, _FEW_ENVS, _BLOCK_BYTES = 4, 512, 8, 2**18
_CELLS_PER_CALL = 2000  # A call into JAX takes about as long as writing this many steps.


class NothingToSampleError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "This Replay has nothing to sample, or nothing that the call's options allow. Start "
            "training once replay.can_sample() is true, or give the Replay a rate_limit, which "
            "makes the learner wait."
        )


class _WaitingSteps(NamedTuple):
    leaves: list[np.ndarray]
    mask: np.ndarray
    priority: np.ndarray | None
    cut: np.ndarray | None
    envs: Any  # the environments of axis 1, or None for all of them


class Unsaved:
    """The position up to which each environment may write frames, while a save is reading them."""

    def __init__(self, frames: Frames, stored: np.ndarray) -> None:
        self._stored, self._first = stored, frames.newest + frames.slots - stored
        self.limits = np.where(stored, self._first, np.inf)

    def release(self, env: np.ndarray, rank: np.ndarray) -> None:
        """Notes that the save no longer needs the `rank + 1` oldest rows of `env`."""
        limits = np.where(rank + 1 < self._stored[env], self._first[env] + rank + 1, np.inf)
        np.maximum.at(self.limits, env, limits)


class Contents:
    """Keeps a buffer and its frames in step. The arguments are those of `Replay`.

    Attributes:
        spec: The shapes and dtypes of the user's transitions.
        record: The NumPy dtype in which `write` takes a step.
        shapes: The buffer with shapes in place of its arrays, which any thread may use.
        key: The data of the PRNG key from which the next read's key is split.
        unsaved: Weak references to the `Unsaved` of each save that has not finished.
    """

    def __init__(
        self,
        example: Transition,
        capacity: int,
        directory: str | os.PathLike[str] | None,
        frame_stack: FrameStack | None,
        min_episode_length: int | None,
        seed: int,
        **options: Any,
    ) -> None:
        self.spec = stored = describe_example(example)
        if any(scalars.is_key(leaf.dtype) for leaf in jax.tree.leaves(stored.obs)):
            raise TypeError("example.obs contains a PRNG key. Store its jax.random.key_data.")
        if frame_stack is not None:
            scalars.instance("frame_stack", frame_stack, FrameStack, "FrameStack(4)")
            stacked_leaves(frame_stack, stored.obs)  # raises if the stack does not fit the frames
        if min_episode_length is None:
            shape = stored.obs, capacity, options["num_envs"], frame_stack
            min_episode_length = default_min_episode_length(*shape)
        self.directory = None if directory is None else Path(directory).expanduser().resolve()
        self.frame_stack, self.record = frame_stack, record_of(stored)
        if has_frames := has_handles(stored, directory):
            handle = jax.tree.map(lambda _: np.int32(0), stored.obs)
            stored, frame_stack = (
                stored.replace(obs=handle, next_obs=handle),
                stack_of_handles(frame_stack),
            )
        options |= {"frame_stack": frame_stack, "min_episode_length": min_episode_length}
        self._block: _WaitingSteps | None = (
            None  # waits to be written by the same call as the next read
        )
        self.buffer = init(stored, capacity, device=jax.local_devices(backend="cpu")[0], **options)
        self.shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.buffer)
        self.key = on_cpu(jax.random.key_data(jax.random.key(seed)))
        self.unsaved: list[weakref.ref[Unsaved]] = []
        self._can_sample: bool | None = None
        self._program_for = functools.lru_cache(64)(_program_of_its_own)

        self._envs = self.shapes.num_envs or 1
        slots, step_bytes = self.shapes._observations.slots, arrays.size_of(self.shapes._spec)
        self._block_shapes = {
            # A step takes up to two rows of frames, and a block must not use any row twice.
            (max(min(steps, _BLOCK_BYTES // (envs * step_bytes), slots // 2), 1), envs)
            for steps in (_FEW_STEPS, _MANY_STEPS)
            for envs in (min(_FEW_ENVS, self._envs), self._envs)
        }
        names = [f"leaf_{number}" for number in range(len(jax.tree.leaves(self.spec)))]
        self._names: Transition = jax.tree.unflatten(jax.tree.structure(self.spec), names)
        self._all_names, self.frames = names, None
        if has_frames:
            self.frames = Frames(self.spec.obs, self._envs, slots, self.frame_stack, self.directory)

    @property
    def buffer(self) -> Buffer:
        self.flush()
        return jax.tree.unflatten(self._structure, self._leaves)

    @buffer.setter
    def buffer(self, buffer: Buffer) -> None:
        self._leaves, self._structure = jax.tree.flatten(buffer)
        self._run, self._run_in_place = _programs(self._structure)
        self._can_sample = None

    def write(self, steps: np.ndarray) -> None:
        """Adds an array of records. Those of one environment are in the order of time."""
        # Whether a block has priorities is fixed when it is compiled.
        changes = np.flatnonzero(steps["has_priority"][1:] != steps["has_priority"][:-1])
        for run in np.split(steps, changes + 1) if len(changes) else [steps] * bool(len(steps)):
            for own, time_, column, shape, envs in self._blocks_of(run):
                self.flush()
                self._block = self._padded(own, time_, column, shape, envs)
        self._can_sample = None

    def read(self, function: Callable[..., Any], static: Any, args: Any, key: Any = None) -> Any:
        """Returns `function(buffer, key, *static, *args)`, by default with the next key."""
        args, key = move_beside(self.key, (args, key))
        run = self._run if self._block is None else self._run_in_place
        leaves, next_key, result = run(
            self._leaves, self._block, self.key, key, args, function, static
        )
        self._leaves, self._block = leaves or self._leaves, None
        if key is None:
            self.key = next_key
        return result.to_host()

    def read_alone(self, function: Callable[..., Any], static: Any, args: Any) -> Any:
        """Like `read`, but compiles `function` only once, and keeps it only until `close`."""
        self.flush()
        run = self._program_for(self._structure, function, static)
        _, self.key, result = run(self._leaves, None, self.key, None, move_beside(self.key, args))
        return result.to_host()

    def can_sample(self) -> bool:
        if self._can_sample is None:
            self._can_sample = bool(can_sample(self.buffer))
        return self._can_sample

    def snapshot(self) -> tuple[Contents, Unsaved | None]:
        """Returns a copy for a save. The frames are shared, and are kept while `Unsaved` lives."""
        buffer, result, unsaved = self.buffer, copy.copy(self), None
        result.buffer, result.frames = jax.tree.map(jnp.copy, buffer), copy.copy(self.frames)
        if self.frames:
            unsaved = Unsaved(self.frames, export_streams(buffer)["observations"])
            self.unsaved = [*self.unsaved, weakref.ref(unsaved)]
        return result, unsaved

    def is_saving(self) -> bool:
        self.unsaved = [x for x in self.unsaved if (save := x()) and save.limits.min() < np.inf]
        return bool(self.unsaved)

    def has_room(self, envs: np.ndarray) -> bool:
        """Returns whether steps of `envs` cannot overwrite a frame that a save still needs."""
        names, counts = np.unique(envs, return_counts=True)
        needed = self.frames.newest[names] + 2 * counts if self.frames else 0
        saves = filter(None, [each() for each in self.unsaved])
        return all((needed <= save.limits[names]).all() for save in saves)

    def close(self) -> None:
        self._program_for.cache_clear()
        if self.frames:
            self.frames.close()

    def _blocks_of(self, steps: np.ndarray) -> Iterator[tuple[Any, ...]]:
        """Yields `(steps, time, column, shape, envs)`, with the steps sorted by column and time."""
        env = steps["env"]
        if self._envs == 1 or (env == env[0]).all():
            order, names, column = None, env[:1], np.zeros(len(env), int)
            rank = np.arange(len(env))
        else:
            order = np.argsort(env, kind="stable")
            names, first, column = np.unique(env[order], return_index=True, return_inverse=True)
            rank = np.arange(len(env)) - first[column]
        longest = int(rank.max()) + 1

        def cost(shape: tuple[int, int]) -> int:
            calls = -(-longest // shape[0]) * -(-len(names) // shape[1])
            return calls * (_CELLS_PER_CALL + shape[0] * shape[1])

        length, width = shape = min(self._block_shapes, key=cost)
        number = column // width * longest + rank // length
        if order is None:
            blocks: Any = (slice(start, start + length) for start in range(0, longest, length))
        else:
            by_block = np.argsort(number, kind="stable")
            blocks = np.split(by_block, np.flatnonzero(np.diff(number[by_block])) + 1)
        for rows in blocks:
            own, envs, at = steps[rows if order is None else order[rows]], None, names[column[rows]]
            if width < self._envs:
                # Other environments fill the remaining columns, and get no steps.
                envs = names[column[rows][0] // width * width :][:width]
                others = np.setdiff1d(np.arange(width), envs)
                envs = np.append(envs, others)[:width].astype(np.int32)
                at = column[rows] % width
            yield own, rank[rows] % length, at, shape, envs

    def _padded(
        self, steps: np.ndarray, time_: Any, column: Any, shape: Any, envs: Any
    ) -> _WaitingSteps:
        values = {name: steps[name] for name in self._all_names}
        if self.frames:
            # A step can arrive just as a save begins, and then has not waited for the save.
            while self.unsaved and not self.has_room(steps["env"]):
                time.sleep(0.01)
            names = jax.tree.leaves(self._names.obs), jax.tree.leaves(self._names.next_obs)
            ends = values[self._names.terminated] | values[self._names.truncated]
            new = NewSteps(steps["env"], ends, *([values[x] for x in each] for each in names))
            for each, handles in zip(names, self.frames.write(new), strict=True):
                values |= dict.fromkeys(each, handles)
        # The padding repeats a real step, whose values are known to be valid.
        source, mask = np.zeros(shape, int), np.zeros(shape, bool)
        source[time_, column], mask[time_, column] = np.arange(len(steps)), True
        priority = steps["priority"][source] if steps["has_priority"][0] else None
        cut = steps["cut"][source] if steps["cut"].any() else None
        return _WaitingSteps([leaf[source] for leaf in values.values()], mask, priority, cut, envs)

    def flush(self) -> None:
        if self._block is not None:
            self._leaves, *_ = self._run_in_place(self._leaves, self._block, *[None] * 5)
            self._block = None


def has_handles(spec: Transition, directory: object) -> bool:
    return directory is not None or arrays.size_of(spec.obs) > _SMALL_OBS_BYTES


def _write_and_read(
    structure: Any,
    leaves: Any,  # Flattening a buffer in each call would take longer than a small read.
    block: Any,
    stream: Any,
    key: Any,
    args: Any,
    function: Any,
    static: Any,
) -> tuple[Any, Any, Any]:
    buffer, result = jax.tree.unflatten(structure, leaves), None
    if block is not None:
        buffer = _with_block(buffer, jax.tree.map(jnp.asarray, block))
    if function is not None:
        stream, drawn = jax.random.split(jax.random.wrap_key_data(stream))
        stream = jax.random.key_data(stream)
        result = Packed.of(function(buffer, drawn if key is None else key, *static, *args))
    return None if block is None else jax.tree.leaves(buffer), stream, result


@functools.lru_cache(64)
def _programs(structure: Any) -> list[Callable[..., Any]]:
    """Returns `_write_and_read`, compiled without and with donation."""
    run = functools.partial(_write_and_read, structure)
    return [jax.jit(run, static_argnums=(5, 6), donate_argnums=x) for x in ((), 0)]


def _program_of_its_own(structure: Any, function: Any, static: Any) -> Callable[..., Any]:
    return jax.jit(lambda *args: _write_and_read(structure, *(*args, function, static)))


def _with_block(buffer: Buffer, block: _WaitingSteps) -> Buffer:
    specs, structure = jax.tree.flatten(buffer._spec)
    typed = [
        keys_from_data(leaf, spec.dtype) if scalars.is_key(spec.dtype) else leaf
        for leaf, spec in zip(block.leaves, specs, strict=True)
    ]
    written: PyTree = jax.tree.unflatten(structure, typed), block.mask, block.priority, block.cut
    if buffer.num_envs is None:
        written = jax.tree.map(lambda leaf: leaf[:, 0], written)
    if block.envs is None:
        return append(buffer, *written)
    return _append_to_some(buffer, block.envs, *written)


class _SomeColumns(Columns):
    envs: jax.Array

    def address(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        return super().address(self.envs[env], slot)


class _SomeTree(SumTree):
    envs: jax.Array

    def set(self, at: Slots, values: jax.Array, distinct: bool = False) -> Self:
        return super().set(at._replace(env=self.envs[at.envs]), values, distinct)


def _append_to_some(buffer: Buffer, envs: jax.Array, *steps: Any) -> Buffer:
    """Does what `append` does, for steps whose axis 1 has the different environments `envs`.

    The write sees a buffer of those environments alone, which shares the large arrays of the whole.
    """

    def is_shared(part: Any) -> bool:
        return isinstance(part, Columns | SumTree)

    def narrow(part: Any) -> Any:
        if not is_shared(part):
            return part[envs]
        return (_SomeColumns if isinstance(part, Columns) else _SomeTree)(**vars(part), envs=envs)

    def widen(whole: Any, part: Any) -> Any:
        if not is_shared(whole):
            return whole.at[envs].set(part, unique_indices=True)
        return type(whole)(**{name: getattr(part, name) for name in vars(whole)})

    some = jax.tree.map(narrow, buffer, is_leaf=is_shared)
    if (priorities := buffer._priorities) is not None:
        largest = jnp.full(envs.shape, priorities.largest.max())
        some = some.replace(_priorities=some._priorities.replace(largest=largest))
    parts = jax.tree.leaves(append(some, *steps), is_leaf=is_shared)
    wholes, structure = jax.tree.flatten(buffer, is_leaf=is_shared)
    return jax.tree.unflatten(structure, [*map(widen, wholes, parts)])
