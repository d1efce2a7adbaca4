"""Runs a script or a module as Python would, with the drop-in in place of flashbax.

This process has already imported JAX, so a script that sets JAX's environment variables would be
too late. Python is therefore started again, with a module named `flashbax` first on its path.
Processes that the script starts inherit that path.
"""

import os
import sys
from pathlib import Path

_USAGE = "usage: python -m jaxreplay.compat.flashbax (script.py | -m module) [arguments]"


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_USAGE)
        sys.exit(0 if arguments else 2)
    if sys.flags.ignore_environment:
        sys.exit("This command needs PYTHONPATH, which Python's options -E and -I turn off.")
    # Python's own options end with -m, which may be joined to others, as in `-um`.
    before = sys.orig_argv[1 : -len(arguments)]
    if before[-1] == __package__:
        before[-2:] = ["".join(before[-2:])]
    if not before[-1].endswith(f"m{__package__}"):
        sys.exit(_USAGE)
    # Python looks in the script's folder, or else in the working directory, before PYTHONPATH.
    first = Path() if arguments[0].startswith("-") else Path(arguments[0]).resolve().parent
    if (first / "flashbax" / "__init__.py").exists() or (first / "flashbax.py").exists():
        sys.exit(f"Python would import the flashbax in {first.resolve()}. Move or rename it.")
    options = [*before[:-1], before[-1].removesuffix(f"m{__package__}")]
    paths = [str(Path(__file__).with_name("first_on_path")), os.getenv("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.execv(sys.executable, [sys.executable, *(x for x in options if x != "-"), *arguments])


if __name__ == "__main__":
    main()
