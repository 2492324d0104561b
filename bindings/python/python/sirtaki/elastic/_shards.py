"""The ledger of which samples are done."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from sirtaki import _basics, _native


@dataclass(frozen=True)
class Batch:
    """One rank's part of a step."""

    # The indices of this rank's samples. There may be none, if the step has fewer samples than ranks.
    samples: list[int]
    # The number of samples on all ranks together.
    len: int


class Shards:
    """Deals out `samples` samples in shards, so that each counts exactly once in an epoch however the workers change.

    Put it in a state, so that a step that is rolled back gives its samples back. With a `seed`, each epoch has a new
    order; `by_shard` then keeps a shard's samples together, as in one file.
    """

    def __init__(self, samples: int, shard_size: int, *, seed: int | None = None, by_shard: bool = False) -> None:
        if samples < 1 or shard_size < 1:
            raise ValueError(f"{samples} samples cannot be cut into shards of {shard_size}")
        self._ledger = _native.Shards(samples, shard_size, None if seed is None else seed % 2**64, by_shard)
        self._samples = samples

    @property
    def epoch(self) -> int:
        """The present epoch, from 0."""
        return self._ledger.epoch()

    @property
    def remaining(self) -> int:
        """How many samples of this epoch are not done."""
        return self._ledger.remaining()

    def next_batch(self, batch_size: int) -> Batch | None:
        """Counts the next `batch_size` samples as done and gives this rank's part, or None at the end of the epoch.

        All ranks must call it alike. It sends nothing, and only an epoch's last batch is short.
        """
        if batch_size < 1:
            raise ValueError(f"a batch must have at least 1 sample, not {batch_size}")
        batch = self._ledger.next_batch(batch_size, _basics.rank(), _basics.size())
        return None if batch is None else Batch(*batch)

    def next_epoch(self) -> None:
        """Starts the next epoch, whatever remains of this one."""
        self._ledger.next_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The whole ledger as plain data."""
        ledger: dict[str, Any] = json.loads(self._ledger.save())
        return ledger

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Becomes the ledger that `state_dict` gave, which must be of as many samples."""
        self._ledger.load(json.dumps(state_dict))

    __setstate__ = load_state_dict

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._samples, 1), self.state_dict()
