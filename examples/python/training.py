"""What the long training jobs share: options, batches, the learning rate, checkpoints and summaries."""

from __future__ import annotations

import argparse
import math
import os
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torch.utils.tensorboard import SummaryWriter

import sirtaki.torch as hvd


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a number from 0")
    return float(text)


def common_parser(name: str, description: str) -> argparse.ArgumentParser:
    """The caller sets the defaults of the schedule, which depend on the model."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR")
    add("--checkpoints", type=Path, default=Path("checkpoints", name), metavar="DIR", help="to save in and resume from")
    add("--logs", type=Path, default=Path("logs", name), metavar="DIR", help="for TensorBoard")
    add("--log-every", type=count, default=50, metavar="N", help="steps from one summary to the next")
    add("--epochs", type=count, metavar="N", help="in all, with those of the checkpoint")
    add("--batch-size", type=count, metavar="N", help="on each rank")
    add("--learning-rate", type=amount, metavar="RATE", help="for each sample; it is multiplied by the whole batch")
    add("--warmup-epochs", type=amount, metavar="EPOCHS", help="over which the rate rises from zero")
    add("--decay-epochs", type=count, nargs="*", metavar="N", help="after each of which the rate falls tenfold")
    add("--loaders", type=int, default=4, choices=range(65), metavar="N", help="processes that read for each rank")
    add("--fp16-allreduce", action="store_true", help="send gradients as float16")
    return parser


def join_job() -> torch.device:
    """Returns this rank's device."""
    hvd.init()
    torch.manual_seed(hvd.rank())
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(hvd.local_rank())
    return torch.device("cuda", hvd.local_rank())


def distributed_sgd(model: nn.Module, options: argparse.Namespace) -> Any:
    """Its learning rate is left to `Run.batches`."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trainable, lr=0.0, momentum=0.9, weight_decay=1e-4)
    compression = hvd.Compression.fp16 if options.fp16_allreduce else hvd.Compression.none
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression=compression)


def learning_rate(options: argparse.Namespace, ranks: int, epochs_done: float) -> float:
    """Linear scaling with a warm-up, after Goyal et al., "Accurate, Large Minibatch SGD" (2017)."""
    warmup = min(1.0, epochs_done / options.warmup_epochs) if options.warmup_epochs else 1.0
    decay = 0.1 ** sum(epochs_done > epoch for epoch in options.decay_epochs)
    return float(options.learning_rate * options.batch_size * ranks * warmup * decay)


def read_tensors(path: Path) -> Any:
    """What `torch.save` wrote. It runs no code from the file."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, LookupError, RuntimeError, pickle.UnpicklingError) as error:
        sys.exit(f"could not read {path}: {error!r}")


class Run:
    """A job's progress, from the last checkpoint on. Only rank 0 touches its files, so they need no shared storage."""

    def __init__(self, options: argparse.Namespace, facts: dict[str, Any], **parts: Any) -> None:
        """`parts` have a `state_dict`, and include `model` and `optimizer`. A checkpoint must have the same `facts`."""
        self.options, self.facts, self.parts = options, facts, parts
        self.path: Path = options.checkpoints / "checkpoint.pt"
        self.epoch = self.step = 0
        self.is_summary_due = False
        self._resume()
        self.writer: Any = None
        if hvd.rank() == 0:
            # A folder that cannot be made should fail now, and not after the first epoch.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # TensorBoard then hides what an interrupted job wrote after its last checkpoint.
            self.writer = SummaryWriter(options.logs, purge_step=self.step + 1)

    def _resume(self) -> None:
        saved = read_tensors(self.path) if hvd.rank() == 0 and self.path.exists() else None
        saved = hvd.broadcast_object(saved, root_rank=0, name="checkpoint")
        if saved is None:
            hvd.broadcast_parameters(self.parts["model"].state_dict(), root_rank=0)
            return
        if changed := [name for name, value in self.facts.items() if saved.get(name) != value]:
            sys.exit(f"{self.path} is from a job that differs in {', '.join(changed)}; give other --checkpoints")
        for name, part in self.parts.items():
            # A GradScaler that was turned off has saved nothing.
            if saved[name]:
                part.load_state_dict(saved[name])
        self.epoch, self.step = saved["epoch"], saved["step"]
        if hvd.rank() == 0:
            print(f"resuming after epoch {self.epoch} from {self.path}", flush=True)

    def batches(self, dataset: Dataset[Any], **loading: Any) -> Iterator[Any]:
        """This rank's batches of the next epoch, with the learning rate set for each. All ranks get equally many."""
        options = self.options
        sampler: DistributedSampler[Any] = DistributedSampler(dataset, hvd.size(), hvd.rank(), drop_last=True)
        sampler.set_epoch(self.epoch)
        loader = DataLoader(
            dataset,
            options.batch_size,
            sampler=sampler,
            num_workers=options.loaders,
            pin_memory=torch.cuda.is_available(),
            drop_last=True,
            **loading,
        )
        if len(loader) == 0:
            sys.exit(f"--batch-size {options.batch_size} is more than the {len(sampler)} images that each rank has")
        # Augmentation differs between ranks and epochs, and is the same whether or not the job was interrupted.
        torch.manual_seed(self.epoch * hvd.size() + hvd.rank())
        for done, batch in enumerate(loader, start=1):
            for group in self.parts["optimizer"].param_groups:
                group["lr"] = learning_rate(options, hvd.size(), self.epoch + done / len(loader))
            self.step += 1
            self.is_summary_due = self.step % options.log_every == 0 or done == len(loader)
            yield batch

    def summarize_step(self, losses: dict[str, Tensor]) -> None:
        """Reports the ranks' average losses, but only now and then, since reading them makes the host wait for a GPU."""
        if self.is_summary_due:
            averages = hvd.allreduce(torch.stack(list(losses.values())).detach().float(), name="losses").tolist()
            if not all(map(math.isfinite, averages)):
                sys.exit(f"the loss is {sum(averages)} at step {self.step}; lower --learning-rate")
            rate = self.parts["optimizer"].param_groups[0]["lr"]
            self.summarize("train", {**dict(zip(losses, averages)), "learning_rate": rate})

    def summarize(self, section: str, values: dict[str, float]) -> None:
        if hvd.rank() == 0:
            for name, value in values.items():
                self.writer.add_scalar(f"{section}/{name}", value, self.step)
            self.writer.flush()
            text = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
            print(f"epoch {self.epoch + 1}, step {self.step}, {section}: {text}", flush=True)

    def finish_epoch(self) -> None:
        """Replaces the checkpoint all at once, so that a job that is killed meanwhile still has the previous one."""
        self.epoch += 1
        if hvd.rank() == 0:
            states = {name: part.state_dict() for name, part in self.parts.items()}
            partial = self.path.with_suffix(".partial")
            with partial.open("wb") as file:
                torch.save({**self.facts, **states, "epoch": self.epoch, "step": self.step}, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
