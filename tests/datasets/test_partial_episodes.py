"""Tests that `max_episode_steps` does not turn a part of an episode into a termination."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.compat import flashbax as fbx
from tests.backend import limit_chunks

LIMIT = 5
ROLE = {"step": "step_index"}


def item(episode, start, stop, length=LIMIT, /, **columns):
    """Returns some steps of an episode. Each of `columns` is a function of the steps."""
    steps = np.arange(start, stop)
    obs = 100 * episode + steps
    named = {name: column(steps) for name, column in columns.items()}
    done = {"done": steps == length - 1} if named.pop("done", None) is not None else {}
    return {"obs": obs, "next_obs": obs + 1, "actions": obs} | named | done


def same(steps):
    return steps


def terminations(items, **options):
    options = {"capacity": 64, "max_episode_steps": LIMIT, "progress": False} | options
    steps = jrp.peek(jrp.datasets.from_episodes(items, **options))
    return steps.data.obs[steps.valid & steps.data.terminated].tolist()


@pytest.mark.parametrize("columns", [{}, ROLE])
@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize("start", [1, 3, 4])
@pytest.mark.parametrize("order", [1, -1])
def test_an_item_that_lacks_its_first_steps_is_not_taken_for_terminated(
    columns, stride, start, order, monkeypatch
):
    limit_chunks(monkeypatch, rows=1)
    items = [item(0, start, 5, step=lambda t: t * stride), item(1, 0, 3, step=lambda t: t * stride)]
    items = [*items[::order], item(2, 0, 5, step=lambda t: t * stride)]
    with pytest.raises(ValueError, match=r"seems to lack (earlier|its first) steps"):
        terminations(items, columns=columns)
    items.pop(0 if order == 1 else 1)
    assert terminations(items, columns=columns) == [102]


def test_an_end_flag_does_not_hide_missing_first_steps():
    items = [item(0, 2, 5, step=same, done=same), item(1, 0, 3, 3, step=same, done=same)]
    with pytest.raises(ValueError, match=r"In episode 0: .*'step'.*is 4 seems to lack its first"):
        terminations(items, columns={"done": "ends"})
    assert terminations(items, columns={"done": "ends", "step": None}) == [4, 102]
    assert terminations(items, columns={"done": "ends"}, incomplete_steps="terminate") == [4, 102]


@pytest.mark.parametrize(
    ("name", "columns"), [("step", {}), ("step", ROLE), ("episode_index", {}), ("demo_id", {})]
)
@pytest.mark.parametrize("resumes", [2, 3])
def test_an_episode_that_goes_on_in_the_next_item_is_not_taken_for_terminated(
    name, columns, resumes
):
    def part(episode, start, stop):
        values = same if name == "step" else lambda t: 0 * t + episode
        return item(episode, start, stop, **{name: values})

    with pytest.raises(ValueError, match=rf"In episode 0: .*'{name}'.*seems to go on"):
        terminations([part(0, 0, 2), part(0, resumes, 4), part(1, 0, 5)], columns=columns)
    assert terminations([part(0, 0, 4), part(1, 0, 5)], columns=columns) == [3]


@pytest.mark.parametrize("name", ["episode_id", "traj_id"])
@pytest.mark.parametrize("resumes", [1, 2])
def test_an_episode_may_go_on_after_other_episodes(name, resumes):
    spans = [(0, 0, 2), (1, 0, 2), (0, resumes, 4), (1, resumes, 3)]
    items = [item(e, a, b, step=same) | {name: [e] * (b - a)} for e, a, b in spans]
    with pytest.raises(ValueError, match=r"episode 0: .*go on.*1 more, starting in episode 1\."):
        terminations(items)


def test_each_row_of_a_vault_numbers_its_own_episodes(tmp_path):
    rows = [[(0, 0, 3), (1, 0, 5), (2, 0, 2)], [(0, 3, 5), (1, 0, 3), (2, 0, 5)]]
    rows = [
        [item(3 * i + e, a, b, step=same) | {"id": [e] * (b - a)} for e, a, b in row]
        for i, row in enumerate(rows)
    ]
    steps = {
        name: jnp.array([np.concatenate([part[name] for part in row]) for row in rows])
        for name in rows[0][0]
    }
    state = fbx.trajectory_buffer.TrajectoryBufferState(steps, current_index=0, is_full=True)
    fbx.vault.Vault("log", steps, rel_dir=str(tmp_path), vault_uid="0").write(state, (0, 10))
    options = {"max_episode_steps": LIMIT, "incomplete_steps": "drop", "progress": False}
    columns = ROLE | {"id": "episode_index"}
    read = jrp.peek(jrp.datasets.from_vault(tmp_path / "log/0", columns=columns, **options)).data
    assert read.obs[read.terminated].tolist() == [2, 402]


def test_one_uneven_episode_does_not_discredit_a_counter():
    items = [item(0, 2, 5, step=same), item(1, 0, 5, step=same), item(2, 0, 3, step=np.square)]
    with pytest.raises(ValueError, match="lack its first steps"):
        terminations(items)


def test_the_error_does_not_advise_leaving_out_an_id_that_separates_episodes():
    items = [item(e, 0, 4, episode_index=lambda t, e=e: e + t // 2) for e in (0, 1)]
    with pytest.raises(ValueError, match=r"is 1 seems to go on.*correct the values"):
        terminations(items)
    for next_ids in ([2, 2, 3, 3], [0, 0, 1, 1]):
        items[1]["episode_index"] = next_ids
        assert terminations(items) == [1, 3, 101, 103]


@pytest.mark.parametrize("seed", range(20))
def test_whole_episodes_are_read_with_any_ordinary_counter_or_id(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([LIMIT, 1, *rng.integers(1, LIMIT + 1, 4)])
    offsets, order = np.cumsum(lengths) - lengths, rng.permutation(len(lengths))
    variants = [
        {"step": lambda e, t: t},
        {"step": lambda e, t: t + 1},
        {"step": lambda e, t: 4 * t + 4},
        {"step": lambda e, t: offsets[e] + t},
        {"step": lambda e, t: t + 0.1 * rng.random(len(t))},
        {"episode_index": lambda e, t: 0 * t},
        {"episode_index": lambda e, t: np.full(len(t), f"épisode {e}".encode())},
        {"env_id": lambda e, t: 0 * t + e // 3},
        {"replay": lambda e, t: {"env_id": 0 * t + e // 3}},
        {"episode_index": lambda e, t: np.full(len(t), f"episode {e}")},
        {"episode_index": lambda e, t: 0 * t + e // 2, "step": lambda e, t: t},
    ]
    for variant in variants:
        items = [
            item(e, 0, lengths[e]) | {x: f(e, np.arange(lengths[e])) for x, f in variant.items()}
            for e in order
        ]
        assert terminations(items) == [
            100 * e + lengths[e] - 1 for e in order if lengths[e] < LIMIT
        ]
