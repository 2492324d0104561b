"""Horovod's interface for PyTorch 2.1 and later: `import sirtaki.torch as hvd`."""

import os

from sirtaki import _basics
from sirtaki._basics import *
from sirtaki.torch import _extras, elastic, functions, mpi_ops
from sirtaki.torch._communicator import Communicator
from sirtaki.torch._extras import *
from sirtaki.torch.compression import Compression
from sirtaki.torch.functions import *
from sirtaki.torch.mpi_ops import *
from sirtaki.torch.optimizer import DistributedOptimizer
from sirtaki.torch.sync_batch_norm import SyncBatchNorm

__all__ = ["Communicator", "Compression", "DistributedOptimizer", "SyncBatchNorm", "elastic"]
__all__ += _basics.__all__
__all__ += _extras.__all__
__all__ += functions.__all__
__all__ += mpi_ops.__all__

if os.environ.get("SIRTAKI_MASTER"):
    from sirtaki.torch.distributed import _elastic

    _elastic.install()
