"""Writes docs/operators.md from the tables in the code. Run it after adding an operator."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from onnx import defs
from onnxruntime.capi._pybind_state import get_all_operator_schema

from strida.formats import tflite
from strida.formats.mnn import schema as mnn_schema
from strida.formats.mnn.reader import SUPPORTED_OPERATORS
from strida.formats.tflite.schema import enum_names
from strida.ir.graph import GRADIENT, OWN_DOMAIN, TRAINING, Node
from strida.ops.functions import is_supported
from strida.ops.registry import tables

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")  # what onnxruntime has of them depends on the machine
LAYOUT_NOTE = (
    f"All of {' and '.join(LAYOUT_DOMAINS)} is missing. onnxruntime writes these domains only when it optimises a "
    "model for one machine, so load the original."
)

INTRODUCTION = """\
# Operators

<!-- Written by scripts/operators_page.py. -->

`strida inspect MODEL` lists a model's operators and marks those that are missing. The ONNX node tests that fail are
in [tests/onnx_node_failures.txt](../tests/onnx_node_failures.txt), with the reasons.

- **Compiled** operators become native code. One marked * runs on the host instead when it is given strings,
  sequences or another case that its compiled form does not cover.
- **Expanded** operators are replaced by the function that ONNX defines them as, and that is compiled.
- **Host steps** run in NumPy, between two stretches of native code. `model.last_run.host_steps` counts them.
- **Missing** ones are all the others in ONNX's, onnxruntime's, TFLite's, Circle's and MNN's own lists.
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
    versions = {(schema.domain, schema.name): schema.since_version for schema in get_all_operator_schema()} | versions
    for key in {*lowerings, *host_steps, *versions}:
        domain, name = key
        if key in lowerings or key == (TRAINING, GRADIENT):  # which the reader turns into Strida's own
            domains[domain]["Compiled"].append(name + "*" * (key in host_steps))
        elif key in host_steps:
            domains[domain]["Host steps"].append(name)
        else:
            expands = is_supported(Node(name, [], [], domain=domain, opset=versions[key]))
            domains[domain]["Expanded" if expands else "Missing"].append(name)
    parts = []
    for domain in sorted(domains.keys() - {OWN_DOMAIN, *LAYOUT_DOMAINS}):
        parts.append(f"## ONNX, domain {domain or 'ai.onnx'}\n")
        parts += [text for kind in kinds for text in listing(kind, domains[domain][kind])]
    parts.append(textwrap.fill(LAYOUT_NOTE, 120) + "\n")
    return parts


def members(prefix: str, names: Iterable[str]) -> set[str]:
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def tflite_section() -> list[str]:
    """Circle's schema has all of TFLite's builtins, and gives its own negative numbers."""
    builtins, known = enum_names("BuiltinOperator"), set(tflite.OPERATORS)
    circle = {name for number, name in builtins.items() if number < 0}
    plain = set(builtins.values()) - circle - {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
    return [
        *listing("Builtins", plain & known),
        *listing("Missing builtins", (name for name in plain - known if not name.startswith("STABLEHLO_"))),
        *listing("Missing builtins, after STABLEHLO_", members("STABLEHLO_", plain - known)),
        *listing("Circle's own", circle & known),
        *listing("Missing of Circle's own", circle - known),
        *listing("Custom", (name for name in known - plain - circle if not name.startswith("Flex"))),
        *listing("Flex", members("Flex", known)),
        "All other custom and Flex operators are missing.\n",
    ]


def mnn_section() -> list[str]:
    """A type that stands for many operations, such as UnaryOp, gets a list of its own."""
    families = {"BinaryOp": mnn_schema.BINARY_OPERATIONS, "UnaryOp": mnn_schema.UNARY_OPERATIONS}
    types = {name: name.partition(".")[0] for name in SUPPORTED_OPERATORS}
    parts = listing("Translated", (name for name, kind in types.items() if kind not in families))
    missing = set(mnn_schema.OP_TYPES.values()) - set(types.values())
    for family, operations in families.items():
        parts += listing(family, members(f"{family}.", SUPPORTED_OPERATORS))
        missing |= {f"{family}.{name}" for name in operations.values()} - SUPPORTED_OPERATORS
    return parts + listing("Missing", missing)


def page() -> str:
    return "\n".join(
        [
            INTRODUCTION,
            *onnx_sections(),
            "## TFLite and Circle\n\nEach is translated into ONNX operators; see [TFLite and Circle](tflite.md).\n",
            *tflite_section(),
            "## MNN\n\nEach is translated into ONNX operators; see [MNN](mnn.md).\n",
            *mnn_section(),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
