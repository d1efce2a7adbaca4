"""Compares a step's `obs` with the previous `next_obs`, to detect resets that had no flag.

If the two differ, the environment was reset, even if neither `terminated` nor `truncated` was set.
"""

import collections
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.aliases import PyTree

# XLA may compute the same observation twice, once as `next_obs` and once as `obs`, and round it
# differently. Two float32 or float64 values therefore count as equal if they are at most this many
# representable floats apart (ULPs, or units in the last place).
_ULPS = 4
# Comparing many small arrays one by one is slow to compile. So small arrays of one dtype are
# concatenated, if there are more than `_MAX_SEPARATE_LEAVES` of them. "Small" means at most
# `_SMALL_LEAF_SIZE` elements.
_MAX_SEPARATE_LEAVES, _SMALL_LEAF_SIZE = 8, 256


def same_observation(left: PyTree, right: PyTree, rows: tuple[int, ...]) -> jax.Array:
    """Returns whether two batches of observations match, as a boolean array of shape `rows`."""
    differs = jnp.zeros(rows, bool)
    for a, b in zip(_join_small_leaves(left, rows), _join_small_leaves(right, rows), strict=True):
        differs |= _differs(a, b, len(rows))
    return ~differs


def _join_small_leaves(tree: PyTree, rows: tuple[int, ...]) -> list[jax.Array]:
    """Returns the arrays in `tree`, concatenating small ones of the same dtype if there are many.

    The caller compares the arrays one by one, which is slow to compile if there are many of them.
    """
    large: list[jax.Array] = []
    small: dict[jnp.dtype, list[jax.Array]] = collections.defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        (small[leaf.dtype] if leaf.size <= _SMALL_LEAF_SIZE * math.prod(rows) else large).append(
            leaf
        )
    for leaves in small.values():
        if len(leaves) > _MAX_SEPARATE_LEAVES:
            leaves = [jnp.concatenate([leaf.reshape(*rows, -1) for leaf in leaves], -1)]
        large += leaves
    return large


def _differs(a: jax.Array, b: jax.Array, row_axes: int) -> jax.Array:
    """Returns whether `a` and `b` differ anywhere, for each entry of a batch.

    The first `row_axes` axes are the batch axes, and they form the shape of the result.
    """
    # The booleans are cast to integers as wide as the inputs, up to 32 bits. XLA uses a CPU's fast
    # vector instructions for the comparison only if those widths match.
    differ = (~same_values(a, b)).astype(f"uint{8 * min(a.dtype.itemsize, 4)}")
    return differ.max(range(row_axes, a.ndim), initial=0) > 0


def same_values(a: Any, b: Any, xp: ModuleType = jnp) -> Any:
    """Compares two arrays elementwise. With `xp=np`, it does so on the host."""
    if jnp.issubdtype(a.dtype, jnp.complexfloating):
        return same_values(a.real, b.real, xp) & same_values(a.imag, b.imag, xp)
    if not jnp.issubdtype(a.dtype, jnp.floating):
        return a == b
    both_nan = xp.isnan(a) & xp.isnan(b)
    if a.dtype.itemsize == 1:
        return both_nan | (a == b)
    x, y = _ordinal(a, xp), _ordinal(b, xp)
    if a.dtype.itemsize == 2:
        return both_nan | (x == y)
    close = (x <= y + _ULPS) & (y <= x + _ULPS) & xp.isfinite(a) & xp.isfinite(b)
    return both_nan | (x == y) | close


def _ordinal(value: Any, xp: ModuleType) -> Any:
    """Maps floats to integers so that adjacent floats differ by 1, and both zeros map to 0."""
    bits = value.view(f"int{8 * value.dtype.itemsize}")
    return xp.where(bits < 0, jnp.iinfo(bits.dtype).min - bits, bits)
