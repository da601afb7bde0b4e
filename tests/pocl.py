"""PoCL parses 18,000 lines of declarations for every program, which would be half of the time that the tests take."""

import functools
import re
from pathlib import Path

from strida.codegen.kernel.languages import DIALECTS

_HEADER = Path("/usr/share/pocl/include/opencl-c.h")
_USED = re.compile(r"\b(get_\w+_id|barrier|atomic_cmpxchg|v(load|store)_half(_rte)?|[a-z][a-z0-9]*)\([^()]*\);$")
_NOT_SCALAR = re.compile(r"(char|short|int|long|float|double|half)(2|3|4|8|16)\b")


@functools.cache
def quick(device):
    """Gives Debian's PoCL only the declarations of its scalar functions. Other devices stay as they are."""
    if "Portable Computing Language" in device.description and _HEADER.exists():
        text = re.sub(r"(?s)/\*.*?\*/", "", _HEADER.read_text()).replace("_OPENCL_H_", "_SCALAR_H_")
        kept = [line for line in text.splitlines() if line and not _is_unused(line)]
        device.options += ["-D_OPENCL_H_", f"-I{_HEADER.parent}"]
        DIALECTS["opencl"].prelude = "\n".join([*kept, DIALECTS["opencl"].prelude])
    return device


def _is_unused(line):
    is_declaration = "__ovld" in line and line.endswith(");") and line.count("(") == line.count(")")
    return is_declaration and (not _USED.search(line) or _NOT_SCALAR.search(line))
