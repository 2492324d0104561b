"""Collective communication for data-parallel training. This module works on NumPy arrays.

    import numpy as np
    import sirtaki

    sirtaki.init()
    print(sirtaki.allreduce(np.full(3, float(sirtaki.rank()))))

`sirtaki.torch`, `sirtaki.tensorflow` and `sirtaki.keras` have Horovod's interfaces.
"""

from sirtaki import _native
from sirtaki import elastic as elastic
from sirtaki._arrays import *
from sirtaki._basics import *
from sirtaki._operations import poll as poll
from sirtaki._operations import synchronize as synchronize
from sirtaki._run import run as run

__version__ = _native.VERSION
