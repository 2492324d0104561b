"""What a collective raises. A fault in one rank's own arguments or settings is a ValueError instead."""


class CollectiveError(RuntimeError):
    """An operation among several ranks failed. Horovod calls it HorovodInternalError."""


class MismatchError(CollectiveError):
    """The ranks disagree on an operation, or wait for different ones. No tensor has changed, and the job goes on."""


class PeerLostError(CollectiveError):
    """A rank died, froze or was cut off, which ends the job. Tensors in flight may hold anything."""
