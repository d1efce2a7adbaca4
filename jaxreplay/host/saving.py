"""Saves a `Replay` as an ordinary buffer's checkpoint, and loads one from such a checkpoint.

Observations are converted to and from handles a few megabytes at a time.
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
from jaxreplay.checkpoints.export import export_streams
from jaxreplay.checkpoints.save_load import read_newest, write_groups
from jaxreplay.checkpoints.tables import Outside, read_groups
from jaxreplay.checks import scalars
from jaxreplay.core.create import init
from jaxreplay.core.validate import describe_example
from jaxreplay.host.contents import Contents, Unsaved, has_handles
from jaxreplay.host.frames import Frames, stack_of_handles
from jaxreplay.host.transfers import on_cpu
from jaxreplay.host.worker import Worker
from jaxreplay.options import Prioritized
from jaxreplay.records import Transition
from jaxreplay.storage.metadata import Metadata
from jaxreplay.storage.store import Buffer
from jaxreplay.xla.sharding import placed_like

Loaded = TypeVar("Loaded")
_KEY = "replay_key"  # the entry of the manifest that has the data of the next PRNG key


def save(path: Any, worker: Worker, wait: bool, metadata: Any) -> Future[None] | None:
    """Does the work of `Replay.save`."""
    place, metadata = backends.resolve(path), manifest.checked_metadata(metadata)
    directory, wait = worker.contents.directory, scalars.switch("wait", wait)
    if directory and Path(str(place)).is_relative_to(directory):
        raise ValueError(
            f"{place} is inside this Replay's directory, which must hold nothing else. Save to "
            f"another folder."
        )
    job = background.Save(lambda: None, skippable=not wait)

    def start() -> Future[None]:
        worker.check_open()
        job.write = with_x64_setting(
            functools.partial(write, place, *worker.contents.snapshot(), metadata)
        )
        return background.submit(str(place), job)

    if not wait:
        return worker.call(start)
    background.complete(job, lambda: worker.call(start))
    return None


def write(place: Backend, contents: Contents, unsaved: Unsaved | None, metadata: Json) -> None:
    """Saves the buffer of `contents`, with each handle replaced by its observation."""
    try:
        _write(place, contents, unsaved, metadata)
    finally:  # An error's traceback may keep these two objects alive for long.
        vars(contents).clear()
        if unsaved:
            unsaved.limits[:] = np.inf


def _write(place: Backend, contents: Contents, unsaved: Unsaved | None, metadata: Json) -> None:
    options: dict[str, Any] = _options_of(contents.buffer) | {"frame_stack": contents.frame_stack}
    ordinary, outside = jax.eval_shape(lambda: init(contents.spec, **options)), None
    if (frames := contents.frames) and unsaved:

        def convert(env: np.ndarray, slot: np.ndarray, columns: Table) -> Table:
            arrays = enumerate(frames.arrays)
            return {f"obs_{n}": array.take(columns[f"obs_{n}"], axis=0) for n, array in arrays}

        outside = Outside(ordinary, convert, unsaved.release)
    description = describe("buffer", ordinary) | {"metadata": metadata}
    description[_KEY] = np.asarray(contents.key).tolist()
    write_groups(place, description, {0: contents.buffer}, outside=outside)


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
    example, errors = _check_like(like), list[ValueError]()

    def attempt(data: DataFolder, saved: Json) -> Loaded | None:
        on_error.close()  # A save by another process can make the reading start again.
        ordinary = _saved_shapes(saved, example)
        spec, stack = Metadata(ordinary).spec, Metadata(ordinary).frame_stack
        read = functools.partial(_read, data, saved, ordinary, has_handles(spec, directory))
        buffer = read(None) if resized else ordinary
        try:
            buffer = resize(buffer, **resized) if resized else buffer
        except ValueError as error:  # The checkpoint is not to blame.
            errors.append(error)
            return None
        replay, contents = make(spec, **_options_of(buffer) | {"frame_stack": stack})
        on_error.callback(contents.close)
        if not (frames := contents.frames):
            contents.buffer = buffer if resized else read(None, contents.buffer)
        elif not resized:
            contents.buffer = read(functools.partial(_store, frames, None), contents.buffer)
        else:
            handles = frames.handle(*np.indices((buffer.num_envs or 1, frames.slots)))
            contents.buffer, old = renumbered(buffer, handles)
            order = np.argsort(old, axis=None)
            read(functools.partial(_store, frames, (old.ravel()[order], handles.ravel()[order])))
        if frames:
            streams = export_streams(contents.buffer)
            frames.newest[:] = (
                streams["first_observation"].astype(np.int64) + streams["observations"] - 1
            )
            frames.ended[:] = streams["episode_steps"] == 0
        if continues and _KEY in saved:
            contents.key = on_cpu(np.resize(np.array(saved[_KEY], np.uint32), contents.key.shape))
        return replay

    with contextlib.ExitStack() as on_error:
        if (replay := read_newest(backends.resolve(path), attempt)) is None:
            raise errors[0]
        on_error.pop_all()
    return replay


def _read(
    data: DataFolder, saved: Json, ordinary: Buffer, as_handles: bool, store: Any, empty: Any = None
) -> Buffer:
    """Returns the saved buffer. With handles, `store(handles, columns)` gets its observations."""
    metadata, envs = Metadata(ordinary), range(ordinary.num_envs or 1)
    if empty is None:
        spec, options = metadata.spec, _options_of(ordinary)
        if as_handles:
            handle = jax.tree.map(lambda _: np.int32(0), spec.obs)
            spec = spec.replace(obs=handle, next_obs=handle)
            options["frame_stack"] = stack_of_handles(metadata.frame_stack)
        empty = init(spec, device=jax.local_devices(backend="cpu")[0], **options)

    def convert(env: np.ndarray, slot: np.ndarray, columns: Table) -> Table:
        handles = (1 + env * metadata.observation_slots + slot).astype(np.int32)
        if store:
            store(handles, columns)
        return dict.fromkeys(columns, handles)

    outside = Outside(ordinary, convert) if as_handles else None
    return read_groups(empty, data, saved, envs, outside)


def _store(frames: Frames, moves: Any, handles: np.ndarray, columns: Table) -> None:
    """Puts observations in their rows. `moves` may pair sorted saved handles with new ones."""
    rows: Any = slice(None)
    if moves is not None:
        old, new = moves
        first = old.searchsorted(handles)
        counts = old.searchsorted(handles, "right") - first
        rows = np.repeat(np.arange(len(handles)), counts)
        handles = new[first[rows] + np.arange(len(rows)) - (counts.cumsum() - counts)[rows]]
    for number, array in enumerate(frames.arrays):
        array[handles] = columns[f"obs_{number}"][rows]


def _options_of(buffer: Buffer) -> dict[str, Any]:
    """Returns the arguments after `example` with which `init` makes a buffer of the same shapes."""
    metadata = Metadata(buffer)
    return {
        "capacity": buffer.capacity,
        "num_envs": buffer.num_envs,
        "frame_stack": metadata.frame_stack,
        "priority": Prioritized() if metadata.prioritized else None,
        "min_episode_length": metadata.min_episode_length,
        "starts": metadata.starts,
    }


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


def renumbered(buffer: Buffer, handles: np.ndarray) -> tuple[Buffer, np.ndarray]:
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
