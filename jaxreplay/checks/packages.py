"""Imports optional dependencies, with an error that says how to install a missing one."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports and returns an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, from jaxreplay's extra {extra!r}. In jaxreplay's folder, run: "
            f'pip install ".[{extra}]"'
        ) from error
