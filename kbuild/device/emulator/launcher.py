"""Make a program's launches on the machine, and put what they report into the user's terms."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kbuild.base.errors import CannotRun, KbuildError, Location, listed
from kbuild.build.ptx.syntax import Instruction
from kbuild.device.emulator.abi import LaunchStatus
from kbuild.device.emulator.execute import (
    Executable,
    History,
    LaunchShape,
    Memory,
    RunOptions,
    Stopped,
    address_of,
    tensor_map_bytes,
)
from kbuild.device.emulator.waivers import how_to_waive
from kbuild.device.observations import KernelWarning
from kbuild.device.program import Program
from kbuild.device.protocol import (
    AbsentLane,
    KernelFault,
    MisalignedAccess,
    MissingInstruction,
    TimedOut,
    UnwrittenRead,
)
from kbuild.hardware.occupancy import launch_occupancy
from kbuild.runtime.work import (
    POINTER_BYTES,
    TENSOR_MAP_BYTES,
    Argument,
    Launch,
    ParameterLayout,
    Table,
    TensorMap,
    apply_patches,
)


def _final_bytes(layout: ParameterLayout, value: Argument, patches: Mapping[str, bytes]) -> bytes:
    """Return a parameter, a variable or a table, with the call's addresses and scalars in it."""

    def encode(view: TensorMap) -> bytes:
        return tensor_map_bytes(view, int.from_bytes(patches[view.buffer], "little"))

    if isinstance(value, TensorMap):
        return encode(value)
    if isinstance(value, bytes):
        return apply_patches(layout, value, patches)
    data = bytearray(apply_patches(layout, value.data, patches))
    for offset, view in value.maps:
        if view:
            data[offset : offset + TENSOR_MAP_BYTES] = encode(view)
    return bytes(data)


def _allocate_table(table: Table, program: Program) -> Memory:
    is_struct = table.name.partition("#")[0] in program.plan.config.recipe.structs
    label = f"the {'struct' if is_struct else 'array'} `{table.name}`"
    is_of_pointers = table.slices_of or table.layout.patches
    element_size = POINTER_BYTES if is_of_pointers and not is_struct else 1
    return Memory(label, np.zeros(program.work.nbytes[table.name], np.uint8), element_size)


def _kind_of_fault(stop: Stopped) -> type[KernelFault]:
    if stop.ending == LaunchStatus.PARTIAL_WARP:
        return AbsentLane
    if stop.finding != "undefined-value":
        return KernelFault
    is_shuffle = stop.instruction and stop.instruction.opcode.startswith("shfl")
    return AbsentLane if is_shuffle else UnwrittenRead


class Launcher:
    """A program with its memory. Its `log` and its `warnings` grow with each launch."""

    def __init__(
        self, executable: Executable, program: Program, buffers: Mapping[str, Memory]
    ) -> None:
        self._executable = executable
        self._program = program
        tables = {each.name: _allocate_table(each, program) for each in program.work.tables}
        self._buffers = buffers = {**buffers, **tables, **buffers}  # A caller may bring a table.
        self._variables = executable.variables()
        self.memory = [*self._variables.values(), *buffers.values()]
        self.addresses = {
            name: address_of(self.memory, index)
            for index, name in enumerate(buffers, len(self._variables))
        }
        self._patches = program.scalar_bytes()
        for name in (*program.work.nbytes, *buffers):  # A buffer that is not given is null.
            self._patches[name] = self.addresses.get(name, 0).to_bytes(POINTER_BYTES, "little")
        self.log = executable.new_log()
        self.warnings: list[KernelWarning] = []
        self.latest_index = 0  # of the launch that was made last

    def set_up(self) -> None:
        """Write the variables and the tables, as a call does before its launches."""
        self._write_symbols()
        for table in self._program.work.tables:
            memory = self._buffers[table.name].data
            if table.slices_of:
                pointers = memory.view(np.uint64)
                first = self.addresses.get(table.slices_of, 0)
                pointers[:] = first + table.step * np.arange(pointers.size)
            elif memory.size:
                data = _final_bytes(table.layout, table.data, self._patches)
                memory[:] = np.frombuffer(data, np.uint8)[: memory.size]

    def _write_symbols(self) -> None:
        for write in self._program.work.symbols:
            if write.buffer and write.buffer not in self._buffers:
                continue
            if write.buffer:
                data = self._buffers[write.buffer].data
            else:
                data = np.frombuffer(
                    _final_bytes(write.layout, write.data, self._patches), np.uint8
                )
            # The compiler leaves out a variable that no kernel uses.
            if variable := self._variables.get(write.symbol):
                variable.data[: data.size] = data

    def launch(
        self, index: int, options: RunOptions, history: History, order_seed: int = 0
    ) -> None:
        """Make the launch with this index, or raise Stopped."""
        launch = self._program.launches[index]
        memory = self._memory_of_launch(index)
        workspace = 0
        if launch.cooperative:  # the driver gives it zeroed memory for its grid's barrier
            memory = [*memory, Memory("the grid's barrier", np.zeros(8, np.uint8), 4)]
            workspace = address_of(memory, len(self.memory))
        pairs = zip(launch.function.parameters, launch.arguments, strict=True)
        arguments = [_final_bytes(layout, value, self._patches) for layout, value in pairs]
        shape = self._shape(index, workspace, options, order_seed)
        self.latest_index = index
        try:
            self._executable.launch(
                launch.function.symbol, arguments, memory, shape, options, self.log, history
            )
        finally:
            self._take_warnings(launch)

    def _memory_of_launch(self, index: int) -> list[Memory]:
        speculative = {
            word.text for word in self._program.plan.launches[index].spec.speculative_reads
        }
        buffers = (
            replace(memory, is_speculative=True) if name in speculative else memory
            for name, memory in self._buffers.items()
        )
        return [*self._variables.values(), *buffers]

    def _take_warnings(self, launch: Launch) -> None:
        for warning in self.log.warnings:
            assert warning.finding
            where = self.locate(warning.instruction)
            hint = how_to_waive(warning.finding, where)
            message = self._message(warning, launch)
            self.warnings.append(KernelWarning(warning.finding, message, where, hint))
        self.log.warnings.clear()

    def _message(self, stop: Stopped, launch: Launch) -> str:
        origin = self._program.launches[stop.use.origin_launch] if stop.use else launch
        message = f"in `{origin.function.name}`, {stop.message}"
        if other_access := self.locate(stop.other):
            message += f"\nthe other is at {other_access}"
        if stop.use:
            message += f"\n{stop.use.message}"
            if used_at := self.locate(stop.use.instruction):
                message += f", at {used_at}"
        return message

    def _shape(
        self, index: int, workspace: int, options: RunOptions, order_seed: int
    ) -> LaunchShape:
        launch, *later = self._program.launches[index:]
        target = self._program.plan.target
        cluster = math.prod(launch.cluster)
        resident_blocks = launch_occupancy(launch, target).resident(cluster)
        resident = max(1, resident_blocks // cluster)  # in clusters
        return LaunchShape(
            launch.grid,
            launch.block,
            launch.cluster,
            launch.smem,
            target.sms,
            resident,
            workspace,
            order_seed=order_seed,
            overlaps=launch.overlap,
            keeps_shadows=options.keeps_shadows or bool(later and later[0].overlap),
        )

    def locate(self, instruction: Instruction | None) -> Location | None:
        return self._program.built.locate(instruction.place) if instruction else None

    def explain(self, stop: Stopped, options: RunOptions) -> KbuildError:
        """Return the error for what stopped the latest launch."""
        launch = self._program.launches[self.latest_index]
        where = self.locate(stop.instruction)
        kernel = launch.function.name
        if stop.ending in (LaunchStatus.FAULT, LaunchStatus.PARTIAL_WARP):
            hint = how_to_waive(stop.finding, where)
            return _kind_of_fault(stop)(self._message(stop, launch), where, hint)
        if stop.ending == LaunchStatus.MISALIGNED:
            return MisalignedAccess(self._message(stop, launch), where)
        if stop.ending == LaunchStatus.NULL_POINTER:
            message = self._message(stop, launch)
            if absent := [name for name in self._program.work.nbytes if name not in self._buffers]:
                message += f"\nthis case passes a null pointer for {listed(absent)}"
            return KernelFault(message, where)
        if stop.ending == LaunchStatus.WRAPPED_OFFSET:
            hint = "compute the offset in 64 bits, or state the largest shape in `require`"
            return KernelFault(self._message(stop, launch), where, hint)
        if stop.ending == LaunchStatus.TIME_LIMIT:
            message = (
                f"`{kernel}` did not end within {options.time_limit:g} s for one block:"
                f" {stop.message} is still in this loop"
            )
            return TimedOut(message, where, "if it is only slow, raise --timeout")
        if stop.instruction and stop.ending == LaunchStatus.UNSUPPORTED:
            name = stop.instruction.opcode
            if name.startswith("call"):  # say which function is called
                name += "".join(
                    f" {getattr(operand, 'text', '')}".rstrip()
                    for operand in stop.instruction.operands or ()
                )
            return MissingInstruction(
                f"the CPU device lacks the instruction `{name}`",
                where,
                "verify this kernel with --device cuda",
            )
        return CannotRun(
            f"`{kernel}` is too large for the CPU device: {stop.message}",
            where,
            "use a smaller case",
        )
