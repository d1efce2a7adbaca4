"""Tests that a reader loses nothing in silence, and that following its advice works."""

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests.backend import limit_chunks
from tests.datasets import layouts

DEMO = {"observation": [0, 1, 2], "action": [5, 6, 7], "reward": [0.0, 0.0, 1.0]}
OPEN_X = DEMO | {"is_first": [1, 0, 0], "is_last": [0, 0, 1], "is_terminal": [0, 0, 1]}
FOUR = {"obs": [0, 1, 2, 3], "action": [1] * 4, "reward": [1.0] * 4}
TEAM = FOUR | {"reward": np.ones((4, 2)), "next_obs": [1, 2, 3, 4]}


def load(data, **options):
    read = jrp.datasets.from_episodes if isinstance(data, list) else jrp.datasets.from_arrays
    return read(data, capacity=8, min_episode_length=1, progress=False, **options)


def stored(data, **options):
    items = jax.device_get(jrp.peek(load(data, **options)))
    return jax.tree.map(lambda leaf: leaf[items.valid].tolist(), items.data)


def advice(data, **options):
    """Returns each `columns` argument that the reader's error suggests."""
    return [x["columns"] for x in layouts.advice(load, data, **options) if "columns" in x]


@pytest.fixture
def _one_episode_decides(monkeypatch):
    limit_chunks(monkeypatch, rows=2)


@pytest.mark.parametrize("order", [1, -1])
def test_open_x_embodiment_keeps_its_last_step(order):
    steps = stored([OPEN_X, OPEN_X | {"reward": [0.0] * 3}][::order])
    assert (sum(steps.reward), steps.action) == (1, [5, 6, 7] * 2)
    assert steps.terminated == [False, False, True] * 2
    assert stored(OPEN_X).reward == [0, 0, 1]


@pytest.mark.usefixtures("_one_episode_decides")
def test_a_later_episode_that_contradicts_the_first_raises():
    data = [OPEN_X | {"reward": [1.0, 1.0, 0.0], "action": [5, 6, 0]}, OPEN_X]
    with pytest.raises(ValueError, match=r"episode 1.*would be lost.*layout='open_x'"):
        load(data)
    assert stored(data, layout="open_x").reward == [1, 1, 0, 0, 0, 1]


def test_a_reward_in_a_final_row_raises_and_is_counted():
    data, summaries = OPEN_X | {"reward": [1.0, 2.0, 3.0]}, []
    results = {
        each.get("layout"): stored(data, report=summaries.append, **each).reward
        for each in layouts.advice(load, data)
    }
    assert results == {"rlds": [1, 2], "open_x": [1, 2, 3], None: [1, 2, 3]}
    assert [summary.dropped_rows for summary in summaries] == [1, 0, 0]
    with pytest.raises(ValueError, match="layout='open_x'"):
        load(OPEN_X, layout="rlds")


def test_only_columns_that_keep_every_reward_are_advised():
    data = {"obs": [0, 1, 2, 3], "action": [5, 6, 7, 0], "reward": [0, 1, 2, 3.0]}
    data |= {"is_last": [0, 0, 0, 1], "is_terminal": [0, 0, 0, 1]}
    read = [stored(data, columns=columns) for columns in advice(data)]
    assert (read[0].action, read[0].reward) == ([5, 6, 7], [1, 2, 3])
    assert all(sum(steps.reward) == 6 for steps in read)


@pytest.mark.parametrize(
    "demo",
    [DEMO, layouts.without(DEMO, "reward") | {"action": [5, 6, 0]}, DEMO | {"terminals": [0] * 3}],
)
def test_a_demonstrations_last_step_is_not_dropped_unasked(demo):
    drop, terminate = layouts.advice(load, [demo])
    assert stored([demo], **drop).action == [5, 6]
    kept = stored([demo], **terminate)
    assert (kept.action, kept.terminated, kept.truncated) == (demo["action"], [0, 0, 1], [0, 0, 0])


def test_one_warning_can_be_asked_for():
    with pytest.warns(UserWarning, match="reward in 2 rows") as caught:
        load([DEMO, DEMO], incomplete_steps="warn")
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(ValueError, match="incomplete_steps must be"):
        load([DEMO], incomplete_steps="keep")


def test_a_first_reward_without_its_observation_raises():
    data = [DEMO | {"action": [5, 6, 0], "reward": [4.0, 1.0, 2.0]}]
    columns = {"action": "actions", "reward": "previous_rewards"}
    (drop,) = layouts.advice(load, data, columns=columns)
    assert stored(data, columns=columns, **drop).reward == [1, 2]


@pytest.mark.parametrize("flag", [{}, {"terminated": [np.nan, 0, 0, 1]}])
def test_the_padding_of_tdmpc2_is_not_read_as_a_step(flag):
    data = [{"obs": [0, 1, 2, 3], "action": [np.nan, 5, 6, 7], "reward": [np.nan, 1, 2, 0]} | flag]
    calls = layouts.advice(load, data, incomplete_steps="drop")
    assert [*map(set, calls)] == [{"layout"}, {"columns"}]
    for steps in (stored(data, **each) for each in calls):
        assert (steps.action, steps.reward) == ([5, 6, 7], [1, 2, 0])
        assert steps.terminated == [False, False, bool(flag)]


@pytest.mark.parametrize("name", ["new_obs", "successor", "later/state2"])
def test_next_observations_are_not_invented_while_a_column_could_have_them(name):
    data = FOUR | {"terminated": [0] * 4, "truncated": [0, 0, 0, 1], name: [1, 2, 3, 4]}
    columns = advice(data, incomplete_steps="drop")[0]
    assert stored(data, columns=columns).next_obs == [1, 2, 3, 4]


@pytest.mark.parametrize("other", [{"r": [1, 2]}, {"info": {"env_reward": [1, 2]}}])
def test_rewards_are_not_invented_while_a_column_could_have_them(other):
    data = [{"obs": [0, 1, 2], "action": [0, 0]} | other]
    assert [stored(data, columns=x).reward for x in advice(data)] == [[1, 2], [0, 0]]


def test_two_columns_of_observations_need_a_choice():
    data = [{"obs": [0, 1], "observation": [5, 6], "action": [0]}]
    assert [stored(data, columns=x).obs for x in advice(data)] == [[0], [5]]


def test_flat_data_with_no_end_raises():
    data = {"observations": [0, 1, 2, 100, 101, 102], "actions": [0] * 6, "rewards": [0] * 6}
    with pytest.raises(ValueError, match=r"No episode ends.*max_episode_steps.*from_episodes"):
        load(data | {"terminals": [0] * 6})
    assert stored(data | {"terminals": [0] * 6}, max_episode_steps=3).next_obs == [1, 2, 101, 102]


def test_a_solved_step_of_ogbench_has_a_discount_of_zero_and_its_episode_goes_on():
    data = FOUR | {"next_obs": [1, 2, 3, 4], "masks": [1, 0, 1, 1], "terminals": [0, 0, 0, 1]}
    for steps in stored(data), stored([data], layout="ogbench"):
        assert (steps.discount, steps.terminated) == ([1, 0, 1, 1], [0] * 4)
        assert steps.truncated == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("flags", "terminated"),
    [
        ({"terminated": [0, 0, 0, 0], "masks": [1, 0, 1, 0]}, [0, 1, 0, 1]),
        ({"terminated": [0, 1, 0, 0], "masks": [1, 0, 1, 0]}, None),
        ({"terminated": [0, 0, 0, 1], "masks": [1, 0, 1, 0]}, None),
        ({"done": [0, 1, 0, 0], "truncated": [0, 1, 0, 1]}, [0, 1, 0, 0]),
        ({"done": [0, 0, 0, 1], "truncated": [0, 1, 0, 1]}, [0, 0, 0, 1]),
        ({"done": [0, 1, 0, 1], "truncated": [0, 1, 0, 0]}, [0, 0, 0, 1]),
    ],
)
def test_flags_mean_the_same_in_flat_arrays_and_in_episodes(flags, terminated):
    flat = FOUR | {"obs": [0, 1, 10, 11], "next_obs": [1, 2, 11, 12]} | flags
    for data in flat, halves(flat):
        if terminated is None:
            with pytest.raises(ValueError, match="disagree"):
                load(data)
        else:
            assert stored(data).terminated == terminated


def test_each_camera_is_paired_with_its_own_next_observation():
    left, right = np.arange(5), np.arange(5) + 10
    data = {"left": left[:-1], "right": right[:-1], "action": [0] * 4, "terminated": [0, 0, 0, 1]}
    for names in ("next_right", "next_left"), ("a", "b"):
        following = dict(zip(names, (right[1:], left[1:]), strict=True))
        columns = dict.fromkeys(["left", "right"], "observations")
        columns |= dict.fromkeys(names, "next_observations")
        if names == ("a", "b"):
            with pytest.raises(ValueError, match="not clear which"):
                load(data | following, columns=columns)
        else:
            assert stored(data | following, columns=columns).next_obs["left"] == [1, 2, 3, 4]


def test_a_varying_discount_is_stored():
    data = FOUR | {"next_obs": [1, 2, 3, 4], "discount": [1, 0.5, 1, 0]}
    buffer = load(data)
    batch = jrp.transitions(buffer, jrp.peek(buffer).index, n_step=3, gamma=1)
    assert (batch.reward[0], batch.discount[0]) == (2.5, 0.5)
    assert stored([data | {"discount": [1, 1, 1, 0]}, data]).discount == [1, 1, 1, 0, 1, 0.5, 1, 0]


@pytest.mark.usefixtures("_one_episode_decides")
def test_a_discount_that_varies_only_later_raises():
    data = FOUR | {"next_obs": [1, 2, 3, 4], "discount": [1, 0.5, 1, 0]}
    later = [data | {"discount": [1, 1, 1, 0]}, data]
    (columns,) = advice(later)
    assert stored(later, columns=columns).discount == [1, 1, 1, 0, 1, 0.5, 1, 0]


def test_the_discounts_of_dm_env_belong_to_the_step_before():
    data = DEMO | {"action": [0, 5, 6], "step_type": [0, 1, 2], "discount": [None, 0.5, 1]}
    assert stored(data).discount == [0.5, 1]


def test_a_constant_discount_raises():
    data = FOUR | {"discount": [0.5, 0.5, 0.5, 0]}
    keep, ignore = advice(data)
    assert stored(data, columns=keep).discount == [0.5, 0.5, 0.5, 0]
    assert stored(data, columns=ignore).discount is None


DYING = np.array([[0, 0], [1, 0], [1, 0], [1, 0]])
AT_LIMIT = np.array([[0, 0], [0, 0], [0, 0], [1, 1]])


@pytest.mark.parametrize(
    "flags",
    [
        {"terminals": DYING, "truncations": AT_LIMIT},
        {"terminals": DYING, "truncations": AT_LIMIT[:, 0]},
        {"terminals": DYING, "truncations": AT_LIMIT & ~DYING},
        {"dones": DYING | AT_LIMIT, "timeouts": AT_LIMIT},
        {"terminals": [0] * 4, "timeouts": AT_LIMIT[:, 0], "discount": 1 - DYING},
    ],
)
def test_an_agent_that_survives_until_the_time_limit_bootstraps(flags):
    steps = stored(TEAM | flags)
    assert steps.discount == (1 - DYING).tolist()
    assert (steps.terminated, steps.truncated) == ([0] * 4, [0, 0, 0, 1])


def test_parallel_environments_are_not_taken_for_agents():
    with pytest.raises(ValueError, match="several environments"):
        load(TEAM | {"terminals": [[0, 0], [1, 0], [0, 0], [0, 1]]})
    with pytest.raises(ValueError, match="truncate only some agents"):
        load(TEAM | {"terminals": 0 * DYING, "truncations": DYING})


@pytest.mark.parametrize("flat", [True, False])
def test_a_lone_dones_raises(flat):
    data = [DEMO | {"next_obs": [1, 2, 3], "dones": [0, 0, 1]}] * 2
    data = {name: column * 2 for name, column in data[0].items()} if flat else data
    limit, terminal = advice(data)
    assert stored(data, columns=limit, max_episode_steps=3).truncated == [0, 0, 1] * 2
    assert stored(data, columns=terminal).terminated == [0, 0, 1] * 2


@pytest.mark.parametrize(
    "column",
    [
        {"frame_index": [0, 1, 7, 8]},
        {"t": [0, 1, 0, 1]},
        {"env_id": [0, 0, 1, 1]},
        {"reset": [1, 0, 1, 0]},
    ],
)
def test_steps_that_are_not_consecutive_are_not_joined(column):
    data = FOUR | {"terminals": [0, 0, 0, 1]} | column
    steps = stored(data, columns=advice(data)[0], incomplete_steps="drop")
    assert (steps.obs, steps.next_obs) == ([0, 2, 3], [1, 3, 3])


def test_a_counter_of_frames_is_not_taken_for_missing_steps():
    assert stored(FOUR | {"terminals": [0, 0, 0, 1], "step": [0, 4, 8, 12]}).obs == [0, 1, 2, 3]


def halves(data):
    return [{name: x[rows] for name, x in data.items()} for rows in (slice(2), slice(2, 4))]


def test_an_episode_is_not_cut_where_only_a_file_ends(tmp_path):
    data = FOUR | {"terminals": [0, 0, 0, 1]}
    counted = data | {"episode_index": [0] * 4, "frame_index": [0, 1, 2, 3]}
    assert stored(halves(counted)) == stored(counted)
    flagged, paths = data | {"next_obs": [1, 2, 3, 4], "timeouts": [0] * 4}, []
    for number, half in enumerate(halves(flagged)):
        paths.append(tmp_path / f"{number}.npz")
        np.savez(paths[-1], **half)
    assert stored(paths) == stored(halves(flagged)) == stored(flagged)


def test_files_are_not_joined_without_evidence():
    data = FOUR | {"next_obs": [1, 2, 3, 4]}
    restarted = halves(data | {"episode_index": [0] * 4, "frame_index": [0, 1, 0, 1]})
    assert stored(restarted).truncated == [0, 1, 0, 1]
    unclear = halves(FOUR | {"is_first": [1, 0, 0, 0]})
    (columns,) = advice(unclear, incomplete_steps="drop")
    assert stored(unclear, columns=columns, incomplete_steps="drop").obs == [0, 2]


@pytest.mark.parametrize(
    "change", [{"obs": [0, 1, 2, 1e40]}, {"reward": [1e40] * 4}, {"action": [2**40] * 4}]
)
def test_a_value_that_would_overflow_raises(change):
    with pytest.raises(ValueError, match=r"would overflow.*jax_enable_x64"):
        load(FOUR | {"terminals": [0, 0, 0, 1]} | change)


@pytest.mark.parametrize(("narrow", "wide"), [("f2", "f4"), ("u1", "i4")])
def test_a_later_episode_may_not_overflow_the_first_episodes_dtype(narrow, wide):
    first, second = (
        {"obs": np.array(obs, dtype), "action": [0]}
        for obs, dtype in (([0, 1], narrow), ([0, 70000], wide))
    )
    with pytest.raises(ValueError, match=r"70000.*32 in the first episode"):
        load([first, second])
    assert stored([first | {"obs": first["obs"].astype(wide)}, second]).next_obs == [1, 70000]


@pytest.mark.parametrize("name", ["DreamerV2", "DreamerV3", "V-D4RL", "TD-MPC2"])
def test_renamed_actions_and_rewards_are_in_the_rows_of_the_layout(name):
    form, episodes = layouts.FORMS[name], [(3, "terminal"), (2, "timeout")]
    data = layouts.joined(form.write, episodes)
    data["a"], data["r"] = data.pop("action"), data.pop("reward")
    buffer = load(data, layout=form.layout, columns={"a": "actions", "r": "rewards"})
    assert layouts.read_back(buffer) == layouts.true_steps(episodes)


@pytest.mark.parametrize(
    "ends", [{"episode_index": [0, 0, 1, 1]}, {"is_first": [1, 0, 1, 0]}, {"dones": [0, 1, 0, 1]}]
)
def test_flat_demonstrations_with_the_names_of_d4rl_keep_their_last_steps(ends):
    data = FOUR | {"terminals": [0] * 4} | ends
    assert [len(stored(data, **each).obs) for each in layouts.advice(load, data)] == [2, 4]


@pytest.mark.parametrize(
    "column",
    [
        {"terminal_reward": [0, 5]},
        {"env_rewards": [0, 1, 2]},
        {"r": np.ones((2, 3))},
        {"step_score": [1, 2]},
    ],
)
@pytest.mark.parametrize("layout", [None, "dreamerv2"])
def test_a_column_whose_name_suggests_rewards_is_not_passed_over(column, layout):
    rows = len(*column.values())
    data = {"obs": np.arange(rows), "action": [0] * rows} | column
    with pytest.raises(ValueError, match=f"no 'rewards', unless {next(iter(column))!r}"):
        load([data], layout=layout)


@pytest.mark.parametrize("layout", ["tdmpc2", "dm_env", "dreamerv2"])
def test_a_layout_with_padding_does_not_drop_a_first_reward(layout):
    with pytest.raises(ValueError, match="Row 0 is read as an episode's first observation"):
        load([FOUR], layout=layout)


def test_a_terminal_flag_without_rewards_is_not_taken_for_that_of_ogbench():
    data = [{"obs": [0, 1, 2], "acts": [5, 6], "terminal": True}]
    assert [stored(data, columns=x).terminated for x in advice(data)] == [[0, 0], [0, 1]]


def test_a_discount_under_another_name_is_not_ignored():
    data = FOUR | {"terminals": [0, 0, 0, 1], "discount_factor": [1, 0.5, 1, 0]}
    assert stored(data, columns=advice(data)[0]).discount == [1, 0.5, 1, 0]


def test_parts_of_an_observation_can_be_chosen_or_left_out():
    obs, following = ({"a": np.arange(2) + t, "b": np.zeros(2)} for t in (0, 1))
    data = [
        {"obs": obs, "next_obs": following, "actions": [0, 0], "other": [7, 8], "reward": [0, 0]}
    ]
    assert stored(data, layout="robomimic", columns={"obs/b": None}).next_obs == {"a": [1, 2]}
    columns = {"obs/a": "observations", "next_obs/a": "next_observations", "other": "actions"}
    steps = stored(data, layout="robomimic", columns=columns)
    assert (steps.next_obs, steps.action) == ([1, 2], [7, 8])
