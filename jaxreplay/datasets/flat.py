"""`from_arrays`, which fills a buffer from arrays that contain one episode after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from typing_extensions import Unpack

from jaxreplay.datasets.filling import FillableBuffer, InitOptions
from jaxreplay.datasets.loading import Loader
from jaxreplay.datasets.sources import Source
from jaxreplay.datasets.steps import IncompleteSteps
from jaxreplay.datasets.summary import Report
from jaxreplay.storage import Buffer


def from_arrays(
    data: Source,
    *,
    capacity: int | None = None,
    keep_newest: bool = False,
    max_episode_steps: int | None = None,
    columns: Mapping[str, str | None] | None = None,
    extras: Sequence[str] = (),
    incomplete_steps: IncompleteSteps = "warn",
    progress: bool = True,
    report: Report | None = None,
    **settings: Unpack[InitOptions],
) -> Buffer:
    """Returns a new buffer filled from flat arrays that contain one episode after another.

    The role of each column is worked out from its name, in any letter case. The names used by D4RL,
    IQL, RLPD, OGBench, Gymnasium, d3rlpy, Stable-Baselines, dm_env and RLDS are recognized. If the
    roles are unclear, a ValueError says what to pass as `columns`.

    Some datasets lack the observation that an episode's last step led to. If that step terminated
    the episode, its own `obs` is stored as its `next_obs`, which is harmless because targets do not
    bootstrap there. Otherwise the step is dropped, and the episode ends one step earlier.

    Args:
        data: A dict or DataFrame of columns with shape `[N, ...]`, or the path of an `.npz` or HDF5
            file. Rewards and flags may have shape `[N]` or `[N, 1]`. Flags may have any dtype.
            For several agents, rewards and flags may both have shape `[N, agents]`.
        capacity: The number of transitions that the buffer can store. By default it is the number
            of transitions in the dataset.
        keep_newest: If True, a dataset that does not fit is cut down to its last transitions. If
            False, such a dataset raises ValueError.
        max_episode_steps: The environment's time limit. Pass it if the data does not flag the steps
            that reached the limit.
        columns: A dict from your column names to their roles, such as `{"s": "observations",
            "done": "ends", "flag": None}`. None leaves a column out. The manual's page on datasets
            lists the roles.
        extras: The names of further columns to store, such as `["infos/qpos"]`. They become a dict
            in each transition's `extras`.
        incomplete_steps: What to do with an episode's last step if it does not terminate and the
            data lacks its next observation. "warn" drops the step, and warns if that loses a
            reward. "drop" never warns. "terminate" keeps the step as a termination.
        progress: Whether to show a progress bar on stderr. If True and `report` is not given, the
            `Summary` of the dataset is printed there too.
        report: A function, such as `print`, that is called with the `Summary` of the dataset.
        **settings: Options for `init`, such as `priority`, `frame_stack` or `starts`. You cannot
            pass `num_envs`. By default, `min_episode_length` is computed from the data.

    Returns:
        A `Buffer` with one environment, which stores the transitions in the dataset's order.

    Example:
        >>> data = {"observations": [0, 1, 2, 10, 11], "actions": [0] * 5,
        ...         "rewards": [0, 0, 0, 0, 1], "terminals": [0, 0, 0, 0, 1],
        ...         "timeouts": [0, 0, 1, 0, 0]}
        >>> steps = jrp.peek(jrp.datasets.from_arrays(data, progress=False)).data
        >>> steps.obs.tolist(), steps.truncated.tolist()
        ([0, 1, 10, 11], [False, True, False, False])
    """
    options = max_episode_steps, columns, extras, incomplete_steps, progress, report
    loader = Loader(capacity, keep_newest, *options, **settings)
    filled = loader.from_arrays(FillableBuffer, data)
    loader.findings.warn()
    return filled.buffer
