"""Runs each script in `examples/`, and checks that its agent learns."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jaxreplay as jrp
from tests.helpers import free_address

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.extras


def printed(name, tmp_path, *flags):
    """Runs an example, checks that it succeeds and saves its plot, and returns its output."""
    command = [sys.executable, EXAMPLES / f"{name}.py", *flags]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return run.stdout


def scores(*args):
    """Runs an example, and returns the decimal numbers that end the lines of its output."""
    return [float(score) for score in re.findall(r" (-?\d+\.\d+)$", printed(*args), re.MULTILINE)]


def test_dqn_solves_cartpole(tmp_path):
    returns = scores("dqn", tmp_path)
    assert len(returns) == 4
    assert sorted(returns)[1] >= 400


def test_rainbow_beats_a_random_policy(tmp_path):
    random, agent = scores("rainbow", tmp_path, "--steps", "3000")
    assert agent > 5 * random


def test_ppo_solves_cartpole_for_every_lambda(tmp_path):
    returns = scores("ppo", tmp_path)
    assert len(returns) == 4
    assert min(returns) >= 475


def test_acer_solves_cartpole(tmp_path):
    assert scores("acer", tmp_path)[0] >= 400


def test_r2d2_solves_memory_chain_only_with_its_memory(tmp_path):
    recurrent, memoryless = scores("r2d2", tmp_path)
    assert recurrent > 0.9
    assert abs(memoryless) < 0.2


def test_the_ensemble_predicts_held_out_steps(tmp_path):
    assert scores("ensemble", tmp_path)[0] < 5


def test_flipping_bits_needs_hindsight(tmp_path):
    with_hindsight, without = scores("her", tmp_path)
    assert with_hindsight >= 0.9
    assert without < 0.1


def test_crossing_the_maze_needs_mixed_goals(tmp_path):
    mixed, own_episode = scores("maze", tmp_path)
    assert mixed >= 0.95
    assert own_episode < 0.7


def test_qmix_learns_only_from_whole_episodes(tmp_path):
    whole, windows = scores("team", tmp_path)
    assert whole >= 0.95
    assert windows < 0.7


def test_sac_swings_the_pendulum_up(tmp_path):
    assert scores("sac", tmp_path)[0] >= -250


def test_fast_td3_swings_the_pendulums_up(tmp_path):
    before, after = scores("fast_td3", tmp_path)
    assert before < -1000
    assert after > -250


def test_atari_resumes_from_its_checkpoint(tmp_path):
    first = printed("atari", tmp_path, "--steps", "270", "--capacity", "5000")
    stored = int(re.search(r"holds (\d+)", first)[1])
    second = printed("atari", tmp_path, "--steps", "280")
    assert f"Resuming at step 270, with {stored} transitions" in second
    assert f"holds {stored + 80} transitions" in second


def test_atari_resumes_with_its_frames_on_disk_or_not(tmp_path):
    first = printed("atari", tmp_path, "--steps", "270", "--capacity", "4000", "--on-disk")
    stored = int(re.search(r"holds (\d+)", first)[1])
    assert f"with {stored} transitions" in printed("atari", tmp_path, "--steps", "275")
    third = printed("atari", tmp_path, "--steps", "280", "--on-disk")
    assert "Resuming at step 275" in third
    assert stored + 70 < int(re.search(r"holds (\d+)", third)[1]) <= stored + 80
    assert not [*(tmp_path / "atari-run" / "breakout" / "frames").iterdir()]


def test_actor_threads_learn_cartpole(tmp_path):
    first, last = scores("actors", tmp_path)
    assert first < 40
    assert last > 120


def test_atari_resumes_after_it_is_killed(tmp_path):
    command = [sys.executable, EXAMPLES / "atari.py", "--steps", "100000", "--save-every", "20"]
    saved = tmp_path / "atari-run" / "breakout" / "buffer"
    with subprocess.Popen([*command, "--capacity", "5000"], cwd=tmp_path) as process:
        try:
            while process.poll() is None and not (saved.parent / "run-60.msgpack").exists():
                time.sleep(0.01)
        finally:
            process.kill()
    step = int(re.search(r"\d+", jrp.load_metadata(saved)["run"])[0])
    stored = int(jrp.size(jrp.load(saved)))
    assert step >= 40
    assert 8 * (step - 10) < stored <= 8 * step
    resumed = printed("atari", tmp_path, "--steps", str(step + 10))
    assert f"Resuming at step {step}, with {stored} transitions" in resumed


@pytest.mark.parametrize("devices", ["1", "2"])
def test_sharded_dqn_learns(devices, tmp_path):
    assert scores("sharded", tmp_path, "--cpu-devices", devices)[0] > 150


def test_sharded_dqn_runs_in_two_processes(tmp_path, monkeypatch):
    # Each process would otherwise inherit the flag that gives the tests four CPU devices.
    monkeypatch.delenv("XLA_FLAGS")
    flags = ["--steps", "200", "--coordinator-address", free_address(), "--num-processes", "2"]
    command = [sys.executable, EXAMPLES / "sharded.py", *flags, "--process-id", "1"]
    with subprocess.Popen(command, cwd=tmp_path) as second:
        try:
            assert "2 devices" in printed("sharded", tmp_path, *flags, "--process-id", "0")
            assert second.wait(timeout=60) == 0
        finally:
            second.kill()
