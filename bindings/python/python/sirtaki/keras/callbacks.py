"""Horovod's callbacks for `model.fit`. Their `device` has no effect."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Callable, Optional

import numpy as np

from sirtaki import _basics, _state
from sirtaki._state import ProcessSet, global_process_set
from sirtaki.keras._functions import broadcast_global_variables
from sirtaki.tensorflow._keras import keras, momenta_with_rate
from sirtaki.tensorflow.mpi_ops import grouped_allreduce

__all__ = [
    "BestModelCheckpoint", "BroadcastGlobalVariablesCallback", "LearningRateScheduleCallback",
    "LearningRateWarmupCallback", "MetricAverageCallback",
]  # fmt: skip

Logs = Optional[dict[str, Any]]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Starts all ranks from the weights and the optimizer state of `root_rank`, but for `local_variables`.

    It broadcasts before the first batch, and again after it, for the variables that only that batch creates.
    """

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Iterable[Any] | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__()
        self.root_rank, self.process_set = root_rank, process_set
        self.local_variables = list(local_variables or [])
        self.broadcast_done = False
        _state.restartable.add(self)

    def _restart(self) -> None:
        """Broadcasts again in a new generation of an elastic job, as a newcomer will."""
        self.broadcast_done = False

    def register_local_var(self, var: Any) -> None:
        """Leaves `var` as it is on each rank."""
        self.local_variables.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.broadcast_done:
            return
        # A rank that has loaded a checkpoint may have built its model while the others have not.
        if len(set(_basics.allgather_object(self.model.built, process_set=self.process_set))) == 1:
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast()
            self.broadcast_done = True

    def _broadcast(self) -> None:
        broadcast_global_variables(self.root_rank, self.model, self.local_variables, self.process_set)


class MetricAverageCallback(keras.callbacks.Callback):
    """Replaces an epoch's metrics with their averages over the ranks, for the callbacks that come after it.

    A metric that some rank lacks, as when only one validates, stays as it is.
    """

    def __init__(self, device: str = "", process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self.process_set = process_set

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        numeric = {name for name, value in logs.items() if np.asarray(value).dtype.kind in "biuf"}
        names = sorted(set.intersection(*_basics.allgather_object(numeric, process_set=self.process_set)))
        values = [np.asarray(logs[name], np.float64) for name in names]
        for name, average in zip(names, grouped_allreduce(values, process_set=self.process_set)):
            logs[name] = average.numpy() if average.shape.rank else float(average)


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, from `start_epoch` until before `end_epoch`.

    `multiplier` may be a constant. Without `staircase`, the rate changes with each batch and `epoch` has a fraction.
    `momentum_correction` rescales the momentum that was gathered at the old rate (Goyal et al., 2017, section 3).
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr must be a number, not None")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.multiplier: Callable[[float], float] = multiplier if callable(multiplier) else lambda _: multiplier
        self.staircase = staircase or not callable(multiplier)
        self.momentum_correction, self.steps_per_epoch = momentum_correction, steps_per_epoch
        self.current_epoch = 0

    def _steps(self) -> int:
        steps: int | None = self.steps_per_epoch or (getattr(self, "params", None) or {}).get("steps")
        if not steps:
            raise ValueError(f"the length of an epoch is unknown; pass steps_per_epoch to {type(self).__name__}")
        return steps

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.initial_lr * self.multiplier(epoch + batch / self._steps()))
        elif batch == 0:
            self._set_rate(self.initial_lr * self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return float(self.model.optimizer.learning_rate.numpy())

    def _set_rate(self, rate: float) -> None:
        old_rate = self._rate()
        self.model.optimizer.learning_rate = rate
        if self.momentum_correction and old_rate > 0:
            for momentum in momenta_with_rate(self.model.optimizer):
                momentum.assign(momentum * (rate / old_rate))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate evenly from `initial_lr / size()` to `initial_lr`, over the first `warmup_epochs`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # Counted to the end of the batch, so that the last one has the full rate.
            progress = min((epoch + 1 / self._steps()) / warmup_epochs, 1)
            return (1 + progress * (_basics.size() - 1)) / _basics.size()

        super().__init__(initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch)
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and _basics.rank() == 0 and epoch < (self.end_epoch or 0) <= epoch + 1:
            print(f"\nEpoch {epoch + 1}: finished gradual learning rate warmup to {self._rate():g}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Keeps the best model so far in `filepath`, which may also be set later. Give it to one rank."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: int | str = "epoch",
        filepath: str | os.PathLike[str] | None = None,
    ) -> None:
        # Keras insists on a path with the right ending from the start.
        path = filepath or ("best.weights.h5" if save_weights_only else "best.keras")
        super().__init__(path, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = filepath and os.fspath(filepath)

    def on_train_begin(self, logs: Logs = None) -> None:
        if not self.filepath:
            raise ValueError("BestModelCheckpoint has no filepath; pass one, or set it before fit()")
        super().on_train_begin(logs)
