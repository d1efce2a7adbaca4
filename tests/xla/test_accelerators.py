"""Tests of the code paths and the wider sum tree that jaxreplay uses on a GPU or TPU.

The tests run that code on a CPU, and lower it for both kinds of accelerator.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.algorithms import reference_returns as reference, test_estimators
from tests.core import test_per_env, test_proportional, test_transformations
from tests.helpers import KEY, PLAIN, contents, step, with_priorities
from tests.layouts import accelerator_code, laid_out_for
from tests.versions import export

pytestmark = pytest.mark.slow


def fan_out(store):
    return store._priorities.tree.fan_out


class TestAcceleratorCodeOnTheCpu:
    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def as_on_a_gpu(cls):
        with laid_out_for("gpu"), accelerator_code():
            yield

    def test_gae_has_no_loop_and_the_sum_tree_has_32_children_per_node(self):
        gae = jax.jit(lambda *series: jrp.compute_gae(*series, gamma=0.9, lam=0.9))
        assert "while" not in gae.lower(*test_estimators.ROLLOUT).as_text()
        assert fan_out(with_priorities([1])) == 32

    @pytest.mark.parametrize(
        "check",
        [
            test_estimators.test_returns_match_their_definitions,
            test_estimators.test_off_policy_targets_match_their_definitions,
            test_estimators.test_gae_matches_the_definition,
            test_estimators.test_a_nan_stays_in_its_episode,
            test_estimators.test_discarded_nans_reach_no_gradient,
            test_estimators.test_vmap_scan_and_shard_map_over_environments,
            test_estimators.test_a_sweep_over_gamma,
            test_estimators.test_agents_may_share_their_environments_flags,
            test_estimators.test_sums_run_in_float32,
            test_estimators.test_no_steps,
            test_per_env.test_environments_are_drawn_independently,
            test_proportional.test_a_batch_is_stratified,
        ],
    )
    def test_the_cpu_tests_also_pass_with_accelerator_code(self, check):
        check()

    @pytest.mark.parametrize(("size", "num_envs"), [(33, 1), (1100, 1), (3400, 100)])
    def test_sampling_frequencies_match_the_priorities(self, size, num_envs):
        test_proportional.test_frequencies(size, num_envs, batch_size=20)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"priority": PLAIN},
        {
            "priority": PLAIN,
            "starts": jrp.Starts(2, burn_in=1, cross_episodes=True, full_stack=True),
        },
    ],
    ids=["uniform", "prioritized", "starts"],
)
def test_1024_environments_give_the_same_results_on_the_default_device_and_the_cpu(options):
    """On a GPU, this many environments would expose a race between parallel writes.

    Updates that contain the same index more than once would expose such a race too.
    """
    envs, rng = 1024, np.random.default_rng(0)
    obs = rng.integers(0, 100, (41, envs, 5)).cumsum(0)
    rarely = rng.random((5, 40, envs)) < 0.08
    # Some steps follow an unflagged reset. Some steps are rejected, because their action of 300
    # does not fit in uint8.
    fields = obs[:-1] + rarely[0, ..., None], 300 * rarely[1], obs[1:, :, 0], *rarely[2:4], obs[1:]
    inputs = jrp.Transition(*fields, extras=obs[1:, :, 1]), ~rarely[4]
    example = step(obs[0, 0], obs[0, 0], action=np.uint8(0), extras=0)
    shape = {"num_envs": envs, "min_episode_length": 8, "frame_stack": jrp.FrameStack(2)}

    def cycle(buffer, x):
        buffer = jrp.add(buffer, x[0], mask=x[1])
        batch = jrp.sample(buffer, KEY, 4096, n_step=3, gamma=0.5, uniform=True)
        buffer = jrp.update_extras(buffer, batch.index, jnp.arange(4096))
        if options:
            buffer = jrp.update_priorities(buffer, batch.index, 2.0 ** (np.arange(4096) % 4))
        return buffer, batch.replace(probability=None)

    def run(inputs):
        buffer = jrp.init(example, 12 * envs, **shape, **options)
        buffer, batches = jax.lax.scan(cycle, buffer, inputs)
        return jrp.extend(buffer, inputs[0], mask=inputs[1]), batches

    with laid_out_for("gpu"), accelerator_code():
        came = jax.device_get(jax.jit(run)(inputs))
    with laid_out_for("gpu"):
        expected = jax.device_get(jax.jit(run)(jax.device_put(inputs, jax.devices("cpu")[0])))
    assert min(jax.tree.leaves(jrp.stats(came[0]).replace(sizes=None, starts=None))) > 0
    chex.assert_trees_all_close(came, expected, rtol=1e-6)


def test_the_device_argument_decides_the_sum_trees_fan_out():
    with laid_out_for("gpu"):
        on_the_host = jrp.init(step(0, 0), 100, priority=PLAIN, device=jax.devices("cpu")[0])
    assert fan_out(on_the_host) == 8


def test_a_checkpoint_loads_into_a_sum_tree_with_another_fan_out(tmp_path):
    with laid_out_for("cpu"):
        narrow = with_priorities(np.arange(1, 41))
    jrp.save(tmp_path / "narrow", narrow)
    with laid_out_for("gpu"):
        wide = jrp.load(tmp_path / "narrow")
    assert fan_out(wide) > fan_out(narrow)
    batch = jrp.sample(wide, KEY, 64)
    np.testing.assert_allclose(batch.probability, (np.asarray(batch.obs) + 1) / 820, rtol=1e-6)
    chex.assert_trees_all_equal(contents(wide), contents(narrow))
    jrp.save(tmp_path / "wide", wide)
    with laid_out_for("cpu"):
        chex.assert_trees_all_equal(jrp.load(tmp_path / "wide"), narrow)


def call_remaining_functions(*rollout):
    """Calls the compiled functions that `test_transformations.use_everything` leaves out."""
    frames, normalizer = jrp.FrameStack(3), jrp.Normalizer.init(jnp.zeros(4)).update(rollout[0])
    ring = jrp.extend(jrp.init_ring(0.0, 4096, num_envs=4, priority=PLAIN), rollout[0])
    return (
        test_estimators.estimate(*rollout),
        jrp.standardize(rollout[0]),
        normalizer.denormalize(normalizer.merge(normalizer).normalize(rollout[1])),
        frames.push(frames.reset(rollout[0][0], num_envs=4), rollout[1][0], rollout[3][0]),
        jrp.items(ring, jrp.draw(ring, KEY, 8)),
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_compiled_function_lowers_for_gpu_and_tpu(platform):
    if platform == "cuda" and jax.__version_info__ < (0, 4, 30):
        pytest.skip("this JAX needs its CUDA libraries to lower random numbers")
    data = test_transformations.DATA[0], reference.random_rollout(0, (12, 4))
    leaves, structure = jax.tree.flatten(data)

    def flat(*leaves):
        steps, rollout = jax.tree.unflatten(structure, leaves)
        results = (
            test_transformations.use_everything(steps, KEY, 0.5),
            call_remaining_functions(*rollout),
        )
        return jax.tree.leaves(results)

    with laid_out_for("gpu" if platform == "cuda" else platform):
        program = export(flat, platform, *leaves)
    assert "optimization_barrier" in program
