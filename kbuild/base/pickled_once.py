"""Large objects that go to a worker with every case, or come back with every result."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple


class PickledOnce:
    """A base for a class whose objects never change.

    Each is pickled the first time that it is sent, and a process that has just received the same
    bytes gets the same object again.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle  # which a cached `kbuild compile` does not need

        state = vars(self)
        if "_pickled" not in state:
            data = pickle.dumps(dict(state))
            state["_pickled"] = _Pickled(hash(data), data)
        return _unpickle, (type(self), state["_pickled"])


class _Pickled(NamedTuple):
    """It may have megabytes, so its hash is sent along and not computed at each arrival."""

    data_hash: int
    data: bytes

    def __hash__(self) -> int:
        return self.data_hash


@lru_cache(maxsize=16)
def _unpickle(cls: type[PickledOnce], pickled: _Pickled) -> PickledOnce:
    import pickle

    made = object.__new__(cls)
    vars(made).update(pickle.loads(pickled.data))
    return made
