"""The arithmetic of sliding windows that the TFLite and MNN readers share."""

from collections.abc import Sequence


def spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    """How many elements a window reaches across, along each axis."""
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def split_evenly(totals: Sequence[int]) -> list[int]:
    """ONNX's `pads` for these totals over both ends of each axis. The odd element goes after."""
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]
