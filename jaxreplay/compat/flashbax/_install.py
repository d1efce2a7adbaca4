"""`install_as_flashbax`, which makes `import flashbax` import jaxreplay's replacement."""

import sys

_PACKAGE = __name__.rpartition(".")[0]


def install_as_flashbax() -> None:
    """Makes later imports of `flashbax` and its submodules give jaxreplay's replacements.

    Call this function before anything in your program imports flashbax. A second call does nothing.

    Raises:
        RuntimeError: The real flashbax has already been imported.

    Example:
        >>> import subprocess
        >>> import sys
        >>> program = '''
        ... from jaxreplay.compat import flashbax as fbx
        ... fbx.install_as_flashbax()
        ... from flashbax.buffers.item_buffer import make_item_buffer
        ... assert make_item_buffer is fbx.make_item_buffer
        ... '''
        >>> subprocess.run([sys.executable, "-c", program]).returncode
        0
    """
    if sys.modules.get("flashbax") not in (None, sys.modules[_PACKAGE]):
        raise RuntimeError(
            "The real flashbax has already been imported, so some modules would keep using it. "
            "Call install_as_flashbax() before the first import of flashbax."
        )
    # Register each of this package's modules under its flashbax name too. All of them are already
    # imported, so Python never loads a second copy of one under the flashbax name.
    for name, module in [*sys.modules.items()]:
        if f"{name}.".startswith(f"{_PACKAGE}."):
            sys.modules["flashbax" + name.removeprefix(_PACKAGE)] = module
