"""The manual is complete and its code runs, and the package works from its wheel."""

import functools
import os
import re
import runpy
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from types import ModuleType

import jax
import pytest
from packaging.version import Version

import jaxreplay
from jaxreplay.compat import flashbax
from tests.helpers import PLAIN, over, step
from tests.layouts import laid_out_for
from tests.scripts import stack
from tests.versions import HAS_SHARDS, needs_nnx, needs_shards

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
# The last section of these pages is "Recipes". Each recipe needs its own files or package, so it is
# run by its own test, in tests/datasets/test_recipes.py or tests/envs/test_recipes.py.
PAGES_WITH_RECIPES = ("datasets.md", "environments.md")
NEEDS_PLATFORM_AS_DEVICE = pytest.mark.skipif(
    jax.__version_info__ < (0, 4, 38), reason="this JAX's default_device takes no platform name"
)
NEEDS_NEW_ORBAX = pytest.mark.skipif(
    Version(metadata.version("orbax-checkpoint")) < Version("0.12"), reason="uses Orbax 0.12"
)
# A page that is not listed here is marked slow.
PAGE_MARKS = {
    "concepts.md": [],
    "architecture.md": [],
    "modules.md": [pytest.mark.extras, NEEDS_NEW_ORBAX, needs_nnx],
    "sharding.md": [pytest.mark.slow, needs_shards],
    "environments.md": [pytest.mark.extras],
    "datasets.md": [pytest.mark.extras],
}
# These sections need a newer Orbax. Each runs as its own test, after its page's
# introduction, so that the rest of the page is still checked on the oldest versions.
SECTION_MARKS = {"checkpoints.md": {"Inside your own checkpoint": NEEDS_NEW_ORBAX}}
EXTRAS = [
    "ale_py",
    "brax",
    "chex",
    "flashbax",
    "gymnasium",
    "gymnax",
    "h5py",
    "minari",
    "optax",
    "orbax",
    "tqdm",
]


def blocks_in(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def python_blocks(page):
    return blocks_in(page.read_text("utf-8"))


def code_by_section(text, heading="##"):
    """Returns the code before the first heading, and a dict from each heading to its code."""
    introduction, *sections = re.split(rf"^{heading} ", text, flags=re.MULTILINE)
    code = {section.partition("\n")[0]: "".join(blocks_in(section)) for section in sections}
    assert len(code) == len(sections), "Two sections have the same heading."
    return "".join(blocks_in(introduction)), code


def recipes(name):
    """Returns a dict from each recipe on a page to its code, preceded by the shared imports."""
    _, text = (DOCS / name).read_text("utf-8").split("\n## Recipes\n")
    assert "\n## " not in text, "Recipes must be the last section of the page."
    imports, sections = code_by_section(text, "###")
    return {title: imports + code for title, code in sections.items()}


def programs():
    """Yields a test case for each page that has code, and for each section in `SECTION_MARKS`."""
    for page in sorted(DOCS.glob("*.md")):
        if page.name == "api.md":  # its examples come from the docstrings, and run as doctests
            continue
        introduction, sections = code_by_section(page.read_text("utf-8"))
        marks = PAGE_MARKS.get(page.name, [pytest.mark.slow])
        if page.name in PAGES_WITH_RECIPES:
            del sections["Recipes"]
        sections.pop("Actor processes", None)  # a script of its own, which has a test below
        for title, mark in SECTION_MARKS.get(page.name, {}).items():
            code = introduction + sections.pop(title)
            yield pytest.param(page, code, marks=[*marks, mark], id=f"{page.name}: {title}")
        if code := introduction + "".join(sections.values()):
            yield pytest.param(page, code, marks=marks, id=page.name)


@pytest.mark.slow
@pytest.mark.gate
def test_the_quickstart_runs_from_the_wheel_without_extras(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "jaxreplay" / "py.typed").exists()

    quickstart = python_blocks(ROOT / "README.md")[0]
    hide_extras = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))"
    run = subprocess.run(
        [sys.executable, "-c", f"{hide_extras}\n{quickstart}\nprint(jrp.__file__)"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    *printed, location = run.stdout.splitlines()
    assert printed == re.findall(r"^print\(.*\)  # (.*)$", quickstart, re.MULTILINE)
    assert Path(location).is_relative_to(site)


@pytest.mark.parametrize(("page", "code"), list(programs()))
def test_a_page_prints_what_its_comments_say(page, code, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(compile(code, str(page), "exec"), {"__name__": "__main__"})
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


@NEEDS_PLATFORM_AS_DEVICE
def test_the_memory_page_gives_a_tpus_size_without_a_tpu(capsys):
    with jax.default_device("tpu"):
        exec(python_blocks(DOCS / "memory.md")[0], {})
    assert "7.108 GiB" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("actor_fails", [False, True])
def test_the_script_with_actor_processes_runs_and_ends(actor_fails, tmp_path):
    code = code_by_section((DOCS / "actors.md").read_text("utf-8"))[1]["Actor processes"]
    script = tmp_path / "train.py"
    script.write_text(code.replace("range(1_000_000)", "[0, None]") if actor_fails else code)
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    run = subprocess.run(
        [sys.executable, script], env=env, capture_output=True, text=True, timeout=120
    )
    if actor_fails:
        assert run.returncode == 1
        assert all(error in run.stderr for error in ("TypeError", "EOFError", "Closed"))
    else:
        assert (run.returncode, run.stdout) == (0, "True\n"), run.stderr
        assert "Traceback" not in run.stderr


def exported_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            yield from exported_names(value)
        else:
            yield f"{module.__name__}.{name}"
    if module is jaxreplay:  # the drop-in is public too, but jaxreplay does not import it
        names = [*flashbax.buffers.__all__, "install_as_flashbax", "vault.Vault"]
        yield from (f"{flashbax.__name__}.{name}" for name in names)


def test_the_reference_lists_each_exported_name_once_and_nothing_else():
    page = (DOCS / "api.md").read_text("utf-8")
    listed = re.findall(r"^### (?:class )?`(\S+)`$", page, re.MULTILINE)
    assert sorted(listed) == sorted(exported_names(jaxreplay))


def test_the_reference_matches_the_docstrings():
    generated = runpy.run_path(str(DOCS / "site/reference.py"))["render"]()
    # Comparing outside the assert keeps pytest from computing a slow diff of the whole page.
    is_current = (DOCS / "api.md").read_text("utf-8") == generated
    assert is_current, "docs/api.md is out of date. Run `make reference`."


def test_the_readme_links_to_every_page_and_to_no_other():
    linked = re.findall(r"\(docs/(\w+\.md)", (ROOT / "README.md").read_text("utf-8"))
    assert set(linked) == {page.name for page in DOCS.glob("*.md")}


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])  # MkDocs checks the other pages
def test_links_into_the_manual_name_a_heading_that_exists(name):
    links = re.findall(r"\((docs/\w+\.md)#?([\w-]*)\)", (ROOT / name).read_text("utf-8"))
    assert links
    for page, anchor in links:
        headings = re.findall(r"^##+ (.*)", (ROOT / page).read_text("utf-8"), re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)], page


def test_the_algorithms_page_names_every_example_and_no_other():
    named = re.findall(r"`(\w+\.py)`", (DOCS / "algorithms.md").read_text("utf-8"))
    assert set(named) == {example.name for example in ROOT.glob("examples/*.py")}


@pytest.mark.slow
def test_the_architecture_pages_sampler_and_view_work_on_tpu_sharded_and_vmapped_buffers():
    page = {}
    with jax.numpy_dtype_promotion("standard"):
        exec("\n".join(python_blocks(DOCS / "architecture.md")), page)

        def read(buffer):
            buffer = jaxreplay.extend(buffer, page["steps"])
            return page["previous_action"](buffer, page["draw_newest"](buffer).index)

        make = functools.partial(jaxreplay.init, step(0, 0), 4, num_envs=2)
        with laid_out_for("tpu"):
            tpu_buffer = make(frame_stack=jaxreplay.FrameStack(2), priority=PLAIN)
        assert read(tpu_buffer).tolist() == [10, 0]
        if HAS_SHARDS:
            assert read(make(device=over(2))).tolist() == [10, 0]
        assert jax.vmap(read)(stack([make()] * 2)).tolist() == [[10, 0]] * 2


@pytest.mark.slow
def test_the_cookbook_uses_only_public_names_and_prints_the_same_under_jit(capsys):
    code = "\n".join(python_blocks(DOCS / "algorithms.md"))
    assert not re.search(r"\._\w|from jaxreplay", code)
    code = re.sub(r"^def (?!filled|chunk_starts)", "@jitted\ndef ", code, flags=re.MULTILINE)

    def jitted(recipe):
        def call(*args, **options):
            count = 1 if args[1:] and callable(args[1]) else 2  # the arguments to trace
            return jax.jit(lambda *first: recipe(*first, *args[count:], **options))(*args[:count])

        return call

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(code, {"jitted": jitted})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert capsys.readouterr().out.splitlines() == promised
