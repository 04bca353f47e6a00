"""Carry out a call that has been checked, on arrays of any library, on a GPU or the CPU device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from functools import cached_property
from typing import Any, NamedTuple

from . import arguments, driver
from .arrays import NUMPY, Shape, View
from .binding import Binding
from .errors import ArgumentError
from .launcher import Launcher
from .signature import Values
from .work import Work


class PlannedShape:
    """The work for one shape. Its launcher is made when a GPU first needs it."""

    def __init__(self, binding: Binding, work: Work) -> None:
        self._binding = binding
        self.work = work

    @cached_property
    def launcher(self) -> Launcher:
        return Launcher(self.work, self._binding.slots)


def as_result(outputs: Sequence[Any]) -> Any:
    """Return None for no outputs, a single output as it is, and several as a tuple."""
    if len(outputs) > 1:
        return tuple(outputs)
    return outputs[0] if outputs else None


class CheckedCall(NamedTuple):
    binding: Binding
    shape: PlannedShape
    values: Values
    arrays: Mapping[str, Any]
    views: Mapping[str, View]
    allocators: Mapping[str, Callable[..., Any]]  # for the `out` buffers that were not passed
    output_shapes: Sequence[Shape]  # of those
    stream_handle: int

    def run(self, stream: Any) -> Any:
        """Run the call and return its outputs. `stream` is what the caller passed, if anything."""
        first = next(iter(self.views.values()), None)
        with contextlib.ExitStack() as stack:
            if first and first.device is not None and stream is not None:
                stack.enter_context(first.library.using(stream, first.device))
            arrays = dict(self.arrays)
            for name, shape in zip(self.allocators, self.output_shapes, strict=True):
                arrays[name] = self.allocators[name](shape)
        views = dict(self.views)
        for name, dtype in self.binding.allocated.items():
            view = views[name] = arguments.view_of(name, arrays[name], self.stream_handle)
            if view.dtype != dtype.long_name:
                raise ArgumentError(
                    f"`{name}` must be {dtype.long_name}, and its library allocates {view.dtype}."
                    " Pass it, or in JAX set jax_enable_x64"
                )
        addresses = {name: view.address for name, view in views.items()}

        device = self.binding.device
        if device is None:
            assert self.binding.signature.emulate
            self.binding.signature.emulate(self.values, addresses)
        elif first is None or first.device is None:
            self._launch_with_copies(device, addresses)
        else:
            self._launch(addresses)
            if stream is None and not all(view.library.has_streams for view in views.values()):
                with driver.gpu(device).current():
                    driver.call("cuStreamSynchronize", c_void_p(self.stream_handle))

        for name in self.binding.written:
            view = views[name]
            view.library.note_write(arrays[name])
            if view.library is NUMPY and view.owner is not arrays[name]:  # it was a dense copy
                arrays[name][...] = view.owner
        return as_result([arrays.get(name) for name in self.binding.outputs])

    def _launch(self, addresses: Mapping[str, int]) -> None:
        values = {**self.values, **self.binding.left_out, **addresses}
        slots = self.binding.slots
        launcher = self.shape.launcher
        with launcher.frame.lock:
            slots.pack(launcher.frame.memory, 0, *(values[name] for name in slots.dtypes))
            launcher.enqueue(self.stream_handle)

    def _launch_with_copies(self, device: int, on_host: Mapping[str, int]) -> None:
        """Copy the inputs to the GPU, launch, copy the outputs back, and wait."""
        buffers = [each for each in self.binding.signature.arguments if each.name in on_host]
        nbytes = self.shape.work.nbytes
        stream = c_void_p(self.stream_handle)
        on_gpu = {}
        with driver.gpu(device).current(), contextlib.ExitStack() as stack:
            for buffer in buffers:
                name = buffer.name
                on_gpu[name] = driver.ask(c_uint64, "cuMemAlloc_v2", c_size_t(nbytes[name] or 1))
                stack.callback(driver.library().cuMemFree_v2, c_uint64(on_gpu[name]))
                if buffer.role != "out" and nbytes[name]:
                    ends = c_uint64(on_gpu[name]), c_void_p(on_host[name])
                    driver.call("cuMemcpyHtoDAsync_v2", *ends, c_size_t(nbytes[name]), stream)
            self._launch(on_gpu)
            for name in self.binding.outputs:
                if nbytes[name]:
                    back = c_void_p(on_host[name]), c_uint64(on_gpu[name])
                    driver.call("cuMemcpyDtoHAsync_v2", *back, c_size_t(nbytes[name]), stream)
            driver.call("cuStreamSynchronize", stream)
