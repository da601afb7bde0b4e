"""Quantising on loading, with the gguf package as the decoder of the blocks and as the plain rounding to beat."""

import gguf
import numpy as np
import pytest

from strida import ModelError
from strida.llm.architecture import Weight
from strida.llm.quantization import quantized
from tests.llm.checkpoint_support import changed_folder, logits
from tests.support import random


def type_of(weight):
    return gguf.GGMLQuantizationType[weight.format.removeprefix("gguf:").upper()]


def decoded(weight):
    return gguf.dequantize(weight.data, type_of(weight)) if weight.format else weight.data


@pytest.mark.parametrize(("kind", "bits", "formats"), [("int8", 8.5, 1), ("int4", 5, 3)])
def test_the_bits_are_within_budget_and_beat_plain_rounding(kind, bits, formats):
    rows = {"embedding": 60, "0.value": 10, "0.up": 500}
    weights = {name: Weight(random(64, count, dtype=np.float16).T) for name, count in rows.items()}
    weights["0.up"].data[0] = 0
    result = quantized(weights, kind)
    assert 8 * sum(each.data.nbytes for each in result.values()) <= bits * 64 * sum(rows.values())
    assert len({each.format for each in result.values()}) == formats
    for name, weight in result.items():
        exact = weights[name].data.astype(np.float32, order="C")
        plain = gguf.dequantize(gguf.quantize(exact, type_of(weight)), type_of(weight))
        assert np.square(decoded(weight) - exact).mean() < 0.93 * np.square(plain - exact).mean()


def test_what_cannot_be_quantised():
    kept = {"norm": Weight(random(32)), "0.up": Weight(random(4, 48)), "0.router": Weight(random(4, 32))}
    kept["0.down"] = Weight(np.zeros((4, 32 * 34), np.uint8), "gguf:q8_0")
    assert all(weight is kept[name] for name, weight in quantized(kept, "int4").items())
    for bad in np.nan, np.inf, 1e9:
        with pytest.raises(ModelError, match=r"0\.up.*not finite"):
            quantized({"0.up": Weight(np.where(np.eye(32), np.float32(bad), 1))}, "int8")


def test_loading_quantises(tmp_path):
    def wider(tensors):
        return {name: 0.2 * random(*(32 if size == 16 else size for size in x.shape)) for name, x in tensors.items()}

    folder = changed_folder(tmp_path, "mistral", wider, hidden_size=32, head_dim=8, num_key_value_heads=1)
    exact = logits(folder)
    eight, four = (
        np.abs(logits(folder, weights=kind) - exact).max() / np.abs(exact).max() for kind in ("int8", "int4")
    )
    assert 0 < eight < 0.02 < four < 0.3
