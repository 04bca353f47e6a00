"""The peers that a recipe is timed against: a torch expression, or another recipe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kbuild.base.errors import RecipeError
from kbuild.device.program import Program
from kbuild.measure.bench.timing import TimedOperation, TimingBuffers, program_operation
from kbuild.measure.bench.torch_operation import TorchOperation
from kbuild.measure.verify.check import check
from kbuild.plan.plan import Plan
from kbuild.recipe.model import Word

BENCH_ROUNDS = 2  # rounds of verification at the timed shape


class Peer(Protocol):
    """A peer's description. It is sent to the device's worker, which calls `prepare`."""

    @property
    def name(self) -> str: ...

    def prepare(self, buffers: TimingBuffers) -> TimedOperation: ...


def _buffer_types(plan: Plan) -> list[list[tuple[object, ...]]]:
    """Return the role, dtype, size and strides of each input, and of each output."""
    return [
        [(buffer.arg.role, buffer.dtype, buffer.size, buffer.strides) for buffer in buffers]
        for buffers in (plan.inputs, plan.outputs)
    ]


@dataclass(frozen=True)
class RecipePeer:
    name: str
    program: Program
    code: Word
    is_verified: bool = False

    def prepare(self, buffers: TimingBuffers) -> TimedOperation:
        if _buffer_types(self.program.plan) != _buffer_types(buffers.plan):
            hint = (
                "a peer's inputs and outputs are matched by position,"
                " and need the same dtypes, sizes and strides"
            )
            raise RecipeError(
                f"the buffers of `{self.code.text}` differ from this recipe's",
                self.code.where,
                hint,
            )
        if not self.is_verified:
            check(buffers.device, self.program, buffers.method.time_limit, BENCH_ROUNDS)
        return program_operation(buffers, self.program)


@dataclass(frozen=True)
class TorchPeer:
    name: str
    code: Word
    compiled: bool
    setup: Sequence[tuple[str, Word]] = ()
    # In a sweep, a shape that torch refuses is no fault of the recipe's.
    is_in_sweep: bool = False

    def prepare(self, buffers: TimingBuffers) -> TimedOperation:
        return TorchOperation(buffers, self.code, self.setup, self.compiled, self.is_in_sweep)
