"""`episodes` agrees with lists of steps that are kept in plain Python."""

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests.backend import limit_chunks
from tests.helpers import counting_ring, filled, over, path, step
from tests.layouts import laid_out_for
from tests.versions import needs_shards


def random_buffer(time=40, capacity_per_env=17, **options):
    """Returns a buffer of four environments, of which one is empty, and its expected episodes."""
    rng, shape = np.random.default_rng(0), (time, 4)
    terminated, truncated, reset = rng.random((3, *shape)) < 0.1
    mask, reward = rng.random(shape) < [0.9, 0, 0.3, 1], rng.integers(-5, 5, (*shape, 2))
    obs = (mask * (1 + reset)).cumsum(0) + 1000 * np.arange(4)
    example = step(0, 0, np.zeros(2))
    buffer = jrp.init(example, 4 * capacity_per_env, num_envs=4, **options)
    steps = jrp.Transition(obs, 0 * obs, reward, terminated, truncated, obs + 1)
    buffer, expected = jrp.extend(buffer, steps, mask=mask), []
    for env, size in enumerate(np.asarray(jrp.stats(buffer).sizes)):
        added, episode = np.flatnonzero(mask[:, env]).tolist(), []
        for t in added:
            episode.append(t)
            following = [later for later in added if later > t]
            ended = terminated[t, env] or truncated[t, env]
            ended = ended or (bool(following) and reset[following[0], env])
            if ended or not following:
                if kept := [each for each in episode if each in added[-size:]]:
                    endings = terminated[t, env], ended and not terminated[t, env]
                    total, whole = reward[kept, env].sum(0).tolist(), ended and kept == episode
                    expected.append((env, len(kept), total, *endings, whole, obs[kept[0], env]))
                episode = []
    return buffer, expected


def as_rows(found, first_obs):
    fields = found.env, found.length, found.reward, found.terminated, found.truncated, found.whole
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(found))
    return list(zip(*(x.tolist() for x in (*fields, first_obs)), strict=True))


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize(
    ("layout", "options"),
    [("cpu", {}), ("tpu", {"min_episode_length": 16}), ("cpu", {"differentiable": True})],
)
def test_episodes_match_plain_python_for_any_chunk_length(layout, options, monkeypatch):
    with laid_out_for(layout):
        buffer, expected = random_buffer(**options)
    for length in (3, 1000):
        limit_chunks(monkeypatch, rows=length)
        found = jrp.episodes(buffer)
        assert as_rows(found, jrp.transitions(buffer, found.index).obs) == expected


@needs_shards
@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_sharded_buffer_gives_the_same_results(explicit, monkeypatch):
    limit_chunks(monkeypatch, rows=10)
    buffer, expected = random_buffer(device=over(2, explicit), priority=jrp.Prioritized())
    found = jrp.episodes(buffer)
    for_each_shard = jax.tree.map(lambda leaf: np.stack([leaf] * 2, axis=-1), found.index)
    batch = jax.device_get(jrp.transitions(buffer, for_each_shard))
    assert as_rows(found, batch.obs[batch.valid]) == expected

    def lines(each):  # a sharded buffer takes a few more bytes
        return [x for x in str(jrp.describe(each)).splitlines()[1:] if "bookkeeping" not in x]

    assert lines(buffer) == lines(random_buffer(priority=jrp.Prioritized())[0])
    assert len(jrp.plot(buffer).axes[0].lines[0].get_xdata()) == found.whole.sum()


def test_empty_buffer_has_no_episodes():
    found = jrp.episodes(jrp.clear(filled(path(0, 2))))
    assert {leaf.shape for leaf in jax.tree.leaves(found)} == {(0,)}


def test_ring_has_no_episodes():
    with pytest.raises(TypeError, match="must be a Buffer"):
        jrp.episodes(counting_ring(3))


@pytest.mark.parametrize("function", [jrp.episodes, jrp.describe, jrp.plot])
def test_traced_stacked_and_donated_buffers_raise(function):
    buffer = filled(path(0, 2))
    with pytest.raises(TypeError, match="runs on the host"):
        jax.jit(function)(buffer)
    with pytest.raises(ValueError, match="Pass one of them"):
        function(jax.tree.map(lambda leaf: np.stack([leaf] * 2), buffer))
    jrp.add(buffer, step(2, 3), donate=True)
    with pytest.raises(RuntimeError, match="donated"):
        function(buffer)
