"""Tests that editors and type checkers can see every public parameter and its type."""

import inspect
import operator
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import jaxreplay
from tests.project.test_docs import exported_names


def find(name):
    return operator.attrgetter(name.removeprefix("jaxreplay."))(jaxreplay)


def public_callables():
    """Yields the names of the functions, the methods, and the classes that users construct."""
    for name in exported_names(jaxreplay):
        value = find(name)
        if inspect.isclass(value) and issubclass(value, Exception):
            continue
        if not any(each.startswith("_") for each in inspect.signature(value).parameters):
            yield name
        if inspect.isclass(value):
            for member, attribute in inspect.getmembers(value):
                is_method = inspect.isfunction(attribute) or inspect.ismethod(attribute)
                if is_method and not member.startswith("_"):
                    yield f"{name}.{member}"


# These functions must accept any keyword. `assert_in_place` passes keywords on to the user's
# function, and Flax's `replace` takes the names of a record's fields.
OPEN_ENDED = ("assert_in_place", ".replace")
CALLABLES = sorted(name for name in public_callables() if not name.endswith(OPEN_ENDED))


@pytest.mark.parametrize("name", CALLABLES)
def test_every_parameter_has_a_named_type(name):
    for parameter in inspect.signature(find(name)).parameters.values():
        if parameter.name != "self":
            # An annotation must be a string, so that `help` shows a type alias by its short name
            # instead of its full definition.
            annotation = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
            assert isinstance(annotation, str), parameter
            assert annotation != "Any", parameter


@pytest.mark.slow
def test_mypy_names_a_misspelt_option_of_every_function(tmp_path):
    def misspelt_call(name):
        parameters = inspect.signature(find(name)).parameters.values()
        required = [x for x in parameters if x.default is x.empty and x.kind != x.VAR_KEYWORD]
        given = [f"{x.name}=x" if x.kind == x.KEYWORD_ONLY else "x" for x in required]
        return f"{name}({', '.join([*given, 'misspelt=1'])})"

    right = [
        "buffer = jaxreplay.init(jaxreplay.Transition(0.0, 0, 1.0, False, False, 1.0), 8)",
        "buffer = jaxreplay.add(buffer, x, mask=[True], priority=0.5)",
        "batch: jaxreplay.Batch = jaxreplay.sample(buffer, x, (2, 3), n_step=3, gamma=0.9)",
        "items: jaxreplay.Items = jaxreplay.sample(jaxreplay.init_ring(0, 8), x, 4, beta=1)",
        "jaxreplay.compute_gae(batch.reward * batch.weight, [1], [2], [0], gamma=1, lam=0.5)",
    ]
    lines = [
        "import typing, jaxreplay.compat.flashbax",
        "x: typing.Any",
        *right,
        *map(misspelt_call, CALLABLES),
    ]
    (tmp_path / "user.py").write_text("\n".join(lines), "utf-8")
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    errors = re.findall(r"user\.py:(\d+): error: (.*)", report.stdout)
    named = {int(line) for line, text in errors if 'Unexpected keyword argument "misspelt"' in text}
    wrong = set(range(len(lines) - len(CALLABLES) + 1, len(lines) + 1))
    assert named == wrong == {int(line) for line, _ in errors}, report.stdout + report.stderr


def test_the_version_attribute_matches_the_installed_distribution():
    assert jaxreplay.__version__ == metadata.version("jaxreplay")
