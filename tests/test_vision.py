import numpy as np
import pytest
from PIL import Image

import strida
from strida import expr as E
from strida import vision
from tests.support import DEVICES, assert_same, onnxruntime_answers, parse


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, dtype=np.uint8)


def prepared(steps, shape=("height", "width", 3)):
    """`steps` on each device, as models that take pictures of any size."""
    result = steps(E.input("picture", shape, "uint8"))
    return [strida.build({"result": result}, device=device, threads=1) for device in DEVICES]


def by_pillow(picture, method, *args, **options):
    """Works on float planes, which Pillow does not round."""
    planes = [Image.fromarray(plane.astype(np.float32)) for plane in picture.transpose(2, 0, 1)]
    return np.dstack([getattr(plane, method)(*args, **options) for plane in planes])


def reloaded(folder, picture, name="picture.png", **options):
    picture.save(folder / name, **options)
    return vision.load_picture(folder / name)


@pytest.mark.parametrize("mode", ["RGB", "L", "1", "P", "CMYK"])
def test_every_mode_loads_as_rgb(tmp_path, mode):
    picture = Image.fromarray(noise(5, 7, 3)).convert(mode)
    assert_same(reloaded(tmp_path, picture, "picture.tiff"), picture.convert("RGB"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("deep.png", np.uint16([[0, 100 * 257, 65535]])),
        ("deep.pgm", np.uint16([[0, 100 * 257, 65535]])),
        ("float.tiff", np.float32([[0, 100 / 255, 1]])),
    ],
)
def test_deep_grey_is_scaled(tmp_path, name, values):
    assert reloaded(tmp_path, Image.fromarray(values), name).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


def test_what_is_transparent_lies_on_white(tmp_path):
    rgba = Image.fromarray(np.uint8([[[9, 8, 7, 255], [9, 8, 7, 0], [0, 0, 0, 128]]]))
    assert reloaded(tmp_path, rgba).tolist() == [[[9, 8, 7], [255] * 3, [127] * 3]]
    palette = Image.fromarray(np.uint8([[0, 1]]))
    palette.putpalette([1, 2, 3, 4, 5, 6])
    assert reloaded(tmp_path, palette, transparency=1).tolist() == [[[1, 2, 3], [255] * 3]]


def test_exif_turns_the_picture_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    assert_same(reloaded(tmp_path, Image.fromarray(noise(4, 6, 3)), exif=exif), np.rot90(noise(4, 6, 3), -1))


def test_a_file_that_is_no_picture_is_named(tmp_path):
    Image.fromarray(noise(40, 40, 3)).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:900])
    (tmp_path / "text.jpg").write_text("hello")
    for name in ("cut.png", "text.jpg", "missing.png"):
        with pytest.raises(strida.InputError, match=name):
            vision.load_picture(tmp_path / name)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_resize_matches_pillow(mode):
    for model in prepared(lambda x: vision.resize(x, (9, 13), mode)):
        for picture in (noise(31, 47, 3), noise(5, 7, 3), noise(1, 1, 3)):
            wanted = by_pillow(picture, "resize", (13, 9), Image.Resampling[mode.upper()])
            assert_same(model(picture), wanted.clip(0, 255), atol=5e-3)
    picture = noise(31, 47, 3)
    assert_same(onnxruntime_answers(model.to_bytes(), {"picture": picture})[0], model(picture), atol=5e-3)


def test_the_usual_preparation_takes_any_size_and_saves():
    mean, std = np.float32([0.5, 0.4, 0.3]), np.float32([0.2, 0.3, 0.4])
    models = prepared(lambda x: vision.as_batch(vision.normalize(vision.crop(vision.resize(x, 12), 8), mean, std)))
    for shape, size in [((30, 45, 3), (18, 12)), ((33, 49, 3), (17, 12)), ((50, 24, 3), (12, 25))]:
        left, top = ((side - 8) // 2 for side in size)
        square = by_pillow(noise(*shape), "resize", size, Image.Resampling.BILINEAR)[top : top + 8, left : left + 8]
        wanted = ((square / 255 - mean) / std).transpose(2, 0, 1)[None]
        assert_same(onnxruntime_answers(models[0].to_bytes(), {"picture": noise(*shape)})[0], wanted, atol=1e-4)
        for model in models:
            assert_same(model(noise(*shape)), wanted, atol=1e-4)
            assert model.last_run.host_steps == 0 or model is not models[0]


def test_crop_is_black_outside_the_picture():
    for model in prepared(lambda x: vision.crop(x, (6, 5), corner=(-2, 3)), ("n", "height", "width", 3)):
        for pictures in (noise(2, 9, 9, 3), noise(1, 3, 4, 3)):
            assert_same(model(pictures), [np.array(Image.fromarray(x).crop((3, -2, 8, 4))) for x in pictures])


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_warp_matches_pillow(mode):
    matrix = np.float32([[0.913, 0.371, -2.131], [-0.417, 1.103, 3.077]])
    for model in prepared(lambda x: vision.warp_affine(x, E.input("matrix", (2, 3)), (14, 17), mode, fill=7)):
        for picture in (noise(15, 12, 3), noise(6, 20, 3)):
            how = Image.Transform.AFFINE, matrix.ravel().tolist(), Image.Resampling[mode.upper()]
            assert_same(model(picture, matrix), by_pillow(picture, "transform", (17, 14), *how, fillcolor=7), atol=5e-3)
        assert (model(picture, matrix * np.nan) == 7).all()


def test_colour_conversions():
    rgb = noise(4, 5, 3)
    bgra = vision.convert_color(rgb, "RGB", "BGRA").numpy()
    assert_same(bgra, np.dstack([rgb[..., ::-1], np.full((4, 5), 255)]).astype(np.float32))
    grey = vision.convert_color(bgra, "BGRA", "GRAY").numpy()
    assert_same(grey[..., 0], Image.fromarray(rgb).convert("F"))
    assert_same(vision.convert_color(grey, "GRAY", "RGB").numpy(), grey.repeat(3, -1))


@pytest.mark.parametrize(("source", "order"), [("NV21", [1, 0]), ("NV12", [0, 1])])
def test_camera_frames_match_pillow(source, order):
    for model in prepared(lambda x: vision.convert_color(x, source, "RGB"), ("rows", "width")):
        for height, width in [(4, 6), (10, 18)]:
            frame = noise(height * 3 // 2, width)
            chroma = frame[height:].reshape(height // 2, -1, 2)[..., order].repeat(2, 0).repeat(2, 1)
            wanted = Image.frombytes("YCbCr", (width, height), np.dstack([frame[:height], chroma]).tobytes())
            assert_same(model(frame), np.float32(wanted.convert("RGB")), atol=1.5)  # Pillow truncates to integers


def test_video_range_runs_from_16_to_235():
    frame = np.uint8([[16, 235], [0, 255], [128, 128]])
    rgb = vision.convert_color(frame, "NV21", "RGB", video_range=True).numpy()
    assert_same(rgb, np.float32([[[0] * 3, [255] * 3]] * 2), atol=1e-3)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: vision.resize(noise(4, 4), 2),
        lambda: vision.resize(noise(4, 4, 3), 2, "lanczos"),
        lambda: vision.crop(noise(4, 4, 3), (1, 2, 3)),
        lambda: vision.warp_affine(noise(4, 4, 3), np.eye(3), 4),
        lambda: vision.convert_color(noise(4, 4, 3), "RGBA", "RGB"),
        lambda: vision.convert_color(noise(4, 4), "NV21", "RGB"),
        lambda: vision.normalize(noise(4, 4, 3), std=0),
        lambda: vision.normalize(noise(4, 4, 3), mean=(1, 2)),
    ],
)
def test_mistakes_are_refused(mistake):
    with pytest.raises(strida.ModelError):
        mistake()


@pytest.mark.parametrize(("height", "width"), [(48, 64), (100, 37), (9, 11), (33, 200)])
def test_letterbox_is_a_plain_resize_between_margins(height, width):
    picture, scale = noise(height, width, 3), min(48 / height, 64 / width)
    rows, columns = round(height * scale), round(width * scale)
    text = 'g (float[1, 3, h, w] x) => (y) { y = Resize<mode = "linear">(x, "", "", sizes) }'
    feeds = {"x": picture.transpose(2, 0, 1)[None].astype("f")}
    (resized,) = onnxruntime_answers(parse(text, sizes=[1, 3, rows, columns]), feeds)
    want, top, left = np.full((48, 64, 3), 114, "f"), (48 - rows) // 2, (64 - columns) // 2
    want[top : top + rows, left : left + columns] = resized[0].transpose(1, 2, 0)
    for model in prepared(lambda x: vision.letterbox(x, (48, 64))):
        assert_same(model(picture), want, atol=0.02)
    boxes = np.float32([[left, top, left + columns / 2, top + rows / 4], [-5, -5, 70, 70]])
    for model in prepared(lambda x: vision.unletterbox(boxes, x, (48, 64))):
        assert_same(model(picture), np.float32([[0, 0, width / 2, height / 4], [0, 0, width, height]]))


def survivors(boxes, scores, threshold, iou):
    def overlap(a, b):
        shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
        return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)

    kept, classes = [], scores.argmax(1)
    for i in np.argsort(-scores.max(1)):
        if scores[i].max() > threshold and all(
            classes[i] != classes[j] or overlap(boxes[i], boxes[j]) <= iou for j in kept
        ):
            kept.append(i)
    return kept


@pytest.mark.parametrize(("threshold", "limit"), [(0.6, 300), (0.6, 5), (1.0, 300)])
@pytest.mark.parametrize("centred", [False, True])
def test_nms_keeps_the_best_of_each_class(threshold, limit, centred):
    rng = np.random.default_rng(1)
    given, scores = (rng.random((90, 4), "f") + np.float32([-0.5, -0.5, 0.3, 0.3])) * 50, rng.random((90, 3), "f")
    corners = np.hstack([given[:, :2] - given[:, 2:] / 2, given[:, :2] + given[:, 2:] / 2])
    kept = survivors(corners, scores, threshold, 0.45)[:limit]
    inputs = E.input("boxes", ("n", 4)), E.input("scores", ("n", 3))
    results = dict(zip("abc", vision.nms(*inputs, threshold=threshold, limit=limit, centred=centred), strict=True))
    for device in DEVICES:
        got = strida.build(results, device=device)(boxes=given if centred else corners, scores=scores)
        for each, want in zip(got, (corners[kept], scores.max(1)[kept], scores.argmax(1)[kept]), strict=True):
            assert_same(each, want)
