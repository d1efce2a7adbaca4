"""`from_arrays` and `from_episodes`, which fill a buffer from a recorded dataset."""

from __future__ import annotations

import collections
import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from typing_extensions import Unpack

from jaxreplay.datasets.convert import Part, convert
from jaxreplay.datasets.fill import Filled, Filler, InitOptions, NewBuffer, Report, progress_bar
from jaxreplay.datasets.schema import IncompleteSteps, Schema
from jaxreplay.datasets.sources import Data, Source, episode_sources, opened, separated
from jaxreplay.storage.store import Buffer

# Reads parts to their end, keeps them somewhere, and returns them in the same order.
Keep: TypeAlias = Callable[[Iterable[Part]], Iterable[Part]]


def from_arrays(
    data: Data,
    *,
    layout: str | None = None,
    capacity: int | None = None,
    keep_newest: bool = False,
    max_episode_steps: int | None = None,
    columns: Mapping[str, str | None] | None = None,
    extras: Sequence[str] = (),
    incomplete_steps: IncompleteSteps = "raise",
    progress: bool = True,
    report: Report | None = None,
    **settings: Unpack[InitOptions],
) -> Buffer:
    """Returns a new buffer filled from flat arrays that contain one episode after another.

    Pass `layout` to say which library wrote the data. Without it, the data is read only if it can
    mean just one thing, as is the case for the files of D4RL, IQL and OGBench. Otherwise a
    ValueError lists the layouts that fit, and the `columns` for each way to read the data.

    Args:
        data: A dict or DataFrame of columns with shape `[N, ...]`, the path of an `.npz` or HDF5
            file, or a replay buffer of Stable-Baselines3. Rewards and flags may have shape `[N]` or
            `[N, 1]`, or `[N, agents]` for several agents. Flags may have any dtype.
        layout: One of "d4rl", "iql", "ogbench", "d3rlpy", "robomimic", "dreamerv2", "dreamerv3",
            "dm_env", "tdmpc2", "rlds", "open_x", "lerobot", "sb3", "torchrl" and "rllib".
        capacity: The number of transitions that the buffer can store. By default it is the number
            of transitions in the dataset.
        keep_newest: If True, a dataset that does not fit is cut down to its last transitions. If
            False, such a dataset raises ValueError.
        max_episode_steps: The environment's time limit, for data that does not flag the steps that
            reached it. If the data flags no terminations either, a shorter episode has terminated.
        columns: A dict from your column names to their roles, such as `{"s": "observations",
            "done": "ends", "flag": None}`, which adds to the layout or overrides it. None leaves a
            column out. The manual's page on datasets lists the roles.
        extras: The names of further columns to store, such as `["infos/qpos"]`. They become a dict
            in each transition's `extras`.
        incomplete_steps: What to do with a step that does not terminate and whose next observation
            the data lacks. "raise" raises ValueError, unless the layout's own library leaves such
            a step out too. "drop" leaves it out, and "warn" also gives a warning. "terminate" keeps
            an episode's last step as a termination, with its own `obs` in place of the missing
            observation. The same choice applies to a last step that may be at `max_episode_steps`,
            if the data lacks earlier steps of its episode. If only a comparison with the other
            episodes shows that one is not whole, "drop" and "warn" raise ValueError too.
        progress: Whether to show a progress bar on stderr. If True and `report` is not given, the
            `Summary` of the dataset is printed there too.
        report: A function, such as `print`, that is called with the `Summary` of the dataset.
        **settings: Options for `init`, such as `priority`, `frame_stack` or `starts`. You cannot
            pass `num_envs`. If the data fills the buffer, `min_episode_length` is by default the
            largest value that suits the data.

    Returns:
        A `Buffer` with one environment, which stores the transitions in the dataset's order.

    Example:
        >>> data = {"observations": [0, 1, 2, 10, 11], "actions": [0] * 5,
        ...         "rewards": [0, 0, 0, 0, 1], "terminals": [0, 0, 0, 0, 1],
        ...         "timeouts": [0, 0, 1, 0, 0]}
        >>> steps = jrp.peek(jrp.datasets.from_arrays(data, layout="d4rl", progress=False)).data
        >>> steps.obs.tolist(), steps.truncated.tolist()
        ([0, 1, 10, 11], [False, True, False, False])
    """
    schema = Schema(layout, columns, extras, max_episode_steps, incomplete_steps)
    filler = Filler(capacity, keep_newest, progress, report, settings)
    filled = load_arrays(NewBuffer, data, schema, filler)
    schema.warn()
    return filled.buffer


def from_episodes(
    episodes: Iterable[Data],
    *,
    layout: str | None = None,
    capacity: int | None = None,
    keep_newest: bool = False,
    max_episode_steps: int | None = None,
    columns: Mapping[str, str | None] | None = None,
    extras: Sequence[str] = (),
    incomplete_steps: IncompleteSteps = "raise",
    progress: bool = True,
    report: Report | None = None,
    **settings: Unpack[InitOptions],
) -> Buffer:
    """Returns a new buffer filled from an iterable of episodes.

    Each episode has the columns that `from_arrays` reads, and the same rows give the same buffer.
    For an episode of T steps, the observations may have T + 1 rows, so that they include the
    observation that the last step led to.

    An episode needs no flags. It ends at its last row, and counts as truncated unless a flag says
    that it terminated. A flag such as "terminated" may be one value for the whole episode. If a
    flag is set in an earlier row, the rows after it are read as a new episode. If the data shows
    that an episode goes on in the next dict or file, the two are joined.

    Args:
        episodes: An iterable of dicts, DataFrames or file paths. It is read once, in order.
        layout: The library that wrote the data, such as "dreamerv3". See `from_arrays`.
        capacity: The number of transitions that the buffer can store. By default it is the number
            of transitions in the dataset. Counting them keeps all episodes in memory at once. If
            you pass a capacity, episodes are added as they are read, and `min_episode_length`
            defaults to 1.
        keep_newest: If True, a dataset that does not fit is cut down to its last transitions. If
            False, such a dataset raises ValueError.
        max_episode_steps: The environment's time limit, for episodes that have no flags. A shorter
            episode is then read as terminated.
        columns: A dict from your column names to their roles. See `from_arrays`.
        extras: The names of further columns to store, as a dict in each transition's `extras`. If
            such a column has T + 1 rows, step t gets row t and the last row is not used.
        incomplete_steps: What to do with a step whose next observation the data lacks: "raise",
            "drop", "warn" or "terminate". See `from_arrays`.
        progress: Whether to show a progress bar on stderr. If True and `report` is not given, the
            `Summary` of the dataset is printed there too.
        report: A function, such as `print`, that is called with the `Summary` of the dataset.
        **settings: Options for `init`, such as `priority`, `frame_stack` or `starts`. You cannot
            pass `num_envs`.

    Returns:
        A `Buffer` with one environment, which stores the transitions in the dataset's order.

    Example:
        >>> episodes = [
        ...     {"observations": [0, 1, 2], "actions": [0, 1], "rewards": [0.0, 1.0]},
        ...     {"observations": [10, 11], "actions": [1], "rewards": [5.0], "terminated": True},
        ... ]
        >>> steps = jrp.peek(jrp.datasets.from_episodes(episodes, progress=False)).data
        >>> steps.next_obs.tolist(), steps.truncated.tolist()
        ([1, 2, 11], [False, True, False])
    """
    schema = Schema(layout, columns, extras, max_episode_steps, incomplete_steps)
    filler = Filler(capacity, keep_newest, progress, report, settings)
    filled = load_episodes(NewBuffer, episodes, schema, filler, _keep_in_memory)
    schema.warn()
    return filled.buffer


def load_arrays(make: Callable[..., Filled], data: Data, schema: Schema, filler: Filler) -> Filled:
    with opened(data) as columns:
        # The chunks are read only when they are written, so keeping the parts takes little memory.
        sources = separated(Source("", columns, "flat"), schema.layout)
        return load(make, lambda: sources, schema, filler, list)


def load_episodes(
    make: Callable[..., Filled], episodes: Any, schema: Schema, filler: Filler, keep: Keep | None
) -> Filled:
    if isinstance(episodes, str | os.PathLike) or hasattr(episodes, "keys"):
        raise TypeError(
            f"episodes must be an iterable of episodes, got a {type(episodes).__name__}. Pass a "
            f"list of dicts or of paths, or the values() of an HDF5 group. For flat arrays that "
            f"contain many episodes, use from_arrays."
        )
    layout, counts = schema.layout, filler.capacity is None
    return load(make, lambda: episode_sources(episodes, layout), schema, filler, keep, counts)


def load(
    make: Callable[..., Filled],
    sources: Callable[[], Iterable[Source]],
    schema: Schema,
    filler: Filler,
    keep: Keep | None,
    counts: bool = True,
) -> Filled:
    """Fills what `make` returns. If it `counts` first, it will `keep` the parts or read twice."""
    lengths = [np.zeros(0, int)]

    def parts_of(schema: Schema) -> Iterator[Part]:
        for table in schema.tables(sources()):
            yield convert(table, schema)

    def counted(parts: Iterable[Part]) -> Iterator[Part]:
        shown = filler.progress and keep is not list
        with progress_bar("Reading episodes", None, shown) as advance:
            for part in parts:
                lengths.append(part.lengths)
                advance(part.summary.transitions)
                yield part

    parts: Iterable[Part] = parts_of(schema)
    if counts and keep:
        parts = keep(counted(parts))
    elif counts:
        collections.deque(counted(parts_of(copy.deepcopy(schema))), maxlen=0)
    return filler.fill(make, parts, np.concatenate(lengths) if counts else None)


def _keep_in_memory(parts: Iterable[Part]) -> list[Part]:
    return [part._replace(chunks=[*part.chunks]) for part in parts]
