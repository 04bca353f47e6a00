"""Scratch memory that belongs to a CUDA graph.

A node that cleared it would cost each call microseconds in every replay, and would keep a kernel
from starting while the one ahead of it ends. So it is allocated during the capture, and lasts as
long as the graph. The calls that were captured on one stream share it.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint64, c_void_p

from . import driver
from .scratch import MOST_KEPT_BYTES, Scratch, allocate

_NON_BLOCKING_STREAM = 1
_NO_DESTRUCTOR_SYNC = 1
_MOVE_REFERENCE = 1
_SEMAPHORE_BYTES = 64  # at least those of a sem_t

_libc = ctypes.CDLL(None)
_libc.malloc.restype = c_void_p


@contextlib.contextmanager
def _uncaptured_stream() -> Iterator[c_void_p]:
    """Give a new stream, and wait for what was put on it."""
    with driver.relaxed_capture():
        stream = c_void_p(driver.ask(c_void_p, "cuStreamCreate", _NON_BLOCKING_STREAM))
        try:
            yield stream
            driver.call("cuStreamSynchronize", stream)
        finally:
            driver.call("cuStreamDestroy_v2", stream)


class _GraphScratch(Scratch):
    def __init__(self, graph: c_void_p) -> None:
        super().__init__(is_kept=True)
        self._blocks: list[int] = []  # Earlier nodes still use those that later calls outgrew.
        # The driver posts this once the graph and its instances are gone. It does so from a thread
        # of its own, which may neither call CUDA nor wait for Python's lock.
        self._ended = c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
        _libc.sem_init(self._ended, 0, 0)
        arguments = self._ended, _libc.sem_post, 1, _NO_DESTRUCTOR_SYNC
        owner = c_void_p(driver.ask(c_void_p, "cuUserObjectCreate", *arguments))
        driver.call("cuGraphRetainUserObject", graph, owner, 1, _MOVE_REFERENCE)

    def _replace_block(self, dirty_bytes: int, clean_bytes: int, stream: c_void_p) -> int:
        with _uncaptured_stream() as own_stream:
            self._blocks.append(allocate(dirty_bytes, clean_bytes, own_stream))
        return self._blocks[-1]

    def free_if_ended(self) -> bool:
        if _libc.sem_trywait(self._ended) != 0:
            return False
        _libc.free(self._ended)
        with _uncaptured_stream() as stream:
            for block in self._blocks:
                driver.call("cuMemFreeAsync", c_uint64(block), stream)
        return True


# The keys are a context, a capture, a stream and a thread. One handle stands for each thread's own
# default stream.
_OF_GRAPHS: dict[tuple[int, int, int | None, int], _GraphScratch] = {}
_lock = threading.Lock()


def scratch_in_capture(context: int, stream: c_void_p, nbytes: int) -> Scratch:
    """Return the scratch for a call that is being captured, and free that of graphs that ended."""
    status, capture, graph = c_int(), c_uint64(), c_void_p()
    answers = byref(status), byref(capture), byref(graph)
    driver.call("cuStreamGetCaptureInfo_v2", stream, *answers, None, None)
    if nbytes > MOST_KEPT_BYTES or not graph:  # A capture that has failed has no graph.
        return Scratch(is_kept=False)
    key = context, capture.value, stream.value, threading.get_ident()
    with _lock:
        if key not in _OF_GRAPHS:
            for other in [each for each in _OF_GRAPHS if each[0] == context]:
                if _OF_GRAPHS[other].free_if_ended():
                    del _OF_GRAPHS[other]
            _OF_GRAPHS[key] = _GraphScratch(graph)
        return _OF_GRAPHS[key]
