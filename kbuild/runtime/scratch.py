"""Scratch memory. Each stream has its own, so calls on different streams never meet in it."""

from __future__ import annotations

import threading
from ctypes import c_size_t, c_uint64, c_void_p

from . import driver

# Past these limits, a call allocates on its stream and frees again.
_MOST_STREAMS = 64
MOST_KEPT_BYTES = 64 << 20


def allocate(dirty_bytes: int, clean_bytes: int, stream: c_void_p) -> int:
    with driver.relaxed_capture():
        start = driver.ask(c_uint64, "cuMemAllocAsync", c_size_t(dirty_bytes + clean_bytes), stream)
    if clean_bytes:
        driver.fill(start + dirty_bytes, clean_bytes, 0, stream)
    return start


class Scratch:
    """A dirty block that holds anything, and then a clean block that is zeros between calls."""

    def __init__(self, is_kept: bool) -> None:
        self.is_kept = is_kept
        self.lock = threading.Lock()
        self.dirty_address = 0
        self.clean_address = 0
        self._dirty_bytes = 0
        self._clean_bytes = 0

    def reserve(self, dirty_bytes: int, clean_bytes: int, stream: c_void_p) -> None:
        if dirty_bytes <= self._dirty_bytes and clean_bytes <= self._clean_bytes:
            return
        dirty_bytes = max(dirty_bytes, self._dirty_bytes)
        clean_bytes = max(clean_bytes, self._clean_bytes)
        start = self._replace_block(dirty_bytes, clean_bytes, stream)
        self.dirty_address = start
        self.clean_address = start + dirty_bytes
        self._dirty_bytes = dirty_bytes
        self._clean_bytes = clean_bytes

    def _replace_block(self, dirty_bytes: int, clean_bytes: int, stream: c_void_p) -> int:
        self.release(stream)
        return allocate(dirty_bytes, clean_bytes, stream)

    def release(self, stream: c_void_p) -> None:
        start = self.dirty_address
        self.dirty_address = self.clean_address = self._dirty_bytes = self._clean_bytes = 0
        if start:
            with driver.relaxed_capture():
                driver.call("cuMemFreeAsync", c_uint64(start), stream)


_KEPT: dict[tuple[int, int], Scratch] = {}


def scratch_for(context: int, stream_id: int, nbytes: int) -> Scratch:
    if nbytes > MOST_KEPT_BYTES:
        return Scratch(is_kept=False)
    key = context, stream_id
    if key not in _KEPT and len(_KEPT) >= _MOST_STREAMS:
        return Scratch(is_kept=False)
    return _KEPT.get(key) or _KEPT.setdefault(key, Scratch(is_kept=True))
