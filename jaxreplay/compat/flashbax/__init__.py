"""flashbax 0.1.3's factories, over rings: `from jaxreplay.compat import flashbax as fbx`.

The modules have flashbax's names, so that a program's other imports need only the same prefix.
"""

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
]
