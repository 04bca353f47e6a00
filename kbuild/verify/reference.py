"""What an output should hold, and how strongly that depends on rounding in its inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from kbuild.device.base import Array
from kbuild.errors import RecipeError
from kbuild.plan import Buffer, Plan
from kbuild.verify.python import run_python

_PROBES = 6
_NUDGE = 2.0**-32


@dataclass(frozen=True)
class Reference:
    plan: Plan
    output: Buffer
    inputs: Mapping[str, Array]

    def evaluate(self, probe: int = 0, nudge: float = 0.0) -> Array:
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
        if self.plan.buffers[name].dtype.kind != "float":
            return self.inputs[name].copy()
        wide = self.inputs[name].astype(np.float64, order="C")
        if nudge:
            rng = np.random.default_rng([probe, list(self.inputs).index(name)])
            wide *= 1 + nudge * rng.standard_normal(wide.shape)
        return wide

    def sensitivities(self, wanted: Array) -> Iterator[Array]:
        """Estimates of the size of the terms that each element was made from.

        Where terms cancel, rounding errors follow the terms and not the result. Nudging the inputs
        at random measures them for any reference. A response that does not shrink with the nudge
        is a jump, such as a comparison that flips, and counts as nothing.
        """
        for probe in range(_PROBES):
            coarse, fine = ((self.evaluate(probe, n) - wanted) / n for n in (_NUDGE, _NUDGE / 16))
            yield np.where(np.abs(coarse - fine) <= np.abs(coarse) / 4, np.abs(coarse), 0.0)
