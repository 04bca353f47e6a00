"""Large objects that go to a worker with every case, or come back with every result."""

from __future__ import annotations

from functools import lru_cache
from typing import Any


class PickledOnce:
    """A base for a class whose objects never change.

    Each is pickled the first time that it is sent, and a process that has just received the same
    bytes gets the same object again.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle  # which a cached `kbuild compile` does not need

        state = vars(self)
        if "_pickled" not in state:
            state["_pickled"] = pickle.dumps(dict(state))
        return _unpickle, (type(self), state["_pickled"])


@lru_cache(maxsize=16)
def _unpickle(cls: type[PickledOnce], pickled: bytes) -> PickledOnce:
    import pickle

    made = object.__new__(cls)
    vars(made).update(pickle.loads(pickled))
    return made
