"""Filling a buffer from a Minari dataset."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import jax
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.packages import require
from jaxreplay.datasets.filling import InitOptions, fill, nested, part_of
from jaxreplay.datasets.minari_export import EXTRAS_KEY, MinariDataset, info_names
from jaxreplay.envs.spaces import map_space
from jaxreplay.io import structure
from jaxreplay.records import Transition
from jaxreplay.storage import Buffer


def from_minari(
    dataset: MinariDataset | str,
    *,
    capacity: int | None = None,
    keep_newest: bool = False,
    extras: Sequence[str] | None = None,
    progress: bool = True,
    **settings: Unpack[InitOptions],
) -> Buffer:
    """Returns a buffer that holds a Minari dataset's episodes, one after another.

    An episode that ends with neither flag reads as truncated, unless it is the last.

    Args:
        dataset: A `minari.MinariDataset`, or the id of a local one.
        capacity: By default, just enough.
        keep_newest: Keep what fits in `capacity`, instead of raising.
        extras: Entries of `infos` to keep, as a dict. By default, what `to_minari` exported.
        progress: Show a progress bar.
        **settings: For `init`, as in `from_arrays`.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, True, False, 1.0)
        >>> dataset = jrp.datasets.to_minari(jrp.add(jrp.init(step, 8), step), "one-step-v0")
        >>> jrp.datasets.from_minari("one-step-v0", progress=False).capacity
        1
    """
    minari = require("minari", "datasets")
    if isinstance(dataset, str):
        dataset = minari.load_dataset(dataset)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"dataset must be a MinariDataset or its id, got {type(dataset).__name__}.")
    names: PyTree = {name: name for name in ([extras] if isinstance(extras, str) else extras or ())}
    if extras is None and (saved := dataset.storage.metadata.get(EXTRAS_KEY)):
        names = info_names(structure.decode(saved, classes_as_dicts=True))
    elif not names:
        names = None
    episodes = dataset.storage.get_episode_metadata(dataset.episode_indices)
    lengths = np.array([episode["total_steps"] for episode in episodes], np.int64)
    return fill(_episodes(dataset, names), lengths, capacity, keep_newest, progress, settings)


def _episodes(dataset: Any, names: PyTree) -> Iterator[Transition]:
    for number, episode in enumerate(dataset.iterate_episodes(), start=1):
        obs, action = (
            map_space(lambda space, x: np.asarray(x, space.dtype), *pair)
            for pair in [
                (dataset.observation_space, episode.observations),
                (dataset.action_space, episode.actions),
            ]
        )
        terminated, truncated = np.array([episode.terminations, episode.truncations], bool)
        if number < len(dataset):
            truncated[-1:] |= ~terminated[-1:]
        extras = jax.tree.map(functools.partial(_info, episode), names)
        before, after = part_of(obs, slice(-1)), part_of(obs, slice(1, None))
        yield Transition(before, action, episode.rewards, terminated, truncated, after, extras)


def _info(episode: Any, name: str) -> PyTree:
    values = nested(episode.infos, name)
    if values is None:
        raise ValueError(f"infos has no {name!r}, only {sorted(episode.infos or ())}.")
    # An entry more than there are steps is the reset's, and comes first.
    return jax.tree.map(lambda leaf: leaf[-len(episode.rewards) :], values)
