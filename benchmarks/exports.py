"""Exports the models that are published for PyTorch only. Usage: exports.py RECIPE TARGET"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers


def write(
    target: str, model: Any, forward: Callable[..., Any], inputs: dict[str, Any], outputs: Sequence[str], **options: Any
) -> None:
    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> Any:
            return forward(*tensors)

    names = {"input_names": list(inputs), "output_names": outputs}
    torch.onnx.export(
        Network().eval(), tuple(inputs.values()), target, dynamo=False, opset_version=17, **names, **options
    )


def classifier(target: str, model: Any) -> None:
    write(target, model, lambda x: model(x).logits, {"input": torch.zeros(1, 3, 224, 224)}, ["logits"])


def resnet50(target: str) -> None:
    classifier(target, transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"))


def vit_base(target: str) -> None:
    classifier(target, transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"))


def mobilenetv2(target: str) -> None:
    """With random weights. A few batches set the batch norms, so that activations keep an ordinary size."""
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config).train()
    for _ in range(3):
        model(torch.rand(4, 3, 224, 224) * 2 - 1)
    classifier(target, model)


def whisper_tiny_encoder(target: str) -> None:
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny", attn_implementation="eager").encoder
    write(target, encoder, lambda x: encoder(x)[0], {"input_features": torch.zeros(1, 80, 3000)}, ["last_hidden_state"])


def smollm2(target: str) -> None:
    """One step of decoding, with the keys and values of earlier steps as inputs and outputs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", attn_implementation="eager", dtype=torch.float32
    )
    slots = [f"{layer}.{part}" for layer in range(model.config.num_hidden_layers) for part in ("key", "value")]

    def forward(ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *earlier: torch.Tensor) -> Any:
        cache = transformers.DynamicCache(config=model.config)
        for number in range(0, len(earlier), 2):
            layer = cache.layers[number // 2]
            layer.lazy_initialization(*earlier[number : number + 2])
            layer.keys, layer.values = earlier[number : number + 2]
        hidden = (torch.arange(mask.shape[1]) > positions[..., None]) | (mask[:, None] == 0)
        bias = hidden[:, None].float() * -1e30
        logits = model(ids, attention_mask=bias, position_ids=positions, past_key_values=cache).logits
        return [logits] + [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    inputs = {"input_ids": torch.tensor([[1, 2]]), "attention_mask": torch.ones(1, 6).long()}
    inputs |= {"position_ids": torch.tensor([[4, 5]])} | {
        f"past_key_values.{s}": torch.rand(1, 3, 4, 64) for s in slots
    }
    axes = {name: {1: "seq"} for name in ("input_ids", "position_ids", "logits")} | {"attention_mask": {1: "total"}}
    axes |= {f"past_key_values.{s}": {2: "past"} for s in slots} | {f"present.{s}": {2: "total"} for s in slots}
    write(target, model, forward, inputs, ["logits", *(f"present.{s}" for s in slots)], dynamic_axes=axes)


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]](sys.argv[2])
