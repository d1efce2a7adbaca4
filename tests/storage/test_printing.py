"""Printing a buffer or ring gives a short summary, and never raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import PLAIN, counting_ring, filled, path, pick, step


def test_buffer_summary_shows_size_fields_and_options():
    obs = {"pixels": np.zeros((8, 8), np.uint8), "speed": 0.0}
    example = step(obs, obs, extras={"logp": 0.0})
    buffer = jrp.init(example, 20_000, num_envs=2, frame_stack=jrp.FrameStack(4), priority=PLAIN)
    buffer = jrp.add(buffer, jax.tree.map(lambda x: np.stack([x, x]), example))
    mebibytes = sum(leaf.nbytes for leaf in jax.tree.leaves(buffer)) / 2**20
    assert str(buffer).splitlines() == [
        f"Buffer(2 of 20,000 transitions, 2 environments, {mebibytes:.4g} MiB)",
        "  obs['pixels']: uint8[8, 8]",
        "  obs['speed']: float32[]",
        "  action: int32[]",
        "  reward: float32[]",
        "  extras['logp']: float32[]",
        "  with priorities, stacks of 4 frames",
    ]


def test_summary_reports_early_eviction_and_how_to_avoid_it():
    obs, yes = np.zeros((1000, 1024), np.uint8), np.ones(1000, bool)
    steps = jrp.Transition(obs, yes, yes, yes, yes, obs)
    evicting, not_evicting = (
        jrp.extend(jrp.init(pick(steps, 0), 1000, min_episode_length=length), steps)
        for length in (16, None)
    )
    last_line = repr(evicting).splitlines()[-1]
    assert f"evicts early: {1000 - jrp.size(evicting)} transitions" in last_line
    assert "min_episode_length" in last_line
    assert "evicts" not in repr(not_evicting)


def test_ring_summary_shows_size_and_item_shape():
    heading, field = repr(counting_ring(3, 5)).splitlines()
    assert heading.startswith("Ring(3 of 5 items, 1 environment, ")
    assert field == "  item: int32[]"


def test_long_list_of_fields_is_cut_short():
    lines = repr(jrp.init_ring([0] * 100, 5)).splitlines()
    assert (len(lines), lines[-1]) == (13, "  and 89 more fields")


def test_vmapped_summary_shows_the_stack_shape_and_total_size():
    stacked = jax.tree.map(lambda x: jnp.stack([x] * 3), filled(path(0, 2)))
    assert repr(stacked).startswith("Buffer(a stack of shape (3,), 6 of 48 transitions, 1 env")
    assert "obs: int32[]" in repr(stacked)


def test_size_is_a_question_mark_when_traced_or_donated():
    buffer, printed = filled(path(0, 2)), []
    jax.jit(lambda traced: printed.append(repr(traced)))(buffer)
    printed.append(repr(jax.eval_shape(lambda: buffer)))
    assert all(text.startswith("Buffer(? of 16 transitions") for text in printed)
    jrp.add(buffer, step(0, 0), donate=True)
    assert repr(buffer).startswith("Buffer(donated; ? of 16 transitions")


@pytest.mark.parametrize("change", [jnp.shape, lambda _: 0, lambda _: None, jnp.sum])
def test_summary_does_not_raise_when_leaves_are_replaced(change):
    assert "not all arrays of the expected shapes" in repr(jax.tree.map(change, filled(path(0, 2))))


def test_summary_names_a_default_min_episode_length_that_doubles_a_large_buffer():
    def printed(capacity, **options):
        example = step(np.zeros(255), np.zeros(255))
        return repr(jax.eval_shape(lambda: jrp.init(example, capacity, **options)))

    smaller = printed(4_200_000, min_episode_length=100)
    size = smaller.splitlines()[0].rpartition(", ")[2].rstrip(")")
    assert printed(4_200_000).endswith(f"=100 to init, and the buffer will take {size}.")
    assert "min_episode_length" not in smaller + printed(10_000)


def test_share_of_unflagged_resets_counts_steps_from_before_a_clear():
    buffer = jrp.clear(filled([step(0, 1)] * 10, capacity=4))
    assert "90% of the steps added (9 of 10) are unflagged resets" in repr(buffer)
