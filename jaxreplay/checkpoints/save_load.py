"""`save` and `load`, for buffers, rings, pools, normalizers and the flashbax drop-in's states."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, TypeVar, overload

import jax

from jaxreplay.aliases import Device, FlashbaxState, Replay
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
from jaxreplay.checkpoints.tables import (
    DISAGREES,
    Outside,
    collect_groups,
    read_groups,
    write_group,
)
from jaxreplay.checks import scalars
from jaxreplay.core.validate import is_flashbax_state
from jaxreplay.storage.store import Store, check_not_donated
from jaxreplay.xla.sharding import as_device

T = TypeVar("T")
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
    if isinstance(buffer, Replay):
        raise TypeError("To save a Replay, call its own method, as in replay.save(path).")
    place, description = backends.resolve(path), _describe("buffer", buffer)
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
    local: Any
    if isinstance(buffer, Saved):
        local = {envs.start: x for envs, x in processes.local_pieces(buffer, with_replicas=False)}
        write: Callable[..., None] = functools.partial(
            write_groups, team=processes.Team(multiprocess)
        )
    elif multiprocess:
        raise ValueError(
            "save cannot write a flashbax state that is sharded over several processes. Save the "
            "state with Orbax instead."
        )
    else:
        local, write = _flashbax_states().arrays_of(buffer), _write_flashbax_state
    if not wait:
        if multiprocess:
            # The processes could disagree on which saves to skip, so a save waits for its turn.
            background.wait_for(str(place), at_most=1)
        local = background.copy_to_host(local)
    write = background.with_x64_setting(functools.partial(write, place, description, local))
    job = background.Save(write, skippable=not (wait or multiprocess))
    if not wait:
        return background.submit(str(place), job)
    background.complete(job, lambda: background.submit(str(place), job))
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
    place, expected = backends.resolve(path), {} if like is None else _describe("like", like)
    device = as_device(device) or sharding_of(like)

    def read(data: DataFolder, saved: Json) -> Saved:
        example = decode_spec(saved["example"], classes_as_dicts=like is not None)
        if like is not None:
            check_matches_like(saved, expected)
        if saved["kind"] == "flashbax state":
            return _flashbax_states().read(data, saved, like, device)
        if isinstance(like, Saved):
            return _fill(allocate(expected, spec_of(like), device), data, saved)
        return _fill(allocate(saved, example, device), data, saved)

    return read_newest(place, read, not getattr(device, "is_fully_addressable", True))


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
    return read_newest(backends.resolve(path), lambda _, saved: saved.get("metadata", {}))


def write_groups(
    place: Backend,
    description: Json,
    local: dict[int, Any],
    team: processes.Team | None = None,
    outside: Outside | None = None,
) -> None:
    """Saves a buffer, ring, pool or normalizer, and returns when the checkpoint is complete.

    `local` has this process's share of each device, under the number of its first environment.
    """
    team = team or processes.Team(multiprocess=False)
    data: Any = None

    def begin() -> str:
        done.enter_context(place.saving())
        return backends.new_id()

    def write() -> None:
        nonlocal data
        data, earlier = backends.begin(place, save_id)
        for first_stream, piece in local.items():
            write_group(data, first_stream, piece, earlier, outside)

    def commit() -> None:
        written = collect_groups(data, count_streams(description))
        backends.commit(data, description | {"groups": written})

    # Only process 0 locks the checkpoint's folder. All processes wait for one another after every
    # step below. So all writes happen while process 0 holds the lock.
    with contextlib.ExitStack() as done:
        save_id = team.run(begin, only_first=True)[0]
        team.run(write)
        team.run(commit, only_first=True)


def read_newest(
    place: Backend, read: Callable[[DataFolder, Json], T], multiprocess: bool = False
) -> T:
    """Calls `read` with the checkpoint's data folder and manifest, and returns the result.

    Another process may save during the read, which can delete files that were still to be read. In
    that case this function calls `read` again with the new manifest.
    """
    team = processes.Team(multiprocess)
    value: Any = None

    def attempt() -> str | None:
        """Tries once to load the checkpoint into `value`, and returns the name of that save.

        Returns None if the read failed because a newer save had replaced the checkpoint.
        """
        nonlocal value
        saved, value = backends.read_manifest(place), None
        try:
            value = read(DataFolder(place, saved["data"]), saved)
        except (ValueError, OSError):
            if manifest.checksum(backends.read_manifest(place)) == manifest.checksum(saved):
                raise
            return None
        return saved.get("id", saved["data"])

    try:
        with contextlib.ExitStack() as done:
            for failures in itertools.count(1):
                names = team.run(attempt)
                if all(names) and len(set(names)) == 1:
                    break
                # If saves keep coming faster than a load can finish, retrying alone would never
                # succeed.
                if failures == 1 and team.is_first:
                    done.enter_context(place.pausing_saves())
                if failures % 5 == 0:
                    _LOG.warning("Saves to %s have restarted this load %d times.", place, failures)
    except ValueError as error:
        raise ValueError(f"Cannot load {place}: {error}") from error
    except (LookupError, TypeError) as error:
        raise ValueError(f"Cannot load {place}: {DISAGREES} {error!r}.") from error
    return value


def _describe(name: str, value: Any) -> Json:
    return _flashbax_states().describe(value) if is_flashbax_state(value) else describe(name, value)


def _write_flashbax_state(place: Backend, description: Json, arrays: Any) -> None:
    with place.saving():
        data, earlier = backends.begin(place, backends.new_id())
        backends.commit(
            data, description | {"arrays": _flashbax_states().write(data, arrays, earlier)}
        )


def _fill(empty: Saved, data: DataFolder, saved: Json) -> Saved:
    """Returns the newly allocated object `empty`, filled with the data in the folder `data`.

    If `empty` is sharded, each device reads only the environments that it will store. This works
    even if the checkpoint was saved from a different number of devices.
    """
    if len(jax.tree.leaves(empty)[0].sharding.device_set) == 1:
        return read_groups(empty, data, saved, range(count_streams(saved)))
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), empty
    )
    local = processes.local_pieces(empty, with_replicas=True)
    return processes.assemble(
        shapes, [read_groups(x, data, saved, streams) for streams, x in local]
    )


def _flashbax_states() -> Any:
    """Imports the drop-in only for a program that has one of its states."""
    from jaxreplay.checkpoints import flashbax_states

    return flashbax_states
