"""`describe` reports the right numbers, names quiet mistakes, and leaves healthy buffers alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.storage import printing
from tests.backend import limit_chunks
from tests.helpers import PLAIN, counting_ring, filled, path, pick, step, with_priorities


def walk(count=320, episode_length=40):
    t = np.arange(count)
    obs = (t + t // episode_length).astype(np.float32)
    ends = t % episode_length == episode_length - 1
    return jrp.Transition(obs, t % 3, np.ones(count), ends, t < 0, obs + 1)


def buffer_of(steps, capacity=320, **options):
    return jrp.extend(jrp.init(pick(steps, 0), capacity, **options), steps)


def row(description, name):
    [line] = [x for x in str(description).splitlines() if x.startswith(f"{name} ")]
    return line.split()


def test_healthy_buffer_has_the_right_table_and_no_warnings():
    description = jrp.describe(buffer_of(walk(410)))
    assert description.warnings == ()
    assert "320 of 320 transitions (100% full)" in str(description)
    assert "410 added, 90 overwritten" in str(description)
    assert "Episodes: 9 (8 terminated, 0 truncated, 1 still running)" in str(description)
    assert row(description, "obs")[-3:] == ["92", "420", "0"]
    assert row(description, "reward")[2:] == ["1.25", "KiB", "1", "1", "0"]
    assert row(description, "length")[1:] == row(description, "return")[1:] == ["40"] * 4


def test_empty_buffer_and_ring_have_no_warnings():
    for store in jrp.init(step(0, 0), 4, priority=PLAIN), jrp.init_ring(0, 4):
        assert str(jrp.describe(store)).endswith("No warnings.")


def normalized():
    steps, scale = walk(), 1 + np.arange(320)
    return buffer_of(steps.replace(obs=(steps.obs - 7) / scale, next_obs=(steps.obs - 6) / scale))


def reshaped():
    steps = jax.tree.map(lambda leaf: leaf.reshape(-1, 16), walk())
    return jrp.extend(jrp.init(pick(walk(), 0), 320, num_envs=16), steps)


@pytest.mark.parametrize("make", [normalized, reshaped])
def test_frequent_unflagged_resets_are_named_with_their_share(make):
    buffer = make()
    [warning] = jrp.describe(buffer).warnings
    assert warning.startswith(f"{int(jrp.stats(buffer).breaks) / 320:.0%} of the steps")
    assert all(word in warning for word in ("n-step", "normalizer", "reshaped"))
    assert warning in str(buffer)


def test_occasional_resets_by_hand_are_not_a_mistake():
    buffer = buffer_of(walk().replace(terminated=np.zeros(320, bool)))
    assert jrp.stats(buffer).breaks == 7
    assert jrp.describe(buffer).warnings == ()
    assert "resets" not in str(buffer)


def test_nan_reward_is_counted_and_located(monkeypatch):
    limit_chunks(monkeypatch, rows=7)
    steps = jax.tree.map(lambda leaf: leaf.reshape(16, -1).T, walk())
    steps.reward[5, 3], steps.reward[2, 9] = np.nan, np.inf
    description = jrp.describe(jrp.extend(jrp.init(pick(walk(), 0), 320, num_envs=16), steps))
    [warning] = description.warnings
    assert warning.startswith("reward has 2 NaN or infinite values")
    assert "transition 5 of environment 3" in warning


def test_each_observation_counts_once_and_overwritten_ones_do_not_count():
    steps = walk(410)
    steps.next_obs[[10, 119, 130]] = steps.obs[[11, 131]] = np.nan
    [warning] = jrp.describe(buffer_of(steps)).warnings
    assert warning.startswith("obs has 2 NaN")
    assert "the next_obs of transition 29 " in warning


def test_memory_advice_suits_the_episodes_and_works(monkeypatch):
    monkeypatch.setattr(printing, "_LARGE_BYTES", 1000)

    def wide(steps):
        obs, next_obs = (np.tile(x[:, None], 255) for x in (steps.obs, steps.next_obs))
        return steps.replace(obs=obs, next_obs=next_obs)

    [warning] = jrp.describe(buffer_of(wide(walk()))).warnings
    assert "min_episode_length=40 " in warning
    smaller = buffer_of(wide(walk()), min_episode_length=40)
    assert jrp.describe(smaller).warnings == ()
    assert warning.endswith(f"{sum(x.nbytes for x in jax.tree.leaves(smaller)) / 1024:.4g} KiB.")
    assert jrp.describe(buffer_of(wide(walk(episode_length=1)))).warnings == ()


@pytest.mark.parametrize("value", [70_000.0, -70_000, np.float32(65_520)])
@pytest.mark.parametrize("shape", [(), (100,)])
def test_float16_overflow_raises_for_numpy_input(value, shape):
    ring = jrp.init_ring({"x": np.zeros(shape, np.float16)}, 4)
    with pytest.raises(ValueError, match=r"item\['x'\] holds .* float16.*wider dtype"):
        jrp.add(ring, {"x": np.full(shape, value)})


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_values_that_round_or_are_masked_or_already_infinite_are_accepted():
    values, ring = np.array([65_519, np.inf, np.nan, 1e9]), jrp.init_ring(np.float16(0), 3)
    ring = jrp.extend(ring, values, mask=np.arange(4) < 3)
    np.testing.assert_array_equal(jrp.peek(ring).data, [65_504, np.inf, np.nan])
    with pytest.raises(ValueError, match="1000000000"):
        jrp.extend(ring, values)


def test_float16_overflow_under_jit_is_found():
    buffer = jrp.init(step(0, 1, extras=np.float16(0)), 4)
    [warning] = jrp.describe(jax.jit(jrp.add)(buffer, step(0, 1, extras=70_000.0))).warnings
    assert warning.startswith("extras has 1 NaN or infinite value.")
    assert "float16 stores nothing above 65,504" in warning


def test_ring_with_unusual_dtypes():
    items = {
        "bfloat": jnp.array([1, np.nan, -2], jnp.bfloat16),
        "complex": np.array([1j, 2, 3], np.complex64),
        "empty": np.zeros((3, 0)),
        "flag": np.array([True, False, True]),
        "key": jax.random.split(jax.random.key(0), 3),
    }
    ring = jrp.extend(jrp.init_ring(jax.tree.map(lambda x: x[0], items), 5), items)
    description = jrp.describe(ring)
    assert row(description, "item['bfloat']")[-3:] == ["-2", "1", "1"]
    assert row(description, "item['flag']")[-3:] == ["0", "1", "0"]
    for name in "complex", "empty", "key":
        assert row(description, f"item['{name}']")[-3:] == ["-", "-", "0"]
    assert len(jrp.plot(ring).axes[0].lines) == 2


def test_priority_concentration():
    description = jrp.describe(with_priorities([1.0] * 198 + [11.0] * 2))
    assert "2 of 200 get 10.0% of the samples. The effective sample size is 110" in str(description)
    assert description.warnings == ()
    [warning] = jrp.describe(with_priorities([1.0] * 199 + [1e25])).warnings
    assert "only 1 of its 200" in warning
    [warning] = jrp.describe(with_priorities([0.0] * 200)).warnings
    assert "every priority is 0" in warning


def test_rejected_input_names_only_the_possible_causes():
    buffer = jrp.add(jrp.init(step(0, 1), 4, priority=PLAIN), step(0, 1), priority=np.nan)
    ring = jrp.push(counting_ring(2), 7)[0]
    narrow = jax.jit(jrp.add)(jrp.init(step(0, 1, action=np.uint8(0)), 4), step(0, 1, action=300))
    causes = "priority", "full ring", "uint8"
    for store, cause in zip((buffer, ring, narrow), causes, strict=True):
        [warning] = jrp.describe(store).warnings
        assert [each for each in (*causes, "discount", "shard") if each in warning] == [cause]


def test_early_eviction_and_impossible_starts():
    [warning] = jrp.describe(buffer_of(walk(episode_length=1), min_episode_length=16)).warnings
    assert "evicted" in warning
    [warning] = jrp.describe(buffer_of(walk(410), starts=jrp.Starts(length=50))).warnings
    assert "Nothing can be sampled" in warning
    assert jrp.describe(filled(path(0, 2), starts=jrp.Starts(length=5))).warnings == ()
