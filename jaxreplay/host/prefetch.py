"""Prepares batches in a background thread, so that a learner does not wait for them."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.dtypes import canonicalize_dtype

from jaxreplay.aliases import Device, PyTree
from jaxreplay.checkpoints.background import with_x64_setting
from jaxreplay.checks import scalars
from jaxreplay.core.sequences import PER_SEQUENCE
from jaxreplay.records import ItemSequence, Sequence

# Python cannot interrupt a call in another thread. A call that is waiting for data may never
# return, so leaving the `with` block waits for it no longer than this.
_SECONDS_TO_FINISH = 5.0
# On Windows, Ctrl-C does not end a wait for a queue, so the consumer waits in short intervals.
_SECONDS_PER_WAIT = 0.1


def prefetch(
    function: Callable[[], PyTree], *, device: Device | None = None, depth: int = 2
) -> AbstractContextManager[Iterator[PyTree]]:
    """Calls `function` repeatedly in a background thread, and moves its results to a device.

    Use it in a `with` statement, which gives an iterator over the results, in order. The next
    batches are then sampled and copied while the learner trains on the current one. A batch is
    sampled up to `depth` steps before you use it, so it does not reflect the newest transitions and
    priorities.

    If `function` raises an error, the iterator first yields the earlier results, and then raises
    that error. `StopIteration` simply ends the iterator.

    Leaving the `with` block ends the thread, and discards the results that you have not taken. A
    call of `function` that is still running gets five seconds to return. After that your program
    goes on, and the thread ends as soon as the call returns. If the call may be waiting for a
    `RateLimit`, close the `Replay` at the end of the block, which ends that wait at once.

    Args:
        function: A function without arguments that returns a pytree of arrays, such as
            `lambda: replay.sample(256)`. It must not later overwrite a NumPy array that it has
            returned, because JAX on a CPU may use that array without copying it.
        device: The `jax.Device` or the sharding to put every array on. By default, this is JAX's
            default device. A `NamedSharding` divides the batch axis, which is the second axis
            in a `Sequence` and the first in anything else.
        depth: The largest number of results to prepare in advance.

    Returns:
        A context manager, whose value is an iterator over the results as JAX arrays.

    Example:
        >>> ring = jrp.extend(jrp.init_ring(0, capacity=8), jnp.arange(8))
        >>> keys = iter(jax.random.split(jax.random.key(0), 3))
        >>> with jrp.host.prefetch(lambda: jrp.sample(ring, next(keys), 4)) as batches:
        ...     print([batch.data.shape for batch in batches])
        [(4,), (4,), (4,)]
    """
    if not callable(function):
        raise TypeError(
            f"function must be a function without arguments, such as lambda: replay.sample(256), "
            f"got {type(function).__name__}. For an iterator, pass lambda: next(iterator)."
        )
    if device is None:
        # `jax.default_device` applies only to the thread that sets it, so look it up here.
        [device] = jax.device_put(0).devices()
    if not isinstance(device, jax.Device | jax.sharding.Sharding):
        raise TypeError(
            f"device must be a jax.Device, such as jax.devices()[0], or a sharding, got {device!r}."
        )
    prefetcher = _Prefetcher(function, device, scalars.whole_number("depth", depth))
    return prefetcher._running()


class _Prefetcher:
    """An iterator over the results that its thread puts in a queue."""

    def __init__(self, function: Callable[[], PyTree], device: Device, depth: int) -> None:
        self._function, self._device = function, device
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # The thread takes a permit before each call, and the consumer returns one with each result.
        # A bounded queue would not do, because it lets the thread prepare one result too many.
        self._permits = threading.Semaphore(depth)
        self._stopped = self._exhausted = False

    def __iter__(self) -> _Prefetcher:
        return self

    def __next__(self) -> PyTree:
        while not self._exhausted:
            if self._stopped:
                raise RuntimeError(
                    "This prefetch has ended. Take its results inside the `with` block."
                )
            try:
                result, error = self._results.get(timeout=_SECONDS_PER_WAIT)
            except queue.Empty:
                continue
            if error is not None:
                self._exhausted = True
                raise error
            self._permits.release()
            return result
        raise StopIteration

    @contextlib.contextmanager
    def _running(self) -> Iterator[_Prefetcher]:
        work = with_x64_setting(self._work)
        thread = threading.Thread(target=work, name="jaxreplay-prefetch", daemon=True)
        thread.start()
        try:
            yield self
        finally:
            self._stopped = True
            self._permits.release()
            thread.join(_SECONDS_TO_FINISH)
            self._results = queue.SimpleQueue()  # frees the device memory of the unused results

    def _work(self) -> None:
        results = self._results
        try:
            while self._permits.acquire() and not self._stopped:
                # Waiting here makes an error in JAX's asynchronous work surface in this thread.
                moved = jax.block_until_ready(_moved(self._function(), self._device))
                results.put((moved, None))
                del moved  # otherwise this thread would keep a used batch in memory
        except BaseException as error:  # even SystemExit, or the consumer would wait forever
            results.put((None, error))


def _moved(result: PyTree, device: Device) -> PyTree:
    """Puts `result` on `device`. A sharding divides the batch axis, also that of sequences."""
    for path, leaf in jax.tree_util.tree_leaves_with_path(result):
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "iu":
            stored = canonicalize_dtype(leaf.dtype)
            if stored != leaf.dtype and (leaf.astype(stored) != leaf).any():
                raise ValueError(
                    f"result{jax.tree_util.keystr(path)} has values that do not fit in {stored}, "
                    f"to which JAX would convert it. Convert it yourself, or set jax_enable_x64."
                )
    if not isinstance(device, jax.sharding.NamedSharding):
        return jax.device_put(result, device)

    # A sharding that leaves the first axis whole already allows for the time axis of sequences.
    spec = tuple(device.spec)
    batch = spec[1:] if spec[:1] == (None,) else spec

    def sharding(leaf: Any, spec: Any) -> jax.sharding.NamedSharding:
        return jax.sharding.NamedSharding(
            device.mesh, jax.sharding.PartitionSpec(*spec[: np.ndim(leaf)])
        )

    def is_sequence(node: Any) -> bool:
        return isinstance(node, Sequence | ItemSequence)

    def shardings(node: Any) -> Any:
        if not is_sequence(node):
            return sharding(node, spec)
        own = {
            x: jax.tree.map(lambda y: sharding(y, batch), getattr(node, x)) for x in PER_SEQUENCE
        }
        return jax.tree.map(lambda leaf: sharding(leaf, (None, *batch)), node).replace(**own)

    return jax.device_put(result, jax.tree.map(shardings, result, is_leaf=is_sequence))
