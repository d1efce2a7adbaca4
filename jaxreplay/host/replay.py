"""`Replay`, a mutable buffer in host memory or on disk that any thread may use."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypedDict, TypeVar

import jax
import numpy as np
from typing_extensions import Self, Unpack

from jaxreplay.aliases import ArrayLike, BatchSize, Integer, Key, Scalar
from jaxreplay.checks import scalars
from jaxreplay.datasets.load import load_arrays
from jaxreplay.datasets.sources import Data
from jaxreplay.host import saving
from jaxreplay.host.contents import Contents
from jaxreplay.host.filling import DatasetOptions, load_episodes_through_disk, split_options
from jaxreplay.host.rate_limit import Balance, RateLimit, check_rate_limit
from jaxreplay.host.steps import StepReader, Steps
from jaxreplay.host.transfers import on_cpu, to_host
from jaxreplay.host.turns import Turns
from jaxreplay.io.signals import uninterrupted
from jaxreplay.operations import queries, updating
from jaxreplay.operations.sample import sample
from jaxreplay.operations.sample_sequences import sample_sequences
from jaxreplay.operations.staging import Staged
from jaxreplay.options import FrameStack, Prioritized, Starts
from jaxreplay.records import Batch, Draw, Index, Sequence, Stats, Transition
from jaxreplay.runtime.jitting import jit
from jaxreplay.storage import Buffer, Split

Sampled = TypeVar("Sampled", Batch, Sequence)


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
        self._key = on_cpu(jax.random.key(scalars.whole_number("seed", seed, minimum=0)))
        options = {"num_envs": num_envs, "priority": priority, "starts": starts}
        self._contents = contents = Contents(
            example, capacity, directory, frame_stack, min_episode_length, **options
        )
        self.capacity, self.num_envs = contents.buffer.capacity, contents.buffer.num_envs
        self._reader, self._turns = StepReader(contents.spec, self.num_envs), Turns()
        self._limit_rate(rate_limit)

    @classmethod
    def from_episodes(
        cls,
        episodes: Iterable[Data],
        *,
        directory: str | os.PathLike[str] | None = None,
        **options: Unpack[DatasetOptions],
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
        **options: Unpack[DatasetOptions],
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
        seed: int = 0,
    ) -> Self:
        """Returns a new `Replay` with the contents and options of a saved `Replay` or buffer.

        The checkpoint is read a few megabytes at a time, so with a `directory` it may be larger
        than RAM.

        Args:
            path: The folder or URL that `Replay.save` or `jaxreplay.save` wrote to.
            like: The saved object's example transition, or a buffer with that example. You need it
                only if the data contains pytree classes of your own, such as a `NamedTuple`.
            directory: A new or empty folder for the observations, or None to keep them in RAM.
            rate_limit: A `RateLimit`. The loaded transitions count towards its `min_size`, and the
                ratio holds for what is added and sampled from now on.
            seed: The seed of the random keys that sampling uses.

        Returns:
            A `Replay`, in which an `Index` that was sampled before the save is still valid.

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
        seed = scalars.whole_number("seed", seed, minimum=0)
        directory = None if directory is None else os.fspath(directory)

        def make(example: Transition, **options: Any) -> tuple[Self, Contents]:
            replay = cls(example, directory=directory, seed=seed, **options)
            return replay, replay._contents

        replay = saving.load(path, like, make)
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
        rejects its input or times out adds nothing.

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
        steps = self._reader.read(self._contents.buffer, transition, envs, mask, priority, False)
        self._write(steps, 1, timeout)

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
        if isinstance(transitions, Staged):
            transitions, mask = transitions.unpack(self._reader.check_envs(envs)[1], mask)
        steps = self._reader.read(self._contents.buffer, transitions, envs, mask, priority, True)
        self._write(steps, self._contents.block_length, timeout)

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

        Only a rate limit makes this call wait. If there is nothing to sample, the batch is all
        zeros, with `valid=False` and `weight=0`.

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
            TimeoutError: If the call has waited for `timeout` seconds.
            Closed: If this `Replay` is closed before or during the wait.

        Example:
            >>> step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
            >>> replay = jrp.host.Replay(step, 8)
            >>> replay.add(step)
            >>> replay.sample(2, gamma=0.5).discount.tolist()
            [0.5, 0.5]
        """

        def read(buffer: Buffer, key: Key) -> Batch:
            horizon: Any = {"n_step": n_step, "max_n_step": max_n_step, "gamma": gamma}
            return sample(buffer, key, batch_size, **horizon, **options)

        return self._sample(read, batch_size, key, timeout)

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

        def read(buffer: Buffer, key: Key) -> Sequence:
            window: Any = {"burn_in": burn_in, "cross_episodes": cross_episodes}
            return sample_sequences(buffer, key, batch_size, length, **window, **options)

        return self._sample(read, batch_size, key, timeout)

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
        # Wait for the accelerator to compute the priorities before taking the lock, or the actors
        # would wait for it too.
        index, priority = to_host((index, priority))
        with self._turns.lock, uninterrupted():
            self._turns.check_open()
            buffer = updating.update_priorities(self._contents.buffer, index, priority, donate=True)
            self._contents.set_buffer(buffer)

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
        with self._turns.lock:
            return bool(queries.can_sample(self._contents.buffer, minimum, per_env=per_env))

    def stats(self) -> Stats:
        """Returns each environment's size, and counts of events such as overwritten transitions.

        Returns:
            The `Stats` that `jaxreplay.stats` describes, in NumPy arrays.

        Example:
            >>> replay = jrp.host.Replay(jrp.Transition(0, 0, 0.0, False, False, 0), 8, num_envs=2)
            >>> replay.stats().sizes.tolist()
            [0, 0]
        """
        with self._turns.lock:
            return to_host(queries.stats(self._contents.buffer))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        wait: bool = True,
        metadata: dict[str, Any] | None = None,
    ) -> Future[None] | None:
        """Writes a checkpoint that both `Replay.load` and `jaxreplay.load` can read.

        The checkpoint has the contents at the time of the call. The observations are not copied to
        RAM first, so calls that add steps wait until the save is complete. Sampling and priority
        updates go on. As with `jaxreplay.save`, saving over an earlier checkpoint is atomic, and
        writes only what has changed.

        Args:
            path: The checkpoint's folder or URL, which must be outside the `Replay`'s `directory`.
            wait: If false, `save` returns at once, and a thread writes the checkpoint.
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
        return saving.save(path, self._contents, self._turns, wait, metadata)

    def close(self) -> None:
        """Frees the observations, deletes their files, and makes waiting calls raise `Closed`.

        Afterwards you can still call `len`, `stats` and `close`. To keep the data, call `save`
        first.

        Example:
            >>> jrp.host.Replay(jrp.Transition(0, 0, 0.0, False, False, 0), 8).close()
        """
        with self._turns.lock:
            self._turns.close()
            self._contents.close()

    def __len__(self) -> int:
        with self._turns.lock:
            return int(queries.size(self._contents.buffer))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = "closed" if self._turns.closed else f"in {self._contents.directory or 'RAM'}"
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

            def make(example: Transition, capacity: int, **settings: Any) -> _Destination:
                return _Destination(on_error.enter_context(cls(example, capacity, **settings)))

            replay = load(make, data, schema, filler).replay
            schema.warn(stacklevel=4)
            replay._limit_rate(rate_limit)
            on_error.pop_all()
        return replay

    def _limit_rate(self, limit: RateLimit | None) -> None:
        if limit is not None:
            self._turns.balance = Balance(limit, len(self))

    def _write(self, steps: Steps, block_length: int, timeout: float | None) -> None:
        count = int(steps.mask.sum())
        with self._turns.lock:
            self._turns.wait("add", count, timeout)
            with uninterrupted():
                self._contents.write(steps, block_length)
                self._turns.record("add", count)

    def _sample(
        self,
        read: Callable[[Buffer, Key], Sampled],
        batch_size: BatchSize,
        key: Key | None,
        timeout: float | None,
    ) -> Sampled:
        """Samples handles with `read`, and replaces them with their observations."""
        rows = math.prod(scalars.batch_shape(batch_size))
        with contextlib.ExitStack() as reading:
            with self._turns.lock:
                self._turns.wait("sample", rows, timeout)
                next_key, key = _split(self._key) if key is None else (self._key, key)
                observations = self._contents.observations
                batch = to_host(read(self._contents.buffer, key))
                # An actor may wait for the copy below while it holds the lock. A signal handler
                # that ran during the copy and saved this `Replay` would then wait forever.
                reading.enter_context(uninterrupted())
                reading.enter_context(observations.protected((batch.obs, batch.next_obs)))
                self._key = next_key
                self._turns.record("sample", rows)
            # Copying the observations takes most of the time, so other threads run meanwhile.
            return batch.replace(
                obs=observations.read(batch.obs, batch.valid.ndim),
                next_obs=observations.read(batch.next_obs, batch.valid.ndim),
            )


class _Destination:
    """Lets a reader of datasets fill a new `Replay`."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay

    def write(self, steps: Transition, mask: np.ndarray, cut: np.ndarray) -> None:
        reader, contents = self.replay._reader, self.replay._contents
        checked = reader.read(contents.buffer, steps, None, mask, None, True)
        contents.write(checked._replace(cut=cut[:, None]), contents.block_length)

    def __len__(self) -> int:
        return len(self.replay)


@jit()
def _split(key: Key) -> tuple[Key, Key]:
    first, second = jax.random.split(key)
    return first, second
