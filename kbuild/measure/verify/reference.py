"""What an output should hold, and how strongly that depends on rounding in its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kbuild.base.errors import RecipeError
from kbuild.device.protocol import Array
from kbuild.measure.verify.data import in_pieces
from kbuild.measure.verify.python import run_python
from kbuild.plan.plan import Buffer, Plan

_NUDGE = 2.0**-32  # the relative size of the random change to each input
_KEPT_BYTES = 1 << 30  # the most memory for the results of probes


@dataclass(frozen=True)
class Reference:
    plan: Plan
    output: Buffer
    inputs: Mapping[str, Array]
    keeps_probes: bool = False  # saves work when many results are compared with this reference
    _probes: dict[int, Array] = field(default_factory=dict)

    def evaluate(self, probe: int = 0, nudge: float = 0.0) -> Array:
        """Run the reference. With a `nudge`, the inputs change at random, seeded by `probe`."""
        code = self.plan.config.recipe.reference[self.output.name]
        suppliers = {name: partial(self._widen, name, probe, nudge) for name in self.inputs}
        what = f"the reference of `{self.output.name}`"
        made = run_python(code, self.plan, suppliers, what)
        try:
            wanted = np.asarray(made)
            if wanted.dtype.kind not in "iub":
                wanted = wanted.astype(np.float64, casting="same_kind", copy=False)
        except (TypeError, ValueError):
            raise RecipeError(f"{what} is not an array of real numbers", code.where) from None
        if [n for n in wanted.shape if n != 1] != [n for n in self.output.shape if n != 1]:
            message = f"{what} has the shape {list(wanted.shape)}, and the buffer is {self.output}"
            raise RecipeError(message, code.where)
        return wanted.reshape(self.output.shape)

    def _widen(self, name: str, probe: int, nudge: float) -> Array:
        """Return a copy of an input for the reference to use, with floats widened to f64."""
        if self.plan.buffers[name].dtype.kind != "float":
            return self.inputs[name].copy()
        flat = self.inputs[name].reshape(-1)
        wide = np.empty(flat.size, np.float64)

        def fill(part: slice) -> None:
            wide[part] = flat[part]
            if nudge:
                rng = np.random.default_rng([probe, list(self.inputs).index(name), part.start])
                noise = rng.standard_normal(wide[part].size, np.float32)
                wide[part] += nudge * wide[part] * noise

        in_pieces(flat.size, fill)
        return wide.reshape(self.inputs[name].shape)

    def sensitivity(self, probe: int, places: Array, wanted: Array) -> Array:
        """Estimate, at random, the size of the terms that the elements at `places` were made from.

        Where terms cancel, rounding errors follow the terms and not the result. Nudging the inputs
        at random measures them for any reference. A response that does not shrink with the nudge
        is a jump, such as a comparison that flips, and counts as nothing.
        """
        if self.keeps_probes and probe not in self._probes and probe * wanted.nbytes < _KEPT_BYTES:
            self._probes[probe] = self._response(probe, slice(None), wanted)
        if probe in self._probes:
            return self._probes[probe].take(places)
        return self._response(probe, places, wanted)

    def _response(self, probe: int, places: Array | slice, wanted: Array) -> Array:
        coarse, fine = (
            (self.evaluate(probe, nudge).reshape(-1)[places] - wanted.reshape(-1)[places]) / nudge
            for nudge in (_NUDGE, _NUDGE / 16)
        )
        return np.where(np.abs(coarse - fine) <= np.abs(coarse) / 4, np.abs(coarse), 0.0)
