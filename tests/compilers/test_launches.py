"""Tests that a replay step launches few GPU kernels, because launches take most of its time."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import jaxreplay as jrp
from benchmarks import our_cycles
from tests.compilers import targets
from tests.core.test_in_place import batched, prepare
from tests.helpers import step
from tests.layouts import laid_out_for

PRIORITIZED = {"priority": jrp.Prioritized()}
ATARI = PRIORITIZED | {"frame_stack": jrp.FrameStack(4)}


@pytest.mark.parametrize(
    ("cycle", "obs", "capacity", "options", "most"),
    [
        (our_cycles.uniform(1), jnp.zeros(17), 2**20, {}, 14),
        (our_cycles.uniform(3), jnp.zeros(17), 2**20, {}, 16),
        (our_cycles.prioritized, jnp.zeros(17), 2**20, PRIORITIZED, 32),
        (our_cycles.uniform(1), jnp.zeros(48), 2**22, {"num_envs": 4096}, 18),
        (our_cycles.prioritized, jnp.zeros((84, 84), jnp.uint8), 10**6, ATARI, 36),
    ],
    ids=["uniform", "n = 3", "prioritized", "4,096 environments", "Atari"],
)
def test_a_step_launches_few_kernels(cycle, obs, capacity, options, most):
    def one_step(buffer, inputs):
        transition, _, key = inputs
        return cycle(buffer, transition, key)

    options = {"num_envs": 16, "min_episode_length": 16} | options
    example = step(obs, obs, action=jnp.zeros(6))
    with laid_out_for("gpu"):
        jitted, *arguments = prepare(one_step, "alone", capacity, options, example=example)
    compiled = jitted.lower(*targets.on_one("gpu", arguments)).compile()
    operations = targets.operations(compiled)
    assert set(operations) == {"fusion"}  # no loop, and no copy
    assert operations.total() <= most
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


def test_extend_leaves_no_large_constants_for_the_compiler_to_fold():
    """Without a mask, the running sums in `extend` could be computed at compile time.

    XLA computes such constants one element at a time, which takes a minute for thousands of
    environments.
    """
    example = step(0.0, 0.0)
    with laid_out_for("gpu"):
        buffer = jrp.init(example, 2**16, num_envs=128)
    arguments = targets.on_one("gpu", (buffer, batched(batched(example, 128), 32)))
    program = jax.jit(jrp.extend, donate_argnums=0).lower(*arguments).compile().as_text()
    shapes = re.findall(r"\[([\d,]+)\]\S* constant\(", program)
    assert all(math.prod(map(int, shape.split(","))) < 128 for shape in shapes)
