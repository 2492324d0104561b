"""Horovod's exceptions."""

from sirtaki import HorovodInternalError

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError"]


class HorovodVersionMismatchError(ImportError):
    """Never raised, since Sirtaki is compiled against no framework."""
