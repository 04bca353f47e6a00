"""A plan's buffers in a GPU's memory. Verifying, timing, tuning and tracing set them up here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack

from kbuild.device.protocol import Array, TimingDevice
from kbuild.plan.plan import Buffer
from kbuild.runtime.rounding import round_up

_SET_ALIGNMENT = 512


class BufferSet:
    def __init__(
        self, device: TimingDevice, buffers: Mapping[str, Buffer], addresses: Mapping[str, int]
    ) -> None:
        self._device = device
        self.buffers = buffers
        self.addresses = addresses

    def write(self, name: str, array: Array, gap_byte: int = 0) -> None:
        self._device.upload(self.addresses[name], self.buffers[name].to_bytes(array, gap_byte))

    def write_all(self, arrays: Mapping[str, Array], gap_byte: int = 0) -> None:
        for name, array in arrays.items():
            self.write(name, array, gap_byte)

    def read(self, name: str) -> Array:
        buffer = self.buffers[name]
        return buffer.from_bytes(self._device.download(self.addresses[name], buffer.nbytes))

    def fill(self, names: Iterable[str], byte: int) -> None:
        for name in names:
            self._device.fill(self.addresses[name], self.buffers[name].nbytes, byte)

    def copy_from(self, other: BufferSet, names: Iterable[str]) -> None:
        for name in names:
            nbytes = self.buffers[name].nbytes
            self._device.copy(self.addresses[name], other.addresses[name], nbytes)


def allocate_sets(
    device: TimingDevice,
    scope: ExitStack,
    buffers: Sequence[Buffer],
    count: int,
    margin: Callable[[Buffer], int] = lambda buffer: 0,
) -> list[BufferSet]:
    """Allocate `count` copies of each buffer, as far off alignment as its layout says.

    `margin` gives the bytes to leave on each side of one, a multiple of 256. A `clean` buffer
    starts as zeros, and the others hold anything.
    """
    addresses: list[dict[str, int]] = [{} for _ in range(count)]
    for buffer in buffers:
        span = buffer.offset_bytes + buffer.nbytes + 2 * margin(buffer)
        stride = round_up(span, _SET_ALIGNMENT)
        # The last copy ends where the allocation does, so that compute-sanitizer sees an overrun.
        start = device.allocate(scope, (count - 1) * stride + span)
        for index, own in enumerate(addresses):
            own[buffer.name] = start + index * stride + margin(buffer) + buffer.offset_bytes
    by_name = {buffer.name: buffer for buffer in buffers}
    sets = [BufferSet(device, by_name, own) for own in addresses]
    for each in sets:
        each.fill((buffer.name for buffer in buffers if buffer.arg.clear == "clean"), 0)
    return sets


def allocate_set(device: TimingDevice, scope: ExitStack, buffers: Sequence[Buffer]) -> BufferSet:
    """Allocate one copy of each buffer, filled with zeros."""
    (only,) = allocate_sets(device, scope, buffers, count=1)
    only.fill(only.buffers, 0)
    return only
