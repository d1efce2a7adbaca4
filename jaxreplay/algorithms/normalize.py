"""`Normalizer` and `standardize`, which rescale values by their mean and standard deviation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import struct
from typing_extensions import Self

from jaxreplay.aliases import ArrayLike, AxisName, PyTree, Scalar, Shape
from jaxreplay.checks import arrays, overflow, pytrees, scalars, series
from jaxreplay.xla.jitting import jit
from jaxreplay.xla.sharding import MappedAxis

# `Normalizer.update` skips any observation that has a value beyond this magnitude. Larger values
# could overflow float32 when they are squared and summed for the variance.
_LARGEST = 1e15


class Normalizer(struct.PyTreeNode):
    """Tracks a running mean and standard deviation, and uses them to normalize observations.

    The data may be any pytree of arrays, and every array entry has its own statistics. Make a
    normalizer with `Normalizer.init`. It is immutable, so `update` returns a new normalizer. Before
    the first update, `normalize` leaves values unchanged.

    The statistics stay accurate in float32 after billions of rows, and also when the mean is much
    larger than the standard deviation.

    Example:
        >>> normalizer = jrp.Normalizer.init({"obs": jnp.zeros(2)})
        >>> normalizer = normalizer.update({"obs": jnp.array([[1.0, 7.0], [5.0, 7.0]])})
        >>> normalizer.mean["obs"].tolist(), normalizer.std["obs"].tolist()
        ([3.0, 7.0], [2.0, 0.0])
        >>> normalizer.normalize({"obs": jnp.array([7.0, 8.0])})["obs"].tolist()
        [2.0, 1.0]
    """

    # A pytree shaped like one observation, with a running mean and variance in place of each array.
    _moments: PyTree
    _count: Precise
    _refused: Precise  # How many observations `update` skipped for a NaN or a huge value.
    _epsilon: jax.Array

    @classmethod
    def init(cls, example: PyTree, *, epsilon: Scalar = 1e-8) -> Self:
        """Returns a normalizer that has seen no data yet.

        Args:
            example: One row of data, such as one observation, without a batch axis. It may be any
                pytree of real-valued arrays or `jax.ShapeDtypeStruct`s.
            epsilon: The threshold below which an entry counts as constant. If an entry's standard
                deviation is at most `epsilon`, `normalize` subtracts the mean but does not divide.

        Returns:
            A `Normalizer` for data with the structure and shapes of `example`.

        Example:
            >>> float(jrp.Normalizer.init(0.0).normalize(3.0))
            3.0
        """
        spec = arrays.describe("example", example)
        dtypes = [leaf.dtype for leaf in jax.tree.leaves(spec)]
        if not dtypes or not all(map(scalars.is_real, dtypes)):
            raise TypeError(f"example must hold arrays of real numbers, got dtypes {dtypes}.")
        count, refused = (Precise(jnp.zeros((), float), jnp.zeros((), float)) for _ in range(2))
        threshold = jnp.array(scalars.scalar("epsilon", epsilon), jnp.float32)
        moments = jax.tree.map(lambda leaf: Moments.zeros(_statistics_spec(leaf)), spec)
        return cls(moments, count, refused, threshold)

    @property
    def mean(self) -> PyTree:
        """The mean of the rows seen so far, as a pytree with the example's structure and shapes."""
        return self._map(lambda moments: moments.mean.high)

    @property
    def std(self) -> PyTree:
        """The population standard deviation of the rows seen so far, shaped like `mean`."""
        return self._map(lambda moments: jnp.sqrt(moments.variance.high))

    @property
    def count(self) -> jax.Array:
        """The number of rows included in the statistics, as a float."""
        return self._count.high

    @property
    def refused(self) -> jax.Array:
        """The number of rows that `update` rejected for a NaN or a value beyond ±1e15."""
        return self._refused.high

    def update(
        self, batch: PyTree, *, mask: ArrayLike | None = None, axis_name: AxisName | None = None
    ) -> Self:
        """Returns a new normalizer whose statistics also include the rows of `batch`.

        A row that contains a NaN or a value beyond ±1e15 is left out, and is counted in `refused`.

        Args:
            batch: A pytree like the example, whose leaves have any number of leading batch axes.
            mask: An optional boolean array with the shape of those batch axes, such as a sampled
                batch's `valid`. Rows where it is false are left out.
            axis_name: The name of a `vmap` or `shard_map` axis. If given, the batches at all
                positions along the axis are included, so copies of one normalizer stay equal.

        Returns:
            The updated `Normalizer`.

        Example:
            >>> float(jrp.Normalizer.init(0.0).update([1, 3, 100], mask=[1, 1, 0]).mean)
            2.0
        """
        batch, axes = self._check("batch", batch)
        mask = arrays.mask(mask, axes)
        return cast(Self, _update(self, batch, mask, axes.shape, axis_name))

    def merge(self, other: Self) -> Self:
        """Combines the statistics of this normalizer and another one.

        Args:
            other: A normalizer for data of the same structure and shapes.

        Returns:
            A `Normalizer` that includes the rows of both, and has this normalizer's `epsilon`.

        Example:
            >>> empty = jrp.Normalizer.init(0.0)
            >>> float(empty.update([1, 1, 1]).merge(empty.update(5)).mean)
            2.0
        """
        if not isinstance(other, Normalizer):
            raise TypeError(f"other must be a Normalizer, got {type(other).__name__}.")
        pytrees.conform("other.mean", other.mean, self._spec(), arrays.Axes(hints=False))
        return cast(Self, _merge(self, other))

    def merge_across(self, axis_name: AxisName) -> Self:
        """Combines the statistics of all normalizers along an axis of `vmap` or `shard_map`.

        A row that several of the normalizers have seen is counted once for each of them, so merging
        after every update would count old rows repeatedly. To keep copies of a normalizer equal
        during training, pass `axis_name` to `update` instead.

        Args:
            axis_name: The name of the mapped axis.

        Returns:
            The combined `Normalizer`, which is the same at every position along the axis.

        Example:
            >>> def one(rows):
            ...     return jrp.Normalizer.init(0.0).update(rows).merge_across("agents").mean
            >>> jax.vmap(one, axis_name="agents")(jnp.array([[1.0], [3.0]])).tolist()
            [2.0, 2.0]
        """
        # `_spec` is called only as a check. It raises if `self` holds several normalizers, as
        # `jax.vmap` returns them, and this method was called outside `vmap`.
        self._spec()
        return cast(Self, _merge_across(self, axis_name))

    def normalize(self, values: PyTree) -> PyTree:
        """Returns `(values - mean) / std`.

        An entry whose standard deviation is at most `epsilon` is not divided.

        Args:
            values: A pytree like the example, whose leaves have any number of leading batch axes.

        Returns:
            A pytree of floats with the structure and shapes of `values`.

        Example:
            >>> float(jrp.Normalizer.init(0.0).update([1, 5]).normalize(7))
            2.0
        """
        return _transform(self, self._check("values", values)[0], inverse=False)

    def denormalize(self, values: PyTree) -> PyTree:
        """Returns `values * std + mean`, which undoes `normalize`.

        Args:
            values: A pytree like the example, whose leaves have any number of leading batch axes.

        Returns:
            A pytree of floats with the structure and shapes of `values`.

        Example:
            >>> float(jrp.Normalizer.init(0.0).update([1, 5]).denormalize(2))
            7.0
        """
        return _transform(self, self._check("values", values)[0], inverse=True)

    def _map(self, function: Callable[..., Any], *trees: PyTree) -> PyTree:
        """Calls `function(moments, *leaves)` for each array of an observation."""
        return jax.tree.map(
            function, self._moments, *trees, is_leaf=lambda x: isinstance(x, Moments)
        )

    def _spec(self) -> PyTree:
        """Returns the shapes of one observation, with the dtypes that the statistics use."""
        if stacked := self._epsilon.shape:
            raise ValueError(
                f"This is a stack of normalizers, of shape {stacked}, but the method works on one "
                "normalizer. Call the method inside jax.vmap."
            )
        return arrays.describe("mean", self.mean)

    def _check(self, name: str, tree: PyTree) -> tuple[PyTree, arrays.Axes]:
        """Returns the batch `tree` with arrays as its leaves, and the batch's axes."""
        spec = self._spec()
        leaf_name, leaf_spec, first = pytrees.PytreeChecker(name, spec).pair(tree)[0]
        shape = arrays.as_array(leaf_name, first).shape
        axes = arrays.Axes(("*rows",), shape[: max(len(shape) - leaf_spec.ndim, 0)], hints=False)
        return pytrees.conform(name, tree, spec, axes), axes


def _statistics_spec(spec: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype for the mean and variance of an array like `spec`."""
    return jax.ShapeDtypeStruct(
        spec.shape, spec.dtype if spec.dtype == jnp.float64 else jnp.float32
    )


def _count_rows(pool: BatchAxes, rows: jax.Array) -> Precise:
    """Counts the true values in `rows` exactly."""
    # One float32 cannot hold a count above 2**24 exactly. So split the count into a multiple of
    # 4096 and a remainder, which both fit. `plus(0.0)` then moves as much as possible into the
    # first float.
    count = pool.sum(rows.astype(jnp.int32))
    return Precise((count - count % 4096).astype(float), (count % 4096).astype(float)).plus(0.0)


@jit("rows", "axis_name")
def _update(
    normalizer: Normalizer,
    batch: PyTree,
    mask: jax.Array | None,
    rows: Shape,
    axis_name: AxisName | None,
) -> Normalizer:
    batch = jax.lax.stop_gradient(overflow.cast(batch, normalizer._spec()))
    pool = BatchAxes(len(rows), axis_name)
    used = mask = jnp.ones(rows, bool) if mask is None else mask
    for leaf in jax.tree.leaves(batch):
        used &= (jnp.abs(leaf) <= _LARGEST).all(range(len(rows), leaf.ndim))
    moments = jax.tree.map(lambda leaf: Moments.of(pool.moments(used, leaf)), batch)
    counts = _count_rows(pool, used), _count_rows(pool, mask & ~used)
    return _merge(normalizer, Normalizer(moments, *counts, normalizer._epsilon))


@jit()
def _merge(a: Normalizer, b: Normalizer) -> Normalizer:
    return a.replace(
        _moments=a._map(lambda ours, theirs: ours.merge(a.count, theirs, b.count), b._moments),
        _count=a._count.plus(b._count.high).plus(b._count.low),
        _refused=a._refused.plus(b._refused.high).plus(b._refused.low),
    )


@jit("axis_name")
def _merge_across(normalizer: Normalizer, axis_name: AxisName) -> Normalizer:
    pool = BatchAxes(0, axis_name)
    count, refused = jax.tree.map(pool.sum, (normalizer._count, normalizer._refused))
    share = normalizer.count / jnp.maximum(count.high, 1)
    moments = normalizer._map(
        lambda m: Moments.of(pool.moments(share, m.mean.high, m.mean.low, m.variance.high))
    )
    return Normalizer(moments, count.plus(0.0), refused.plus(0.0), pool.max(normalizer._epsilon))


@jit("inverse")
def _transform(normalizer: Normalizer, values: PyTree, inverse: bool) -> PyTree:
    def transform(moments: Moments, leaf: jax.Array) -> jax.Array:
        std = jnp.sqrt(moments.variance.high)
        scale = jnp.where(std > normalizer._epsilon.astype(std.dtype), std, 1)
        high, low, scale = (jnp.broadcast_to(x, leaf.shape) for x in (*moments.mean, scale))
        leaf = leaf.astype(std.dtype)
        return leaf * scale + low + high if inverse else (leaf - high - low) / scale

    return normalizer._map(transform, values)


def standardize(
    values: ArrayLike,
    valid: ArrayLike | None = None,
    *,
    epsilon: Scalar = 1e-8,
    axis_name: AxisName | None = None,
) -> jax.Array:
    """Rescales values, such as advantages, to a mean of 0 and a standard deviation of 1.

    The result is `(values - mean) / (std + epsilon)`, where one mean and one standard deviation are
    computed over all valid entries. If the valid entries are all equal, or there is only one, the
    result is 0.

    Args:
        values: An array of any shape, such as advantages `[time, num_envs]`.
        valid: An optional mask in the shape of `values`. Entries where it is false are left out of
            the statistics and become 0, even if they are NaN. For values
            `[time, num_envs, agents]`, the shape `[time, num_envs]` is also accepted.
        epsilon: A small scalar that is added to the standard deviation. It may be traced.
        axis_name: The name of a `vmap` or `shard_map` axis. If given, the mean and standard
            deviation are computed over the entries at all positions along that axis.

    Returns:
        An array of floats in the shape of `values`.

    Example:
        >>> jrp.standardize(jnp.array([1.5, 1.0, jnp.nan]), valid=[1, 1, 0]).tolist()
        [1.0, -1.0, 0.0]
    """
    values = series.floats("values", values)
    valid = series.optional_flags("valid", valid, values.shape, like="values'")
    return _standardize(values, valid, scalars.scalar("epsilon", epsilon), axis_name)


@jit("axis_name")
def _standardize(
    values: jax.Array, valid: jax.Array | None, epsilon: jax.Array, axis_name: AxisName | None
) -> jax.Array:
    (values,) = series.widen(values)
    valid = series.spread(valid, values, default=True)
    mean, residual, variance = BatchAxes(values.ndim, axis_name).moments(valid, values)
    # A variance of 0 is replaced by 1, because the square root's gradient is infinite at 0.
    scale = jnp.sqrt(jnp.where(variance > 0, variance, 1)) + epsilon.astype(values.dtype)
    return jnp.where(valid, values - mean - residual, 0) / scale


class Precise(NamedTuple):
    """A number stored as the sum `high + low` of two floats, which doubles its precision.

    `low` keeps what rounding removes from `high`, so adding a tiny value to a large number still
    has an effect.
    """

    high: jax.Array
    low: jax.Array

    def plus(self, value: jax.Array | float) -> Precise:
        high, error = _exact_sum(self.high, value)
        return _exact_sum(high, error + self.low)

    def minus(self, other: Precise) -> jax.Array:
        return (self.high - other.high) + (self.low - other.low)


def _exact_sum(a: jax.Array, b: jax.Array | float) -> Precise:
    """Returns the rounded sum `a + b` and its rounding error, by Knuth's two-sum algorithm."""
    total = a + b
    from_b = total - a
    return Precise(total, (a - (total - from_b)) + (b - from_b))


class Moments(struct.PyTreeNode):
    """The running mean and variance of each element of one array. The variance divides by n."""

    mean: Precise
    variance: Precise

    @classmethod
    def zeros(cls, spec: jax.ShapeDtypeStruct) -> Self:
        # These must be four separate arrays, because JAX cannot donate the same array twice.
        zeros = [jnp.zeros(spec.shape, spec.dtype) for _ in range(4)]
        return cls(Precise(*zeros[:2]), Precise(*zeros[2:]))

    @classmethod
    def of(cls, pooled: BatchMoments) -> Self:
        """Converts the statistics of one batch to `Moments`."""
        zeros = jnp.zeros_like(pooled.mean)
        return cls(
            Precise(pooled.mean, zeros).plus(pooled.residual), Precise(pooled.variance, zeros)
        )

    def merge(self, count: jax.Array, other: Self, other_count: jax.Array) -> Self:
        """Returns the mean and variance of two datasets taken together."""
        # Start from the statistics of the larger dataset, and add a correction for the smaller
        # dataset. In this order the correction is small, and so is its rounding error.
        keep = count >= other_count
        large = jax.tree.map(lambda a, b: jnp.where(keep, a, b), self, other)
        small = jax.tree.map(lambda a, b: jnp.where(keep, b, a), self, other)
        share = jnp.minimum(count, other_count) / jnp.maximum(count + other_count, 1)
        share, mean_difference = share.astype(self.mean.high.dtype), small.mean.minus(large.mean)
        variance_change = small.variance.minus(large.variance) + (1 - share) * mean_difference**2
        return self.replace(
            mean=large.mean.plus(share * mean_difference),
            variance=large.variance.plus(share * variance_change),
        )


class BatchMoments(NamedTuple):
    """The mean and variance of a batch of values.

    A float cannot hold a large mean exactly, so `residual` keeps the rounding error. The precise
    mean is `mean + residual`.
    """

    mean: jax.Array
    residual: jax.Array
    variance: jax.Array


class BatchAxes(NamedTuple):
    """Reduces over the first `dims` axes of an array, and over the mapped axis `axis_name`."""

    dims: int
    axis_name: AxisName | None = None

    def sum(self, values: jax.Array) -> jax.Array:
        return MappedAxis(self.axis_name).sum(values.sum(range(self.dims)))

    def max(self, values: jax.Array) -> jax.Array:
        largest = jax.lax.stop_gradient(values).max(range(self.dims), initial=-jnp.inf)
        return MappedAxis(self.axis_name).max(largest)

    def expand(self, pooled: jax.Array) -> jax.Array:
        """Adds batch axes of length 1 to a statistic such as a mean, as `keepdims=True` would."""
        return jnp.expand_dims(pooled, range(self.dims))

    def moments(
        self,
        weight: jax.Array,
        values: jax.Array,
        residuals: jax.Array | float = 0,
        variances: jax.Array | float = 0,
    ) -> BatchMoments:
        """Returns the weighted mean and variance. A value with a weight of 0 is ignored, even NaN.

        To merge several datasets, pass their means as `values` and their shares as `weight`, with
        each mean's rounding error in `residuals` and each dataset's variance in `variances`.
        """
        weight = jnp.expand_dims(weight.astype(values.dtype), range(self.dims, values.ndim))
        used, total = weight > 0, self.sum(weight)
        total = jnp.where(total > 0, total, 1)

        def average(terms: jax.Array) -> jax.Array:
            return self.sum(weight * terms) / total

        def distance(centre: jax.Array) -> jax.Array:
            return jnp.where(used, values - self.expand(centre) + residuals, 0)

        # Subtract the largest value (`pivot`) before averaging, and add it back afterwards. If all
        # values are equal, the differences are exactly 0. The mean is then exact and the variance
        # is exactly 0, which a direct sum would not guarantee.
        pivot = self.max(jnp.where(used, values, -jnp.inf))
        pivot = jnp.where(pivot == -jnp.inf, 0, pivot)
        mean = pivot + average(distance(pivot))
        residual = average(distance(mean))
        deviation = distance(mean) - self.expand(residual)
        return BatchMoments(mean, residual, average(deviation**2 + variances))
