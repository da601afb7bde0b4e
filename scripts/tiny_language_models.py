"""Writes tests/llm/models/: a tiny random model of each family, and the logits that transformers gives for it.

transformers saves each folder, and llama.cpp's converter makes a GGUF file of it. Run, with transformers installed:

    python scripts/tiny_language_models.py PATH_TO_LLAMA_CPP
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

FOLDER = Path(__file__).parent.parent / "tests" / "llm" / "models"
TOKENS = np.random.default_rng(0).integers(0, 24, 20)
SMALL = {
    "vocab_size": 24, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "head_dim": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
STRETCHED = {"rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA = SMALL | {"head_dim": 6, "query_pre_attn_scalar": 6, "sliding_window": 5, "final_logit_softcapping": 3.0}
CONFIGS = {
    "llama": SMALL
    | {"head_dim": 8, "attention_bias": True, "mlp_bias": True}
    | {"rope_parameters": STRETCHED | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}},
    "mistral": SMALL | {"sliding_window": 5},
    "qwen2": SMALL
    | {"head_dim": 8, "tie_word_embeddings": True}
    | {"rope_parameters": STRETCHED | {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.25}},
    "qwen3": SMALL | {"head_dim": 6},
    "qwen3_moe": SMALL
    | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5},
    "gemma3_text": GEMMA
    | {"num_hidden_layers": 6, "intermediate_size": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_theta": 200.0, "rope_local_base_freq": 20.0},
    "phi3": SMALL
    | {"head_dim": 8, "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 9}
    | {"original_max_position_embeddings": 16, "partial_rotary_factor": 0.5}
    | {"rope_parameters": {"rope_type": "longrope", "long_factor": [2.0, 5.0], "short_factor": [1.0, 1.5]}},
    "gpt2": {"vocab_size": 24, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 64, "n_ctx": 64},
}
WITHOUT_GGUF = ("mistral",)  # its file is a Llama's, and the converter drops the window


def convert(folder):
    import gguf
    from conversion import get_model_class

    # The models have no tokenizer, but Gemma 3's converter counts its tokens.
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 24}, "added_tokens": []}))
    kind = get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    kind.set_vocab = lambda self: None
    kind(folder, gguf.LlamaFileType.MOSTLY_F16, folder / "model.gguf").write()
    (folder / "tokenizer.json").unlink()


def main(llama_cpp):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    shutil.rmtree(FOLDER, ignore_errors=True)
    logits = {}
    for name, settings in CONFIGS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        model.requires_grad_(False)
        for parameter in model.parameters():  # fresh norms and biases would hide their absence
            parameter.copy_((parameter + 0.3 * torch.randn_like(parameter)).bfloat16())
        logits[name] = model(torch.tensor(TOKENS[None])).logits[0].numpy()
        model.bfloat16().save_pretrained(FOLDER / name, max_shard_size="6KB" if name == "qwen3" else "1GB")
        (FOLDER / name / "generation_config.json").unlink()
        if name not in WITHOUT_GGUF:
            convert(FOLDER / name)
    np.savez(FOLDER / "logits.npz", tokens=TOKENS, **logits)


if __name__ == "__main__":
    main(sys.argv[1])
