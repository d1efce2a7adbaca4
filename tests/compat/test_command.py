"""`python -m jaxreplay.compat.flashbax` runs a program as Python would, with the drop-in."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMAND = "jaxreplay.compat.flashbax"
PROGRAM = """
import multiprocessing, os, sys
os.environ["JAX_ENABLE_X64"] = "1"
import flashbax.buffers.sum_tree
import neighbour

def report():
    print(flashbax.__name__, flashbax.buffers.sum_tree.init(2).dtype, flush=True)

if __name__ == "__main__":
    print(os.path.basename(sys.argv[0]), sys.argv[1:], sys.flags.optimize, flush=True)
    report()
    (child := multiprocessing.get_context("spawn").Process(target=report)).start()
    child.join()
    sys.exit(3)
"""
pytestmark = pytest.mark.slow


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize("as_module", [False, True])
def test_a_program_and_its_processes_get_the_drop_in(as_module, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    if as_module:
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        run = python("-Om", COMMAND, "-m", "train", "-h", "a b", cwd=tmp_path)
    else:
        run = python("-O", "-m", COMMAND, tmp_path / "train.py", "-h", "a b", cwd=ROOT)
    assert run.returncode == 3, run.stderr
    assert run.stdout.splitlines() == ["train.py ['-h', 'a b'] 1", *[f"{COMMAND} float64"] * 2]


def test_without_a_program_it_shows_its_usage():
    run = python("-m", COMMAND, cwd=ROOT)
    assert (run.returncode, run.stdout.startswith("usage:")) == (2, True)
    assert python("-m", f"{COMMAND}.__main__", "a.py", cwd=ROOT).stderr.startswith("usage:")


def test_a_flashbax_beside_the_script_is_an_error(tmp_path):
    for name in ("train.py", "flashbax.py"):
        (tmp_path / name).touch()
    run = python("-m", COMMAND, tmp_path / "train.py", cwd=ROOT)
    assert (run.returncode, "Move or rename" in run.stderr) == (1, True)
