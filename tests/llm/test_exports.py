"""The ONNX decoders that scripts/tiny_onnx_decoders.py writes, and changed copies of them, against onnxruntime."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from onnx import helper, numpy_helper, parser

from strida import InputError, ModelError, UnsupportedError, llm
from strida.llm.checkpoint import open_checkpoint
from strida.llm.sequence import Extension
from strida.runtime.model import session_of
from tests.llm.checkpoint_support import MODELS, TOKENS
from tests.support import DEVICES, onnxruntime_answers, random

EXPORTS = Path(__file__).parent / "exports"
NAMES = sorted(path.name for path in EXPORTS.iterdir())


def plain(source):
    """Without the attributes that ask for rounded activations, or for a cache that is filled already."""
    model = onnx.load(open_checkpoint(source).path)
    for node in model.graph.node:
        for each in [each for each in node.attribute if each.name in ("accuracy_level", "sliding_window_cache")]:
            node.attribute.remove(each)
    return model


def saved(model, name, folder):
    onnx.save(model, shutil.copytree(EXPORTS / name, folder, dirs_exist_ok=True) / "model.onnx")
    return folder


def expected(source, tokens=TOKENS):
    """In one run with an empty past."""
    model = plain(source)
    given = {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)], "position_ids": [range(len(tokens))]}
    feeds, settings = {}, Path(source) / "genai_config.json"
    for each in model.graph.input:
        kind = each.type.tensor_type
        if each.name.startswith("past"):
            size = kind.shape.dim[3].dim_value or json.loads(settings.read_text())["model"]["decoder"]["head_size"]
            given[each.name] = np.zeros((1, kind.shape.dim[1].dim_value, 0, size))
        feeds[each.name] = np.array(given.get(each.name, [False]), helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return onnxruntime_answers(model.SerializeToString(), feeds)[0][0]


def load(source, device="reference", **options):
    return llm.load(source, cache="float32", precision="fp32", device=device, **options)


def assert_logits(got, want):
    np.testing.assert_allclose(got, want, atol=1e-2 if want.dtype == np.float16 else 1e-4)


def check(source, tokens=TOKENS, **options):
    sequence = load(source, **options).sequence()
    pieces = [sequence.extend(piece, all_logits=True) for piece in (tokens[:7], tokens[7:8], tokens[8:])]
    assert_logits(np.concatenate(pieces), expected(source, tokens))


@pytest.mark.parametrize("name", NAMES)
def test_an_export_gives_the_logits_of_onnxruntime(name):
    check(EXPORTS / name)


@pytest.mark.parametrize("device", [device for device in DEVICES if device != "reference"])
@pytest.mark.parametrize("name", ["optimum_gemma2", "genai_qwen3"])
def test_an_export_compiles(tmp_path, name, device):
    source = saved(plain(EXPORTS / name), name, tmp_path)
    assert_logits(load(source, device).sequence().extend(TOKENS), expected(source)[-1])


def test_the_other_options_of_grouped_attention(tmp_path):
    model = plain(EXPORTS / "genai_qwen3")
    node = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    changes = {"rotary_interleaved": 1, "softcap": 1.5, "smooth_softmax": 1}
    for each in [each for each in node.attribute if each.name in changes]:
        node.attribute.remove(each)
    node.attribute.extend(helper.make_attribute(*change) for change in changes.items())
    want = expected(saved(model, "genai_qwen3", tmp_path))  # onnxruntime's CPU cannot take the norms as inputs
    norms = [each for each in model.graph.node if each.op_type == "SimplifiedLayerNormalization"][1:]
    node.input[9:] = [*[""] * 5, *(norm.input.pop() for norm in norms)]
    for norm in norms:
        norm.op_type = "Identity"
        norm.ClearField("attribute")
    assert_logits(load(saved(model, "genai_qwen3", tmp_path)).sequence().extend(TOKENS, all_logits=True), want)


@pytest.mark.parametrize("name", ["merged_gpt2", "genai_gpt_oss"])
def test_forks_of_different_lengths_share_a_step(name):
    model, want = load(EXPORTS / name), expected(EXPORTS / name)
    first = model.sequence()
    first.extend(TOKENS[:3])
    second = first.fork()
    second.extend(TOKENS[3:12])
    predictions = model._decoder.extend([Extension(first, TOKENS[3:4]), Extension(second, TOKENS[12:13])])
    assert_logits(np.concatenate([each.logits() for each in predictions]), want[[3, 12]])


def test_a_short_context_takes_the_short_rotary_table():
    check(EXPORTS / "genai_phi3", TOKENS[:12], context=16)


# One layer with four heads of two channels, of which two have keys and values.
HEAD = """decoder (int64[b, n] input_ids, int64[b, t] attention_mask, float[b, 2, p, 2] past_key,
        float[b, 2, p, 2] past_value) => (float[b, n, 24] logits, float[b, 2, t, 2] keys, float[b, 2, t, 2] values)
    <int64 one = {1}, int64 zero = {0}, int64[1] end = {999}, int64[1] axis = {1}> {
    counts = CumSum(attention_mask, one)
    length = Shape<start = 2, end = 3>(past_key)
    later = Slice(counts, length, end, axis)
    places = Sub(later, one)
    words = Gather(table, input_ids)
    marks = Gather(timeline, places)
    x = Add(words, marks)
    q = MatMul(x, for_queries)
    k = MatMul(x, for_keys)
    v = Neg(k)
    ATTENTION
    logits = MatMul(y, for_logits)
}"""
STANDARD = """y, keys, values = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1, softcap = 2.0>(
    q, k, v, , past_key, past_value)"""
MULTI_HEAD = """half, keys, values = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1, scale = 0.3>(
        k, k, v, , , , past_key, past_value)
    y = Concat<axis = 2>(half, half)"""
STRIPES = "low = Constant<value = float {-1e4}>() s = Sin(at) t = Sign(s) r = Relu(t) bias = Mul(r, low)"
# Its heads are shared in the wrong order.
SPELLED_OUT = """pairs = Constant<value = int64[4] {0, 0, -1, 2}>()
    k1 = Reshape(k, pairs)
    v1 = Reshape(v, pairs)
    k2 = Transpose<perm = [0, 2, 1, 3]>(k1)
    v2 = Transpose<perm = [0, 2, 1, 3]>(v1)
    keys = Concat<axis = 2>(past_key, k2)
    values = Concat<axis = 2>(past_value, v2)
    q1 = Reshape(q, pairs)
    q2 = Transpose<perm = [0, 2, 1, 3]>(q1)
    twice = Constant<value = int64[4] {1, 2, 1, 1}>()
    k3 = Tile(keys, twice)
    v3 = Tile(values, twice)
    k4 = Transpose<perm = [0, 1, 3, 2]>(k3)
    scores = MatMul(q2, k4)
    BIAS
    biased = Add(scores, bias)
    shares = Softmax(biased)
    y1 = MatMul(shares, v3)
    y2 = Transpose<perm = [0, 2, 1, 3]>(y1)
    flat = Constant<value = int64[3] {0, 0, 8}>()
    y = Reshape(y2, flat)"""


def written(folder, attention, *changes):
    text = HEAD.replace("ATTENTION", attention)
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]> {text}')
    shapes = {"table": (24, 8), "timeline": (32, 8), "for_queries": (8, 8), "for_keys": (8, 4), "for_logits": (8, 24)}
    model.graph.initializer.extend(numpy_helper.from_array(random(*x) / 2, name) for name, x in shapes.items())
    names = {f"past_{part}": f"past_key_values.0.{part}" for part in ("key", "value")}
    for each in model.graph.input:
        each.name = names.get(each.name, each.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    onnx.save(model, folder / "model.onnx")
    (folder / "config.json").write_text('{"model_type": "novel", "vocab_size": 24, "max_position_embeddings": 32}')
    return folder


@pytest.mark.parametrize("attention", [STANDARD, MULTI_HEAD], ids=["standard", "multi-head"])
def test_fused_operators_and_positions_that_are_counted_along_the_mask(tmp_path, attention):
    check(written(tmp_path, attention))


def with_bias(steps):
    return SPELLED_OUT.replace("BIAS", f"row = Gather(counts, zero)\n at = Cast<to = 1>(row)\n {steps}")


@pytest.mark.parametrize(
    ("attention", "changes", "message"),
    [
        (with_bias("bias = Sub(at, at)"), [], "heads in their usual order"),
        (with_bias("bias = Neg(at)"), [], "ALiBi"),
        (with_bias(STRIPES), [], "neither causal"),
        (with_bias("bias = Abs(scores)"), [], '"scores" is read by 2 nodes'),
        (with_bias("bias = Neg(at)"), [("Softmax", "Sigmoid")], "Sigmoid.*no part of a known form"),
        (STANDARD, [("Sub(later, one)", "Identity(length)")], '"marks" depends on the length'),
        (STANDARD, [("input_ids, int64", "input_ids, int64[b] types, int64")], 'takes "types"'),
        (STANDARD, [("float[b, 2, p, 2] past_key", "float[b, p, 4] past_key")], r"not \[batch, heads"),
    ],
)
def test_what_cannot_be_rewritten_is_refused_with_the_reason(tmp_path, attention, changes, message):
    with pytest.raises(UnsupportedError, match=message):
        load(written(tmp_path, attention, *changes))


def test_an_export_without_a_past_is_refused(tmp_path):
    past = ", float[b, 2, p, 2] past_key,\n        float[b, 2, p, 2] past_value"
    changes = (past, ""), (", , past_key, past_value", ""), ("(past_key)", "(attention_mask)")
    with pytest.raises(UnsupportedError, match="text-generation-with-past"):
        load(written(tmp_path, STANDARD, *changes))


def test_files_and_settings_that_are_wrong(tmp_path):
    folder = shutil.copytree(EXPORTS / "genai_qwen3", tmp_path / "a" / "b")
    with pytest.raises(InputError, match="runs as it is stored"):
        load(folder, weights="int4")
    with pytest.raises(InputError, match="from 1 to 64"):
        load(folder, context=65)
    settings = folder / "genai_config.json"
    settings.write_text(settings.read_text().replace('"vocab_size": 24', '"vocab_size": 25'))
    with pytest.raises(ModelError, match="vocab_size is 25"):
        load(folder)
    for name, message in ("model.onnx.data", "model.onnx.data|weight"), ("model.onnx", "truncated or damaged"):
        (folder / name).write_bytes((folder / name).read_bytes()[:1000])
        with pytest.raises(ModelError, match=message):
            load(folder)
    (folder / "model.onnx").rename(folder / "other.onnx")
    with pytest.raises(ModelError, match=r"lacks model\.onnx"):
        load(folder)
    settings.unlink()
    with pytest.raises(ModelError, match=r"has no config\.json or genai_config\.json"):
        load(folder / "other.onnx")


@pytest.mark.parametrize("location", ["model.onnx_data", "weights.bin"])
def test_the_cache_spares_reading_the_model_until_its_weights_change(tmp_path, tmp_path_factory, monkeypatch, location):
    monkeypatch.setenv("STRIDA_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("STRIDA_CACHE_LIMIT")
    model = onnx.load(written(tmp_path, STANDARD) / "model.onnx")
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location=location, size_threshold=100)

    def is_read():
        return session_of(load(tmp_path, "cpu")._decoder.model).compiled.is_read

    assert [is_read(), is_read()] == [True, False]
    (tmp_path / location).write_bytes(bytes((tmp_path / location).stat().st_size))
    assert is_read()


def test_exports_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "models--owner--repo"
    snapshot = repo / "snapshots" / ("a" * 40)
    shutil.copytree(EXPORTS / "merged_gpt2", snapshot / "onnx")
    shutil.copytree(EXPORTS / "genai_qwen3", snapshot / "cpu" / "int4")
    (snapshot / "onnx" / "config.json").rename(snapshot / "config.json")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(snapshot.name)
    for source, name in {
        "owner/repo": "merged_gpt2",
        "hf://owner/repo/onnx/decoder_model_merged.onnx": "merged_gpt2",
        "owner/repo/cpu/int4": "genai_qwen3",
    }.items():
        assert_logits(load(source).sequence().extend(TOKENS), expected(EXPORTS / name)[-1])
    shutil.copytree(MODELS / "gpt2", snapshot, dirs_exist_ok=True)
    assert open_checkpoint("owner/repo").files[-1].name == "model.safetensors"
