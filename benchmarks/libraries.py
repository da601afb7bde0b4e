"""Runs libraries that import onnxruntime, on it and after `strida.onnxruntime.install()`, and compares their results.

    python benchmarks/libraries.py piper fastembed rapidocr optimum

The libraries must be installed. Their models come from the Hugging Face Hub. It exits 1 if any result differs.
"""

from __future__ import annotations

import argparse
import functools
import pickle
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

TEXTS = ["A faster engine is used only if switching takes one line.", "Short.", "The quick brown fox jumps over it."]
TOLERANCE = 2e-3  # of the largest value; speech is the least exact, in any two engines

Tasks = Iterator[tuple[str, Callable[[], list[Any]]]]


def piper(folder: Path) -> Tasks:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    noiseless = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # the engines draw different random numbers
    yield "speech", lambda: [chunk.audio_float_array for chunk in voice.synthesize(" ".join(TEXTS), noiseless)]


def fastembed(folder: Path) -> Tasks:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, cache_dir=str(folder))
    yield "embeddings", lambda: list(model.embed(TEXTS * 4))


def rapidocr(folder: Path) -> Tasks:
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page, engine = Image.new("RGB", (960, 320), "white"), RapidOCR()
    ImageDraw.Draw(page).multiline_text((20, 40), "\n".join(TEXTS), "black", spacing=40, font_size=32)

    def read() -> list[Any]:
        result = engine(np.asarray(page))
        return [np.array(result.txts), result.boxes, np.array(result.scores)]

    yield "text", read


def optimum(folder: Path) -> Tasks:
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForFeatureExtraction, ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    def features(model: Any, batch: Any) -> list[Any]:
        return [model(**batch).last_hidden_state.numpy()]

    def generation(model: Any, batch: Any) -> list[Any]:
        result = model.generate(**batch, max_new_tokens=16, return_dict_in_generate=True, output_logits=True)
        return [result.sequences.numpy(), np.stack(result.logits)]

    for kind, name, task in [
        (ORTModelForFeatureExtraction, "sentence-transformers/all-MiniLM-L6-v2", features),
        (ORTModelForCausalLM, "distilbert/distilgpt2", generation),
        (ORTModelForSeq2SeqLM, "google-t5/t5-small", generation),
    ]:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="!")
        batch, model = tokenizer(TEXTS, padding=True, return_tensors="pt"), kind.from_pretrained(name, export=True)
        for binding in (False, True):
            for part in getattr(model, "parts", [model]):
                part.use_io_binding = binding
            yield name.partition("/")[2] + ", IOBinding" * binding, functools.partial(task, model, batch)


LIBRARIES = {library.__name__: library for library in (piper, fastembed, rapidocr, optimum)}


def measure(library: str, engine: str, folder: Path) -> None:
    if engine == "strida":
        import strida.onnxruntime

        strida.onnxruntime.install()
    found = {name: (task(), min(timeit.repeat(task, number=1, repeat=5))) for name, task in LIBRARIES[library](folder)}
    assert sys.modules["onnxruntime"].__name__.startswith(engine)
    (folder / engine).write_bytes(pickle.dumps(found))


def difference(got: Any, want: Any) -> float:
    if got.shape != want.shape or want.dtype.kind != "f":
        return 0.0 if np.array_equal(got, want) else np.inf
    return float(np.abs(got - want).max() / np.abs(want).max())


def compare(library: str, python: str) -> bool:
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for engine, program in (("strida", python), ("onnxruntime", sys.executable)):
            subprocess.run([program, __file__, library, "--measure", engine, folder], check=True)
            found.append(pickle.loads(Path(folder, engine).read_bytes()))
    agrees = True
    for name, (got, seconds) in found[0].items():
        want, peer = found[1][name]
        worst = np.max(list(map(difference, got, want))) if len(got) == len(want) else np.inf
        agrees &= bool(worst <= TOLERANCE)
        times = f"{peer / seconds:.2f}x  ms: strida {seconds * 1e3:.1f}  onnxruntime {peer * 1e3:.1f}"
        print(f"{library + ', ' + name:38} differs by {worst:.1e}  {times}", flush=True)
    return agrees


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", nargs="+", choices=LIBRARIES)
    parser.add_argument("--python", default=sys.executable, help="runs Strida's side; it may lack onnxruntime")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.libraries[0], args.measure[0], Path(args.measure[1]))
    else:
        sys.exit(sum(not compare(library, args.python) for library in args.libraries) > 0)
