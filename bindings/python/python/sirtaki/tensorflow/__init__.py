"""Horovod's interface for TensorFlow 2 with Keras 2 or 3: `import sirtaki.tensorflow as hvd`."""

from sirtaki.tensorflow import elastic, mpi_ops
from sirtaki.tensorflow._optimizer import DistributedOptimizer
from sirtaki.tensorflow._tape import DistributedGradientTape, PartialDistributedGradientTape
from sirtaki.tensorflow.compression import Compression
from sirtaki.tensorflow.functions import allgather_object, broadcast_object, broadcast_object_fn, broadcast_variables
from sirtaki.tensorflow.mpi_ops import *
from sirtaki.tensorflow.sync_batch_norm import SyncBatchNormalization

__all__ = [
    "Compression", "DistributedGradientTape", "DistributedOptimizer", "PartialDistributedGradientTape",
    "SyncBatchNormalization", "allgather_object", "broadcast_object", "broadcast_object_fn", "broadcast_variables",
    "elastic",
]  # fmt: skip
__all__ += mpi_ops.__all__
