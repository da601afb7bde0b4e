"""The Trainer, against PyTorch's optimisers and on data that has an answer."""

import json
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import strida
from strida import expr as E
from strida import llm, train, tuning
from strida.cli import main
from strida.runtime.model import session_of
from strida.runtime.run import Run
from tests.llm.checkpoint_support import MODELS
from tests.support import DEVICES, onnxruntime_answers, parse, random

torch = pytest.importorskip("torch")
F = torch.nn.functional

X, Y = random(8, 2, 4, 4), np.arange(8) % 3
WEIGHTS = {
    "w": random(5, 2, 3, 3) / 3,
    "scale": random(5) / 9 + 1,
    "shift": random(5),
    "dense": random(3, 20) / 4,
    "bias": random(3),
}
STATISTICS = {"mean": random(5, seed=1) / 3, "variance": random(5, seed=2) ** 2 + 1}


def classifier(batch="n", flatten="Flatten(r)", **options):
    text = f"""g (float[{batch}, 2, 4, 4] x) => (float[{batch}, 3] y) {{
        s = Mul(x, contrast)  c = Conv(s, w)  b = BatchNormalization(c, scale, shift, mean, variance)  r = Tanh(b)
        f = {flatten}  z = Gemm <transB = 1> (f, dense, bias)  y = Softmax(z) }}"""
    constants = {"contrast": np.ones((2, 1, 1), "f4"), "row": np.array([1, -1])}
    return strida.load(parse(text, **WEIGHTS, **STATISTICS, **constants), **{"device": DEVICES[0]} | options)


class Twin:
    def __init__(self, training=False):
        self.p = {name: torch.tensor(x, requires_grad=name in WEIGHTS) for name, x in (WEIGHTS | STATISTICS).items()}
        self.parameters, self.training = [self.p[name] for name in WEIGHTS], training

    def __call__(self, x):
        p = self.p
        normed = F.batch_norm(
            F.conv2d(torch.tensor(x), p["w"]), p["mean"], p["variance"], p["scale"], p["shift"], self.training
        )
        return F.linear(normed.tanh().flatten(1), p["dense"], p["bias"])


def weights_of(trainer):
    return session_of(trainer.model).current_graph().initializers


def assert_like(trainer, twin, names=WEIGHTS):
    for name in names:
        np.testing.assert_allclose(weights_of(trainer)[name], twin.p[name].detach(), rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.fixture(autouse=True)
def in_place(monkeypatch):
    """Small weights are updated as large ones are."""
    monkeypatch.setattr(tuning, "LEAST_OVERWRITTEN_BYTES", 1)


@pytest.mark.parametrize(
    ("name", "options", "clip_norm", "accumulate"),
    [
        ("SGD", {}, None, 1),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}, 0.5, 1),
        ("Adam", {"weight_decay": 0.1}, None, 1),
        ("AdamW", {"betas": (0.8, 0.9), "weight_decay": 0.3}, 0.5, 2),
    ],
)
def test_steps_are_pytorchs(name, options, clip_norm, accumulate):
    schedule, twin = train.cosine_schedule(0.05, 5, warmup=2), Twin()
    trainer = train.Trainer(
        classifier(), optimizer=getattr(train, name)(schedule, **options), clip_norm=clip_norm, accumulate=accumulate
    )
    theirs = getattr(torch.optim, name)(twin.parameters, 1, **options)
    rates = torch.optim.lr_scheduler.LambdaLR(theirs, schedule)
    assert trainer.trainable == list(WEIGHTS) == list(train.candidates(classifier()))
    for number, rows in enumerate([8, 5, 8, 3, 6, 8], 1):
        loss = F.cross_entropy(twin(X[:rows]), torch.tensor(Y[:rows]))
        assert trainer.step(X[:rows], Y[:rows]) == pytest.approx(loss.item(), 1e-4)
        (loss / accumulate).backward()
        if number % accumulate == 0:
            torch.nn.utils.clip_grad_norm_(twin.parameters, clip_norm or np.inf)
            theirs.step(), theirs.zero_grad(), rates.step()
    assert_like(trainer, twin)
    np.testing.assert_allclose(
        onnxruntime_answers(trainer.model.to_bytes(), {"x": X})[0], twin(X).softmax(1).detach(), atol=1e-4
    )


def test_schedules():
    assert list(map(train.linear_schedule(2, 6, warmup=2), range(8))) == [1, 2, 2, 1.5, 1, 0.5, 0, 0]
    assert list(map(train.cosine_schedule(4, 3), range(4))) == pytest.approx([4, 3, 1, 0])


SOFT = np.abs(random(8, 3)) / np.abs(random(8, 3)).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("loss", "targets", "theirs"),
    [
        ("cross_entropy", SOFT, F.cross_entropy),
        ("cross_entropy", np.where(Y == 1, -100, Y), F.cross_entropy),
        ("squared_error", SOFT, lambda z, t: F.mse_loss(z.softmax(1), t)),
        ("binary_cross_entropy", SOFT, lambda z, t: F.binary_cross_entropy_with_logits(z.softmax(1), t)),
        (lambda y, t: abs(y - t).mean(), SOFT, lambda z, t: F.l1_loss(z.softmax(1), t)),
    ],
)
def test_losses(loss, targets, theirs):
    trainer, twin = train.Trainer(classifier(), loss, train.SGD(0.5), ["d*", "bias"]), Twin()
    want = theirs(twin(X), torch.tensor(targets))
    assert trainer.step({"x": X}, targets) == pytest.approx(want.item(), 1e-4)
    want.backward()
    torch.optim.SGD([twin.p["dense"], twin.p["bias"]], 0.5).step()
    assert_like(trainer, twin)


@pytest.mark.parametrize(("batch", "flatten"), [(8, "Flatten(r)"), (1, "Flatten(r)"), (1, "Reshape(r, row)")])
def test_a_model_with_a_fixed_batch_takes_others(batch, flatten):
    trainer, twin = train.Trainer(classifier(batch, flatten), optimizer=train.SGD(0.1)), Twin()
    trainer.step(X[:5], Y[:5])
    F.cross_entropy(twin(X[:5]), torch.tensor(Y[:5])).backward()
    torch.optim.SGD(twin.parameters, 0.1).step()
    assert_like(trainer, twin)
    assert trainer.model.inputs[0].shape[0] == batch


def test_batch_norms_can_update_their_statistics():
    trainer, twin = train.Trainer(classifier(), optimizer=train.SGD(0.1), update_statistics=True), Twin(training=True)
    loss = F.cross_entropy(twin(X), torch.tensor(Y))
    assert trainer.step(X, Y) == pytest.approx(loss.item(), 1e-4)
    loss.backward()
    torch.optim.SGD(twin.parameters, 0.1).step()
    assert_like(trainer, twin, [*WEIGHTS, "mean"])
    twin.training = False
    assert trainer.evaluate((X, Y), 3).loss == pytest.approx(F.cross_entropy(twin(X), torch.tensor(Y)).item(), 1e-2)


def test_a_step_that_fails_or_is_stopped_changes_nothing_and_one_that_has_begun_to_write_ends(monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    trainer, untroubled = (train.Trainer(classifier()) for _ in range(2))
    trainer.step(X, Y)
    if DEVICES[0] == "cpu":
        addresses = [x.ctypes.data for x in trainer._variables.values.values() if x.ndim]
    with pytest.raises(train.NotFinite, match="nan"):
        trainer.step(X * np.nan, Y)
    with pytest.raises(strida.InputError, match="7"):
        trainer.step(X, Y * 0 + 7)
    stop, poll, commit = threading.Event(), Run.poll, Run.commit
    with monkeypatch.context() as patch, pytest.raises(strida.Stopped):  # after the look that comes before the run
        patch.setattr(Run, "poll", lambda run: (poll(run), stop.set()))
        trainer.step(X, Y, stop=stop)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "commit", lambda run: (commit(run), signal.raise_signal(signal.SIGINT)))
        trainer.step(X, Y)
    assert trainer.steps == 2
    assert trainer.step(X, Y) == [untroubled.step(X, Y) for _ in range(3)][-1]
    if DEVICES[0] == "cpu":
        assert addresses == [x.ctypes.data for x in trainer._variables.values.values() if x.ndim]


def test_training_resumes_exactly_from_the_middle_of_an_epoch(tmp_path, capsys):
    def interrupting(update):
        if update == 4:
            raise KeyboardInterrupt
        return 0.01

    whole, first, second = (
        train.Trainer(classifier(), optimizer=train.Adam(rate)) for rate in (0.01, interrupting, 0.01)
    )
    history = whole.fit((X, Y), 3, batch_size=3, validation=[(X, Y)])
    assert f"Epoch 3: loss {history[2].loss:.4g}, validation loss" in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        first.fit((X, Y), 3, batch_size=3)
    first.save(path := tmp_path / "run.safetensors")
    second.load(path)
    assert second.fit((X, Y), 2, batch_size=3)[-1].loss == history[-1].loss
    for name in WEIGHTS:
        np.testing.assert_array_equal(weights_of(second)[name], weights_of(whole)[name])
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(strida.InputError, match="another optimiser"):
        train.Trainer(classifier(), optimizer=train.SGD()).load(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(strida.ModelError, match="not a whole checkpoint"):
        second.load(path)


def test_a_stored_checkpoint_of_version_1_goes_on():
    """It was written after two steps."""
    resumed, fresh = (train.Trainer(classifier()) for _ in range(2))
    resumed.load(Path(__file__).parents[1] / "stored/checkpoint_1.safetensors")
    assert [resumed.step(X, Y) for _ in range(2)] == pytest.approx([fresh.step(X, Y) for _ in range(4)][2:], 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train.Trainer(classifier(), trainable="dens"), "nearest are 'dense'"),
        (lambda: train.Trainer(classifier(), "mse"), "squared_error"),
        (lambda: train.Trainer("model.onnx"), "strida.load"),
        (lambda: train.Adam(-1), "rate"),
        (lambda: train.Trainer(classifier()).step(X), "needs one array of targets"),
        (lambda: train.Trainer(classifier()).step(X, ["cat"] * 8), "targets are numbers"),
        (lambda: train.Trainer(classifier()).step(X, Y[:4]), "4"),
        (lambda: train.Trainer(classifier()).fit((X, Y[:4])), "as many of each"),
        (lambda: train.Trainer(classifier()).fit(iter([(X, Y)]), 2), "iterator"),
        (lambda: train.add_lora(classifier(), layers="q_proj"), "no dense layer"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(strida.InputError, match=message):
        call()


def test_digits_are_learnt_from_scratch():
    digits, rng = pytest.importorskip("sklearn.datasets").load_digits(), np.random.default_rng(0)
    order = rng.permutation(len(digits.target))
    pictures, classes = digits.images[order, None].astype("f4") / 16, digits.target[order]
    h = E.max_pool(E.relu(E.conv(E.input("x", ("n", 1, 8, 8)), E.parameter(random(16, 1, 3, 3) / 3), padding=1)), 2)
    h = E.relu(h.flatten(1) @ E.parameter(random(256, 64) / 16) + E.parameter(np.zeros(64, "f4")))
    trainer = train.Trainer(
        strida.build({"y": h @ E.parameter(random(64, 10) / 8)}),
        optimizer=train.Adam(train.cosine_schedule(1e-2, 30 * 88)),
    )
    trainer.fit((pictures[400:], classes[400:]), 30, progress=False)
    assert (trainer.model(pictures[:400]).argmax(1) == classes[:400]).mean() >= 0.97


@pytest.mark.filterwarnings("ignore:4 bits were judged")
def test_adapters_learn_around_quantised_weights(tmp_path):
    x = E.input("x", ("n", 64))
    strida.build({"y": E.tanh(x @ (random(64, 64) / 8)) @ (random(64, 32) / 8)}).save(tmp_path / "float.onnx")
    strida.tools.quantize(tmp_path / "float.onnx", tmp_path / "small.onnx", bits=4, mixed=False)
    frozen, data = strida.load(tmp_path / "small.onnx"), random(4, 64)
    trainer = train.Trainer(train.add_lora(frozen, rank=4), "squared_error", train.Adam(0.01))
    np.testing.assert_allclose(trainer.model(data), frozen(data), atol=1e-5)
    assert len(trainer.trainable) == 4
    trainer.fit((data, random(4, 32)), 150, progress=False)
    np.testing.assert_allclose(onnxruntime_answers(trainer.model.to_bytes(), {"x": data})[0], random(4, 32), atol=0.1)


def test_a_language_model_learns_what_it_then_generates():
    model = llm.load(MODELS / "llama", weights="int4")
    prompts, replies = [[5, 6, 7], [9, 8]], [[20, 11, 13, 4], [3, 17]]
    trainer = train.Trainer(train.add_lora(model), optimizer=train.Adam(5e-3))
    rows = [
        model.sequence().extend([*a, *b], all_logits=True)[len(a) - 1 : -1]
        for a, b in zip(prompts, replies, strict=True)
    ]
    want = F.cross_entropy(torch.tensor(np.concatenate(rows)), torch.tensor([*replies[0], *replies[1]]))
    assert trainer.step(prompts, replies) == pytest.approx(want.item(), 0.02)
    trainer.fit((prompts, replies), 80, progress=False)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert trainer.model.generate(prompt, max_tokens=len(reply), temperature=0, ignore_eos=True) == reply


def test_the_command_teaches_a_folder_of_pictures(tmp_path, capsys):
    x, rng = E.input("x", (1, 8, 8, 3)), np.random.default_rng(0)
    features = E.relu(E.conv(x.transpose(0, 3, 1, 2), random(16, 3, 3, 3))).mean((2, 3))
    strida.build({"y": E.softmax(features @ random(16, 7))}).save(tmp_path / "old.onnx")
    for name, colour in {"0 red": (200, 30, 30), "grün, hell": (30, 200, 30)}.items():
        (folder := tmp_path / "pictures" / name).mkdir(parents=True)
        (folder / "Thumbs.db").write_bytes(b"?")
        for number in range(10):
            Image.fromarray((colour + rng.integers(-25, 25, (12, 10, 3))).astype("u1")).save(folder / f"{number}.png")

    def command(*words):
        with pytest.raises(SystemExit, match="0"):
            main([*map(str, words), "--json"])
        return capsys.readouterr().out

    report = json.loads(
        command("train", tmp_path / "old.onnx", folder.parent, "-o", tmp_path / "new.onnx", "--std", "0.5")
    )
    assert (report["accuracy"], report["held_out"]) == (1, 4)
    shown = json.dumps(json.loads(command("run", tmp_path / "new.onnx", folder / "0.png")), ensure_ascii=False)
    assert 0 < shown.index('"grün, hell"') < shown.index('"0 red"')
    assert strida.load(tmp_path / "new.onnx").metadata["std"] == "[127.5]"
