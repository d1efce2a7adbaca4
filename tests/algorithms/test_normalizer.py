import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax.sharding import Mesh, PartitionSpec

import jaxreplay as jrp
from tests.helpers import KEY, devices, pick
from tests.versions import shard_map

EXAMPLE = {"x": np.zeros(3), "pixel": np.uint8(0)}


def rows(seed, shape, mean=0):
    """Returns a random batch with leading axes `shape`, and a random mask for its rows."""
    rng = np.random.default_rng(seed)
    x = (mean + rng.normal(size=(*shape, 3)) * [1, 10, 100]).astype(np.float32)
    return {"x": x, "pixel": rng.integers(0, 256, shape, np.uint8)}, rng.random(shape) < 0.6


def assert_has_seen(normalizer, batch, mask):
    assert int(normalizer.count) == mask.sum()
    for name, leaf in batch.items():
        seen = leaf[mask].astype(float)
        np.testing.assert_allclose(normalizer.mean[name], seen.mean(0), rtol=1e-6, atol=1e-4)
        np.testing.assert_allclose(normalizer.std[name], seen.std(0), rtol=1e-5)


@given(st.integers(0, 1000), st.sampled_from([0, 1e6]), st.integers(0, 6))
def test_updates_and_merges_match_float64(seed, mean, split_at):
    batch, mask = rows(seed, (6, 2, 5), mean)
    batch["x"][~mask] = np.nan
    halves = [jrp.Normalizer.init(EXAMPLE)] * 2
    for t in range(6):
        halves[t < split_at] = halves[t < split_at].update(pick(batch, t), mask=mask[t])
    merged = halves[0].merge(halves[1])
    assert_has_seen(merged, batch, mask)
    assert merged.refused == 0

    seen = batch["x"][mask].astype(float)
    normalized = merged.normalize(batch)
    expected = (seen - seen.mean(0)) / seen.std(0)
    np.testing.assert_allclose(np.asarray(normalized["x"])[mask], expected, atol=1e-4)
    restored = merged.denormalize(normalized)
    for name, leaf in batch.items():
        np.testing.assert_allclose(restored[name], leaf, rtol=1e-6, atol=1e-4)


@pytest.mark.optimized
def test_small_batches_still_change_the_statistics_after_billions_of_rows():
    values = 1e4 + jax.random.normal(KEY, (1024,))
    normalizer = jrp.Normalizer.init(0.0).update(values)
    for _ in range(22):
        normalizer = normalizer.merge(normalizer)
    later = 1e4 + jnp.array([500.0, 1500.0, 1000.0])
    steps, old = 200_000, np.asarray(values, float)

    # Each update changes the mean and the count by far less than float32 can resolve, so a
    # normalizer that used plain float32 would not change at all.
    def run(normalizer):
        return jax.lax.fori_loop(0, steps, lambda _, n: n.update(later), normalizer)

    optimized = jax.jit(run).lower(normalizer).compile({"xla_backend_optimization_level": 3})
    normalizer = optimized(normalizer)
    every, weights = np.r_[old, later], np.r_[np.full(1024, 2**22), np.full(3, steps)]
    mean = np.average(every, weights=weights)
    std = np.average((every - mean) ** 2, weights=weights) ** 0.5
    assert float(normalizer.count) == np.float32(2**32 + 3 * steps)
    np.testing.assert_allclose(normalizer.std, std, rtol=1e-6)
    np.testing.assert_allclose(normalizer.normalize(1e4), (1e4 - mean) / std, atol=1e-6)


def test_a_normalizer_that_has_seen_no_rows_leaves_values_unchanged():
    batch, mask = rows(0, (4,))
    for normalizer in (
        (empty := jrp.Normalizer.init(EXAMPLE)),
        empty.update(batch, mask=mask & False),
    ):
        chex.assert_trees_all_equal(normalizer.normalize(batch), batch)
        chex.assert_trees_all_equal(normalizer.denormalize(batch), batch)


@pytest.mark.parametrize("constant", [0, 0.1, -3e12])
def test_a_constant_entry_is_centred_but_not_scaled(constant):
    normalizer = jrp.Normalizer.init(0.0, epsilon=0)
    for count in (0, 3, 7):
        normalizer = normalizer.update(np.full(count, constant))
    assert (normalizer.std, normalizer.normalize(constant)) == (0, 0)
    assert normalizer.normalize(0) == -np.float32(constant)


def test_rows_with_nan_or_huge_values_are_rejected_and_counted():
    normalizer = jrp.Normalizer.init((0.0, 0.0)).update(([1, np.nan, 3, 5], [0, 0, 0, 1e30]))
    assert (normalizer.mean[0], normalizer.count, normalizer.refused) == (2, 2, 2)


@pytest.mark.slow
def test_update_and_merge_across_combine_rows_over_a_mapped_axis():
    batch, mask = rows(0, (4, 5), mean=1e5)
    mask[:2] = False  # One device gets no valid rows.
    start = jrp.Normalizer.init(EXAMPLE)

    def both_ways(batch, mask):
        twice = start
        for _ in range(2):
            twice = twice.update(batch, mask=mask, axis_name="envs")
        return start.update(batch, mask=mask).merge_across("envs"), twice

    mesh, spec = Mesh(np.array(devices(2)), "envs"), PartitionSpec("envs")
    for mapped in (
        jax.vmap(both_ways, axis_name="envs", out_axes=None),
        jax.jit(shard_map(both_ways, mesh=mesh, in_specs=spec, out_specs=PartitionSpec())),
    ):
        merged, twice = mapped(batch, mask)
        assert_has_seen(merged, batch, mask)
        assert_has_seen(twice, *jax.tree.map(lambda x: np.stack([x, x]), (batch, mask)))


@pytest.mark.slow
def test_a_normalizer_works_under_scan_vmap_and_donation():
    batch, mask = rows(0, (2, 6, 5))

    def run(normalizer, xs):
        return jax.lax.scan(lambda n, x: (n.update(x[0], mask=x[1]), None), normalizer, xs)[0]

    each = jax.vmap(run, (None, 0))(jrp.Normalizer.init(EXAMPLE), (batch, mask))
    assert_has_seen(pick(each, 1), *pick((batch, mask), 1))
    one = jax.jit(run, donate_argnums=0)(jrp.Normalizer.init(EXAMPLE), pick((batch, mask), 0))
    assert_has_seen(one, *pick((batch, mask), 0))
    with pytest.raises(ValueError, match="stack of normalizers"):
        each.normalize(batch)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda n: n.update({"x": np.zeros((4, 1)), "pixel": np.zeros(4)}), ValueError, "'x'"),
        (lambda n: n.update({"x": np.zeros((4, 3)), "pixel": np.zeros(5)}), ValueError, "'x'"),
        (lambda n: n.update(rows(0, (4,))[0], mask=[1, 0]), ValueError, "mask"),
        (lambda n: n.normalize({"x": np.zeros(3)}), ValueError, "Missing"),
        (lambda n: n.merge(jrp.Normalizer.init({"x": 0.0, "pixel": 0})), ValueError, "'x'"),
        (lambda n: n.merge(3), TypeError, "Normalizer"),
        (lambda _: jrp.Normalizer.init(1j), TypeError, "real numbers"),
    ],
)
def test_normalizer_methods_raise_for_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(jrp.Normalizer.init(EXAMPLE))
