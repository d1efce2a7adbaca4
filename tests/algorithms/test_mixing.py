import chex
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, PLAIN, assert_frequencies, counting_ring, filled, path, step


@pytest.mark.slow
def test_two_buffers_share_a_batch_evenly_and_take_their_own_priority_updates():
    buffers = filled(path(0, 3), priority=PLAIN), filled(path(3, 8), 5, priority=PLAIN)
    batch, source = jrp.sample_mixed(buffers, KEY, 255, n_step=2, gamma=0.5)
    assert batch.valid.tolist() == [True] * 255
    assert set(batch.obs.tolist()) == set(range(8))
    assert sorted(np.bincount(source)) == [127, 128]
    np.testing.assert_array_equal(source, batch.obs >= 3)
    np.testing.assert_array_equal(batch.next_obs, np.minimum(batch.obs + 2, 3 + 5 * source))

    for k, only in enumerate([1, 6]):
        buffer = jrp.update_priorities(buffers[k], batch.index[k], np.isin(batch.obs, [1, 6]))
        assert set(jrp.sample(buffer, KEY, 16).obs.tolist()) == {only}
    with pytest.raises(TypeError, match=r"batch.index\[k\]"):
        jrp.update_priorities(buffers[0], batch.index, batch.reward)


@pytest.mark.slow
def test_probabilities_include_the_shares_and_weights_do_not():
    weighted = counting_ring(3, priority=PLAIN)
    weighted = jrp.update_priorities(weighted, jrp.peek(weighted).index, [1, 2, 5])
    rings = weighted, counting_ring(2, first=3)
    probabilities = np.array([0.3, 0.6, 1.5, 2.8, 2.8]) / 8
    batch, source = jrp.sample_mixed(rings, KEY, (5000, 8), shares=(0.3, 0.7), normalize=False)
    data = np.asarray(batch.data)
    assert set((source == 0).sum(1).tolist()) == {2, 3}
    for column in (0, 7):
        assert_frequencies(np.bincount(data[:, column]), probabilities)
    np.testing.assert_allclose(batch.probability, probabilities[data], rtol=1e-6)
    weights = np.array([8 / 3, 4 / 3, 8 / 15, 1, 1])
    np.testing.assert_allclose(batch.weight, weights[data], rtol=1e-6)
    batch, _ = jrp.sample_mixed(rings, KEY, (5000, 8), shares=(0.3, 0.7))
    np.testing.assert_allclose(batch.weight, weights[data] / weights[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("sizes", "shares", "counts"),
    [
        ((1, 1, 1), (1, 2, 3), [0, 2, 4, 6]),
        ((1, 0, 1), (1, 2, 3), [0, 3, 0, 9]),
        ((1, 1, 0), (0.1, 0.1, 0.8), [0, 6, 6, 0]),
        ((1, 1, 1), (0, 1, 0), [0, 0, 12, 0]),
        ((1, 0, 0), (0, 1, 1), [12, 0, 0, 0]),
        ((0, 0, 0), (1, 1, 1), [12, 0, 0, 0]),
    ],
)
def test_the_other_rings_fill_the_share_of_an_empty_ring(sizes, shares, counts):
    rings = [jrp.add(jrp.init_ring(0, 2), 1 + k, mask=size) for k, size in enumerate(sizes)]
    batch, source = jrp.sample_mixed(rings, KEY, 12, shares=shares)
    assert np.bincount(source + 1, minlength=4).tolist() == counts
    assert batch.data.tolist() == (source + 1).tolist()
    assert batch.valid.tolist() == batch.weight.tolist() == (source >= 0).tolist()
    chex.assert_tree_all_finite(batch)


@pytest.mark.slow
def test_a_view_function_gives_a_mixed_batch_of_sequences():
    buffers = [filled(path(first, first + 4), starts=jrp.Starts(4)) for first in (0, 10)]
    window, source = jrp.sample_mixed(buffers, KEY, 4, view=lambda b, d: jrp.sequences(b, d, 4))
    np.testing.assert_array_equal(window.obs, np.arange(4)[:, None] + 10 * np.asarray(source))
    assert window.valid.all()
    assert window.probability.tolist() == [0.5] * 4
    np.testing.assert_array_equal(jrp.transitions(buffers[1], window.start[1]).valid, source)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shares": (1, 1, 1)}, ValueError, "one for each buffer"),
        ({"shares": (1, -1)}, ValueError, r"shares\[1\]"),
        ({"shares": (0, 0)}, ValueError, "all 0"),
        ({"n_step": 2}, ValueError, "needs gamma"),
        ({"view": jrp.transitions, "gamma": 0.9}, ValueError, "With view"),
        ({"view": lambda buffer, chosen: chosen}, TypeError, "view must return"),
        ({}, ValueError, r"batch.extras is missing from buffers\[0\], but float32"),
    ],
)
def test_bad_input_raises(options, error, message):
    buffers = filled([step(0, 1)]), filled([step(0, 1, extras=0.0)])
    with pytest.raises(error, match=message):
        jrp.sample_mixed(buffers, KEY, 4, **options)
