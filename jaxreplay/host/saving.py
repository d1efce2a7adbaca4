"""Saves a `Replay` as an ordinary buffer's checkpoint, and loads one from such a checkpoint.

Observations are converted to and from handles one chunk at a time.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.algorithms.resize import resize
from jaxreplay.checkpoints import backends, background, manifest
from jaxreplay.checkpoints.arguments import (
    Json,
    allocate,
    check_matches_like,
    decode_spec,
    describe,
    spec_of,
)
from jaxreplay.checkpoints.backends import Backend, DataFolder
from jaxreplay.checkpoints.background import with_x64_setting
from jaxreplay.checkpoints.compression import Table
from jaxreplay.checkpoints.export import Extent, export_streams
from jaxreplay.checkpoints.incremental import TableReader
from jaxreplay.checkpoints.processes import Team
from jaxreplay.checkpoints.save_load import Loading, write_checkpoint
from jaxreplay.checkpoints.tables import Rows, fill, group_of, read_tables
from jaxreplay.checks import scalars
from jaxreplay.core.create import init
from jaxreplay.core.validate import describe_example
from jaxreplay.host.contents import Contents, Unsaved, has_handles
from jaxreplay.host.frames import Frames, stack_of_handles
from jaxreplay.host.transfers import on_cpu
from jaxreplay.host.worker import Worker
from jaxreplay.records import Transition
from jaxreplay.storage.store import Buffer
from jaxreplay.xla.sharding import placed_like

Loaded = TypeVar("Loaded")
_KEY = "replay_key"  # the entry of the manifest that has the data of the next PRNG key


def save(path: Any, worker: Worker, wait: bool, metadata: Any) -> Future[None] | None:
    """Does the work of `Replay.save`."""
    backend, metadata = backends.resolve(path), manifest.checked_metadata(metadata)
    directory, wait = worker.contents.directory, scalars.switch("wait", wait)
    if directory and Path(str(backend)).is_relative_to(directory):
        raise ValueError(
            f"{backend} is inside this Replay's directory, which must hold nothing else. Save to "
            f"another folder."
        )
    job = background.Save(lambda: None, skippable=not wait)

    def start() -> Future[None]:
        worker.check_open()
        job.write = with_x64_setting(
            functools.partial(write, backend, *worker.contents.snapshot(), metadata)
        )
        return background.submit(str(backend), job)

    if not wait:
        return worker.call(start)
    background.complete(job, lambda: worker.call(start))
    return None


def write(backend: Backend, contents: Contents, unsaved: Unsaved | None, metadata: Json) -> None:
    """Saves the buffer of `contents`, with each handle replaced by its observation."""
    try:
        _write(backend, contents, unsaved, metadata)
    finally:  # An error's traceback may keep these two objects alive for long.
        vars(contents).clear()
        if unsaved:
            unsaved.limits[:] = np.inf


def _write(backend: Backend, contents: Contents, unsaved: Unsaved | None, metadata: Json) -> None:
    options = contents.buffer._options | {"frame_stack": contents.frame_stack}
    ordinary, group = (
        jax.eval_shape(lambda: init(contents.spec, **options)),
        group_of(contents.buffer, 0),
    )
    if contents.frames and unsaved:
        extent = group.tables["observations"].extent
        group.tables["observations"] = _FrameReader(contents, unsaved, extent, ordinary)
    description = describe("buffer", ordinary) | {"metadata": metadata}
    description[_KEY] = np.asarray(contents.key).tolist()
    write_checkpoint(backend, description, [group], Team(multiprocess=False))


class _FrameReader(TableReader):
    """Reads the observations that the handles stand for, and then lets actors overwrite them."""

    def __init__(self, contents: Contents, unsaved: Unsaved, extent: Extent, like: Buffer) -> None:
        super().__init__(contents.buffer, "observations", extent, like)
        self._frames: Any = contents.frames
        self._unsaved = unsaved

    def read(self, env: np.ndarray, rank: np.ndarray) -> Table:
        handles, arrays = super().read(env, rank), enumerate(self._frames.arrays)
        columns = {f"obs_{n}": array.take(handles[f"obs_{n}"], axis=0) for n, array in arrays}
        self._unsaved.release(env, rank)
        return columns


def load(
    path: Any,
    like: Any,
    directory: str | None,
    resized: dict[str, Any],
    continues: bool,
    make: Callable[..., tuple[Loaded, Contents]],
) -> Loaded:
    """Does the work of `Replay.load`.

    `resized` has the arguments for `resize`, if any. If the random stream `continues`, it starts
    from the saved key. `make(example, **options)` takes the arguments of `init`, and returns an
    empty `Replay` and its contents.
    """
    example, error = _check_like(like), None
    with contextlib.ExitStack() as on_error:
        with Loading(backends.resolve(path)) as loading:
            while not loading.is_done:
                with loading.attempt() as (data, saved):
                    on_error.close()  # This closes the `Replay` of an earlier attempt.
                    ordinary = buffer = _saved_shapes(saved, example)
                    if resized:
                        as_handles = has_handles(ordinary._spec, directory)
                        buffer = _read(
                            data, saved, ordinary, _empty(ordinary, as_handles), None, as_handles
                        )
                        try:
                            buffer = resize(buffer, **resized)
                        except ValueError as cause:  # The checkpoint is not to blame.
                            error = cause
                            break
                    options = buffer._options | {"frame_stack": ordinary._frame_stack}
                    options.pop("differentiable", None)
                    replay, contents = make(ordinary._spec, **options)
                    on_error.callback(contents.close)
                    _fill(contents, data, saved, ordinary, buffer if resized else None)
        if error is not None:
            raise error
        if continues and _KEY in saved:
            contents.key = on_cpu(np.resize(np.array(saved[_KEY], np.uint32), contents.key.shape))
        on_error.pop_all()
    return replay


def _fill(
    contents: Contents, data: DataFolder, saved: Json, ordinary: Buffer, resized: Buffer | None
) -> None:
    """Loads into `contents`. `resized` already has everything but the frames, in its new size."""
    if not (frames := contents.frames):
        contents.buffer = resized or _read(data, saved, ordinary, contents.buffer)
        return
    if resized is None:
        contents.buffer = _read(data, saved, ordinary, contents.buffer, frames)
    else:
        handles = frames.handle(*np.indices((resized.num_envs or 1, frames.slots)))
        contents.buffer, old = _renumbered(resized, handles)
        order = np.argsort(old, axis=None)
        old, new = old.ravel()[order], handles.ravel()[order]
        for rows in read_tables(data, saved, range(ordinary.num_envs or 1), ordinary)[1]:
            if rows.table == "observations":
                # A saved observation may go to several rows of the frames, or to none.
                first, end = (
                    old.searchsorted(_handles(rows, ordinary), x) for x in ("left", "right")
                )
                row = np.repeat(np.arange(len(first)), end - first)
                targets = new[np.arange(len(row)) + (end - (end - first).cumsum())[row]]
                for number, array in enumerate(frames.arrays):
                    array[targets] = rows.columns[f"obs_{number}"][row]
    streams = export_streams(contents.buffer)
    frames.newest[:] = streams["first_observation"].astype(np.int64) + streams["observations"] - 1
    frames.ended[:] = streams["episode_steps"] == 0


def _empty(ordinary: Buffer, as_handles: bool) -> Buffer:
    spec, options = ordinary._spec, ordinary._options | {"differentiable": False}
    if as_handles:
        handle = jax.tree.map(lambda _: np.int32(0), spec.obs)
        spec = spec.replace(obs=handle, next_obs=handle)
        options["frame_stack"] = stack_of_handles(ordinary._frame_stack)
    return init(spec, device=jax.local_devices(backend="cpu")[0], **options)


def _read(
    data: DataFolder,
    saved: Json,
    ordinary: Buffer,
    empty: Buffer,
    frames: Frames | None = None,
    as_handles: bool = False,
) -> Buffer:
    """Fills `empty`. If it stores handles, the observations go to `frames`, if that is given."""

    def converted(rows: Rows) -> Rows:
        if rows.table != "observations" or not (frames or as_handles):
            return rows
        handles = _handles(rows, ordinary)
        for number, array in enumerate(frames.arrays if frames else ()):
            array[handles] = rows.columns[f"obs_{number}"]
        return rows._replace(columns=dict.fromkeys(rows.columns, handles))

    streams, rows = read_tables(data, saved, range(ordinary.num_envs or 1), ordinary)
    return fill(empty, streams, map(converted, rows))


def _handles(rows: Rows, ordinary: Buffer) -> np.ndarray:
    return (1 + rows.env * ordinary._observations.slots + rows.slot).astype(np.int32)


def _check_like(like: Any) -> Transition | None:
    """Returns the shapes and dtypes of one transition, given the `like` of `Replay.load`."""
    if like is None:
        return None
    if isinstance(like, Buffer):
        return spec_of(like)
    if not isinstance(like, Transition):
        raise TypeError(
            f"like must be the example Transition that the saved buffer was made with, got "
            f"{type(like).__name__}."
        )
    return describe_example(like)


def _saved_shapes(saved: Json, example: Transition | None) -> Buffer:
    """Returns the shapes of the ordinary buffer that the manifest `saved` describes."""
    if saved["kind"] != "buffer" or saved["stack"]:
        found = "several buffers from vmap" if saved["kind"] == "buffer" else f"a {saved['kind']}"
        raise ValueError(f"it contains {found}, but a Replay is one buffer. Use jaxreplay.load.")
    own = decode_spec(saved["example"], classes_as_dicts=example is not None)
    shapes = jax.eval_shape(lambda: allocate(saved, own if example is None else example, None))
    if example is not None:
        check_matches_like(saved, describe("like", shapes))
    return shapes


def _renumbered(buffer: Buffer, handles: np.ndarray) -> tuple[Buffer, np.ndarray]:
    """Gives a CPU's buffer new handles, of shape `[num_envs, slots]`, and returns its old ones."""
    observations = buffer._observations
    old = np.asarray(jax.tree.leaves(observations.frames.items)[0]).reshape(len(handles), -1)
    newest = handles[np.arange(len(handles)), np.asarray(observations.newest_slot)]
    new = jax.tree.map(
        lambda _: np.pad(handles, ((0, 0), (0, 1))).ravel(), observations.frames.items
    )
    items, newest = placed_like(
        (observations.frames.items, observations.newest),
        (new, jax.tree.map(lambda _: newest, observations.newest)),
    )
    frames = observations.frames.replace(items=jax.tree.map(jnp.copy, items))
    observations = observations.replace(frames=frames, newest=jax.tree.map(jnp.copy, newest))
    return buffer.replace(_observations=observations), old[:, :-1]
