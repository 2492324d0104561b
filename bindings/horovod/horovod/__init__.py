"""Horovod's names, leading to Sirtaki."""

from horovod.runner import run

__all__ = ["run"]
# The release whose interface this is.
__version__ = "0.28.1"
