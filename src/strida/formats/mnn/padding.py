"""The padding of sliding windows, which convolutions and pools describe alike."""

from strida.errors import UnsupportedError
from strida.formats.mnn.records import Record

EXPLICIT, VALID, SAME = 0, 1, 2  # PadMode


def listed_pads(params: Record) -> list[int]:
    """Top, left, bottom and right."""
    pads: list[int] = params.pads.tolist()
    if len(pads) == 2:  # before and after, along the only axis of a sequence
        return [pads[0], 0, pads[1], 0]
    return pads or [params.padY, params.padX] * 2


def check_unpadded(params: Record) -> None:
    """MNN would count such amounts in the result's size or in the windows' places, but not in both."""
    if any(listed_pads(params)):
        raise UnsupportedError(f"the pads {listed_pads(params)} are not supported beside an automatic padding mode")
