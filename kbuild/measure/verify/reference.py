"""What the outputs should hold, and how strongly that depends on rounding in the inputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from kbuild.base.errors import RecipeError, listed
from kbuild.device.protocol import Array
from kbuild.measure.verify.complex_numbers import as_parts
from kbuild.measure.verify.data import in_pieces, widened
from kbuild.measure.verify.intercept import Handler, InterceptedNumpy, InterceptedTorch
from kbuild.measure.verify.libraries import LIBRARIES, NumpyArrays
from kbuild.measure.verify.python import Suppliers, python_text, run_python
from kbuild.measure.verify.reference_recipe import names_recipe
from kbuild.plan.plan import Buffer, Plan
from kbuild.recipe.model import Word

_NUDGE = 2.0**-32  # the relative size of the random change to each input
KEPT_BYTES = 1 << 30  # the most memory for the results of probes
_TINY = 2.0**-60  # what a nudge that moves zeros is relative to, for them


@dataclass(frozen=True)
class Nudge:
    """A small random change to values. Nudges with the same `probe` have the same direction."""

    probe: int = 0
    size: float = 0.0
    moves_zeros: bool = False

    def apply(self, array: Array, stream: int) -> Array:
        """Return a nudged copy of `array` in f64. Each `stream` has its own direction."""
        flat = array.reshape(-1)
        wide = np.empty(flat.size, np.float64)

        def fill(part: slice) -> None:
            wide[part] = flat[part]
            if self.size:
                rng = np.random.default_rng([self.probe, stream, part.start])
                noise = rng.standard_normal(wide[part].size, np.float32)
                scale = wide[part]
                if self.moves_zeros:
                    scale = np.where(scale == 0, _TINY, scale)
                with np.errstate(all="ignore"):
                    wide[part] += self.size * scale * noise

        in_pieces(flat.size, fill)
        return wide.reshape(array.shape)


class Reference:
    """The wanted values of some outputs, which one evaluation gives together."""

    def __init__(
        self, plan: Plan, outputs: Sequence[Buffer], inputs: Mapping[str, Array], is_reused: bool
    ) -> None:
        self.plan = plan
        self.outputs = outputs
        self.inputs = inputs
        # Keeping the probes saves work when several results are compared with this reference.
        self._keeps_probes = is_reused or len(outputs) > 1
        self._probes: dict[tuple[int, bool], dict[str, Array]] = {}

    def evaluate(self, nudge: Nudge) -> dict[str, Array]:
        raise NotImplementedError

    def intercepted(self, handler: Handler) -> dict[str, Array] | None:
        """Evaluate it with `handler` doing each operation. Return None if that cannot be done."""
        return None

    @property
    def rounds_to_narrow_types(self) -> bool:
        return False

    @cached_property
    def wanted(self) -> dict[str, Array]:
        return self.evaluate(Nudge())

    def changes(self, nudge: Nudge) -> dict[str, Array]:
        """Return how far a nudge moves each element of each float output."""
        moved = self.evaluate(nudge)
        names = [output.name for output in self.outputs if output.dtype.kind == "float"]
        return {name: np.subtract(moved[name], self.wanted[name], dtype=float) for name in names}

    def sensitivity(self, name: str, probe: int, places: Array, counts_jumps: bool) -> Array:
        """Estimate, at random, the size of the terms that the elements at `places` were made from.

        Where terms cancel, rounding errors follow the terms and not the result. Nudging the inputs
        at random measures them for any reference. A response that does not shrink with the nudge
        is a jump, such as a comparison that flips, and counts as nothing unless `counts_jumps`.
        """
        key = probe, counts_jumps
        if key in self._probes:
            return self._probes[key][name].take(places)
        coarse, fine = (self.changes(Nudge(probe, size)) for size in (_NUDGE, _NUDGE / 16))
        nbytes = sum(change.nbytes for change in coarse.values())
        if self._keeps_probes and probe * nbytes < KEPT_BYTES:
            self._probes[key] = {n: _slope(coarse[n], fine[n], counts_jumps) for n in coarse}
        return _slope(coarse[name].take(places), fine[name].take(places), counts_jumps)


def _slope(coarse: Array, fine: Array, counts_jumps: bool) -> Array:
    is_linear = np.abs(coarse - 16 * fine) <= np.abs(coarse) / 4
    return np.where(is_linear | counts_jumps, np.abs(coarse) / _NUDGE, 0.0)


class WrittenReference(Reference):
    """A reference that the recipe spells out, for the outputs in `names` that the plan has."""

    def __init__(
        self,
        plan: Plan,
        code: Word,
        names: Sequence[str],
        inputs: Mapping[str, Array],
        is_reused: bool = False,
    ) -> None:
        outputs = [plan.buffers[name] for name in names if name in plan.buffers]
        super().__init__(plan, outputs, inputs, is_reused)
        self.code = code
        self._names = names
        self.title = f"the reference of {listed(names)}"

    def on(self, inputs: Mapping[str, Array]) -> WrittenReference:
        return WrittenReference(self.plan, self.code, self._names, inputs)

    def evaluate(self, nudge: Nudge) -> dict[str, Array]:
        made, library = run_python(
            self.code, self.plan, self.suppliers(nudge), self.title, LIBRARIES
        )
        return self.arrays(self.split(made), library)

    def intercepted(self, handler: Handler) -> dict[str, Array] | None:
        libraries = [partial(each, handler) for each in (InterceptedNumpy, InterceptedTorch)]
        try:
            made, library = run_python(
                self.code, self.plan, self.suppliers(Nudge()), self.title, libraries
            )
            return self.arrays(self.split(made), library)
        except RecipeError:  # Its own checks may refuse the changed values.
            return None

    @property
    def rounds_to_narrow_types(self) -> bool:
        text = python_text(self.code, self.plan.config.recipe)
        return bool(re.search(r"float16|float8|\.half\b|[<'\"]f2['\"]", text))

    def suppliers(self, nudge: Nudge) -> Suppliers:
        return {name: partial(self._widen, name, nudge) for name in self.inputs}

    def _widen(self, name: str, nudge: Nudge) -> Array:
        """Return a copy of an input for the reference to use, with floats widened to f64."""
        if self.plan.buffers[name].dtype.kind != "float":
            return widened(self.inputs[name])
        return nudge.apply(self.inputs[name], list(self.inputs).index(name))

    def split(self, made: Any) -> dict[str, Any]:
        """Return the part of the code's result that is meant for each output."""
        present = [output.name for output in self.outputs]
        # A named tuple has these, and so has the result of a torch function such as `topk`.
        fields = getattr(made, "__match_args__", ()) if isinstance(made, tuple) else ()
        if set(fields) >= set(present):
            made = dict(zip(fields, made, strict=False))
        if isinstance(made, Mapping):
            if missing := [name for name in present if name not in made]:
                message = f"{self.title} returns a dict with no `{missing[0]}`"
                raise RecipeError(message, self.code.where, f"it has {listed(list(made))}")
            return {name: made[name] for name in present}
        is_sequence = isinstance(made, tuple | list)
        if len(self._names) == 1:
            if isinstance(made, tuple) and len(made) > 1 and not _fits(made, self.outputs[0]):
                hint = 'one reference for several outputs is written "a, b" = "..."'
                message = f"{self.title} returns {len(made)} values, for one output"
                raise RecipeError(message, self.code.where, hint)
            return {present[0]: made}
        for names in (self._names, present):  # it may leave out the outputs that are not given
            if is_sequence and len(made) == len(names):
                return {n: part for n, part in zip(names, made, strict=True) if n in present}
        if not is_sequence and len(present) == 1:
            return {present[0]: made}
        count = f"{len(made) if is_sequence else 1} value(s), for {len(self._names)} outputs"
        hint = "return a tuple in that order, or a dict by name"
        raise RecipeError(f"{self.title} returns {count}", self.code.where, hint)

    def arrays(self, parts: Mapping[str, Any], library: NumpyArrays) -> dict[str, Array]:
        return {each.name: self._array(each, parts[each.name], library) for each in self.outputs}

    def _array(self, output: Buffer, part: Any, library: NumpyArrays) -> Array:
        what = f"the reference of `{output.name}`"
        try:
            wanted = np.asarray(library.result(part))
            if output.arg.is_complex:
                wanted = as_parts(wanted)
            if wanted.dtype.kind not in "iub":
                wanted = wanted.astype(np.float64, casting="same_kind", copy=False)
        except (TypeError, ValueError):
            raise RecipeError(f"{what} is not an array of real numbers", self.code.where) from None
        if _long_axes(wanted.shape) != _long_axes(output.shape):
            message = f"{what} has the shape {list(wanted.shape)}, and the buffer is {output}"
            raise RecipeError(message, self.code.where)
        return wanted.reshape(output.shape)


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _fits(items: tuple[Any, ...], output: Buffer) -> bool:
    """Return whether a tuple can be the rows of one output, as `(x.min(), x.max())` can."""
    return _long_axes(output.shape)[:1] == [len(items)]


def written_references(
    plan: Plan, inputs: Mapping[str, Array], is_reused: bool = False
) -> list[WrittenReference]:
    references = (
        WrittenReference(plan, code, names, inputs, is_reused)
        for code, names in plan.config.recipe.reference_groups
        if not names_recipe(code)
    )
    return [reference for reference in references if reference.outputs]
