"""Finds objects in photographs with a YOLO model of version 8 or 11, as Ultralytics exports them to ONNX.

    python examples/detect_objects.py yolov8n.onnx street.jpg
    python examples/detect_objects.py yolov8n.onnx --save detector.onnx    # with its preparation and NMS

Needs the `vision` extra.
"""

import argparse
import ast
from pathlib import Path

import strida
from strida import expr as E
from strida import vision


def detector(network: strida.Model, open_side: int = 640) -> strida.Model:
    """One model that goes from a photograph of any size to its boxes, their scores and their classes."""
    size = [side if isinstance(side, int) else open_side for side in network.inputs[0].shape[2:]]
    photo = E.input("photo", ("height", "width", 3), "uint8")
    found = network(vision.as_batch(vision.normalize(vision.letterbox(photo, size))))[0].T  # [count, 4 + classes]
    boxes, scores, classes = vision.nms(found[:, :4], found[:, 4:], centred=True)
    return strida.build({"boxes": vision.unletterbox(boxes, photo, size), "scores": scores, "classes": classes})


def main() -> None:
    parser = argparse.ArgumentParser(description="Says where the objects in photographs are.")
    parser.add_argument("network", help="an ONNX file")
    parser.add_argument("photos", nargs="*", type=Path)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the whole pipeline as ONNX")
    arguments = parser.parse_intermixed_args()
    if not arguments.photos and not arguments.save:
        parser.error("give a photograph, or --save")

    network = strida.load(arguments.network)
    model, names = detector(network), ast.literal_eval(network.metadata.get("names", "{}"))
    if arguments.save:
        model.save(arguments.save)
    for path in arguments.photos:
        print(path)
        for box, score, number in zip(*model(vision.load_picture(path)), strict=True):
            left, top, right, bottom = box.round().astype(int)
            print(f"{score:7.1%}  {names.get(number, number)} from ({left}, {top}) to ({right}, {bottom})")


if __name__ == "__main__":
    try:
        main()
    except strida.StridaError as error:
        raise SystemExit(error) from None
