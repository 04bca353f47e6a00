"""Measure how much of each buffer a launch touches. This runs in the CPU device's process."""

from __future__ import annotations

import bisect
import ctypes
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.device.cpu import CpuDevice
from kbuild.device.emulator import abi
from kbuild.device.emulator.execute import INPUT, WRITABLE, Bytes, Memory, RunOptions, Stopped
from kbuild.device.emulator.launcher import Launcher
from kbuild.device.program import Program
from kbuild.device.protocol import Array, KernelFault
from kbuild.plan.plan import Buffer
from kbuild.recipe.waivers import FINDINGS
from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.rounding import cdiv
from kbuild.runtime.work import POINTER_BYTES

SHARED = "dynamic shared memory"  # It is measured in bytes, as if it were a buffer.
CAPACITY = 1 << 20  # the elements of a buffer whose size is not known
_MOST_ROWS = 1 << 16  # of an array of pointers
_TIME_LIMIT = 10
_MOST_INSTRUCTIONS = 60_000_000
_MOST_THREADS = 1 << 18
_ALL_FINDINGS = 0xFF
_UNDEFINED_VALUE = 1 << FINDINGS.index("undefined-value")


@dataclass(frozen=True)
class Extent:
    size: int  # one more than the last element that is read or written
    written: int  # how many elements are written
    rows: int = 0  # how many pointers are read, if an array has one to each of its rows


@dataclass(frozen=True)
class Measured:
    extents: dict[str, Extent] | KbuildError  # or why there are none
    instructions: int  # that were executed to find them


@dataclass(frozen=True)
class Request:
    """What to measure of one buffer."""

    is_written: bool
    contents: Sequence[float] = ()  # its first elements, the last of which fills the rest
    is_null: bool = False


def _initial(buffer: Buffer, request: Request, count: int) -> Bytes:
    usual = 0.5 if buffer.dtype.kind == "float" else not request.is_written
    return _filled(buffer.dtype.name, tuple(request.contents) or (usual,), count)


@lru_cache(maxsize=16)  # To fill a buffer takes longer than most runs do.
def _filled(dtype: str, contents: tuple[float, ...], count: int) -> Bytes:
    with np.errstate(over="ignore", invalid="ignore"):  # The host may put -1 in an unsigned type.
        first = np.array(contents[:count]).astype(DTYPES[dtype].numpy)
    values: Array = np.full(count, first[-1] if count else 0, first.dtype)
    values[: len(first)] = first
    return values.view(np.uint8)


class _Runs:
    """Launches of one program, with its buffers cut to any sizes."""

    def __init__(
        self, device: CpuDevice, program: Program, requests: Mapping[str, Request], count: int
    ) -> None:
        self._executable = device.load(program)
        # All the pointers of an array lead to one row here, so a buffer's extent is that of a row.
        tables = [each._replace(step=0) for each in program.work.tables]
        self._program = replace(program, work=replace(program.work, tables=tables))
        self._tables = {each.slices_of: each.name for each in tables if each.slices_of}
        self._requests = requests
        self.instructions = 0
        buffers = program.plan.buffers
        self._initial = {
            name: _initial(buffers[name], each, count) for name, each in requests.items()
        }
        self._data = {
            name: np.empty_like(data) if requests[name].is_written else data
            for name, data in self._initial.items()
        }
        self._reach = {name: ctypes.c_uint64() for name in (*requests, *self._tables.values())}
        self._written = {
            name: np.zeros(data.size, np.uint8)
            for name, data in self._data.items()
            if requests[name].is_written
        }

    def run(self, sizes: Mapping[str, int], recorded: Collection[str] = ()) -> int:
        """Return how many instructions read what nothing wrote, in `recorded` or shared memory."""
        program, memory = self._program, {}
        if SHARED in sizes:
            launches = [replace(program.launches[0], smem=sizes[SHARED])]
            program = replace(program, work=replace(program.work, launches=launches))
        for name, buffer in self._program.plan.buffers.items():
            if name not in self._requests:  # It is copied to a variable.
                memory[name] = Memory(name, np.zeros(buffer.nbytes, np.uint8), buffer.dtype.size)
                continue
            if self._requests[name].is_null:
                continue
            end = sizes[name] * buffer.dtype.size
            data, is_written = self._data[name][:end], self._requests[name].is_written
            if is_written:
                data[:] = self._initial[name][:end]
            flags = self._written.get(name) if name in recorded else None
            protection = WRITABLE if is_written else INPUT
            memory[name] = Memory(
                f"`{name}`", data, buffer.dtype.size, protection, flags, reach=self._reach[name]
            )
        for name in self._tables.values():
            pointers = np.empty(_MOST_ROWS * POINTER_BYTES, np.uint8)
            memory[name] = Memory(f"`{name}`", pointers, POINTER_BYTES, reach=self._reach[name])
        launcher = Launcher(self._executable, program, memory)
        launcher.log.site_findings[:, abi.WAIVED] = _ALL_FINDINGS
        launcher.set_up()
        limits = RunOptions(_TIME_LIMIT, 1, _MOST_INSTRUCTIONS)
        try:
            launcher.launch(0, limits, self._executable.new_history())
        except Stopped as stop:
            raise launcher.explain(stop, limits) from None
        finally:
            self.instructions += self._executable.count_instructions(launcher.log.basic_block_hits)
        findings = launcher.log.site_findings[:, abi.USED_WAIVERS]
        return int(np.count_nonzero(findings & _UNDEFINED_VALUE))

    def reach(self, name: str) -> int:
        """Return one more than the furthest element that the runs so far have tried to access."""
        return cdiv(self._reach[name].value, self._program.plan.buffers[name].dtype.size)

    def extent(self, name: str) -> Extent:
        """Return what the runs so far have touched of a buffer."""
        element_size = self._program.plan.buffers[name].dtype.size
        size, written, rows = self.reach(name), 0, 0
        if name in self._written:
            written = int(np.count_nonzero(self._written[name].view(f"u{element_size}")[:size]))
        if name in self._tables:
            rows = self._reach[self._tables[name]].value // POINTER_BYTES
        return Extent(size, written, rows)

    def fits(self, sizes: Mapping[str, int]) -> bool:
        try:
            self.run(sizes)
        except KernelFault:
            return False
        return True


def stays_within(
    device: CpuDevice, program: Program, requests: Mapping[str, Request], sizes: Mapping[str, int]
) -> bool:
    return _Runs(device, program, requests, max(sizes.values())).fits(sizes)


def reads_before_writing(
    device: CpuDevice, program: Program, requests: Mapping[str, Request], name: str
) -> bool:
    runs = _Runs(device, program, requests, CAPACITY)
    sizes = dict.fromkeys(requests, CAPACITY)
    return runs.run(sizes, [name]) > runs.run(sizes)


def measure(
    device: CpuDevice, program: Program, requests: Mapping[str, Request], likely_shared: int | None
) -> Measured:
    """Find the least size of each buffer at which no access is out of bounds.

    Dynamic shared memory is measured too, if it has a likely size.
    """
    (launch,) = program.launches
    if math.prod((*launch.grid, *launch.block)) > _MOST_THREADS:
        raise CannotRun("the launch has too many threads to be measured")
    runs = _Runs(device, program, requests, CAPACITY)
    try:
        return Measured(_extents(runs, requests, likely_shared, launch.smem), runs.instructions)
    except KbuildError as error:
        return Measured(error, runs.instructions)


def _extents(
    runs: _Runs, requests: Mapping[str, Request], likely_shared: int | None, most_shared: int
) -> dict[str, Extent]:
    sizes = dict.fromkeys(requests, CAPACITY)
    try:
        runs.run(sizes, requests)
    except KernelFault:
        # Sizes that are only too large say nothing about the kernel. A wild access goes further.
        if any(CAPACITY < runs.reach(name) < 64 * CAPACITY for name in requests):
            raise CannotRun("its buffers are too large to be measured") from None
        raise
    extents = {name: runs.extent(name) for name in requests}
    if likely_shared is not None:
        sizes = {name: each.size for name, each in extents.items()}

        def is_enough(nbytes: int) -> bool:
            return runs.fits({**sizes, SHARED: nbytes})

        least = likely_shared
        if not is_enough(least) or (least > 0 and is_enough(least - 1)):
            least = bisect.bisect_left(range(most_shared), True, key=is_enough)
        extents[SHARED] = Extent(least, 0)
    return extents
