"""Tests that every public function gives the same results under `jax.disable_jit()`.

The arguments are Python numbers and NumPy arrays. `jax.jit` normally converts those to JAX arrays,
but it does not convert them while it is disabled.
"""

import chex
import jax
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.compat import flashbax as fbx
from tests.algorithms import test_estimators
from tests.helpers import KEY, over, pick
from tests.scripts import IN_THE_LOG, Setup, recorded
from tests.versions import needs_shards

SETUP = Setup(8, 2, min_episode_length=3, stack=2, discount_shape=())
STEPS, MASK, _ = recorded(SETUP, seed=0, steps=6)
VALUES = np.arange(12.0).reshape(6, 2)


def n_step_sample(_):
    step = jrp.Transition(0.0, 0, 1.0, False, False, 1.0)
    buffer = jrp.add(jrp.init(step, 4), step)
    return jrp.sample(buffer, KEY, 2, n_step=3, gamma=0.5), jrp.locate(
        buffer, jrp.peek(buffer).index
    )


def estimators(_):
    empty = np.zeros((0, 2))
    return (
        test_estimators.estimate(*pick(test_estimators.ROLLOUT, np.s_[:3])),
        jrp.nstep_return([1, 2], [3, 4], [0, 1], n_step=1, max_n_step=2, gamma=0.5, discount=0.5),
        jrp.nstep_return([1, 2], [3, 4], [0, 1], n_step=1, gamma=0.5),
        jrp.compute_gae(empty, empty, empty, empty, gamma=0.5, lam=1),
    )


def writes_and_priorities(_):
    buffer = SETUP.buffer(priority=jrp.Prioritized(0.5), starts=jrp.Starts(2))
    buffer = jrp.extend(buffer, STEPS, mask=MASK, priority=VALUES, donate=True)
    buffer = jrp.add(buffer, pick(STEPS, 0), mask=MASK[0], priority=[1, 2])
    batch = jrp.sample(buffer, KEY, 2, beta=0.5, n_step=2, max_n_step=3, gamma=0.5)
    buffer, batch = jrp.finish_reads(buffer, batch)
    buffer = jrp.update_priorities(buffer, batch.index, [3.0, 4.0])
    buffer = jrp.update_rewards(jrp.update_extras(buffer, batch.index, [5, 6]), batch.index, [7, 8])
    queries = jrp.size(buffer), jrp.can_sample(buffer, 2.5), jrp.stats(buffer)
    return buffer, batch, queries, jrp.priorities(buffer, batch.index), jrp.clear(buffer)


def samplers_and_views(_):
    with jax.disable_jit(False):
        buffer = jrp.extend(SETUP.buffer(), STEPS, mask=MASK)
    side, _ = jrp.validation_split(KEY, 0.25)
    index = jrp.draw(buffer, KEY, 2, newest=3, per_env=True)
    return (
        jrp.future(buffer, KEY, index, strategy="geometric", gamma=0.5),
        jrp.shift(buffer, index, 1, clip=True),
        jrp.shift(buffer, jax.device_get(index), [-1, 1]),
        jrp.sequences(buffer, index, 2, burn_in=1),
        jrp.relabel(buffer, KEY, index, IN_THE_LOG, share=0.5, n_step=2, gamma=0.5),
        jrp.sample_mixed((buffer, buffer), KEY, 2, shares=(1, 2)),
        jrp.draw_epoch(buffer, KEY, 1, 2, bootstrap=KEY, split=side),
        jrp.num_batches(buffer, 2, split=side),
    )


def rings_staging_and_checkpoints(folder):
    staging = jrp.Staging(0.0, 2)
    staging.add(1.5)
    ring = jrp.extend(jrp.init_ring(0.0, 1), staging.take())
    ring, taken = jrp.pop(ring)
    ring, accepted = jrp.push(ring, 2.5)
    ring = jrp.update_items(ring, jrp.peek(ring).index, [3.5])
    jrp.testing.assert_in_place(jrp.add, ring, 1.0, donate_argnums=0)
    data = {"observations": VALUES, "actions": VALUES, "rewards": VALUES[:, 0]}
    ends = {"terminals": np.arange(6) == 5, "next_observations": VALUES + 2}
    buffer = jrp.datasets.from_arrays(data | ends, progress=False)
    jrp.save(folder, buffer)
    return taken, accepted, jrp.items(ring, jrp.draw(ring, KEY, 1)), jrp.peek(jrp.load(folder))


def statistics_frames_and_environments(_):
    normalizer, frames = jrp.Normalizer.init(np.zeros(2)).update(VALUES), jrp.FrameStack(2)
    env = jrp.envs.JaxAdapter(
        lambda key: (0, 0), lambda key, x, a: (x + a, x + a, 1.0, False, False, {}), action=0
    )
    return (
        normalizer.denormalize(normalizer.merge(normalizer).normalize(VALUES)),
        normalizer.std,
        jrp.standardize(VALUES, VALUES > 2),
        jrp.minibatches(VALUES, KEY, 4),
        frames.push(frames.reset(VALUES[0], num_envs=2), VALUES[1], [True, False]),
        env.step(KEY, env.reset(KEY)[1], 3),
    )


def the_drop_in(_):
    items = fbx.make_prioritised_item_buffer(4, 1, 2, add_batches=True)
    windows = fbx.make_flat_buffer(4, 2, 2, add_sequences=True)
    queue = fbx.make_trajectory_queue(4, 1, 2, 2)
    state = items.set_priorities(
        items.add(items.init(0.0), VALUES[0]), np.array([1]), VALUES[1, :1]
    )
    return (
        items.sample(state, KEY),
        state.experience,
        windows.sample(windows.add(windows.init(0.0), VALUES[:3, 0]), KEY),
        queue.sample(queue.add(queue.init(0.0), VALUES[:1]))[1],
    )


def a_sharded_buffer(_):
    ring = jrp.add(jrp.init_ring(0.0, 2, num_envs=2, device=over(2)), VALUES[1])
    return jrp.sample(ring, KEY, 2), jrp.size(ring)


@pytest.mark.parametrize(
    "calls",
    [
        n_step_sample,
        estimators,
        writes_and_priorities,
        samplers_and_views,
        rings_staging_and_checkpoints,
        statistics_frames_and_environments,
        the_drop_in,
        pytest.param(a_sharded_buffer, marks=needs_shards),
    ],
)
@pytest.mark.quick_cases(0)
def test_results_are_the_same_with_jit_disabled(calls, tmp_path):
    expected = calls(tmp_path)
    with jax.disable_jit():
        came = calls(tmp_path)
    chex.assert_trees_all_equal_shapes_and_dtypes(came, expected)
    chex.assert_trees_all_close(came, expected, rtol=1e-5, atol=1e-6)
