"""Every layout agrees with the Python model, and the TPU layout has the shapes that TPUs need."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.core import test_against_model, test_transformations
from tests.helpers import KEY, PLAIN, contents, size_of, step
from tests.layouts import LAYOUTS, accelerator_code, laid_out_for
from tests.scripts import Setup, recorded, stack

TPUS = [name for name in LAYOUTS if name.startswith("tpu")]


def shapes(platform, init, *args, **options):
    with laid_out_for(platform):
        return jax.eval_shape(lambda: init(*args, **options))


@pytest.mark.parametrize("layout", TPUS)
@pytest.mark.slow
def test_tpu_layout_reads_match_the_python_model(layout):
    setup = Setup(280, 2, min_episode_length=9, stack=3, n_step=3, reward_shape=(2,))
    steps, mask, model = recorded(setup, seed=0, steps=400)
    with laid_out_for(layout):
        buffer = jrp.extend(setup.buffer(), steps, mask=mask)
    batch = jrp.transitions(buffer, jrp.peek(buffer).index, n_step=3, gamma=0.5)
    batch = jax.tree.map(lambda x: np.asarray(x)[np.asarray(batch.valid)], batch)
    assert set(batch.extras) == model.names()
    test_against_model.assert_rows_match(batch, model, 3, 0.5)
    test_against_model.assert_stats_match(buffer, model)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["gpu", *TPUS])
def test_accelerator_adds_and_priorities_match_the_python_model(layout):
    with laid_out_for(layout), accelerator_code():
        setup = Setup(66, 2, min_episode_length=8, stack=2, n_step=2)
        test_against_model.test_priorities_match_the_log(setup)


@functools.cache
def results_of_every_function(layout):
    data, keys, gammas = test_transformations.DATA, test_transformations.KEYS, jnp.ones(2) / 2
    with laid_out_for(layout):
        return jax.vmap(test_transformations.use_everything)(stack(data), keys, gammas)


@pytest.mark.slow
@pytest.mark.parametrize("layout", TPUS)
def test_tpu_and_gpu_layouts_give_the_same_results(layout):
    chex.assert_trees_all_equal(results_of_every_function(layout), results_of_every_function("gpu"))


@pytest.mark.parametrize("layout", TPUS)
@pytest.mark.slow
def test_tpu_layout_stores_prng_keys_empty_leaves_and_large_frames(layout):
    frames = np.arange(5 * 1100).reshape(5, 100, 11).astype(np.uint8)
    keys = jax.random.split(KEY, (4, 3))
    steps = jrp.Transition(
        frames[:-1], np.zeros((4, 0)), np.ones(4), *np.zeros((2, 4), bool), frames[1:], keys
    )
    with laid_out_for(layout):
        example = jax.tree.map(lambda x: x[0], steps)
        buffer = jrp.extend(jrp.init(example, 4, frame_stack=jrp.FrameStack(2)), steps)
    batch = jrp.transitions(buffer, jrp.peek(buffer).index)
    np.testing.assert_array_equal(batch.next_obs, np.stack([frames[:-1], frames[1:]], 1))
    assert (batch.extras == keys).all()
    assert batch.action.shape == (4, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("saved_on", "loaded_on"), [("cpu", "tpu"), ("tpu, grouped", "gpu")])
def test_checkpoint_saved_in_one_layout_loads_in_another(saved_on, loaded_on, tmp_path):
    setup = Setup(80, 2, stack=2)
    steps, mask, _ = recorded(setup, seed=0, steps=60)

    def filled():
        return jrp.extend(setup.buffer(priority=PLAIN), steps, mask=mask, priority=steps.action)

    with laid_out_for(saved_on):
        jrp.save(tmp_path, filled())
    with laid_out_for(loaded_on):
        loaded, made_there = jrp.load(tmp_path), filled()
    chex.assert_trees_all_equal(jrp.sample(loaded, KEY, 64), jrp.sample(made_there, KEY, 64))
    chex.assert_trees_all_equal(contents(loaded), contents(made_there))


@pytest.mark.parametrize("seed", range(40))
def test_tpu_arrays_are_flat_or_a_multiple_of_128_wide(seed):
    rng = np.random.default_rng(seed)

    def leaf():
        shape = rng.integers(1, rng.choice([4, 25, 500]), rng.integers(3))
        dtype = rng.choice(["float32", "bool", "uint8", "bfloat16", "int4", "float8_e5m2"])
        return jax.ShapeDtypeStruct(tuple(map(int, shape)), jnp.dtype(dtype))

    envs = int(rng.choice([1, 3, 16, 1000, 4096]))
    capacity = envs * int(rng.integers(8, rng.choice([100, 10**8 // envs])))
    obs, options = leaf(), {"num_envs": envs, "priority": PLAIN if seed % 2 else None}
    example = step(obs, obs, action=leaf(), extras=[leaf()])
    of_buffer = {"starts": jrp.Starts(2), "min_episode_length": 1 if size_of(obs) < 1024 else 16}
    for init, more in [(jrp.init, of_buffer), (jrp.init_ring, {})]:
        cpu, tpu = (shapes(x, init, example, capacity, **options, **more) for x in ("cpu", "tpu"))
        for array in jax.tree.leaves(tpu):
            # Skip the small arrays that have only one row for each environment.
            if len(array) != envs or array.ndim == 1:
                assert array.ndim == 1 or (array.ndim == 2 and array.shape[1] % 128 == 0)
                assert max(array.shape) < 2**31
        assert size_of(tpu) <= 1.3 * size_of(cpu)


@pytest.mark.parametrize("length", [17, 33, 257, 1025, 4097, 2**15 + 1, 2**20 + 1])
def test_tpu_sum_tree_adds_at_most_30_percent_of_padding(length):
    cpu, tpu = (shapes(x, jrp.init_ring, True, length, priority=PLAIN) for x in ("cpu", "tpu"))
    assert size_of(tpu) <= 1.3 * size_of(cpu)


def test_a_million_atari_frames_fit_in_tpu_memory():
    frame = jax.ShapeDtypeStruct((84, 84), jnp.uint8)
    options = {"num_envs": 16, "frame_stack": jrp.FrameStack(4), "priority": PLAIN}
    options["min_episode_length"] = 16
    assert size_of(shapes("tpu", jrp.init, step(frame, frame), 10**6, **options)) < 7.5 * 2**30
