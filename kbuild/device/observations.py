"""What a session saw in its runs, other than a fault. Only the CPU device sees anything."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

from kbuild.base.errors import Location
from kbuild.base.pickled_once import PickledOnce
from kbuild.plan.artifact import Place
from kbuild.recipe.model import Waiver


class KernelWarning(NamedTuple):
    """Something that CUDA leaves undefined, but that the hardware lets pass."""

    kind: str  # one of recipe.waivers.FINDINGS
    message: str
    where: Location | None
    hint: str  # how to waive it


class BasicBlock(NamedTuple):
    module: str  # a digest of the PTX, since each variant numbers its code in its own way
    number: int
    function: str  # the symbol of the kernel or device function that it is in
    places: tuple[Place, ...]  # of its instructions; CompiledConfig.origin gives the user's line


class BranchWay(NamedTuple):
    """One of the two ways of a conditional branch, or of any other guarded instruction."""

    module: str
    number: int  # the two ways of one instruction have the same
    function: str
    place: Place
    opcode: str
    is_taken: bool  # whether the guard holds, so that the instruction executes


@dataclass(frozen=True)
class CodeMap(PickledOnce):
    """The parts of an artifact that a thread can reach, including kernels that never launch."""

    basic_blocks: tuple[BasicBlock, ...] = ()
    branch_ways: tuple[BranchWay, ...] = ()


class Writer(NamedTuple):
    """The store that gave an element its value."""

    kernel: str
    thread: str  # such as "thread (1, 0, 0) of block (2, 0, 0)"
    where: Location | None


@dataclass
class Observations:
    warnings: list[KernelWarning] = field(default_factory=list)  # one for each kind and line
    used_waivers: set[Waiver] = field(default_factory=set)
    code: CodeMap = CodeMap()
    # A byte for each of the map's parts, which is 1 if any thread reached it.
    block_flags: bytes = b""
    way_flags: bytes = b""
    printed: str = ""  # what `printf` wrote in the latest run

    @property
    def basic_blocks(self) -> dict[BasicBlock, bool]:
        return dict(zip(self.code.basic_blocks, map(bool, self.block_flags), strict=True))

    @property
    def branch_ways(self) -> dict[BranchWay, bool]:
        return dict(zip(self.code.branch_ways, map(bool, self.way_flags), strict=True))

    @property
    def reached_ways(self) -> set[BranchWay]:
        return set(compress(self.code.branch_ways, self.way_flags))

    def warn(self, warning: KernelWarning) -> None:
        if not any((old.kind, old.where) == (warning.kind, warning.where) for old in self.warnings):
            self.warnings.append(warning)

    def add(self, later: Observations) -> None:
        """Take in what another session observed of the same artifact."""
        for warning in later.warnings:
            self.warn(warning)
        self.used_waivers |= later.used_waivers
        if later.block_flags:
            self.code = later.code
            self.block_flags = _either(self.block_flags, later.block_flags)
            self.way_flags = _either(self.way_flags, later.way_flags)
        self.printed = later.printed or self.printed


def _either(earlier: bytes, later: bytes) -> bytes:
    return bytes(map(operator.or_, earlier, later)) if earlier else later
