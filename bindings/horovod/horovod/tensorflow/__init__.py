"""`sirtaki.tensorflow`, with its submodules."""

import sys

from sirtaki.tensorflow import *
from sirtaki.tensorflow import __all__ as __all__
from sirtaki.tensorflow import compression, elastic, functions, mpi_ops, sync_batch_norm

for _module in (compression, elastic, functions, mpi_ops, sync_batch_norm):
    sys.modules[_module.__name__.replace("sirtaki", "horovod", 1)] = _module
