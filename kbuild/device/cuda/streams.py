"""Streams that wait at a gate while their work is queued, so that the host's pace hardly shows.

pycuda's streams have no priorities, so these are the driver's own. They are used within a device's
scope, which reports the driver's errors.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from ctypes import byref, c_float, c_size_t, c_uint, c_uint64, c_void_p

from kbuild.device.protocol import TimingDevice
from kbuild.runtime import driver

_MOST_QUEUED = 400  # a stream's queue holds about a thousand launches, and then the host blocks
_STAGGER_SECONDS = 20e-6  # between two gates, so that the streams' first kernels start in order
_RESCUE_SECONDS = 5.0
_STREAM_NON_BLOCKING = 1
_HOST_ALLOC_DEVICE_MAP = 2
_WAIT_UNTIL_AT_LEAST = 0
_GATE_BYTES = 4


class CudaStreams:
    def __init__(
        self, device: TimingDevice, scope: ExitStack, priorities: Mapping[str, int]
    ) -> None:
        self._device = device
        self._scope = scope
        self._handles: dict[str, int] = {}
        cuda = driver.library()
        for name, priority in priorities.items():
            # For the driver, a lower number goes first. It clamps that to the card's range.
            handle = driver.ask(
                c_void_p, "cuStreamCreateWithPriority", _STREAM_NON_BLOCKING, -priority
            )
            scope.callback(cuda.cuStreamDestroy_v2, c_void_p(handle))
            self._handles[name] = handle
        # A gate is a word of host memory. Its stream waits until that holds the round's number.
        size = c_size_t(_GATE_BYTES * len(priorities))
        memory = driver.ask(c_void_p, "cuMemHostAlloc", size, _HOST_ALLOC_DEVICE_MAP)
        scope.callback(cuda.cuMemFreeHost, c_void_p(memory))
        self._gates = (ctypes.c_uint32 * len(priorities)).from_address(memory)
        self._gates[:] = [0] * len(priorities)
        self._gates_on_gpu = driver.ask(
            c_uint64, "cuMemHostGetDevicePointer_v2", c_void_p(memory), 0
        )
        self._round = 0

    def handle(self, name: str) -> int:
        return self._handles[name]

    def record_event(self, name: str) -> int:
        event = driver.ask(c_void_p, "cuEventCreate", 0)
        self._scope.callback(driver.library().cuEventDestroy_v2, c_void_p(event))
        driver.call("cuEventRecord", c_void_p(event), c_void_p(self._handles[name]))
        return event

    def elapsed_us(self, first_event: int, second_event: int) -> float:
        milliseconds = c_float()
        events = c_void_p(first_event), c_void_p(second_event)
        driver.call("cuEventElapsedTime_v2", byref(milliseconds), *events)
        return 1000 * milliseconds.value

    def release(self, feeds: Mapping[str, Iterator[int]], time_limit: float) -> None:
        """The feeds' kernels must have been loaded, since loading one waits for every stream."""
        self._round += 1
        for gate, name in enumerate(feeds):
            stream = c_void_p(self._handles[name])
            word = c_uint64(self._gates_on_gpu + _GATE_BYTES * gate)
            driver.call(
                "cuStreamWaitValue32_v2", stream, word, c_uint(self._round), _WAIT_UNTIL_AT_LEAST
            )

        def open_gates() -> None:
            for gate in range(len(feeds)):
                self._gates[gate] = self._round
                until = time.perf_counter() + _STAGGER_SECONDS
                while time.perf_counter() < until:
                    pass

        # If queueing ever waits for the GPU, the GPU must not go on waiting for the gates.
        rescue = threading.Timer(_RESCUE_SECONDS, open_gates)
        rescue.start()
        try:
            for feed in feeds.values():
                queued = 0
                while queued < _MOST_QUEUED and (count := next(feed, 0)):
                    queued += count
        finally:
            open_gates()
            rescue.cancel()
        unfinished = list(feeds.values())
        while unfinished:  # the rest is queued in turns, while the GPU runs
            unfinished = [feed for feed in unfinished if next(feed, 0)]
        for name in feeds:
            self._device.wait(time_limit, self._handles[name])
