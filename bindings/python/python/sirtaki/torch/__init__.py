"""Horovod's interface for PyTorch 2.1 and later: `import sirtaki.torch as hvd`."""

from sirtaki.torch import mpi_ops
from sirtaki.torch.compression import Compression
from sirtaki.torch.functions import broadcast_optimizer_state, broadcast_parameters
from sirtaki.torch.mpi_ops import *
from sirtaki.torch.optimizer import DistributedOptimizer
from sirtaki.torch.sync_batch_norm import SyncBatchNorm

__all__ = ["Compression", "DistributedOptimizer", "SyncBatchNorm", "broadcast_optimizer_state", "broadcast_parameters"]
__all__ += mpi_ops.__all__
