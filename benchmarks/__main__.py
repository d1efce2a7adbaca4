"""Runs the benchmarks and prints Markdown tables."""

import argparse
import dataclasses
import gc
import importlib
import json
import os
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import jax

from benchmarks import timing
from benchmarks.results import Tables

# Maps each benchmark's name to the other libraries that it needs. The last three are not run by
# default, because they need PyTorch.
SUITES = {
    "uniform": ["flashbax"],
    "prioritized": ["flashbax"],
    "frames": ["flashbax"],
    "sequences": ["flashbax"],
    "extend": ["flashbax"],
    "drop_in": ["flashbax"],
    "gae": ["rlax"],
    "minibatches": [],
    "scaling": [],
    "prefetch": [],
    "checkpoints": ["orbax-checkpoint"],
    "costs": ["flashbax"],
    "agents": ["flashbax", "optax", "rlax"],
    "pools": ["torchrl"],
    "host": ["cpprb", "torchrl"],
    "python_loop": ["cpprb", "stable-baselines3", "torchrl"],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SUITES)}")
    parser.add_argument(
        "--rounds", type=int, default=timing.ROUNDS, help="how many times each library is timed"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results here")
    args = parser.parse_intermixed_args()
    names = args.names or list(SUITES)[:-3]
    if unknown := [name for name in names if name not in SUITES]:
        parser.error(f"no benchmark is named {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json names a file in {args.json.parent}, which is not a folder")
    peers = sorted({peer for name in names for peer in SUITES[name]})
    try:
        versions = {name: version(name) for name in ("jax", *peers)}
    except PackageNotFoundError as error:
        extra = "loop-benchmarks" if error.name in SUITES["python_loop"] else "benchmarks"
        parser.error(f'{error.name} is not installed: pip install ".[{extra}]"')

    timing.ROUNDS = args.rounds
    # Some benchmarks measure compile time, which a cache would hide.
    jax.config.update("jax_enable_compilation_cache", False)
    device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    print(f"{device}; {', '.join(f'{name} {number}' for name, number in versions.items())}")
    report = {"device": device, "versions": versions, "rounds": args.rounds, "suites": {}}
    tables = Tables()
    for name in names:
        saved = report["suites"][name] = []
        for result in importlib.import_module(f"benchmarks.{name}").run():
            tables.print(result)
            saved.append(dataclasses.asdict(result))
        if args.json:
            args.json.write_text(json.dumps(report, indent=1) + "\n")
        gc.collect()


if __name__ == "__main__":
    main()
