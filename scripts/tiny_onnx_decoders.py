"""Writes tests/llm/exports/: tiny random models as each exporter writes them. Each needs an environment of its own.

python scripts/tiny_onnx_decoders.py optimum   # optimum-onnx 0.1 with transformers 4.57
python scripts/tiny_onnx_decoders.py merged    # optimum 1.23 with transformers 4.45
python scripts/tiny_onnx_decoders.py genai     # onnxruntime-genai 0.18 with transformers 5
"""

import functools
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import onnx
import torch
import transformers
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).parent.parent / "tests" / "llm" / "exports"
SMALL = {
    "vocab_size": 24, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16,
    "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
NARROW = SMALL | {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_attention_heads": 4}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LONG = {"type": "longrope", "rope_theta": 100.0, "long_factor": [3.0] * 8, "short_factor": [1.0] * 8}
PHI = SMALL | {"num_hidden_layers": 1, "original_max_position_embeddings": 16, "rope_parameters": LONG}
# Each has its family, its settings, and the precision that onnxruntime-genai is asked for.
MODELS = {
    "optimum": {"gemma2": (NARROW | WINDOWED | {"num_key_value_heads": 2, "attn_logit_softcapping": 0.2}, None)},
    "merged": {
        "gpt2": ({"vocab_size": 24, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}, None),
    },
    "genai": {
        "llama": (NARROW | {"num_key_value_heads": 2, "num_hidden_layers": 1}, "fp16"),  # MultiHeadAttention
        "phi3": (PHI, "int4"),
        "qwen3": (SMALL | {"num_hidden_layers": 1}, "int4"),
        "gpt_oss": (SMALL | WINDOWED | {"num_local_experts": 3, "num_experts_per_tok": 2}, "int4"),
    },
}


def optimum(source, target, legacy):
    if legacy:  # it predates the present layout of torch.onnx
        from torch.onnx import symbolic_opset14
        from torch.onnx._internal.torchscript_exporter import symbolic_opset14 as moved

        vars(symbolic_opset14).update(vars(moved) | vars(symbolic_opset14))
        torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    from optimum.exporters.onnx import main_export

    main_export(str(source), target, task="text-generation-with-past", do_validation=False, legacy=legacy)


def genai(source, target, precision):
    import onnxruntime_genai

    words = {"type": "WordLevel", "vocab": {f"w{token}": token for token in range(24)}, "unk_token": "w0"}
    (source / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": words, "added_tokens": []}))
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    builder = Path(onnxruntime_genai.__file__).parent / "models" / "builder.py"
    sys.path.insert(0, str(builder.parent))
    sys.argv = ["", "-i", str(source), "-o", str(target), "-p", precision, "-e", "cpu", "-c", str(source / "cache")]
    sys.argv += ["--extra_options", "hf_token=false"]
    runpy.run_path(str(builder), run_name="__main__")


def add_packed_experts(path):
    """The builder takes GPT-OSS's experts only in the 4-bit floats in which they were published."""
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors[name].shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    save_file(tensors, path, {"format": "pt"})


def shorten(path):
    """The names of nodes and the declared shapes of inner tensors are much of so small a file."""
    model = onnx.load(path, load_external_data=False)
    branches = [each.g for node in model.graph.node for each in node.attribute if each.HasField("g")]
    for graph in (model.graph, *branches):
        graph.ClearField("value_info")
        for node in graph.node:
            node.ClearField("name")
    onnx.save(model, path)


def main(exporter):
    for family, (settings, precision) in MODELS[exporter].items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for parameter in model.parameters():  # fresh norms and biases would hide their absence
            parameter += 0.3 * torch.randn_like(parameter)
        target = FOLDER / f"{exporter}_{family}"
        shutil.rmtree(target, ignore_errors=True)
        with tempfile.TemporaryDirectory() as source:
            model.save_pretrained(source)
            if family == "gpt_oss":
                add_packed_experts(Path(source) / "model.safetensors")
            if exporter == "genai":
                genai(Path(source), target, precision)
            else:
                optimum(source, target, exporter == "merged")
        for path in list(target.iterdir()):
            if path.name in ("model.onnx", "decoder_model_merged.onnx"):
                shorten(path)
            elif path.name not in ("config.json", "genai_config.json", "model.onnx.data"):
                path.unlink()


if __name__ == "__main__":
    main(sys.argv[1])
