"""Trains Mask R-CNN on a folder laid out as COCO is: `train2017/` and `annotations/instances_train2017.json`.

    sirtaki run -np 8 -- python mask_rcnn_coco.py --data /data/coco --backbone-weights resnet50.pth

The same command resumes after the last whole epoch. It downloads nothing, and does not measure average precision.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import cast

import coco_data
import torch
import training
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

import sirtaki.torch as hvd


def parser() -> argparse.ArgumentParser:
    parser = training.common_parser("mask-rcnn", "Trains Mask R-CNN on DIR/train2017.")
    add = parser.add_argument
    add("--image-size", type=training.count, default=800, metavar="N", help="pixels on the shorter side")
    add("--backbone-weights", type=Path, metavar="FILE", help="torchvision's ResNet-50, or resnet50_imagenet.py's")
    parser.set_defaults(epochs=12, batch_size=2, learning_rate=0.02 / 16, warmup_epochs=0.125, decay_epochs=[8, 11])
    return parser


def main(options: argparse.Namespace) -> None:
    device = training.join_job()
    try:
        dataset = coco_data.Coco(options.data)
    except (OSError, ValueError) as error:
        sys.exit(f"could not load the data set: {error}")
    sizes = {"min_size": options.image_size, "max_size": options.image_size * 5 // 3}
    model = MaskRCNN(make_backbone(options.backbone_weights), len(dataset.classes), **sizes).to(device)
    optimizer = training.distributed_sgd(model, options)
    facts = {"classes": dataset.classes, "has_backbone_weights": options.backbone_weights is not None}
    run = training.Run(options, facts, model=model, optimizer=optimizer)

    while run.epoch < options.epochs:
        start, seen = time.perf_counter(), 0
        # The images differ in size, so a batch stays a list.
        for batch in run.batches(dataset, collate_fn=list):
            images, targets = zip(*(prepared(sample, device) for sample in batch))
            optimizer.zero_grad()
            losses = model(list(images), list(targets))
            loss = torch.stack(list(losses.values())).sum()
            torch.autograd.backward(loss)
            optimizer.step()
            run.summarize_step({"loss": loss, **losses})
            seen += len(batch) * hvd.size()
        run.summarize("speed", {"images_per_second": seen / (time.perf_counter() - start)})
        run.finish_epoch()


def make_backbone(weights: Path | None) -> nn.Module:
    """ResNet-50 with a feature pyramid."""
    # A rank's batch is too small for good statistics, so trained ones are kept, and with them the first layers.
    norm, trainable = (FrozenBatchNorm2d, 3) if weights else (nn.BatchNorm2d, 5)
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, norm_layer=norm, trainable_layers=trainable)
    # The other ranks get the weights when the run starts.
    if weights and hvd.rank() == 0:
        saved = training.read_tensors(weights)
        try:
            state = saved.get("model", saved)
            backbone.body.load_state_dict({name: it for name, it in state.items() if not name.startswith("fc.")})
        except (AttributeError, RuntimeError) as error:
            sys.exit(f"{weights} does not have the weights of ResNet-50: {error}")
    return cast(nn.Module, backbone)


def prepared(sample: coco_data.Sample, device: torch.device) -> coco_data.Sample:
    """On the device, and mirrored half of the time."""
    image = sample[0].to(device, non_blocking=True)
    target = {name: tensor.to(device, non_blocking=True) for name, tensor in sample[1].items()}
    return mirrored((image, target)) if torch.rand(()) < 0.5 else (image, target)


def mirrored(sample: coco_data.Sample) -> coco_data.Sample:
    image, target = sample
    left, top, right, bottom = target["boxes"].unbind(1)
    boxes = torch.stack([image.shape[-1] - right, top, image.shape[-1] - left, bottom], dim=1)
    return image.flip(-1), {**target, "boxes": boxes, "masks": target["masks"].flip(-1)}


if __name__ == "__main__":
    main(parser().parse_args())
