"""Horovod's exceptions."""

from sirtaki import HorovodInternalError
from sirtaki.elastic import HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]


class HorovodVersionMismatchError(ImportError):
    """Never raised, since Sirtaki is compiled against no framework."""
