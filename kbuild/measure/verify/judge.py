"""Compare what a round's launch has left in the buffers with what it should have, and say how."""

from __future__ import annotations

from collections.abc import Container, Mapping
from functools import partial

import numpy as np

from kbuild.device.program import Program
from kbuild.device.protocol import Array, KernelFailed, Session
from kbuild.measure.verify.arithmetic import Arithmetic
from kbuild.measure.verify.compare import Mismatch, compare
from kbuild.measure.verify.gradient import Gradient
from kbuild.measure.verify.leeway import Leeway
from kbuild.measure.verify.poison import holds_poison, other_poison
from kbuild.measure.verify.reference_errors import compare_with_kernel
from kbuild.measure.verify.reference_kernel import KernelReference
from kbuild.measure.verify.reference_program import compared_with_itself
from kbuild.measure.verify.repeatability import problems_without_reference
from kbuild.measure.verify.round import Round
from kbuild.measure.verify.side_effects import side_effects
from kbuild.measure.verify.tolerance import ToleranceBasis
from kbuild.plan.plan import Buffer


class Judge:
    """It may launch the kernel again, to explain a difference or to rule one out."""

    def __init__(
        self, round_: Round, session: Session, program: Program, time_limit: float
    ) -> None:
        self._round = round_
        self._session = session
        self._program = program
        self._plan = program.plan
        self._time_limit = time_limit
        self.got: dict[str, Array] = {}  # the outputs, once `require_right` has read them

    def require_right(self, settled: Container[str] = ()) -> None:
        """Raise KernelFailed unless each buffer is right. The `settled` ones are known to be."""
        plan, session = self._plan, self._session
        self.got = {b.name: session.read(b.name) for b in plan.outputs if b.name not in settled}
        changes = side_effects(plan, session, self._round.inputs, settled)
        # These run only now, so that a fault that both have is the kernel's.
        self._round.expected.run_reference_kernels()
        # Describing a mismatch may launch the kernel again, which the other checks cannot follow.
        messages = self._describe_all(self._mismatches()) or self._problems_without_reference()
        if messages or changes:
            raise KernelFailed("\n".join([*messages, *changes]))

    def _mismatches(self) -> dict[str, Mismatch]:
        program, got = self._program, self.got
        expected, wide = self._round.expected, self._round.wide
        arithmetic = Arithmetic(self._plan, program.built.artifact.ptx)
        mismatches = {}
        for reference in expected.references:
            basis = ToleranceBasis(
                arithmetic,
                Leeway(reference, got, self._rerun) if isinstance(reference, Gradient) else None,
                partial(expected.redrawn, reference, wide),
                wide,
            )
            for output in (each for each in reference.outputs if each.name in got):
                if isinstance(reference, KernelReference):
                    mismatch = compare_with_kernel(
                        got[output.name], output, reference, program, basis
                    )
                else:
                    mismatch = compare(got[output.name], output, reference, basis)
                if mismatch:
                    mismatches[output.name] = mismatch
        return mismatches

    def _problems_without_reference(self) -> list[str]:
        uncompared = {*self._round.expected.uncompared, *compared_with_itself([self._program])}
        return problems_without_reference(
            self._program,
            self._session,
            {name: values for name, values in self.got.items() if name in uncompared},
            self._round.kind.poison,
            lambda poison: self._rerun(poison=poison),
            is_first_launch=self._round.index == 0,
        )

    def _rerun(
        self, changed: Mapping[str, Array] | None = None, poison: int | None = None
    ) -> dict[str, Array]:
        """Launch again with some inputs changed, or with another poison, and return the outputs."""
        self._round.run(self._session, self._plan, self._time_limit, changed, poison)
        return {name: self._session.read(name) for name in self.got}

    def _describe_all(self, mismatches: Mapping[str, Mismatch]) -> list[str]:
        messages = [
            self._describe(mismatches[name], self._plan.buffers[name])
            for name in self.got
            if name in mismatches
        ]
        for reference in self._round.expected.references:
            if isinstance(reference, KernelReference) and mismatches.keys() & reference.wanted:
                messages.append(reference.describe())
        return messages

    def _describe(self, mismatch: Mismatch, output: Buffer) -> str:
        summary, values = mismatch.summary, mismatch.common_values
        if not output.arg.is_input:
            is_unwritten = self._session.unwritten(output.name)
            if is_unwritten is None:
                is_unwritten = self._follows_the_poison(output, mismatch)
            if is_unwritten[mismatch.worst]:
                summary += "; it still holds the poison, so it was probably never written"
            count = np.count_nonzero(is_unwritten.take(mismatch.places))
            if count > is_unwritten[mismatch.worst]:
                values = f"{count} of them were never written"
        lines = [summary, mismatch.common_places, values]
        if writer := self._session.last_writer(output.name, mismatch.worst):
            place = f" at {writer.where}" if writer.where else ""
            lines.append(f"the worst was written{place}, by {writer.thread} of `{writer.kernel}`")
        return "\n".join(filter(None, lines))

    def _follows_the_poison(self, output: Buffer, mismatch: Mismatch) -> Array:
        """Return which elements hold the poison, and hold another after a launch with that."""
        holds = holds_poison(self._session.read(output.name), self._round.kind.poison)
        if holds.take(mismatch.places).any():
            other = other_poison(self._round.kind.poison)
            holds &= holds_poison(self._rerun(poison=other)[output.name], other)
        return holds
