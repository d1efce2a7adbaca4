"""Settings shared by the tests and the docstring examples."""

import collections
import importlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxreplay

# Without this setting, the first test process would reserve most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# By default XLA splits each program into 32 pieces to compile them in parallel. The tests already
# keep every core busy, so splitting would only add work.
_FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"] * (jax.__version_info__ >= (0, 4, 33))
_FLAGS += ["--xla_force_host_platform_device_count=4", os.getenv("XLA_FLAGS", "")]
os.environ["XLA_FLAGS"] = " ".join(_FLAGS)
# Test processes and later runs share compiled programs. The cache's key includes the program and
# JAX's version, so an outdated entry is never used.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# The package must also work for users who turn off JAX's implicit rank and dtype promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


# Tests and docstring examples in folders with these names need optional dependencies.
_NEED_EXTRAS = ("envs", "datasets")
# The starts of warnings that Brax, MuJoCo and Minari's collector raise, which the tests ignore.
_THIRD_PARTY_WARNINGS = (
    "JAXopt is no longer maintained",
    "Brax System",
    "Accessing `",
    "Implicitly cleaning up",
    "np.append converted",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--optimized", action="store_true", help="compile with all optimizations")
    parser.addoption("--exchange", type=Path, help="a folder in which test runs share checkpoints")


def pytest_configure(config: pytest.Config) -> None:
    # Compiling takes most of the tests' time. On a CPU, this option skips LLVM's optimizations but
    # keeps XLA's, which are the ones that decide whether a buffer is copied.
    jax.config.update("jax_disable_most_optimizations", not config.getoption("optimized"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Adds markers to tests, according to their folder and their `*_cases` markers."""
    cases = collections.Counter[str]()
    for item in items:
        test = item.nodeid.partition("[")[0]
        position = cases[test]
        cases[test] += 1
        if (quick := item.get_closest_marker("quick_cases")) and position not in quick.args:
            item.add_marker("slow")
        for name in ("gate", "optimized"):
            if (chosen := item.get_closest_marker(f"{name}_cases")) and position in chosen.args:
                item.add_marker(name)
        if item.path.parent.name == "compilers":
            item.add_marker("compilers")
        if item.path.parent.name in _NEED_EXTRAS:
            item.add_marker("extras")
            for warning in _THIRD_PARTY_WARNINGS:
                item.add_marker(pytest.mark.filterwarnings(f"ignore:{warning}"))


@pytest.fixture(autouse=True, scope="module")
def _clear_compiled_programs(request: pytest.FixtureRequest) -> Iterator[None]:
    """Frees the compiled programs after each module, in a run that includes slow tests.

    Each compiled kernel uses memory mappings, and a long run could reach Linux's limit on those.
    """
    yield
    if any(item.get_closest_marker("slow") for item in request.session.items):
        jax.clear_caches()


@pytest.fixture(autouse=True)
def _other_libraries(request: pytest.FixtureRequest) -> Iterator[None]:
    """Sets up a test that uses third-party libraries.

    Minari's datasets go into the test's temporary folder. JAX's implicit promotion is allowed,
    because those libraries rely on it.
    """
    if not request.node.get_closest_marker("extras"):
        yield
        return
    folder = request.getfixturevalue("tmp_path") / "minari"
    request.getfixturevalue("monkeypatch").setenv("MINARI_DATASETS_PATH", str(folder))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(autouse=True)
def _docstring_imports(doctest_namespace: dict[str, object]) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, jrp=jaxreplay)


@pytest.fixture(autouse=True)
def _libraries_imported_early(request: pytest.FixtureRequest, _other_libraries: None) -> None:
    """Imports the modules that a docstring example uses, before the example runs.

    Brax prints a message on its first import. That output would make the first example that imports
    Brax fail.
    """
    if isinstance(request.node, pytest.DoctestItem):
        for example in request.node.dtest.examples:
            match example.source.split():
                case ["import", module, *_] | ["from", module, "import", *_]:
                    importlib.import_module(module)
