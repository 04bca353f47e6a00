"""The CPU device: the artifact's own PTX, executed on the host with every access checked."""

from __future__ import annotations

import contextlib
import math
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kbuild.base.errors import CannotRun
from kbuild.base.host_memory import require_memory
from kbuild.device.emulator.abi import LaunchStatus
from kbuild.device.emulator.execute import (
    GAP,
    INPUT,
    WRITABLE,
    Counts,
    Executable,
    Memory,
    RunOptions,
    Stopped,
)
from kbuild.device.emulator.host_libraries import host_compiler
from kbuild.device.emulator.launcher import Launcher
from kbuild.device.emulator.translate import Tracking
from kbuild.device.emulator.waivers import SiteWaivers
from kbuild.device.observations import Observations, Writer
from kbuild.device.program import Program
from kbuild.device.protocol import Array, DeviceInfo
from kbuild.plan.plan import Buffer

# A run is made again while it finds more racing reads whose values are never used.
_MOST_TRIES = 8
_MOST_LOADED = 32  # A parsed module takes many megabytes, and a lock may choose among hundreds.


class OverBudget(CannotRun):
    """A counting run would take too long."""


class CpuDevice:
    def __init__(self) -> None:
        host_compiler()
        self.info = DeviceInfo("cpu", "the CPU device", None)
        self.workers = len(os.sched_getaffinity(0))
        self._executables: dict[str, Executable] = {}  # from the least recently used

    def load(self, program: Program) -> Executable:
        artifact = program.built.artifact
        executable = self._executables.pop(artifact.ptx, None)
        if executable is None:
            symbols = [kernel.symbol for kernel in artifact.kernels]
            executable = Executable(artifact.ptx, symbols, program.built.cache)
        self._executables[artifact.ptx] = executable
        if len(self._executables) > _MOST_LOADED:
            del self._executables[next(iter(self._executables))]
        for launch in program.launches:
            executable.build(launch.function.symbol, math.prod((*launch.grid, *launch.block)))
        return executable

    @contextlib.contextmanager
    def open(self, program: Program) -> Iterator[CpuSession]:
        require_memory(sum(buffer.nbytes for buffer in program.plan.buffers.values()))
        yield CpuSession(self.load(program), program, self.workers)


def _allocate(buffer: Buffer) -> Memory:
    is_undefined = not buffer.arg.is_input and buffer.arg.clear != "clean"
    written = None
    if is_undefined or (buffer.arg.is_output and buffer.has_gaps):
        written = np.full(buffer.nbytes, not is_undefined, np.uint8)
        if buffer.has_gaps:
            written[buffer.gaps()] = GAP
    return Memory(
        f"`{buffer.name}` ({buffer})",
        np.zeros(buffer.nbytes, np.uint8),
        buffer.dtype.size,
        INPUT if buffer.arg.role == "in" else WRITABLE,
        written,
        buffer.offset_bytes,
        buffer.arg.is_output,
    )


class CpuSession:
    def __init__(self, executable: Executable, program: Program, workers: int) -> None:
        self._executable = executable
        self._program = program
        self._workers = workers
        self._poison = 0xFF
        self._runs = 0
        self._buffers = {name: _allocate(buffer) for name, buffer in program.plan.buffers.items()}
        self._launcher = Launcher(executable, program, self._buffers)
        self._log = self._launcher.log
        waivers = program.plan.config.recipe.waivers
        self._waivers = SiteWaivers(waivers, program.built, executable.sites, self._log)
        # Undefined values are tracked from this launch on. The earlier ones have met none.
        self._first_tracked = len(program.launches)
        self._history = executable.new_history()
        # Each array that a run can change, and a copy of it from before the latest run.
        self._saved = [
            (array, np.empty_like(array))
            for memory in self._launcher.memory
            for array in (memory.data, memory.written)
            if array is not None and memory.protection == WRITABLE
        ]
        self._options = RunOptions(0, workers)  # of the latest run
        self._has_shadows = False

    def write(self, name: str, array: Array) -> None:
        buffer = self._program.plan.buffers[name]
        buffer.store(array, self._buffers[name].data, self._poison)
        self._mark(name, is_defined=True)

    def read(self, name: str) -> Array:
        buffer = self._program.plan.buffers[name]
        return buffer.from_bytes(self._buffers[name].data).copy()

    def poison(self, names: Sequence[str], byte: int) -> None:
        self._poison = byte
        for name in names:
            self._fill(name, byte, is_defined=False)

    def _fill(self, name: str, byte: int, is_defined: bool) -> None:
        self._buffers[name].data[:] = byte
        self._mark(name, is_defined)

    def _mark(self, name: str, is_defined: bool) -> None:
        memory = self._buffers[name]
        if memory.written is not None:
            np.copyto(memory.written, is_defined, where=memory.written != GAP)

    def run(self, time_limit: float) -> None:
        self._run(RunOptions(time_limit, self._workers))

    def observations(self) -> Observations:
        observed = Observations(
            used_waivers=self._waivers.used(),
            code=self._executable.code_map,
            block_flags=(self._log.basic_block_hits > 0).tobytes(),
            way_flags=(self._log.branch_ways > 0).tobytes(),
            printed=self._history.printed(),
        )
        for warning in self._launcher.warnings:
            observed.warn(warning)
        return observed

    def unwritten(self, name: str) -> Array:
        buffer = self._program.plan.buffers[name]
        written = self._buffers[name].written
        if written is None:
            return np.zeros(buffer.shape, bool)
        flags = buffer.from_bytes((written == 0).view(np.uint8))
        return np.asarray(flags.view(f"u{buffer.dtype.size}") != 0)

    def last_writer(self, name: str, index: Sequence[int]) -> Writer | None:
        if not self._has_shadows:  # They are large, so they are kept only from a second try.
            self._try_until_settled(replace(self._options, keeps_shadows=True), is_repeat=True)
            self._has_shadows = True
        buffer = self._program.plan.buffers[name]
        element = sum(int(i) * step for i, step in zip(index, buffer.element_strides, strict=True))
        address = self._launcher.addresses[name] + element * buffer.dtype.size
        found = self._executable.find_writer(self._history, address)
        if not found:
            return None
        launch, write = found
        kernel = self._program.launches[launch].function.name
        return Writer(kernel, write.message, self._launcher.locate(write.instruction))

    def count(self, time_limit: float, instruction_budget: int) -> Counts:
        counts: Counts = {}
        self._run(RunOptions(time_limit, self._workers, instruction_budget, counts))
        return counts

    def _run(self, options: RunOptions) -> None:
        self._runs += 1
        self._options = options
        self._has_shadows = False
        for array, copy in self._saved:
            copy[:] = array
        self._try_until_settled(options, is_repeat=False)

    def _try_until_settled(self, options: RunOptions, is_repeat: bool) -> None:
        """Make a run, and make it again from the start if it must track more undefined values."""
        self._history = self._executable.new_history()
        tries = 1
        while True:
            if is_repeat:
                for array, copy in self._saved:
                    array[:] = copy
            if options.counts:
                options.counts.clear()
            options.defers_races = tries < _MOST_TRIES
            try:
                self._launch_all(options)
            except Stopped as stop:
                if stop.ending == LaunchStatus.OVER_BUDGET:
                    budget = options.instruction_budget
                    raise OverBudget(f"a launch executes over {budget} instructions") from None
                if stop.ending == LaunchStatus.NEEDS_TRACKING:
                    self._first_tracked = self._launcher.latest_index
                    self._history = self._executable.new_history()
                    tries = 1
                # A fault of another kind may only be the result of a race that was deferred.
                elif stop.finding or not self._history.rewind():
                    raise self._launcher.explain(stop, options) from None
            else:
                if not self._history.rewind():
                    return
            tries += 1
            is_repeat = True

    def _order_seed(self, launch_index: int) -> int:
        """Give each run an order of its own. The first run of seed 0 has the ascending one."""
        seed = self._program.plan.seed
        if (seed, self._runs) == (0, 1):
            return 0
        return random.Random(f"{seed} {self._runs} {launch_index}").getrandbits(64)

    def _launch_all(self, options: RunOptions) -> None:
        for name in self._buffers.keys() & self._program.work.zeroed:
            self._fill(name, 0, is_defined=True)
        self._launcher.set_up()
        for index in range(len(self._program.launches)):
            is_tracked = index >= self._first_tracked
            options.tracking = Tracking.UNDEFINED_VALUES if is_tracked else Tracking.NOTHING
            order_seed = 0 if options.counts is not None else self._order_seed(index)
            self._launcher.launch(index, options, self._history, order_seed)
