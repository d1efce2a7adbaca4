"""A drop-in replacement for flashbax 0.1.3: `from jaxreplay.compat import flashbax as fbx`.

The submodules have the same names as flashbax's, so `flashbax.vault` becomes
`jaxreplay.compat.flashbax.vault`. If you call `install_as_flashbax()` first, you can leave your
imports of `flashbax` unchanged.
"""

from jaxreplay.compat.flashbax import utils, vault
from jaxreplay.compat.flashbax._install import install_as_flashbax
from jaxreplay.compat.flashbax.buffers import (
    flat_buffer,
    item_buffer,
    make_flat_buffer,
    make_item_buffer,
    make_mixer,
    make_prioritised_flat_buffer,
    make_prioritised_item_buffer,
    make_prioritised_trajectory_buffer,
    make_trajectory_buffer,
    make_trajectory_queue,
    mixer,
    prioritised_flat_buffer,
    prioritised_item_buffer,
    prioritised_trajectory_buffer,
    trajectory_buffer,
    trajectory_queue,
)

__all__ = [
    "flat_buffer",
    "install_as_flashbax",
    "item_buffer",
    "make_flat_buffer",
    "make_item_buffer",
    "make_mixer",
    "make_prioritised_flat_buffer",
    "make_prioritised_item_buffer",
    "make_prioritised_trajectory_buffer",
    "make_trajectory_buffer",
    "make_trajectory_queue",
    "mixer",
    "prioritised_flat_buffer",
    "prioritised_item_buffer",
    "prioritised_trajectory_buffer",
    "trajectory_buffer",
    "trajectory_queue",
    "utils",
    "vault",
]
