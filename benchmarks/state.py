"""What writing one row of a state costs, in a small state and in a large one."""

from __future__ import annotations

import argparse
import statistics
import timeit

import numpy as np

import strida
from strida import expr as E

_ROW = 1024  # floats
_SIZES = {"64 KB": 1 << 16, "256 MB": 1 << 28}


def writer(size: int, device: str) -> strida.Model:
    table = E.parameter(np.zeros((size // (4 * _ROW), _ROW), "float32"), name="table")
    index, row = E.input("index", (), "int64"), E.input("row", (_ROW,))
    return strida.build({"old": table[index]}, {table: table.at[index].set(row)}, device=device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", default=["cpu"])
    feeds = {"index": np.array(5), "row": np.ones(_ROW, "float32")}
    for device in parser.parse_args().devices:
        models = {name: writer(size, device) for name, size in _SIZES.items()}
        turns = [[timeit.timeit(lambda m=m: m.run(feeds), number=200) for m in models.values()] for _ in range(9)]
        small, large = (statistics.median(times) / 200 * 1e6 for times in zip(*turns, strict=True))
        assert all(model.run(feeds)["old"].all() for model in models.values())
        print(f"{device}: {small:.1f} µs in 64 KB, {large:.1f} µs in 256 MB, {large / small:.2f}x")


if __name__ == "__main__":
    main()
