"""A step that only resets an environment is never stored, whether or not `mask` is passed."""

import itertools

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, pick

gym = pytest.importorskip("gymnasium")


@pytest.fixture(scope="module")
def run():
    """Returns an example, and twelve steps with a time limit of 5, with their number as extras."""
    env = gym.make_vec("Pendulum-v1", 2, max_episode_steps=5)
    adapter = jrp.envs.GymnasiumAdapter(env)
    adapter.reset(seed=0)
    steps = [adapter.step(np.zeros((2, 1))).transition for _ in range(12)]
    numbered = [step.replace(extras=np.full(2, t)) for t, step in enumerate(steps)]
    return adapter.example.replace(extras=0), numbered


def stacked(steps):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *steps)


def by_add(store, example, steps, add=jrp.add, **mask):
    for step in steps:
        store = add(store, step, **mask)
    return store


def by_jitted_add(*args, **mask):
    return by_add(*args, add=jax.jit(jrp.add), **mask)


def by_scan(store, example, steps, **mask):
    return jax.lax.scan(lambda s, step: (jrp.add(s, step, **mask), None), store, stacked(steps))[0]


def by_extend(store, example, steps, **mask):
    return jrp.extend(store, stacked(steps), **jax.tree.map(lambda x: np.stack([x] * 12), mask))


def by_staging(store, example, steps, **mask):
    staging = jrp.Staging(example, 12, num_envs=2)
    for step in steps:
        staging.add(step, **mask)
    return jrp.extend(store, staging.take())


REAL = [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]


@pytest.mark.parametrize("write", [by_add, by_jitted_add, by_scan, by_extend, by_staging])
@pytest.mark.parametrize("kind", ["buffer", "ring", "ring of dicts"])
@pytest.mark.parametrize("mask", [{}, {"mask": np.array([True, False])}], ids=["no mask", "mask"])
def test_only_real_steps_are_stored(run, write, kind, mask):
    example, steps = run
    if kind == "ring of dicts":
        example, steps = {"step": example}, [{"step": step} for step in steps]
    empty = (jrp.init if kind == "buffer" else jrp.init_ring)(example, 24, num_envs=2)
    store = write(empty, example, steps, **mask)
    data = jrp.peek(store, 10).data
    assert (data["step"] if kind == "ring of dicts" else data).extras[:, 0].tolist() == REAL
    assert jrp.stats(store).sizes.tolist() == [10, 0 if mask else 10]
    assert not jrp.stats(store).breaks


def test_a_replay_and_a_pool_store_only_real_steps(run):
    example, steps = run
    with jrp.host.Replay(example, 48, num_envs=2) as replay:
        replay.extend(stacked(steps))
        for step in steps:
            replay.add(pick(step, 1), envs=1)
        assert replay.stats().sizes.tolist() == [10, 20]
        assert sorted(set(replay.sample(256).extras.tolist())) == REAL
    pool = jrp.init_pool(example, 24, evict=jrp.Reservoir())
    pool = jrp.insert(pool, pick(stacked(steps), np.s_[:, 0]), KEY)
    assert (jrp.size(pool), jrp.peek(pool).data.extras[:10].tolist()) == (10, REAL)


@pytest.mark.parametrize("init", [jrp.init, jrp.init_ring])
def test_a_step_can_be_the_example(run, init, tmp_path):
    _, steps = run
    jrp.save(tmp_path, jrp.extend(init(pick(steps[0], 0), 24, num_envs=2), stacked(steps)))
    assert jrp.size(jrp.load(tmp_path)) == 20


def test_an_item_with_several_steps_raises_and_works_without_the_masks(run):
    example, steps = run
    pairs = [{"before": a, "after": b} for a, b in itertools.pairwise(steps)]
    ring = jrp.init_ring(pick(pairs[0], 0), 24, num_envs=2)
    for write in by_add, by_staging:
        with pytest.raises(ValueError, match=r"replace\(mask=None\)"):
            write(ring, pick(pairs[0], 0), pairs)
    rollout = stacked(steps)
    queue = jrp.init_ring(rollout, 2)
    with pytest.raises(ValueError, match=r"replace\(mask=None\)"):
        jrp.push(queue, rollout)
    assert jrp.push(queue, rollout.replace(mask=None))[1]
    assert jax.tree.structure(rollout.replace(mask=None)) == jax.tree.structure(example)
