"""ResNet-50's training, resuming and validation, and the notebook that tries its checkpoint."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import example_jobs
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

resnet = example_jobs.module("resnet50_imagenet")
CLASSES = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu"]
SIZE = 32


def write_images(folder: Path) -> None:
    """Two steps for each rank, and a validation set that two ranks cannot split evenly."""
    random = np.random.default_rng(0)
    for split, count in [("train", 2), ("val", 1)]:
        for name in CLASSES:
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = random.integers(0, 128, (40, 48, 3)) + random.integers(0, 128, 3)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / split / name / f"{index}.png")


@pytest.fixture(scope="module")
def trained(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Any]:
    """An epoch in mixed precision, then a job in full precision that resumes for another."""
    folder = tmp_path_factory.mktemp("resnet50")
    write_images(folder)
    path = folder / "checkpoints/checkpoint.pt"
    flags = ["--data", folder, "--checkpoints", path.parent, "--logs", folder / "logs", "--log-every=1"]
    flags += [f"--image-size={SIZE}", "--batch-size=3", "--learning-rate=0.001", "--warmup-epochs=1.5"]
    example_jobs.run("resnet50_imagenet.py", *flags, "--epochs=1", "--loaders=1", "--fp16", "--fp16-allreduce")
    first = torch.load(path, weights_only=True)
    output = example_jobs.run("resnet50_imagenet.py", *flags, "--epochs=2", "--loaders=0")
    second, summaries = torch.load(path, weights_only=True), example_jobs.summaries(folder / "logs")
    yield SimpleNamespace(folder=folder, path=path, first=first, second=second, output=output, summaries=summaries)
    # pytest keeps the folders of its last runs, and a checkpoint has 200 MB.
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def validation(trained: Any) -> Any:
    """What one process makes of the validation set with the last checkpoint."""
    model = torchvision.models.resnet50(num_classes=len(CLASSES)).eval()
    model.load_state_dict(trained.second["model"])
    images, labels = zip(*resnet.image_folders(trained.folder, SIZE)[1])
    with torch.no_grad():
        return model(torch.stack(images)), torch.tensor(labels)


def test_second_job_goes_on_from_the_checkpoint(trained: Any) -> None:
    assert "resuming after epoch 1" in trained.output
    assert [(it["epoch"], it["step"]) for it in (trained.first, trained.second)] == [(1, 2), (2, 4)]
    assert trained.second["model"]["bn1.num_batches_tracked"] == 4
    assert not torch.equal(trained.first["model"]["fc.weight"], trained.second["model"]["fc.weight"])
    assert list(trained.path.parent.iterdir()) == [trained.path]


def test_overflow_lowers_the_scale_and_spares_the_weights(trained: Any) -> None:
    assert trained.first["scaler"]["scale"] < 2**16
    assert all(tensor.isfinite().all() for tensor in trained.first["model"].values())


def test_learning_rate_warms_up_to_that_of_the_whole_batch(trained: Any) -> None:
    assert trained.summaries["train/learning_rate"] == pytest.approx({1: 0.002, 2: 0.004, 3: 0.006, 4: 0.006})


def test_learning_rate_falls_after_the_named_epochs() -> None:
    options = resnet.parser().parse_args(["--data=."])
    rates = [resnet.training.learning_rate(options, 4, done) for done in (2.5, 30, 30.01, 90)]
    assert rates == pytest.approx([0.05, 0.1, 0.01, 0.0001])


def test_validation_equals_that_of_one_process(trained: Any, validation: Any) -> None:
    logits, labels = validation
    places = (logits > logits.gather(1, labels[:, None])).sum(1)
    expected = {
        "loss": torch.nn.functional.cross_entropy(logits, labels),
        "top1": (places < 1).float().mean(),
        "top5": (places < 5).float().mean(),
    }
    for name, value in expected.items():
        assert list(trained.summaries[f"validation/{name}"]) == [2, 4]
        assert trained.summaries[f"validation/{name}"][4] == pytest.approx(value.item(), rel=1e-4)


def test_notebook_shows_what_validation_saw(
    trained: Any, validation: Any, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    monkeypatch.setenv("CHECKPOINT", str(trained.path))
    monkeypatch.setenv("IMAGES", str(trained.folder / "val"))
    shown: list[Image.Image] = []
    names = {"display": shown.append}
    for cell in json.loads((example_jobs.EXAMPLES / "try_model.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            assert cell["outputs"] == []
            exec("".join(cell["source"]), names)  # noqa: S102
    assert [image.size for image in shown] == [(SIZE, SIZE)] * len(CLASSES)
    guesses = dict(line.split(": ") for line in capsys.readouterr().out.splitlines()[1:])
    for name, chances in zip(CLASSES, validation[0].softmax(1)):
        best, percent = guesses[f"{name}/0.png"].split("%")[0].split()
        assert (best, float(percent)) == (CLASSES[chances.argmax()], pytest.approx(100 * chances.max().item(), abs=0.1))


def test_class_missing_from_validation_is_named(tmp_path: Path) -> None:
    write_images(tmp_path)
    shutil.rmtree(tmp_path / "val/cat")
    with pytest.raises(SystemExit, match="only one has cat"):
        resnet.image_folders(tmp_path, SIZE)


@pytest.mark.parametrize("contents", [b"", b"hello", b"PK\x03\x04 and no more"])
def test_damaged_checkpoint_is_named(tmp_path: Path, contents: bytes) -> None:
    (tmp_path / "checkpoint.pt").write_bytes(contents)
    with pytest.raises(SystemExit, match="could not read .*checkpoint.pt"):
        resnet.training.read_tensors(tmp_path / "checkpoint.pt")
