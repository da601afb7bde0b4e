"""The command that fine-tunes a picture classifier."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from strida.cli import options, paths, terminal
from strida.cli.converting import Destination, check_destination
from strida.cli.pictures import Normalization, fit_picture
from strida.errors import InputError
from strida.ir.dtypes import Array
from strida.runtime.model import Model, remade, session_of
from strida.tools.progress import counted
from strida.tools.samples import known_sizes

_HEAD_RATE, _BODY_RATE = 3e-3, 1e-4


class _Pictures:
    """Read as each batch needs them, so that a large folder need not fit in memory."""

    def __init__(self, files: Sequence[Path], model: Model, sizes: dict[str, int], given: Normalization) -> None:
        self.files, self.model, self.sizes, self.given = files, model, sizes, given

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: Array) -> Array:
        info, metadata = self.model.inputs[0], self.model.metadata
        return np.stack([fit_picture(self.files[row], info, self.sizes, self.given, metadata)[0] for row in rows])


def train(
    source: options.Source,
    folder: Annotated[Path, Argument(metavar="FOLDER", help="With a subfolder of pictures for each class.")],
    output: Destination,
    epochs: Annotated[int, Option(min=1)] = 10,
    batch_size: Annotated[int | None, Option(min=1, help="By default 16, or what the model fixes.")] = None,
    rate: Annotated[float | None, Option(min=0, help="The peak of AdamW's learning rate.")] = None,
    layers: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Weights to train beside the new head; '*' for all.")
    ] = None,
    held_out: Annotated[float, Option(min=0, max=0.9, help="The share of each class that only tests.")] = 0.2,
    seed: Annotated[int, Option(min=0, help="For that choice, and for the order of the pictures.")] = 0,
    shape: options.Shapes = None,
    size: options.Sizes = None,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Teach a picture classifier new classes."""
    from strida import train

    paths.check_order(source, [folder])
    check_destination(source, output)
    if output.exists() and Path(source).exists() and output.samefile(source):
        raise InputError(f"{output} is the model itself; write it to a new file")
    if not output.expanduser().parent.is_dir():
        raise InputError(f"cannot write {output}: its folder does not exist")
    classes, given = _classes_in(folder.expanduser()), Normalization.parse(mean, std)
    model = train.replace_head(options.load_model(source, shape, device, threads=threads), list(classes))
    if len(model.inputs) != 1 or len(model.inputs[0].shape or ()) != 4:
        raise InputError(f"needs a model that takes one batch of pictures, and not {model!r}")
    sizes, rng = known_sizes(model, {}, options.parse_sizes(size)), np.random.default_rng(seed)
    files = [file for each in classes.values() for file in each]
    labels = np.repeat(np.arange(len(classes)), [len(each) for each in classes.values()])
    is_test = np.concatenate([_held_out(len(each), held_out, rng) for each in classes.values()])
    with terminal.progress_shown():  # a damaged one is found now, and not after an epoch
        for number in counted("Reading pictures", range(len(files))):
            _Pictures(files, model, sizes, given)[np.array([number])]
    lessons, tests = (
        (_Pictures([files[n] for n in np.flatnonzero(chosen)], model, sizes, given), labels[chosen])
        for chosen in (~is_test, is_test)
    )
    declared = (model.inputs[0].shape or ())[0]
    batch_size = batch_size or (declared if isinstance(declared, int) and declared > 1 else 16)
    updates = epochs * math.ceil(len(lessons[1]) / batch_size)
    schedule = train.cosine_schedule((_BODY_RATE if layers else _HEAD_RATE) if rate is None else rate, updates)
    trainer = train.Trainer(model, optimizer=train.AdamW(schedule), trainable=["head.*", *(layers or ())])
    history = trainer.fit(
        lessons, epochs, batch_size=batch_size, validation=tests if is_test.any() else None, seed=seed
    )
    _with_normalization(trainer.model, given).save(output)
    accuracy, count = history[-1].validation and history[-1].validation.accuracy, int(is_test.sum())
    if as_json:
        summary = {"path": output, "labels": list(classes), "held_out": count, "accuracy": accuracy}
        terminal.print_json(summary | {"epochs": history})
    else:
        verdict = (
            "No picture was held out" if accuracy is None else f"Right on {accuracy:.1%} of {count} held-out pictures"
        )
        terminal.say(verdict, f"Wrote {output}, with the labels of {len(classes)} classes")


def _classes_in(folder: Path) -> dict[str, list[Path]]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    entries = [x for x in sorted(folder.iterdir()) if not x.name.startswith(".") and x.name != "__MACOSX"]
    if len(subfolders := [x for x in entries if x.is_dir()]) < 2:
        raise InputError(f"{folder} needs a subfolder for each class, and at least two; it has {len(subfolders)}")
    if loose := [x.name for x in entries if paths.kind_of(x) == paths.PICTURE and x.is_file()]:
        terminal.note(f"Skipped {len(loose)} picture(s) that lie in no class's folder, such as {loose[0]}")
    if all(any(x.is_dir() for x in each.iterdir()) for each in subfolders) and "train" in [x.name for x in subfolders]:
        raise InputError(f"{folder} seems to be split already, and its parts would become classes; pass {folder}/train")
    return {each.name: paths.input_files(each) for each in subfolders}


def _held_out(count: int, share: float, rng: np.random.Generator) -> Array:
    """Which of a class's pictures. At least one is left to learn from."""
    return np.asarray(rng.permutation(count) < min(math.ceil(count * share), count - 1))


def _with_normalization(model: Model, given: Normalization) -> Model:
    """So that `run` prepares pictures as training did."""
    graph = session_of(model).current_graph()
    stored = {key: json.dumps([x * 255 for x in values]) for key, values in given._asdict().items() if values}
    return remade(model, replace(graph, metadata=graph.metadata | stored))
