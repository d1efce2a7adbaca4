"""Opens a stored buffer into one with a smaller `min_episode_length`.

Such a buffer has a longer circular array of observations. Observations that wrapped around the end
of the stored array must move, and so must the positions that the transitions record for them.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.checks.raw_state import look_up, look_up_array
from jaxreplay.options import Prioritized
from jaxreplay.storage.allocating import empty
from jaxreplay.storage.layout import fingerprint
from jaxreplay.storage.metadata import Metadata
from jaxreplay.storage.parts.observations import (
    USUAL_EPISODE_LENGTH,
    min_episode_length_for,
    readable_slots_for,
)
from jaxreplay.storage.store import Buffer, Store


def moved_slots(
    buffer: Buffer, min_episode_length: int, slot: np.ndarray, first: np.ndarray
) -> np.ndarray:
    """Converts observations' positions in a checkpoint of `save` to their positions in `buffer`.

    `min_episode_length` is the checkpoint's, and `first` is the position of the oldest observation
    in the same environment. That observation keeps its position.
    """
    slots = buffer._observations.slots
    saved_slots = slots - _extra_slots(buffer, min_episode_length)
    return ((first + (slot.astype(np.int64) - first) % saved_slots) % slots).astype(slot.dtype)


class Widening(NamedTuple):
    """Inserts empty slots after each environment's newest observation, in raw checkpoint arrays."""

    extra: int
    newest_slot: np.ndarray  # [num_envs, 1]

    def observations(self, values: np.ndarray) -> np.ndarray:
        """Takes and returns one leaf of the observations, as `[num_envs, slots, width]`."""
        envs, slots, width = values.shape
        wider = np.zeros((envs, slots + self.extra, width), values.dtype)
        wider[np.arange(envs)[:, None], self._moved(np.arange(slots)[None])] = values
        return wider

    def headers(self, words: np.ndarray) -> np.ndarray:
        """Takes and returns the headers, as `[num_envs, slots, words]`. `obs_slot` is word 0."""
        return np.dstack([self._moved(words[..., 0]).astype(words.dtype), words[..., 1:]])

    def _moved(self, slot: np.ndarray) -> np.ndarray:
        return slot + self.extra * (slot > self.newest_slot)


def find_widening(state: Mapping[str, Any], like: Store) -> Widening | None:
    """Returns a `Widening` if `state` matches `like` except for a larger `min_episode_length`."""
    if not isinstance(like, Buffer):
        return None
    own, observations = Metadata(like), like._observations
    # The saved value is not recorded. It is either the earlier default, or it follows from the
    # length of the saved arrays, unless they are packed for a TPU.
    lengths = [USUAL_EPISODE_LENGTH]
    for array in jax.tree.leaves(look_up(state, ("_observations", "frames", "items")))[:1]:
        slots = array.shape[len(own.vmapped_shape)] // like._streams.num_envs - 1
        readable = observations.readable + slots - observations.slots
        lengths.append(min_episode_length_for(own.capacity_per_env, readable))
    priority = Prioritized() if own.prioritized else None
    for length in lengths:
        shape = own.spec, like.num_envs, own.capacity_per_env, priority, None, length
        make = functools.partial(
            empty, Buffer, *shape, own.frame_stack, own.starts, own.differentiable
        )
        saved, earlier = look_up(state, ("_layout",)), jax.eval_shape(make)._layout
        if _extra_slots(like, length) > 0 and fingerprint.read(saved) == fingerprint.read(earlier):
            newest = look_up_array(
                state, ("_observations", "newest_slot"), observations.newest_slot
            )
            return Widening(_extra_slots(like, length), np.asarray(newest).reshape(-1, 1))
    return None


def _extra_slots(buffer: Buffer, min_episode_length: int) -> int:
    """Returns how many more observations `buffer` has room for than with `min_episode_length`."""
    capacity_per_env = buffer._streams.capacity_per_env
    return buffer._observations.readable - readable_slots_for(capacity_per_env, min_episode_length)
