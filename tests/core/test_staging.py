"""Adding steps through a `Staging` leaves a buffer or ring exactly as a loop of `add` would."""

import copy
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.core.test_against_model import assert_stats_match
from tests.helpers import KEY, PLAIN, over, path, step
from tests.scripts import Setup, World, scripts, stack
from tests.versions import HAS_SHARDS

EXTEND = jax.jit(jrp.extend)
EXAMPLE = step(np.zeros(2), np.zeros(2), action=np.uint8(0), discount=1.0)


def contents(store):
    stored = jrp.peek(store)
    return jax.tree.map(lambda leaf: leaf[stored.valid].tolist(), stored.data)


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize(
    ("setup", "starts"),
    [
        (Setup(10, 2, reward_shape=(2,), discount_shape=(2,)), None),
        (Setup(3, 1), None),
        (Setup(24, 3, min_episode_length=3, stack=2), jrp.Starts(2, period=2)),
    ],
    ids=lambda each: str(each)[:20],
)
@given(data=st.data())
def test_staging_and_extend_equal_repeated_add(setup, starts, data):
    world = World(setup)
    staged = added = setup.buffer(priority=PLAIN, starts=starts)
    staging = jrp.Staging(added._spec, 5, num_envs=setup.num_envs)
    for events in data.draw(scripts(setup.num_envs, clears=False)):
        if len(staging) == 5 or data.draw(st.booleans()):
            staged = EXTEND(staged, staging.take())
        transition, mask = world.step(events)
        staging.add(transition, mask=mask)
        added = jrp.add(added, transition, mask=mask)
    staged = EXTEND(staged, staging.take())
    chex.assert_trees_all_equal(*jax.device_get((staged, added)))
    assert_stats_match(staged, world.model)


@pytest.mark.parametrize("extend", [jrp.extend, EXTEND], ids=["plain", "jit"])
def test_staging_takes_ring_items_of_any_dtype(extend):
    def item(t):
        return {
            "key": jax.random.key(t),
            "half": jnp.full((2, 1), t / 4, jnp.bfloat16),
            "nested": (t, np.float64(t), [t % 2 == 0, np.uint32(t)]),
            "nothing": np.zeros((0, 3)),
        }

    example = item(0) | {"key": jax.ShapeDtypeStruct((), KEY.dtype)}
    added, staging = jrp.init_ring(example, 4), jrp.Staging(example, 4)
    for t in range(3):
        staging.add(item(t))
        added = jrp.add(added, item(t))
    staged = extend(jrp.init_ring(example, 4), staging.take())
    chex.assert_trees_all_equal(jrp.peek(staged), jrp.peek(added))


def test_staging_copies_its_input_and_take_returns_a_copy():
    staging, reused, taken = jrp.Staging(np.zeros(1), 2), np.zeros(1, np.float32), []
    for t in range(4):
        reused[:] = t
        staging.add(reused)
        if t % 2:
            taken.append(staging.take())
    twin = copy.deepcopy(staging)
    twin.add(reused + 1)
    ring = jrp.init_ring(np.zeros(1), 8)
    for each in [*taken, staging.take(), twin.take()]:
        ring = jrp.extend(ring, each)
    assert contents(ring) == [[0], [1], [2], [3], [4]]


def test_a_partly_filled_staging_does_not_recompile():
    chex.clear_trace_counter()
    extend = jax.jit(chex.assert_max_traces(lambda *args: jrp.extend(*args), n=1))
    ring = jrp.init_ring(0, 8)
    for count in (3, 0, 1):
        staging = jrp.Staging(0, 3)
        for t in range(count):
            staging.add(t)
        ring = extend(ring, staging.take())
    assert contents(ring) == [0, 1, 2, 0]


def test_a_full_staging_raises_and_keeps_its_steps():
    staging = jrp.Staging(0, 2)
    staging.add(5)
    staging.add(6)
    with pytest.raises(OverflowError, match=r"full, with 2 steps.*staging\.take\(\)"):
        staging.add(7)
    assert contents(jrp.extend(jrp.init_ring(0, 4), staging.take())) == [5, 6]


@pytest.mark.parametrize(
    ("bad", "mask"),
    [
        (EXAMPLE.replace(next_obs=np.zeros(1)), None),
        (EXAMPLE.replace(obs=np.zeros((1, 2))), None),
        (EXAMPLE.replace(action=0.5), None),
        (EXAMPLE.replace(action=256), None),
        (EXAMPLE.replace(action=jnp.int32(-1)), True),
        (EXAMPLE.replace(reward="1"), None),
        (EXAMPLE.replace(discount=np.nan), None),
        (EXAMPLE.replace(discount=None), None),
        (EXAMPLE.replace(extras=1), None),
        (EXAMPLE, [True]),
        ({"obs": 0}, None),
    ],
)
def test_bad_input_gets_the_error_of_add_and_changes_nothing(bad, mask):
    buffer, staging = jrp.init(EXAMPLE, 4), jrp.Staging(EXAMPLE, 2)
    staging.add(EXAMPLE)
    with pytest.raises((TypeError, ValueError)) as expected:
        jrp.add(buffer, bad, mask=mask)
    with pytest.raises(expected.type) as got:
        staging.add(bad, mask=mask)
    assert str(got.value) == str(expected.value)
    chex.assert_trees_all_equal(jrp.extend(buffer, staging.take()), jrp.add(buffer, EXAMPLE))


def test_misusing_a_staging_raises():
    staging = jrp.Staging(EXAMPLE, 2)
    with pytest.raises(ValueError, match="discount must be finite"):
        staging.add(EXAMPLE.replace(discount=jnp.float32(np.inf)))
    with pytest.raises(TypeError, match="cannot take a traced step"):
        jax.jit(staging.add)(EXAMPLE)
    with pytest.raises(ValueError, match="steps must be at least 1"):
        jrp.Staging(EXAMPLE, 0)
    with pytest.raises(ValueError, match="at least one array"):
        jrp.Staging({}, 1)
    with pytest.raises(ValueError, match=r"num_envs=None, but the buffer with num_envs=3"):
        jrp.extend(jrp.init(EXAMPLE, 6, num_envs=3), staging.take())
    with pytest.raises(TypeError, match=r"extend\(buffer, staging\.take\(\)\)"):
        jrp.extend(jrp.init(EXAMPLE, 6), staging)
    for store in (jrp.init(EXAMPLE, 6), jrp.init_ring(0, 6)):
        with pytest.raises(TypeError, match=r"extend\(buffer, staging\.take\(\)\)"):
            jrp.add(store, staging.take())
    assert not len(staging)


def test_extend_takes_its_own_mask_and_priorities():
    staging = jrp.Staging(step(0, 0), 4)
    for each in path(0, 3):
        staging.add(each)
    empty, staged = jrp.init(step(0, 0), 4, priority=PLAIN), staging.take()
    buffer = EXTEND(empty, staged, mask=np.array([0, 1, 1, 1]), priority=np.arange(4.0))
    assert contents(buffer).obs == [1, 2]
    assert jrp.priorities(buffer, jrp.peek(buffer, 2).index).tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"mask has shape \(3,\), expected \(4,\)"):
        jrp.extend(empty, staged, mask=[1, 1, 1])


@pytest.mark.slow
def test_staged_steps_work_under_scan_and_vmap_and_on_shards():
    staging, taken = jrp.Staging(0, 2, num_envs=2), []
    for t in range(2):
        staging.add([t, t + 10])
        taken.append(staging.take())
    ring = jrp.init_ring(0, 8, num_envs=2)
    scanned, _ = jax.lax.scan(lambda *args: (jrp.extend(*args), None), ring, stack(taken))
    assert contents(scanned) == [0, 10, 1, 11]
    mapped = jax.vmap(lambda each: jrp.peek(jrp.extend(ring, each), 1).data)(stack(taken))
    assert mapped.tolist() == [[[0, 10]], [[1, 11]]]
    for explicit in (False, True) if HAS_SHARDS else ():
        sharded = jrp.init_ring(0, 8, num_envs=2, device=over(2, explicit))
        sharded = EXTEND(jrp.extend(sharded, taken[0]), taken[1])
        assert np.asarray(jrp.peek(sharded, 2).data).tolist() == [[0, 10], [1, 11]]


@pytest.mark.parametrize("actors", [1, 3])
def test_threads_that_add_and_take_lose_and_tear_no_step(actors):
    frame = np.zeros((84, 84), np.int32)
    staging, seen = jrp.Staging((frame, frame), 16), []

    def act(first):
        for t in range(first, 3000, actors):
            while True:
                try:
                    staging.add((frame + t, frame - t))
                    break
                except OverflowError:
                    time.sleep(0)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(actors) as pool:
            running = [pool.submit(act, first) for first in range(actors)]
            while not all(each.done() for each in running) or len(staging):
                (plus, minus), added = staging.take().unpack(None, None)
                pairs = zip(plus[added], minus[added], strict=True)
                seen += [{a.min(), a.max(), -b.min(), -b.max()} for a, b in pairs]
    finally:
        sys.setswitchinterval(interval)
    assert [each.result() for each in running] == [None] * actors
    assert all(len(values) == 1 for values in seen)
    seen = [values.pop() for values in seen]
    assert sorted(seen) == list(range(3000))
    for first in range(actors):
        assert [t for t in seen if t % actors == first] == list(range(first, 3000, actors))


def outcome(staging, item, **options):
    try:
        staging.add(item, **options)
    except (TypeError, ValueError) as error:
        return type(error), str(error), len(staging)
    steps, added = staging.take().unpack(None, None)
    return [leaf[0].tobytes() for leaf in jax.tree.leaves(steps)], added.tolist()


@pytest.mark.parametrize("stored", [bool, np.uint8, np.int32, np.float16, np.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (70,)])
def test_later_steps_are_checked_as_strictly_as_the_first(stored, shape):
    numbers = [0, 1, 2, -1, 255, 256, 65519, 65520, 2**31, 2**60 + 2**36 + 1]
    values = [True, 2**70, *numbers, *map(float, numbers), 0.1, 1e39, -1e39, np.nan, np.inf]
    values += [np.uint64(2**63), np.int8(-1), np.float32(7e4), np.float64(1e39), np.float16(1)]
    example = np.zeros(shape, stored)
    stagings = [jrp.Staging(example, 1) for _ in range(4)]
    for value in values:
        array = np.zeros(shape, np.asarray(value).dtype)
        array.reshape(-1)[-1:] = value
        for used, item in zip(stagings, (value, array, array[None], array.tolist()), strict=True):
            for mask in (None, np.False_):
                expected = outcome(jrp.Staging(example, 1), item, mask=mask)
                assert outcome(used, item, mask=mask) == expected


@pytest.mark.parametrize("kind", [float, np.float32, np.array])
def test_a_later_discount_must_be_finite_too(kind):
    staging = jrp.Staging(EXAMPLE, 4)
    staging.add(EXAMPLE.replace(discount=kind(0.5)))
    for bad in (np.nan, -np.inf):
        with pytest.raises(ValueError, match="discount must be finite"):
            staging.add(EXAMPLE.replace(discount=kind(bad)))
    with pytest.raises(ValueError, match="mask has shape"):
        staging.add(EXAMPLE.replace(discount=kind(0.5)), mask=np.ones(1, bool))
    assert len(staging) == 1
