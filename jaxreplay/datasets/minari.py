"""`from_minari` and `to_minari`, which read and write Minari datasets."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

import jax
import numpy as np
from typing_extensions import Unpack

from jaxreplay.aliases import PyTree
from jaxreplay.checkpoints.arguments import decode_spec, encode_spec
from jaxreplay.checks.packages import require
from jaxreplay.checks.pytrees import path_name
from jaxreplay.checks.scalars import is_key
from jaxreplay.core.size import size
from jaxreplay.datasets.convert import Chunk, Part, Summary, take_rows
from jaxreplay.datasets.episode_ends import as_flags
from jaxreplay.datasets.fill import Filler, InitOptions, NewBuffer, Report, progress_bar
from jaxreplay.datasets.gather import check_rows, numeric_tree, text_error, without_column_axis
from jaxreplay.datasets.layouts import Given, check_columns
from jaxreplay.datasets.sources import errors_located_in, lookup, read
from jaxreplay.envs.gymnasium import map_space
from jaxreplay.records import Transition
from jaxreplay.storage.read import BufferCursor, scan
from jaxreplay.storage.store import Buffer, check_store

# `to_minari` saves the pytree structure of `extras` in the dataset's metadata, under the first key.
# It sets the second in the metadata of an episode that lacks its first steps or was cut short.
_EXTRAS_KEY, _PART_KEY = "jaxreplay_extras", "jaxreplay_part"
# Stands for `minari.MinariDataset` in type hints, because Minari may not be installed.
MinariDataset: TypeAlias = Any


def from_minari(
    dataset: MinariDataset | str,
    *,
    capacity: int | None = None,
    keep_newest: bool = False,
    columns: Mapping[str, None] | None = None,
    extras: Sequence[str] | None = None,
    progress: bool = True,
    report: Report | None = None,
    **settings: Unpack[InitOptions],
) -> Buffer:
    """Returns a new buffer filled with the episodes of a Minari dataset.

    An episode whose last step is neither terminated nor truncated is stored as truncated. The
    exception is the dataset's last episode, which is stored as still running.

    Args:
        dataset: A `minari.MinariDataset`, or the id of a dataset that is already on this computer.
        capacity: The number of transitions that the buffer can store. By default it is the number
            of transitions in the dataset.
        keep_newest: If True, a dataset that does not fit is cut down to its last transitions. If
            False, such a dataset raises ValueError.
        columns: The fields to leave out, such as `{"observations/mission": None}`. A buffer stores
            only numbers, so a text field raises TypeError unless you leave it out.
        extras: The keys of Minari's `infos` to store, as a dict in each transition's `extras`. By
            default, a dataset written by `to_minari` gets its original extras back, and any other
            dataset gets no extras.
        progress: Whether to show a progress bar on stderr. If True and `report` is not given, the
            `Summary` of the dataset is printed there too.
        report: A function, such as `print`, that is called with the `Summary` of the dataset.
        **settings: Options for `init`, such as `priority`, `frame_stack` or `starts`. You cannot
            pass `num_envs`.

    Returns:
        A `Buffer` with one environment, which stores the transitions in the dataset's order.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, True, False, 1.0)
        >>> dataset = jrp.datasets.to_minari(jrp.add(jrp.init(step, 8), step), "one-step-v0")
        >>> jrp.datasets.from_minari("one-step-v0", progress=False).capacity
        1
    """
    minari, left_out = require("minari", "datasets"), check_columns(columns)
    filler = Filler(capacity, keep_newest, progress, report, settings)
    if any(left_out.values()):
        raise ValueError("Minari's fields have fixed roles, so columns can map them only to None.")
    if isinstance(dataset, str):
        dataset = minari.load_dataset(dataset)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"dataset must be a MinariDataset or its id, got {type(dataset).__name__}.")
    names: PyTree = {name: name for name in ([extras] if isinstance(extras, str) else extras or ())}
    saved = dataset.storage.metadata
    if saved.get(_EXTRAS_KEY) and extras is None:
        names = _info_names(decode_spec(saved[_EXTRAS_KEY], classes_as_dicts=True))
    elif not names:
        names = None
    metadata = [*dataset.storage.get_episode_metadata(dataset.episode_indices)]
    lengths = np.array([episode["total_steps"] for episode in metadata], np.int64)
    spaces = dataset.observation_space, dataset.action_space

    def convert(number: int, episode: Any) -> Part:
        with errors_located_in(name := f"episode {episode.id}"):
            steps = _read_episode(vars(episode), lengths[number], *spaces, names, left_out)
        ends, cut = steps.terminated | steps.truncated, np.zeros(lengths[number], bool)
        cut[-1:] = bool(metadata[number].get(_PART_KEY))
        if not ends[-1:].all() and (cut.any() or number + 1 < len(dataset)):
            steps.truncated[-1] = ends[-1] = True
            cut[-1] |= _EXTRAS_KEY in saved  # `to_minari` flags every episode that has ended
        terminations = int(steps.terminated.sum())
        counts = int(ends[:-1].sum()) + bool(len(ends)), len(ends), terminations
        summary = Summary(*counts, int(ends.sum()) - terminations, left_out=(*left_out,))
        return Part(name, [Chunk(steps, cut)], lengths[number : number + 1], summary)

    parts = itertools.starmap(convert, enumerate(dataset.iterate_episodes()))
    return filler.fill(NewBuffer, parts, lengths).buffer


class DatasetOptions(TypedDict, total=False):
    """The options that `to_minari` passes on to `minari.create_dataset_from_buffers`."""

    env: object
    eval_env: object
    observation_space: object
    action_space: object
    algorithm_name: str | None
    author: str | set[str] | None
    author_email: str | set[str] | None
    code_permalink: str | None
    description: str | None
    requirements: list[str] | None
    data_format: str | None
    ref_min_score: float | None
    ref_max_score: float | None
    expert_policy: Callable[[Any], Any] | None
    num_episodes_average_score: int


def to_minari(
    buffer: Buffer, dataset_id: str, *, progress: bool = True, **metadata: Unpack[DatasetOptions]
) -> MinariDataset:
    """Writes all transitions in a buffer to a new local Minari dataset, and returns the dataset.

    The episodes of the first environment are written first, from oldest to newest, followed by
    those of the next environment. An episode that is still running is written with neither flag set
    on its last step. Observations are written as single frames even if the buffer stacks frames,
    and images are not compressed with loss. Extras go into Minari's `infos`. Priorities are not
    exported.

    Before the export, a few steps are written to a temporary folder and read back. If Minari cannot
    return them unchanged, ValueError is raised and no dataset is created. If the export fails
    later, the partly written dataset is removed.

    Args:
        buffer: A buffer from `init`. It must not be sharded, and must not store discounts.
        dataset_id: The new dataset's Minari id, such as "cartpole/dqn-v0". An existing dataset is
            never overwritten.
        progress: Whether to show a progress bar on stderr.
        **metadata: Options for `minari.create_dataset_from_buffers`, such as `env` or `author`. If
            you pass neither `env` nor the spaces, each leaf of the observation and action gets a
            Box space that spans the full range of its dtype.

    Returns:
        The new `minari.MinariDataset`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, True, False, 1.0)
        >>> buffer = jrp.add(jrp.add(jrp.init(step, 8), step), step)
        >>> jrp.datasets.to_minari(buffer, "two-steps-v0", progress=False).total_episodes
        2
    """
    check_store(buffer, Buffer)
    if buffer._shards is not None:
        raise ValueError(
            "to_minari cannot export a sharded buffer. Save the buffer with jaxreplay.save, load "
            "it onto one device, and export the loaded buffer."
        )
    minari, spec = require("minari", "datasets"), buffer._spec
    if spec.discount is not None:
        raise ValueError(
            "Minari has no field for a step's discount, and this buffer stores discounts. Use "
            "jaxreplay.save instead."
        )
    for path, leaf in jax.tree_util.tree_leaves_with_path(spec):
        if is_key(leaf.dtype) or leaf.dtype.kind not in "biuf":
            raise TypeError(
                f"Minari cannot store {jax.tree_util.keystr(path)[1:]}, of dtype {leaf.dtype}. "
                f"Convert that leaf to a standard NumPy boolean, integer or float dtype, or use "
                f"jaxreplay.save."
            )
        if "/" in jax.tree_util.keystr(path) and path[0].name != "extras":
            raise ValueError(
                f"Minari cannot store {jax.tree_util.keystr(path)[1:]}, because it treats a '/' in "
                f"a key as a path separator. Rename that key."
            )
    given = {name: value for name, value in metadata.items() if value is not None}
    options = _spaces(spec, given.get("env")) | given | _without_jpeg(minari, spec)
    for steps, _ in itertools.islice(_episodes(buffer, lambda _: None), 1):
        _check_round_trip(take_rows(steps, slice(64)), options)

    with _removed_on_failure(dataset_id), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*(is set to|env_spec is) None", UserWarning)
        storage = minari.create_dataset_from_buffers(dataset_id, [], **options).storage
        storage.update_metadata({_EXTRAS_KEY: encode_spec(spec.extras)})
        with progress_bar("Exporting", int(size(buffer)), progress) as advance:
            is_part: list[bool] = []

            def episodes() -> Iterator[Any]:
                for steps, lacks_steps in _episodes(buffer, advance):
                    is_part.append(lacks_steps)
                    yield _to_episode_buffer(steps, storage)

            storage.update_episodes(episodes())
        parts = np.flatnonzero(is_part).tolist()
        storage.update_episode_metadata([{_PART_KEY: True}] * len(parts), parts)
        return minari.load_dataset(dataset_id)


def _without_jpeg(minari: Any, spec: Transition) -> dict[str, bool]:
    """Returns the keyword arguments that turn off Minari's lossy JPEG compression of images.

    Minari 0.5.3, the last version for Python 3.10, has no such option. With that version, this
    function raises ValueError if the buffer has `uint8` arrays.
    """
    if "jpeg_encoding" in inspect.signature(minari.create_dataset_from_buffers).parameters:
        return {"jpeg_encoding": False}
    for path, leaf in jax.tree_util.tree_leaves_with_path(spec):
        if leaf.dtype == np.uint8 and leaf.shape:
            raise ValueError(
                f"Minari {minari.__version__} would compress {jax.tree_util.keystr(path)[1:]} as "
                f"JPEG, which changes its values. Install Minari 0.5.4 or later, which needs "
                f"Python 3.11, or use jaxreplay.save."
            )
    return {}


def _spaces(spec: Transition, env: Any) -> dict[str, Any]:
    """Returns the `observation_space` and `action_space` arguments for a new Minari dataset."""
    gymnasium = require("gymnasium", "datasets")
    if env is None:
        spaces = [_space_of(each) for each in (spec.obs, spec.action)]
    else:
        is_made = isinstance(env, gymnasium.Env)
        with contextlib.nullcontext(env) if is_made else gymnasium.make(env) as made:
            spaces = [made.observation_space, made.action_space]
    return dict(zip(("observation_space", "action_space"), spaces, strict=True))


def _check_round_trip(steps: Transition, metadata: dict[str, Any]) -> None:
    """Writes `steps` to a temporary Minari dataset, and checks that they are read back unchanged.

    Raises ValueError if they are not. Trying it is the only reliable check, because what Minari can
    store depends on the file format and on the observation and action spaces.
    """
    new = require("minari.dataset.minari_storage", "datasets").MinariStorage.new
    spaces = metadata["observation_space"], metadata["action_space"]
    options = {x: metadata[x] for x in ("data_format", "jpeg_encoding") if x in metadata}
    advice = "Check the spaces against the buffer's shapes, or try data_format='hdf5'."
    with tempfile.TemporaryDirectory() as folder:
        storage = new(folder, *spaces, **options)
        try:
            storage.update_episodes([_to_episode_buffer(steps, storage)])
            (episode,), names = storage.get_episodes([0]), _info_names(steps.extras)
            back = _read_episode(episode, len(steps.reward), *spaces, names, {})
        except Exception as error:  # Minari can raise any type of error for unsupported data.
            raise ValueError(f"Minari cannot store this buffer: {error!r}. {advice}") from error
    ours, theirs = (
        dict(jax.tree_util.tree_leaves_with_path(_as_plain_tree(each))) for each in (steps, back)
    )
    for path, leaf in ours.items():
        if path not in theirs or not np.array_equal(leaf, theirs[path], equal_nan=True):
            name = path_name(path)
            raise ValueError(f"Minari would not read {name} back unchanged. {advice}")


@contextlib.contextmanager
def _removed_on_failure(dataset_id: str) -> Iterator[None]:
    """Deletes a partly written Minari dataset if the `with` block raises an exception.

    Parent folders that were created for the dataset, such as "cartpole" for "cartpole/dqn-v0", are
    deleted too, unless they contain another folder. A folder that existed before is never deleted.
    """
    require("minari.dataset.minari_dataset", "datasets").parse_dataset_id(dataset_id)
    path = Path(require("minari.storage", "datasets").get_dataset_path(dataset_id))
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        yield
    except BaseException:
        for folder in filter(Path.exists, new):
            if folder == path or not any(entry.is_dir() for entry in folder.iterdir()):
                shutil.rmtree(folder)
        raise


def _episodes(buffer: Buffer, advance: Any) -> Iterator[tuple[Transition, bool]]:
    """Yields each episode as NumPy arrays, and whether its first steps are gone or it was cut."""
    running: list[Any] = []
    for _, (chunk, ends) in scan(buffer, _read, buffer._spec):
        for start, stop in itertools.pairwise(sorted({0, *np.flatnonzero(ends) + 1, len(ends)})):
            running.append(take_rows(chunk, slice(start, stop)))
            if ends[stop - 1]:
                steps, step, cut = jax.tree.map(lambda *x: np.concatenate(x), *running)
                yield steps, bool(step[0] or cut[-1])
                running = []
        advance(len(ends))


def _read(at: BufferCursor) -> tuple[Any, jax.Array]:
    """Returns `(transitions, step numbers, Header.cut)`, and where the stored episodes end."""
    steps = at.as_added()
    return (steps, at.step(), at.header().cut), steps.terminated | steps.truncated | (at.age() == 0)


def _info_names(extras: PyTree) -> PyTree:
    """Returns `extras` with each array replaced by its name in Minari's `infos`, such as "a/b"."""
    return jax.tree_util.tree_map_with_path(lambda path, _: path_name(path) or "extras", extras)


def _read_episode(
    episode: Mapping[str, Any],
    steps: int,
    obs_space: Any,
    action_space: Any,
    names: PyTree,
    left_out: Given,
) -> Transition:
    """Converts a Minari episode. `names` has the name in `infos` of each leaf of `extras`."""

    def column(name: str, values: PyTree, *lengths: int) -> PyTree:
        check_rows(name, values, lengths, "'total_steps'", steps)
        return read(values, slice(None))

    def read_space(name: str, space: Any, length: int) -> PyTree:
        return column(name, _as_arrays(name, space, episode[name], left_out), length)

    def flags(name: str) -> np.ndarray:
        return as_flags(name, without_column_axis(column(name, np.asarray(episode[name]), steps)))

    def info(name: str) -> PyTree:
        if (values := lookup(episode["infos"], name)) is None:
            raise ValueError(
                f"infos has no {name!r}. Choose extras from {sorted(episode['infos'] or ())}."
            )
        values = column(name, numeric_tree(name, values, left_out), steps, steps + 1)
        # Minari usually stores the `info` from `reset` first, followed by one `info` for each step.
        # Keep only the last `steps` entries, which belong to the steps.
        return jax.tree.map(lambda leaf: leaf[len(leaf) - steps :], values)

    obs = read_space("observations", obs_space, steps + 1)
    return Transition(
        obs=take_rows(obs, slice(-1)),
        action=read_space("actions", action_space, steps),
        reward=column("rewards", np.asarray(episode["rewards"]), steps),
        terminated=flags("terminations"),
        truncated=flags("truncations"),
        next_obs=take_rows(obs, slice(1, None)),
        extras=jax.tree.map(info, names),
    )


def _to_episode_buffer(steps: Transition, storage: Any) -> Any:
    def info(values: np.ndarray) -> Any:
        # Minari expects the `info` from `reset` before those of the steps. The buffer has no such
        # value, so zeros take its place.
        values = np.concatenate([np.zeros_like(values[:1]), values])
        # Minari's Arrow file format cannot read back a 1-D array of infos, because it records an
        # empty shape for each entry. The same values in a list are read back correctly.
        return list(values) if values.ndim == 1 and storage.FORMAT != "hdf5" else values

    names, extras = map(jax.tree.leaves, (_info_names(steps.extras), steps.extras))
    obs = jax.tree.map(lambda a, b: np.concatenate([a[:1], b]), steps.obs, steps.next_obs)
    return require("minari.data_collector", "datasets").EpisodeBuffer(
        observations=_as_plain_tree(obs),
        actions=_as_plain_tree(steps.action),
        rewards=steps.reward,
        terminations=steps.terminated,
        truncations=steps.truncated,
        infos=dict(zip(names, map(info, extras), strict=True)),
    )


def _as_plain_tree(tree: PyTree) -> PyTree:
    """Converts a pytree to nested dicts and tuples, the only containers that Minari supports."""
    if hasattr(tree, "dtype"):
        return tree
    children = jax.tree_util.tree_leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    named = {path_name(p): _as_plain_tree(x) for p, x in children if x is not None}
    return tuple(named.values()) if type(tree) in (list, tuple) else named


def _space_of(spec: PyTree) -> Any:
    """Returns a Gymnasium space that matches `spec`, a pytree of shapes and dtypes."""
    spaces, spec = require("gymnasium.spaces", "datasets"), _as_plain_tree(spec)
    if isinstance(spec, dict):
        return spaces.Dict({key: _space_of(child) for key, child in spec.items()})
    if isinstance(spec, tuple):
        return spaces.Tuple(map(_space_of, spec))
    low, high = (0, 1) if spec.dtype == bool else (-np.inf, np.inf)
    if spec.dtype.kind in "iu":
        low, high = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    return spaces.Box(low, high, spec.shape, spec.dtype.type)


def _as_arrays(name: str, space: Any, value: Any, left_out: Given) -> PyTree:
    """Converts the observations or actions of a Gymnasium `space` to arrays."""
    spaces = require("gymnasium.spaces", "datasets")
    if name in left_out and "/" in name:
        return None
    if isinstance(space, spaces.Text):
        raise text_error(name, left_out)
    if isinstance(space, spaces.Tuple):
        return tuple(_as_arrays(f"{name}/{k}", x, value[k], left_out) for k, x in enumerate(space))
    if isinstance(space, spaces.Dict):
        parts = {k: _as_arrays(f"{name}/{k}", x, value[k], left_out) for k, x in space.items()}
        return {key: part for key, part in parts.items() if part is not None}
    return map_space(lambda leaf, values: np.asarray(values, leaf.dtype), space, value)
