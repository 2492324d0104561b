"""Horovod's interface for Keras 2 or 3 on TensorFlow: `import sirtaki.keras as hvd`."""

from sirtaki import _basics
from sirtaki._basics import *
from sirtaki.keras import callbacks, elastic
from sirtaki.keras._functions import allgather, allreduce, broadcast, broadcast_global_variables, reducescatter
from sirtaki.keras._optimizer import DistributedOptimizer, PartialDistributedOptimizer, load_model
from sirtaki.tensorflow import Compression, SyncBatchNormalization

__all__ = [
    "Compression", "DistributedOptimizer", "PartialDistributedOptimizer", "SyncBatchNormalization", "allgather",
    "allreduce", "broadcast", "broadcast_global_variables", "callbacks", "elastic", "load_model", "reducescatter",
]  # fmt: skip
__all__ += _basics.__all__
