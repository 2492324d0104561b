"""Collective communication for data-parallel training. This module works on NumPy arrays.

    import numpy as np
    import sirtaki

    sirtaki.init()
    print(sirtaki.allreduce(np.full(3, float(sirtaki.rank()))))

`sirtaki.torch`, `sirtaki.tensorflow` and `sirtaki.keras` have Horovod's interfaces.
"""

from sirtaki import _basics, _native
from sirtaki._arrays import (
    allgather,
    allgather_async,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    alltoall,
    alltoall_async,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    reducescatter,
    reducescatter_async,
)
from sirtaki._basics import *
from sirtaki._operations import poll, synchronize
from sirtaki._run import run

__version__ = _native.VERSION
__all__ = [
    "allgather", "allgather_async", "allreduce", "allreduce_", "allreduce_async", "allreduce_async_", "alltoall",
    "alltoall_async", "broadcast", "broadcast_", "broadcast_async", "broadcast_async_", "poll", "reducescatter",
    "reducescatter_async", "run", "synchronize",
]  # fmt: skip
__all__ += _basics.__all__
