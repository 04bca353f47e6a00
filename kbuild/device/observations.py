"""What a session saw in its runs, other than a fault. Only the CPU device sees anything."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from kbuild.base.errors import Location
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


class Writer(NamedTuple):
    """The store that gave an element its value."""

    kernel: str
    thread: str  # such as "thread (1, 0, 0) of block (2, 0, 0)"
    where: Location | None


@dataclass
class Observations:
    warnings: list[KernelWarning] = field(default_factory=list)  # one for each kind and line
    used_waivers: set[Waiver] = field(default_factory=set)
    # Whether any thread reached each part of the artifact, including kernels that never launched.
    basic_blocks: dict[BasicBlock, bool] = field(default_factory=dict)
    branch_ways: dict[BranchWay, bool] = field(default_factory=dict)
    printed: str = ""  # what `printf` wrote in the latest run

    def warn(self, warning: KernelWarning) -> None:
        if not any((old.kind, old.where) == (warning.kind, warning.where) for old in self.warnings):
            self.warnings.append(warning)

    def add(self, later: Observations) -> None:
        """Take in what another session observed."""
        for warning in later.warnings:
            self.warn(warning)
        self.used_waivers |= later.used_waivers
        for block, is_reached in later.basic_blocks.items():
            self.basic_blocks[block] = is_reached or self.basic_blocks.get(block, False)
        for way, is_reached in later.branch_ways.items():
            self.branch_ways[way] = is_reached or self.branch_ways.get(way, False)
        self.printed = later.printed or self.printed
