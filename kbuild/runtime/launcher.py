"""The one launcher. Verifying, timing, tracing, `load` and wheels all launch through it."""

from __future__ import annotations

import ctypes
import threading
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from . import driver, tables, tensor_maps
from .frame import CallSlots, Frame
from .graph_scratch import scratch_in_capture
from .rounding import round_up
from .scratch import Scratch, scratch_for
from .work import (
    ALIGNMENT,
    OVERLAPS_CALL,
    OVERLAPS_STREAM,
    BytesWithMaps,
    SymbolWrite,
    Table,
    TensorMap,
    Work,
)


class Launcher:
    """One shape's work, prepared so that a call only writes its values and launches.

    With `frame.lock` held, a call does `slots.pack(frame.memory, 0, *values)` and then
    `enqueue(stream)`. The launcher provides each buffer of the work that has no slot, as scratch.

    Thousands of launchers may be kept, and the garbage collector visits all that each refers to.
    So a launcher keeps numbers, and not the work itself.
    """

    __slots__ = (
        "_carveouts",
        "_clean_bytes",
        "_clears",
        "_dirty_bytes",
        "_is_only_a_launch",
        "_maps",
        "_needs_set_up",
        "_scratch_places",
        "_shape_bytes",
        "_symbols",
        "_tables",
        "frame",
    )

    def __init__(self, work: Work, slots: CallSlots) -> None:
        key: tuple[object, ...] = (work.image,)
        for launch in work.launches:
            key += (launch.function,)
        for table in work.tables:
            key += (table.name, table.layout)
        frame = slots.frames.get(key) or slots.frames.setdefault(key, Frame(work, slots))
        self.frame = frame
        fields = self._read_launches(work)
        self._place_scratch(work)
        self._clears: tuple[tuple[int, int], ...] = ()  # each a slot, and a number of bytes
        for name in work.zeroed:
            if nbytes := work.nbytes[name]:
                self._clears += ((frame.slot_of[name], nbytes),)
        self._symbols: tuple[tuple[SymbolWrite, int], ...] = ()  # each with its number of bytes
        for index, write in enumerate(work.symbols):
            nbytes = work.nbytes[write.buffer] if write.buffer else write.layout.size
            self._symbols += ((write, nbytes),)
            fields.append(self._note_maps(write.data, frame.symbol_offsets[index]))
        self._tables: tuple[tuple[Table, int, int], ...] = ()  # with its bytes and frame offset
        for index, table in enumerate(work.tables):
            offset = frame.table_offsets[index]
            fields.append(self._note_maps(table.data, offset))
            if nbytes := work.nbytes[table.name]:
                self._tables += ((table, nbytes, offset),)
        self._shape_bytes = frame.pack_shape(*fields)
        has_writes = self._clears or self._symbols or self._tables
        self._needs_set_up = bool(self._maps or has_writes or self._carveouts)
        has_other_work = has_writes or self._scratch_places
        self._is_only_a_launch = len(work.launches) == 1 and not has_other_work

    def _read_launches(self, work: Work) -> list[Any]:
        """Note the tensor maps, and return each launch's config and arguments for the frame."""
        frame = self.frame
        fields: list[Any] = []
        self._maps: tuple[tuple[tensor_maps.MapKey, int, int], ...] = ()  # with slot and offset
        self._carveouts: tuple[tuple[int, int], ...] = ()  # each a launch's index, and a percentage
        for index, launch in enumerate(work.launches):
            function = launch.function
            carveout = launch.carveout
            if (
                carveout is not None
                and frame.module.gpu.driver_version < driver.LAUNCH_CARVEOUT_SINCE
            ):
                self._carveouts += ((index, carveout),)
                carveout = None
            if launch.smem + function.static_smem > driver.SHARED_BYTES_WITHOUT_OPT_IN:
                frame.module.opt_in_to_shared_memory(function)
            if index:
                overlaps = launch.overlap >= OVERLAPS_CALL
            else:  # The kernel ahead is the caller's, unless it is the one that writes the tables.
                overlaps = launch.overlap >= OVERLAPS_STREAM and not work.tables
            fields += launch.grid
            fields += launch.block
            fields += (launch.smem, 0)  # each call sets the stream
            fields += driver.launch_attributes(
                None if function.cluster_dims else launch.cluster,
                launch.cooperative,
                overlaps,
                carveout,
            )
            first_argument = len(fields)
            fields += launch.arguments
            for position, offset in frame.wide_parameters[index]:
                argument = launch.arguments[position]
                if type(argument) is TensorMap:
                    self._note_map(argument, offset)
                    fields[first_argument + position] = b""
                else:
                    fields[first_argument + position] = self._note_maps(argument, offset)
        return fields

    def _note_map(self, view: TensorMap, offset: int) -> None:
        """Have each call encode a tensor map at this offset in the frame."""
        dtype = view.dtype
        key = (dtype.tma_code, dtype.size, view.swizzle, view.element_strides)
        self._maps += ((key + view.shape + view.box, self.frame.slot_of[view.buffer], offset),)

    def _note_maps(self, value: Any, start: int) -> Any:
        """Note any maps in a value that is at `start` in the frame, and return its plain bytes."""
        if type(value) is not BytesWithMaps:
            return value
        for offset, view in value.maps:
            if view:
                self._note_map(view, start + offset)
        return value.data

    def _place_scratch(self, work: Work) -> None:
        """Place each scratch buffer in the dirty or the clean block.

        If all are empty, they stay null.
        """
        self._dirty_bytes = self._clean_bytes = 0
        self._scratch_places: tuple[tuple[int, bool, int], ...] = ()  # slot, is clean, offset
        if not any(map(work.nbytes.__getitem__, self.frame.scratch)):
            return
        for name in self.frame.scratch:
            nbytes = work.nbytes[name]
            slot = self.frame.slot_of[name]
            if name in work.clean:
                self._scratch_places += ((slot, True, self._clean_bytes),)
                self._clean_bytes += round_up(nbytes, ALIGNMENT)
            else:
                self._scratch_places += ((slot, False, self._dirty_bytes),)
                self._dirty_bytes += round_up(nbytes, ALIGNMENT)

    def enqueue(self, stream: int) -> None:
        frame = self.frame
        frame.repeater = None
        if frame.holder is not self:
            frame.hold(self, self._shape_bytes)
        if self._is_only_a_launch:
            # This does not ask which context is current. In any other, it fails with no effect.
            try:
                if self._needs_set_up:
                    self._set_up(stream)
                frame.memory[frame.launches[0][0]] = frame.stream = stream
                if not frame.launch_again():
                    frame.repeater = None if self._needs_set_up else self
                    return
            except driver.DriverError:
                pass
        has_state = self._scratch_places or self._symbols
        run = self._enqueue_with_state if has_state else self._enqueue_all
        gpu = frame.module.gpu
        answers = _answers
        frame.cuda.cuCtxGetCurrent(answers.context_pointer)
        if answers.context.value == gpu.context:
            run(stream)
        else:
            with gpu.current():
                run(stream)

    def _enqueue_with_state(self, stream: int) -> None:
        """Enqueue work that uses scratch or sets variables."""
        frame = self.frame
        handle = c_void_p(stream)
        answers = _answers
        if status := frame.cuda.cuStreamIsCapturing(handle, answers.capture_pointer):
            raise driver.failure("cuStreamIsCapturing", status)
        is_captured = bool(answers.capture.value)
        context = frame.module.gpu.context
        if is_captured:
            scratch = scratch_in_capture(context, handle, self._dirty_bytes)
        else:
            # A handle may be reused, or stand for each thread's own stream. An id is unique.
            frame.cuda.cuStreamGetId(handle, answers.stream_id_pointer)
            scratch = scratch_for(context, answers.stream_id.value, self._dirty_bytes)
        with scratch.lock:
            try:
                self._use_scratch(scratch, handle)
                if self._symbols:
                    self._enqueue_in_turn(stream, is_captured)
                else:
                    self._enqueue_all(stream)
            finally:
                if not scratch.is_kept:
                    scratch.release(handle)

    def _use_scratch(self, scratch: Scratch, stream: c_void_p) -> None:
        scratch.reserve(self._dirty_bytes, self._clean_bytes, stream)
        frame = self.frame
        blocks = scratch.dirty_address, scratch.clean_address
        if blocks != frame.scratch_blocks:
            frame.scratch_blocks = blocks
            for slot, is_clean, offset in self._scratch_places:
                start = scratch.clean_address if is_clean else scratch.dirty_address
                frame.memory[slot] = start + offset

    def _enqueue_in_turn(self, stream: int, is_captured: bool) -> None:
        """A module has one copy of its variables, so a call waits for the call before it."""
        module = self.frame.module
        with module.turn:
            if not is_captured:
                driver.call("cuStreamWaitEvent", c_void_p(stream), module.idle_event, 0)
            self._enqueue_all(stream)
            if not is_captured:
                driver.call("cuEventRecord", module.idle_event, c_void_p(stream))

    def _enqueue_all(self, stream: int) -> None:
        frame = self.frame
        frame.fill_structs()
        if self._needs_set_up:
            self._set_up(stream)
        for stream_word, config, function, parameters in frame.launches:
            frame.memory[stream_word] = stream
            if status := frame.launch_kernel(config, function, parameters, None):
                raise driver.failure("cuLaunchKernelEx", status)

    def _set_up(self, stream: int) -> None:
        """Do all that comes before the launches, such as encoding maps and clearing buffers."""
        frame = self.frame
        memory = frame.memory
        for key, slot, offset in self._maps:
            address = memory[slot]
            if address != frame.mapped_addresses.get(offset):
                tensor_maps.write_into(memory, offset, tensor_maps.encode(key, address))
                frame.mapped_addresses[offset] = address
        for index, percent in self._carveouts:
            function = frame.launches[index][2]
            driver.call("cuFuncSetAttribute", function, driver.FUNCTION_PREFERRED_CARVEOUT, percent)
        for slot, nbytes in self._clears:
            driver.fill(memory[slot], nbytes, 0, c_void_p(stream))
        if self._symbols:
            self._set_variables(c_void_p(stream))
        if self._tables:
            self._write_tables(stream)

    def _write_tables(self, stream: int) -> None:
        frame = self.frame
        write_words, write_steps = tables.load(frame.module.gpu)
        for table, nbytes, offset in self._tables:
            address = frame.memory[frame.slot_of[table.name]]
            if table.slices_of:
                first = frame.memory[frame.slot_of[table.slices_of]]
                count = nbytes // tables.WORD_BYTES
                tables.write_steps(write_steps, address, count, first, table.step, stream)
            else:
                data = ctypes.string_at(frame.address + offset, table.layout.size)
                tables.write_bytes(write_words, address, data, stream)

    def _set_variables(self, stream: c_void_p) -> None:
        frame = self.frame
        for (write, nbytes), offset in zip(self._symbols, frame.symbol_offsets, strict=True):
            variable = frame.module.variable(write.symbol)
            if not write.buffer:
                driver.write(variable, ctypes.string_at(frame.address + offset, nbytes), stream)
            elif nbytes:
                driver.copy(variable, frame.memory[frame.slot_of[write.buffer]], nbytes, stream)


class _Answers(threading.local):
    """Where the driver writes its answers to a thread. Making these anew would slow each call."""

    def __init__(self) -> None:
        self.context = c_void_p()
        self.context_pointer = byref(self.context)
        self.capture = c_int()
        self.capture_pointer = byref(self.capture)
        self.stream_id = c_uint64()
        self.stream_id_pointer = byref(self.stream_id)


_answers = _Answers()
