"""`sirtaki.torch`, with its submodules."""

import sys

from sirtaki.torch import *
from sirtaki.torch import compression, functions, mpi_ops, optimizer, sync_batch_norm

for _module in (compression, functions, mpi_ops, optimizer, sync_batch_norm):
    sys.modules[_module.__name__.replace("sirtaki", "horovod", 1)] = _module
