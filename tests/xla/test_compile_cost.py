"""Compile time on a CPU follows the number of kernels, so these tests limit that number."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import jaxreplay as jrp
from benchmarks import our_cycles
from tests.core.test_in_place import batched
from tests.helpers import KEY, step

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gate,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="counts a CPU's kernels"),
]


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older XLA divides the work otherwise")
@pytest.mark.parametrize(
    ("cycle", "priority", "most"),
    [(our_cycles.uniform(3), None, 70), (our_cycles.prioritized, jrp.Prioritized(), 155)],
    ids=["uniform", "prioritized"],
)
def test_a_step_has_few_kernels(cycle, priority, most):
    example = step(jnp.zeros(17), jnp.zeros(17), action=jnp.zeros(6))
    buffer = jax.eval_shape(lambda: jrp.init(example, 2**20, num_envs=16, priority=priority))
    lowered = jax.jit(cycle, donate_argnums=0).lower(buffer, batched(example, 16), KEY)
    assert lowered.compile().as_text().count(" fusion(") <= most


@pytest.mark.parametrize("masked", [False, True])
def test_extend_leaves_no_large_constants_for_the_compiler_to_fold(masked):
    def extend(buffer, steps):
        return jrp.extend(buffer, steps, mask=jnp.ones((32, 128), bool) if masked else None)

    example = step(0.0, 0.0)
    arguments = jrp.init(example, 2**16, num_envs=128), batched(batched(example, 128), 32)
    program = jax.jit(extend, donate_argnums=0).lower(*arguments).compile().as_text()
    shapes = re.findall(r"\[([\d,]+)\]\S* constant\(", program)
    assert all(math.prod(map(int, shape.split(","))) <= 128 for shape in shapes)
