"""`sirtaki.torch`, with its submodules."""

import sys

from sirtaki.torch import *
from sirtaki.torch import compression, elastic, functions, mpi_ops, optimizer, sync_batch_norm
from sirtaki.torch.elastic import sampler as _sampler
from sirtaki.torch.elastic import state as _state

for _module in (compression, elastic, _sampler, _state, functions, mpi_ops, optimizer, sync_batch_norm):
    sys.modules[_module.__name__.replace("sirtaki", "horovod", 1)] = _module
