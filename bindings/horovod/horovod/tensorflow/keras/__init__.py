"""`sirtaki.keras`, with its submodules."""

import sys

from sirtaki.keras import *
from sirtaki.keras import __all__ as __all__
from sirtaki.keras import callbacks, elastic

sys.modules[f"{__name__}.callbacks"] = callbacks
sys.modules[f"{__name__}.elastic"] = elastic
