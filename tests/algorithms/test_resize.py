"""`resize` keeps the newest transitions, and they read as they do in the Python model."""

import dataclasses
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.algorithms.resize_plan import find_pieces, newest_counts, spread
from jaxreplay.storage.printing import read_counters
from tests.backend import limit_chunks
from tests.core.test_against_model import assert_rows_match
from tests.helpers import KEY, over, pick
from tests.scripts import Setup, World, random_script, stack
from tests.versions import HAS_SHARDS

EXAMPLE = jrp.Transition(0, 0, 0.0, False, False, 0)
READ = {"n_step": 3, "gamma": 0.5}
ROOTS = jrp.Prioritized(alpha=0.5, epsilon=0.25)


def filled(setup, steps, seed=0, **options):
    """Returns a buffer and its world. A transition's priority, if any, equals its name."""
    world = World(setup)
    data, mask = stack([world.step(x) for x in random_script(seed, steps, setup.num_envs)])
    priority = data.extras if "priority" in options else None
    return jrp.extend(setup.buffer(**options), data, mask=mask, priority=priority), world


def names_by_env(buffer):
    stored = jax.device_get(jrp.peek(buffer))
    return [
        x[valid].tolist() for x, valid in zip(stored.data.extras.T, stored.valid.T, strict=True)
    ]


def by_name(buffer, read):
    stored = jrp.peek(buffer)
    names, values, valid = jax.device_get((stored.data.extras, read(stored.index), stored.valid))
    return dict(zip(names[valid].tolist(), values[valid].tolist(), strict=True))


def assert_matches(buffer, model):
    expected = [[entry.name for entry in model.stored(env)] for env in range(len(model.logs))]
    assert names_by_env(buffer) == expected
    assert_rows_match(jrp.sample(buffer, KEY, 1024, **READ), model, **READ)
    for field in "step", "finished":
        found = by_name(buffer, lambda at, field=field: getattr(jrp.locate(buffer, at), field))
        assert found == {name: model.locate(name)[field] for name in model.names()}
    if starts := buffer._starts_option:
        batch = jax.device_get(jrp.sample(buffer, KEY, 1024, **READ))
        assert set(batch.extras[batch.valid].tolist()) == model.starts(starts)


def resize_model(model, setup):
    """Gives the model the limits of `setup`, and removes the oldest entries that exceed them."""
    limits = setup.model()
    model.length, model.observation_slots = limits.length, limits.observation_slots
    for env in range(setup.num_envs):
        while (
            len(model.stored(env)) > model.length
            or model._observations(env) > model.observation_slots
        ):
            model.oldest[env] += 1


def spread_model(model, setup, names):
    """Returns a model whose environments store the entries `names` of `model`."""
    new = setup.model()
    for env, own in enumerate(names):
        entries, log = [model.entries[name] for name in own], new.logs[env]
        for old, after in zip(entries, [*entries[1:], None], strict=False):
            goes_on = after and (after.env, after.position) == (old.env, old.position + 1)
            cut = not (goes_on or old.ends)
            changes = {"truncated": old.truncated or cut, "cut": old.cut or cut}
            log.append(dataclasses.replace(old, env=env, position=len(log), **changes))
            new.entries[old.name] = log[-1]
    return new


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "changes", "starts"),
    [
        (Setup(24, 2, stack=3), {"capacity": 10}, None),
        (Setup(12, 2, stack=4, padding="repeat"), {"capacity": 40}, jrp.Starts(2, period=2)),
        (Setup(20, 2, discount_shape=()), {"min_episode_length": 16}, None),
        (Setup(30, 3, 3), {"capacity": 21, "min_episode_length": 1}, jrp.Starts(episodes=True)),
        (
            Setup(24, 2, stack=2),
            {"capacity": 14},
            jrp.Starts(2, burn_in=1, cross_episodes=True, period=3, full_stack=True),
        ),
    ],
)
def test_the_same_environments_go_on_as_the_model_does(setup, changes, starts):
    for seed in range(6):
        old, world = filled(setup, 30, seed, starts=starts)
        new = jrp.resize(old, **changes)
        assert_matches(old, world.model)
        resize_model(world.model, dataclasses.replace(setup, **changes))
        assert_matches(new, world.model)
        for events in random_script(seed + 1, 12, setup.num_envs):
            new = world.play(new, events)
            assert_matches(new, world.model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "capacity", "num_envs", "starts"),
    [
        (Setup(30, 1, stack=3), 30, 5, None),
        (Setup(30, 1, stack=3), 30, 5, jrp.Starts(episodes=True)),
        (Setup(24, 2, stack=3), 60, 3, jrp.Starts(2, period=2)),
        (Setup(24, 2, stack=2), 24, 4, None),
        (Setup(120, 4), 120, 1, jrp.Starts(episodes=True)),
        (Setup(36, 3), 18, 6, jrp.Starts(2)),
    ],
)
def test_other_environments_read_as_the_model_does(setup, capacity, num_envs, starts, monkeypatch):
    limit_chunks(monkeypatch, rows=10)
    for seed in range(6):
        old, world = filled(setup, 30, seed, starts=starts, priority=ROOTS)
        new, model = jrp.resize(old, capacity=capacity, num_envs=num_envs), world.model
        names = names_by_env(new)
        kept = {name for own in names for name in own}
        assert len(kept) == sum(map(len, names)) == min(capacity, len(model.names()))
        ages = {name: model.locate(name)["age"] for name in model.names()}
        assert all(ages[x] >= max(map(ages.get, kept)) for x in model.names() - kept)
        target = dataclasses.replace(setup, capacity=capacity, num_envs=num_envs)
        assert_matches(new, spread_model(model, target, names))
        before = by_name(old, lambda index, old=old: jrp.priorities(old, index))
        after = by_name(new, lambda index, new=new: jrp.priorities(new, index))
        assert after == {name: before[name] for name in kept}
        assert not jrp.stats(new).breaks


@pytest.mark.parametrize("seed", range(5))
def test_spreading_keeps_every_position_once_and_cuts_only_when_room_is_short(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        sizes, num_envs = rng.integers(0, 40, rng.integers(1, 6)), int(rng.integers(1, 9))
        steps, wrapped, ending = [], rng.random() < 0.5, rng.choice([0, 0.1, 0.6])
        for size in sizes:
            step = rng.integers(3) * wrapped
            for _ in range(size):
                steps.append(step)
                step = 0 if rng.random() < ending else step + 1
        steps, room = np.array(steps, int), int(rng.integers(1, 50))
        counts = newest_counts(sizes, room * num_envs)
        pieces = find_pieces(sizes, counts, steps)
        headless = sum(piece.headless for piece in pieces)
        longest = max((piece.length for piece in pieces), default=0)
        is_roomy = headless <= num_envs and room >= counts.sum() / num_envs + longest
        if (plan := spread(pieces, num_envs, room)) is None:
            assert headless > 1 and not is_roomy
            continue
        ranges = [[x for p in own for x in range(p.start, p.start + p.length)] for own in plan]
        newest = [x for e, n in zip(sizes.cumsum(), counts, strict=True) for x in range(e - n, e)]
        assert sorted(x for own in ranges for x in own) == newest
        assert len(newest) == min(sizes.sum(), room * num_envs)
        assert max(map(len, ranges)) <= room
        assert not any(piece.headless for own in plan for piece in own[1:])
        assert all(p.headless == bool(steps[p.start]) for own in plan for p in own)
        assert not is_roomy or sum(map(len, plan)) == len(pieces)


def with_episodes(*lengths, **options):
    """Returns a full buffer of finished episodes. The observations count from 0."""
    t = np.arange(sum(lengths))
    steps = jrp.Transition(t, t, np.ones(len(t)), np.isin(t + 1, np.cumsum(lengths)), t < 0, t + 1)
    return jrp.extend(jrp.init(EXAMPLE, len(t), **options), steps)


def whole_lengths(buffer):
    stored = jrp.episodes(buffer)
    return sorted(stored.length[stored.whole].tolist())


@pytest.mark.parametrize(
    ("lengths", "capacity", "num_envs"),
    [
        ([10] * 3, 1000, 2),
        ([10] * 3, 1000, 8),
        ([2, 2, 2, 3, 3], 12, 2),
        ([2, 2, 3, 3, 3, 5], 18, 2),
    ],
)
def test_episodes_stay_whole_if_the_capacity_allows(lengths, capacity, num_envs):
    old = with_episodes(*lengths, starts=jrp.Starts(episodes=True))
    new = jrp.resize(old, capacity=capacity, num_envs=num_envs)
    assert whole_lengths(new) == lengths
    assert jrp.stats(new).starts.sum() == len(lengths)
    assert set(jrp.sample_sequences(new, KEY, 64, 12).valid.sum(0).tolist()) == {*lengths}


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.quick_cases(0)
def test_a_part_of_an_episode_never_counts_as_whole(differentiable, tmp_path):
    old = with_episodes(10, 10, 10, starts=jrp.Starts(episodes=True), differentiable=differentiable)
    cut = jrp.resize(old, num_envs=2)
    jrp.save(tmp_path, cut)
    grown, zeros = jrp.resize(jrp.load(tmp_path), capacity=100), np.zeros(2, int)
    assert by_obs(grown, jrp.locate).step.tolist() == [*range(10)] * 3
    assert by_obs(grown, jrp.locate).finished.tolist() == [True] * 20 + [False] * 5 + [True] * 5
    assert np.flatnonzero(by_obs(grown, jrp.transitions).truncated).tolist() == [24]
    for each in cut, grown, jrp.add(grown, jrp.Transition(*[zeros] * 6)):
        assert whole_lengths(each) == [10, 10]
        assert set(jrp.sample(each, KEY, 64).obs.tolist()) == {0, 10}


def by_obs(buffer, view):
    """Returns what `view` reads at each transition, sorted by `obs`."""
    stored = jax.device_get(jrp.peek(buffer))
    order = np.argsort(stored.data.obs[stored.valid])
    return pick(pick(view(buffer, stored.index), stored.valid), order)


@pytest.mark.slow
def test_merging_environments_changes_no_stack_or_says_what_would_work():
    def four_environments(steps):
        t = np.arange(steps)[:, None] + 100 * np.arange(4)
        buffer = jrp.init(EXAMPLE, 48, num_envs=4, frame_stack=jrp.FrameStack(4))
        return jrp.extend(buffer, jrp.Transition(t, t, t, t % 100 % 7 == 6, t < 0, t + 1))

    def assert_unchanged(new, old):
        assert whole_lengths(new) == whole_lengths(old) == [7] * 4
        np.testing.assert_array_equal(*(by_obs(x, jrp.transitions).obs for x in (new, old)))

    assert_unchanged(jrp.resize(four_environments(12), num_envs=1), four_environments(12))
    wrapped = four_environments(17)
    for num_envs in 1, 5:
        with pytest.raises(ValueError, match="step numbers and frame stacks") as raised:
            jrp.resize(wrapped, capacity=50, num_envs=num_envs)
        advice = dict(re.findall(r"(num_envs|capacity)=(\d+)", str(raised.value)))
        assert_unchanged(jrp.resize(wrapped, **{k: int(x) for k, x in advice.items()}), wrapped)


@pytest.mark.parametrize("capacity", [50, 54])
def test_merging_into_a_smaller_capacity_keeps_the_newest_whole_episodes(capacity):
    t = np.arange(50)[:, None] + np.array([0, 100])
    steps = jrp.Transition(t, t, t, t % 10 == 9, t < 0, t + 1)
    old = jrp.extend(jrp.init(EXAMPLE, 1000, num_envs=2), steps)
    new = jrp.resize(old, num_envs=1, capacity=capacity)
    assert (jrp.size(new), whole_lengths(new)) == (capacity, [10] * 5)
    kept = jrp.peek(new)
    assert {*range(30, 50), *range(130, 150)} <= {*kept.data.obs.ravel().tolist()}
    np.testing.assert_array_equal(jrp.locate(new, kept.index).step, kept.data.obs % 10)


def test_a_smaller_capacity_is_filled_although_the_newest_episodes_are_short():
    options = {"frame_stack": jrp.FrameStack(4), "min_episode_length": 16}
    old = with_episodes(800, *[4] * 25, **options)
    assert jrp.size(jrp.resize(old, capacity=100)) == 100


def test_the_sequences_of_a_ring_never_join_two_environments():
    ring = jrp.init_ring(0, 8, num_envs=2, starts=jrp.Starts(2))
    ring = jrp.extend(ring, np.arange(4)[:, None] + np.array([0, 100]))
    sequences = jrp.sample_sequences(jrp.resize(ring, num_envs=4), KEY, 64).data
    assert np.unique(sequences.T, axis=0).tolist() == [[0, 1], [2, 3], [100, 101], [102, 103]]
    with pytest.raises(ValueError, match="Keep the ring's 2 environments"):
        jrp.resize(ring, num_envs=1)


def test_a_dataset_seeds_sixteen_environments_and_online_steps_do_not_join_it():
    t = np.arange(160)
    data = jrp.Transition(t, 0 * t, np.ones(160), t % 5 == 4, t < 0, t + 1, extras=t)
    example = jrp.Transition(0, 0, 0.0, False, False, 0, extras=0)
    offline = jrp.extend(jrp.init(example, 160, min_episode_length=5), data, mask=t < 159)
    online = jrp.resize(offline, capacity=320, num_envs=16)
    assert sorted(jrp.stats(online).sizes.tolist()) == [9] + [10] * 15
    zeros = np.zeros(16, int)
    online = jrp.add(online, jrp.Transition(zeros + 159, *[zeros] * 5, extras=zeros - 1))
    steps = by_name(online, lambda index: jrp.transitions(online, index, **READ).steps)
    assert steps == {x: min(3, 5 - x % 5, 159 - x) for x in range(159)} | {-1: 1}
    assert not jrp.stats(online).breaks


def test_old_indices_stay_stale_and_the_counters_start_again():
    ring = jrp.extend(jrp.init_ring(0, 4), np.arange(4))
    old = [jrp.peek(ring).index]
    for _ in range(3):
        ring = jrp.resize(ring)
        assert jrp.peek(ring).data.tolist() == [0, 1, 2, 3]
        assert read_counters(ring).added.tolist() == [4]
        for _ in range(3):
            assert not any(jrp.items(ring, index).valid.any() for index in old)
            old.append(jrp.peek(ring).index)
            ring = jrp.extend(ring, np.arange(4))
        old.append(jrp.peek(ring).index)


def test_a_ring_keeps_its_items_of_any_dtype_and_its_priority_settings():
    items = {"key": jax.random.split(KEY, 6), "half": jnp.arange(6).astype(jnp.bfloat16)}
    ring = jrp.init_ring(jax.tree.map(lambda x: x[0], items), 6, priority=ROOTS)
    ring = jrp.extend(ring, items, priority=np.array([9, 0, 2, 0, 6, 2]))
    new = jrp.resize(ring, capacity=4)
    chex.assert_trees_all_equal(jrp.peek(new).data, jax.tree.map(lambda x: x[2:], items))
    new = jrp.add(new, jax.tree.map(lambda x: x[0], items))
    np.testing.assert_allclose(jrp.priorities(new, jrp.peek(new).index), [0, 6, 2, 9], atol=1e-5)
    assert jrp.peek(jrp.resize(ring, num_envs=2)).data["half"].T.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.slow
def test_short_episodes_get_the_observations_that_they_need():
    example, t = jrp.Transition(0, 0, 0.0, False, False, 0), np.arange(16)[None]
    buffer = jrp.init(example, 64, num_envs=16, min_episode_length=16)
    buffer = jrp.extend(buffer, jrp.Transition(t, t, t, t < 0, t < 0, t + 1))
    assert jrp.size(jrp.resize(buffer, capacity=16, num_envs=2)) == 16
    assert jrp.size(jrp.resize(buffer, capacity=16, num_envs=2, min_episode_length=16)) == 10


@pytest.mark.slow
def test_a_resized_buffer_is_placed_as_asked_and_can_be_saved(tmp_path):
    setup, last = Setup(24, 2, stack=2), jax.devices()[-1]
    old, world = filled(setup, 30, priority=ROOTS)
    resize_model(world.model, dataclasses.replace(setup, capacity=16))
    moved = jrp.resize(jrp.resize(old, device=last), capacity=16)
    assert {device for leaf in jax.tree.leaves(moved) for device in leaf.devices()} == {last}
    jrp.save(tmp_path / "replay", moved)
    assert_matches(jrp.load(tmp_path / "replay", like=moved), world.model)
    for explicit in (False, True) if HAS_SHARDS else ():
        sharded = jrp.resize(jrp.resize(old, device=over(2, explicit)), capacity=16)
        assert sharded._shards.count == 2
        assert_matches(jrp.resize(sharded, device=last), world.model)
        assert jrp.size(jrp.resize(sharded, num_envs=4)) == 16


def test_an_empty_buffer_resizes_and_bad_arguments_raise():
    buffer = Setup(8, 2, stack=3).buffer()
    new = jrp.resize(buffer, capacity=10, num_envs=3)
    assert (new.capacity, new.num_envs, int(jrp.size(new))) == (12, 3, 0)
    with pytest.raises(ValueError, match="capacity must be at least 1"):
        jrp.resize(buffer, capacity=0)
    with pytest.raises(TypeError, match="num_envs must be a whole number"):
        jrp.resize(buffer, num_envs=1.5)
    with pytest.raises(ValueError, match="too few for a frame_stack of 3"):
        jrp.resize(buffer, num_envs=4)
    with pytest.raises(ValueError, match="A ring has no episodes"):
        jrp.resize(jrp.init_ring(0, 4), min_episode_length=2)
    with pytest.raises(TypeError, match="resize runs on the host"):
        jax.jit(jrp.resize)(buffer)
    with pytest.raises(TypeError, match="must be a Buffer"):
        jrp.resize({})
