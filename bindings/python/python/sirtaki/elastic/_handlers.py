"""Saves, restores and syncs one value of a state that changes in place."""

from __future__ import annotations

import copy
from typing import Any

from sirtaki import _basics


class StateHandler:
    """Keeps a copy of `value`. Checkpoints can hold it if that copy is all in `saved`, and is plain data and tensors."""

    saved: Any

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Copies the value."""
        raise NotImplementedError

    def restore(self) -> None:
        """Puts the value back to the copy, which must stay as it is."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives the value what it has on rank 0, and leaves the copy alone."""
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        """Handles another object from now on."""
        self.value = value
        self.save()


class StateDictHandler(StateHandler):
    """For anything with `state_dict` and `load_state_dict`."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.save()

    def save(self) -> None:
        self.saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        # An optimizer takes over the very tensors that it is given.
        self.value.load_state_dict(copy.deepcopy(self.saved))

    def sync(self) -> None:
        self.value.load_state_dict(_basics.broadcast_object(self.value.state_dict(), name="(the state)"))


class ReplaceableHandler(StateDictHandler):
    """Also lets another object or None take the value's place, which is a change like any other until it is saved."""

    def set_value(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        self.kept, self.saved = self.value, copy.deepcopy(self._contents())

    def restore(self) -> None:
        self.value = self.kept
        self._become(copy.deepcopy(self.saved))

    def sync(self) -> None:
        self._become(_basics.broadcast_object(self._contents(), name="(the state)"))

    def _contents(self) -> Any:
        return None if self.value is None else self.value.state_dict()

    def _become(self, contents: Any) -> None:
        if contents is None:
            self.value = None
        else:
            self.value.load_state_dict(contents)
