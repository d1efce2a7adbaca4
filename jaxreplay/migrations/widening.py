"""Opens a stored buffer into one with a smaller `min_episode_length`.

Such a buffer has a longer circular array of observations. Observations that wrapped around the end
of the stored array must move, and so must the positions that the transitions record for them.
"""

from typing import NamedTuple

import numpy as np

from jaxreplay.storage.observations import readable_slots_for
from jaxreplay.storage.store import Buffer


def moved_slots(
    buffer: Buffer, min_episode_length: int, slot: np.ndarray, first: np.ndarray
) -> np.ndarray:
    """Converts observations' positions in a checkpoint of `save` to their positions in `buffer`.

    `min_episode_length` is the checkpoint's, and `first` is the position of the oldest observation
    in the same environment. That observation keeps its position.
    """
    slots = buffer._observations.slots
    saved_slots = slots - extra_slots(buffer, min_episode_length)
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


def extra_slots(buffer: Buffer, min_episode_length: int) -> int:
    """Returns how many more observations `buffer` has room for than with `min_episode_length`."""
    capacity_per_env = buffer._capacity_per_env
    return buffer._observations.readable - readable_slots_for(capacity_per_env, min_episode_length)
