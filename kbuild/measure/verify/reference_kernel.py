"""Run another recipe's kernels for the wanted values."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from kbuild.base.errors import CheckFailed, KbuildError
from kbuild.device.protocol import Array, Device, DeviceLost, Session
from kbuild.measure.verify.poison import fill_with_poison, holds_poison, other_poison
from kbuild.measure.verify.reference import KEPT_BYTES, Nudge, Reference
from kbuild.measure.verify.reference_program import ReferenceProgram, unavailable
from kbuild.measure.verify.reference_recipe import ReferenceUnavailable
from kbuild.plan.plan import Plan
from kbuild.runtime.dtypes import DTYPES

_POISON = 0xFF
_F32 = DTYPES["f32"]


class ReferenceLost(ReferenceUnavailable, DeviceLost):
    """A reference's fault has cost the device. It is no verdict on the kernel that is checked."""


class KernelReference(Reference):
    def __init__(
        self,
        plan: Plan,
        source: ReferenceProgram,
        inputs: Mapping[str, Array],
        device: Device,
        time_limit: float,
    ) -> None:
        outputs = [plan.buffers[name] for name in source.pairing.outputs.values()]
        super().__init__(plan, outputs, inputs, is_reused=False)
        self.source = source
        self._device = device
        self._time_limit = time_limit
        self._nudged_results: dict[Nudge, dict[str, Array]] = {}
        # A kernel sees only a nudge that survives rounding, so this is a few steps of the
        # narrowest float. The wider ones get one that is still far above their rounding errors.
        floats = [each.dtype for each in plan.arguments if each.dtype.kind == "float"]
        precision = min((dtype.precision for dtype in floats), default=_F32.precision)
        self.precision = precision
        self.nudge_size: float = 2.0 ** -min(precision - 2, math.ceil(precision * 2 / 3) + 1)

    def on(self, inputs: Mapping[str, Array]) -> KernelReference:
        return KernelReference(self.plan, self.source, inputs, self._device, self._time_limit)

    def evaluate(self, nudge: Nudge) -> dict[str, Array]:
        code = self.source.code
        try:
            with self._device.open(self.source.program) as session:
                results = self._launch(session, nudge, _POISON)
                if not nudge.size:
                    self._require_written(session, results)
        except DeviceLost as error:
            if self._device.info.kind == "cpu":  # It can go on, even after a timeout.
                raise unavailable(code, error) from None
            raise unavailable(code, error, ReferenceLost) from None
        except KbuildError as error:
            raise unavailable(code, error) from None
        wanted = {}
        for name, own_name in self.source.pairing.outputs.items():
            own = self.plan.buffers[own_name]
            result = results[name].reshape(own.shape)
            wanted[own_name] = result.astype(np.float64) if own.dtype.kind == "float" else result
        return wanted

    def _launch(self, session: Session, nudge: Nudge, poison: int) -> dict[str, Array]:
        plan, pairing = self.source.program.plan, self.source.pairing
        fill_with_poison(session, plan, poison, with_scratch=True)
        for stream, buffer in enumerate(plan.inputs):
            values = self.inputs[pairing.inputs[buffer.name]]
            if nudge.size and buffer.dtype.kind == "float":
                largest = buffer.dtype.largest
                nudged = np.clip(nudge.apply(values, stream), -largest, largest)
                values = np.where(np.isfinite(values), nudged, values.astype(np.float64))
            session.write(buffer.name, values.astype(buffer.dtype.numpy).reshape(buffer.shape))
        session.run(self._time_limit)
        return {name: session.read(name) for name in pairing.outputs}

    def _require_written(self, session: Session, results: Mapping[str, Array]) -> None:
        for name, result in results.items():
            is_unwritten = session.unwritten(name)
            if is_unwritten is None:
                is_unwritten = holds_poison(result, _POISON)
                if is_unwritten.any():
                    again = self._launch(session, Nudge(), other_poison(_POISON))
                    is_unwritten &= holds_poison(again[name], other_poison(_POISON))
            if count := np.count_nonzero(is_unwritten):
                raise CheckFailed(f"it never wrote {count} of the elements of `{name}`")

    def nudged(self, nudge: Nudge) -> dict[str, Array]:
        """Return the results for inputs that are changed a little."""
        if nudge in self._nudged_results:
            return self._nudged_results[nudge]
        results = self.wanted
        if any(buffer.dtype.kind == "float" for buffer in self.plan.inputs):
            try:
                results = self.evaluate(nudge)
            except ReferenceLost:
                raise
            except ReferenceUnavailable:  # It may take floats for indices.
                pass
        if len(self._nudged_results) * sum(each.nbytes for each in results.values()) < KEPT_BYTES:
            self._nudged_results[nudge] = results
        return results

    def sensitivity(self, name: str, probe: int, places: Array, counts_jumps: bool) -> Array:
        """Return twice the size of the terms, since both kernels make rounding errors on them."""
        wanted = self.wanted[name].take(places)
        moved = self.nudged(Nudge(probe, self.nudge_size))[name].take(places)
        change = np.abs(moved - wanted)
        terms = np.nan_to_num(change, nan=0, posinf=0) / self.nudge_size
        return np.asarray(2 * np.fmax(terms, np.abs(wanted)))

    def describe(self) -> str:
        """Return the line of a failure that says where the wanted values came from."""
        text = f"the wanted values are those of `{self.source.code.text}`"
        if renamed := self.source.pairing.renamed:
            text += ", with " + ", ".join(f"`{b}` as its `{a}`" for a, b in renamed.items())
        return text
