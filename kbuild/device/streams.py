"""Streams whose work is queued first and then let go, so that the host's pace hardly shows."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver

from kbuild.device.cuda import CudaDevice, checked

# A stream's queue holds about a thousand launches, and the host blocks on one more.
_MOST_QUEUED = 400
_STAGGER_S = 20e-6  # so that the streams' first kernels start in order
_RESCUE_S = 5.0


class Streams:
    def __init__(self, device: CudaDevice, scope: ExitStack, priorities: Mapping[str, int]) -> None:
        self._device, self._scope, self._turn = device, scope, 0
        self._handles: dict[str, int] = {}
        for name, priority in priorities.items():  # the driver clamps it to the card's range
            stream = checked(driver.cuStreamCreateWithPriority(1, -priority))
            scope.callback(driver.cuStreamDestroy, stream)
            self._handles[name] = int(stream)
        memory = checked(
            driver.cuMemHostAlloc(4 * len(priorities), driver.CU_MEMHOSTALLOC_DEVICEMAP)
        )
        scope.callback(driver.cuMemFreeHost, memory)
        self._gates = (ctypes.c_uint32 * len(priorities)).from_address(int(memory))
        self._gates[:] = [0] * len(priorities)
        self._mapped = int(checked(driver.cuMemHostGetDevicePointer(memory, 0)))

    def handle(self, name: str) -> int:
        return self._handles[name]

    def mark(self, name: str) -> Any:
        event = checked(driver.cuEventCreate(0))
        self._scope.callback(driver.cuEventDestroy, event)
        checked(driver.cuEventRecord(event, self._handles[name]))
        return event

    def between(self, first: Any, second: Any) -> float:
        """In microseconds."""
        return 1000 * float(checked(driver.cuEventElapsedTime(first, second)))

    def release(self, feeds: Mapping[str, Iterator[int]], time_limit: float) -> None:
        """Run each stream's feed, which queues launches and yields their number, and wait.

        Their modules must have been loaded: loading one waits for every stream.
        """
        self._turn += 1
        for gate, name in enumerate(feeds):
            stream, address = self._handles[name], self._mapped + 4 * gate
            checked(driver.cuStreamWaitValue32(stream, address, self._turn, 0))

        def open_gates() -> None:
            for gate in range(len(feeds)):
                self._gates[gate] = self._turn
                until = time.perf_counter() + _STAGGER_S
                while time.perf_counter() < until:
                    pass

        # If queueing ever waits for the GPU, the GPU must not go on waiting for the gates.
        rescue = threading.Timer(_RESCUE_S, open_gates)
        rescue.start()
        try:
            for feed in feeds.values():
                queued = 0
                while queued < _MOST_QUEUED and (count := next(feed, 0)):
                    queued += count
        finally:
            open_gates()
            rescue.cancel()
        rest = list(feeds.values())
        while rest := [feed for feed in rest if next(feed, 0)]:
            pass
        for name in feeds:
            self._device.wait(time_limit, self._handles[name])
