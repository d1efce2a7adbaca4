"""Event counts per environment, as two 32-bit words so that they need no x64."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

EVENTS = ("overwritten", "evicted", "breaks", "refused")


class Counts(struct.PyTreeNode):
    low: jax.Array  # uint32 [num_envs, len(EVENTS)]
    high: jax.Array

    @classmethod
    def zeros(cls, num_envs: int) -> Self:
        return cls(*(jnp.zeros((num_envs, len(EVENTS)), jnp.uint32) for _ in range(2)))

    def add(self, **events: jax.Array) -> Self:
        """Adds a count, `[num_envs]`, to each event named."""
        nothing = jnp.zeros(len(self.low), jnp.uint32)
        added = jnp.stack([events.get(name, nothing).astype(jnp.uint32) for name in EVENTS], -1)
        low = self.low + added
        return self.replace(low=low, high=self.high + (low < added).astype(jnp.uint32))

    def totals(self) -> dict[str, jax.Array]:
        totals = (self.high.astype(float) * 2.0**32 + self.low.astype(float)).sum(0)
        return dict(zip(EVENTS, totals, strict=True))
