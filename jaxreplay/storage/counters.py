"""The event counters that `stats` reports, kept separately for each environment.

Each counter is split into two uint32s, so it can count past 2**32 without JAX's x64 mode.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from typing_extensions import Self

# "breaks" counts the times an environment was reset with neither `terminated` nor `truncated` set.
# "refused" counts the steps and updates that were rejected, such as a NaN priority.
EVENTS = ("overwritten", "evicted", "breaks", "refused")
# `clear` keeps the counts, but `can_sample` must know whether a buffer has evicted since then. So
# `clear` sets the highest bit of the evictions' count, and the next eviction removes that bit.
_CLEARED = np.array([[2**31 * (event == "evicted") for event in EVENTS]], np.uint32)


def add_with_carry(
    high: jax.Array, low: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds a uint32 `count` to the counter `high * 2**32 + low`, and returns its new halves."""
    low = low + count
    return high + (low < count).astype(jnp.uint32), low


def join_halves(high: Any, low: Any) -> Any:
    return np.asarray(high, np.uint64) << np.uint64(32) | np.asarray(low, np.uint64)


def split_halves(count: Any) -> tuple[Any, Any]:
    return np.divmod(count, np.uint64(2**32))


class Counts(struct.PyTreeNode):
    low: jax.Array  # uint32 [num_envs, len(EVENTS)]
    high: jax.Array

    @classmethod
    def zeros(cls, num_envs: int) -> Self:
        return cls(*(jnp.zeros((num_envs, len(EVENTS)), jnp.uint32) for _ in range(2)))

    def add(self, **events: jax.Array) -> Self:
        """Returns the counters plus amounts of shape `[num_envs]`, as in `add(evicted=n)`."""
        # Build an array with one column per event, using `jnp.where`. Stacking the columns with
        # `jnp.stack` would be simpler, but would cost a GPU an extra kernel.
        column = np.arange(len(EVENTS))[None]
        added = jnp.zeros_like(self.low)
        for name, count in events.items():
            is_its_column = column == EVENTS.index(name)
            added = jnp.where(is_its_column, count.astype(jnp.uint32)[:, None], added)
        high, low = add_with_carry(self.high, self.low, added)
        return self.replace(low=low, high=high)

    @property
    def high_count(self) -> jax.Array:
        return self.high & np.uint32(2**31 - 1)

    def after_clear(self) -> Self:
        return self.replace(high=self.high | _CLEARED)

    def after_evicting(self, count: jax.Array) -> Self:
        """Records whether each environment has just evicted. `count` is `[num_envs]`."""
        return self.replace(high=jnp.where(count[:, None] > 0, self.high_count, self.high))

    def recently_evicted(self, limit: int) -> jax.Array:
        """Returns each environment's evictions up to `limit`, or 0 if it had none since `clear`."""
        low, high = (half[:, EVENTS.index("evicted")] for half in (self.low, self.high))
        count = jnp.where(high > 0, limit, jnp.minimum(low, limit).astype(jnp.int32))
        return jnp.where(high >> 31 > 0, 0, count)

    def totals(self) -> dict[str, jax.Array]:
        """Returns each event's count, summed over the environments, as a float."""
        totals = (self.high_count.astype(float) * 2.0**32 + self.low.astype(float)).sum(0)
        return dict(zip(EVENTS, totals, strict=True))
