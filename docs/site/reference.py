"""Writes the API reference, docs/api.md, from the docstrings. Run it with `make reference`.

The output must not depend on the version of Python or JAX, because a test compares it with the
committed page on every supported version.
"""

import dataclasses
import inspect
import operator
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jaxreplay
import jaxreplay.compat.flashbax

PAGE = Path(__file__).parents[1] / "api.md"
WIDTH = 100

# The page's sections, and the names in each. Every exported name must appear once.
TOPICS = {
    "Creating a buffer": "init resize Transition Buffer FrameStack Prioritized Starts",
    "Writing": """add extend Staging Staged clear update_priorities update_rewards update_extras
        update_items finish_reads""",
    "Size and statistics": "size can_sample stats Stats",
    "Inspecting": "describe Description episodes Episodes plot",
    "Sampling a batch": "sample Batch sample_sequences Sequence ItemSequence sample_mixed",
    "Samplers": """draw draw_weighted draw_epoch num_batches validation_split Split shift future
        Draw Index""",
    "Views": "transitions sequences items peek Items locate Location priorities relabel Hindsight",
    "Rings and minibatches": "init_ring Ring push pop minibatches",
    "Pools": "init_pool Pool Reservoir LowestScore insert update_scores scores",
    "Returns": "compute_gae nstep_return discounted_return lambda_return retrace vtrace",
    "Normalization": "standardize Normalizer",
    "Checkpoints": "save load load_metadata upgrade",
    "Large buffers and actor threads": "host.Replay host.RateLimit host.Closed host.prefetch",
    "Environments": """envs.GymnasiumAdapter envs.AleAdapter envs.JaxAdapter envs.GymnaxAdapter
        envs.BraxAdapter envs.Step""",
    "Datasets": """datasets.from_arrays datasets.from_episodes datasets.from_minari
        datasets.from_vault datasets.to_minari datasets.Summary""",
    "The drop-in for flashbax": """compat.flashbax.make_flat_buffer compat.flashbax.make_item_buffer
        compat.flashbax.make_trajectory_buffer compat.flashbax.make_prioritised_flat_buffer
        compat.flashbax.make_prioritised_item_buffer
        compat.flashbax.make_prioritised_trajectory_buffer compat.flashbax.make_trajectory_queue
        compat.flashbax.make_mixer compat.flashbax.install_as_flashbax
        compat.flashbax.vault.Vault""",
    "Testing": "testing.assert_in_place",
}
# Users construct these records. The other records are only returned, so they show no signature.
CONSTRUCTED_RECORDS = {
    "Transition",
    "FrameStack",
    "Prioritized",
    "Starts",
    "Hindsight",
    "RateLimit",
    "Reservoir",
    "LowestScore",
}
# These methods have public names, but only jaxreplay itself calls them.
INTERNAL_METHODS = {"Staged.unpack", "Reservoir.choose_slots", "LowestScore.choose_slots"}

INTRODUCTION = """\
<!-- Do not edit this page. Edit the docstrings, and then run `make reference`. -->
<!-- fmt:off -->

# API reference

This page describes every public function and class. It is generated from the docstrings, so
`help(jrp.sample)` shows the same text. The examples assume `import jax`, `import jax.numpy as jnp`
and `import jaxreplay as jrp`. `jaxreplay.__version__` is the number of the installed release.
"""
TYPES = """\
The descriptions use these names for types:

| Type | Meaning |
|---|---|
| `PyTree` | Arrays or numbers, nested in any dicts, lists, tuples and registered classes |
| `ArrayLike`, `Leaf` | A JAX or NumPy array, a Python number, or nested lists of those |
| `ArrayOrNone` | An array, or None if the option that produces it was not given |
| `Scalar`, `Integer` | One real number, or one integer. It may be traced |
| `Key` | One PRNG key, from `jax.random.key` or `jax.random.PRNGKey` |
| `BatchSize` | An int, or a shape |
| `AxisName` | The name of an axis of `vmap` or `shard_map` |
| `Device` | A `jax.Device`, or a `NamedSharding` |
| `AnyStore` | A `Buffer`, a `Ring` or a `Pool`. The function returns the kind that you passed |
| `BufferOrRing`, `RingOrPool` | The same, for a function that takes only those two |
| `EvictionRule` | `Reservoir()` or `LowestScore()` |
| `ReplayLike` | A `host.Replay` |
| `AnyState`, `Like`, `Saved`, `Reads` | The type of an argument that its description explains |
| `NDArray` | A NumPy array |
| `Figure` | A `matplotlib.figure.Figure` |
| `Env` | An environment of the adapter's library |
| `Data` | A dict of columns, a DataFrame, an `.npz` or HDF5 file's path, or an SB3 buffer |
| `Report` | A function that takes a `Summary` |
"""

# A Google-style section: a title such as "Args:", and the indented lines under it.
SECTION = re.compile(r"^([A-Z]\w+):\n((?:\n* {4}.*\n)+)", re.MULTILINE)
LIST_SECTIONS = ("Args", "Attributes", "Raises")


def fenced(language: str, code: str) -> str:
    return f"```{language}\n{textwrap.dedent(code).strip()}\n```"


def escaped(text: str) -> str:
    """Escapes the characters outside `code` that Markdown would read as emphasis or HTML."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [part.replace("*", r"\*").replace("<", "&lt;") for part in parts[::2]]
    return "".join(parts)


def paragraphs(text: str) -> Iterator[str]:
    """Yields text as Markdown. Indented paragraphs, such as equations, become code blocks."""
    for paragraph in filter(None, text.strip("\n").split("\n\n")):
        if paragraph.startswith(">>>"):
            yield fenced("pycon", paragraph)
        elif paragraph.startswith("    "):
            yield fenced("text", paragraph)
        else:
            yield escaped(paragraph)


def bullets(text: str, types: Mapping[str, str]) -> str:
    """Returns the `name: description` entries of a section as a list, with each name's type."""
    lines = []
    for entry in re.split(r"\n(?=\S)", text.strip()):
        name, _, description = " ".join(entry.split()).partition(": ")
        annotation = types.get(name.lstrip("*"))
        label = f"`{name}` (`{annotation}`)" if annotation else f"`{name}`"
        lines.append(f"- {label}: {escaped(description)}")
    return "\n".join(lines)


def annotations(value: Any) -> dict[str, str]:
    """Returns the annotations of a function, or of a class's fields and constructor, as written."""
    owners = [value.__init__, *reversed(value.__mro__)] if inspect.isclass(value) else [value]
    written = {
        name: getattr(annotation, "__forward_arg__", annotation)  # a NamedTuple wraps its strings
        for owner in owners
        for name, annotation in getattr(owner, "__annotations__", {}).items()
    }
    # An annotation that Python has evaluated would print differently from version to version.
    return {name: text for name, text in written.items() if isinstance(text, str)}


def docstring(value: Any) -> Iterator[str]:
    """Yields a Google-style docstring as blocks of Markdown."""
    text, end = f"{inspect.getdoc(value) or ''}\n", 0
    for section in SECTION.finditer(text):
        yield from paragraphs(text[end : section.start()])
        title, body, end = section[1], textwrap.dedent(section[2]), section.end()
        yield f"**{title}**"
        if title in LIST_SECTIONS:
            yield bullets(body, annotations(value))
        else:
            yield from paragraphs(body)
    yield from paragraphs(text[end:])


def signature(name: str, value: Any) -> str:
    """Returns a code block with the parameters, their defaults and the return type."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    result = None if inspect.isclass(value) else annotations(value).get("return")
    lines = textwrap.wrap(
        f"{name}{inspect.Signature(parameters)}",
        WIDTH,
        subsequent_indent="    ",
        break_on_hyphens=False,
    )
    return fenced("python", "\n".join(lines) + (f" -> {result}" if result else ""))


def methods(cls: type) -> Iterator[tuple[str, Any]]:
    """Yields the public methods and properties that jaxreplay, and not Flax, gives a class."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("jaxreplay")]
    for name in dict.fromkeys(name for base in bases for name in vars(base)):
        if name.startswith("_") or f"{cls.__name__}.{name}" in INTERNAL_METHODS:
            continue
        member = getattr(cls, name)
        function = member.fget if isinstance(member, property) else member
        if inspect.isroutine(function) and str(function.__module__).startswith("jaxreplay"):
            yield name, member


def heading(path: str) -> str:
    """Returns a name's heading. The word "class" gives `Draw` and `draw` different anchors."""
    is_class = inspect.isclass(operator.attrgetter(path)(jaxreplay))
    return f"class `jaxreplay.{path}`" if is_class else f"`jaxreplay.{path}`"


def entry(path: str) -> Iterator[str]:
    """Yields the Markdown for one exported name, such as "init" or "envs.Step"."""
    value, name = operator.attrgetter(path)(jaxreplay), path.rpartition(".")[2]
    is_record = dataclasses.is_dataclass(value) or hasattr(value, "_fields")
    yield f"### {heading(path)}"
    if not is_record or name in CONSTRUCTED_RECORDS:
        yield signature(name, value)
    yield from docstring(value)
    if inspect.isclass(value):
        for method_name, method in methods(value):
            yield f"#### `{name}.{method_name}`"
            if not isinstance(method, property):
                yield signature(method_name, method)
            yield from docstring(method)


def link(text: str, title: str) -> str:
    anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
    return f"[{text}](#{anchor})"


def contents() -> str:
    rows = ["These are all the names:", "", "| Topic | Names |", "|---|---|"]
    for topic, paths in TOPICS.items():
        links = [link(f"`{path.rpartition('.')[2]}`", heading(path)) for path in paths.split()]
        rows.append(f"| {link(topic, topic)} | {', '.join(links)} |")
    return "\n".join(rows)


def first_names() -> str:
    """Returns the list of names in the package's docstring, with a link on each name."""
    text = (inspect.getdoc(jaxreplay) or "").partition("\n\n")[2]
    return re.sub(r"`(\w+)`", lambda name: link(name[0], heading(name[1])), text)


def render() -> str:
    """Returns the text of the whole page."""
    blocks = [INTRODUCTION.strip(), first_names(), contents(), TYPES.strip()]
    for topic, paths in TOPICS.items():
        blocks.append(f"## {topic}")
        for path in paths.split():
            blocks.extend(entry(path))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
