"""Shows how the generated kernels of some models differ between two commits. A pure refactoring changes none.

    python scripts/diff_kernels.py HEAD~1 model.onnx other.tflite          # against the working tree
    python scripts/diff_kernels.py v1 --to v2 --device opencl model.onnx

It exits with 1 if any kernel differs.
"""

import argparse
import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIST_KERNELS = """
import json, sys, strida
from strida.tools.inspection import plan_of
steps = plan_of(strida.load(sys.argv[1], device=sys.argv[2]))
json.dump([(step.kernel, step.source) for step in steps], sys.stdout)
"""


def checked_out(commit, folder):
    """The `src` folder of a commit, or of the working tree."""
    if commit is None:
        return ROOT / "src"
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder, "src")


def kernels(source, model, device):
    """The name and text of each step's kernel, in order. A name is a kind and a digest of the text."""
    environment = os.environ | {"PYTHONPATH": str(source), "STRIDA_CACHE_LIMIT": "0"}
    command = [sys.executable, "-c", LIST_KERNELS, model, device]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def report(model, old, new, show_source):
    """Prints the steps that differ, and returns whether there were any."""
    matcher = difflib.SequenceMatcher(None, [name for name, _ in old], [name for name, _ in new], autojunk=False)
    changes = [(old[a:b], new[c:d]) for tag, a, b, c, d in matcher.get_opcodes() if tag != "equal"]
    print(f"{model}: {len(old)} steps before, {len(new)} after, {'they differ' if changes else 'the same'}")
    for sides in changes:
        texts = ["".join(text if show_source else f"{name}\n" for name, text in side).splitlines() for side in sides]
        print(*list(difflib.unified_diff(*texts, lineterm="", n=2))[2:], sep="\n")
    return bool(changes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--to", help="the other commit (default: the working tree)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--source", action="store_true", help="diff the kernels' code, not only their names")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        sources = checked_out(args.commit, first), checked_out(args.to, second)
        differ = [report(m, *(kernels(each, m, args.device) for each in sources), args.source) for m in args.models]
    sys.exit(any(differ))


if __name__ == "__main__":
    main()
