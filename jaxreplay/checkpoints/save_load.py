"""`save` and `load`, for buffers, rings, pools, normalizers and the flashbax drop-in's states."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import traceback
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, Literal, overload

import jax

from jaxreplay.aliases import Device, FlashbaxState, ReplayLike
from jaxreplay.checkpoints import backends, background, manifest, processes
from jaxreplay.checkpoints.arguments import (
    Json,
    Saved,
    allocate,
    check_matches_like,
    count_streams,
    decode_spec,
    describe,
    sharding_of,
    spec_of,
)
from jaxreplay.checkpoints.backends import Backend, DataFolder
from jaxreplay.checkpoints.incremental import write_arrays
from jaxreplay.checkpoints.processes import Team
from jaxreplay.checkpoints.tables import (
    DISAGREES,
    collect_groups,
    fill,
    group_of,
    read_tables,
    write_group,
)
from jaxreplay.checks import scalars
from jaxreplay.core.validate import is_flashbax_state
from jaxreplay.storage.store import Store, check_not_donated
from jaxreplay.xla.sharding import as_device

_LOG = logging.getLogger("jaxreplay")


@overload
def save(
    path: str | os.PathLike[str],
    buffer: Saved | FlashbaxState,
    *,
    wait: Literal[False],
    metadata: dict[str, Any] | None = None,
) -> Future[None]: ...


@overload
def save(
    path: str | os.PathLike[str],
    buffer: Saved | FlashbaxState,
    *,
    wait: bool = True,
    metadata: dict[str, Any] | None = None,
) -> Future[None] | None: ...


def save(
    path: str | os.PathLike[str],
    buffer: Saved | FlashbaxState,
    *,
    wait: bool = True,
    metadata: dict[str, Any] | None = None,
) -> Future[None] | None:
    """Writes a buffer, ring, pool or normalizer to a checkpoint that `load` can read.

    Saving over an earlier checkpoint writes only the data that has changed. If the process dies or
    the disk fills during the save, either the old or the new checkpoint is still complete. If
    another process is saving to the same folder, this save waits until that one has finished. If
    two processes save to the same cloud bucket at once, the slower one raises `OSError` instead.

    If the buffer is sharded over several processes, every process must call `save` with the same
    path, in a bucket or on a file system that all of the processes share.

    Args:
        path: The checkpoint's folder, which is created if it does not exist. It may also be a
            string that starts with `gs://`, `s3://` or `file://`. The first two name a cloud
            bucket, and need the `buckets` extra.
        buffer: A `Buffer`, `Ring`, `Pool` or `Normalizer`, which may have been made under `vmap`.
            It may also be a buffer state of flashbax, or of the drop-in for flashbax.
        wait: If true, `save` returns when the checkpoint is complete, and needs no second copy of
            the buffer. If false, `save` copies the buffer to the host's memory and returns, and a
            thread writes the copy. You may then change or donate the buffer at once.
        metadata: A dict of JSON values, such as the step counter, which `load_metadata` reads. The
            dict and the buffer are replaced together, so they always come from the same call.

    Returns:
        None, or with `wait=False` a `concurrent.futures.Future`. Its `result()` waits for the save,
        and raises the save's error if there was one. Such an error is also logged.

    Raises:
        FileExistsError: `path` is a file, a folder that is neither empty nor a checkpoint, or a
            checkpoint of a later release.
        OSError: The files could not be written, for example because the disk is full.
        TypeError: `save` was called inside `jit`, `scan` or `vmap`, or `metadata` is not JSON.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as path:
        ...     jrp.save(path, jrp.add(jrp.init_ring(0, capacity=4), 7))
        ...     jrp.peek(jrp.load(path)).data.tolist()
        [7, 0, 0, 0]
    """
    if isinstance(buffer, ReplayLike):
        raise TypeError("To save a Replay, call its own method, as in replay.save(path).")
    backend, description = backends.resolve(path), _describe("buffer", buffer)
    wait = scalars.switch("wait", wait)
    if any(map(scalars.is_traced, jax.tree.leaves(buffer))):
        raise TypeError(
            "save writes files, so it cannot run under jit, scan or vmap. Return the buffer from "
            "the transformed function, and save it afterwards."
        )
    description["metadata"] = manifest.checked_metadata(metadata)
    if isinstance(buffer, Store):
        check_not_donated(buffer)
    multiprocess = processes.spans_processes(buffer)
    if isinstance(buffer, Saved):
        local = {envs.start: x for envs, x in processes.local_pieces(buffer, with_replicas=False)}
    elif multiprocess:
        raise ValueError(
            "save cannot write a flashbax state that is sharded over several processes. Save the "
            "state with Orbax instead."
        )
    else:
        local = _flashbax_states().arrays_of(buffer)
    if not wait:
        if multiprocess:
            # The processes could disagree on which saves to skip, so a save waits for its turn.
            background.wait_for(str(backend), at_most=1)
        local = background.copy_to_host(local)
    # The groups are made one by one, in the thread that writes them.
    groups = map(group_of, local.values(), local) if isinstance(buffer, Saved) else local
    write = functools.partial(write_checkpoint, backend, description, groups, Team(multiprocess))
    job = background.Save(background.with_x64_setting(write), skippable=not (wait or multiprocess))
    if not wait:
        return background.submit(str(backend), job)
    background.complete(job, lambda: background.submit(str(backend), job))
    return None


def load(
    path: str | os.PathLike[str],
    like: Saved | FlashbaxState | None = None,
    *,
    device: Device | None = None,
) -> Any:
    """Reads a checkpoint that `save` wrote, and returns the object that was saved.

    A loaded buffer behaves exactly as the saved buffer would have. An `Index` that was sampled
    before the save can still be used with the loaded buffer.

    Loading does not need write permission. If another process saves to the same folder at the same
    time, the result is either the old or the new checkpoint, and never a mixture of the two.

    Args:
        path: The checkpoint's folder or URL, as you passed it to `save`.
        like: An object that was created with the same arguments as the saved one, or its shapes
            from `jax.eval_shape`. You need `like` only if the saved data contains pytree classes
            of your own, such as a `NamedTuple`. Its options, shapes and dtypes must match the
            checkpoint's. The exceptions are `differentiable` and a smaller `min_episode_length`,
            which the result takes from `like`.
        device: A `jax.Device` to load onto, or a `NamedSharding` to shard over, as in `init`. It
            may differ from the devices that the checkpoint was saved from. If `like` is sharded,
            the default is the sharding of `like`.

    Returns:
        The saved `Buffer`, `Ring`, `Pool`, `Normalizer` or flashbax state.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        ValueError: The checkpoint is damaged, has a newer format, or does not match `like`.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as path:
        ...     jrp.save(path, jrp.Normalizer.init(0.0).update([1, 3]))
        ...     float(jrp.load(path).mean)
        2.0
    """
    backend, expected = backends.resolve(path), {} if like is None else _describe("like", like)
    device = as_device(device) or sharding_of(like)
    with Loading(backend, not getattr(device, "is_fully_addressable", True)) as loading:
        while not loading.is_done:
            value = None  # An earlier attempt's result must not stay in memory.
            with loading.attempt() as (data, saved):
                example = decode_spec(saved["example"], classes_as_dicts=like is not None)
                if like is not None:
                    check_matches_like(saved, expected)
                if saved["kind"] == "flashbax state":
                    value = _flashbax_states().read(data, saved, like, device)
                elif isinstance(like, Saved):
                    value = _read_into(allocate(expected, spec_of(like), device), data, saved)
                else:
                    value = _read_into(allocate(saved, example, device), data, saved)
    return value


def load_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the `metadata` that was passed to `save`, without reading the buffer's data.

    Args:
        path: The checkpoint's folder or URL.

    Returns:
        The saved dict, in which tuples have become lists. It is empty if `save` got no metadata.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        ValueError: The checkpoint's file `jaxreplay.json` is damaged, or has a newer format.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as path:
        ...     jrp.save(path, jrp.init_ring(0, capacity=4), metadata={"step": 7})
        ...     jrp.load_metadata(path)
        {'step': 7}
    """
    with Loading(backend := backends.resolve(path)):
        return backends.read_manifest(backend).get("metadata", {})


def write_checkpoint(backend: Backend, description: Json, contents: Any, team: Team) -> None:
    """Saves this process's `Group`s, or a flashbax state's arrays, and commits the manifest."""
    with contextlib.ExitStack() as lock:
        # Only process 0 locks the checkpoint. The others write while it holds the lock.
        with team.together():
            if team.is_first:
                lock.enter_context(backend.saving())
        save_id = team.exchange(uuid.uuid4().hex[:16])[0]
        with team.together():
            data, earlier = backends.begin(backend, save_id)
            if description["kind"] == "flashbax state":
                backends.commit(
                    data, description | {"arrays": write_arrays(data, contents, earlier)}
                )
                return
            for group in contents:
                write_group(data, group, earlier)
        with team.together():
            if team.is_first:
                groups = collect_groups(data, count_streams(description))
                backends.commit(data, description | {"groups": groups})


class Loading(contextlib.ExitStack):
    """Surrounds a load, which must start again if another process's save deletes its files."""

    def __init__(self, backend: Backend, multiprocess: bool = False) -> None:
        super().__init__()
        self._backend, self._team, self._failures = backend, Team(multiprocess), 0
        self.is_done = False

    @contextlib.contextmanager
    def attempt(self) -> Iterator[tuple[DataFolder, Json]]:
        """Gives the data folder and the manifest. If the block can read them, the load is done."""
        with self._team.together():
            saved = backends.read_manifest(self._backend)
            try:
                yield DataFolder(self._backend, saved["data"]), saved
                name = saved.get("id", saved["data"])
            except (ValueError, OSError) as error:
                now = backends.read_manifest(self._backend)
                if manifest.checksum(now) == manifest.checksum(saved):
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold a half-filled buffer.
                name = "replaced"
        self.is_done = {*self._team.exchange(name)} == {name} != {"replaced"}
        if self.is_done:
            return
        self._failures += 1
        # If saves keep coming faster than a load can finish, retrying alone would never succeed.
        if self._failures == 1 and self._team.is_first:
            self.enter_context(self._backend.pausing_saves())
        if self._failures % 5 == 0:
            _LOG.warning(
                "Saves to %s have restarted this load %d times.", self._backend, self._failures
            )

    def __exit__(self, kind: Any, error: Any, frames: Any) -> None:
        super().__exit__(kind, error, frames)
        if isinstance(error, ValueError):
            raise ValueError(f"Cannot load {self._backend}: {error}") from error
        if isinstance(error, LookupError | TypeError):
            raise ValueError(f"Cannot load {self._backend}: {DISAGREES} {error!r}.") from error


def _read_into(empty: Saved, data: DataFolder, saved: Json) -> Saved:
    """Fills `empty`. If it is sharded, each device reads only its own environments."""

    def filled(envs: range, piece: Saved) -> Saved:
        like = jax.eval_shape(lambda value: value, piece)
        return fill(piece, *read_tables(data, saved, envs, like))

    if len(jax.tree.leaves(empty)[0].sharding.device_set) == 1:
        return filled(range(count_streams(saved)), empty)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), empty
    )
    local = processes.local_pieces(empty, with_replicas=True)
    return processes.assemble(shapes, [filled(*each) for each in local])


def _describe(name: str, value: Any) -> Json:
    return _flashbax_states().describe(value) if is_flashbax_state(value) else describe(name, value)


def _flashbax_states() -> Any:
    """Imports the drop-in only for a program that has one of its states."""
    from jaxreplay.checkpoints import flashbax_states

    return flashbax_states
