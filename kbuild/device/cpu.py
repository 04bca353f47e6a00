"""The CPU device: the artifact's own PTX, executed on the host with every access checked."""

from __future__ import annotations

import contextlib
import math
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kbuild.base.errors import CannotRun, KbuildError, Location
from kbuild.base.host_memory import require_memory
from kbuild.build.ptx.syntax import Instruction
from kbuild.device.emulator.abi import LaunchStatus
from kbuild.device.emulator.execute import (
    GAP,
    INPUT,
    WRITABLE,
    Counts,
    Executable,
    Limits,
    Memory,
    Shape,
    Stopped,
    address_of,
    tensor_map_bytes,
)
from kbuild.device.emulator.host_libraries import host_compiler
from kbuild.device.emulator.waivers import SiteWaivers, how_to_waive
from kbuild.device.observations import KernelWarning, Observations, Writer
from kbuild.device.program import Program
from kbuild.device.protocol import Array, DeviceInfo, KernelFault, TimedOut
from kbuild.hardware.occupancy import launch_occupancy
from kbuild.plan.plan import Buffer
from kbuild.runtime.work import POINTER_BYTES, Launch, TensorMap, apply_patches

# A run is made again while it finds more racing reads whose values are never used.
_MOST_TRIES = 8


class OverBudget(CannotRun):
    """A counting run would take too long."""


class _NeedsTracking(Exception):
    """A kernel has read an undefined value, and a run that tracks it must show if that matters."""


class CpuDevice:
    def __init__(self) -> None:
        host_compiler()
        self.info = DeviceInfo("cpu", "the CPU device", None)
        self.workers = len(os.sched_getaffinity(0))
        self._executables: dict[str, Executable] = {}

    def load(self, program: Program) -> Executable:
        artifact = program.built.artifact
        if artifact.ptx not in self._executables:
            symbols = [kernel.symbol for kernel in artifact.kernels]
            self._executables[artifact.ptx] = Executable(artifact.ptx, symbols, program.built.cache)
        return self._executables[artifact.ptx]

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


def _argument_bytes(launch: Launch, patches: Mapping[str, bytes]) -> Iterator[bytes]:
    for layout, argument in zip(launch.function.parameters, launch.arguments, strict=True):
        if isinstance(argument, TensorMap):
            yield tensor_map_bytes(argument, int.from_bytes(patches[argument.buffer], "little"))
        else:
            yield apply_patches(layout, argument, patches)


class CpuSession:
    def __init__(self, executable: Executable, program: Program, workers: int) -> None:
        self._executable = executable
        self._program = program
        self._workers = workers
        self._poison = 0xFF
        self._runs = 0
        self._buffers = {name: _allocate(buffer) for name, buffer in program.plan.buffers.items()}
        self._variable_by_symbol = executable.variables()
        self._variables = list(self._variable_by_symbol.values())
        self._log = executable.new_log()
        waivers = program.plan.config.recipe.waivers
        self._waivers = SiteWaivers(waivers, program.built, executable.sites, self._log)
        self._warnings: list[KernelWarning] = []
        self._is_tracking = False
        self._history = executable.new_history()
        # Each array that a run can change, and a copy of it from before the latest run.
        self._saved = [
            (array, np.empty_like(array))
            for memory in (*self._variables, *self._buffers.values())
            for array in (memory.data, memory.written)
            if array is not None and memory.protection == WRITABLE
        ]
        self._limits = Limits(0, workers)  # of the latest run
        self._has_shadows = False

    def write(self, name: str, array: Array) -> None:
        buffer = self._program.plan.buffers[name]
        self._fill(name, buffer.to_bytes(array, self._poison), is_defined=True)

    def read(self, name: str) -> Array:
        buffer = self._program.plan.buffers[name]
        return buffer.from_bytes(self._buffers[name].data.copy())

    def poison(self, names: Sequence[str], byte: int) -> None:
        self._poison = byte
        for name in names:
            self._fill(name, byte, is_defined=False)

    def _fill(self, name: str, data: Array | int, is_defined: bool) -> None:
        memory = self._buffers[name]
        memory.data[:] = data
        if memory.written is not None:
            np.copyto(memory.written, is_defined, where=memory.written != GAP)

    def run(self, time_limit: float) -> None:
        self._run(Limits(time_limit, self._workers))

    def observations(self) -> Observations:
        observed = Observations(
            used_waivers=self._waivers.used(),
            basic_blocks=self._executable.basic_blocks(self._log),
            branch_ways=self._executable.branch_ways(self._log),
            printed=self._history.printed(),
        )
        for warning in self._warnings:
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
            self._try_until_settled(replace(self._limits, keeps_shadows=True), is_repeat=True)
            self._has_shadows = True
        buffer = self._program.plan.buffers[name]
        element = sum(int(i) * step for i, step in zip(index, buffer.element_strides, strict=True))
        memory = [*self._variables, *self._buffers.values()]
        start = address_of(memory, len(self._variables) + list(self._buffers).index(name))
        found = self._executable.find_writer(self._history, start + element * buffer.dtype.size)
        if not found:
            return None
        launch, write = found
        kernel = self._program.launches[launch].function.name
        return Writer(kernel, write.message, self._locate(write.instruction))

    def count(self, time_limit: float, instruction_budget: int) -> Counts:
        counts: Counts = {}
        self._run(Limits(time_limit, self._workers, instruction_budget, counts))
        return counts

    def _run(self, limits: Limits) -> None:
        self._runs += 1
        self._limits = limits
        self._has_shadows = False
        for array, copy in self._saved:
            copy[:] = array
        self._try_until_settled(limits, is_repeat=False)

    def _try_until_settled(self, limits: Limits, is_repeat: bool) -> None:
        """Make a run, and make it again from the start if it must track more undefined values."""
        self._history = self._executable.new_history()
        for tries in range(1, _MOST_TRIES + 1):
            if is_repeat or tries > 1:
                for array, copy in self._saved:
                    array[:] = copy
            if limits.counts:
                limits.counts.clear()
            limits.tracks_values = self._is_tracking
            limits.defers_races = tries < _MOST_TRIES
            try:
                self._launch_all(limits)
            except _NeedsTracking:
                self._is_tracking = True
                self._history = self._executable.new_history()
            except KernelFault as fault:
                # A fault that cannot be waived may only be the result of a race that was deferred.
                if fault.hint or not self._history.rewind():
                    raise
            else:
                if not self._history.rewind():
                    return

    def _launch_all(self, limits: Limits) -> None:
        work = self._program.work
        for name in self._buffers.keys() & work.zeroed:
            self._fill(name, 0, is_defined=True)
        memory = [*self._variables, *self._buffers.values()]
        patches = self._program.scalar_bytes()
        patches.update(dict.fromkeys(work.nbytes, bytes(POINTER_BYTES)))  # null unless it is given
        for index, name in enumerate(self._buffers, len(self._variables)):
            patches[name] = address_of(memory, index).to_bytes(POINTER_BYTES, "little")
        for write in work.symbols:
            if write.buffer and write.buffer not in self._buffers:
                continue
            if write.buffer:
                data = self._buffers[write.buffer].data
            else:
                data = np.frombuffer(apply_patches(write.layout, write.data, patches), np.uint8)
            # The compiler leaves out a variable that no kernel uses.
            if variable := self._variable_by_symbol.get(write.symbol):
                variable.data[: data.size] = data
        for index, launch in enumerate(work.launches):
            reachable = memory
            workspace = 0
            if launch.cooperative:  # the driver gives it zeroed memory for its grid's barrier
                reachable = [*memory, Memory("the grid's barrier", np.zeros(8, np.uint8), 4)]
                workspace = address_of(reachable, len(memory))
            arguments = list(_argument_bytes(launch, patches))
            shape = self._shape(index, workspace, limits)
            try:
                symbol = launch.function.symbol
                self._executable.launch(
                    symbol, arguments, reachable, shape, limits, self._log, self._history
                )
            except Stopped as stop:
                if stop.ending == LaunchStatus.NEEDS_TRACKING:
                    raise _NeedsTracking from None
                raise self._explain(stop, launch, limits) from None
            finally:
                self._take_warnings(launch)

    def _take_warnings(self, launch: Launch) -> None:
        for warning in self._log.warnings:
            assert warning.finding
            where = self._locate(warning.instruction)
            hint = how_to_waive(warning.finding, where)
            message = self._message(warning, launch)
            self._warnings.append(KernelWarning(warning.finding, message, where, hint))
        self._log.warnings.clear()

    def _message(self, stop: Stopped, launch: Launch) -> str:
        origin = self._program.launches[stop.use.origin_launch] if stop.use else launch
        message = f"in `{origin.function.name}`, {stop.message}"
        if other_access := self._locate(stop.other):
            message += f"\nthe other is at {other_access}"
        if stop.use:
            message += f"\n{stop.use.message}"
            if used_at := self._locate(stop.use.instruction):
                message += f", at {used_at}"
        return message

    def _shape(self, index: int, workspace: int, limits: Limits) -> Shape:
        launch, *later = self._program.launches[index:]
        target = self._program.plan.target
        cluster = math.prod(launch.cluster)
        resident_blocks = launch_occupancy(launch, target).resident(cluster)
        resident = max(1, resident_blocks // cluster)  # in clusters
        return Shape(
            launch.grid,
            launch.block,
            launch.cluster,
            launch.smem,
            target.sms,
            resident,
            workspace,
            order_seed=0 if limits.counts is not None else self._order_seed(index),
            overlaps=bool(launch.overlap),
            keeps_shadows=limits.keeps_shadows or bool(later and later[0].overlap),
        )

    def _order_seed(self, launch_index: int) -> int:
        """Give each run an order of its own. The first run of seed 0 has the ascending one."""
        seed = self._program.plan.seed
        if (seed, self._runs) == (0, 1):
            return 0
        return random.Random(f"{seed} {self._runs} {launch_index}").getrandbits(64)

    def _locate(self, instruction: Instruction | None) -> Location | None:
        return self._program.built.locate(instruction.place) if instruction else None

    def _explain(self, stop: Stopped, launch: Launch, limits: Limits) -> KbuildError:
        where = self._locate(stop.instruction)
        kernel = launch.function.name
        if stop.ending == LaunchStatus.FAULT:
            message = self._message(stop, launch)
            plan = self._program.plan
            absent = [f"`{name}`" for name in self._program.work.nbytes if name not in plan.buffers]
            if absent and "may be null" in message:
                message += f"\nthis case passes a null pointer for {', '.join(absent)}"
            return KernelFault(message, where, how_to_waive(stop.finding, where))
        if stop.ending == LaunchStatus.TIME_LIMIT:
            message = (
                f"`{kernel}` did not end within {limits.time_limit:g} s for one block:"
                f" {stop.message} is still in this loop"
            )
            return TimedOut(message, where, "if it is only slow, raise --timeout")
        if stop.ending == LaunchStatus.OVER_BUDGET:
            return OverBudget(f"`{kernel}` executes over {limits.instruction_budget} instructions")
        if stop.instruction and stop.ending == LaunchStatus.UNSUPPORTED:
            name = stop.instruction.opcode
            if name.startswith("call"):  # say which function is called
                name += "".join(
                    f" {getattr(operand, 'text', '')}".rstrip()
                    for operand in stop.instruction.operands or ()
                )
            return CannotRun(
                f"the CPU device lacks the instruction `{name}`",
                where,
                "verify this kernel with --device cuda",
            )
        return CannotRun(
            f"`{kernel}` is too large for the CPU device: {stop.message}",
            where,
            "use a smaller case",
        )
