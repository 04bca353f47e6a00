"""What the outputs should be for one set of inputs, according to each of the references."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kbuild.base.errors import CannotRun, RecipeError
from kbuild.device.protocol import Array, Device
from kbuild.measure.verify.data import USUAL_DATA, make_inputs, source_of
from kbuild.measure.verify.gradient import ForwardCall, Gradient
from kbuild.measure.verify.reference import Reference, WrittenReference, written_references
from kbuild.measure.verify.reference_kernel import KernelReference, ReferenceLost
from kbuild.measure.verify.reference_program import ReferenceProgram
from kbuild.measure.verify.reference_recipe import ReferenceUnavailable
from kbuild.measure.verify.unreferenced import missing_references
from kbuild.measure.verify.wide import WideData, wide_inputs
from kbuild.plan.plan import Plan

_FIRST_REDRAW = 100  # the number of a round that is never run
_REDRAWS = 4  # for an output that is too small to show a typical result by itself
_SMALL_OUTPUT = 64


class Expected:
    def __init__(
        self, plan: Plan, inputs: Mapping[str, Array], forward: ForwardCall | None, is_reused: bool
    ) -> None:
        """`forward` is the call that `plan` follows, if that is a backward's."""
        self._inputs = inputs
        self._forward = forward
        self._kernels: list[KernelReference] = []  # those that have not run yet
        # Why each output that has no wanted values has none.
        self.uncompared: dict[str, CannotRun] = missing_references(plan)
        references: list[Reference] = []
        if forward:
            gradient = Gradient(plan, inputs, forward, is_reused)
            if not any(output.name in self.uncompared for output in gradient.outputs):
                references.append(gradient)
        references += written_references(plan, inputs, is_reused)
        # A reference that fails is reported before any kernel runs.
        self.references = [each for each in references if each.outputs and each.wanted]

    @property
    def values(self) -> dict[str, Array]:
        return {name: want for each in self.references for name, want in each.wanted.items()}

    def add_reference_kernels(
        self, plan: Plan, sources: Sequence[ReferenceProgram], device: Device, time_limit: float
    ) -> None:
        """Add the references that are recipes. They run when they are first needed."""
        self._kernels = [
            KernelReference(plan, source, self._inputs, device, time_limit) for source in sources
        ]

    def run_reference_kernels(self) -> None:
        """Get their values. The outputs of one that fails are left uncompared."""
        kernels, self._kernels = self._kernels, []
        for reference in kernels:
            try:
                if reference.wanted:
                    self.references.append(reference)
            except ReferenceLost:
                raise
            except ReferenceUnavailable as error:
                self.uncompared.update({output.name: error for output in reference.outputs})

    def require_values(self) -> None:
        self.run_reference_kernels()
        for error in self.uncompared.values():
            raise error

    def redrawn(self, reference: Reference, wide: WideData | None) -> Iterator[Reference]:
        """Yield the reference on new data: first the usual data, and then any `wide` data."""
        if self._forward or not isinstance(reference, WrittenReference | KernelReference):
            return
        plan = reference.plan
        kinds = [None, wide] if wide else [None]
        is_small = min(output.size for output in reference.outputs) < _SMALL_OUTPUT
        for index, kind in enumerate(kinds * (_REDRAWS if is_small else 1), _FIRST_REDRAW):
            try:
                given = wide_inputs(plan, kind, index) if kind else {}
                redrawn = reference.on(make_inputs(plan, index, USUAL_DATA, given))
                if redrawn.wanted:
                    yield redrawn
            except ReferenceLost:
                raise
            except (RecipeError, ReferenceUnavailable):  # It may refuse such data.
                continue

    def blind_outputs(self, plan: Plan) -> set[str]:
        """Return the outputs that want no finite value, though the case does not ask for that."""
        blind = {
            name
            for name, wanted in self.values.items()
            if wanted.size and not np.isfinite(wanted.flat[0]) and not np.isfinite(wanted).any()
        }
        if not blind:
            return blind
        source, inputs = plan, self._inputs
        if forward := self._forward:
            source, inputs = forward.plan, {**inputs, **forward.inputs}
        floats = [buffer for buffer in source.inputs if buffer.dtype.kind == "float"]
        named = [b for b in floats if source_of(b, USUAL_DATA) != USUAL_DATA]
        for values in (inputs[buffer.name].astype(float) for buffer in named):
            if not np.isfinite(values).all() or np.unique(values).size <= 1:
                return set()
        is_empty = any(buffer.size == 0 for buffer in source.inputs)
        return set() if is_empty or len(named) == len(floats) else blind
