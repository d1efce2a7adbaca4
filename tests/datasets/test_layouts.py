"""Tests that each library's layout gives the episodes that were written, in every form of input."""

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.datasets.layouts import LAYOUTS
from tests.backend import limit_chunks
from tests.datasets import layouts
from tests.datasets.layouts import (
    FORMS,
    each_episode,
    expected_steps,
    joined,
    read_back,
    true_steps,
)

FIXED_EPISODES = [(2, "timeout"), (1, "terminal"), (3, "terminal"), (3, "timeout")]
# All tests use the same buffer options, so that they share compiled programs.
OPTIONS = {"capacity": 32, "min_episode_length": 1, "progress": False}
TWO_EPISODES = {"observations": [0, 1, 10, 11], "actions": [0] * 4, "rewards": [1.0] * 4}
NEXT_OBS = {"next_observations": [1, 2, 11, 12]}


def random_episodes(rng):
    ends = rng.choice(["terminal", "timeout"], rng.integers(1, 5))
    episodes = [(int(rng.integers(1, 6)), str(how)) for how in ends]
    episodes.insert(rng.integers(len(episodes) + 1), (5, "timeout"))
    return episodes


def saved(columns, path):
    import h5py

    if path.suffix == ".npz":
        np.savez(path, **columns)
        return path
    with h5py.File(path, "w") as file:
        for keys, column in jax.tree_util.tree_leaves_with_path(columns):
            file["/".join(key.key for key in keys)] = column
    return path


def frame(columns):
    import pandas as pd

    return pd.DataFrame({name: [*column] for name, column in columns.items()})


def inputs(form, episodes, folder):
    """Yields `(reader, data)` for each way to pass the same rows."""
    each, flat = each_episode(form.write, episodes), joined(form.write, episodes)
    ways = [lambda x, _: x, lambda x, name: saved(x, folder / f"{name}.hdf5")]
    if "next" not in flat:
        ways += [lambda x, _: frame(x), lambda x, name: saved(x, folder / f"{name}.npz")]
    for way in ways:
        yield jrp.datasets.from_episodes, (way(x, number) for number, x in enumerate(each))
        if "episodes" not in form.needs:
            yield jrp.datasets.from_arrays, way(flat, "flat")


def options_for(form):
    return OPTIONS | {"incomplete_steps": "drop" if "incomplete_steps" in form.needs else "raise"}


def read(data, **options):
    if "next_observations" not in data:
        options.setdefault("incomplete_steps", "drop")
    buffer = jrp.datasets.from_arrays(data, **OPTIONS, **options)
    batch = jax.device_get(jrp.transitions(buffer, jrp.peek(buffer).index, gamma=0.5))
    return jax.tree.map(lambda leaf: leaf[batch.valid].tolist(), batch)


def test_every_layout_is_tested():
    assert {form.layout for form in FORMS.values()} == {None, *LAYOUTS}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("seed", range(4))
def test_the_same_rows_give_the_episodes_that_were_written(name, seed, tmp_path, monkeypatch):
    form, rng = FORMS[name], np.random.default_rng([seed, *name.encode()])
    limit_chunks(monkeypatch, rows=[4, 32][seed % 2])
    episodes, summaries = random_episodes(rng), []
    expected = expected_steps(form.lacks, episodes)
    options = options_for(form) | {"report": summaries.append}
    for layout in {form.layout, form.layout if "layout" in form.needs else None}:
        for reader, data in inputs(form, episodes, tmp_path):
            buffer = reader(data, layout=layout, **options)
            assert read_back(buffer, "rewards" not in form.lacks) == expected
            assert jrp.stats(buffer).breaks == 0
            assert jrp.episodes(buffer).whole.all()
    terminations, truncations = (sum(step[k] for step in expected) for k in (2, 3))
    counts = terminations + truncations, len(expected), terminations, truncations
    assert {(x.episodes, x.transitions, x.terminations, x.truncations) for x in summaries} == {
        counts
    }


@pytest.mark.parametrize("name", ["plain", "D4RL", "RLPD", "Stable-Baselines3", "TorchRL", "RLlib"])
@pytest.mark.parametrize("seed", range(3))
def test_rows_that_are_cut_anywhere_give_the_same_episodes(name, seed):
    form, rng = FORMS[name], np.random.default_rng(seed)
    flat = joined(form.write, episodes := random_episodes(rng))
    cuts = [0, *np.sort(rng.integers(0, sum(steps for steps, _ in episodes), 4)), None]
    parts = [jax.tree.map(lambda x, k=k: x[cuts[k] : cuts[k + 1]], flat) for k in range(5)]
    buffer = jrp.datasets.from_episodes(parts, layout=form.layout, **OPTIONS)
    assert read_back(buffer) == true_steps(episodes)


@pytest.mark.parametrize("name", [name for name in FORMS if "layout" in FORMS[name].needs])
def test_without_its_layout_a_form_raises_and_the_advice_works(name):
    form = FORMS[name]
    episodes, expected = (
        each_episode(form.write, FIXED_EPISODES),
        expected_steps(form.lacks, FIXED_EPISODES),
    )
    advice = layouts.advice(jrp.datasets.from_episodes, episodes, **options_for(form))
    results = {
        str(each.get("layout", "columns" * ("columns" in each)))
        for each in advice
        if layouts.gives(expected, jrp.datasets.from_episodes(episodes, **options_for(form) | each))
    }
    assert {form.layout, "columns"} <= results


@pytest.mark.parametrize("name", [name for name in FORMS if "layout" not in FORMS[name].needs])
@pytest.mark.parametrize("case", [str.upper, lambda name: f" {name.replace('_', ' ').title()} "])
def test_case_and_spacing_do_not_matter(name, case):
    form = FORMS[name]
    data = {case(x): column for x, column in joined(form.write, FIXED_EPISODES).items()}
    buffer = jrp.datasets.from_arrays(data, **options_for(form))
    assert read_back(buffer, "rewards" not in form.lacks) == expected_steps(
        form.lacks, FIXED_EPISODES
    )


@pytest.mark.parametrize("name", [name for name in FORMS if "episodes" not in FORMS[name].needs])
def test_the_summarys_roles_can_stand_in_for_the_layout(name):
    form, summaries = FORMS[name], []
    data, options = joined(form.write, FIXED_EPISODES), OPTIONS | {"incomplete_steps": "drop"}
    jrp.datasets.from_arrays(data, layout=form.layout, report=summaries.append, **options)
    columns = dict.fromkeys(summaries[0].left_out) | summaries[0].columns
    buffer = jrp.datasets.from_arrays(data, columns=columns, **options)
    assert read_back(buffer, "rewards" not in form.lacks) == expected_steps(
        form.lacks, FIXED_EPISODES
    )


@pytest.mark.parametrize(
    ("written", "named"),
    [("DreamerV2", "dreamerv3"), ("DreamerV3", "dreamerv2")],
)
def test_a_wrong_layout_raises_and_names_the_right_one(written, named):
    episodes = each_episode(FORMS[written].write, FIXED_EPISODES)
    with pytest.raises(ValueError, match=f"would be lost.*layout='{FORMS[written].layout}'"):
        jrp.datasets.from_episodes(episodes, layout=named, **OPTIONS)


def test_columns_add_to_a_layout_or_override_it():
    data = joined(FORMS["D4RL, raw"].write, FIXED_EPISODES) | {"goal": np.arange(9) % 2 + 50}
    assert read(data, layout="d4rl", columns={"goal": "observations"}).obs.keys() == {
        "goal",
        "observations",
    }
    assert not any(
        read(data, layout="d4rl", columns={"terminals": None, "timeouts": "ends"}).terminated
    )
    with pytest.raises(ValueError, match="layout must be one of d4rl, iql"):
        read(data, layout="D4RL")


@pytest.mark.parametrize("name", ["RLlib", "TorchRL"])
def test_fragments_of_several_environments_are_joined(name):
    def write(x):
        ids = {"collector": {"traj_ids": np.full(len(x.obs), x.number)}}
        return FORMS[name].write(x) | (ids if name == "TorchRL" else {})

    episodes = [(3, "terminal"), (4, "timeout")]
    each = each_episode(write, episodes)
    batches = [
        jax.tree.map(lambda a, b, rows=rows: np.concatenate([a[rows], b[rows]]), *each)
        for rows in (slice(2), slice(2, 4))
    ]
    buffer = jrp.datasets.from_episodes(batches, layout=FORMS[name].layout, **OPTIONS)
    assert read_back(buffer) == true_steps(episodes)


@pytest.mark.parametrize("name", ["TD-MPC2", "TorchRL"])
def test_a_leading_axis_of_episodes_or_environments_is_split(name):
    episodes = [(3, "terminal"), (3, "timeout")]
    data = jax.tree.map(lambda *x: np.stack(x), *each_episode(FORMS[name].write, episodes))
    buffer = jrp.datasets.from_arrays(data, layout=FORMS[name].layout, **OPTIONS)
    assert read_back(buffer) == true_steps(episodes)


@pytest.mark.parametrize(
    "flags",
    [
        {"dones": [0, 1, 0, 1], "masks": [1, 1, 1, 0]},
        {"terminals": [0, 1, 0, 1], "masks": [1, 1, 1, 0]},
        {"dones": [0, 1, 0, 1], "timeouts": [0, 1, 0, 0]},
        {"dones": [0, 0, 0, 1], "timeouts": [0, 1, 0, 1]},
        {"dones_float": [0.0, 1.0, 0.0, 1.0], "masks": [1, 1, 1, 0]},
        {"terminated": [0, 0, 0, 1], "truncated": [0, 1, 0, 0]},
        {"terminals": [0, 0, 0, 1], "timeouts": [0, 1, 0, 1]},
        {"terminals": [0, 0, 0, 1], "dones": [0, 1, 0, 1]},
        {"terminals": [0, 0, 0, 1], "is_last": [0, 1, 0, 1]},
        {"terminals": [0, 0, 0, 1], "timeouts": [0, 1, 0, 0], "masks": [1, 1, 1, 0]},
        {"is_terminal": [0, 0, 0, 1], "is_last": [0, 1, 0, 1]},
        {"dones": [0, 1, 0, 1], "discount": [0.99, 0.99, 0.99, 0]},
        {"terminals": [0, 0, 0, 1], "discount": 0.99, "masks": np.eye(4), "timeouts": None},
        {"terminals": [0, 0, 0, 1], "discount": [1] * 4, "episode_id": list("aabb")},
    ],
    ids=lambda flags: " ".join(flags),
)
def test_each_set_of_flags_tells_a_time_limit_from_a_termination(flags):
    # A discount of 0.99 gives a warning unless the user confirms that it is only gamma.
    columns = {"discount": "discounts"} if np.shape(flags.get("discount")) else {}
    assert read(TWO_EPISODES | NEXT_OBS | flags, columns=columns).discount == [0.5, 0.5, 0.5, 0]


@pytest.mark.parametrize(
    "flag",
    [{"timeout": [0, 1, 0, 0]}, {"Timeouts": [0, 1, 0, 0]}, {"episode_terminals": [0, 1, 0, 1]}],
)
def test_no_step_leads_into_the_next_episode(flag):
    batch = read(TWO_EPISODES | {"terminals": [0, 0, 0, 1]} | flag)
    assert (batch.obs, batch.next_obs, batch.discount) == ([0, 10, 11], [1, 11, 11], [0.5, 0.5, 0])


def test_the_time_limit_is_counted_from_each_unflagged_reset():
    """D4RL's `qlearning_dataset` drops the row that timed out, which leaves an unflagged reset."""
    data = TWO_EPISODES | NEXT_OBS | {"terminals": [0] * 4}
    assert read(data, max_episode_steps=3).truncated == [False, True, False, False]


def test_rounding_errors_and_nans_do_not_end_an_episode():
    obs, summaries = np.float32([[0.1, np.nan], [0.2, np.nan], [0.3, np.nan], [0.4, np.nan]]), []
    next_obs = np.nextafter(np.roll(obs, -1, 0), 1).astype(float)
    data = TWO_EPISODES | {"observations": obs, "next_observations": next_obs, "terminals": [0] * 4}
    assert read(data, max_episode_steps=3, report=summaries.append).truncated == [0, 0, 1, 0]
    assert summaries[0].episodes == 2


def test_a_lone_done_flag_needs_a_role():
    episodes = [(25, "timeout"), (4, "terminal"), (25, "timeout"), (25, "timeout")]
    data = joined(lambda x: x.whole | {"done": x.end}, episodes)
    for limit in None, 25:
        advice = layouts.advice(jrp.datasets.from_arrays, data, max_episode_steps=limit)
        assert advice == [{"columns": {"done": role}} for role in ("ends", "terminated")]
    buffer = jrp.datasets.from_arrays(data, max_episode_steps=25, columns={"done": "ends"})
    assert read_back(buffer) == true_steps(episodes)
    buffer = jrp.datasets.from_arrays(data, columns={"done": "terminated"})
    assert read_back(buffer) == true_steps([(steps, "terminal") for steps, _ in episodes])
    with pytest.raises(ValueError, match="past max_episode_steps=20 in row 19"):
        jrp.datasets.from_arrays(data, max_episode_steps=20, columns={"done": "ends"})


@pytest.mark.parametrize(
    ("column", "role", "terminated"),
    [
        ([0, 1, 0, 1], "step_index", True),
        ([1, 2, 1, 2], "step_index", True),
        ([4, 8, 4, 8], "step_index", True),
        ([7, 8, 0, 1], "step_index", True),
        ([18, 19, 0, 1], "step_index", False),
        ([72, 76, 0, 4], "step_index", False),
        ([1, 0, 1, 0], "starts", True),
        ([0, 0, 1, 0], "starts", False),
    ],
)
def test_an_episode_that_lacks_its_first_steps_is_not_taken_for_terminated(
    column, role, terminated
):
    data = TWO_EPISODES | NEXT_OBS | {"done": [0, 1, 0, 1], "at": column}
    options = {"columns": {"done": "ends", "at": role}, "max_episode_steps": 20}
    if terminated:
        assert read(data, **options).terminated == [False, True, False, True]
    else:
        with pytest.raises(ValueError, match=r"lack earlier steps.*incomplete_steps='drop'"):
            read(data, **options)


def test_a_counter_without_a_role_shows_that_first_steps_are_missing():
    data = TWO_EPISODES | NEXT_OBS | {"done": [0, 1, 0, 1]}
    options = {"columns": {"done": "ends"}, "max_episode_steps": 20}
    with pytest.raises(ValueError, match="ends in row 1 seems to lack earlier steps"):
        read(data | {"step": [18, 19, 0, 1]}, **options)
    late_start, whole_run, run_with_a_gap = [7, 8, 0, 1], [50, 51, 52, 53], [50, 51, 60, 61]
    for counter in (late_start, whole_run, run_with_a_gap, [0.1, 30.0, 0.2, 25.0]):
        assert read(data | {"step": counter}, **options).discount == [0.5, 0, 0.5, 0]


@pytest.mark.parametrize("ids", [{}, {"episode_id": [0, 0, 1, 1]}])
def test_an_episode_with_missing_rows_is_not_taken_for_terminated(ids):
    data = TWO_EPISODES | NEXT_OBS | {"done": [0, 0, 0, 1]} | ids
    options = {"columns": {"done": "ends"}, "max_episode_steps": 6}
    with pytest.raises(ValueError, match="ends in row 3 seems to lack earlier steps"):
        read(data, **options)
    assert read(data, **options, incomplete_steps="drop").discount == [0.5] * 3
    assert read(data, **options, incomplete_steps="terminate").discount[2:] == [0.5, 0]
    with pytest.raises(ValueError, match="do not settle"):
        read(data, max_episode_steps=6)


def test_an_end_that_the_done_flag_lacks_is_a_truncation():
    data = TWO_EPISODES | NEXT_OBS | {"done": [0, 0, 0, 1], "is_first": [1, 0, 1, 0]}
    assert read(data, columns={"done": "ends"}, max_episode_steps=6).discount == [0.5, 0.5, 0.5, 0]


@pytest.mark.parametrize("is_last", [[0, 0, 0, 1], [0, 1, 0, 0]])
def test_an_end_that_is_last_lacks_is_a_truncation(is_last):
    data = TWO_EPISODES | {"is_first": [1, 0, 1, 0], "is_last": is_last, "rewards": [1, 0, 1, 0]}
    options = {"columns": {"is_last": "is_last"}, "max_episode_steps": 6}
    for buffer in (
        jrp.datasets.from_arrays(data, **options, incomplete_steps="drop"),
        jrp.datasets.from_episodes([data], **options, incomplete_steps="drop"),
    ):
        assert jrp.peek(buffer).data.terminated.tolist() == is_last[1::2]


@pytest.mark.parametrize(
    ("name", "two_episodes", "one_episode"),
    [
        ("episode_id", [7, 7, 8, 8], [7, 7, 7, 7]),
        ("step", [0, 1, 0, 1], [0, 1, 4, 5]),
        ("step", [0, 1, 2, 3], [1, 2, 5, 6]),
        ("step", [50, 51, 60, 61], [0, 1, 4, 5]),
        ("step", [0, 2, 4, 6], [0, 4, 16, 20]),
        ("step", [0, 0.9, 3, 3.9], [0.0, 1.0, 4.0, 5.0]),
    ],
)
def test_rows_that_are_missing_between_two_files_leave_the_end_in_doubt(
    name, two_episodes, one_episode
):
    def read_files(values):
        data = TWO_EPISODES | NEXT_OBS | {"done": [0, 0, 0, 1], name: values}
        files = [{key: x[row : row + 2] for key, x in data.items()} for row in (0, 2)]
        return jrp.datasets.from_episodes(files, columns={"done": "ends"}, max_episode_steps=6)

    assert jrp.peek(read_files(two_episodes)).data.terminated.tolist() == [0, 0, 0, 1]
    with pytest.raises(ValueError, match="seems to lack earlier steps"):
        read_files(one_episode)


@pytest.mark.parametrize(
    ("ids", "cuts"),
    [({}, cuts) for cuts in ([], [5, 8, 10], [2, 7, 13])]
    + [({"episode_id": np.zeros(15)}, cuts) for cuts in ([5, 8, 10], [3, 5, 8, 10], [8, 10])],
)
def test_no_rows_are_missing_after_an_episode_that_reached_the_limit(ids, cuts):
    obs = np.r_[0:5, 10:13, 20:22, 30:35]
    data = {"obs": obs, "next_obs": obs + 1, "actions": obs, "done": np.isin(obs, [12, 21])} | ids
    files = [{x: data[x][rows] for x in data} for rows in np.split(np.arange(15), cuts)]
    buffer = jrp.datasets.from_episodes(files, columns={"done": "ends"}, max_episode_steps=5)
    steps = jrp.peek(buffer).data
    assert steps.obs.tolist() == obs.tolist()
    assert steps.obs[steps.terminated].tolist() == [12, 21]
    assert steps.obs[steps.truncated].tolist() == [4, 34]


def test_the_error_names_a_counter_that_leaves_an_end_in_doubt():
    data = TWO_EPISODES | NEXT_OBS | {"done": [0, 1, 0, 1], "step": [1, 2, 2, 3]}
    with pytest.raises(ValueError, match="'done': 'ends', 'step': None"):
        read(data, columns={"done": "ends"}, max_episode_steps=3)
    steps = read(data, columns={"done": "ends", "step": None}, max_episode_steps=3)
    assert steps.discount == [0.5, 0, 0.5, 0]


def test_a_counter_that_skips_steps_between_files_settles_the_end_once_it_has_its_role():
    data = TWO_EPISODES | NEXT_OBS | {"done": [0, 0, 0, 1], "step": [0, 1, 4, 5]}
    files = [{key: x[row : row + 2] for key, x in data.items()} for row in (0, 2)]
    with pytest.raises(ValueError, match="'done': 'ends', 'step': 'step_index'"):
        jrp.datasets.from_episodes(files, columns={"done": "ends"}, max_episode_steps=100)
    columns = {"done": "ends", "step": "step_index"}
    buffer = jrp.datasets.from_episodes(files, columns=columns, max_episode_steps=100)
    assert jrp.peek(buffer).data.terminated.tolist() == [0, 0, 0, 1]


def test_the_error_does_not_advise_leaving_out_the_only_column_that_ends_episodes():
    data = TWO_EPISODES | NEXT_OBS | {"step": [2, 3, 1, 2], "done": [0, 1, 0, 1]}
    with pytest.raises(ValueError, match="seems to lack earlier steps") as error:
        read(data, columns={"step": "step_index", "done": None}, max_episode_steps=3)
    assert "leave it out" not in str(error.value)


def test_the_last_episode_terminates_if_its_final_row_comes_before_the_limit():
    data = TWO_EPISODES | {"is_last": [0, 1, 0, 1]}
    assert read(data, columns={"is_last": "is_last"}, max_episode_steps=6).discount == [0, 0]


def test_several_names_cannot_be_one_key_of_columns():
    with pytest.raises(TypeError, match="several columns as one vector"):
        read(TWO_EPISODES, columns={("x", "y"): "observations"})


@pytest.mark.parametrize(
    ("name", "agreeing", "disagreeing"),
    [
        ("was_truncated", [0, 1, 0, 0], [0, 0, 0, 1]),
        ("infos/TimeLimit.truncated", [0, 1, 0, 0], [1, 0, 0, 0]),
        ("real_terminals", [0, 0, 0, 1], [0, 1, 0, 1]),
        ("env_done", [0, 1, 0, 1], [0, 0, 1, 0]),
        ("EpisodeEnd", [0, 1, 0, 1], [1, 0, 0, 0]),
        ("first", [1, 0, 1, 0], [1, 1, 0, 0]),
        ("resets", [1, 0, 1, 0], [1, 1, 0, 0]),
        ("mask", [1, 1, 1, 0], [1, 0, 1, 0]),
        ("traj_id", [7, 7, 3, 3], [7, 3, 3, 3]),
        ("demo", list("aabb"), list("abbb")),
        ("timestep", [0, 1, 0, 1], [0, 1, 2, 0]),
        ("episode_lengths", [2, 2], [3, 1]),
        ("episode_ends", [2, 4], [1, 3, 4]),
    ],
)
def test_a_column_that_looks_like_a_boundary_raises_if_it_disagrees(name, agreeing, disagreeing):
    data = TWO_EPISODES | {"terminals": [0, 0, 0, 1], "timeouts": [0, 1, 0, 0]}

    def with_column(values):
        group, _, inner = name.rpartition("/")
        return data | ({group: {inner: values}} if group else {name: values})

    assert (
        read(with_column(agreeing)).obs
        == read(with_column(disagreeing), columns={name: None}).obs
        == [0, 10, 11]
    )
    with pytest.raises(ValueError, match=f"'{name}'. looks like an episode boundary.*columns="):
        read(with_column(disagreeing))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "says where episodes end"),
        ({"timeouts": [0, 1, 0, 0], "d": [0, 0, 0, 1]}, r"no 'terminals'.*'d'"),
        ({"terminals": [0, 1, 0, 1], "dones": [0, 0, 0, 1]}, "'dones'.*'terminals'.*row 1"),
        ({"terminals": [0, 1, 0, 1], "discount": [1, 1, 1, 0]}, "'discount'.*'terminals'.*row 1"),
        (
            {"terminals": [0, 0, 0, 1], "timeouts": [0, 1, 0, 0], "masks": [1, 0, 1, 0]},
            "'terminals'.*'masks'.*row 1",
        ),
        ({"dones_float": [0, 0, 1, 0], "episode_starts": [1, 0, 1, 0]}, "disagree in row 2"),
        ({"terminals": [0, 1, 1, 1], "valids": [1, 1, 0, 0]}, "padding"),
        ({"terminals": [0, 1, 0, 1], "valids": [1, 1, 1, 1]}, "'terminals'.*'valids'"),
        ({"terminals": [0, 0, 0, 1], "discount": list("abcd")}, "must be numbers"),
        ({"step_type": [0, 1, 2, 3]}, "0, 1 or 2"),
        ({"step_type": [0, 2, 0, 2]} | NEXT_OBS, "every row has its next observation"),
        ({"dones": np.zeros((4, 2))}, "several environments"),
        ({"dones": ["no", "no", "no", "yes"]}, "only 0 and 1"),
        ({"terminals": [0, 0, 0, 1], "Timeouts": [0, 1, 0]}, r"'Timeouts'. has shape \(3,\)"),
    ],
)
def test_missing_or_contradictory_flags_raise(flags, message):
    with pytest.raises(ValueError, match=message):
        read(TWO_EPISODES | flags)


def test_unrecognized_column_names_raise_until_they_are_given_roles():
    data = {
        "s": TWO_EPISODES["observations"],
        "a": TWO_EPISODES["actions"],
        "r": [1, 2, 3, 4],
        "terminals": [0, 1] * 2,
    }
    with pytest.raises(ValueError, match=r"no 'observations'.*columns="):
        read(data)
    with pytest.raises(ValueError, match=r"column names to a role.*'s' is not a role"):
        read(data, columns={"observations": "s"})
    with pytest.raises(ValueError, match="no 'x'"):
        read(data, columns={"x": "observations"})
    with pytest.raises(ValueError, match="unless 'r' contains them"):
        read(data, columns={"s": "observations", "a": "actions"})
    batch = read(data, columns={"s": "observations", "a": "actions", "r": "rewards"})
    assert (batch.reward, batch.discount) == ([1, 2, 3, 4], [0.5, 0, 0.5, 0])


def test_columns_with_the_same_role_become_a_dict():
    data = TWO_EPISODES | {
        "speed": [5, 6, 7, 8],
        "terminals": [0, 1, 0, 1],
        "o2": [1, 2, 11, 12],
        "s2": [6, 0, 8, 0],
    }
    columns = dict.fromkeys(["observations", "speed"], "observations")
    batch = read(data, columns=columns | dict.fromkeys(["o2", "s2"], "next_observations"))
    assert batch.obs == {"observations": [0, 1, 10, 11], "speed": [5, 6, 7, 8]}
    assert batch.next_obs == {"observations": [1, 2, 11, 12], "speed": [6, 0, 8, 0]}


@pytest.mark.parametrize("write", [layouts.dreamer, layouts.exorl])
def test_previous_actions_imply_previous_rewards(write):
    episodes, columns = each_episode(write, FIXED_EPISODES), {"action": "previous_actions"}
    buffer = jrp.datasets.from_episodes(episodes, columns=columns, **OPTIONS)
    assert read_back(buffer) == true_steps(FIXED_EPISODES)


@pytest.mark.parametrize("write", [layouts.rlds, layouts.dm_env])
def test_rewards_one_row_later_than_actions_raise_and_the_advice_works(write):
    def mixed(x):
        return write(x) | {
            "action": layouts.pad_last(x.action),
            **{k: layouts.dreamer(x)[k] for k in ("reward", "discount")},
        }

    data, expected = joined(mixed, FIXED_EPISODES), true_steps(FIXED_EPISODES)
    advice = layouts.advice(jrp.datasets.from_arrays, data, **OPTIONS)
    buffers = [jrp.datasets.from_arrays(data, **OPTIONS | each) for each in advice]
    assert any(layouts.gives(expected, buffer) for buffer in buffers)


def test_none_is_accepted_as_the_first_reward_and_discount_of_dm_env():
    data = {"observation": [0, 1, 2], "action": [0, 5, 6], "step_type": [0, 1, 2]}
    batch = read(data | {"reward": [None, 1.0, 2.0], "discount": [None, 1.0, 0.0]})
    assert (batch.action, batch.reward, batch.discount) == ([5, 6], [1, 2], [0.5, 0])


def test_a_mask_of_zero_within_an_episode_keeps_its_next_observation():
    data = joined(FORMS["OGBench, single task"].write, [(3, "timeout")]) | {"masks": [1, 0, 1, 0]}
    assert (read(data).next_obs, read(data).discount) == ([1, 2, 3], [0.5, 0, 0.5])
