"""`Replay`, a mutable buffer in host memory or on disk that any thread may use."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from typing import Any, TypedDict, TypeVar

import numpy as np
from typing_extensions import Self, Unpack

from jaxreplay.aliases import ArrayLike, BatchSize, Integer, Key, PyTree, Scalar, Shape
from jaxreplay.checks import scalars
from jaxreplay.core.sample import check_sample, check_sequences, compiled_sample
from jaxreplay.core.samplers import Request, draw_requested
from jaxreplay.core.sequences import read_sequences
from jaxreplay.core.size import can_sample, size, stats
from jaxreplay.core.split import Split
from jaxreplay.core.staging import Staged
from jaxreplay.core.update import update_extras, update_priorities, update_rewards
from jaxreplay.datasets.load import load_arrays
from jaxreplay.datasets.sources import Data
from jaxreplay.host import placeholders, saving
from jaxreplay.host.contents import Contents, NothingToSampleError
from jaxreplay.host.from_dataset import ReaderOptions, load_episodes_through_disk, split_options
from jaxreplay.host.incoming import StepReader, Steps
from jaxreplay.host.rate_limit import Balance, RateLimit, check_rate_limit
from jaxreplay.host.transfers import to_host
from jaxreplay.host.worker import WAITING_BYTES, Worker, check_not_tracing
from jaxreplay.options import FrameStack, Prioritized, Starts
from jaxreplay.records import Batch, Draw, Index, Sequence, Stats, Transition
from jaxreplay.storage.store import Buffer

Result = TypeVar("Result")


class DrawOptions(TypedDict, total=False):
    """The keyword arguments that say how `sample` and `sample_sequences` choose transitions."""

    beta: Scalar
    uniform: bool
    normalize: bool
    per_env: bool
    newest: Integer | None
    split: Split | None


class Replay:
    """A replay buffer that lives in RAM or on disk, and that any thread may use.

    Use a `Replay` if your observations do not fit on the accelerator, or if actors collect steps in
    threads while a learner trains. It returns the same data as a buffer from `init`, in NumPy
    arrays. Unlike that buffer it is mutable, and you call it from Python and not inside `jit`.

    A `Replay` is a context manager, which closes when the `with` block ends. `len(replay)` is the
    number of stored transitions.

    Args:
        example: One transition without a batch axis, which fixes the shapes and dtypes.
        capacity: The total number of transitions in all environments. See `init`.
        directory: A new or empty folder. The observations are then kept there in memory-mapped
            files, which `close` deletes. With None they are kept in RAM, as all other fields are.
        rate_limit: A `RateLimit`, which fixes how much is sampled for each added transition.
        seed: The seed of the random keys that sampling uses.
        num_envs: The total number of environments of all actors. None means one environment, and
            transitions that have no environment axis.
        frame_stack: A `FrameStack`. You then add single frames, and sample stacks of frames.
        priority: A `Prioritized`, for prioritized replay.
        min_episode_length: The shortest episode length to reserve space for. See `init`.
        starts: A `Starts`, which restricts sampling to certain steps.

    Attributes:
        capacity: The maximum number of transitions, rounded up to a multiple of `num_envs`.
        num_envs: The number of environments, or None.

    Raises:
        FileExistsError: If `directory` contains other files, or another `Replay` is using it.
        OSError: If the disk has too little space for `capacity`.

    Example:
        >>> step = jrp.Transition(jnp.zeros(3), 0, 1.0, False, False, jnp.ones(3))
        >>> with jrp.host.Replay(step, 1000, num_envs=4) as replay:
        ...     replay.add(step, envs=2)
        ...     len(replay), replay.sample(32).obs.shape
        (1, (32, 3))
    """

    def __init__(
        self,
        example: Transition,
        capacity: int,
        *,
        directory: str | os.PathLike[str] | None = None,
        rate_limit: RateLimit | None = None,
        seed: int = 0,
        num_envs: int | None = None,
        frame_stack: FrameStack | None = None,
        priority: Prioritized | None = None,
        min_episode_length: int | None = None,
        starts: Starts | None = None,
    ) -> None:
        rate_limit = check_rate_limit(rate_limit)
        seed = scalars.whole_number("seed", seed, minimum=0)
        options = {"num_envs": num_envs, "priority": priority, "starts": starts}
        self._contents = contents = Contents(
            example, capacity, directory, frame_stack, min_episode_length, seed, **options
        )
        self.capacity, self.num_envs = contents.shapes.capacity, contents.shapes.num_envs
        self._reader, self._worker = StepReader(contents.spec, contents.shapes), Worker(contents)
        self._source = contents.frames and placeholders.FrameSource(contents.frames)
        # An `atexit` handler may still save, so the worker does not stop when Python exits.
        weakref.finalize(self, self._worker.stop).atexit = False
        self._limit_rate(rate_limit)

    @classmethod
    def from_episodes(
        cls,
        episodes: Iterable[Data],
        *,
        directory: str | os.PathLike[str] | None = None,
        **options: Unpack[ReaderOptions],
    ) -> Self:
        """Returns a new `Replay` filled from an iterable of episodes, which may not fit in RAM.

        The episodes are read as `jaxreplay.datasets.from_episodes` reads them, one at a time.
        Without a `capacity` they must be counted first. A list is then read twice, and any other
        iterable is copied to a temporary file on the disk of `directory`.

        Args:
            episodes: An iterable of dicts, DataFrames or file paths, one for each episode.
            directory: A new or empty folder for the observations, or None to keep them in RAM.
            **options: The options of `jaxreplay.datasets.from_episodes`, such as `capacity` or
                `progress`, and those of `Replay`, except for `num_envs`.

        Returns:
            A `Replay` with one environment.

        Example:
            >>> episode = {"observations": [0, 1, 2], "actions": [0, 1], "rewards": [0.0, 1.0]}
            >>> len(jrp.host.Replay.from_episodes([episode, episode], progress=False))
            4
        """
        load = functools.partial(load_episodes_through_disk, directory=directory)
        return cls._filled(load, episodes, directory, **options)

    @classmethod
    def from_arrays(
        cls,
        data: Data,
        *,
        directory: str | os.PathLike[str] | None = None,
        **options: Unpack[ReaderOptions],
    ) -> Self:
        """Returns a new `Replay` filled from flat arrays that contain one episode after another.

        The arrays are read as `jaxreplay.datasets.from_arrays` reads them. An HDF5 file or a dict
        of memory-mapped arrays is read in chunks, so it may be larger than RAM. An `.npz` file is
        loaded whole.

        Args:
            data: A dict or DataFrame of columns with shape `[N, ...]`, or the path of a file.
            directory: A new or empty folder for the observations, or None to keep them in RAM.
            **options: The options of `jaxreplay.datasets.from_arrays`, such as `capacity` or
                `progress`, and those of `Replay`, except for `num_envs`.

        Returns:
            A `Replay` with one environment.

        Example:
            >>> data = {"observations": [0, 1, 2], "actions": [0, 0, 0], "rewards": [0, 0, 1],
            ...         "terminals": [0, 0, 1]}
            >>> len(jrp.host.Replay.from_arrays(data, progress=False))
            3
        """
        return cls._filled(load_arrays, data, directory, **options)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        like: Transition | Buffer | None = None,
        *,
        directory: str | os.PathLike[str] | None = None,
        rate_limit: RateLimit | None = None,
        seed: int | None = None,
        capacity: int | None = None,
        min_episode_length: int | None = None,
    ) -> Self:
        """Returns a new `Replay` with the contents and options of a saved `Replay` or buffer.

        The checkpoint is read in parts, so with a `directory` it may be larger than RAM.

        Args:
            path: The folder or URL that `Replay.save` or `jaxreplay.save` wrote to.
            like: The saved object's example transition, or a buffer with that example. You need it
                only if the data contains pytree classes of your own, such as a `NamedTuple`.
            directory: A new or empty folder for the observations, or None to keep them in RAM.
            rate_limit: A `RateLimit`. The loaded transitions count towards its `min_size`, and the
                ratio holds for what is added and sampled from now on.
            seed: The seed of the random keys that sampling uses. By default, the saved
                `Replay`'s stream of keys goes on.
            capacity: Another capacity. The `Replay` then has the newest transitions that fit, as
                after `jaxreplay.resize`.
            min_episode_length: Another `min_episode_length`, as in `jaxreplay.resize`.

        Returns:
            A `Replay`. Unless you pass `capacity` or `min_episode_length`, an `Index` that was
            sampled before the save is still valid in it.

        Example:
            >>> import tempfile
            >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
            >>> with tempfile.TemporaryDirectory() as path:
            ...     jrp.save(path, jrp.add(jrp.init(step, 8), step))
            ...     jrp.host.Replay.load(path)
            Replay(1 of 8 transitions, in RAM)
        """
        # These checks come first, because an error during the reading is blamed on the checkpoint.
        rate_limit = check_rate_limit(rate_limit)
        first = 0 if seed is None else scalars.whole_number("seed", seed, minimum=0)
        sizes = {"capacity": capacity, "min_episode_length": min_episode_length}
        resized = {
            name: scalars.whole_number(name, x) for name, x in sizes.items() if x is not None
        }
        directory = None if directory is None else os.fspath(directory)

        def make(example: Transition, **options: Any) -> tuple[Self, Contents]:
            replay = cls(example, directory=directory, seed=first, **options)
            return replay, replay._contents

        replay = saving.load(path, like, directory, resized, seed is None, make)
        replay._limit_rate(rate_limit)
        return replay

    def add(
        self,
        transition: Transition,
        *,
        envs: ArrayLike | range | None = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copies one step from each of some environments into this `Replay`.

        The ends of episodes are handled as in `jaxreplay.add`. Give each actor thread its own
        environments, because the steps of one environment must arrive in order. A call that
        rejects its input or times out adds nothing. Steps enter the buffer in batches, but always
        before any later call could notice that they are missing.

        Args:
            transition: A `Transition` whose leaves have the shape `[len(envs), ...]`.
            envs: The numbers of the environments that the leading axis belongs to. The default is
                all environments. If you pass one integer, leave out that axis.
            mask: Booleans of shape `[len(envs)]`. Nothing is added where the entry is false.
            priority: The new transitions' priorities, of shape `[len(envs)]`. The default is the
                largest priority seen so far.
            timeout: The most seconds to wait for the rate limit or for a `save`. None means no
                limit.

        Raises:
            TimeoutError: If the call has waited for `timeout` seconds.
            Closed: If this `Replay` is closed before or during the wait.

        Example:
            >>> replay = jrp.host.Replay(jrp.Transition(0, 0, 0.0, False, False, 0), 99, num_envs=3)
            >>> zeros = [0, 0]
            >>> replay.add(jrp.Transition([1, 5], zeros, zeros, zeros, zeros, [2, 6]), envs=[0, 2])
            >>> replay.stats().sizes.tolist()
            [1, 0, 1]
        """
        check_not_tracing()
        steps = self._reader.read(transition, envs, mask, priority, False)
        self._worker.add(steps.records(self._contents.record), timeout)

    def extend(
        self,
        transitions: Transition | Staged,
        *,
        envs: ArrayLike | range | None = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copies many consecutive steps from each of some environments into this `Replay`.

        The result is the same as calling `add` for each step, but other threads see all of the
        steps or none of them.

        Args:
            transitions: A `Transition` whose leaves have the shape `[time, len(envs), ...]`, or the
                result of `Staging.take`.
            envs: The numbers of the environments that axis 1 belongs to. See `add`.
            mask: Booleans of shape `[time, len(envs)]`. Steps whose entry is false are not added.
            priority: The new transitions' priorities, of shape `[time, len(envs)]`.
            timeout: The most seconds to wait. See `add`.

        Example:
            >>> replay = jrp.host.Replay(jrp.Transition(0, 0, 0.0, False, False, 0), capacity=4)
            >>> t, zeros = jnp.arange(10), jnp.zeros(10, int)
            >>> replay.extend(jrp.Transition(t, zeros, zeros, zeros, zeros, t + 1))
            >>> sorted(set(replay.sample(100).obs.tolist()))
            [6, 7, 8, 9]
        """
        check_not_tracing()
        self._extend(self._reader.read(transitions, envs, mask, priority, True), timeout)

    def sample(
        self,
        batch_size: BatchSize,
        *,
        timeout: float | None = None,
        key: Key | None = None,
        n_step: Integer = 1,
        max_n_step: int | None = None,
        gamma: Scalar | None = None,
        **options: Unpack[DrawOptions],
    ) -> Batch:
        """Returns a random batch of transitions, sampled with replacement.

        Args:
            batch_size: The number of transitions, or the shape of the batch.
            timeout: The most seconds to wait for the rate limit. None means no limit.
            key: A PRNG key, with which the batch equals that of `jaxreplay.sample` on a CPU. By
                default each call uses a new key, made from the `Replay`'s seed.
            n_step: The number of steps to combine into each n-step transition.
            max_n_step: An upper bound on `n_step`, which lets `n_step` change without compiling.
            gamma: The discount factor, which is required to read more than one step.
            **options: `beta`, `uniform`, `normalize`, `per_env`, `newest` and `split`, as in
                `jaxreplay.sample`.

        Returns:
            A `Batch` of NumPy arrays with the shape `[batch_size, ...]`. They are copies, which
            later calls do not change.

        Raises:
            ValueError: If there is nothing to sample, and no rate limit to make the call wait.
            TimeoutError: If the call has waited for `timeout` seconds.
            Closed: If this `Replay` is closed before or during the wait.

        Example:
            >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
            >>> replay = jrp.host.Replay(step, 8)
            >>> replay.add(step)
            >>> replay.sample(2, gamma=0.5).discount.tolist()
            [0.5, 0.5]
        """
        shapes, request = self._contents.shapes, _request(options)
        shape, *args = check_sample(shapes, batch_size, request, n_step, max_n_step, gamma)
        return self._sample(compiled_sample, (shape,), args, key, timeout)

    def sample_sequences(
        self,
        batch_size: BatchSize,
        length: int | None = None,
        *,
        timeout: float | None = None,
        key: Key | None = None,
        burn_in: int | None = None,
        cross_episodes: bool | None = None,
        **options: Unpack[DrawOptions],
    ) -> Sequence:
        """Returns a random batch of sequences of consecutive steps, with time as the first axis.

        A rate limit counts a whole sequence as one sample. If the `Replay` has a `Starts`, then
        `length`, `burn_in` and `cross_episodes` default to the values given there.

        Args:
            batch_size: The number of sequences, or the shape of the batch.
            length: The number of steps from the drawn step on.
            timeout: The most seconds to wait for the rate limit. See `sample`.
            key: A PRNG key. See `sample`.
            burn_in: The number of steps before the drawn step.
            cross_episodes: Whether a sequence continues into other episodes.
            **options: `beta`, `uniform`, `normalize`, `per_env`, `newest` and `split`, as in
                `jaxreplay.sample_sequences`.

        Returns:
            A `Sequence` of NumPy arrays. Leaves that have a value for each step have the shape
            `[burn_in + length, batch_size, ...]`.

        Example:
            >>> example = jrp.Transition(0, 0, 0.0, False, False, 0)
            >>> replay = jrp.host.Replay(example, 8, starts=jrp.Starts(length=3))
            >>> t, zeros = jnp.arange(3), jnp.zeros(3, int)
            >>> replay.extend(jrp.Transition(t, zeros, zeros, zeros, zeros, t + 1))
            >>> replay.sample_sequences(2).obs.tolist()
            [[0, 0], [1, 1], [2, 2]]
        """
        shapes, shape = self._contents.shapes, scalars.batch_shape(batch_size)
        window = check_sequences(shapes, length, burn_in, cross_episodes, options.get("split"))
        request = _request(options).checked(shapes, shape)
        return self._sample(_sample_sequences, (shape, window), [request], key, timeout)

    def read(
        self,
        function: Callable[..., Result],
        *args: PyTree,
        count: int = 0,
        timeout: float | None = None,
    ) -> Result:
        """Returns `function(buffer, key, *args)`, for a buffer that has this `Replay`'s contents.

        This runs any sampler and any view, such as `draw`, `future`, `relabel` or `sequences`. The
        function sees one consistent state, and gets a new key in each call. It is compiled as by
        `jax.jit`, so define it once, and pass values that change as `args`.

        Only the observations in the function's result are read. A leaf of an observation that has
        1 KiB or more is therefore a placeholder inside the function. You can put it in another
        place in a pytree or drop it, and you can index, reshape, concatenate or select along its
        batch axes. Computing on it raises TypeError.

        Args:
            function: A pure function that returns a pytree of arrays.
            *args: Further arguments of `function`, which are pytrees of arrays or numbers.
            count: The number of rows that this call counts against a rate limit. Unless it is 0,
                the call waits or raises as `sample` does if there is nothing to sample.
            timeout: The most seconds to wait for the rate limit. See `sample`.

        Returns:
            The function's result, in NumPy arrays.

        Example:
            >>> def with_goals(buffer, key):
            ...     draw_key, goal_key = jax.random.split(key)
            ...     drawn = jrp.draw(buffer, draw_key, 32)
            ...     goals = jrp.transitions(buffer, jrp.future(buffer, goal_key, drawn)).next_obs
            ...     return jrp.transitions(buffer, drawn).obs, goals
            >>> image = jnp.zeros((64, 64), jnp.uint8)
            >>> step = jrp.Transition(image, 0, 0.0, True, False, image)
            >>> replay = jrp.host.Replay(step, 8)
            >>> replay.add(step)
            >>> [leaf.shape for leaf in replay.read(with_goals)]
            [(32, 64, 64), (32, 64, 64)]
        """
        check_not_tracing()
        if not (callable(function) and isinstance(function, Hashable)):
            raise TypeError(f"function must be a hashable function of (buffer, key): {function!r}.")
        contents, static = self._contents, (function, self._source)
        count = scalars.whole_number("count", count, minimum=0)

        def work() -> Result:
            self._worker.check_open()
            if count and not contents.can_sample():
                raise NothingToSampleError
            result = contents.read_alone(placeholders.run, static, args)
            return placeholders.resolved(result, contents.frames)

        return self._worker.call(work, "sample" if count else None, count, timeout)

    def update_priorities(self, index: Draw | Index, priority: ArrayLike) -> None:
        """Sets the priorities of stored transitions, typically to their latest TD errors.

        A transition that an actor has overwritten since it was sampled is ignored.

        Args:
            index: The transitions to update, such as `batch.index`.
            priority: The new priorities, with the shape `index.shape`. Their absolute values are
                used.

        Example:
            >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 0.0)
            >>> replay = jrp.host.Replay(step, 8, priority=jrp.Prioritized(1.0, epsilon=0.0))
            >>> replay.add(step)
            >>> replay.add(step)
            >>> replay.update_priorities(replay.sample(1).index, [3.0])
            >>> sorted(replay.sample(4).probability.tolist())
            [0.25, 0.75, 0.75, 0.75]
        """
        self._update(update_priorities, index, priority)

    def update_extras(self, index: Draw | Index, extras: PyTree) -> None:
        """Overwrites the `extras` of stored transitions, for example to refresh latent states.

        A transition that an actor has overwritten since it was sampled is ignored.

        Args:
            index: The transitions to update, such as `sequence.index`.
            extras: The new values, with leaves of shape `[*index.shape, ...]`. A leaf that you
                leave out keeps its value, as in `jaxreplay.update_extras`.

        Example:
            >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 0.0, extras={"latent": 0.0})
            >>> replay = jrp.host.Replay(step, 8)
            >>> replay.add(step)
            >>> replay.update_extras(replay.sample(1).index, {"latent": [0.5]})
            >>> replay.sample(1).extras["latent"].tolist()
            [0.5]
        """
        self._update(update_extras, index, extras)

    def update_rewards(self, index: Draw | Index, reward: ArrayLike) -> None:
        """Overwrites the rewards of stored steps, for example with those of a reward model.

        A transition that an actor has overwritten since it was sampled is ignored.

        Args:
            index: The steps to update, such as `batch.index`.
            reward: The new reward of each single step, with the shape `[*index.shape, ...]`.

        Example:
            >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 0.0)
            >>> replay = jrp.host.Replay(step, 8)
            >>> replay.add(step)
            >>> replay.update_rewards(replay.sample(1).index, [3.0])
            >>> replay.sample(1).reward.tolist()
            [3.0]
        """
        self._update(update_rewards, index, reward)

    def can_sample(self, minimum: int = 1, *, per_env: bool = False) -> bool:
        """Returns whether enough transitions are stored to start sampling.

        Unlike `len(replay) >= minimum`, this also checks that at least one transition can be drawn,
        which a `Starts` or priorities of 0 may prevent. The rate limit plays no part in the result.

        Args:
            minimum: The number of stored transitions to require.
            per_env: Whether every environment must have that many by itself.

        Returns:
            A Python bool.

        Example:
            >>> jrp.host.Replay(jrp.Transition(0, 0, 0.0, False, False, 0), 8).can_sample()
            False
        """
        return bool(self._query(can_sample, minimum, per_env=per_env))

    def stats(self) -> Stats:
        """Returns each environment's size, and counts of events such as overwritten transitions.

        Returns:
            The `Stats` that `jaxreplay.stats` describes, in NumPy arrays.

        Example:
            >>> replay = jrp.host.Replay(jrp.Transition(0, 0, 0.0, False, False, 0), 8, num_envs=2)
            >>> replay.stats().sizes.tolist()
            [0, 0]
        """
        return self._query(stats)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        wait: bool = True,
        metadata: dict[str, Any] | None = None,
    ) -> Future[None] | None:
        """Writes a checkpoint that both `Replay.load` and `jaxreplay.load` can read.

        The checkpoint has the contents and the random stream at the time of the call. Large
        observations are not copied first, so a call that adds steps waits if it would overwrite one
        that is not yet saved. The oldest are saved first. As with `jaxreplay.save`, saving over an
        earlier checkpoint is atomic, and writes only what has changed.

        Args:
            path: The checkpoint's folder or URL, which must be outside the `Replay`'s `directory`.
            wait: If false, `save` returns at once, and a thread writes the checkpoint. If a save
                to `path` is still waiting for its turn, this one takes its place.
            metadata: A dict of JSON values, which `jaxreplay.load_metadata` reads.

        Returns:
            None, or with `wait=False` a `concurrent.futures.Future`. Its `result()` waits for the
            save, and raises the save's error if there was one.

        Example:
            >>> import tempfile
            >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
            >>> with tempfile.TemporaryDirectory() as path, jrp.host.Replay(step, 8) as replay:
            ...     replay.add(step)
            ...     replay.save(path)
            ...     int(jrp.size(jrp.load(path)))
            1
        """
        return saving.save(path, self._worker, wait, metadata)

    def close(self) -> None:
        """Frees the observations, deletes their files, and makes waiting calls raise `Closed`.

        Afterwards you can still call `len`, `stats` and `close`. To keep the data, call `save`
        first.

        Example:
            >>> jrp.host.Replay(jrp.Transition(0, 0, 0.0, False, False, 0), 8).close()
        """
        if not sys.is_finalizing():
            self._worker.call(self._worker.close)

    def __len__(self) -> int:
        return int(self._query(size))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = "closed" if self._worker.closed else f"in {self._contents.directory or 'RAM'}"
        return f"Replay({len(self):,} of {self.capacity:,} transitions, {place})"

    def __reduce__(self) -> Any:
        raise TypeError(
            "A Replay cannot be copied or sent to another process. Share it between threads, or "
            "use save and Replay.load."
        )

    @classmethod
    def _filled(cls, load: Callable[..., Any], data: Any, directory: Any, **options: Any) -> Self:
        """Returns the `Replay` that `load` creates and fills with `data`."""
        # The rate limit begins after the filling, which it would otherwise stop.
        rate_limit = check_rate_limit(options.pop("rate_limit", None))
        schema, filler = split_options(directory=directory, **options)
        with contextlib.ExitStack() as on_error:

            def make(example: Transition, capacity: int, **settings: Any) -> _ReplayDestination:
                return _ReplayDestination(
                    on_error.enter_context(cls(example, capacity, **settings))
                )

            replay = load(make, data, schema, filler).replay
            schema.warn(stacklevel=4)
            replay._limit_rate(rate_limit)
            on_error.pop_all()
        return replay

    def _limit_rate(self, limit: RateLimit | None) -> None:
        if limit is not None:
            self._worker.balance = Balance(limit, len(self))

    def _extend(self, steps: Steps, timeout: float | None = None) -> None:
        contents, worker = self._contents, self._worker
        length = max(
            WAITING_BYTES // (math.prod(steps.shape[1:]) * contents.record.itemsize or 1), 1
        )
        if steps.shape[0] <= length:
            return worker.add(steps.records(contents.record), timeout)

        def work() -> None:
            worker.write_steps()
            for chunk in steps.chunks(length):
                contents.write(chunk.records(contents.record))

        envs = np.broadcast_to(steps.envs, steps.shape)
        envs = envs.ravel() if steps.mask is None else envs[steps.mask]
        return worker.call(work, "add", len(envs), timeout, envs)

    def _sample(self, function: Any, static: Any, args: Any, key: Any, timeout: Any) -> Any:
        check_not_tracing()
        contents, key = self._contents, None if key is None else scalars.prng_key(key)

        def work() -> Any:
            stream, batch = contents.key, contents.read(function, static, args, key)
            if not batch.valid.any():
                contents.key = stream  # The batches must not depend on how often a call was tried.
                raise NothingToSampleError
            if not (frames := contents.frames):
                return batch
            return batch.replace(obs=frames.read(batch.obs), next_obs=frames.read(batch.next_obs))

        return self._worker.call(work, "sample", math.prod(static[0]), timeout)

    def _update(self, update: Callable[..., Buffer], *args: PyTree) -> None:
        check_not_tracing()
        # The caller waits for an accelerator to compute the values, so that the worker need not.
        contents, worker, args = self._contents, self._worker, to_host(args)

        def work() -> None:
            worker.check_open()
            contents.buffer = update(contents.buffer, *args, donate=True)

        worker.call(work)

    def _query(self, query: Callable[..., Result], *args: Any, **options: Any) -> Result:
        check_not_tracing()
        contents = self._contents
        return self._worker.call(lambda: to_host(query(contents.buffer, *args, **options)))

    def _inspect(self, function: Callable[[Buffer], Result]) -> Result:
        def inspect(buffer: Buffer) -> Result:
            self._worker.check_open()
            return function(
                placeholders.with_source(buffer, self._source) if self._source else buffer
            )

        return self._query(inspect)


class _ReplayDestination:
    """Lets a reader of datasets fill a new `Replay`."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay

    def write(self, steps: Transition, mask: np.ndarray, cut: np.ndarray) -> None:
        self.replay._extend(
            self.replay._reader.read(steps, None, mask, None, True)._replace(cut=cut)
        )

    def __len__(self) -> int:
        return len(self.replay)


def _request(options: DrawOptions) -> Request:
    return Request(**options, axis_name=None)


def _sample_sequences(
    buffer: Buffer, key: Key, shape: Shape, window: tuple[int, int, bool], request: Request
) -> Sequence:
    return read_sequences(buffer, draw_requested(buffer, key, shape, request), *window)
