"""Keeping bfloat16, and floats and integers of under 16 and 8 bits, as plain integers.

XLA cannot scatter these dtypes on every platform. Where it cannot, it converts the whole array to
a wider one and back on each write, which also changes the bits of some NaNs.
"""

from typing import Any

import jax
import jax.numpy as jnp


def stored_dtype(dtype: Any) -> Any:
    if dtype == jnp.bfloat16:
        return jnp.dtype(jnp.uint16)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1:
        return jnp.dtype(jnp.uint8)
    if jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8:
        return jnp.dtype(jnp.int8)
    return dtype


def encode(values: jax.Array) -> jax.Array:
    """Floats become their bits, and integers keep their value. Encoding again changes nothing."""
    stored = stored_dtype(values.dtype)
    if stored == values.dtype:
        return values
    if jnp.issubdtype(values.dtype, jnp.floating):
        values = jax.lax.bitcast_convert_type(values, _unsigned(values.dtype))
    return values.astype(stored)


def decode(values: jax.Array, dtype: Any) -> jax.Array:
    if dtype == values.dtype:
        return values
    if jnp.issubdtype(dtype, jnp.floating):
        return jax.lax.bitcast_convert_type(values.astype(_unsigned(dtype)), dtype)
    return values.astype(dtype)


def _unsigned(floating: Any) -> Any:
    return jnp.dtype(f"uint{jnp.finfo(floating).bits}")
