from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import contents, filled, path, pick, step, stored


class Memory(NamedTuple):
    state: np.ndarray
    tag: np.ndarray


def with_extras(steps, capacity=16):
    extras = {"memory": Memory(np.zeros(2), np.uint8(0)), "logp": -1.0}
    return filled([each.replace(extras=extras) for each in steps], capacity)


def test_updating_a_padded_sequence_leaves_the_next_episode_unchanged():
    buffer = with_extras([step(0, 1), step(1, 2, terminated=True), *path(10, 12)])
    read = jrp.sequences(buffer, pick(stored(buffer), 0), 4)
    buffer = jrp.update_extras(buffer, read.index, {"logp": [5, 6, 7, 8]})
    assert contents(buffer).extras["logp"].tolist() == [5, 6, -1, -1]


@pytest.mark.parametrize("compile", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_with_overlapping_sequences_the_last_occurrence_wins_in_every_leaf(compile):
    buffer = with_extras(path(0, 5))
    read = jrp.sequences(buffer, pick(stored(buffer), [1, 0, 1]), 3)
    tag = 10 * np.arange(3)[:, None] + np.arange(1, 4)
    new = {"memory": Memory(np.stack([tag, -tag], -1), tag), "logp": None}
    extras = contents(compile(jrp.update_extras)(buffer, read.index, new)).extras
    assert extras["memory"].tag.tolist() == [2, 12, 22, 23, 0]
    assert extras["memory"].state[:, 1].tolist() == [-2, -12, -22, -23, 0]
    assert extras["logp"].tolist() == [-1] * 5


def test_an_update_at_a_stale_index_is_ignored():
    buffer = with_extras(path(0, 2), capacity=2)
    index = stored(buffer)
    buffer = jrp.add(buffer, step(2, 3, extras=pick(contents(buffer).extras, 0)))
    buffer = jrp.update_extras(buffer, index, {"memory": {"tag": [8, 9]}}, donate=True)
    assert contents(buffer).extras["memory"].tag.tolist() == [9, 0]


def test_a_traced_integer_out_of_range_is_rejected():
    buffer = with_extras(path(0, 2))
    new = {"memory": Memory(None, np.array([256, 7])), "logp": np.ones(2)}
    buffer = jax.jit(jrp.update_extras)(buffer, stored(buffer), new)
    extras = contents(buffer).extras
    assert (extras["memory"].tag.tolist(), extras["logp"].tolist()) == ([0, 7], [-1, 1])
    assert jrp.stats(buffer).refused == 1


@pytest.mark.parametrize(
    ("extras", "error", "message"),
    [
        ({"logq": np.zeros(2)}, ValueError, r"extras\['logq'\] is not in the example.*logp"),
        ({"logp": 0.0}, ValueError, r"extras\['logp'\] has shape \(\), expected \(2,\)"),
        ({"memory": {"tag": np.zeros(2)}}, TypeError, "uint8"),
        ({"memory": {"tag": [0, 256]}}, ValueError, "256"),
        (np.zeros(2), ValueError, "not in the example"),
    ],
)
def test_bad_input_raises(extras, error, message):
    buffer = with_extras(path(0, 2))
    with pytest.raises(error, match=message):
        jrp.update_extras(buffer, stored(buffer), extras)
