"""Saves a `Replay` as an ordinary buffer's checkpoint, and loads one from such a checkpoint.

Observations are converted to and from handles a few megabytes at a time.
"""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreplay.checks import scalars
from jaxreplay.checks.records import describe_example
from jaxreplay.host.contents import Contents
from jaxreplay.host.turns import Turns
from jaxreplay.io import background, checkpoints, groups, manifest, places, structure
from jaxreplay.io.description import allocate, check_matches_like, describe, spec_of
from jaxreplay.io.parts import Table
from jaxreplay.io.pieces import with_x64_setting
from jaxreplay.io.places import Data, Place
from jaxreplay.io.signals import uninterrupted
from jaxreplay.io.structure import Json
from jaxreplay.operations.making import init
from jaxreplay.options import Prioritized
from jaxreplay.records import Transition
from jaxreplay.storage import Buffer, Metadata, export_streams

Loaded = TypeVar("Loaded")


def save(
    path: Any, contents: Contents, turns: Turns, wait: bool, metadata: Any
) -> Future[None] | None:
    """Does the work of `Replay.save`, and makes calls that add steps wait until it is done."""
    place, metadata = places.resolve(path), manifest.checked_metadata(metadata)
    if contents.directory and Path(str(place)).is_relative_to(contents.directory):
        raise ValueError(
            f"{place} is inside this Replay's directory, which must hold nothing else. Save to "
            f"another folder."
        )
    if scalars.switch("wait", wait):
        background.wait_for(str(place))

    def write_and_resume(paused: contextlib.ExitStack) -> None:
        with paused:
            write(place, snapshot, metadata)

    # A signal handler that saved to the same place would wait forever for the save it interrupted.
    with uninterrupted(delay_ctrl_c=False), contextlib.ExitStack() as paused:
        with turns.lock:
            paused.enter_context(turns.saving())
            snapshot = contents.snapshot()
        job = functools.partial(write_and_resume, paused.pop_all())
        if wait:
            job()
            return None
        return background.submit(str(place), with_x64_setting(job), skippable=False)


def write(place: Place, contents: Contents, metadata: Json) -> None:
    """Saves the buffer of `contents`, with each handle replaced by its observation."""
    options: dict[str, Any] = _options_of(contents.buffer) | {"frame_stack": contents.frame_stack}
    ordinary = jax.eval_shape(lambda: init(contents.spec, **options))

    def convert(env: np.ndarray, slot: np.ndarray, columns: Table) -> Table:
        arrays = enumerate(contents.observations.arrays)
        return {f"obs_{n}": array.take(columns[f"obs_{n}"], axis=0) for n, array in arrays}

    description = describe("buffer", ordinary) | {"metadata": metadata}
    outside = groups.Outside(ordinary, convert)
    checkpoints.write_groups(place, description, {0: contents.buffer}, outside=outside)


def load(path: Any, like: Any, make: Callable[..., tuple[Loaded, Contents]]) -> Loaded:
    """Does the work of `Replay.load`.

    `make(example, **options)` takes the arguments of `init`, and returns an empty `Replay` and its
    contents.
    """
    example = _check_like(like)

    def attempt(data: Data, saved: Json) -> Loaded:
        on_error.close()  # A save by another process can make the reading start again.
        ordinary = _saved_shapes(saved, example)
        replay, contents = make(Metadata(ordinary).spec, **_options_of(ordinary))
        on_error.callback(contents.close)
        _read(data, saved, ordinary, contents)
        return replay

    with contextlib.ExitStack() as on_error:
        replay = checkpoints.read_newest(places.resolve(path), attempt)
        on_error.pop_all()
    return replay


def _read(data: Data, saved: Json, ordinary: Buffer, contents: Contents) -> None:
    """Fills the empty `contents` from the checkpoint of a buffer with the shapes `ordinary`."""
    observations = contents.observations

    def convert(env: np.ndarray, slot: np.ndarray, columns: Table) -> Table:
        handles = observations.handle(env, slot)
        for number, array in enumerate(observations.arrays):
            array[handles] = columns[f"obs_{number}"]
        return dict.fromkeys(columns, handles)

    envs, outside = range(ordinary.num_envs or 1), groups.Outside(ordinary, convert)
    contents.buffer = groups.read(contents.buffer, data, saved, envs, outside)
    streams = export_streams(contents.buffer)
    observations.newest[:] = streams["first_observation"]
    observations.newest += streams["observations"] - 1
    observations.ended[:] = streams["episode_steps"] == 0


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
    own = structure.decode(saved["example"], classes_as_dicts=example is not None)
    shapes = jax.eval_shape(lambda: allocate(saved, own if example is None else example, None))
    if example is not None:
        check_matches_like(saved, describe("like", shapes))
    return shapes
