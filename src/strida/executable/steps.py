"""The steps of a program, for people to read."""

from __future__ import annotations

from typing import NamedTuple

from strida.ir.sizes import Shape, Size


class StepInfo(NamedTuple):
    kernel: str  # its kind, an underscore and a digest of its code
    shape: Shape
    origins: tuple[str, ...]  # the nodes that were fused into it
    flops: Size
    bytes_moved: Size
    source: str
    feeders: tuple[int, ...] = ()  # the steps of the same program that write what it reads, by position
    live_bytes: Size = 0  # of the intermediate results and outputs that exist while it runs
    device: str = "cpu"
