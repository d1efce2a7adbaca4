"""Numbers held as the sum of two floats, so that a tiny addition to a large one is not lost."""

from typing import NamedTuple

import jax


class Precise(NamedTuple):
    high: jax.Array
    low: jax.Array

    def plus(self, value: jax.Array | float) -> "Precise":
        high, error = _exact_sum(self.high, value)
        return _exact_sum(high, error + self.low)

    def minus(self, other: "Precise") -> jax.Array:
        return (self.high - other.high) + (self.low - other.low)


def _exact_sum(a: jax.Array, b: jax.Array | float) -> Precise:
    """Knuth's two-sum: the rounded sum, and what the rounding lost."""
    total = a + b
    from_b = total - a
    return Precise(total, (a - (total - from_b)) + (b - from_b))
