"""Whether two observations are the same one, which decides if a stream has a break."""

import collections
import math

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree

# XLA may compute one observation twice, as `next_obs` and as `obs`, and round it differently. So
# floats of 32 bits or more count as the same if they are at most this many neighbours apart.
ULPS = 4
_MANY, _SMALL = 8, 256  # leaves; elements in one row of a leaf


def same_observation(left: PyTree, right: PyTree, rows: tuple[int, ...]) -> jax.Array:
    """Compares trees with leaves `[*rows, ...]`, giving one flag per row."""
    differs = jnp.zeros(rows, bool)
    for a, b in zip(_joined(left, rows), _joined(right, rows), strict=True):
        differs |= _differs(a, b, len(rows))
    return ~differs


def _joined(tree: PyTree, rows: tuple[int, ...]) -> list[jax.Array]:
    """The leaves, with many small ones of a dtype as one. Compile time would grow faster apart."""
    large: list[jax.Array] = []
    small: dict[jnp.dtype, list[jax.Array]] = collections.defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        (small[leaf.dtype] if leaf.size <= _SMALL * math.prod(rows) else large).append(leaf)
    for leaves in small.values():
        if len(leaves) > _MANY:
            leaves = [jnp.concatenate([leaf.reshape(*rows, -1) for leaf in leaves], -1)]
        large += leaves
    return large


def _differs(a: jax.Array, b: jax.Array, row_axes: int) -> jax.Array:
    # A CPU compares many values at once only if the results are as wide as they are.
    differ = (~_same_values(a, b)).astype(f"uint{8 * min(a.dtype.itemsize, 4)}")
    return differ.max(range(row_axes, a.ndim), initial=0) > 0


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
