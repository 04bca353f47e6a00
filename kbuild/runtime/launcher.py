"""The one launcher. Verifying, timing, tracing, `load` and wheels all launch through it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from ctypes import byref, c_int, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from . import driver
from .frame import SLOT_BYTES, CallSlots, FrameLayout, LaunchLayout
from .rounding import round_up
from .scratch import Scratch, scratch_for
from .work import ALIGNMENT, TENSOR_MAP_BYTES, Launch, TensorMap, Work

_as_parameter = c_void_p.from_param  # converts an address once, and not on each call
_TENSOR_MAP_ALIGNMENT = 128


@dataclass(slots=True)
class _EncodedMap:
    """A tensor map in the frame. It is encoded again whenever its buffer has moved."""

    view: TensorMap
    slot: int
    destination: int
    encoded_for: int | None = None


class Launcher:
    """One shape's work, prepared so that a call only writes its values and launches.

    With `lock` held, a call does `slots.pack(frame, 0, *values)` and then `enqueue(stream)`. The
    launcher provides each buffer of the work that has no slot, as scratch.
    """

    def __init__(self, module: driver.Module, work: Work, slots: CallSlots) -> None:
        key = work.image, *[launch.function for launch in work.launches]
        layout = slots.layouts.get(key)
        if layout is None:
            layout = slots.layouts[key] = FrameLayout(module, work, slots)
        self._module = module
        self._work = work
        self._layout = layout
        self.lock = threading.Lock()
        self.frame = layout.new_frame()
        self._base = ctypes.addressof(self.frame)
        self._cuda = driver.library()
        self._maps: list[_EncodedMap] = []
        self._launches: list[tuple[int, Any, Any, Any]] = []
        for launch, launch_layout in zip(work.launches, layout.launches, strict=True):
            self._add_launch(launch, launch_layout)
        for write, offset in zip(work.symbols, layout.symbol_offsets, strict=True):
            ctypes.memmove(self._base + offset, write.data, len(write.data))
        self._place_scratch()
        self._needs_set_up = bool(layout.copies or self._maps or layout.zeroed or work.symbols)
        self._has_state = bool(self._dirty_bytes or self._clean_bytes or work.symbols)

        self.enqueue: Callable[[int], None]
        if len(self._launches) == 1 and not self._needs_set_up and not self._has_state:
            self.enqueue = self._enqueue_only_launch
        else:
            self.enqueue = self._enqueue_in_context

    def _add_launch(self, launch: Launch, layout: LaunchLayout) -> None:
        base = self._base
        function = launch.function
        if launch.smem + function.static_smem > driver.SHARED_BYTES_WITHOUT_OPT_IN:
            self._module.opt_in_to_shared_memory(function)
        attributes = driver.launch_attributes(
            None if function.cluster_dims else launch.cluster,
            launch.cooperative,
            # The first launch never overlaps, since the work ahead of it is the caller's.
            launch.overlap and bool(self._launches),
            launch.carveout,
        )
        arguments = list(launch.arguments)
        for position in layout.wide_parameters:
            view = arguments[position]
            if isinstance(view, TensorMap):
                destination = base + layout.parameter_offsets[position]
                self._maps.append(_EncodedMap(view, self._layout.slot_of[view.buffer], destination))
                arguments[position] = b""
        pointers = [base + offset for offset in layout.parameter_offsets]
        config = (*launch.grid, *launch.block, launch.smem, 0, *attributes)
        layout.pack_into(self.frame, layout.config_offset, *config, *pointers, *arguments)
        self._launches.append(
            (
                (layout.config_offset + driver.LAUNCH_CONFIG_STREAM_OFFSET) // SLOT_BYTES,
                _as_parameter(base + layout.config_offset),
                layout.handle,
                _as_parameter(base + layout.pointers_offset),
            )
        )

    def _place_scratch(self) -> None:
        """Give each scratch buffer an offset in the stream's dirty block or clean block."""
        self._dirty_bytes = self._clean_bytes = 0
        self._dirty_offsets: dict[int, int] = {}  # by slot
        self._clean_offsets: dict[int, int] = {}
        self._scratch_at = (0, 0)  # the blocks that the slots now point into
        for name in self._layout.scratch:
            buffer = self._work.buffers[name]
            slot = self._layout.slot_of[name]
            if buffer.clear == "clean":
                self._clean_offsets[slot] = self._clean_bytes
                self._clean_bytes += round_up(buffer.nbytes, ALIGNMENT)
            else:
                self._dirty_offsets[slot] = self._dirty_bytes
                self._dirty_bytes += round_up(buffer.nbytes, ALIGNMENT)

    def _enqueue_only_launch(self, stream: int) -> None:
        """Launch without asking which context is current: the launch fails in any other."""
        stream_word, config, function, parameters = self._launches[0]
        self.frame[stream_word] = stream
        if self._cuda.cuLaunchKernelEx(config, function, parameters, None):
            self._enqueue_in_context(stream)

    def _enqueue_in_context(self, stream: int) -> None:
        run = self._enqueue_with_state if self._has_state else self._enqueue_all
        gpu = self._module.gpu
        answers = _answers
        self._cuda.cuCtxGetCurrent(answers.context_pointer)
        if answers.context.value == gpu.context:
            run(stream)
        else:
            with gpu.current():
                run(stream)

    def _enqueue_with_state(self, stream: int) -> None:
        """Enqueue work that uses scratch or sets variables."""
        handle = c_void_p(stream)
        answers = _answers
        if status := self._cuda.cuStreamIsCapturing(handle, answers.capture_pointer):
            raise driver.failure("cuStreamIsCapturing", status)
        stream_id = None
        if not answers.capture.value:
            # A handle may be reused, or stand for each thread's own stream. An id is unique.
            self._cuda.cuStreamGetId(handle, answers.stream_id_pointer)
            stream_id = answers.stream_id.value
        scratch = scratch_for(self._module.gpu.context, stream_id, self._dirty_bytes)
        with scratch.lock:
            try:
                self._use_scratch(scratch, handle)
                if self._work.symbols:
                    self._enqueue_in_turn(stream, is_captured=stream_id is None)
                else:
                    self._enqueue_all(stream)
            finally:
                if not scratch.is_kept:
                    scratch.release(handle)

    def _use_scratch(self, scratch: Scratch, stream: c_void_p) -> None:
        scratch.reserve(self._dirty_bytes, self._clean_bytes, stream)
        blocks = scratch.dirty_address, scratch.clean_address
        if blocks != self._scratch_at:
            self._scratch_at = blocks
            for slot, offset in self._dirty_offsets.items():
                self.frame[slot] = scratch.dirty_address + offset
            for slot, offset in self._clean_offsets.items():
                self.frame[slot] = scratch.clean_address + offset

    def _enqueue_in_turn(self, stream: int, is_captured: bool) -> None:
        """A module has one copy of its variables, so a call waits for the call before it."""
        module = self._module
        with module.turn:
            if not is_captured:
                driver.call("cuStreamWaitEvent", c_void_p(stream), module.idle_event, 0)
            self._enqueue_all(stream)
            if not is_captured:
                driver.call("cuEventRecord", module.idle_event, c_void_p(stream))

    def _enqueue_all(self, stream: int) -> None:
        if self._needs_set_up:
            self._set_up(stream)
        frame = self.frame
        launch_kernel = self._cuda.cuLaunchKernelEx
        for stream_word, config, function, parameters in self._launches:
            frame[stream_word] = stream
            if status := launch_kernel(config, function, parameters, None):
                raise driver.failure("cuLaunchKernelEx", status)

    def _set_up(self, stream: int) -> None:
        """Finish the structs and tensor maps, clear the `zero` buffers, and set the variables."""
        frame, base, layout = self.frame, self._base, self._layout
        for destination, source, nbytes in layout.copies:
            ctypes.memmove(base + destination, base + source, nbytes)
        for tensor_map in self._maps:
            address = frame[tensor_map.slot]
            if address != tensor_map.encoded_for:
                aligned = _answers.tensor_map_address
                driver.encode_tensor_map(aligned, tensor_map.view, address)
                ctypes.memmove(tensor_map.destination, aligned, TENSOR_MAP_BYTES)
                tensor_map.encoded_for = address
        buffers = self._work.buffers
        for name in layout.zeroed:
            if nbytes := buffers[name].nbytes:
                driver.fill(frame[layout.slot_of[name]], nbytes, 0, c_void_p(stream))
        for write, offset in zip(self._work.symbols, layout.symbol_offsets, strict=True):
            variable = self._module.variable(write.symbol)
            if not write.buffer:
                data = ctypes.string_at(base + offset, write.layout.size)
                driver.write(variable, data, c_void_p(stream))
            elif nbytes := buffers[write.buffer].nbytes:
                source = frame[layout.slot_of[write.buffer]]
                driver.copy(variable, source, nbytes, c_void_p(stream))


class _Answers(threading.local):
    """Where the driver writes its answers to a thread. Making these anew would slow each call."""

    def __init__(self) -> None:
        self.context = c_void_p()
        self.context_pointer = byref(self.context)
        self.capture = c_int()
        self.capture_pointer = byref(self.capture)
        self.stream_id = c_uint64()
        self.stream_id_pointer = byref(self.stream_id)
        self._room = ctypes.create_string_buffer(TENSOR_MAP_BYTES + _TENSOR_MAP_ALIGNMENT)
        self.tensor_map_address = round_up(ctypes.addressof(self._room), _TENSOR_MAP_ALIGNMENT)


_answers = _Answers()
