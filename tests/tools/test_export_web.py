"""WebAssembly in Node and in Chromium."""

import contextlib
import functools
import http.server
import queue
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import strida
from strida import expr as E
from strida import vision
from strida.tools import export
from tests.support import assert_same, random
from tests.tools.export_support import WebModule, require

PAGE = Path(__file__).parents[2] / "examples/label_in_browser/index.html"


def test_open_sizes_and_state(tmp_path):
    x, total = E.input("x", ("n", 4)), E.parameter(np.zeros(4, "f"), name="total")
    model = strida.build({"y": x + total}, updates={total: total + x.sum(0)})
    module, calls = WebModule(model, tmp_path), [{"x": random(n, 4)} for n in (1, 5, 70_000, 2)]
    results = module.calls(*map(module.packed, calls), "reset", module.packed(calls[1]))
    for feeds, result in zip(calls, results, strict=False):
        assert_same(result["y"], model.run(feeds)["y"], atol=1e-2)
    assert_same(results[-1]["y"], calls[1]["x"])


def test_mistakes_are_explained_and_leave_the_model_usable(tmp_path):
    table = random(5, 2)
    model = strida.build({"y": E.const(table)[E.input("i", ("n",), "int64")]})
    module = WebModule(model, tmp_path, sizes=[{"n": 2}])
    mistakes = {
        "is missing": {},
        'no input "j"': {"j": {}},
        "takes a BigInt64Array, not a Float32Array": {"i": {"array": "Float32Array", "hex": "", "shape": [0]}},
        "needs a shape that fits": {"i": {"data": [1, 2]}},
        "has 2 elements": {"i": {"data": [1, 2], "shape": [3]}},
        "they cover i [n]": {"i": {"data": [1], "shape": [1]}},
        "an index is out of range": {"i": {"data": [1, 5], "shape": [2]}},
    }
    *errors, result = module.calls(*mistakes.values(), {"i": {"data": [4, 0], "shape": [2]}})
    assert [words for words, error in zip(mistakes, errors, strict=True) if words not in error] == []
    assert_same(result["y"], table[[4, 0]])


@pytest.mark.parametrize(
    ("file", "message"), [("model.wasm", "damaged, or this engine lacks"), ("model.weights", "the weights have")]
)
def test_a_file_that_was_cut_short(file, message, tmp_path):
    module = WebModule(strida.build({"y": E.input("x", (8,)) * random(8)}), tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-9])
    with pytest.raises(RuntimeError, match=message):
        module.calls()


def test_relaxed_simd_fuses_products_and_can_be_declined(tmp_path):
    module = WebModule(strida.build({"y": E.input("x", (9, 32)) @ random(32, 16)}), tmp_path, "relaxed-simd")
    relaxed_madd = bytes([0xFD, 0x85, 0x02])
    assert [relaxed_madd in (tmp_path / f"model{x}.wasm").read_bytes() for x in ("", ".relaxed")] == [False, True]
    module.calls(relaxed=False)
    assert not module.relaxed


# It drops a file on the example page, and sends back what that then shows.
DRIVER = """<iframe src="index.html"></iframe><script>
onload = async () => {
  const page = frames[0], dataTransfer = new page.DataTransfer();
  dataTransfer.items.add(new page.File([await (await fetch("photo.png")).blob()], "photo.png"));
  page.document.body.dispatchEvent(new page.DragEvent("drop", { dataTransfer, bubbles: true }));
  while (!/Labelled|did not work/.test(page.document.body.innerText)) await new Promise((go) => setTimeout(go, 20));
  const wasm = page.performance.getEntriesByType("resource").map((x) => x.name).filter((x) => x.endsWith(".wasm"));
  fetch("shown", { method: "POST", body: `${page.document.body.innerText} ${wasm}` });
};
</script>"""


@contextlib.contextmanager
def serving(folder, posts):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            posts.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_error(404)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_example_page_labels_a_dropped_picture(tmp_path):
    require("chromium")
    photos = E.input("photos", ("batch", "height", "width", 3), "uint8")
    colours = vision.normalize(vision.crop(vision.resize(photos, 32), 24)).mean(axis=(1, 2))
    model = strida.build({"chances": E.softmax(colours @ (4 * np.eye(3, dtype="f")))})
    export(model, tmp_path, target="wasm32", sizes=[{"batch": 1}])
    photo = (np.random.default_rng(0).random((75, 131, 3)) * [60, 120, 250]).astype(np.uint8)
    Image.fromarray(photo).save(tmp_path / "photo.png")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    (tmp_path / "driver.html").write_text(DRIVER)
    shutil.copy(PAGE, tmp_path)
    posts = queue.Queue()
    alone = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}", *alone]
    with (
        serving(tmp_path, posts) as address,
        subprocess.Popen(["chromium", *flags, f"{address}/driver.html"]) as browser,
    ):
        try:
            shown = posts.get(timeout=120)
        finally:
            browser.terminate()
    red, green, blue = model(photo[None])[0]
    assert f"blue ({blue:.1%})\ngreen ({green:.1%})\nred ({red:.1%})" in shown
    assert "model.relaxed.wasm" in shown
