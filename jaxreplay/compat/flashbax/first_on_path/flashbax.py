"""What `import flashbax` finds under `python -m jaxreplay.compat.flashbax`."""

import sys
from pathlib import Path

if __name__ == "flashbax":
    # The command may have found jaxreplay in the working directory, where a script does not look.
    sys.path.insert(0, root := str(Path(__file__).parents[4]))
    from jaxreplay.compat.flashbax import install_as_flashbax

    sys.path.remove(root)
    del sys.modules[__name__]
    install_as_flashbax()
