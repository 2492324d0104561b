"""Reading COCO's format, and Mask R-CNN's training and resuming."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import example_jobs
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

coco_data, mask_rcnn = example_jobs.module("coco_data"), example_jobs.module("mask_rcnn_coco")
ANNOTATIONS = "annotations/instances_train2017.json"


def rectangle(image: int, category: int, x: int, y: int, width: int, height: int, **changes: Any) -> dict[str, Any]:
    outline = [x, y, x + width, y, x + width, y + height, x, y + height]
    box = [x, y, width, height]
    return {"image_id": image, "category_id": category, "bbox": box, "segmentation": [outline], "iscrowd": 0, **changes}


def write_annotations(folder: Path, annotations: list[dict[str, Any]]) -> None:
    images = [{"id": index, "file_name": f"{index}.jpg", "width": 48, "height": 40} for index in range(4)]
    categories = [{"id": 90, "name": "toothbrush"}, {"id": 1, "name": "person"}, {"id": 13, "name": "stop sign"}]
    document = {"images": images, "categories": categories, "annotations": annotations}
    (folder / ANNOTATIONS).write_text(json.dumps(document))


@pytest.fixture
def folder(tmp_path: Path) -> Iterator[Path]:
    """Images 0 and 1, which is grey, have objects. Image 2 has only annotations of no use, and image 3 has none."""
    (tmp_path / "train2017").mkdir()
    (tmp_path / "annotations").mkdir()
    for index in range(4):
        image = Image.fromarray(np.random.default_rng(index).integers(0, 256, (40, 48, 3), np.uint8))
        image.convert("L" if index == 1 else "RGB").save(tmp_path / f"train2017/{index}.jpg")
    crowd = {"iscrowd": 1, "segmentation": {"size": [40, 48], "counts": [0, 1920]}}
    annotations = [
        rectangle(0, 90, 4, 8, 20, 10),
        rectangle(0, 1, 0, 0, 48, 40, **crowd),
        rectangle(0, 13, 30, 20, 30, 30),
        rectangle(1, 1, 8, 8, 24, 24),
        rectangle(2, 1, 8, 8, 0, 24),
        rectangle(2, 1, 8, 8, 24, 24, segmentation=[]),
        rectangle(2, 1, 8, 8, 24, 24, segmentation=[[8, 8, 32, 32]]),
    ]
    write_annotations(tmp_path, annotations)
    yield tmp_path
    # pytest keeps the folders of its last runs, and a checkpoint has 350 MB.
    shutil.rmtree(tmp_path)


def test_training_resumes_and_keeps_the_frozen_backbone(folder: Path) -> None:
    torch.manual_seed(0)
    weights = torchvision.models.resnet50(zero_init_residual=True).state_dict()
    torch.save({"model": weights}, folder / "resnet50.pt")
    flags = ["--data", folder, "--checkpoints", folder, "--logs", folder / "logs", "--loaders=0"]
    flags += ["--backbone-weights", folder / "resnet50.pt", "--image-size=32", "--batch-size=1"]
    flags += ["--learning-rate=0.0001", "--warmup-epochs=2"]
    example_jobs.run("mask_rcnn_coco.py", *flags, "--epochs=1")
    assert "resuming after epoch 1" in example_jobs.run("mask_rcnn_coco.py", *flags, "--epochs=2")

    saved = torch.load(folder / "checkpoint.pt", weights_only=True)
    assert (saved["epoch"], saved["step"]) == (2, 2)
    assert torch.equal(saved["model"]["backbone.body.conv1.weight"], weights["conv1.weight"])
    trained = "layer2.0.downsample.0.weight"
    assert 0 < (saved["model"][f"backbone.body.{trained}"] - weights[trained]).abs().max() < 0.01
    summaries = example_jobs.summaries(folder / "logs")
    assert summaries["train/learning_rate"] == pytest.approx({1: 0.0001, 2: 0.0002})
    parts = [values[2] for tag, values in summaries.items() if tag.startswith("train/loss_")]
    assert len(parts) == 5 and all(0 <= part < math.inf for part in parts)
    assert summaries["train/loss"][2] == pytest.approx(sum(parts), rel=1e-4)


def test_only_usable_objects_become_targets(folder: Path) -> None:
    dataset = coco_data.Coco(folder)
    assert dataset.classes == ["background", "person", "stop sign", "toothbrush"]
    assert [image.shape for image, _ in dataset] == [(3, 40, 48)] * 2
    target = dataset[0][1]
    assert target["labels"].tolist() == [3, 2]
    assert target["boxes"].tolist() == [[4, 8, 24, 18], [30, 20, 48, 40]]
    assert torch.allclose(torchvision.ops.masks_to_boxes(target["masks"]), target["boxes"], atol=1)
    assert target["masks"][0, 8:18, 4:24].eq(1).all()


def test_mirroring_moves_boxes_and_masks_with_the_image(folder: Path) -> None:
    sample = coco_data.Coco(folder)[0]
    image, target = mask_rcnn.mirrored(sample)
    assert torch.equal(image[:, :, 0], sample[0][:, :, -1])
    assert target["boxes"].tolist() == [[24, 8, 44, 18], [0, 20, 18, 40]]
    assert torch.allclose(torchvision.ops.masks_to_boxes(target["masks"]), target["boxes"], atol=1)


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ([], "has no object"),
        ([{}], "not in COCO's format.*image_id"),
        ([rectangle(0, 2, 0, 0, 9, 9)], "category 2, but one is not listed"),
        ([rectangle(0, 1, 0, 0, 9, 9, segmentation={"counts": "0"})], "0.jpg has a run-length mask"),
    ],
)
def test_bad_annotations_are_named(folder: Path, annotations: list[dict[str, Any]], message: str) -> None:
    write_annotations(folder, annotations)
    with pytest.raises(ValueError, match=message):
        coco_data.Coco(folder)


def test_missing_image_is_named_before_training(folder: Path) -> None:
    (folder / "train2017/1.jpg").unlink()
    with pytest.raises(FileNotFoundError, match="1 of the images .* such as .*1.jpg"):
        coco_data.Coco(folder)
