"""Tests that a save over an earlier checkpoint writes little, and still loads exactly."""

import chex
import jax
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.compat import flashbax as fbx
from tests.backend import limit_chunks
from tests.helpers import KEY, PLAIN, counting_ring

FRAME = np.zeros((48, 48), np.uint8)


def files(path):
    return {file: file.stat().st_size for file in path.rglob("*") if file.is_file()}


def bytes_written(path, value):
    """Saves `value`, and returns the total size of the manifest and of the new files."""
    before = files(path).keys() - {path / "jaxreplay.json"}
    jrp.save(path, value)
    return sum(size for file, size in files(path).items() if file not in before)


def assert_loads_exactly(path, value):
    def contents(store):
        stored = jrp.peek(store)
        return stored, jrp.stats(store), jrp.sample(store, KEY, 16)

    chex.assert_trees_all_equal(contents(jrp.load(path)), contents(value))


class Game:
    """Makes steps of random frames, which do not compress. Episodes differ in length."""

    def __init__(self, envs, seed=0):
        self.rng, self.envs = np.random.default_rng(seed), envs
        self.obs = self.frames()

    def frames(self):
        return self.rng.integers(0, 256, (self.envs, *FRAME.shape), np.uint8)

    def buffer(self, capacity, **options):
        example = jrp.Transition(FRAME, 0, 0.0, False, False, FRAME)
        return jrp.init(example, capacity, num_envs=self.envs, priority=PLAIN, **options)

    def play(self, buffer, steps):
        for _ in range(steps):
            next_obs, reward = self.frames(), self.rng.random(self.envs)
            ends = self.rng.random(self.envs) < np.linspace(0.01, 0.05, self.envs)
            action = self.rng.integers(0, 4, self.envs)
            step = jrp.Transition(self.obs, action, reward, ends, ends & False, next_obs)
            buffer = jrp.add(buffer, step, donate=True)
            self.obs = np.where(ends[:, None, None], self.frames(), next_obs)
        return buffer


@pytest.mark.slow
@pytest.mark.parametrize("envs", [1, 32])
def test_one_percent_of_new_steps_writes_under_five_percent(envs, tmp_path):
    game, capacity = Game(envs), 6400
    buffer = game.play(game.buffer(capacity), capacity // envs + 77)
    whole = bytes_written(tmp_path, buffer)
    assert whole > capacity * FRAME.size
    for number, percent in enumerate([1, 1, 1, 1, 30, 1, 30, 1, 30, 1, 1, 1, 30, 1]):
        buffer = game.play(buffer, capacity // envs // 100 * percent)
        batch = jrp.sample(buffer, jax.random.key(number), 64)
        buffer = jrp.update_priorities(buffer, batch.index, batch.reward)
        assert bytes_written(tmp_path, buffer) < (percent + 4) / 100 * whole
        assert sum(files(tmp_path).values()) < 1.5 * whole
        if number % 6 == 0:  # A resumed run must reuse the files too.
            assert_loads_exactly(tmp_path, buffer)
            buffer = jrp.load(tmp_path)
    assert_loads_exactly(tmp_path, buffer)


@pytest.mark.slow
def test_changes_that_no_counter_shows_are_saved(tmp_path):
    game, other = Game(2), Game(2, seed=1)
    buffer = game.play(game.buffer(200), 150)
    jrp.save(tmp_path / "start", buffer)
    index = jrp.sample(buffer, KEY, 1).index
    for changed in [
        buffer,
        jrp.update_rewards(buffer, index, np.array([7.0])),
        jrp.update_priorities(buffer, index, np.array([9.0])),
        other.play(other.buffer(200), 150),
        game.play(jrp.load(tmp_path / "start"), 5),
        other.play(jrp.load(tmp_path / "start"), 5),  # the same run, on another course
        jrp.clear(buffer),
        counting_ring(5),
        buffer,
    ]:
        jrp.save(tmp_path / "saved", changed)
        assert_loads_exactly(tmp_path / "saved", changed)


def test_the_same_bytes_with_another_dtype_or_shape_are_not_reused(tmp_path):
    for item in (np.zeros(4, np.int32), np.zeros(4, np.float32), np.zeros((2, 2), np.float32)):
        ring = jrp.add(jrp.init_ring(item, 3), item)
        jrp.save(tmp_path, ring)
        chex.assert_trees_all_equal(jrp.load(tmp_path), ring, strict=True)


def test_new_priorities_and_one_new_item_leave_the_other_items_alone(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (2000, *FRAME.shape), np.uint8)
    ring = jrp.extend(jrp.init_ring(FRAME, 2000, priority=PLAIN), frames)
    whole = bytes_written(tmp_path, ring)
    ring = jrp.update_priorities(ring, jrp.peek(ring).index, np.arange(2000.0))
    ring = jrp.update_items(ring, jrp.sample(ring, KEY, 1).index, FRAME[None])
    assert bytes_written(tmp_path, ring) < 0.05 * whole
    assert_loads_exactly(tmp_path, ring)


def test_a_flashbax_state_reuses_its_unchanged_files(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (4000, *FRAME.shape), np.uint8)
    buffer = fbx.make_item_buffer(4000, 1, 1, add_batches=True)
    state = buffer.add(buffer.init(FRAME), frames)
    whole = bytes_written(tmp_path, state)
    state = buffer.add(state, frames[-40:])
    assert bytes_written(tmp_path, state) < 0.05 * whole
    chex.assert_trees_all_equal(jrp.load(tmp_path), state)


@pytest.mark.parametrize("damage", ["flipped", "missing"])
def test_a_damaged_file_is_written_again(damage, tmp_path, monkeypatch):
    limit_chunks(monkeypatch, size=2**14)
    ring = counting_ring(1000)
    for pattern in ("*/items-0-1-*", "*/items-0-blocks-*", "*/streams-*", "jaxreplay.json"):
        jrp.save(tmp_path, ring)
        [file] = tmp_path.glob(pattern)
        content = file.read_bytes()
        file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        if damage == "missing":
            file.unlink()
        jrp.save(tmp_path, ring)
        assert_loads_exactly(tmp_path, ring)
        assert len([*tmp_path.iterdir()]) == 3


def test_many_small_saves_leave_few_files(tmp_path):
    ring = counting_ring(1000)
    for number in range(30):
        ring = jrp.add(ring, number)
        jrp.save(tmp_path, ring)
    assert len(files(tmp_path)) < 10
    assert_loads_exactly(tmp_path, ring)
