"""Launch a translated kernel over buffers in host memory."""

from __future__ import annotations

import ctypes
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kbuild.build.cache.store import Cache
from kbuild.build.ptx.parser import parse_ptx
from kbuild.build.ptx.syntax import TYPE_BITS, Instruction
from kbuild.build.toolchain.cpp import variable_name
from kbuild.device.emulator import abi, host_libraries
from kbuild.device.emulator.address_map import BUFFER_START, buffer_address
from kbuild.device.emulator.translate import translate
from kbuild.plan.artifact import Place
from kbuild.plan.plan import Axes
from kbuild.plan.tensor_map import BoxedView

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
Counts = dict[Place, Counter[str]]
WRITABLE, INPUT, CONSTANT = range(3)


@dataclass(frozen=True)
class Memory:
    """A buffer or a variable."""

    name: str  # as a message shows it
    data: Bytes
    element_size: int
    protection: int = WRITABLE
    written: Bytes | None = None  # a flag for each byte, if reading before writing is a fault
    offset: int = 0  # off its alignment

    def span(self) -> abi.MemoryRange:
        written = None if self.written is None else self.written.ctypes.data
        start = BUFFER_START + self.offset
        return abi.MemoryRange(
            self.name.encode(),
            self.data.ctypes.data,
            written,
            start,
            self.data.size,
            self.element_size,
            self.protection,
        )


def address_of(memory: Sequence[Memory], index: int) -> int:
    return buffer_address(index) + memory[index].offset


def tensor_map_bytes(view: BoxedView, address: int) -> bytes:
    """A GPU's tensor map is opaque, so the CPU device has a form of its own: see copies.cpp."""
    sizes, strides, box = ((*a[::-1], 0, 0, 0, 0)[:5] for a in (view.shape, view.strides, view.box))
    numbers = *sizes, *strides, *box, len(view.shape), view.dtype.size, view.swizzle
    return struct.pack("<11Q8I4s4x", address, *numbers, b"tmap")


@dataclass(frozen=True)
class Shape:
    grid: Axes
    block: Axes
    cluster: Axes
    dynamic_bytes: int
    sms: int
    resident_clusters: int
    workspace: int  # the address of a cooperative launch's, or 0


@dataclass
class Limits:
    time_limit: float
    workers: int
    instruction_budget: int = 0  # for each launch; 0 for none
    counts: Counts | None = field(default=None, repr=False)  # filled in if given


@dataclass
class Stopped(Exception):
    """A launch did not run to its end."""

    ending: abi.LaunchStatus
    message: str
    instruction: Instruction | None
    other: Instruction | None


class Executable:
    """Some kernels of a PTX module, ready to run."""

    def __init__(self, ptx: str, kernels: Sequence[str], store: Cache) -> None:
        self._translation = translate(parse_ptx(ptx), kernels)
        self._library = host_libraries.load_kernels(store, self._translation.source)
        self._machine = host_libraries.load_machine(store)
        self._weights = np.array([run.total() for run in self._translation.basic_blocks], np.uint32)

    def variables(self) -> dict[str, Memory]:
        """The module's variables at their initial values. They come first in a launch's memory."""
        layout = self._translation.address_map
        return {
            variable.name: Memory(
                f"the variable `{variable_name(variable.name)}`",
                np.frombuffer(layout.initial_bytes(variable), np.uint8).copy(),
                max(1, TYPE_BITS[variable.type] // 8),
                CONSTANT if variable.space == "const" else WRITABLE,
            )
            for variable in layout.variables
        }

    def _shared_spans(self, names: Sequence[str], dynamic_bytes: int) -> list[abi.MemoryRange]:
        spans = {}
        for name in names:
            start, size = self._translation.address_map.shared[name]
            shown = (
                f"the shared array `{variable_name(name.rpartition('/')[2])}`"
                + " (dynamic)" * (not size)
            )
            spans[start] = abi.MemoryRange(
                shown.encode(), None, None, start, size or dynamic_bytes, 1, WRITABLE
            )
        return [spans[start] for start in sorted(spans)]

    def launch(
        self,
        kernel: str,
        args: Sequence[bytes],
        memory: Sequence[Memory],
        shape: Shape,
        limits: Limits,
    ) -> None:
        translation = self._translation
        entry = translation.kernels[kernel]
        params = np.zeros(entry.parameter_bytes + 1, np.uint8)
        for offset, data in zip(entry.parameter_offsets, args, strict=True):
            params[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
        spans = (
            [each.span() for each in memory],
            self._shared_spans(entry.shared_arrays, shape.dynamic_bytes),
        )
        buffers, shared = ((abi.MemoryRange * len(each))(*each) for each in spans)
        hits = np.zeros(len(translation.basic_blocks), np.uint64)
        tallies = np.zeros((len(translation.sites), len(abi.SITE_COUNTS)), np.uint64)
        request = abi.LaunchRequest(
            kernel=ctypes.cast(self._library[entry.symbol], ctypes.c_void_p),
            params=params.ctypes.data,
            param_bytes=entry.parameter_bytes,
            buffers=ctypes.addressof(buffers),
            buffer_count=len(buffers),
            shared_arrays=ctypes.addressof(shared),
            shared_array_count=len(shared),
            basic_block_hits=hits.ctypes.data,
            basic_block_sizes=self._weights.ctypes.data,
            basic_block_count=hits.size,
            site_counts=None if limits.counts is None else tallies.ctypes.data,
            global_granule_shift=entry.global_granule.bit_length() - 1,
            shared_granule_shift=entry.shared_granule.bit_length() - 1,
            instruction_budget=limits.instruction_budget,
            time_limit=limits.time_limit,
            # Counts repeat exactly only on one host thread.
            host_threads=limits.workers if limits.counts is None else 1,
            grid=shape.grid,
            block=shape.block,
            cluster=shape.cluster,
            dynamic_shared_bytes=shape.dynamic_bytes,
            sms=shape.sms,
            max_resident_clusters=shape.resident_clusters,
            workspace=shape.workspace,
        )
        outcome = abi.LaunchResult()
        self._machine.kb_launch(ctypes.byref(request), ctypes.byref(outcome))
        if outcome.status:
            first, second = (
                None if site == abi.NO_SITE else translation.sites[site]
                for site in (outcome.site, outcome.other_site)
            )
            raise Stopped(
                abi.LaunchStatus(outcome.status),
                outcome.message.decode("utf-8", "replace"),
                first,
                second,
            )
        if limits.counts is not None:
            for run, count in zip(translation.basic_blocks, hits.tolist(), strict=True):
                for place, instructions in run.items():
                    limits.counts.setdefault(place, Counter())["instructions"] += (
                        instructions * count
                    )
            for site, row in zip(translation.sites, tallies.tolist(), strict=True):
                limits.counts.setdefault(site.place, Counter()).update(
                    dict(zip(abi.SITE_COUNTS, row, strict=True))
                )
