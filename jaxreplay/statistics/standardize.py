"""Standardizing advantages."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.checks import options
from jaxreplay.returns import inputs
from jaxreplay.statistics.pooling import Pool


def standardize(
    values: Any, valid: Any = None, *, epsilon: Any = 1e-8, axis_name: Hashable | None = None
) -> jax.Array:
    """Returns `(values - mean) / (std + epsilon)`, with the mean and std of all valid entries.

    Args:
        values: Of any shape, such as advantages `[time, num_envs]`. One value, or several equal
            ones, give 0.
        valid: In `values`' shape, or as in `compute_gae`. Invalid entries give 0, even if NaN.
        epsilon: A scalar that may be traced.
        axis_name: An axis of `vmap` or `shard_map` over which to pool the entries too.

    Example:
        >>> jrp.standardize(jnp.array([1.5, 1.0, jnp.nan]), valid=[1, 1, 0]).tolist()
        [1.0, -1.0, 0.0]
    """
    values = inputs.floats("values", values)
    valid = inputs.optional_flags("valid", valid, values.shape, like="values'")
    return _standardize(values, valid, options.scalar("epsilon", epsilon), axis_name)


@functools.partial(jax.jit, static_argnames="axis_name")
def _standardize(
    values: jax.Array, valid: jax.Array | None, epsilon: jax.Array, axis_name: Hashable | None
) -> jax.Array:
    (values,) = inputs.widen(values)
    valid = inputs.spread(valid, values, default=True)
    mean, residual, variance = Pool(values.ndim, axis_name).moments(valid, values)
    scale = jnp.sqrt(jnp.where(variance > 0, variance, 1)) + epsilon.astype(values.dtype)
    return jnp.where(valid, values - mean - residual, 0) / scale
