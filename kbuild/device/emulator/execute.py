"""Launch a translated kernel over buffers in host memory."""

from __future__ import annotations

import ctypes
import hashlib
import math
import struct
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kbuild.build.cache.store import Cache
from kbuild.build.ptx.parser import parse_ptx
from kbuild.build.ptx.syntax import TYPE_BITS, Instruction
from kbuild.build.toolchain.mangling import variable_name
from kbuild.device.emulator import abi, host_libraries
from kbuild.device.emulator.address_map import BUFFER_START, buffer_address
from kbuild.device.emulator.kernel_code import KernelCode
from kbuild.device.emulator.translate import Tracking, TranslatedKernel, translate
from kbuild.device.observations import BasicBlock, BranchWay, CodeMap
from kbuild.plan.artifact import Place
from kbuild.recipe.waivers import FINDINGS
from kbuild.runtime.work import TensorMap

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
Axes = tuple[int, int, int]
Counts = dict[Place, Counter[str]]
WRITABLE, INPUT, CONSTANT = range(3)  # Protection, in machine/request.hpp
# Up to this many threads, a kernel with atomics runs on one core, so that a seed repeats its order.
_MOST_THREADS_IN_ORDER = 1 << 18
GAP = 2  # in `written`, for a byte between the elements of a strided buffer


@dataclass(frozen=True)
class Memory:
    """A buffer or a variable."""

    name: str  # as a fault's message shows it
    data: Bytes
    element_size: int
    protection: int = WRITABLE
    written: Bytes | None = None  # a flag for each byte, if reading before writing is a fault
    offset: int = 0  # how many bytes it starts past an aligned address
    is_output: bool = False
    is_speculative: bool = False  # If so, a read before the launch's wait gives random bytes.
    hollow_bytes: int = 0  # its size, if it has no `data`: loads give zeros, and stores are dropped
    # A launch raises it to the end of the furthest access, even of one that is out of bounds.
    reach: ctypes.c_uint64 | None = None

    def memory_range(self) -> abi.MemoryRange:
        return abi.MemoryRange(
            name=self.name.encode(),
            data=self.data.ctypes.data,
            written=None if self.written is None else self.written.ctypes.data,
            reach=None if self.reach is None else ctypes.addressof(self.reach),
            start=BUFFER_START + self.offset,
            size=self.hollow_bytes or self.data.size,
            element_size=self.element_size,
            protection=self.protection,
            is_hollow=self.hollow_bytes > 0,
            is_output=self.is_output,
            is_speculative=self.is_speculative,
        )


def address_of(memory: Sequence[Memory], index: int) -> int:
    return buffer_address(index) + memory[index].offset


def tensor_map_bytes(view: TensorMap, address: int) -> bytes:
    """Pack the TensorMap of machine/async_copies.cpp, which stands in for a GPU's opaque one."""

    def five_axes(values: Sequence[int]) -> list[int]:
        """Put the contiguous axis first, and pad with zeros."""
        return [*reversed(values), 0, 0, 0, 0][:5]

    return struct.pack(
        "<11Q8I4sI",
        address,
        *five_axes(view.shape),
        *five_axes(view.strides),
        *five_axes(view.box),
        len(view.shape),
        view.dtype.size,
        view.swizzle,
        b"tmap",
        view.dtype.tma_code,
    )


@dataclass(frozen=True)
class LaunchShape:
    grid: Axes
    block: Axes
    cluster: Axes
    dynamic_bytes: int
    sms: int
    resident_clusters: int
    workspace: int  # the address of a cooperative launch's grid barrier, or 0
    order_seed: int = 0  # with 0, blocks and warps run in ascending order
    overlaps: int = 0  # a LaunchConfig's `overlap`
    keeps_shadows: bool = False  # for the next launch, which overlaps it, or for `find_writer`


@dataclass
class RunOptions:
    time_limit: float
    workers: int
    instruction_budget: int = 0  # for each launch; 0 means no limit
    counts: Counts | None = field(default=None, repr=False)  # a launch adds to it, if it is given
    tracking: Tracking = Tracking.NOTHING
    defers_races: bool = False
    keeps_shadows: bool = False  # of every launch, for `find_writer`
    only_cluster: int | None = None


class Use(NamedTuple):
    """Where an undefined value was used."""

    message: str
    instruction: Instruction
    origin_launch: int  # the number of the launch that the value came from


@dataclass
class Stopped(Exception):
    """A launch did not run to its end. With the ending DONE, this is a warning."""

    ending: abi.LaunchStatus
    message: str
    instruction: Instruction | None
    other: Instruction | None  # the second one involved, such as a race's other access
    finding: str | None  # its kind, if a recipe can waive it
    use: Use | None


@dataclass
class Log:
    """What the launches of one session have met."""

    basic_block_hits: np.ndarray[Any, np.dtype[np.uint64]]
    branch_ways: Bytes
    site_findings: Bytes  # a SiteFindings for each site
    warnings: list[Stopped] = field(default_factory=list)  # those that the session has not taken


class History:
    """The machine's record of the launches of one run."""

    def __init__(self, machine: ctypes.CDLL) -> None:
        machine.kb_new_history.restype = ctypes.c_void_p
        self.pointer = ctypes.c_void_p(machine.kb_new_history())
        weakref.finalize(self, machine.kb_delete_history, self.pointer)
        self._machine = machine

    def rewind(self) -> bool:
        """Return whether the run found new racing reads, and if so, prepare to make it again."""
        self._machine.kb_rewind_history.restype = ctypes.c_bool
        return bool(self._machine.kb_rewind_history(self.pointer))

    def printed(self) -> str:
        self._machine.kb_printed.restype = ctypes.c_char_p
        text: bytes = self._machine.kb_printed(self.pointer)
        return text.decode("utf-8", "replace")


class Executable:
    """Some kernels of a PTX module, ready to run."""

    def __init__(self, ptx: str, kernels: Sequence[str], store: Cache) -> None:
        module = parse_ptx(ptx)
        self._store = store
        self._translation = translate(module, kernels)
        self._code = KernelCode(module, self._translation, store)
        sizes = [places.total() for places in self._translation.basic_blocks]
        self._basic_block_sizes = np.array(sizes, np.uint32)
        self._digest = hashlib.sha256(ptx.encode()).hexdigest()[:16]
        self.sites = self._translation.sites

    @cached_property
    def _machine(self) -> ctypes.CDLL:
        return host_libraries.load_machine(self._store)

    def build(self, kernel: str, threads: int) -> None:
        """Build a kernel's code ahead of a launch of this many threads."""
        self._code.entry(kernel, threads, Tracking.NOTHING)

    def new_log(self) -> Log:
        return Log(
            np.zeros(len(self._translation.basic_blocks), np.uint64),
            np.zeros(2 * len(self._translation.guarded), np.uint8),
            np.zeros((len(self.sites), 3), np.uint8),
        )

    def count_instructions(self, hits: np.ndarray[Any, np.dtype[np.uint64]]) -> int:
        """`hits` says how many times each basic block has run."""
        return int(hits @ self._basic_block_sizes)

    def new_history(self) -> History:
        return History(self._machine)

    def find_writer(self, history: History, address: int) -> tuple[int, Stopped] | None:
        """Return the number of the last launch that wrote there, and its thread and instruction."""
        result = abi.LaunchResult()
        number = self._machine.kb_find_writer(
            history.pointer, ctypes.c_uint64(address), ctypes.byref(result)
        )
        return None if number < 0 else (number, self._stopped(result))

    @cached_property
    def code_map(self) -> CodeMap:
        """Its parts are in the order of a `Log`'s."""
        translation, digest = self._translation, self._digest
        blocks = (
            BasicBlock(digest, i, translation.basic_block_functions[i], tuple(places))
            for i, places in enumerate(translation.basic_blocks)
        )
        ways = (
            BranchWay(digest, i, function, guarded.place, guarded.opcode, is_taken)
            for i, (function, guarded) in enumerate(translation.guarded)
            for is_taken in (False, True)
        )
        return CodeMap(tuple(blocks), tuple(ways))

    def variables(self) -> dict[str, Memory]:
        """Return the module's variables at their initial values. A launch takes them first."""
        address_map = self._translation.address_map
        return {
            variable.name: Memory(
                f"the variable `{variable_name(variable.name)}`",
                np.frombuffer(address_map.initial_bytes(variable), np.uint8).copy(),
                max(1, TYPE_BITS[variable.type] // 8),
                CONSTANT if variable.space == "const" else WRITABLE,
            )
            for variable in address_map.variables
        }

    def launch(
        self,
        kernel: str,
        args: Sequence[bytes],
        memory: Sequence[Memory],
        shape: LaunchShape,
        options: RunOptions,
        log: Log,
        history: History,
    ) -> None:
        """Run a kernel to its end, or raise Stopped."""
        translated = self._translation.kernels[kernel]
        params = np.zeros(translated.parameter_bytes + 1, np.uint8)
        for offset, data in zip(translated.parameter_offsets, args, strict=True):
            params[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
        buffers = _c_array([each.memory_range() for each in memory])
        shared_arrays = _c_array(self._shared_ranges(translated, shape.dynamic_bytes))
        hits = np.zeros(len(self._translation.basic_blocks), np.uint64)
        site_counts = np.zeros((len(self._translation.sites), len(abi.SITE_COUNTS)), np.uint64)
        is_counting = options.counts is not None
        threads = math.prod((*shape.grid, *shape.block))
        # Counts and the order of atomics repeat exactly only on one host thread.
        is_serial = is_counting or (translated.has_atomics and threads <= _MOST_THREADS_IN_ORDER)
        tracks_values = options.tracking == Tracking.UNDEFINED_VALUES
        request = abi.LaunchRequest(
            history=history.pointer,
            kernel=self._code.entry(kernel, threads, options.tracking),
            params=params.ctypes.data,
            param_bytes=translated.parameter_bytes,
            buffers=ctypes.addressof(buffers),
            buffer_count=len(buffers),
            shared_arrays=ctypes.addressof(shared_arrays),
            shared_array_count=len(shared_arrays),
            basic_block_hits=hits.ctypes.data,
            basic_block_sizes=self._basic_block_sizes.ctypes.data,
            basic_block_count=hits.size,
            branch_ways=log.branch_ways.ctypes.data,
            branch_way_count=log.branch_ways.size,
            site_findings=log.site_findings.ctypes.data,
            warn=abi.Warn(lambda warning: log.warnings.append(self._stopped(warning.contents))),
            site_counts=site_counts.ctypes.data if is_counting else None,
            global_granule_shift=translated.global_granule.bit_length() - 1,
            shared_granule_shift=translated.shared_granule.bit_length() - 1,
            instruction_budget=options.instruction_budget,
            time_limit=options.time_limit,
            host_threads=1 if is_serial or tracks_values else options.workers,
            grid=shape.grid,
            block=shape.block,
            cluster=shape.cluster,
            dynamic_shared_bytes=shape.dynamic_bytes,
            sms=shape.sms,
            max_resident_clusters=shape.resident_clusters,
            workspace=shape.workspace,
            order_seed=shape.order_seed,
            tracks_values=tracks_values,
            defers_races=options.defers_races,
            only_cluster=0 if options.only_cluster is None else options.only_cluster + 1,
            overlaps=shape.overlaps,
            keeps_shadows=shape.keeps_shadows,
        )
        result = abi.LaunchResult()
        self._machine.kb_launch(ctypes.byref(request), ctypes.byref(result))
        log.basic_block_hits += hits
        self._code.add_executed(kernel, self.count_instructions(hits))
        if result.status != abi.LaunchStatus.DONE:
            raise self._stopped(result)
        if options.counts is not None:
            self._add_counts(options.counts, hits.tolist(), site_counts.tolist())

    def _stopped(self, result: abi.LaunchResult) -> Stopped:
        use = None
        if instruction := self._instruction_at(result.use_site):
            use = Use(result.use.decode("utf-8", "replace"), instruction, result.origin_launch)
        return Stopped(
            abi.LaunchStatus(result.status),
            result.message.decode("utf-8", "replace"),
            self._instruction_at(result.site),
            self._instruction_at(result.other_site),
            FINDINGS[result.finding] if result.finding < len(FINDINGS) else None,
            use,
        )

    def _shared_ranges(self, kernel: TranslatedKernel, dynamic_bytes: int) -> list[abi.MemoryRange]:
        """Return the kernel's shared arrays in order of address. The dynamic ones count as one."""
        by_offset = {}
        for name in kernel.shared_arrays:
            array = self._translation.address_map.shared[name]
            description = f"the shared array `{variable_name(name.rpartition('/')[2])}`"
            if not array.size:
                description += " (dynamic)"
            by_offset[array.offset] = abi.MemoryRange(
                name=description.encode(),
                start=array.offset,
                size=array.size or dynamic_bytes,
                element_size=1,
                protection=WRITABLE,
            )
        return [by_offset[offset] for offset in sorted(by_offset)]

    def _instruction_at(self, site: int) -> Instruction | None:
        return None if site == abi.NO_SITE else self._translation.sites[site]

    def _add_counts(self, counts: Counts, hits: list[int], site_counts: list[list[int]]) -> None:
        for places, times in zip(self._translation.basic_blocks, hits, strict=True):
            for place, instructions in places.items():
                counts.setdefault(place, Counter())["instructions"] += instructions * times
        for instruction, row in zip(self._translation.sites, site_counts, strict=True):
            by_name = dict(zip(abi.SITE_COUNTS, row, strict=True))
            counts.setdefault(instruction.place, Counter()).update(by_name)


def _c_array(ranges: Sequence[abi.MemoryRange]) -> ctypes.Array[abi.MemoryRange]:
    return (abi.MemoryRange * len(ranges))(*ranges)
