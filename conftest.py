"""Settings shared by the tests and the docstring examples."""

import jax
import jax.numpy as jnp
import pytest

import jaxreplay

jax.config.update("jax_num_cpu_devices", 2)
# The package must work for users who forbid implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture(autouse=True)
def _docstring_imports(doctest_namespace: dict[str, object]) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, jrp=jaxreplay)
