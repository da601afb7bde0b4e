"""The tiny models that scripts/tiny_language_models.py writes, and changed copies of them."""

import json
import shutil
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

from strida import llm

MODELS = Path(__file__).parent / "models"
EXPECTED = dict(np.load(MODELS / "logits.npz"))
TOKENS = EXPECTED.pop("tokens").tolist()
ABSENT = object()


def logits(source, device="reference", **options):
    model = llm.load(source, cache="float32", precision="fp32", device=device, **options)
    return model.sequence().extend(TOKENS, all_logits=True)


def changed_folder(target, family, tensors=None, **settings):
    """`tensors` is a function of all of them."""
    shutil.copytree(MODELS / family, target, dirs_exist_ok=True)
    config = json.loads((target / "config.json").read_text()) | settings
    (target / "config.json").write_text(json.dumps({key: x for key, x in config.items() if x is not ABSENT}))
    if tensors:
        save_file(tensors(load_file(MODELS / family / "model.safetensors")), target / "model.safetensors")
    return target


def changed_gguf(target, family, settings=None, tensors=None, **options):
    """Written again by the gguf package. `options` are its writer's."""
    reader = gguf.GGUFReader(MODELS / family / "model.gguf")
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    fields |= settings or {}
    writer = gguf.GGUFWriter(target, fields.pop("general.architecture"), **options)
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, data in ({each.name: np.array(each.data) for each in reader.tensors} | (tensors or {})).items():
        if data is not ABSENT:
            writer.add_tensor(name, data)
    return finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[-1]
