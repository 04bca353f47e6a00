"""Measure how much of each buffer a launch touches. This runs in the CPU device's process."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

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

SHARED = "dynamic shared memory"  # It is measured in bytes, as if it were a buffer.
CAPACITY = 1 << 20  # the elements of a buffer whose size is not known
_TIME_LIMIT = 10
_MOST_INSTRUCTIONS = 60_000_000
_MOST_THREADS = 1 << 18
_ALL_FINDINGS = 0xFF
_UNDEFINED_VALUE = 1 << FINDINGS.index("undefined-value")


@dataclass(frozen=True)
class Extent:
    size: int  # one more than the last element that is read or written
    written: int  # how many elements are written


@dataclass(frozen=True)
class Request:
    """What to measure of one buffer."""

    is_written: bool
    likely_sizes: Sequence[int] = ()  # These are tried first.
    contents: Sequence[float] = ()  # its first elements, the last of which fills the rest


def _initial(buffer: Buffer, request: Request, count: int) -> Bytes:
    if request.contents:
        values: Array = np.full(count, request.contents[-1], buffer.dtype.numpy)
        values[: len(request.contents)] = request.contents[:count]
    elif buffer.dtype.kind == "float":
        values = np.full(count, 0.5, buffer.dtype.numpy)
    else:
        values = np.full(count, not request.is_written, buffer.dtype.numpy)
    return values.view(np.uint8)


class _Runs:
    """Launches of one program, with its buffers cut to any sizes."""

    def __init__(
        self, device: CpuDevice, program: Program, requests: Mapping[str, Request], count: int
    ) -> None:
        self.only_block: int | None = None  # if the others are left out
        self._executable = device.load(program)
        self._program = program
        self._requests = requests
        buffers = program.plan.buffers
        self._initial = {
            name: _initial(buffers[name], each, count) for name, each in requests.items()
        }
        self._data = {
            name: data.copy() if requests[name].is_written else data
            for name, data in self._initial.items()
        }
        self.written = {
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
            end = sizes[name] * buffer.dtype.size
            data, is_written = self._data[name][:end], self._requests[name].is_written
            if is_written:
                data[:] = self._initial[name][:end]
            flags = self.written.get(name) if name in recorded else None
            protection = WRITABLE if is_written else INPUT
            memory[name] = Memory(f"`{name}`", data, buffer.dtype.size, protection, flags)
        launcher = Launcher(self._executable, program, memory)
        launcher.log.site_findings[:, abi.WAIVED] = _ALL_FINDINGS
        launcher.set_up()
        limits = RunOptions(_TIME_LIMIT, 1, _MOST_INSTRUCTIONS, only_cluster=self.only_block)
        try:
            launcher.launch(0, limits, self._executable.new_history())
        except Stopped as stop:
            raise launcher.explain(stop, limits) from None
        findings = launcher.log.site_findings[:, abi.USED_WAIVERS]
        return int(np.count_nonzero(findings & _UNDEFINED_VALUE))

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
    device: CpuDevice, program: Program, requests: Mapping[str, Request], with_shared: bool
) -> dict[str, Extent]:
    """Find the least size of each buffer at which no access is out of bounds."""
    (launch,) = program.launches
    if math.prod((*launch.grid, *launch.block)) > _MOST_THREADS:
        raise CannotRun("the launch has too many threads to be measured")
    runs = _Runs(device, program, requests, CAPACITY)
    sizes = dict.fromkeys(requests, CAPACITY)
    try:
        runs.run(sizes, requests)
    except KernelFault as fault:
        # Sizes that are only too large say nothing about the kernel. A wild access goes further.
        element = re.search(r"at element (\d+) of `", fault.message)
        if element and CAPACITY - 16 <= int(element[1]) < 64 * CAPACITY:
            raise CannotRun("its buffers are too large to be measured") from None
        raise
    written, least = dict.fromkeys(requests, 0), dict.fromkeys(requests, 0)
    for name, flags in runs.written.items():
        elements = np.flatnonzero(flags.view(f"u{program.plan.buffers[name].dtype.size}"))
        written[name], least[name] = elements.size, int(elements.max(initial=-1)) + 1
    if math.prod(launch.grid) > 2:
        # The last block mostly reaches furthest, and it is quicker to run than the whole grid.
        runs.only_block = math.prod(launch.grid) - 1
        with contextlib.suppress(KbuildError):
            if runs.fits(sizes):
                least = _least_sizes(runs, requests, least)
        runs.only_block = None
    sizes = least if runs.fits(least) else _least_sizes(runs, requests, least)
    if with_shared:
        sizes[SHARED] = _least_size(runs, {**sizes, SHARED: launch.smem}, SHARED, 0, ())
    return {name: Extent(size, written.get(name, 0)) for name, size in sizes.items()}


def _least_sizes(
    runs: _Runs, requests: Mapping[str, Request], lows: Mapping[str, int]
) -> dict[str, int]:
    sizes = dict.fromkeys(requests, CAPACITY)
    for name in sorted(requests, key=lambda each: not requests[each].is_written):
        likely = [lows[name], *requests[name].likely_sizes]
        sizes[name] = _least_size(runs, sizes, name, lows[name], likely)
    return sizes


def _least_size(
    runs: _Runs, sizes: Mapping[str, int], name: str, low: int, likely: Sequence[int]
) -> int:
    """Bisect, after trying each likely size and the size before it."""
    high = sizes[name]
    first = [size - step for size in likely for step in (0, 1)]
    while low < high:
        first = [size for size in first if low <= size < high]
        if first:
            size = first[0]
        else:
            size = (low + high) // 2 if high < 4 * low + 4 else math.isqrt((low + 1) * high)
        if runs.fits({**sizes, name: size}):
            high = size
        else:
            low = size + 1
    return high
