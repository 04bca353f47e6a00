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
from kbuild.device.emulator import native
from kbuild.device.emulator.layout import BUFFER_START, buffer_address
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

    def span(self) -> native.Span:
        written = None if self.written is None else self.written.ctypes.data
        start = BUFFER_START + self.offset
        return native.Span(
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

    ending: native.Ending
    message: str
    instruction: Instruction | None
    other: Instruction | None


class Executable:
    """Some kernels of a PTX module, ready to run."""

    def __init__(self, ptx: str, kernels: Sequence[str], store: Cache) -> None:
        self._translation = translate(parse_ptx(ptx), kernels)
        self._runtime = native.load_runtime(store)
        self._library = native.load_kernels(store, self._translation.source)
        self._weights = np.array([run.total() for run in self._translation.runs], np.uint32)

    def variables(self) -> dict[str, Memory]:
        """The module's variables at their initial values. They come first in a launch's memory."""
        layout = self._translation.layout
        return {
            variable.name: Memory(
                f"the variable `{variable_name(variable.name)}`",
                np.frombuffer(layout.initial_bytes(variable), np.uint8).copy(),
                max(1, TYPE_BITS[variable.type] // 8),
                CONSTANT if variable.space == "const" else WRITABLE,
            )
            for variable in layout.variables
        }

    def _shared_spans(self, names: Sequence[str], dynamic_bytes: int) -> list[native.Span]:
        spans = {}
        for name in names:
            start, size = self._translation.layout.shared[name]
            shown = (
                f"the shared array `{variable_name(name.rpartition('/')[2])}`"
                + " (dynamic)" * (not size)
            )
            spans[start] = native.Span(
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
        entry = translation.entries[kernel]
        params = np.zeros(entry.parameter_bytes + 1, np.uint8)
        for offset, data in zip(entry.parameter_offsets, args, strict=True):
            params[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
        spans = (
            [each.span() for each in memory],
            self._shared_spans(entry.shared, shape.dynamic_bytes),
        )
        buffers, shared = ((native.Span * len(each))(*each) for each in spans)
        hits = np.zeros(len(translation.runs), np.uint64)
        tallies = np.zeros((len(translation.sites), len(native.TALLIES)), np.uint64)
        request = native.Request(
            kernel=ctypes.cast(self._library[entry.symbol], ctypes.c_void_p),
            params=params.ctypes.data,
            param_bytes=entry.parameter_bytes,
            buffers=ctypes.addressof(buffers),
            buffer_count=len(buffers),
            shared=ctypes.addressof(shared),
            shared_count=len(shared),
            hits=hits.ctypes.data,
            weights=self._weights.ctypes.data,
            run_count=hits.size,
            tallies=None if limits.counts is None else tallies.ctypes.data,
            global_granule=entry.global_granule.bit_length() - 1,
            shared_granule=entry.shared_granule.bit_length() - 1,
            instruction_budget=limits.instruction_budget,
            time_limit=limits.time_limit,
            workers=limits.workers if limits.counts is None else 1,  # so that counts repeat exactly
            **vars(shape),
        )
        outcome = native.Outcome()
        self._runtime.kb_launch(ctypes.byref(request), ctypes.byref(outcome))
        if outcome.ending:
            first, second = (
                None if site == native.NO_SITE else translation.sites[site]
                for site in (outcome.site, outcome.other_site)
            )
            raise Stopped(
                native.Ending(outcome.ending),
                outcome.message.decode("utf-8", "replace"),
                first,
                second,
            )
        if limits.counts is not None:
            for run, count in zip(translation.runs, hits.tolist(), strict=True):
                for place, instructions in run.items():
                    limits.counts.setdefault(place, Counter())["instructions"] += (
                        instructions * count
                    )
            for site, row in zip(translation.sites, tallies.tolist(), strict=True):
                limits.counts.setdefault(site.place, Counter()).update(
                    dict(zip(native.TALLIES, row, strict=True))
                )
