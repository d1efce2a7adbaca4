"""Teaches the API reference two of the package's conventions."""

import re
from typing import Any

import griffe

# Records that users construct. The others only come back from a function.
CONSTRUCTED = ("Transition", "Prioritized")


class Conventions(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        """Renders `Example:` as code, which Griffe does only for `Examples:`."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)

    def on_class_instance(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        """Gives a signature to records that are dataclasses only through `struct.PyTreeNode`."""
        if cls.name in CONSTRUCTED:
            dataclass = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(dataclass, lineno=None, endlineno=None))
