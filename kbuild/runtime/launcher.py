"""The one launcher. Verifying, timing, tracing, `load` and wheels all launch through it."""

from __future__ import annotations

import ctypes
import threading
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from . import driver, tensor_maps
from .frame import SLOT_BYTES, CallSlots, FrameLayout, LaunchLayout
from .rounding import round_up
from .scratch import Scratch, scratch_for
from .work import ALIGNMENT, Launch, SymbolWrite, TensorMap, Work

_as_parameter = c_void_p.from_param  # converts an address once, and not on each call


class _MapInFrame:
    """A tensor map among the parameters. It is encoded again whenever its buffer has moved."""

    __slots__ = ("encoded_for", "key", "offset", "slot")

    def __init__(self, view: TensorMap, slot: int, offset: int) -> None:
        self.key = view.dtype.tma_code, view.dtype.size, view.shape, view.box, view.swizzle
        self.slot = slot
        self.offset = offset
        self.encoded_for: int | None = None


class Launcher:
    """One shape's work, prepared so that a call only writes its values and launches.

    With `lock` held, a call does `slots.pack(frame, 0, *values)` and then `enqueue(stream)`. The
    launcher provides each buffer of the work that has no slot, as scratch.

    Thousands of launchers may be kept, and the garbage collector visits all that each refers to.
    So a launcher keeps numbers, and not the work itself.
    """

    __slots__ = (
        "_clean_bytes",
        "_clears",
        "_cuda",
        "_dirty_bytes",
        "_has_state",
        "_is_one_plain_launch",
        "_launches",
        "_layout",
        "_maps",
        "_module",
        "_needs_set_up",
        "_scratch_at",
        "_scratch_places",
        "_symbols",
        "frame",
        "lock",
    )

    def __init__(self, module: driver.Module, work: Work, slots: CallSlots) -> None:
        key = work.image, *[launch.function for launch in work.launches]
        layout = slots.layouts.get(key)
        if layout is None:
            layout = slots.layouts[key] = FrameLayout(module, work, slots)
        self._module = module
        self._layout = layout
        self._cuda = driver.library()
        self.lock = threading.Lock()
        self.frame = layout.new_frame()
        self._maps: tuple[_MapInFrame, ...] = ()
        self._launches: tuple[tuple[int, Any, Any, Any], ...] = ()
        for index, launch in enumerate(work.launches):
            self._add_launch(launch, layout.launches[index])
        self._place_scratch(work)
        self._clears: tuple[tuple[int, int], ...] = ()  # each a slot, and a number of bytes
        for name in work.zeroed:
            if nbytes := work.nbytes[name]:
                self._clears += ((layout.slot_of[name], nbytes),)
        self._symbols: tuple[tuple[SymbolWrite, int], ...] = ()  # each with its bytes to copy
        for write in work.symbols:
            self._add_symbol(write, work)

        self._needs_set_up = bool(layout.copies or self._maps or self._clears or self._symbols)
        self._has_state = bool(self._scratch_places or self._symbols)
        is_plain = not self._needs_set_up and not self._has_state
        self._is_one_plain_launch = is_plain and len(self._launches) == 1

    def _add_launch(self, launch: Launch, layout: LaunchLayout) -> None:
        base = ctypes.addressof(self.frame)
        function = launch.function
        if launch.smem + function.static_smem > driver.SHARED_BYTES_WITHOUT_OPT_IN:
            self._module.opt_in_to_shared_memory(function)
        attributes, attribute_count = driver.launch_attributes(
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
                slot = self._layout.slot_of[view.buffer]
                self._maps += (_MapInFrame(view, slot, layout.parameter_offsets[position]),)
                arguments[position] = b""
        layout.pack_into(
            self.frame,
            layout.config_offset,
            *launch.grid,
            *launch.block,
            launch.smem,
            0,  # the stream, which each call sets
            attributes,
            attribute_count,
            *[base + offset for offset in layout.parameter_offsets],
            *arguments,
        )
        stream_word = (layout.config_offset + driver.LAUNCH_CONFIG_STREAM_OFFSET) // SLOT_BYTES
        config = _as_parameter(base + layout.config_offset)
        parameters = _as_parameter(base + layout.pointers_offset)
        self._launches += ((stream_word, config, layout.handle, parameters),)

    def _add_symbol(self, write: SymbolWrite, work: Work) -> None:
        offset = self._layout.symbol_offsets[len(self._symbols)]
        ctypes.memmove(ctypes.addressof(self.frame) + offset, write.data, len(write.data))
        nbytes = work.nbytes[write.buffer] if write.buffer else write.layout.size
        self._symbols += ((write, nbytes),)

    def _place_scratch(self, work: Work) -> None:
        """Place each scratch buffer in the dirty or the clean block. An empty one stays null."""
        self._dirty_bytes = self._clean_bytes = 0
        self._scratch_places: tuple[tuple[int, bool, int], ...] = ()  # slot, is clean, offset
        self._scratch_at = (0, 0)  # the blocks that the slots now point into
        for name in self._layout.scratch:
            nbytes = work.nbytes[name]
            if not nbytes:
                continue
            slot = self._layout.slot_of[name]
            if name in work.clean:
                self._scratch_places += ((slot, True, self._clean_bytes),)
                self._clean_bytes += round_up(nbytes, ALIGNMENT)
            else:
                self._scratch_places += ((slot, False, self._dirty_bytes),)
                self._dirty_bytes += round_up(nbytes, ALIGNMENT)

    def enqueue(self, stream: int) -> None:
        if self._is_one_plain_launch:
            # This does not ask which context is current, since the launch fails in any other.
            stream_word, config, function, parameters = self._launches[0]
            self.frame[stream_word] = stream
            if not self._cuda.cuLaunchKernelEx(config, function, parameters, None):
                return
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
                if self._symbols:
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
            for slot, is_clean, offset in self._scratch_places:
                start = scratch.clean_address if is_clean else scratch.dirty_address
                self.frame[slot] = start + offset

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
        frame = self.frame
        layout = self._layout
        base = ctypes.addressof(frame)
        for destination, source, nbytes in layout.copies:
            ctypes.memmove(base + destination, base + source, nbytes)
        for tensor_map in self._maps:
            address = frame[tensor_map.slot]
            if address != tensor_map.encoded_for:
                encoded = tensor_maps.encode(tensor_map.key, address)
                tensor_maps.write_into(frame, tensor_map.offset, encoded)
                tensor_map.encoded_for = address
        for slot, nbytes in self._clears:
            driver.fill(frame[slot], nbytes, 0, c_void_p(stream))
        for index, (write, nbytes) in enumerate(self._symbols):
            variable = self._module.variable(write.symbol)
            if not write.buffer:
                data = ctypes.string_at(base + layout.symbol_offsets[index], nbytes)
                driver.write(variable, data, c_void_p(stream))
            elif nbytes:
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


_answers = _Answers()
