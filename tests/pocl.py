"""PoCL parses 18,000 lines of declarations for every program, which would be half of the time that the tests take."""

import functools
import re
from pathlib import Path

from strida.backends.gpu.kernel import DIALECTS

_HEADER = Path("/usr/share/pocl/include/opencl-c.h")
_UNUSED = re.compile(r"(char|short|int|long|float|double|half)(2|3|4|8|16)\b|image|convert_|atomic_[fe]|_group_[rsb]")


@functools.cache
def quick(device):
    """Gives Debian's PoCL only the declarations of its scalar functions. Other devices stay as they are."""
    if "Portable Computing Language" in device.description and _HEADER.exists():
        text = re.sub(r"(?s)/\*.*?\*/", "", _HEADER.read_text()).replace("_OPENCL_H_", "_SCALAR_H_")
        kept = [line for line in text.splitlines() if line and not (line.endswith(");") and _UNUSED.search(line))]
        device.options += ["-D_OPENCL_H_", f"-I{_HEADER.parent}"]
        DIALECTS["opencl"].prelude = "\n".join([*kept, DIALECTS["opencl"].prelude])
    return device
