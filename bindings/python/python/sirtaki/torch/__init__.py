"""Horovod's interface for PyTorch 2.1 and later: `import sirtaki.torch as hvd`."""

from sirtaki._basics import *
from sirtaki.torch import elastic as elastic
from sirtaki.torch.compression import Compression as Compression
from sirtaki.torch.functions import *
from sirtaki.torch.mpi_ops import *
from sirtaki.torch.optimizer import DistributedOptimizer as DistributedOptimizer
from sirtaki.torch.sync_batch_norm import SyncBatchNorm as SyncBatchNorm
