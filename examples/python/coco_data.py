"""Reads objects and their masks from a folder in the format of COCO (Tsung-Yi Lin et al., 2014)."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

Sample = tuple[Tensor, dict[str, Tensor]]


class Instance(NamedTuple):
    label: int
    # Left, top, right, bottom.
    box: tuple[float, float, float, float]
    # Each has the shape (points, 2). As lists, those of COCO would take gigabytes in every loading process.
    polygons: list[NDArray[np.float32]]


class Coco(Dataset[Sample]):
    """The images of `train2017` that have an object to learn from, with targets as torchvision's models take them.

    Raises OSError for a missing file or folder, and ValueError for annotations in another format.
    """

    def __init__(self, folder: Path) -> None:
        image_folder, path = folder / "train2017", folder / "annotations/instances_train2017.json"
        try:
            self.classes, self.images = _index(json.loads(path.read_bytes()), image_folder)
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not in COCO's format: {error!r}") from None
        if not self.images:
            raise ValueError(f"{path} has no object with a box and a polygon")
        # One listing is far faster on a network's file system than a question for each image.
        if missing := {image for image, _ in self.images} - set(image_folder.rglob("*")):
            raise FileNotFoundError(f"{len(missing)} of the images in {path} are missing, such as {min(missing)}")

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        path, instances = self.images[index]
        with Image.open(path) as file:
            image = file.convert("RGB")
        return to_tensor(image), {
            "labels": torch.tensor([it.label for it in instances]),
            "boxes": torch.tensor([it.box for it in instances], dtype=torch.float32),
            "masks": torch.from_numpy(np.stack([_mask(it.polygons, image.size) for it in instances])),
        }


def _index(document: Any, image_folder: Path) -> tuple[list[str], list[tuple[Path, list[Instance]]]]:
    # COCO's 80 categories have ids up to 90. Labels have no gaps, and 0 is the background.
    categories = sorted(document["categories"], key=lambda category: category["id"])
    labels = {category["id"]: label for label, category in enumerate(categories, start=1)}
    images = {image["id"]: image for image in document["images"]}
    instances: dict[int, list[Instance]] = {}
    for annotation in document["annotations"]:
        image_id, category_id = annotation["image_id"], annotation["category_id"]
        if image_id not in images or category_id not in labels:
            raise ValueError(f"an annotation has image {image_id} and category {category_id}, but one is not listed")
        if instance := _instance(annotation, labels[category_id], images[image_id]):
            instances.setdefault(image_id, []).append(instance)
    classes = ["background", *(category["name"] for category in categories)]
    return classes, [(image_folder / images[key]["file_name"], found) for key, found in instances.items()]


def _instance(annotation: Any, label: int, image: Any) -> Instance | None:
    """None for a crowd, which is many objects under one mask, and for an object without area or outline."""
    if annotation.get("iscrowd"):
        return None
    outlines = annotation.get("segmentation") or []
    if not isinstance(outlines, list):
        raise ValueError(f"an object in {image['file_name']} has a run-length mask, where polygons are needed")
    polygons = [np.array(outline, np.float32).reshape(-1, 2) for outline in outlines if len(outline) >= 6]
    x, y, width, height = annotation["bbox"]
    left, top, right, bottom = max(x, 0), max(y, 0), min(x + width, image["width"]), min(y + height, image["height"])
    # A thinner box may round to nothing when it is flipped or scaled, which the model refuses.
    if not polygons or min(right - left, bottom - top) < 1:
        return None
    return Instance(label, (left, top, right, bottom), polygons)


def _mask(polygons: list[NDArray[np.float32]], size: tuple[int, int]) -> NDArray[np.uint8]:
    mask = Image.new("L", size)
    for polygon in polygons:
        ImageDraw.Draw(mask).polygon(polygon.ravel().tolist(), fill=1)
    return np.asarray(mask)
