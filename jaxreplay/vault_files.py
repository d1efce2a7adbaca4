"""Reads and creates the files of a flashbax Vault, in version 1 of its format.

`metadata.json` describes the pytree of the steps, as nested dicts and lists. Each leaf is saved as
a Zarr array of shape `[environments, time, ...]`. All the arrays share one database in
TensorStore's OCDBT format. The time axis is declared far longer than the data, and the saved number
`vault_index` says how many steps have been written.
"""

import json
from pathlib import Path
from typing import Any

import jax
import tensorstore

from jaxreplay.aliases import PyTree
from jaxreplay.checks.pytrees import names_of

METADATA, INDEX = "metadata.json", "vault_index"


def read_metadata(folder: Path) -> dict[str, Any]:
    try:
        metadata = json.loads((folder / METADATA).read_bytes())
        version, _ = metadata["version"], metadata["structure_shape"]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{folder / METADATA} is not a Vault's: {error!r}.") from error
    if version // 1 != 1:
        raise ValueError(f"This Vault has version {version}, and only 1.x can be read.")
    return metadata


def as_json(tree: PyTree) -> Any:
    """Converts a pytree to plain nested dicts and lists, for the Vault's `metadata.json`.

    Entries that contain no leaves, such as None or an empty dict, are left out.
    """
    if jax.tree_util.all_leaves([tree]):
        return tree
    children = jax.tree_util.tree_leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    children = [(keys, child) for keys, child in children if jax.tree.leaves(child)]
    if any(isinstance(keys[0], jax.tree_util.SequenceKey) for keys, _ in children):
        return [as_json(child) for _, child in children]
    return {names_of(keys)[0]: as_json(child) for keys, child in children}


def name_of(keys: Any) -> str:
    """Returns the name under which a Vault saves the array at the pytree path `keys`.

    As in flashbax, `tree["obs"]["image"]` is named "obs.image.". A list index adds only a dot, so
    `tree["obs"][0]` is named "obs..".
    """
    return "".join(f"{getattr(key, 'key', getattr(key, 'name', ''))}." for key in keys)


def names_in(tree: PyTree) -> list[str]:
    return [name_of(keys) for keys, _ in jax.tree_util.tree_leaves_with_path(tree)]


def check_same_fields(name: str, tree: PyTree, saved: PyTree) -> None:
    ours, theirs = (sorted(x[:-1] for x in names_in(each)) for each in (tree, saved))
    if ours != theirs:
        raise ValueError(f"{name} has the fields {ours}, but the Vault has {theirs}.")


def open_array(folder: Path, name: str, **options: Any) -> Any:
    try:
        return tensorstore.open(_spec(folder, name), **options).result()
    except ValueError as error:
        raise ValueError(f"The Vault in {folder} lacks {name!r}, or is damaged.") from error


def create_array(
    folder: Path, name: str, shape: tuple[int, ...], dtype: Any, **metadata: Any
) -> None:
    spec = _spec(folder, name) | {"metadata": metadata}
    tensorstore.open(spec, create=True, shape=shape, dtype=dtype).result()


def _spec(folder: Path, name: str) -> dict[str, Any]:
    base = {"driver": "file", "path": f"{folder}/"}
    return {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
