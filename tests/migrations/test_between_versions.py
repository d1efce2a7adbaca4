"""Tests that a checkpoint saved under one version of JAX loads under any other version.

With `--exchange FOLDER`, each test run saves its checkpoints in that folder, and loads the
checkpoints of the earlier runs. CI runs this test on the oldest supported versions, then on the
newest, and then on the oldest again.
"""

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.migrations import released


def keys_and_small_floats():
    words = np.arange(12, dtype=np.uint32).reshape(2, 6)
    items = {
        "threefry": jax.random.wrap_key_data(words[:, :2], impl="threefry2x32"),
        "rbg": jax.random.wrap_key_data(words[:, 2:], impl="unsafe_rbg"),
        "float8": np.array([1.5, -2]).astype(jnp.float8_e5m2),
        "complex": np.array([1j, 2], np.complex64),
    }
    return jrp.extend(jrp.init_ring(jax.tree.map(lambda x: x[0], items), 3), items)


def as_numbers(tree):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.map(plain, tree)


@pytest.mark.gate
def test_checkpoints_load_under_other_versions_of_jax(request, tmp_path):
    exchange = request.config.getoption("exchange") or tmp_path
    values = {"rich": released.rich(), "normalizer": released.normalizer()}
    own = exchange / f"jax-{jax.__version__}"
    for name, value in (values | {"ring": (ring := keys_and_small_floats())}).items():
        jrp.save(own / name, value)
    (own / "flax.msgpack").write_bytes(flax.serialization.to_bytes(values))

    for folder in exchange.iterdir():
        chex.assert_trees_all_equal(as_numbers(jrp.load(folder / "ring")), as_numbers(ring))
        from_flax = flax.serialization.from_bytes(values, (folder / "flax.msgpack").read_bytes())
        for opened in (from_flax, {name: jrp.load(folder / name) for name in values}):
            chex.assert_trees_all_equal(opened["normalizer"], values["normalizer"])
            chex.assert_trees_all_equal(jrp.peek(opened["rich"]), jrp.peek(values["rich"]))
            assert jax.tree.structure(opened) == jax.tree.structure(values)
