"""Compares the manual's recipes with what each method's own sampler gave for the same data.

docs/algorithms.md lists the repositories and commits from which the numbers came.
"""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import KEY
from tests.project.test_docs import DOCS, python_blocks

pytestmark = pytest.mark.slow

OBS = np.float32([0, 1, 2, 3, 4, 10, 11, 12, 20, 21, 22, 23])
REWARD = np.float32([1, 2, 3, 4, 5, 1, 0, 2, 3, 0, 1, 2])
IS_LAST = np.isin(OBS, [4, 12, 23])
STEPS = jrp.Transition(OBS, OBS + 100, REWARD, OBS == 4, IS_LAST & (OBS != 4), OBS + 1)


@pytest.fixture(scope="module")
def recipes():
    pages = {}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for name in ("algorithms.md", "pools.md"):
            exec("".join(python_blocks(DOCS / name)), pages)
        yield types.SimpleNamespace(**pages)


def stored(steps=STEPS, **options):
    buffer = jrp.extend(jrp.init(jax.tree.map(lambda x: x[0], steps), 12, **options), steps)
    return buffer, jrp.peek(buffer).index


def assert_shares(values, expected):
    """Checks how often each observation occurs. Those that `expected` lacks have 0.025."""
    shares = [np.mean(np.asarray(values) == obs) for obs in OBS]
    np.testing.assert_allclose(shares, [expected.get(obs, 0.025) for obs in OBS], atol=0.006)


@pytest.mark.parametrize(
    ("row", "value_goals", "policy_goals", "subgoals"),
    [
        (
            0,
            {0: 0.225, 1: 0.275, 2: 0.15, 3: 0.087, 4: 0.088},
            {1: 0.142, 2: 0.259, 3: 0.258, 4: 0.141},
            {1: 0.117, 2: 0.883},
        ),
        (4, {4: 0.725}, {4: 0.725}, {4: 1}),
    ],
)
def test_ogbench(recipes, row, value_goals, policy_goals, subgoals):
    buffer, index = stored()
    index = index[jnp.full(100_000, row)]
    batch, goal = recipes.with_goals(buffer, KEY, index, gamma=0.5)
    assert_shares(goal, value_goals)
    np.testing.assert_array_equal(batch.reward, (goal == row) - 1.0)
    np.testing.assert_array_equal(batch.discount, 0.5 * (goal != row))
    goal, subgoal = recipes.goals(buffer, KEY, index, (0, 0.7, 0.3), None, subgoal_steps=2)
    assert_shares(jrp.transitions(buffer, goal).obs, policy_goals)
    assert_shares(jrp.transitions(buffer, subgoal).obs, dict.fromkeys(OBS, 0) | subgoals)


def test_q_chunking(recipes):
    buffer, index = stored()
    chunk, batch = recipes.q_chunks(buffer, index[:10], 3, 0.5)
    whole = np.asarray(chunk.valid[-1])
    assert chunk.valid.sum(0).tolist() == [3, 3, 3, 2, 1, 3, 2, 1, 3, 3]
    assert batch.reward[whole].tolist() == [2.75, 4.5, 6.25, 1.5, 3.25, 1]
    assert batch.discount[whole].tolist() == [0.125, 0.125, 0, 0.125, 0.125, 0.125]
    assert batch.next_obs[whole].tolist() == [3, 4, 5, 13, 23, 24]
    assert chunk.action.T[2:5].tolist() == [[102, 103, 104], [103, 104, 0], [104, 0, 0]]


def test_diffusion_policy(recipes):
    buffer, _ = stored(starts=recipes.chunk_starts(history=2, horizon=4, executed=2))
    seen, actions = recipes.chunks(buffer, jrp.draw(buffer, KEY, 500).index, 2, 4)
    assert np.unique(np.concatenate([seen, actions - 100]).T, axis=0).tolist() == [
        [0, 0, 0, 0, 1, 2],
        [0, 1, 0, 1, 2, 3],
        [1, 2, 1, 2, 3, 4],
        [2, 3, 2, 3, 4, 4],
        [10, 10, 10, 10, 11, 12],
        [10, 11, 10, 11, 12, 12],
        [20, 20, 20, 20, 21, 22],
        [20, 21, 20, 21, 22, 23],
        [21, 22, 21, 22, 23, 23],
    ]


def test_decision_transformer(recipes):
    buffer, index = stored()
    window, to_go, step = recipes.context(buffer, index[:8], length=3)
    assert np.stack([window.obs.T, to_go.T, step.T], 1).tolist() == [
        [[0, 1, 2], [15, 14, 12], [0, 1, 2]],
        [[1, 2, 3], [14, 12, 9], [1, 2, 3]],
        [[2, 3, 4], [12, 9, 5], [2, 3, 4]],
        [[0, 3, 4], [0, 9, 5], [0, 3, 4]],
        [[0, 0, 4], [0, 0, 5], [0, 0, 4]],
        [[10, 11, 12], [3, 2, 2], [0, 1, 2]],
        [[0, 11, 12], [0, 2, 2], [0, 1, 2]],
        [[0, 0, 12], [0, 0, 2], [0, 0, 2]],
    ]


@pytest.mark.parametrize("last_game_is_running", [False, True])
def test_muzero(recipes, last_game_is_running):
    steps = STEPS.replace(discount=-np.ones(12), extras={"value": OBS + 8})
    buffer, index = stored(steps.replace(truncated=OBS == 12) if last_game_is_running else steps)
    _, targets = recipes.unroll(buffer, index, length=2, n_step=2, gamma=0.5)
    assert targets[0].tolist() == [2.5, 3.25, 4, 1.5, 5, 6, -1, 2, 10.5, 7.25, 0, 2]
    assert targets.T[2:5].tolist() == [[4, 1.5, 5], [1.5, 5, 0], [5, 0, 0]]


def test_bbf(recipes):
    buffer, index = stored(STEPS.replace(terminated=IS_LAST, truncated=OBS < 0))
    batch = jrp.transitions(buffer, index, n_step=3, gamma=0.5)
    assert batch.reward.tolist() == [2.75, 4.5, 6.25, 6.5, 5, 1.5, 1, 2, 3.25, 1, 2, 2]
    # BBF's code bootstraps one step earlier, as the recipe says.
    assert (batch.next_obs[np.array([0, 1, 2, 5, 8, 9])] - 1).tolist() == [2, 3, 4, 12, 22, 23]

    buffer, index = stored(jrp.Transition(*[0 * OBS] * 6))
    schedule = {0: (10, 0.97), 1000: (9, 0.97617), 2500: (7, 0.98313), 7500: (4, 0.99467)}
    for updates, (n_step, gamma) in (schedule | {20_000: (3, 0.997)}).items():
        batch, _ = recipes.annealed(buffer, index[0], updates)
        assert (batch.steps, batch.discount) == (n_step, pytest.approx(gamma**n_step, abs=1e-4))


def test_dreamer(recipes):
    buffer = recipes.for_dreamer(STEPS)
    index = jrp.peek(buffer).index
    _, rows = recipes.observe(buffer, index[1:13], lambda state, obs, action: state)
    assert {name: row[0].astype(int).tolist() for name, row in rows.items()} == {
        "obs": [1, 2, 3, 4, 5, 10, 11, 12, 13, 20, 21, 22],
        "previous_action": [100, 101, 102, 103, 104, 0, 110, 111, 112, 0, 120, 121],
        "reward": [1, 2, 3, 4, 5, 0, 1, 0, 2, 0, 3, 0],
        "is_first": [0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0],
        "is_last": [0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0],
        "is_terminal": [0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0],
    }
    drawn = jrp.transitions(buffer, jrp.draw(buffer, KEY, 1000))
    assert np.unique(drawn.obs).tolist() == rows["obs"][0].tolist()

    buffer, chosen = recipes.fresh_first(buffer, KEY, 5)
    online = jrp.sequences(buffer, chosen[:3], 3, burn_in=1, cross_episodes=True).obs.T
    assert sorted(online.tolist()) == [[1, 2, 3, 4], [5, 10, 11, 12], [13, 20, 21, 22]]
    assert jrp.peek(buffer).data.extras["fresh"].sum() == 1  # its sequence is not complete yet


def test_level_replay(recipes):
    levels = jrp.init_pool({"seed": 0, "played": 0}, 6, evict=jrp.LowestScore())
    items = {"seed": np.arange(4), "played": 9 - np.array([4, 0, 9, 2])}
    levels = jrp.insert(levels, items, score=[0.5, 2, 0.1, 1])
    chosen = recipes.choose_levels(levels, KEY, 100_000, now=9)
    expected = np.array([0.04703, 0.79314, 0.06781, 0.09202])
    np.testing.assert_allclose(chosen.probability, expected[chosen.data["seed"]], atol=1e-5)
    np.testing.assert_allclose(np.bincount(chosen.data["seed"]) / 100_000, expected, atol=0.005)
