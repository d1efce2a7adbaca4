"""Whether two observations are the same one, which decides if a stream has a break."""

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree

# XLA may compute one observation twice, as `next_obs` and as `obs`, and round it differently. So
# floats of 32 bits or more count as the same if they are at most this many neighbours apart.
ULPS = 4


def same_observation(left: PyTree, right: PyTree, rows: tuple[int, ...]) -> jax.Array:
    """Compares trees with leaves `[*rows, ...]`, giving one flag per row."""
    same = jnp.ones(rows, bool)
    for leaf in jax.tree.leaves(jax.tree.map(_same_values, left, right)):
        same &= leaf.all(range(len(rows), leaf.ndim))
    return same


def _same_values(a: jax.Array, b: jax.Array) -> jax.Array:
    if jnp.issubdtype(a.dtype, jnp.complexfloating):
        return _same_values(a.real, b.real) & _same_values(a.imag, b.imag)
    if not jnp.issubdtype(a.dtype, jnp.floating):
        return a == b
    both_nan = jnp.isnan(a) & jnp.isnan(b)
    if a.dtype.itemsize == 1:
        return both_nan | (a == b)
    x, y = _ordinal(a), _ordinal(b)
    if a.dtype.itemsize == 2:
        return both_nan | (x == y)
    close = (x <= y + ULPS) & (y <= x + ULPS) & jnp.isfinite(a) & jnp.isfinite(b)
    return both_nan | (x == y) | close


def _ordinal(value: jax.Array) -> jax.Array:
    """Numbers the floats in order, so that neighbours differ by 1 and both zeros are 0."""
    bits = jax.lax.bitcast_convert_type(value, jnp.dtype(f"int{8 * value.dtype.itemsize}"))
    return jnp.where(bits < 0, jnp.iinfo(bits.dtype).min - bits, bits)
