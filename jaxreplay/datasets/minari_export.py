"""Exporting a buffer as a Minari dataset."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.aliases import PyTree
from jaxreplay.checks.packages import require
from jaxreplay.checks.scalars import is_key
from jaxreplay.datasets.filling import part_of, progress_bar, rows_per_chunk
from jaxreplay.io import structure
from jaxreplay.operations.queries import size, stats
from jaxreplay.records import Transition
from jaxreplay.storage import Buffer, Cursor, Facts, Ranked, check_store

EXTRAS_KEY = "jaxreplay_extras"  # in a dataset's metadata: the structure of the extras
MinariDataset: TypeAlias = Any  # Minari may not be installed to give it a type


class Metadata(TypedDict, total=False):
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
    buffer: Buffer, dataset_id: str, *, progress: bool = True, **metadata: Unpack[Metadata]
) -> MinariDataset:
    """Writes all that a buffer holds as a new, local Minari dataset, and returns it.

    Episodes come environment by environment, oldest first, in single frames and with no lossy
    compression. One that is still running ends with neither flag. Extras go into `infos`.

    Args:
        buffer: From `init`.
        dataset_id: Such as "cartpole/dqn-v0". An existing dataset is never overwritten.
        progress: Show a progress bar.
        **metadata: For `minari.create_dataset_from_buffers`, such as `env` or `author`. Without
            `env` or spaces, the spaces are boxes that span each leaf's dtype.

    Example:
        >>> step = jrp.Transition(0.0, 0, 1.0, True, False, 1.0)
        >>> buffer = jrp.add(jrp.add(jrp.init(step, 8), step), step)
        >>> jrp.datasets.to_minari(buffer, "two-steps-v0", progress=False).total_episodes
        2
    """
    check_store(buffer, Buffer)
    if Facts(buffer).shards is not None:
        raise ValueError("to_minari reads one device: save this buffer, and load it onto one.")
    minari, spec = require("minari", "datasets"), Facts(buffer).spec
    for path, leaf in jax.tree.leaves_with_path(spec):
        if is_key(leaf.dtype) or leaf.dtype.kind not in "biuf":
            raise TypeError(
                f"Minari cannot hold {jax.tree_util.keystr(path)[1:]}, of dtype {leaf.dtype}."
            )
    if metadata.get("env") is None:
        metadata.setdefault("observation_space", _space(spec.obs))
        metadata.setdefault("action_space", _space(spec.action))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*(is set to|env_spec is) None", UserWarning)
        dataset = minari.create_dataset_from_buffers(
            dataset_id, [], jpeg_encoding=False, **metadata
        )
    with contextlib.ExitStack() as unfinished:
        unfinished.callback(minari.delete_dataset, dataset_id)
        dataset.storage.update_metadata({EXTRAS_KEY: structure.encode(spec.extras)})
        with progress_bar("Exporting", int(size(buffer)), progress) as advance:
            dataset.storage.update_episodes(map(_for_minari, _episodes(buffer, advance)))
        unfinished.pop_all()
    return minari.load_dataset(dataset_id)


def info_names(extras: PyTree) -> PyTree:
    """The name in `infos` of each leaf."""
    return jax.tree.map_with_path(
        lambda path, _: jax.tree_util.keystr(path, simple=True, separator="/") or "extras", extras
    )


def _episodes(buffer: Buffer, advance: Any) -> Iterator[Transition]:
    rows = min(rows_per_chunk(Facts(buffer).spec), Facts(buffer).room)
    for env, held in enumerate(stats(buffer).sizes.tolist()):
        running: list[Transition] = []
        for first in range(0, held, rows):
            count = min(rows, held - first)
            chunk = jax.device_get(_read(buffer, env, first + np.arange(rows) % count))
            ends = np.flatnonzero((chunk.terminated | chunk.truncated)[:count]) + 1
            for start, stop in itertools.pairwise(sorted({0, *ends, count})):
                running.append(part_of(chunk, slice(start, stop)))
                if stop in ends or first + stop == held:
                    yield jax.tree.map(lambda *leaves: np.concatenate(leaves), *running)
                    running = []
            advance(count)


@jax.jit
def _read(buffer: Buffer, env: jax.Array, rank: jax.Array) -> Transition:
    env, rank = jnp.full(rank.shape, env, jnp.int32), rank.astype(jnp.int32)
    index = Ranked(buffer, drawable=False).index(env, rank, jnp.array(True))
    return Cursor.at(buffer, index).as_added()


def _for_minari(steps: Transition) -> Any:
    names, extras = map(jax.tree.leaves, (info_names(steps.extras), steps.extras))
    obs = jax.tree.map(lambda a, b: np.concatenate([a[:1], b]), steps.obs, steps.next_obs)
    return require("minari.data_collector", "datasets").EpisodeBuffer(
        observations=_plain(obs),
        actions=_plain(steps.action),
        rewards=steps.reward,
        terminations=steps.terminated,
        truncations=steps.truncated,
        # Minari has an entry for the reset too.
        infos={
            n: np.concatenate([np.zeros_like(x[:1]), x]) for n, x in zip(names, extras, strict=True)
        },
    )


def _plain(tree: PyTree) -> PyTree:
    """The same leaves in plain dicts and tuples, which is all that Minari knows."""
    if hasattr(tree, "dtype"):
        return tree
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    plain = {jax.tree_util.keystr(p, simple=True): _plain(x) for p, x in children if x is not None}
    return tuple(plain.values()) if type(tree) in (list, tuple) else plain


def _space(spec: PyTree) -> Any:
    spaces, spec = require("gymnasium.spaces", "datasets"), _plain(spec)
    if isinstance(spec, dict):
        return spaces.Dict({key: _space(child) for key, child in spec.items()})
    if isinstance(spec, tuple):
        return spaces.Tuple(map(_space, spec))
    low, high = (0, 1) if spec.dtype == bool else (-np.inf, np.inf)
    if spec.dtype.kind in "iu":
        low, high = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    return spaces.Box(low, high, spec.shape, spec.dtype.type)
