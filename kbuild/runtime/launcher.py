"""One plan, prepared so that a call only writes its arguments and launches."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from kbuild.runtime import driver
from kbuild.runtime.rounding import round_up
from kbuild.runtime.scratch import Scratch, scratch_for
from kbuild.runtime.work import ALIGNMENT, Blob, TensorMap, Work

_SLOT = 8


class Launcher:
    """With `lock` held, a call packs its values into `slots`, and calls `enqueue` with a stream.

    The kernels' parameters point into the slots.
    """

    def __init__(self, gpu: driver.Gpu, work: Work, formats: Mapping[str, str]) -> None:
        """`formats` has the `struct` format of each value of a call, in their order."""
        self._gpu, self._context, self.lock = gpu, gpu.context, threading.Lock()
        scratch = {name: b for name, b in work.buffers.items() if name not in formats}
        self._widths = {name: struct.calcsize(code) for name, code in formats.items()}
        padded = "".join(f"{code}{_SLOT - self._widths[name]}x" for name, code in formats.items())
        self.pack = struct.Struct(f"<{padded}").pack_into
        self._index = {name: index for index, name in enumerate((*formats, *scratch))}
        self.slots = (c_uint64 * len(self._index))()
        self._copies: list[tuple[int, int, int]] = []  # from a slot into a struct
        self._maps: list[list[Any]] = []  # where, of what, from which slot, and the last address
        self._held: list[object] = []
        self._lay_out(work, list(scratch))
        zeroed = [(name, b) for name, b in work.buffers.items() if b.clear == "zero" and b.nbytes]
        self._zeroed = [(self._index[name], buffer.nbytes) for name, buffer in zeroed]
        with gpu.current():
            self._load(work)
        self._is_plain = not (self._copies or self._maps or self._zeroed or self._symbols)
        self._has_state = any(self._sizes) or bool(self._symbols)
        self._stream, self._current = c_void_p(), c_void_p()
        self._capture, self._stream_id = c_int(), c_uint64()
        self._to_current, cuda = byref(self._current), driver.library()
        self._get_context, self._launch = cuda.cuCtxGetCurrent, cuda.cuLaunchKernelEx
        self._get_capture, self._get_id = cuda.cuStreamIsCapturing, cuda.cuStreamGetId
        is_single = self._is_plain and not self._has_state and len(self._launches) == 1
        self.enqueue = self._only_launch() if is_single else self._in_context

    def _lay_out(self, work: Work, names: Sequence[str]) -> None:
        self._places, ends = [], [0, 0]
        for name in names:
            block = work.buffers[name].clear == "clean"
            self._places.append((self._index[name], block, ends[block]))
            ends[block] += round_up(work.buffers[name].nbytes, ALIGNMENT)
        self._sizes, self._placed_at = (ends[0], ends[1]), (0, 0)

    def _load(self, work: Work) -> None:
        self._module = module = self._gpu.module(work.image)
        self._launches = []
        for index, launch in enumerate(work.launches):
            config = driver.launch_config(launch, is_first=index == 0)
            pointers = (c_void_p * len(launch.parameters))(*map(self._place, launch.parameters))
            self._launches.append((config, byref(config), module.function(launch), pointers))
        self._symbols = [
            (module.variable(symbol), self._index[source], 0, work.buffers[source].nbytes)
            if isinstance(source, str)
            else (module.variable(symbol), -1, self._place(source), len(source.data))
            for symbol, source in work.symbols
        ]

    def _slot(self, name: str) -> tuple[int, int]:
        """Its address, and the bytes that its value takes."""
        address = ctypes.addressof(self.slots) + _SLOT * self._index[name]
        return address, self._widths.get(name, _SLOT)

    def _place(self, parameter: Blob | TensorMap) -> int:
        """The address at which a parameter's bytes will be."""
        if isinstance(parameter, Blob) and len(parameter.patches) == 1:
            address, width = self._slot(parameter.patches[0][1])
            if width == len(parameter.data):
                return address
        data = parameter.data if isinstance(parameter, Blob) else bytes(driver.TENSOR_MAP_BYTES)
        self._held.append(room := ctypes.create_string_buffer(data))
        start = ctypes.addressof(room)
        if isinstance(parameter, Blob):
            self._copies += [(start + at, *self._slot(name)) for at, name in parameter.patches]
        else:
            self._maps.append([start, parameter, self._index[parameter.buffer], None])
        return start

    def _only_launch(self) -> Callable[[int], None]:
        ((config, to_config, function, pointers),), launch = self._launches, self._launch
        # Converted once, and not on each call.
        kernel, parameters = map(c_void_p.from_param, (function.value, ctypes.addressof(pointers)))

        def enqueue(stream: int) -> None:
            config.stream = stream
            if launch(to_config, kernel, parameters, None):  # as it does in another context
                self._in_context(stream)

        return enqueue

    def _in_context(self, stream: int) -> None:
        run = self._run_with_state if self._has_state else self._enqueue
        self._get_context(self._to_current)
        if self._current.value == self._context:
            return run(stream)
        with self._gpu.current():
            run(stream)

    def _run_with_state(self, stream: int) -> None:
        handle = self._stream
        handle.value = stream
        if status := self._get_capture(handle, byref(self._capture)):
            raise driver.failure("cuStreamIsCapturing", status)
        stream_id = None
        if not self._capture.value:  # a handle may be reused, or be each thread's own; an id is not
            self._get_id(handle, byref(self._stream_id))
            stream_id = self._stream_id.value
        scratch = scratch_for(self._context, stream_id, self._sizes[0])
        with scratch.lock:
            try:
                self._use(scratch)
                if self._symbols:
                    self._take_turn(stream, is_captured=stream_id is None)
                else:
                    self._enqueue(stream)
            finally:
                if not scratch.is_kept:
                    scratch.release(handle)

    def _use(self, scratch: Scratch) -> None:
        scratch.reserve(self._sizes, self._stream)
        if scratch.addresses != self._placed_at:
            self._placed_at = scratch.addresses
            for index, block, offset in self._places:
                self.slots[index] = scratch.addresses[block] + offset

    def _take_turn(self, stream: int, is_captured: bool) -> None:
        """A module has one copy of its variables, so a call waits for the one before."""
        with self._module.lock:
            if not is_captured:
                driver.call("cuStreamWaitEvent", self._stream, self._module.idle, 0)
            self._enqueue(stream)
            if not is_captured:
                driver.call("cuEventRecord", self._module.idle, self._stream)

    def _enqueue(self, stream: int) -> None:
        if not self._is_plain:
            self._set_up(c_void_p(stream))
        for config, to_config, function, pointers in self._launches:
            config.stream = stream
            if status := self._launch(to_config, function, pointers, None):
                raise driver.failure("cuLaunchKernelEx", status)

    def _set_up(self, stream: c_void_p) -> None:
        slots = self.slots
        for copy in self._copies:
            ctypes.memmove(*copy)
        for entry in self._maps:
            start, view, index, last = entry
            if slots[index] != last:
                encoded = driver.encode_tensor_map(view, slots[index])
                ctypes.memmove(start, encoded, len(encoded))
                entry[3] = slots[index]
        for index, nbytes in self._zeroed:
            driver.clear(slots[index], nbytes, stream)
        for variable, index, start, nbytes in self._symbols:
            if index < 0:
                driver.write(variable, ctypes.string_at(start, nbytes), stream)
            elif nbytes:
                ends = c_uint64(variable), c_uint64(slots[index])
                driver.call("cuMemcpyDtoDAsync_v2", *ends, c_size_t(nbytes), stream)
