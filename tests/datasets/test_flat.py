import jax
import numpy as np
import pytest
from flax import serialization
from hypothesis import given, strategies as st

import jaxreplay as jrp
from tests.backend import limit_chunks
from tests.datasets.layouts import without
from tests.helpers import KEY, PLAIN

EPISODES = st.lists(
    st.tuples(st.integers(1, 6), st.sampled_from(["terminal", "timeout", "both"])),
    min_size=1,
    max_size=6,
)


def flat(episodes):
    """Returns D4RL-style columns, in which episode e has the observations 100e, 100e + 1, ..."""
    obs = np.concatenate([100 * e + np.arange(n) for e, (n, _) in enumerate(episodes)])
    end = np.concatenate([[""] * (n - 1) + [how] for n, how in episodes])
    return {
        "observations": obs.astype(float),
        "next_observations": obs + 1.0,
        "actions": obs[:, None] % 7,
        "rewards": obs / 2,
        "terminals": np.isin(end, ["terminal", "both"]),
        "timeouts": np.isin(end, ["timeout", "both"]),
    }


def rows(buffer):
    stored = jax.device_get(jrp.peek(buffer))
    steps = jax.tree.map(lambda leaf: leaf[stored.valid], stored.data)
    np.testing.assert_array_equal(steps.reward, steps.obs / 2)
    np.testing.assert_array_equal(steps.action, steps.obs[:, None] % 7)
    return list(zip(steps.obs, steps.next_obs, steps.terminated, steps.truncated, strict=True))


@given(EPISODES, st.sampled_from([(), ("timeouts",), ("next_observations",)]))
def test_stored_steps_match_the_episodes_even_if_a_column_is_missing(episodes, missing):
    expected = []
    for e, (n, how) in enumerate(episodes):
        terminated, truncated, last = how != "timeout", how != "terminal", 100 * e + n - 1
        steps = [(obs, obs + 1, False, False) for obs in range(100 * e, last)]
        if "timeouts" in missing:
            truncated = not terminated and e < len(episodes) - 1
        if "next_observations" not in missing:
            steps.append((last, last + 1, terminated, truncated))
        elif terminated:
            steps.append((last, last, True, truncated))
        elif steps:
            steps[-1] = last - 1, last, False, True
        expected += steps
    with pytest.MonkeyPatch.context() as patch:
        limit_chunks(patch, rows=4)
        if expected:
            buffer = jrp.datasets.from_arrays(
                without(flat(episodes), *missing), progress=False, incomplete_steps="drop"
            )
            assert (rows(buffer), buffer.capacity) == (expected, len(expected))


@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
def test_npz_and_hdf5_files_with_float_flags_load_like_a_dict(suffix, tmp_path, capsys):
    data, path = flat([(3, "timeout"), (4, "terminal")]), tmp_path / f"my data.{suffix}"
    stored = data | {
        k: data[k][:, None].astype(np.float32) for k in ("rewards", "terminals", "timeouts")
    }
    stored["infos/qpos"] = np.arange(14).reshape(7, 2)
    if suffix == "npz":
        np.savez(path, **stored)
    else:
        import h5py

        with h5py.File(path, "w") as file:
            file.update(stored)
    buffer = jrp.datasets.from_arrays(path, extras=["infos/qpos"], priority=PLAIN)
    assert "100%" in capsys.readouterr().err
    assert rows(buffer) == rows(jrp.datasets.from_arrays(data, progress=False))
    np.testing.assert_array_equal(jrp.peek(buffer).data.extras["infos/qpos"], stored["infos/qpos"])


@pytest.mark.gate
def test_time_limits_can_be_inferred():
    data = flat([(4, "timeout"), (2, "terminal"), (4, "timeout"), (4, "timeout"), (4, "terminal")])
    data = without(data, "next_observations")
    inferred = jrp.datasets.from_arrays(
        without(data, "timeouts"), max_episode_steps=4, incomplete_steps="drop"
    )
    assert rows(inferred) == rows(jrp.datasets.from_arrays(data, incomplete_steps="drop"))


def test_observation_memory_is_sized_from_the_episode_lengths():
    data = flat([(50, "terminal")] * 20)
    data["observations"], data["next_observations"] = (
        {"pixels": data[key][:, None] * np.ones(256)}
        for key in ("observations", "next_observations")
    )
    buffer = jrp.datasets.from_arrays(data)
    assert jrp.size(buffer) == 1000
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(buffer)) < 1.05 * 1000 * 1024


@pytest.mark.parametrize("resized", [False, True])
def test_a_buffer_with_spare_capacity_fills_with_shorter_episodes(resized):
    data = flat([(50, "terminal")] * 2)
    buffer = jrp.datasets.from_arrays(data, capacity=None if resized else 200, progress=False)
    buffer = jrp.resize(buffer, capacity=200) if resized else buffer
    online = jrp.datasets.from_arrays(flat([(4, "terminal")] * 50), min_episode_length=None)
    assert jrp.size(jrp.extend(buffer, jrp.peek(online).data)) == 200


def test_a_buffer_that_reserved_less_opens_into_one_with_spare_capacity():
    data, options = flat([(25, "terminal")] * 4), {"capacity": 200, "progress": False}
    old, new = (jrp.datasets.from_arrays(data, min_episode_length=n, **options) for n in (33, None))
    assert rows(serialization.from_bytes(new, serialization.to_bytes(old))) == rows(old)


def test_a_dataset_that_does_not_fit_raises_unless_keep_newest_is_set():
    data = flat([(1, "terminal")] * 9 + [(8, "timeout"), (2, "terminal")])
    with pytest.raises(ValueError, match=r"19 transitions.*keep_newest"):
        jrp.datasets.from_arrays(data, capacity=5)
    with pytest.raises(ValueError, match="min_episode_length"):
        jrp.datasets.from_arrays(data, min_episode_length=8)
    newest = jrp.datasets.from_arrays(
        data, capacity=5, keep_newest=True, frame_stack=jrp.FrameStack(2)
    )
    stacks = np.unique(jrp.sample(newest, KEY, 100).obs, axis=0).tolist()
    assert stacks == [[0, 1000], [904, 905], [905, 906], [906, 907], [1000, 1001]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda data: without(data, "rewards") | {"r": [1] * 3}, ValueError, "no 'rewards'"),
        (lambda data: data | {"actions": np.zeros(2)}, ValueError, r"'actions'\] has shape \(2,\)"),
        (lambda data: data | {"terminals": [0, 0.5, 1]}, ValueError, "only 0 and 1"),
        (lambda data: data | {"next_observations": np.zeros((3, 2))}, ValueError, "rows of"),
        (lambda data: jax.tree.map(lambda x: x[:0], data), ValueError, "no complete transition"),
        (lambda data: [data], TypeError, "dict of arrays"),
        (lambda _: "missing.npz", FileNotFoundError, "missing.npz"),
    ],
)
def test_invalid_data_raises_helpful_errors(change, error, message):
    with pytest.raises(error, match=message):
        jrp.datasets.from_arrays(change(flat([(3, "terminal")])))


def test_an_uppercase_npz_with_big_endian_and_object_columns_loads(tmp_path):
    data = flat([(3, "timeout"), (4, "terminal")])
    swapped = {name: column.astype(">f4") for name, column in data.items()}
    with (tmp_path / "DATA.NPZ").open("wb") as file:
        np.savez(file, **swapped, infos=np.array([{}] * 7), episode_notes=np.array([None]))
    clean = rows(jrp.datasets.from_arrays(data))
    assert rows(jrp.datasets.from_arrays(tmp_path / "DATA.NPZ")) == clean
    with pytest.raises(TypeError, match="'infos' contains text or other objects"):
        jrp.datasets.from_arrays(tmp_path / "DATA.NPZ", extras=["infos"])


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("", "from_episodes"),
        ("a.csv", "read_csv"),
        ("a.Parquet", "read_parquet"),
        ("a.pkl", "unpickle"),
        ("a.h5", "yourself"),
    ],
)
def test_an_unsupported_file_raises_with_advice_for_its_type(name, advice, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=rf"not an \.npz or HDF5 file.*{advice}"):
        jrp.datasets.from_arrays(tmp_path / name)


def test_a_summary_follows_the_progress_bar(capsys):
    data = without(flat([(3, "timeout"), (4, "terminal")]), "next_observations") | {"goal": 0}
    jrp.datasets.from_arrays(data, progress=False, incomplete_steps="drop")
    assert capsys.readouterr().err == ""
    jrp.datasets.from_arrays(data, incomplete_steps="drop")
    assert capsys.readouterr().err.splitlines()[-3:] == [
        "Episodes: 2 (1 terminated, 1 truncated). Transitions: 6. Dropped rows: 1.",
        "Read: observations, actions, rewards, timeouts as truncated, terminals as terminated.",
        "Left out: goal.",
    ]
