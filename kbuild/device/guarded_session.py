"""A session on a GPU, which catches stray writes with guard bands."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kbuild.device.buffers import allocate_sets
from kbuild.device.observations import Observations
from kbuild.device.program import Program
from kbuild.device.protocol import Array, KernelFault, TimingDevice
from kbuild.plan.plan import Buffer
from kbuild.runtime.rounding import round_up
from kbuild.runtime.work import ALIGNMENT

# Between these limits, a guard band is as long as one row of its buffer.
_LEAST_GUARD_BYTES = 64 << 10
_MOST_GUARD_BYTES = 4 << 20


def _guard_bytes(buffer: Buffer) -> int:
    return round_up(min(max(buffer.row_bytes, _LEAST_GUARD_BYTES), _MOST_GUARD_BYTES), ALIGNMENT)


class _GuardBand(NamedTuple):
    buffer: Buffer
    offset: int  # from the buffer's start, in bytes
    nbytes: int


class GuardedSession:
    """Each buffer lies between two guard bands. A run must change neither them nor its gaps."""

    def __init__(
        self, device: TimingDevice, scope: contextlib.ExitStack, program: Program, is_guarded: bool
    ) -> None:
        self._device = device
        self._loaded = device.load(scope, program)
        buffers = list(program.plan.buffers.values())
        margin = _guard_bytes if is_guarded else lambda buffer: 0
        (self.buffers,) = allocate_sets(device, scope, buffers, 1, margin)
        self._bands = [
            _GuardBand(buffer, offset, margin(buffer))
            for buffer in buffers
            for offset in (-margin(buffer), buffer.nbytes)
        ]
        self._with_gaps = [buffer for buffer in buffers if is_guarded and buffer.has_gaps]
        self.poison([], 0xFF)

    def write(self, name: str, array: Array) -> None:
        self.buffers.write(name, array, self._poison)

    def read(self, name: str) -> Array:
        return self.buffers.read(name)

    def observations(self) -> Observations:
        return Observations()

    def unwritten(self, name: str) -> None:
        return None

    def last_writer(self, name: str, index: Sequence[int]) -> None:
        return None

    def _address_of(self, band: _GuardBand) -> int:
        return self.buffers.addresses[band.buffer.name] + band.offset

    def poison(self, names: Sequence[str], byte: int) -> None:
        self._poison = byte
        for band in self._bands:
            self._device.fill(self._address_of(band), band.nbytes, byte)
        self.buffers.fill({*names, *(buffer.name for buffer in self._with_gaps)}, byte)

    def run(self, time_limit: float) -> None:
        self._loaded.enqueue(self.buffers.addresses)
        self._device.wait(time_limit)
        for band in self._bands:
            data = self._device.download(self._address_of(band), band.nbytes)
            changed = np.flatnonzero(data != self._poison)
            if changed.size:
                is_after = band.offset >= 0
                nearest = int(changed[0] if is_after else changed[-1])
                buffer = band.buffer
                element = (band.offset + nearest) // buffer.dtype.size
                side = "past the end" if is_after else "before the start"
                raise KernelFault(
                    f"the kernel wrote {side} of `{buffer.name}` ({buffer}), at element {element}"
                )
        for buffer in self._with_gaps:
            data = self._device.download(self.buffers.addresses[buffer.name], buffer.nbytes)
            changed = np.flatnonzero((data != self._poison) & buffer.gaps())
            if changed.size:
                raise KernelFault(
                    f"the kernel wrote into a gap between the elements of `{buffer.name}`"
                    f" ({buffer}), at element {changed[0] // buffer.dtype.size}"
                )


@contextlib.contextmanager
def open_session(
    device: TimingDevice, program: Program, is_guarded: bool = True
) -> Iterator[GuardedSession]:
    with device.scope() as scope:
        yield GuardedSession(device, scope, program, is_guarded)
