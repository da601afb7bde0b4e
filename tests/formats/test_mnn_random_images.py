"""Operators over images and boxes, with random options and sizes, against MNN.

The choices keep clear of what the manual lists as differences.
"""

import numpy as np
import pytest

from tests.formats.test_mnn_oracle import SEEDS, Dice, check, const, from_ops, ints, op, written


def packed(dice, x, *ops, **feeds):
    """Runs from `p` to `q` in NC4HW4, with `x` and `y` channels first or last."""
    layout = dice.pick("NCHW", "NHWC") if x.ndim == 4 else "NCHW"
    x = np.ascontiguousarray(np.moveaxis(x, 1, -1)) if layout == "NHWC" else x
    pack = op("ConvertTensor", "x", "p", "TensorConvertInfo", dest="NC4HW4")
    unpack = op("ConvertTensor", "q", "y", "TensorConvertInfo", dest=layout)
    return written([pack, *ops, unpack], {"x": x, **feeds}, layout)


def image(dice, channels=None, least=1, rank=4):
    return dice.normal(dice.between(1, 2), channels or dice.between(1, 9), *dice.several(rank - 2, least, least + 7))


def window(dice, dilated=False):
    most = {"kernel": 3, "stride": 3} | ({"dilate": 2} if dilated else {})
    return {name + axis: dice.between(1, limit) for name, limit in most.items() for axis in "XY"}


def padding(dice, common, transposed):
    mode = dice.pick("CAFFE", "VALID", "SAME")
    if mode == "SAME":  # as in TensorFlow, it has strides or dilations
        strided = {f"stride{axis}": min(common[f"stride{axis}"], common[f"kernel{axis}"]) for axis in "XY"}
        strided |= {"dilateX": 1, "dilateY": 1}
        return {"padMode": mode} | (strided if transposed or dice.flip() else {"strideX": 1, "strideY": 1})
    pads = [dice.between(0, common[f"kernel{axis}"] - 1 if transposed else 2) for axis in "YXYX"]
    listed = dice.pick({"pads": pads}, {"padY": pads[0], "padX": pads[1]})
    return {"padMode": mode} | (listed if mode == "CAFFE" else {})


def convolution(dice, kind="Convolution"):
    depthwise, common = dice.flip(), window(dice, dilated=True)
    outputs = dice.between(1, 9)
    inputs = outputs if depthwise else dice.between(1, 9)
    common |= padding(dice, common, kind == "Deconvolution") | dice.pick({}, {"relu": True}, {"relu6": True})
    common |= {"inputCount": inputs, "outputCount": outputs, "group": outputs if depthwise else 1}
    if kind == "Deconvolution" and common["padMode"] == "CAFFE" and dice.flip():
        common["outPads"] = [dice.between(0, common[f"stride{axis}"] - 1) for axis in "YX"]
    count = outputs * (1 if depthwise else inputs) * common["kernelX"] * common["kernelY"]
    weights = {"weight": dice.normal(count).tolist(), "bias": dice.normal(outputs).tolist()}
    layer = op(kind + "Depthwise" * depthwise, "p", "q", "Convolution2D", common=common, **weights)
    return packed(dice, image(dice, inputs, least=5), layer)


def deconvolution(dice):
    return convolution(dice, "Deconvolution")


def unfolding(dice):
    common = window(dice) | {"pads": dice.several(2, 0, 2) * 2}
    x = image(dice, least=5)
    rows, columns = (
        (size + 2 * pad - common[f"kernel{axis}"]) // common[f"stride{axis}"] + 1
        for size, pad, axis in zip(x.shape[2:], common["pads"], "YX", strict=False)
    )
    blocks = dice.normal(len(x), x.shape[1] * common["kernelX"] * common["kernelY"], rows * columns)
    unfold = op("Im2Col", "x", "y", "Convolution2D", common=common)
    fold = op("Col2Im", "blocks size", "z", "Convolution2D", common=common)
    return written([unfold, const("size", ints(*x.shape[2:])), fold], {"x": x, "blocks": blocks})


def pooling(dice):
    params = window(dice)
    params |= {"type": dice.pick("MAXPOOL", "AVEPOOL"), "padType": dice.pick("CAFFE", "CAFFE", "VALID", "SAME")}
    params |= {"isGlobal": dice.between(0, 7) == 0, "ceilModel": dice.flip()}
    if params["padType"] == "CAFFE":
        kernel = [params["kernelY"], params["kernelX"]]
        top, left = (dice.between(0, size - 1) for size in kernel)
        params["ceilModel"] &= params["strideY"] <= kernel[0] - top and params["strideX"] <= kernel[1] - left
        params |= dice.pick({"padY": top, "padX": left}, {"pads": [top, left] * 2})
        params["countType"] = dice.pick("DEFAULT", "INCLUDE_PADDING", "EXCLUDE_PADDING")
    return packed(dice, image(dice, least=3), op("Pooling", "p", "q", "Pool", **params))


def pooling_with_positions(dice):
    params = window(dice)
    pool = op("Pooling", "p", "peaks q", "Pool", ceilModel=False, **params)
    return packed(dice, image(dice, least=3), pool)


def pooling_3d(dice):
    kernels, mode = dice.several(3, 1, 3), dice.pick("CAFFE", "CAFFE", "VALID", "SAME")
    pads = [dice.between(0, size - 1) if mode == "CAFFE" else 0 for size in kernels]
    params = {"kernels": kernels, "strides": dice.several(3, 1, 2), "pads": pads, "padType": mode}
    pool = op("Pooling3D", "p", "q", "Pool3D", type=dice.pick("MAXPOOL", "AVEPOOL"), **params)
    return packed(dice, image(dice, least=3, rank=5)[:1], pool)  # MNN mixes up a larger batch


def interp(dice):
    kind, x = dice.pick(1, 2, 4), image(dice)
    rules = ["AlignCorners", "HalfPixels", "PytorchHalfPixels", "Asymmetric"] + ["TensorflowHalfPixels"] * (kind == 1)
    flags = {"alignCorners": dice.flip(), "halfPixelCenters": dice.flip()}
    params = {"resizeType": kind} | dice.pick({"ctm": dice.pick(*rules)}, flags)
    sizes, factors = dice.several(2, 1, 14), [dice.pick(1, 1.25, 1.5, 2, 3) for _ in "hw"]
    target, listed = dice.pick(
        (None, {"outputHeight": sizes[0], "outputWidth": sizes[1]}),
        (None, {"heightScale": factors[0], "widthScale": factors[1]}),
        (ints(*sizes), {}),
        (ints(*x.shape[:2], *sizes), {}),
        (np.float32([1, 1, *factors]), {"alignCorners": False}),
    )
    constants = [] if target is None else [const("s", target)]
    return packed(dice, x, *constants, op("Interp", "p" + " s" * len(constants), "q", "Interp", **params | listed))


def nearest_pixels(dice):
    """Which pixel is nearest can hang on the last bit, at a few sizes."""
    rule = dice.pick("Asymmetric", "HalfPixels", "TensorflowHalfPixels", "AlignCorners")
    kind = 1 if rule == "TensorflowHalfPixels" else dice.pick(1, 4)
    height, width = (2 * size for size in dice.several(2, 20, 120))
    layer = op("Interp", "p", "q", "Interp", resizeType=kind, ctm=rule, outputHeight=height, outputWidth=width)
    return packed(dice, dice.normal(1, 1, *[2 * size for size in dice.several(2, 1, 60)]), layer)


def interp_on_any_axes(dice):
    rank = dice.between(3, 5)
    first = dice.between(max(0, rank - 3), min(rank - 1, 2))  # MNN resizes the last three at most
    factors = [1] * first + [dice.pick(1, 2, 4) for _ in range(first, rank)]
    x = dice.normal(*dice.several(rank, 2, 4))
    target = dice.pick(np.float32(factors), ints(*np.multiply(x.shape, factors)))
    layer = op("Interp", "x s", "y", "Interp", resizeType=1, ctm="Asymmetric")
    return written([const("s", target), layer], {"x": x}, "NC4HW4")


def resize(dice):
    factors = {f"{axis}Scale": dice.pick(0.5, 1.25, 1.5, 2) for axis in "xy"}
    return packed(dice, image(dice, least=2), op("Resize", "p", "q", "Resize", **factors))


def grid_sample(dice):
    x = image(dice, least=2, rank=dice.pick(4, 5))
    grid = dice.normal(len(x), *dice.several(x.ndim - 2, 1, 4), x.ndim - 2)
    params = {"mode": dice.pick("BILINEAR", "NEAREST"), "paddingMode": dice.pick("ZEROS", "CLAMP")}
    layer = op("GridSample", "p grid", "q", "GridSample", alignCorners=dice.flip(), **params)
    return packed(dice, x, const("grid", grid), layer)


def per_channel(dice):
    x = image(dice)
    factors, channels = dice.normal(x.shape[1]).tolist(), x.shape[1]
    response = {"localSize": dice.pick(1, 3, 5), "alpha": 0.7, "beta": dice.pick(0.5, 0.75), "bias": 2}
    layer = dice.pick(
        op("Scale", "p", "q", "Scale", channels=channels, scaleData=factors, biasData=factors[::-1]),
        op("PReLU", "p", "q", "PRelu", slopeCount=channels, slope=factors),
        op("Normalize", "p", "q", "Normalize", acrossSpatial=dice.between(0, 1), eps=0.1, scale=factors),
        op("LRN", "p", "q", "LRN", regionType=dice.between(0, 1), **response),
        op("Softmax", "p", "q", "Axis", axis=dice.between(-3, 3)),
    )
    return packed(dice, x, layer)


def packed_reshape(dice):
    x = image(dice)
    dims, order = dice.shuffled(x.shape), dice.pick("NCHW", "NHWC")
    dims[dice.between(0, 3)] = -1
    if dice.flip():
        return packed(dice, x, const("s", ints(*dims)), op("Reshape", "p s", "q", "Reshape", dimType=order))
    dims = dice.pick(dims, [0, -1], [0, 0, -1], [0, -1, 1, 0])
    return packed(dice, x, op("Reshape", "p", "q", "Reshape", dims=dims, dimType=order))


def depth_and_space(dice):
    block, mode = dice.between(1, 3), dice.pick("DCR", "CRD")
    kind = dice.pick("DepthToSpace", "SpaceToDepth")
    x = image(dice, dice.between(1, 3) * block**2)
    x = x if kind == "DepthToSpace" else dice.normal(*x.shape[:2], x.shape[2] * block, x.shape[3] * block)
    layer = op(kind, "x", "y", "DepthSpaceParam", blockSize=block, mode=mode)
    return dice.pick(written([layer], {"x": x}), written([layer], {"x": x.transpose(0, 2, 3, 1).copy()}, "NHWC"))


def crop(dice):
    x, axis = image(dice, 6, least=4), dice.between(1, 3)
    like = dice.normal(len(x), *[size - dice.between(2, 3) for size in x.shape[1:]])
    offsets = dice.several(dice.pick(1, 4 - axis), 0, 2)
    return written([op("Crop", "x like", "y", "Crop", axis=axis, offset=offsets)], {"x": x, "like": like}, "NC4HW4")


def corners(dice, count, scale=1.0):
    starts = dice.uniform(count, 2) * 0.7
    return np.concatenate([starts, starts + 0.05 + dice.uniform(count, 2) * 0.5], axis=1) * scale


def roi(dice):
    x, count, scale = image(dice, least=4), dice.between(1, 5), dice.pick(0.25, 0.5, 1)
    boxes, owners = corners(dice, count, 8 / scale), ints(*dice.several(count, 0, len(x) - 1))
    params = {"pooledHeight": dice.pick(1, 2, 4), "pooledWidth": dice.pick(1, 2, 4), "spatialScale": scale}
    params |= {"samplingRatio": dice.between(-1, 3), "aligned": dice.flip()}
    params["poolType"] = dice.pick("MAXPOOL", "AVEPOOL")
    if dice.between(0, 2) == 0:
        layer = op("ROIAlign", "p boxes owners", "q", "RoiParameters", **params)
        return packed(dice, x, const("boxes", boxes), const("owners", owners), layer)
    rows = np.float32(np.column_stack([owners, boxes])).reshape(dice.pick((count, 5), (count, 5, 1, 1)))
    layer = op(dice.pick("ROIAlign", "ROIPooling"), "p rows", "q", "RoiParameters", **params)
    return packed(dice, x, const("rows", rows), layer)


def crop_and_resize(dice):
    x, count = image(dice, least=2), dice.between(1, 4)
    params = {"method": dice.pick("BILINEAR", "NEAREST"), "extrapolationValue": 7}
    layer = op("CropAndResize", "x boxes owners size", "y", "CropAndResize", **params)
    boxes = corners(dice, count)[:, dice.pick([0, 1, 2, 3], [2, 1, 0, 3])].copy() - np.float32(0.1)
    feeds = {"x": x, "boxes": boxes, "owners": ints(*dice.several(count, 0, len(x) - 1))}
    return written([const("size", ints(*dice.several(2, 1, 5))), layer], feeds, "NHWC")


def suppression(dice):
    count = dice.between(1, 40)
    limits = [ints(dice.between(1, 50)), dice.uniform(1), dice.uniform(1) / 2][: dice.between(2, 3)]
    names, scores = ["most", "overlap", "floor"][: len(limits)], dice.uniform(count)
    scores[0] = 0.9
    layer = op("NonMaxSuppressionV2", " ".join(["boxes scores", *names]), "y")
    return written([*map(const, names, limits), layer], {"boxes": corners(dice, count), "scores": scores})


def priors(dice):
    sizes = dice.between(1, 2)
    params = {"minSizes": [8, 13][:sizes], "maxSizes": [14, 21][: sizes * dice.flip()], "offset": dice.pick(0, 0.5)}
    params |= {"aspectRatios": dice.shuffled([1, 2, 3, 0.5])[: dice.between(0, 4)], "variances": [0.1, 0.15, 0.2, 0.25]}
    params |= {"flip": dice.flip(), "clip": dice.flip()}
    for name in ("imageWidth", "imageHeight", "stepWidth", "stepHeight"):
        params[name] = dice.pick(0, dice.between(5, 40))
    feeds = {"x": image(dice)[:1], "picture": image(dice, 3, least=20)[:1]}
    return written([op("PriorBox", "x picture", "y", "PriorBox", **params)], feeds, "NC4HW4")


def detection_output(dice):
    count, classes = dice.between(8, 60), dice.between(2, 5)
    boxes = np.stack([corners(dice, count), 0.1 + dice.uniform(count, 4) / 5]).reshape(1, 2, -1, 1)
    feeds = {"offsets": dice.normal(1, count * 4, 1, 1), "scores": dice.uniform(1, count * classes, 1, 1)}
    feeds["priors"] = boxes
    if dice.flip():
        feeds |= {"objectness": dice.uniform(1, count * 2, 1, 1), "first": dice.normal(1, count * 4, 1, 1)}
    params = {"classCount": classes, "keepTopK": dice.between(1, 40), "objectnessScore": 0.2, "nmsTopK": 100}
    params |= {"nmsThresholdold": dice.pick(0.2, 0.45), "confidenceThreshold": dice.pick(0.01, 0.5)}
    return written([op("DetectionOutput", " ".join(feeds), "y", "DetectionOutput", **params)], feeds, "NC4HW4")


def detection_post_process(dice):
    count, classes = dice.between(30, 60), dice.between(1, 4)
    anchors = np.concatenate([dice.uniform(count, 2), 0.05 + dice.uniform(count, 2) / 8], axis=1)
    scores = dice.uniform(1, count, classes + dice.flip())
    feeds = {"offsets": dice.normal(1, count, dice.pick(4, 6)), "scores": scores, "anchors": anchors}
    # So few are asked for that all are found: MNN leaves the rest of its results unwritten.
    params = {"maxDetections": dice.between(1, 8), "maxClassesPerDetection": 1, "numClasses": classes}
    params |= {"nmsScoreThreshold": 0.1, "iouThreshold": dice.pick(0.1, 0.5), "centerSizeEncoding": [10, 9, 5, 4]}
    names = "boxes classes best count"
    layer = op("DetectionPostProcess", " ".join(feeds), names, "DetectionPostProcessParam", **params)
    return lambda folder: (from_ops(folder, [layer], feeds, "NHWC", outputName=names.split()), feeds)


def proposal(dice):
    ratios, scales = np.float32([0.5, 1, 2][: dice.between(1, 3)]), np.float32([1, 3][: dice.between(1, 2)])
    anchors, (height, width) = len(ratios) * len(scales), dice.several(2, 2, 6)
    feeds = {"scores": dice.uniform(1, 2 * anchors, height, width)}
    feeds["offsets"] = dice.normal(1, 4 * anchors, height, width) / 4
    feeds["info"] = np.float32([height * 16, width * 16, 1.5]).reshape(1, 3, 1, 1)
    params = {"featStride": 16, "baseSize": dice.pick(8, 16), "minSize": dice.pick(1, 6), "nmsThreshold": 0.5}
    params |= {"preNmsTopN": dice.pick(0, 10, 6000), "afterNmsTopN": dice.between(1, 20)}
    params |= {"ratios": const("", ratios)["main"], "scales": const("", scales)["main"]}
    return written([op("Proposal", " ".join(feeds), "y z", "Proposal", **params)], feeds, "NC4HW4")


FAMILIES = [convolution, deconvolution, unfolding, pooling, pooling_with_positions, pooling_3d, interp]
FAMILIES += [nearest_pixels, interp_on_any_axes, resize, grid_sample, per_channel, packed_reshape, depth_and_space]
FAMILIES += [crop, roi, crop_and_resize, suppression, priors, detection_output, detection_post_process, proposal]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, seed, tmp_path):
    # onnxruntime has no kernels for the newest versions of RoiAlign and MaxRoiPool.
    check(*family(Dice(seed))(tmp_path), also_converted=family is not roi)
