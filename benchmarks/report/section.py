"""Runs one section of the report, and saves each row as soon as it is known.

python -m benchmarks.report.section NAME FILE ROUNDS
"""

import dataclasses
import importlib
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import pytest

import jaxreplay
from benchmarks import timing
from benchmarks.report import files
from benchmarks.results import Result, Row, Tables

ROOT = Path(__file__).parents[2]
_PACKAGES = {"jax", "jaxlib", "flax", "numpy", "flashbax", "rlax", "libtpu"}
_MODEL = "tests/core/test_against_model.py::"
_IN_PLACE = "tests/core/test_in_place.py::"
# The tests that each checking section runs. They run on the default device, with the compiler's
# optimizations on, as they would be in a user's program.
CHECKS = {
    "results": [
        _MODEL + "test_every_read_matches_the_log[16-2-4-4-zeros-3-()-None]",
        _MODEL + "test_every_read_matches_the_log[10-2-3-None-zeros-4-(2,)-(2,)]",
        _MODEL + "test_priorities_match_the_log[16-2-4-4-zeros-3-()-None]",
        _MODEL + "test_a_wide_block_matches_the_log",
        "tests/algorithms/test_estimators.py::test_gae_matches_the_definition",
    ],
    "copies": [
        _IN_PLACE + "test_temporary_memory_is_flat_in_capacity[plain-alone]",
        _IN_PLACE + "test_temporary_memory_is_flat_in_capacity[prioritized-scan]",
        _IN_PLACE + "test_large_observations_which_are_read_lazily[add_then_sample-frames]",
        "tests/test_assert_in_place.py::test_an_older_buffer_still_in_use[once]",
    ],
}


class Section:
    """One section of the report. It is also a pytest plugin, which receives each test's result."""

    def __init__(self, name: str, path: Path) -> None:
        self._name, self._path, self._tables = name, path, Tables()

    def record(self, row: Result | Row, **details: Any) -> None:
        with files.editing(self._path) as report:
            report["sections"][self._name]["rows"].append({"cells": row.cells(), **details})
        self._tables.print(row)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            labels = {"Check": report.nodeid.partition("::")[2], "Outcome": report.outcome}
            self.record(Row(labels, {"Seconds": report.duration}), error=report.longreprtext)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, file=sys.stderr)

    def run(self) -> int:
        if self._name in CHECKS:
            tests = [str(ROOT / test) for test in CHECKS[self._name]]
            options = ["--optimized", "-p", "no:terminal", "-p", "no:cacheprovider"]
            return pytest.main([*tests, *options], plugins=[self])
        suite = importlib.import_module(f"benchmarks.{self._name}")
        # Skip the comparison with a scan of single adds, which would take minutes on an
        # accelerator.
        options = {"beside_add": False} if self._name == "extend" else {}
        for result in suite.run(**options):
            self.record(result, **dataclasses.asdict(result))
        return 0


def describe_machine() -> dict[str, Any]:
    installed = {
        each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()
    }
    return {
        "platform": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "runtime": " ".join(jax.devices()[0].client.platform_version.split()),
        "host": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "rounds": timing.ROUNDS,
        "most cycles in a scan": timing.MOST_CYCLES or "no limit",
        "python": platform.python_version(),
        "jaxreplay": jaxreplay.__version__,
        **{name: installed[name] for name in sorted(_PACKAGES & installed.keys())},
    }


def main() -> int:
    name, path, timing.ROUNDS = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    if jax.default_backend() == "cpu":
        # On a CPU, one of flashbax's variants takes milliseconds per cycle, so time fewer cycles.
        timing.MOST_CYCLES = 128
    if name != "machine":
        return Section(name, path).run()
    with files.editing(path) as report:
        machine = report["machine"] = describe_machine()
    print("; ".join(f"{key}: {value}" for key, value in machine.items()))
    if machine["platform"] == "cpu":
        print("JAX found no accelerator, so this report is of the CPU.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
