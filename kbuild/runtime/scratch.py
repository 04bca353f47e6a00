"""Scratch memory. Each stream has its own, so calls on different streams never meet in it."""

from __future__ import annotations

import threading
from ctypes import c_size_t, c_uint64, c_void_p

from kbuild.runtime import driver

# Past these, a call allocates on its stream and frees again, as it does in a graph.
_MOST_STREAMS, _MOST_BYTES = 64, 64 << 20


class Scratch:
    """Two blocks. The second is for `clean` buffers, so it is all zeros between calls."""

    def __init__(self, is_kept: bool) -> None:
        self.is_kept, self.lock = is_kept, threading.Lock()
        self.addresses, self.sizes = (0, 0), (0, 0)

    def reserve(self, sizes: tuple[int, int], stream: c_void_p) -> None:
        if sizes[0] <= self.sizes[0] and sizes[1] <= self.sizes[1]:
            return
        dirty, clean = map(max, sizes, self.sizes)
        self.release(stream)
        start = driver.ask(c_uint64, "cuMemAllocAsync", c_size_t(dirty + clean), stream)
        if clean:
            driver.clear(start + dirty, clean, stream)
        self.addresses, self.sizes = (start, start + dirty), (dirty, clean)

    def release(self, stream: c_void_p) -> None:
        start, self.addresses, self.sizes = self.addresses[0], (0, 0), (0, 0)
        if start:
            driver.call("cuMemFreeAsync", c_uint64(start), stream)


_KEPT: dict[tuple[int, int], Scratch] = {}


def scratch_for(context: int, stream_id: int | None, nbytes: int) -> Scratch:
    """`stream_id` is None during a capture: a graph may be replayed on any stream."""
    if stream_id is None or nbytes > _MOST_BYTES:
        return Scratch(is_kept=False)
    key = context, stream_id
    if key not in _KEPT and len(_KEPT) >= _MOST_STREAMS:
        return Scratch(is_kept=False)
    return _KEPT.get(key) or _KEPT.setdefault(key, Scratch(is_kept=True))
