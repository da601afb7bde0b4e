"""Labels photographs with ResNet-50, built from its published weights with `strida.expr`.

    python examples/label_photo.py cat.jpg
    python examples/label_photo.py --save resnet50    # writes resnet50/model.onnx and resnet50/labels.txt

Needs the `examples` extra. The first run downloads the weights (100 MB).
"""

import argparse
import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import strida
from strida import expr as E
from strida import vision

REPOSITORY = "microsoft/resnet-50"
BLOCKS_PER_STAGE = (3, 4, 6, 3)


def resnet(images: E.Expr) -> E.Expr:
    """The scores of the 1000 ImageNet classes, for normalised images of [batch, 3, height, width]."""
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))

    def convolve(x: E.Expr, name: str, stride: int = 1) -> E.Expr:
        kernel = weights[f"{name}.convolution.weight"]
        parts = ("running_mean", "running_var", "weight", "bias")
        mean, variance, scale, shift = (weights[f"{name}.normalization.{part}"] for part in parts)
        return E.batch_norm(
            E.conv(x, kernel, stride=stride, padding=kernel.shape[-1] // 2), mean, variance, scale, shift
        )

    x = E.max_pool(E.relu(convolve(images, "resnet.embedder.embedder", stride=2)), 3, stride=2, padding=1)
    for stage, blocks in enumerate(BLOCKS_PER_STAGE):
        for block in range(blocks):
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            stride = 2 if stage > 0 and block == 0 else 1
            y = E.relu(convolve(x, f"{name}.layer.0"))
            y = E.relu(convolve(y, f"{name}.layer.1", stride))
            shortcut = convolve(x, f"{name}.shortcut", stride) if block == 0 else x
            x = E.relu(convolve(y, f"{name}.layer.2") + shortcut)
    return x.mean(axis=(2, 3)) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]


def classifier() -> strida.Model:
    """One model that goes from photographs of any size to the chance of each class."""
    photos = E.input("photos", ("batch", "height", "width", 3), "uint8")
    square = vision.crop(vision.resize(photos, 256, "bicubic"), 224)
    images = vision.as_batch(vision.normalize(square, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)))
    return strida.build({"chances": E.softmax(resnet(images))})


def class_names() -> list[str]:
    names = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())["id2label"]
    return [names[str(index)] for index in range(len(names))]


def main() -> None:
    parser = argparse.ArgumentParser(description="Says what photographs show.")
    parser.add_argument("photos", nargs="*", type=Path)
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write model.onnx and labels.txt there")
    arguments = parser.parse_args()
    if not arguments.photos and not arguments.save:
        parser.error("give a photograph, or --save")

    model, labels = classifier(), class_names()
    if arguments.save:
        arguments.save.mkdir(parents=True, exist_ok=True)
        model.save(arguments.save / "model.onnx")
        (arguments.save / "labels.txt").write_text("\n".join(labels) + "\n", encoding="utf-8")
    for path in arguments.photos:
        (chances,) = model(vision.load_picture(path)[None])
        print(path)
        for index in chances.argsort()[::-1][:3]:
            print(f"{chances[index]:7.1%}  {labels[index]}")


if __name__ == "__main__":
    try:
        main()
    except strida.StridaError as error:
        raise SystemExit(error) from None
