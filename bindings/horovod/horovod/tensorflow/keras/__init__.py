"""`sirtaki.keras`, with its callbacks."""

import sys

from sirtaki.keras import *
from sirtaki.keras import __all__ as __all__
from sirtaki.keras import callbacks

sys.modules[f"{__name__}.callbacks"] = callbacks
