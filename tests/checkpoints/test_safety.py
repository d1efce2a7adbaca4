"""Tests of saves that are killed or fill the disk, and of damaged checkpoints."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.checkpoints import manifest
from tests.helpers import PLAIN, counting_ring, filled, step

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits")

PRELUDE = """
import itertools, resource, sys
import numpy as np
import jaxreplay as jrp

def ring(first):
    return jrp.extend(jrp.init_ring(0, 1000), first + np.arange(1000))
"""


# Each of these saves the numbers from n to n + 999. `value` starts as the numbers from 0 to 999.
SAVES = {
    "all new": "jrp.save(sys.argv[1], ring(n))",
    "one new, in the background": (
        "jrp.save(sys.argv[1], value, wait=False).result(); value = jrp.add(value, n + 1000)"
    ),
}


def unused_files(path):
    used = manifest.files(manifest.decode((path / "jaxreplay.json").read_bytes()))
    return {*path.glob("jaxreplay-data-*/*")} - {path / name for name in used}


def python(code, *args):
    command = [sys.executable, "-c", PRELUDE + code, *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def first_item(path):
    """Loads a ring of 1000 consecutive numbers, checks that it is intact, and returns the first."""
    data = np.asarray(jrp.peek(jrp.load(path)).data)
    np.testing.assert_array_equal(data, data[0] + np.arange(1000))
    return data[0]


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("saving", SAVES)
def test_a_killed_save_loses_nothing(saving, tmp_path):
    """The test pauses the saving process at random moments, and copies the checkpoint's folder.

    Each copy has the files that a kill at that moment would have left, so one process can stand in
    for many kills.
    """
    code = f"""
jrp.chunks.MAX_BYTES = 2**12
value = ring(0)
for n in itertools.count():
    {SAVES[saving]}
    print(n, flush=True)
"""
    saved, rng, seen = tmp_path / "saved", random.Random(0), []
    with python(code, saved) as process:
        try:
            process.stdout.readline()
            for moment in range(15):
                time.sleep(rng.random() / 4)
                process.send_signal(signal.SIGSTOP)
                time.sleep(0.05)
                shutil.copytree(saved, tmp_path / str(moment))
                process.send_signal(signal.SIGCONT)
            process.stdout.readline()
        finally:
            process.kill()
        finished = int([1, *process.stdout.read().split()][-1])
    seen = [first_item(tmp_path / str(moment)) for moment in range(15)]
    assert seen == sorted(seen)
    assert first_item(saved) in (finished, finished + 1)
    assert any(unused_files(tmp_path / str(moment)) for moment in range(15))

    jrp.save(saved, counting_ring(1000, first=-5))
    assert first_item(saved) == -5
    assert len([*saved.iterdir()]) == 3  # the manifest, the lock and one data folder
    assert not unused_files(saved)


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("ending", [")", ", wait=False).result()"])
def test_a_full_disk_keeps_the_old_checkpoint(ending, tmp_path):
    code = f"""
import logging
logging.disable()  # The log may be a file, which would be full too.
noise = np.random.default_rng(0).integers(0, 2**30, 100_000)
large = jrp.extend(jrp.init_ring(0, len(noise)), noise)
for limit in (100_000, 1000, 0):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        jrp.save(sys.argv[1], large{ending}
    except OSError:
        print("raised")
"""
    jrp.save(tmp_path, counting_ring(1000, first=7))
    before = sorted(tmp_path.rglob("*"))
    assert python(code, tmp_path).communicate()[0].split() == ["raised"] * 3
    assert first_item(tmp_path) == 7
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
@linux_only
def test_saving_makes_no_second_copy_in_memory(tmp_path):
    code = """
jrp.save(sys.argv[1], ring(0))
large = jrp.init_ring(np.zeros(2**20, np.uint8), 1000)
for _ in range(1000):
    large = jrp.add(large, np.ones(2**20, np.uint8), donate=True)
    jrp.size(large).block_until_ready()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
jrp.save(sys.argv[1], large)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""
    assert float(python(code, tmp_path).communicate()[0]) < 400  # in MiB; the ring takes 1000


def test_relative_paths_with_spaces_and_accents_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for first in (1, 2):
        jrp.save("runs/déjà vu 100%/my buffer", counting_ring(1000, first=first))
    shutil.move("runs/déjà vu 100%", "moved")
    assert first_item("moved/my buffer") == 2


def test_other_files_are_never_overwritten(tmp_path):
    notes, ring = tmp_path / "notes.txt", counting_ring(1000)
    notes.write_text("mine")
    for path in (tmp_path, notes):
        with pytest.raises(FileExistsError, match="not a jaxreplay checkpoint"):
            jrp.save(path, ring)
    assert [*tmp_path.iterdir()] == [notes]

    jrp.save(tmp_path / "saved", ring)
    shutil.copy(notes, tmp_path / "saved")
    jrp.save(tmp_path / "saved", ring)
    assert (tmp_path / "saved" / "notes.txt").read_text() == "mine"


def test_a_first_save_that_did_not_finish_can_be_repeated(tmp_path):
    jrp.save(tmp_path, counting_ring(1000))
    (tmp_path / "jaxreplay.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no jaxreplay.json"):
        jrp.load(tmp_path)
    jrp.save(tmp_path, counting_ring(1000, first=3))
    assert first_item(tmp_path) == 3


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
def test_a_damaged_file_is_harmless_or_raises_a_clear_error(damage, tmp_path):
    jrp.save(tmp_path, counting_ring(1000, first=9))
    errors = 0
    for file in [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]:
        whole, middle = file.read_bytes(), file.stat().st_size // 2
        flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
        file.write_bytes(flipped if damage == "flipped" else whole[:middle])
        if damage == "missing":
            file.unlink()
        try:
            assert first_item(tmp_path) == 9
        except (ValueError, FileNotFoundError) as error:
            assert "damaged" in str(error) or "no jaxreplay.json" in str(error)
            errors += 1
        file.write_bytes(whole)
    assert errors >= 3


def _items(contents):
    return contents["groups"][0]["tables"]["items"]


DISAGREEMENTS = {
    "too little capacity": lambda c: c["options"].update(capacity=2),
    "too few observations": lambda c: c["options"].update(capacity=5, min_episode_length=5),
    "no groups": lambda c: c.update(groups=[]),
    "a group twice": lambda c: c.update(groups=c["groups"] * 2),
    "a group elsewhere": lambda c: c["groups"][0].update(first_stream=1),
    "more environments": lambda c: c["options"].update(num_envs=2),
    "no priorities": lambda c: c["options"].update(prioritized=False),
    "starts": lambda c: c["options"].update(starts={"length": 2}),
    "an unknown option": lambda c: c["options"].update(colour=1),
    "another kind": lambda c: c.update(kind="queue"),
    "no example": lambda c: c.pop("example"),
    "another dtype": lambda c: c["example"]["children"][1][1].update(dtype="float32"),
    "no items": lambda c: _items(c).clear(),
    "items twice": lambda c: _items(c).extend(_items(c)),
    "a column too few": lambda c: _items(c)[0]["columns"].pop("reward"),
    "a column too long": lambda c: _items(c)[0]["columns"]["reward"].update(shape=[6]),
    "data elsewhere": lambda c: c.update(data=".."),
}


@pytest.mark.slow
def test_an_inconsistent_manifest_raises_even_with_a_correct_checksum(tmp_path):
    jrp.save(tmp_path, filled([step(t, -t, terminated=True) for t in range(5)], priority=PLAIN))
    file = tmp_path / "jaxreplay.json"
    whole = file.read_text()
    for change in DISAGREEMENTS.values():
        saved = json.loads(whole)
        change(saved["contents"])
        file.write_text(json.dumps(saved | {"crc32": manifest.checksum(saved["contents"])}))
        with pytest.raises(ValueError, match="damaged"):
            jrp.load(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "jaxreplay.json").write_text(json.dumps({"version": 4}))
    with pytest.raises(ValueError, match=r"newer format version 4.*Upgrade"):
        jrp.load(tmp_path)


def test_bad_arguments_raise_and_write_nothing(tmp_path):
    ring = counting_ring(1000)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        jrp.load(tmp_path / "nothing")
    with pytest.raises(TypeError, match="comes first"):
        jrp.save(ring, tmp_path)
    with pytest.raises(TypeError, match="got dict"):
        jrp.save(tmp_path, {"ring": ring})
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda ring: jrp.save(tmp_path, ring))(ring)
    assert not [*tmp_path.iterdir()]
