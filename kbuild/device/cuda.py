"""The GPU. pycuda holds the context, memory, stream and events.

Launches and graphs go through cuda-bindings in the same context: pycuda has no cluster launch, and
it does not align arguments.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pycuda.driver as pycuda
from cuda.bindings import driver

from kbuild.base.errors import CannotRun
from kbuild.device.monitor import Monitor
from kbuild.device.program import Call, Program, filled
from kbuild.device.protocol import Array, DeviceInfo, DeviceLost, KernelFault, TimedOut, as_bytes
from kbuild.hardware.target import Arch, Target
from kbuild.plan.artifact import Artifact
from kbuild.plan.plan import Buffer
from kbuild.plan.tensor_map import BoxedView
from kbuild.runtime import driver as plain
from kbuild.runtime.rounding import round_up
from kbuild.runtime.work import ALIGNMENT, DeviceError

_GUARD_BYTES = (64 << 10, 4 << 20)  # the least and the most; in between, one row of the buffer


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-bindings call."""
    status, *values = result
    if int(status):
        text = driver.cuGetErrorString(status)[1].decode()
        raise DeviceLost(f"the driver reported {status.name}: {text}")
    return values[0] if values else None


def _launch_attributes(call: Call, is_first: bool) -> Iterator[Any]:
    names = driver.CUlaunchAttributeID
    if call.step.cluster != (1, 1, 1) and not call.kernel.cluster:
        attribute = driver.CUlaunchAttribute()
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = call.step.cluster
        yield attribute
    if call.step.cooperative:
        attribute = driver.CUlaunchAttribute()
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
        yield attribute
    # A plan never overlaps the work ahead of it, which in a benchmark is its own previous call.
    if call.step.overlap and not is_first:
        attribute = driver.CUlaunchAttribute()
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        yield attribute


def _encode_tensor_map(view: BoxedView, address: int) -> bytes:
    with _reported():
        return plain.encode_tensor_map(view.plain(), address)


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except DeviceError as error:
        raise DeviceLost(str(error)) from None


class CudaDevice:
    def __init__(self) -> None:
        try:
            pycuda.init()
            card = pycuda.Device(0)
            self._context = card.retain_primary_context()
            self._context.push()
            atexit.register(self._context.pop)  # pycuda aborts at exit if one is still current
            self.stream = pycuda.Stream()
        except pycuda.Error as error:
            raise CannotRun(
                f"the GPU cannot be used: {error}", hint="see `kbuild doctor`"
            ) from None
        self._modules: dict[bytes, Any] = {}
        with _reported():
            self.target = Target.of(plain.describe(0))
        if self.target.arch.number < 80:
            message = f"{card.name()} is {self.target.arch}"
            raise CannotRun(message, hint="kbuild supports sm_80 and later")
        self.info = DeviceInfo("cuda", card.name(), self.target, pycuda.Device.count())
        self.monitor = Monitor(str(uuid.UUID(bytes=checked(driver.cuDeviceGetUuid(0)).bytes)))

    @contextlib.contextmanager
    def scope(self) -> Iterator[contextlib.ExitStack]:
        """Holds allocations and graphs. After a fault they are left for the process's end."""
        stack = contextlib.ExitStack()
        try:
            yield stack
        except DeviceLost:
            stack = contextlib.ExitStack()  # freeing would wait for a kernel that may never end
            raise
        except pycuda.Error as error:
            stack = contextlib.ExitStack()
            raise DeviceLost(f"the driver reported: {error}") from None
        finally:
            stack.close()

    def allocate(self, scope: contextlib.ExitStack, nbytes: int) -> int:
        try:
            memory = pycuda.mem_alloc(max(nbytes, 1))
        except pycuda.MemoryError:
            message = (
                f"the GPU has {self.free_bytes() >> 20} MiB free,"
                f" and {nbytes >> 20} MiB more is needed"
            )
            raise CannotRun(message, hint="use a smaller case") from None
        _HELD.add(memory)
        scope.callback(_release, memory)
        return int(memory)

    def free_bytes(self) -> int:
        return int(pycuda.mem_get_info()[0])

    def upload(self, address: int, data: Array) -> None:
        if data.size:
            pycuda.memcpy_htod_async(address, data, self.stream)
            self.stream.synchronize()

    def download(self, address: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            pycuda.memcpy_dtoh_async(data, address, self.stream)
            self.stream.synchronize()
        return data

    def fill(self, address: int, nbytes: int, byte: int) -> None:
        if nbytes:
            checked(driver.cuMemsetD8Async(address, byte, nbytes, self.stream.handle))

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        if nbytes:
            pycuda.memcpy_dtod_async(destination, source, nbytes, self.stream)

    def enqueue(
        self,
        program: Program,
        addresses: Mapping[str, int],
        stream: int | None = None,
        records: Sequence[int] = (),
        calls: slice = slice(None),
    ) -> None:
        """Put the plan, or these `calls` of it, on a stream. A traced one needs `records`."""
        stream = self.stream.handle if stream is None else stream
        for buffer in program.plan.buffers.values() if calls.start is None else ():
            if buffer.arg.clear == "zero" and buffer.nbytes:
                checked(driver.cuMemsetD8Async(addresses[buffer.name], 0, buffer.nbytes, stream))
        module = self.module(program.built.artifact, program.plan.config.arch)
        for symbol, source in program.symbols if calls.start is None else ():
            variable = int(checked(driver.cuModuleGetGlobal(module, symbol.encode())))
            if not isinstance(source, str):
                with _reported():
                    plain.write(variable, filled(source, addresses), ctypes.c_void_p(stream))
            elif nbytes := program.plan.buffers[source].nbytes:
                checked(driver.cuMemcpyDtoDAsync(variable, addresses[source], nbytes, stream))
        for position, (index, call) in enumerate(list(enumerate(program.calls))[calls]):
            args = [*call.packed(addresses, _encode_tensor_map)]
            args += [address.to_bytes(8, "little") for address in records[index : index + 1]]
            self._launch(self.function(module, call), call, args, stream, is_first=position == 0)

    def module(self, artifact: Artifact, arch: Arch) -> Any:
        if artifact.cubin not in self._modules:
            image = (
                artifact.cubin if arch.runs_on(self.target.arch) else artifact.ptx.encode() + b"\0"
            )
            try:
                self._modules[artifact.cubin] = checked(driver.cuModuleLoadData(image))
            except DeviceLost as error:
                hint = "the driver may be older than the compiler: see `kbuild doctor`"
                raise CannotRun(f"cannot load the artifact: {error.message}", hint=hint) from None
        return self._modules[artifact.cubin]

    def _unload(self, artifact: Artifact) -> None:
        if artifact.cubin in self._modules:
            checked(driver.cuModuleUnload(self._modules.pop(artifact.cubin)))

    def function(self, module: Any, call: Call) -> Any:
        """The kernel, with the attributes that this launch asks for."""
        step, names = call.step, driver.CUfunction_attribute
        function = checked(driver.cuModuleGetFunction(module, call.kernel.symbol.encode()))
        if step.smem + call.kernel.shared_bytes > 48 << 10:
            most = self.target.shared_per_block - call.kernel.shared_bytes
            name = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, name, most))
        # Set every time, since an earlier launch may have left another.
        name = names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        checked(
            driver.cuFuncSetAttribute(
                function, name, -1 if step.carveout is None else step.carveout
            )
        )
        return function

    def _launch(
        self, function: Any, call: Call, args: Sequence[bytes], stream: int, is_first: bool
    ) -> None:
        step = call.step
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = step.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = step.block
        config.sharedMemBytes = step.smem
        config.hStream = driver.CUstream(stream)
        attributes = list(_launch_attributes(call, is_first))
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        values = list(map(ctypes.create_string_buffer, args))
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        checked(
            driver.cuLaunchKernelEx(
                config, function, ctypes.addressof(pointers) if values else 0, 0
            )
        )

    def wait(self, time_limit: float, stream: int | None = None) -> None:
        started, stream = time.monotonic(), self.stream.handle if stream is None else stream
        while (status := driver.cuStreamQuery(stream))[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
            waited = time.monotonic() - started
            if waited > time_limit:
                raise TimedOut(
                    f"the kernel did not end within {time_limit:g} s",
                    hint="if it is only slow, raise --timeout",
                )
            if waited > 0.005:
                time.sleep(0.001)
        checked(status)

    def capture(
        self, scope: contextlib.ExitStack, enqueue: Callable[[], None]
    ) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream as a graph, and return what replays it."""
        handle = self.stream.handle
        checked(
            driver.cuStreamBeginCapture(
                handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            )
        )
        try:
            enqueue()
        finally:
            ended = driver.cuStreamEndCapture(handle)
        graph = checked(ended)
        executable = checked(driver.cuGraphInstantiate(graph, 0))
        driver.cuGraphDestroy(graph)
        scope.callback(driver.cuGraphExecDestroy, executable)
        return lambda: checked(driver.cuGraphLaunch(executable, handle))

    def time_us(self, enqueue: Callable[[], None], time_limit: float) -> float:
        """The device time of what `enqueue` puts on the stream."""
        start, stop = pycuda.Event(), pycuda.Event()
        start.record(self.stream)
        enqueue()
        stop.record(self.stream)
        self.wait(time_limit)
        return 1000 * float(stop.time_since(start))

    @contextlib.contextmanager
    def open(self, program: Program, guarded: bool = True) -> Iterator[CudaSession]:
        self._unload(program.built.artifact)  # its variables start afresh, whatever ran before
        with self.scope() as scope:
            yield CudaSession(self, scope, program, guarded)


# pycuda frees an allocation when it is collected, and that would block behind a hung kernel.
_HELD: set[Any] = set()


def _release(memory: Any) -> None:
    _HELD.discard(memory)
    memory.free()


class CudaSession:
    """Each buffer lies between two guard bands, which must come through a run unchanged."""

    def __init__(
        self, device: CudaDevice, scope: contextlib.ExitStack, program: Program, guarded: bool
    ) -> None:
        self._device, self._program, self._buffers = device, program, program.plan.buffers
        self.addresses: dict[str, int] = {}
        self._guards: dict[str, int] = {}
        for name, buffer in self._buffers.items():
            row = buffer.nbytes // buffer.shape[0] if buffer.nbytes and buffer.shape else 0
            guard = round_up(min(max(row, _GUARD_BYTES[0]), _GUARD_BYTES[1]), ALIGNMENT)
            guard *= guarded
            start = device.allocate(scope, buffer.offset_bytes + buffer.nbytes + 2 * guard)
            self.addresses[name], self._guards[name] = start + guard + buffer.offset_bytes, guard
            if buffer.arg.clear == "clean":
                device.fill(self.addresses[name], buffer.nbytes, 0)
        self.poison([], 0xFF)

    def write(self, name: str, array: Array) -> None:
        buffer = self._buffers[name]
        self._device.upload(self.addresses[name], as_bytes(array, buffer.dtype.numpy, buffer.shape))

    def read(self, name: str) -> Array:
        buffer = self._buffers[name]
        data = self._device.download(self.addresses[name], buffer.nbytes)
        return data.view(buffer.dtype.numpy).reshape(buffer.shape)

    def _bands(self) -> Iterator[tuple[Buffer, int, int]]:
        """Each guard band: its buffer, its offset from the buffer's start, and its size."""
        for name, buffer in self._buffers.items():
            yield buffer, -self._guards[name], self._guards[name]
            yield buffer, buffer.nbytes, self._guards[name]

    def poison(self, names: list[str], byte: int) -> None:
        self._byte = byte
        for buffer, offset, size in self._bands():
            self._device.fill(self.addresses[buffer.name] + offset, size, byte)
        for name in names:
            self._device.fill(self.addresses[name], self._buffers[name].nbytes, byte)

    def run(self, time_limit: float) -> None:
        self._device.enqueue(self._program, self.addresses)
        self._device.wait(time_limit)
        for buffer, offset, size in self._bands():
            band = self._device.download(self.addresses[buffer.name] + offset, size)
            if (changed := np.flatnonzero(band != self._byte)).size:
                element = (offset + int(changed[0 if offset >= 0 else -1])) // buffer.dtype.size
                side = "past the end" if offset >= 0 else "before the start"
                raise KernelFault(
                    f"the kernel wrote {side} of `{buffer.name}` ({buffer}), at element {element}"
                )
