"""Encodes and decodes the *manifest*, the JSON file that says which files make up a checkpoint."""

import json
import re
import zlib
from collections.abc import Callable, Iterator

import jax

from jaxreplay.checkpoints.arguments import Json
from jaxreplay.checks.scalars import is_key

FORMAT_VERSION = 3
NAME = "jaxreplay.json"
DATA_FOLDER = re.compile(r"jaxreplay-data-[0-9a-f]{16}")


class NewerFormatError(ValueError):
    """The checkpoint was written by a later release."""


def encode(contents: Json) -> bytes:
    manifest = {"version": FORMAT_VERSION, "crc32": checksum(contents), "contents": contents}
    return (json.dumps(manifest) + "\n").encode("ascii")


def decode(text: bytes) -> Json:
    """Returns a manifest's contents, after checking its format version and checksum."""
    damaged = ValueError(f"the checkpoint is damaged: {NAME} changed after it was written.")
    try:
        manifest = json.loads(text)
        newer = manifest["version"] > FORMAT_VERSION
        intact = newer or (
            manifest["crc32"] == checksum(manifest["contents"])
            and DATA_FOLDER.fullmatch(manifest["contents"]["data"])
        )
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if newer:
        raise NewerFormatError(
            f"the checkpoint has the newer format version {manifest['version']}, and this "
            f"jaxreplay reads versions up to {FORMAT_VERSION}. Upgrade jaxreplay."
        )
    if not intact:
        raise damaged
    return manifest["contents"]


def check_may_save(address: str, names: set[str], read: Callable[[str], bytes]) -> None:
    """Raises FileExistsError if a save to `address` could destroy anything but a checkpoint.

    `names` lists the files and folders there, and `read` returns a file's content.
    """
    data = {name for name in names if DATA_FOLDER.fullmatch(name)}
    if NAME in names:
        try:
            decode(read(NAME))
            return
        except NewerFormatError as error:
            raise FileExistsError(f"save will not write to {address}: {error}") from None
        except (ValueError, FileNotFoundError):
            if data:  # This is a damaged checkpoint, and not the user's own file of the same name.
                return
    elif names == data:  # There is nothing, or only what an unfinished first save has written.
        return
    raise FileExistsError(
        f"{address} contains {min(names - data)!r} and is not a jaxreplay checkpoint, so save will "
        f"not write to it. Save to a new path, an empty folder or an earlier checkpoint."
    )


def checksum(contents: Json) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True, separators=(",", ":")).encode())


def has_format_3(contents: Json) -> bool:
    return "id" in contents


def files(contents: Json) -> dict[str, int]:
    """Returns the path and the size of every data file that a manifest of format 3 refers to."""
    return {f"{contents['data']}/{part['file']}": part["bytes"] for part in _parts(contents)}


def _parts(contents: Json) -> Iterator[Json]:
    for parts in contents.get("arrays", []):
        yield from parts
    for group in contents.get("groups", []):
        yield from group["blocks"].values()
        for parts in group["tables"].values():
            yield from parts


def checked_metadata(metadata: object) -> Json:
    """Returns a copy of the `metadata` argument of `save`, as it will be read back from JSON."""
    if not isinstance(metadata, dict | None):
        raise TypeError(f"metadata must be a dict, got {type(metadata).__name__}.")
    return _as_json(metadata or {}, "metadata")


def _as_json(value: Json, path: str) -> Json:
    if isinstance(value, dict):
        if others := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"The keys of {path} must be strings, as in JSON, got {others[0]!r}.")
        return {key: _as_json(child, f"{path}[{key!r}]") for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(child, f"{path}[{number}]") for number, child in enumerate(value)]
    if isinstance(value, jax.Array) and is_key(value.dtype):
        raise TypeError(
            f"{path} is a PRNG key, which is not a JSON value. Save "
            f"jax.random.key_data(key).tolist() instead."
        )
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # a NumPy or JAX scalar
        value = value.item()
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"{path} must be a JSON value (a number, string, bool, None, list or dict), got "
            f"{type(value).__name__}. Convert an array with .tolist()."
        )
    return value
