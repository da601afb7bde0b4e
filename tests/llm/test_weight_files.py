"""The readers of GGUF and safetensors files against those formats' own packages, and on damaged files."""

import random
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from strida import ModelError, UnsupportedError
from strida.formats.weights import gguf as gguf_reader
from strida.formats.weights import safetensors
from strida.llm.checkpoint import open_checkpoint
from strida.ops.library.gguf import values_in
from tests.llm.checkpoint_support import MODELS, finish, logits

Type = gguf.GGMLQuantizationType
CODEBOOKS = [kind for kind in Type if kind.name.startswith(("IQ1", "IQ2", "IQ3"))]


def random_blocks(kind):
    return np.random.default_rng(kind).integers(0, 256, (2, 3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)


def test_gguf_metadata_and_every_type_of_tensor(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "x")
    writer.add_custom_alignment(64)
    values = {"words": ["", "naïve", "你好"], "numbers": [1, -2], "nested": [["a"], ["b", "c"]], "on": True, "x": 0.5}
    for key, value in values.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    kinds = set(Type) - {*CODEBOOKS, Type.Q8_1}  # the package's Q8_1 is 4 bytes larger than ggml's
    for kind in kinds:
        writer.add_tensor(kind.name, random_blocks(kind), raw_dtype=kind)
    metadata, tensors, _ = gguf_reader.read(finish(writer))
    assert dict(metadata) == values | {"general.architecture": "x", "general.alignment": 64}
    for kind in kinds:
        tensor, (count, size) = tensors[kind.name], gguf.GGML_QUANT_SIZES[kind]
        assert (tensor.shape, tensor.view().tobytes()) == ((2, 3, 2 * count), random_blocks(kind).tobytes())
        if count > 1:
            assert (tensor.format, values_in(tensor.format, size)) == (f"gguf:{kind.name.lower()}", count)


@pytest.mark.parametrize("kind", CODEBOOKS, ids=lambda kind: kind.name)
def test_formats_with_codebooks_are_refused_by_name(tmp_path, kind):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "x")
    writer.add_tensor("w", random_blocks(kind), raw_dtype=kind)
    with pytest.raises(UnsupportedError, match=kind.name):
        gguf_reader.read(finish(writer))


def test_safetensors_of_each_type(tmp_path):
    arrays = {
        np.dtype(kind).name: np.arange(6).reshape(2, 3).astype(kind) for kind in [*"?bBhilefd", ml_dtypes.bfloat16]
    }
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 2))}
    save_file(arrays, tmp_path / "m", {"format": "np"})
    tensors = safetensors.read(tmp_path / "m")
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(tensors[name].view(), array, strict=True)


@pytest.mark.parametrize("file", ["llama/model.gguf", "phi3/model.gguf", "phi3/model.safetensors", "phi3/config.json"])
def test_damage_is_a_clear_error_or_harmless(tmp_path, file):
    path = shutil.copytree((MODELS / file).parent, tmp_path / "m") / file.split("/")[1]
    source, whole, rng = path if path.suffix == ".gguf" else path.parent, path.read_bytes(), random.Random(0)
    for length in [0, 3, 8, 20, *rng.sample(range(len(whole) - 32), 40)]:
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError):
            open_checkpoint(source).weights()
    refused = 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.randrange(min(len(whole), 2000))] = rng.choice([0, 1, 255, *b'-09"', rng.randrange(256)])
        path.write_bytes(damaged)
        try:
            open_checkpoint(source).weights()
        except (ModelError, UnsupportedError):
            refused += 1
    assert refused > 100


def test_a_model_that_mixes_types_is_the_one_that_the_gguf_package_unpacks(tmp_path):
    names = iter(["Q6_K", "Q4_K", "Q4_K", "Q5_K", "IQ4_XS", "Q8_0", "Q4_0", "IQ4_NL", "Q2_K"])
    rng, packed = np.random.default_rng(0), {}
    layer = {"attn_q": 32, "attn_k": 16, "attn_v": 16, "ffn_gate": 256, "ffn_up": 256, "ffn_down": 256}
    shapes = {"token_embd": (24, 256)} | {f"blk.0.{name}": (rows, 256) for name, rows in layer.items()}
    for name, (rows, width) in (shapes | {"blk.0.attn_output": (256, 32), "output": (24, 256)}).items():
        count, size = gguf.GGML_QUANT_SIZES[kind := Type[next(names)]]
        blocks = rng.integers(0, 256, (rows, width // count * size), np.uint8)
        blocks[:, 1::2] %= 16 if count == 256 else 32  # which keeps each float16 scale small
        packed[name] = blocks, kind
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        kind = Type.BF16 if name == "output_norm" else Type.F16
        packed[name] = gguf.quantize(rng.uniform(0.5, 1.5, 256).astype("f4"), kind).view(np.uint8), kind
    unpacked = {name: (gguf.dequantize(*each), None) for name, each in packed.items()}
    settings = {"block_count": 1, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    settings |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 8}
    results = []
    for file, tensors in {"packed.gguf": packed, "floats.gguf": unpacked}.items():
        writer = gguf.GGUFWriter(tmp_path / file, "llama")
        writer.add_layer_norm_rms_eps(1e-6)
        for key, value in settings.items():
            writer.add_uint32(f"llama.{key}", value)
        for name, (data, kind) in tensors.items():
            writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
        results.append(logits(finish(writer)))
    assert results[1].std() > 0.1
    np.testing.assert_allclose(*results, atol=1e-4)
