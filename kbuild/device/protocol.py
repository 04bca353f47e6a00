"""What a device offers. The commands use nothing else of one, so a test can supply its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kbuild.base.errors import CannotRun, CheckFailed
from kbuild.device.monitor import Clocks
from kbuild.device.observations import Observations, Writer
from kbuild.device.program import Program
from kbuild.hardware.target import Target
from kbuild.plan.artifact import Place

Array = np.ndarray[Any, Any]
Addresses = Mapping[str, int]  # of each buffer, by its name
ALL_LAUNCHES = slice(None)


class KernelFailed(CheckFailed):
    """A kernel gave a wrong result, or faulted."""

    observations: Observations | None = None  # what the runs had shown, if that was collected


class KernelFault(KernelFailed):
    """A kernel did something that no correct kernel does."""


class MisalignedAccess(KernelFault):
    """A kernel used an address that is not aligned as its instruction needs."""


class AbsentLane(KernelFault):
    """A warp's instruction needed a lane that did not take part."""


class UnwrittenRead(KernelFault):
    """A kernel used a value from memory that nothing had written."""


class DeviceLost(KernelFault):
    """A fault after which the device is of no more use to this process."""


class LostToMisalignedAccess(MisalignedAccess, DeviceLost):
    """A GPU does not recover from a misaligned access, though the CPU device does."""


class TimedOut(DeviceLost):
    """A kernel did not end."""


class MissingInstruction(CannotRun):
    """A kernel reached an instruction that the CPU device lacks."""


@dataclass(frozen=True)
class DeviceInfo:
    kind: str  # "cuda" or "cpu"
    name: str
    target: Target | None  # None if the device can stand in for any card
    visible: int = 1  # how many such devices the machine shows


class Session(Protocol):
    """A program's buffers on a device. Its `clean` scratch starts as zeros."""

    def write(self, name: str, array: Array) -> None:
        """Copy in an array of the buffer's dtype and shape, with any strides."""

    def read(self, name: str) -> Array: ...

    def poison(self, names: Sequence[str], byte: int) -> None:
        """Fill these buffers, and the memory around and between any elements, with `byte`.

        Inputs are written after this.
        """

    def run(self, time_limit: float) -> None:
        """Do the program's work, and wait for it. Raise KernelFault if a kernel misbehaves."""

    def observations(self) -> Observations:
        """Return what the runs so far have shown, including a run that faulted."""

    def unwritten(self, name: str) -> Array | None:
        """Return, for each element, whether any of its bytes has not been written since `poison`.

        A device that cannot tell returns None.
        """

    def last_writer(self, name: str, index: Sequence[int]) -> Writer | None:
        """Return the store that last wrote an element in the latest run, if the device can tell.

        This may repeat that run, so no buffer may have been written or poisoned since.
        """


class Device(Protocol):
    """Any device can run a program, which is all that `verify` needs."""

    @property
    def info(self) -> DeviceInfo: ...

    def open(self, program: Program) -> AbstractContextManager[Session]: ...


class CountingSession(Session, Protocol):
    def count(self, time_limit: float, instruction_budget: int) -> dict[Place, Counter[str]]:
        """Run, and return what was done at each place in the source."""


class CountingDevice(Device, Protocol):
    """A device with no clock, on which `bench` counts instead."""

    def open(self, program: Program) -> AbstractContextManager[CountingSession]: ...


class LoadedProgram(Protocol):
    def enqueue(
        self,
        addresses: Addresses,
        stream: int | None = None,
        launches: slice = ALL_LAUNCHES,
        trace_records: Sequence[int] = (),
    ) -> None:
        """Put the work, or some of its launches, on `stream` or else on the device's own.

        A traced program needs `trace_records`: where each launch of the whole work leaves them.
        """

    def for_other_case(self, program: Program) -> LoadedProgram:
        """Return another program of the same artifact, on this copy of its module."""


class GatedStreams(Protocol):
    """Named streams whose work is queued first and then released, to hide the host's pace."""

    def handle(self, name: str) -> int: ...

    def record_event(self, name: str) -> int: ...

    def elapsed_us(self, first_event: int, second_event: int) -> float: ...

    def release(self, feeds: Mapping[str, Iterator[int]], time_limit: float) -> None:
        """Run each stream's feed, which queues launches and yields their number, and then wait."""


class TimingDevice(Device, Protocol):
    """A GPU, as `bench`, `tune`, `colocate` and `trace` use it.

    Its operations go in order on its own stream. What takes a `scope` lasts until that is closed.
    """

    @property
    def target(self) -> Target: ...

    @property
    def stream(self) -> int:
        """The handle of its own stream."""

    def scope(self) -> AbstractContextManager[ExitStack]: ...

    def allocate(self, scope: ExitStack, nbytes: int) -> int: ...

    def free_bytes(self) -> int: ...

    def upload(self, address: int, data: Array) -> None: ...

    def download(self, address: int, nbytes: int) -> Array: ...

    def fill(self, address: int, nbytes: int, byte: int) -> None: ...

    def copy(self, destination: int, source: int, nbytes: int) -> None: ...

    def load(self, scope: ExitStack, program: Program) -> LoadedProgram:
        """Load a copy of the program's module, whose variables start at their initial values."""

    def wait(self, time_limit: float, stream: int | None = None) -> None:
        """Wait for the end of all work on a stream. Raise DeviceLost after a fault."""

    def capture(self, scope: ExitStack, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream as a graph, and return what replays it."""

    def time_us(self, enqueue: Callable[[], None], time_limit: float) -> float:
        """Return the device time of what `enqueue` puts on the stream."""

    def gated_streams(self, scope: ExitStack, priorities: Mapping[str, int]) -> GatedStreams:
        """Create a stream for each name. A higher number is a higher priority."""

    def clocks(self) -> Clocks | None: ...

    def driver_version(self) -> str | None: ...
