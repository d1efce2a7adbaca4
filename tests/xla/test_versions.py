"""Tests that code which depends on JAX's version gives the same result, or a clear error."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.xla import versions
from tests.helpers import over
from tests.versions import export


def test_a_sharded_buffer_on_an_old_jax_names_the_version_that_it_needs(monkeypatch, tmp_path):
    jrp.save(tmp_path, jrp.init_ring(0, 4, num_envs=2))
    monkeypatch.setattr(versions, "HAS_SHARDS", False)
    message = rf"needs JAX 0\.6\.2 or later, and this is JAX {re.escape(jax.__version__)}"
    with pytest.raises(RuntimeError, match=message):
        jrp.init_ring(0, 4, num_envs=2, device=over(2))
    with pytest.raises(RuntimeError, match=message):
        jrp.load(tmp_path, device=over(2))


def test_the_barrier_works_under_vmap_and_grad():
    def product(x, y):
        x, y, count = versions.optimization_barrier((x, y, jnp.int32(3)))
        return x * y * count.astype(float)

    gradient = jax.vmap(jax.grad(product), (0, None))
    np.testing.assert_array_equal(jax.jit(gradient)(jnp.arange(2.0), 2.0), [6, 6])
    assert "optimization_barrier" in export(jax.vmap(product), "cuda", jnp.ones(2), jnp.ones(2))


def test_only_the_versions_module_reads_the_jax_version():
    package = Path(jrp.__file__).parent
    knowing = [x for x in package.rglob("*.py") if "jax.__version" in x.read_text("utf-8")]
    assert knowing == [Path(versions.__file__)]
