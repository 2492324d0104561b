"""Horovod's elastic interface for Keras, with all of `sirtaki.elastic`. The callbacks may come in any order."""

from __future__ import annotations

from typing import Any

from sirtaki import elastic
from sirtaki.elastic import *
from sirtaki.elastic import ObjectState, State
from sirtaki.keras.callbacks import Logs
from sirtaki.tensorflow._keras import Optimizer, keras
from sirtaki.tensorflow.elastic import TensorFlowKerasState

__all__ = ["CommitStateCallback", "KerasState", "UpdateBatchStateCallback", "UpdateEpochStateCallback"]
__all__ += elastic.__all__

# To `fit` it is a true `stop_training`, and it can be told from the one that another callback sets.
_END_OF_EPOCH = object()


class KerasState(TensorFlowKerasState):
    """An `ObjectState` that also copies a model, which must be built, and an optimizer, by default the model's."""

    def __init__(self, model: keras.Model, optimizer: Optimizer | None = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)


class CommitStateCallback(keras.callbacks.Callback):
    """Commits after every `batches_per_commit` batches, and after each epoch.

    It does so when the next batch begins or `fit` ends, so that the other callbacks have counted the last one.
    """

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        if batches_per_commit < 1:
            raise ValueError(f"batches_per_commit must be at least 1, not {batches_per_commit}")
        self.state, self.batches_per_commit = state, batches_per_commit
        self.batches_remaining = batches_per_commit

    def on_train_begin(self, logs: Logs = None) -> None:
        # A newcomer must commit at the same batches as the others.
        self.batches_remaining = self.batches_per_commit

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._commit_if_due()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.batches_remaining -= 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.batches_remaining = 0

    def on_train_end(self, logs: Logs = None) -> None:
        self._commit_if_due()

    def _commit_if_due(self) -> None:
        if self.batches_remaining <= 0:
            self.batches_remaining = self.batches_per_commit
            self.state.commit()


class UpdateBatchStateCallback(keras.callbacks.Callback):
    """Keeps in `state.batch` how many of the epoch's batches are done, and shortens an epoch that is resumed by those."""

    def __init__(self, state: ObjectState) -> None:
        super().__init__()
        self.state, self._skipped = state, 0

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._skipped = self.state.batch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch, steps = self._skipped + batch + 1, self.params.get("steps")
        if self._skipped and steps and self.state.batch >= steps:
            self.model.stop_training = self.model.stop_training or _END_OF_EPOCH

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0
        if self.model.stop_training is _END_OF_EPOCH:
            self.model.stop_training = False


class UpdateEpochStateCallback(keras.callbacks.Callback):
    """Keeps in `state.epoch` how many epochs are done. Give `fit` that as `initial_epoch`, or take it off `epochs`."""

    def __init__(self, state: ObjectState) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
