"""Tests that the GPU and TPU compilers update buffers and rings in place, without a copy."""

import jax
import jax.numpy as jnp
import pytest

import jaxreplay as jrp
from tests import test_assert_in_place as faulty
from tests.compat import test_drop_in as drop_in
from tests.compilers import targets
from tests.core import test_in_place as cycles, test_pool_in_place as pools
from tests.core.test_in_place import (
    EVERYTHING,
    FULL_WINDOWS,
    PLAIN,
    PRIORITIZED,
    STACKED,
    prepare,
)
from tests.helpers import KEY, size_of, step
from tests.layouts import laid_out_for

on_gpu_and_tpu = pytest.mark.parametrize("platform", ["gpu", "tpu"])


def assert_no_copy(jitted, buffer, inputs, shards=1):
    """Asserts that the step updates the buffer in place, and needs little temporary memory.

    The allowance is 2% of the buffer or 8 MiB, whichever is larger, plus the size of four batches.
    """
    jrp.testing.assert_in_place(jitted, buffer, inputs)
    lowered = jitted.lower(buffer, inputs)
    allowed = max(size_of(buffer) / shards / 50, 2**23) + 4 * size_of(lowered.out_info[1])
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= allowed


def assert_cycle_has_no_copy(platform, *args, layout=None, **kwargs):
    with laid_out_for(layout or platform):
        jitted, *arguments = prepare(*args, **kwargs)
    assert_no_copy(jitted, *targets.on_one(platform, arguments))


@on_gpu_and_tpu
@pytest.mark.parametrize(
    ("shape", "dtype", "capacity", "options"),
    [
        ((17,), "float32", 2**20, {"num_envs": None}),
        ((48,), "float32", 2**22, {"num_envs": 4096}),
        ((376,), "float32", 2**20, PLAIN),
        ((10, 10, 4), "bool", 2**18, PLAIN),
        ((64, 64, 3), "uint8", 2**18, PLAIN),
        ((84, 84), "uint8", 10**6, STACKED),
        ((131,), "bfloat16", 999_983, {"num_envs": 7}),
        ((16,), "float8_e4m3fn", 10**6, PLAIN),
        ((15,), "int4", 10**6, PLAIN),
        ((16,), "uint4", 10**6, PLAIN),
    ],
    ids=str,
)
def test_no_copy_for_any_observation_shape_or_dtype(platform, shape, dtype, capacity, options):
    obs = jnp.zeros(shape, dtype)
    example = step(obs, obs, action=jnp.zeros(6))
    options = options | {"min_episode_length": 1 if obs.nbytes < 1024 else 16}
    assert_cycle_has_no_copy(
        platform, cycles.add_then_sample, "alone", capacity, options, example=example
    )


@on_gpu_and_tpu
@pytest.mark.parametrize(
    ("cycle", "transformations", "options", "init"),
    [
        (cycles.extend_then_sample, "scan", STACKED, jrp.init),
        (cycles.sample_then_add, "vmap of scan", PLAIN, jrp.init),
        (cycles.sample_add_update, "scan", PRIORITIZED | {"num_envs": None}, jrp.init),
        (cycles.two_updates, "vmap", PRIORITIZED, jrp.init),
        (cycles.recurrent_step, "scan", EVERYTHING | {"starts": FULL_WINDOWS}, jrp.init),
        (cycles.recurrent_step, "scan", EVERYTHING | {"starts": cycles.PERIODIC}, jrp.init),
        (cycles.queue_step, "scan", PRIORITIZED, jrp.init_ring),
    ],
    ids=lambda x: x if isinstance(x, str) else getattr(x, "__name__", ""),
)
def test_no_copy_for_reads_and_writes_under_scan_and_vmap(
    platform, cycle, transformations, options, init
):
    assert_cycle_has_no_copy(platform, cycle, transformations, 2**22, options, init)


@on_gpu_and_tpu
@pytest.mark.parametrize("transformations", ["alone", "scan"])
@pytest.mark.parametrize(("cycle", "options", "init"), cycles.REWRITES)
def test_no_copy_when_updating_values_that_were_just_read(
    platform, cycle, options, init, transformations
):
    assert_cycle_has_no_copy(
        platform, cycle, transformations, 2**22, options, init, cycles.DISCOUNTED
    )


@on_gpu_and_tpu
@pytest.mark.parametrize("kind", drop_in.kinds(8))
def test_no_copy_in_the_flashbax_drop_in(platform, kind):
    with laid_out_for(platform):
        jitted, *arguments = drop_in.large_step(kind)
    assert_no_copy(jitted, *targets.on_one(platform, arguments))


@on_gpu_and_tpu
@pytest.mark.parametrize("transformations", ["alone", "vmap of scan"])
@pytest.mark.parametrize("rule", pools.RULES)
@pytest.mark.parametrize("cycle", pools.CYCLES)
def test_no_copy_in_a_pool(platform, cycle, rule, transformations):
    with laid_out_for(platform):
        jitted, *arguments = pools.prepare_pool(cycle, transformations, 2**22, rule)
    assert_no_copy(jitted, *targets.on_one(platform, arguments))


@on_gpu_and_tpu
@pytest.mark.parametrize("pool", [None, 4])
def test_no_copy_in_a_scan_over_an_environment_adapter(platform, pool):
    def walk(key, x, action):
        x = x + action + jax.random.normal(key, x.shape)
        return x, x, x[0], x[1] > 3, False, {}

    options = {"action": jnp.zeros(17), "num_envs": 64, "max_episode_steps": 9, "reset_pool": pool}
    env = jrp.envs.JaxAdapter(lambda key: (jax.random.normal(key, (17,)),) * 2, walk, **options)

    def one_step(carry, key):
        state, taken = env.step(key, carry[1], jnp.ones((64, 17)))
        buffer = jrp.add(carry[0], taken.transition, mask=taken.mask)
        return (buffer, state), jrp.sample(buffer, key, 32).obs

    def loop(buffer, key):
        start = buffer, env.reset(key)[1]
        (buffer, _), batches = jax.lax.scan(one_step, start, jax.random.split(key, 4))
        return buffer, batches

    with laid_out_for(platform):
        buffer = jax.eval_shape(lambda: jrp.init(env.example, 2**20, num_envs=64))
    assert_no_copy(jax.jit(loop, donate_argnums=0), *targets.on_one(platform, (buffer, KEY)))


@on_gpu_and_tpu
def test_no_copy_in_a_buffer_sharded_over_four_devices(platform):
    mesh = targets.mesh(platform, 4)
    spread, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("envs"), jax.P()))
    options = {"num_envs": 8, "priority": jrp.Prioritized(), "device": spread}
    jitted, buffer, (*steps, key) = prepare(cycles.usual_step, "alone", 2**22, options)
    inputs = *targets.shapes_on(spread, steps), targets.shapes_on(whole, key)
    assert_no_copy(jitted, targets.shapes_on(spread, buffer), inputs, shards=4)


def test_no_copy_on_a_gpu_for_a_buffer_with_the_tpu_layout():
    assert_cycle_has_no_copy("gpu", cycles.usual_step, "scan", 2**22, EVERYTHING, layout="tpu")


@pytest.mark.parametrize(
    ("cycle", "donated", "cause"),
    [
        (faulty.add_then_sample, (), "no donation"),
        (faulty.scanned(faulty.add_then_sample_the_old), 0, "older buffer that is still in use"),
        (faulty.add_in_half_precision, 0, "a conversion of dtype"),
    ],
)
def test_assert_in_place_reports_a_gpu_copy_and_its_cause(cycle, donated, cause):
    buffer = jax.eval_shape(lambda: jrp.init(faulty.STEP, 2**20))
    arguments = targets.on_one("gpu", (buffer, KEY, faulty.STEP))
    message = faulty.failure(cycle, *arguments, donate_argnums=donated)
    assert "obs['speed'], 48 MiB" in message
    assert cause in message


def test_assert_in_place_reports_a_gpu_layout_conversion():
    from jax.experimental.layout import Format, Layout  # older versions of JAX lack these

    ring, item = targets.on_one("gpu", (jrp.init_ring(jnp.zeros(6), 2**20), jnp.zeros(6)))
    transposed = jax.tree.map(lambda x: Format(Layout(range(x.ndim)[::-1]), x.sharding), ring)
    jitted = jax.jit(jrp.add, in_shardings=(transposed, None), donate_argnums=0)
    assert "a conversion of layout" in faulty.failure(jitted, ring, item)
