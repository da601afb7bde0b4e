"""Runs more seeds than the tests do, each in a process of its own so that a crash is reported with its seed.

python -m tests.properties FIRST END [FAMILY ...]

A family is a kind of random graph (views, arithmetic, layers, flow) or of damaged file (onnx, tflite, circle, mnn).
STRIDA_TEST_DEVICES lists the devices for the graphs.
"""

import os
import resource
import signal
import sys
import traceback

from tests.properties.damage import FORMATS, check_damage
from tests.properties.graphs import FAMILIES, check_graph

_GRAPH_SECONDS = 120
_DAMAGE_SECONDS, _DAMAGE_BYTES = 20, 4 << 30
_CHECKS = dict.fromkeys(FAMILIES, check_graph) | dict.fromkeys(FORMATS, check_damage)


def passes(family, seed):
    if (child := os.fork()) == 0:
        signal.alarm(_DAMAGE_SECONDS if family in FORMATS else _GRAPH_SECONDS)
        if family in FORMATS:
            resource.setrlimit(resource.RLIMIT_AS, (_DAMAGE_BYTES, _DAMAGE_BYTES))
        try:
            _CHECKS[family](family, seed)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            message = " ".join(str(error).split())[:300]
            print(
                f"{family} {seed}: {type(error).__name__} in {place.name}, line {place.lineno}: {message}", flush=True
            )
            os._exit(1)
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    if os.WIFSIGNALED(status):
        print(f"{family} {seed}: {signal.strsignal(os.WTERMSIG(status))}", flush=True)
    return status == 0


def main(first, end, *families):
    os.environ["STRIDA_CACHE_LIMIT"] = "0"
    families = families or _CHECKS
    for family in families:  # so that the children find everything imported and the runner compiled
        if family in FORMATS:
            check_damage(family, 0)
        else:
            check_graph(family, 0, ["cpu"])  # a GPU that was opened before a fork cannot be used after it
    results = []
    for seed in range(int(first), int(end)):
        results += [passes(family, seed) for family in families]
        if seed % 50 == 49 or seed == int(end) - 1:
            print(f"{sum(results)} of {len(results)} passed", flush=True)
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
