"""The mean and variance of weighted values, accurate however large the mean is."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.aliases import AxisName
from jaxreplay.runtime.mapped import MappedAxis


class Pooled(NamedTuple):
    """The mean is `mean + residual`, which together hold more digits than one float."""

    mean: jax.Array
    residual: jax.Array
    variance: jax.Array


class Pool(NamedTuple):
    """What is pooled: the first `dims` axes of an array, and a mapped axis if one is named."""

    dims: int
    axis_name: AxisName | None = None

    def sum(self, values: jax.Array) -> jax.Array:
        return MappedAxis(self.axis_name).sum(values.sum(range(self.dims)))

    def max(self, values: jax.Array) -> jax.Array:
        largest = jax.lax.stop_gradient(values).max(range(self.dims), initial=-jnp.inf)
        return MappedAxis(self.axis_name).max(largest)

    def spread(self, pooled: jax.Array) -> jax.Array:
        return jnp.expand_dims(pooled, range(self.dims))

    def moments(
        self,
        weight: jax.Array,
        values: jax.Array,
        residuals: jax.Array | float = 0,
        variances: jax.Array | float = 0,
    ) -> Pooled:
        """Pools values, or groups with these means and variances. `weight` has the pooled axes.

        A value of weight 0 counts for nothing, even if it is NaN. With no weight at all, every
        result is 0.
        """
        weight = jnp.expand_dims(weight.astype(values.dtype), range(self.dims, values.ndim))
        used, total = weight > 0, self.sum(weight)
        total = jnp.where(total > 0, total, 1)

        def average(terms: jax.Array) -> jax.Array:
            return self.sum(weight * terms) / total

        def distance(centre: jax.Array) -> jax.Array:
            return jnp.where(used, values - self.spread(centre) + residuals, 0)

        # Measured from one of the values, a constant has a variance of exactly 0.
        pivot = self.max(jnp.where(used, values, -jnp.inf))
        pivot = jnp.where(pivot == -jnp.inf, 0, pivot)
        mean = pivot + average(distance(pivot))
        residual = average(distance(mean))
        deviation = distance(mean) - self.spread(residual)
        return Pooled(mean, residual, average(deviation**2 + variances))
