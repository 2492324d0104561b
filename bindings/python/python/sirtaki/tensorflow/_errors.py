"""What a collective raises in eager mode: Sirtaki's exceptions, each of which is one of TensorFlow's too."""

from __future__ import annotations

import tensorflow as tf

from sirtaki import errors


class CollectiveError(tf.errors.FailedPreconditionError, errors.CollectiveError):
    pass


class MismatchError(CollectiveError, errors.MismatchError):
    pass


class PeerLostError(CollectiveError, errors.PeerLostError):
    pass


class InvalidArgumentError(tf.errors.InvalidArgumentError, ValueError):
    pass


def for_tensorflow(error: errors.CollectiveError | ValueError) -> Exception:
    kinds = (
        (MismatchError, errors.MismatchError),
        (PeerLostError, errors.PeerLostError),
        (InvalidArgumentError, ValueError),
    )
    both: Exception = next((ours for ours, kind in kinds if isinstance(error, kind)), CollectiveError)(
        None, None, str(error)
    )
    both.args = error.args
    return both
