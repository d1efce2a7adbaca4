"""Runs the benchmarks and prints a Markdown table: `python -m benchmarks [name ...]`."""

import argparse
import importlib
import os
import statistics
from importlib.metadata import version

import jax

# Each suite, and its peers. The last is not run by default, as it needs PyTorch.
SUITES = {
    "uniform": ["flashbax"],
    "prioritized": ["flashbax"],
    "sequences": ["flashbax"],
    "gae": ["rlax"],
    "python_loop": ["stable-baselines3", "cpprb"],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SUITES)}")
    names = parser.parse_args().names or list(SUITES)[:-1]
    if unknown := [name for name in names if name not in SUITES]:
        parser.error(f"no benchmark is named {unknown[0]!r}; choose from {', '.join(SUITES)}")

    peers = sorted({peer for name in names for peer in SUITES[name]})
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", *peers))
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores; {packages}\n")
    print("| Work | Peer | jaxreplay, µs | Peer, µs | Speed-up (quartiles) |")
    print("|---|---|--:|--:|--:|")
    for name in names:
        for result in importlib.import_module(f"benchmarks.{name}").run():
            low, median, high = statistics.quantiles(result.speedups)
            print(
                f"| {result.work} | {result.peer} | {result.ours * 1e6:,.1f} "
                f"| {result.theirs * 1e6:,.1f} | {median:.2f} ({low:.2f} to {high:.2f}) |",
                flush=True,
            )


if __name__ == "__main__":
    main()
