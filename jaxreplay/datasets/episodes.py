"""`from_episodes`, which fills a buffer from an iterable of episodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from typing_extensions import Unpack

from jaxreplay.datasets.filling import FillableBuffer, InitOptions
from jaxreplay.datasets.loading import Loader
from jaxreplay.datasets.sources import Source
from jaxreplay.datasets.steps import IncompleteSteps
from jaxreplay.datasets.summary import Report
from jaxreplay.storage import Buffer


def from_episodes(
    episodes: Iterable[Source],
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
    """Returns a new buffer filled from an iterable of episodes.

    Each episode is a set of columns, with the same names that `from_arrays` recognizes. For an
    episode of T steps, every column has T rows. The observations may have T + 1 rows, so that they
    include the observation that the last step led to. Without that observation, the last step is
    dropped unless it terminated the episode.

    An episode needs no flags. It ends at its last row, and counts as truncated unless a flag says
    that it terminated. A flag such as "terminated" may be one value for the whole episode. If a
    flag is set in an earlier row, the rows after it are read as a new episode.

    If the data shows that an episode goes on in the next file, as the names of DreamerV3's files
    do, the two files are joined.

    Args:
        episodes: An iterable of dicts, DataFrames or file paths, one for each episode. It is read
            once, in order.
        capacity: The number of transitions that the buffer can store. By default it is the number
            of transitions in the dataset. Counting them keeps all episodes in memory at once. If
            you pass a capacity, episodes are added as they are read, and `min_episode_length`
            defaults to 1.
        keep_newest: If True, a dataset that does not fit is cut down to its last transitions. If
            False, such a dataset raises ValueError.
        max_episode_steps: The environment's time limit, for episodes that have no flags. A shorter
            episode is then read as terminated.
        columns: A dict from your column names to their roles, such as `{"s": "observations"}`. See
            `from_arrays`.
        extras: The names of further columns to store, as a dict in each transition's `extras`. If
            such a column has T + 1 rows, step t gets row t and the last row is not used.
        incomplete_steps: What to do with an episode's last step if it does not terminate and the
            data lacks its next observation. "warn" drops the step, and warns if that loses a
            reward. "drop" never warns. "terminate" keeps the step as a termination.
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
    options = max_episode_steps, columns, extras, incomplete_steps, progress, report
    loader = Loader(capacity, keep_newest, *options, **settings)
    filled = loader.from_episodes(FillableBuffer, episodes)
    loader.findings.warn()
    return filled.buffer
