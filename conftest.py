"""Settings shared by the tests and the docstring examples."""

import jax
import jax.numpy as jnp
import pytest

import jaxreplay

jax.config.update("jax_num_cpu_devices", 2)
# Compiling takes most of the tests' time. This skips LLVM's passes, and none of XLA's.
jax.config.update("jax_disable_most_optimizations", True)
# The package must work for users who forbid implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture(autouse=True)
def _docstring_imports(doctest_namespace: dict[str, object]) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, jrp=jaxreplay)
