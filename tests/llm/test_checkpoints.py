"""Each family from both kinds of file against transformers' logits, and what must be refused."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants

from strida import InputError, ModelError, UnsupportedError
from strida.llm.checkpoint import open_checkpoint
from tests.llm.checkpoint_support import ABSENT, EXPECTED, MODELS, changed_folder, changed_gguf, logits
from tests.support import DEVICES

SOURCES = [*EXPECTED, *(f"{family}/model.gguf" for family in EXPECTED if family != "mistral")]


def assert_same_model(source, original):
    got, want = open_checkpoint(source), open_checkpoint(MODELS / original)
    assert got.architecture == want.architecture
    np.testing.assert_equal(*({name: tuple(x) for name, x in each.weights().items()} for each in (got, want)))


@pytest.mark.parametrize("source", SOURCES)
def test_a_family_gives_the_logits_of_transformers(source):
    np.testing.assert_allclose(logits(MODELS / source), EXPECTED[source.split("/")[0]], atol=3e-5)


@pytest.mark.parametrize("device", [device for device in DEVICES if device != "reference"])
@pytest.mark.parametrize("source", ["gemma2", "qwen3_moe/model.gguf"])
def test_a_family_compiles(source, device):
    np.testing.assert_allclose(logits(MODELS / source, device), EXPECTED[source.split("/")[0]], atol=1e-4)


def test_older_spellings_of_settings(tmp_path):
    def rope(family):
        return json.loads((MODELS / family / "config.json").read_text())["rope_parameters"]

    llama, phi3 = rope("llama"), rope("phi3")
    older = {
        "llama": {"rope_theta": llama.pop("rope_theta"), "rope_scaling": llama},
        "phi3": {"rope_scaling": {"type": "su"} | {key: phi3[key] for key in ("long_factor", "short_factor")}}
        | {"partial_rotary_factor": 0.5},
        "gemma2": {"hidden_act": "gelu", "layer_types": ABSENT, "tie_word_embeddings": ABSENT},
        "gemma3_text": {"rope_theta": 200, "rope_local_base_freq": 20, "layer_types": ABSENT}
        | {"rope_scaling": {"rope_type": "linear", "factor": 4}},
        "qwen3": {"sliding_window": 4, "layer_types": ABSENT, "rope_scaling": {"type": "dynamic", "factor": 2}},
    }
    for family, settings in older.items():
        assert_same_model(changed_folder(tmp_path / family, family, rope_parameters=ABSENT, **settings), family)


def test_windows_start_at_the_layer_that_qwen_names(tmp_path):
    settings = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "layer_types": ABSENT}
    layers = open_checkpoint(changed_folder(tmp_path, "qwen3", **settings)).architecture.layers
    assert [layer.window for layer in layers] == [None, 4]


def test_other_layouts_of_weights(tmp_path):
    def bare(tensors):
        return {name.removeprefix("transformer."): x for name, x in tensors.items()} | {"h.0.attn.bias": np.ones(3)}

    def twice(tensors):
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}

    def fused(tensors):
        for prefix in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            gate, up, down = (
                np.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(3)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
        return tensors

    def with_vision(tensors):
        return {f"language_model.{name}": x for name, x in tensors.items()} | {"vision_tower.x.weight": np.ones(3)}

    for family, change in {"gpt2": bare, "qwen2": twice, "qwen3_moe": fused}.items():
        assert_same_model(changed_folder(tmp_path / family, family, change), family)
    config = changed_folder(tmp_path / "gemma3", "gemma3_text", with_vision) / "config.json"
    config.write_text(json.dumps({"model_type": "gemma3", "text_config": json.loads(config.read_text())}))
    assert_same_model(config.parent, "gemma3_text")


@pytest.mark.parametrize("first_is_empty", [False, True])
def test_a_split_file_opens_by_any_part(tmp_path, first_is_empty):
    last = changed_gguf(tmp_path / "m.gguf", "llama", split_max_tensors=15, small_first_shard=first_is_empty)
    assert_same_model(last, "llama/model.gguf")
    first, second, *others = open_checkpoint(last).files
    assert len(others) == 1 + first_is_empty
    with pytest.raises(ModelError, match=r"is one of \d parts"):
        open_checkpoint(shutil.copy(first, tmp_path / "renamed.gguf"))
    second.unlink()
    with pytest.raises(ModelError, match=second.name):
        open_checkpoint(last)


@pytest.mark.parametrize("source", ["phi3", "phi3/model.gguf"])
def test_the_context_picks_longrope_factors_and_has_a_limit(source):
    short, long = (open_checkpoint(MODELS / source, context).architecture for context in (16, None))
    assert (short.context, long.context) == (16, 64)
    np.testing.assert_allclose(short.layers[0].rotary.frequencies, [1 / 1, 0.01 / 1.5])
    np.testing.assert_allclose(long.layers[0].rotary.frequencies, [1 / 2, 0.01 / 5])
    for context in 0, 65, "8":
        with pytest.raises(InputError, match="from 1 to 64"):
            open_checkpoint(MODELS / source, context)


def test_matrices_are_views_of_the_file():
    for source in "gpt2", "phi3", "phi3/model.gguf", "qwen3_moe/model.gguf":
        assert not any(weight.data.flags.writeable for weight in open_checkpoint(MODELS / source).weights().values())


@pytest.mark.parametrize(
    ("family", "settings", "error", "message"),
    [
        ("llama", {"model_type": "mamba"}, UnsupportedError, '"mamba".*llama, mistral'),
        ("llama", {"hidden_act": "relu2"}, UnsupportedError, "relu2"),
        ("llama", {"quantization_config": {"bits": 4}}, UnsupportedError, "quantization_config"),
        ("llama", {"sliding_window": 4}, UnsupportedError, "sliding_window"),
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, UnsupportedError, "spiral"),
        ("llama", {"rope_parameters": {"mrope_section": [1, 2]}}, UnsupportedError, "mrope_section"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, ModelError, "factor is missing"),
        ("llama", {"mlp_bias": False}, UnsupportedError, r"down_proj\.bias.* and 5 more"),
        ("llama", {"num_hidden_layers": 3}, ModelError, r"lacks.*layers\.2\.input_layernorm"),
        ("llama", {"intermediate_size": 13}, ModelError, r"gate_proj.weight\" is \[12, 16\].*\[13, 16\]"),
        ("llama", {"num_key_value_heads": 3}, ModelError, "divisor"),
        ("llama", {"hidden_size": "16"}, ModelError, "hidden_size is '16'"),
        ("qwen2", {"tie_word_embeddings": False}, ModelError, "lacks.*lm_head"),
        ("gemma2", {"layer_types": ["linear_attention"] * 2}, UnsupportedError, "linear_attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, UnsupportedError, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, UnsupportedError, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_folder_is_refused_by_name(tmp_path, family, settings, error, message):
    with pytest.raises(error, match=message):
        open_checkpoint(changed_folder(tmp_path, family, **settings)).weights()


@pytest.mark.parametrize(
    ("settings", "tensors", "error", "message"),
    [
        ({"general.architecture": "rwkv7"}, {}, UnsupportedError, "rwkv7"),
        ({"llama.expert_count": 8}, {}, UnsupportedError, "expert_count"),
        ({"llama.attention.causal": False}, {}, UnsupportedError, "attention.causal"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, "f4")}, UnsupportedError, "attn_sinks"),
        ({}, {"output_norm.weight": np.ones(16, "i4")}, UnsupportedError, "output_norm.weight.* int32"),
        ({}, {"blk.1.attn_k.weight": ABSENT}, ModelError, "lacks.*blk.1.attn_k"),
        ({}, {"rope_freqs.weight": np.ones(3, "f4")}, ModelError, "rope_freqs.*4 positive"),
    ],
)
def test_a_gguf_file_is_refused_by_name(tmp_path, settings, tensors, error, message):
    with pytest.raises(error, match=message):
        open_checkpoint(changed_gguf(tmp_path / "m.gguf", "llama", settings, tensors)).weights()


def test_sources_that_are_no_model(tmp_path):
    folder = changed_folder(tmp_path / "m", "qwen3")
    (folder / "model-00002-of-00002.safetensors").unlink()
    outside = changed_folder(tmp_path / "outside", "qwen3")
    (outside / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../m/model.safetensors"}}')
    for source, message in {
        tmp_path: "has no config.json",
        folder: "lacks model-00002",
        outside: "files in the same folder",
        folder / "config.json": "give its folder",
        "missing/model.gguf": "cannot read",
    }.items():
        with pytest.raises(ModelError, match=message):
            open_checkpoint(source)


def test_names_and_addresses_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "models--owner--repo"
    snapshot = changed_folder(repo / "snapshots" / ("a" * 40), "qwen3")
    changed_folder(snapshot / "other", "gpt2")
    part = changed_gguf(snapshot / "m.gguf", "llama", split_max_tensors=30).name
    (repo / "refs").mkdir()
    for ref in "main", "v1":
        (repo / "refs" / ref).write_text(snapshot.name)
    assert_same_model("owner/repo", "qwen3")
    assert_same_model("hf://owner/repo@v1/other", "gpt2")
    assert_same_model(f"owner/repo/{part}", "llama/model.gguf")
    with pytest.raises(ModelError, match="cannot fetch owner/absent"):
        open_checkpoint("owner/absent")
