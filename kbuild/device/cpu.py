"""The CPU device: the artifact's own PTX, executed on the host with every access checked."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator

import numpy as np

from kbuild.base.errors import CannotRun, KbuildError, Location
from kbuild.base.host_memory import require_memory
from kbuild.build.ptx.syntax import Instruction
from kbuild.device.emulator.abi import LaunchStatus
from kbuild.device.emulator.execute import (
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
from kbuild.device.program import Call, Program, filled
from kbuild.device.protocol import Array, DeviceInfo, KernelFault, TimedOut, as_bytes
from kbuild.hardware.occupancy import occupancy
from kbuild.plan.plan import Buffer


class OverBudget(CannotRun):
    """A counting run would take too long."""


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
    return Memory(
        f"`{buffer.name}` ({buffer})",
        np.zeros(buffer.nbytes, np.uint8),
        buffer.dtype.size,
        INPUT if buffer.arg.role == "in" else WRITABLE,
        np.zeros(buffer.nbytes, np.uint8) if is_undefined else None,
        buffer.offset_bytes,
    )


class CpuSession:
    def __init__(self, executable: Executable, program: Program, workers: int) -> None:
        self._executable, self._program, self._workers = executable, program, workers
        self._buffers = {name: _allocate(buffer) for name, buffer in program.plan.buffers.items()}
        self._by_symbol = executable.variables()
        self._variables = list(self._by_symbol.values())

    def write(self, name: str, array: Array) -> None:
        buffer = self._program.plan.buffers[name]
        self._fill(name, as_bytes(array, buffer.dtype.numpy, buffer.shape), is_defined=True)

    def read(self, name: str) -> Array:
        buffer = self._program.plan.buffers[name]
        return self._buffers[name].data.copy().view(buffer.dtype.numpy).reshape(buffer.shape)

    def poison(self, names: list[str], byte: int) -> None:
        for name in names:
            self._fill(name, byte, is_defined=False)

    def _fill(self, name: str, data: Array | int, is_defined: bool) -> None:
        memory = self._buffers[name]
        memory.data[:] = data
        if memory.written is not None:
            memory.written[:] = is_defined

    def run(self, time_limit: float) -> None:
        self._run(Limits(time_limit, self._workers))

    def count(self, time_limit: float, instruction_budget: int) -> Counts:
        """Run, and return what was done at each place in the source."""
        counts: Counts = {}
        self._run(Limits(time_limit, self._workers, instruction_budget, counts))
        return counts

    def _run(self, limits: Limits) -> None:
        for name, buffer in self._program.plan.buffers.items():
            if buffer.arg.clear == "zero":
                self._fill(name, 0, is_defined=True)
        memory = [*self._variables, *self._buffers.values()]
        addresses = {
            name: address_of(memory, index)
            for index, name in enumerate(self._buffers, len(self._variables))
        }
        for symbol, source in self._program.symbols:
            data = (
                self._buffers[source].data
                if isinstance(source, str)
                else np.frombuffer(filled(source, addresses), np.uint8)
            )
            if variable := self._by_symbol.get(symbol):  # one that no kernel reads is not there
                variable.data[: data.size] = data
        for call in self._program.calls:
            args = list(call.packed(addresses, tensor_map_bytes))
            # The driver gives a cooperative launch zeroed memory for its grid's barrier.
            barrier = Memory("the grid's barrier", np.zeros(8, np.uint8), 4)
            reachable = [*memory, barrier] if call.step.cooperative else memory
            workspace = address_of(reachable, len(memory)) if call.step.cooperative else 0
            try:
                shape = self._shape(call, workspace)
                self._executable.launch(call.kernel.symbol, args, reachable, shape, limits)
            except Stopped as stop:
                raise self._explain(stop, call, limits) from None

    def _shape(self, call: Call, workspace: int) -> Shape:
        step, target = call.step, self._program.plan.target
        cluster = math.prod(call.cluster)
        resident = max(1, occupancy(call.demand, target).resident(cluster) // cluster)
        return Shape(
            step.grid, step.block, call.cluster, step.smem, target.sms, resident, workspace
        )

    def _locate(self, instruction: Instruction | None) -> Location | None:
        return self._program.built.locate(instruction.place) if instruction else None

    def _explain(self, stop: Stopped, call: Call, limits: Limits) -> KbuildError:
        where, kernel = self._locate(stop.instruction), call.kernel.name
        if stop.ending == LaunchStatus.FAULT:
            other = self._locate(stop.other)
            return KernelFault(
                f"in `{kernel}`, {stop.message}" + (f"\nthe other is at {other}" if other else ""),
                where,
            )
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
            if name.startswith("call"):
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
