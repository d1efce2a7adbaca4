"""Importing the packages that only some features need."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, from jaxreplay's extra {extra!r}. In jaxreplay's folder, run: "
            f'pip install ".[{extra}]"'
        ) from error
