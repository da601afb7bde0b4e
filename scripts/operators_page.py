"""Writes docs/operators.md from the tables in the code. Run it after adding an operator."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from onnx import defs

from strida.formats import tflite
from strida.formats.mnn.reader import SUPPORTED_OPERATORS
from strida.ir.graph import OWN_DOMAIN, Node
from strida.ops.functions import is_supported
from strida.ops.registry import tables

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

INTRODUCTION = """\
# Operators

<!-- Written by scripts/operators_page.py. -->

`strida inspect MODEL` lists a model's operators and marks those that are missing. The ONNX node tests that fail are
in [tests/onnx_node_failures.txt](../tests/onnx_node_failures.txt), with the reasons.

- **Compiled** operators become native code. One marked * runs on the host instead when it is given strings,
  sequences or another case that its compiled form does not cover.
- **Expanded** operators are replaced by the function that ONNX defines them as, and that is compiled.
- **Host steps** run in NumPy, between two stretches of native code. `model.last_run.host_steps` counts them.
"""


def listing(title: str, names: Iterable[str]) -> list[str]:
    names = sorted(names, key=lambda name: (name.lower(), name))
    text = f"**{title} ({len(names)}):** " + ", ".join(name.replace("*", r"\*") for name in names)
    return [textwrap.fill(text, 120, break_long_words=False) + "\n"] if names else []


def onnx_sections() -> list[str]:
    lowerings, host_steps = tables()
    kinds = ("Compiled", "Expanded", "Host steps", "Missing")
    domains: dict[str, dict[str, list[str]]] = defaultdict(lambda: {kind: [] for kind in kinds})
    versions = {(schema.domain, schema.name): schema.since_version for schema in defs.get_all_schemas()}
    for key in {*lowerings, *host_steps, *versions}:
        domain, name = key
        if key in lowerings:
            domains[domain]["Compiled"].append(name + "*" * (key in host_steps))
        elif key in host_steps:
            domains[domain]["Host steps"].append(name)
        else:
            expands = is_supported(Node(name, [], [], domain=domain, opset=versions[key]))
            domains[domain]["Expanded" if expands else "Missing"].append(name)
    parts = []
    for domain in sorted(domains.keys() - {OWN_DOMAIN}):
        parts.append(f"## ONNX{f', domain {domain}' if domain else ''}\n")
        parts += [text for kind in kinds for text in listing(kind, domains[domain][kind])]
    return parts


def mnn_section() -> list[str]:
    """A type that stands for many operations, such as UnaryOp, gets a list of its own."""
    families = ("BinaryOp", "UnaryOp")
    parts = listing("Translated", (name for name in SUPPORTED_OPERATORS if name.partition(".")[0] not in families))
    for family in families:
        prefix = f"{family}."
        parts += listing(family, (name.removeprefix(prefix) for name in SUPPORTED_OPERATORS if name.startswith(prefix)))
    return parts


def page() -> str:
    return "\n".join(
        [
            INTRODUCTION,
            *onnx_sections(),
            "## TFLite and Circle\n\nEach is translated into ONNX operators; see [TFLite and Circle](tflite.md).\n",
            *listing("Translated", tflite.OPERATORS),
            "## MNN\n\nEach is translated into ONNX operators; see [MNN](mnn.md).\n",
            *mnn_section(),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
