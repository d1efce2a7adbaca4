"""Builds and parses layout fingerprints, such as `v1_envs4_room250_1c9f03ab`.

A fingerprint is a string that identifies how the arrays of a buffer or ring must be interpreted. In
the string, `room` is the capacity per environment.

When Flax and Orbax restore a checkpoint, they compare the pytree's keys but not its static fields.
A buffer therefore keeps its fingerprint as the key of its dict `_layout`. Restoring into a buffer
that would misread the arrays then fails with a key mismatch. Never change the fingerprint of an
existing configuration, or users' older checkpoints can no longer be restored.
"""

import re
import zlib
from collections.abc import Iterable
from typing import Any

import jax

from jaxreplay.aliases import PyTree
from jaxreplay.options import FrameStack, Starts
from jaxreplay.storage.packing import Layout, stored_dtype

# Increase this if the meaning of an array in every buffer changes, so that old checkpoints stop
# matching and are not misread.
_VERSION = 1
# This advice is appended to some fingerprints. When a checkpoint does not match, Orbax's error
# shows only the fingerprint, so there is no other way to tell the user what to do.
_HINT = "_if_this_differs_use_jaxreplay_upgrade"


def make(
    layout: Layout,
    spec: PyTree,
    num_envs: int,
    capacity_per_env: int,
    has_tree: bool,
    options: Any,
) -> str:
    """Returns a string, such as `v1_envs4_room250_1c9f03ab`, that identifies a buffer's layout.

    Raw arrays from a checkpoint can be restored directly only into a buffer with the same string.
    """
    leaves = jax.tree.leaves(spec)
    shapes = [(x.shape, str(x.dtype)) for x in leaves]
    texts = ", ".join(map(_option_text, options)) + "," * (len(options) == 1)
    digest = zlib.crc32(f"({shapes}, ({texts}))".encode())
    contents = f"v{_VERSION}_envs{num_envs}_room{capacity_per_env}_{digest:08x}"
    # Release 0.1 stored arrays differently in two cases: on a TPU (`_lanes`), and for small dtypes
    # such as bfloat16 (`_bits`). The suffixes make its checkpoints fail to match in those cases, so
    # that users convert them with `jaxreplay.upgrade`.
    as_bits = any(stored_dtype(x.dtype) != x.dtype for x in leaves)
    changes = "_lanes" * layout.in_lanes + "_bits" * as_bits
    return contents + f"_tree{layout.fan_out}" * has_tree + changes + _HINT * bool(changes)


def _option_text(option: Any) -> str:
    """Returns an option, such as a `FrameStack`, as text to include in the layout's checksum.

    The text must never change. Users' checkpoints contain the checksum, and would stop matching.
    """
    if isinstance(option, FrameStack):
        return (
            f"FrameStack(size={option.size}, axis={option.axis}, concatenate={option.concatenate}, "
            f"padding={option.padding!r}, leaves={option.leaves!r})"
        )
    if isinstance(option, Starts):
        return (
            f"Starts(length={option.length}, burn_in={option.burn_in}, "
            f"cross_episodes={option.cross_episodes}, period={option.period}, "
            f"full_stack={option.full_stack}{', episodes=True' * option.episodes})"
        )
    return repr(option)  # a number, a string or None


def read(fingerprints: Iterable[str]) -> dict[str, Any]:
    """Parses a string such as `v1_envs4_room250_1c9f03ab` into the buffer settings that it records.

    `fingerprints` is a buffer's `_layout` dict, whose only key is that string. Settings that depend
    on the platform are left out. The keys of the result are phrases to use in error messages.
    """
    [fingerprint] = fingerprints
    found = re.match(rf"v{_VERSION}_envs(\d+)_room(\d+)_([0-9a-f]{{8}})(_tree)?", fingerprint)
    if found is None:
        raise ValueError(
            f"the saved _layout is {fingerprint!r}, which comes from a later release. "
            f"Install a newer jaxreplay."
        )
    return {
        "the number of environments": int(found[1]),
        "the capacity of each environment": int(found[2]),
        "the use of scores or priorities": bool(found[4]),
        "the checksum of the example's shapes and dtypes and the other options": found[3],
    }
