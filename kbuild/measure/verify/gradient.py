"""What a backward recipe is given, and what it should write: the derivative of its forward."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kbuild.base.errors import CannotRun, Location, RecipeError, with_type
from kbuild.base.host_memory import require_memory
from kbuild.device.protocol import Array
from kbuild.measure.verify.autodiff.recorders import Disturb, NumpyRecorder, TorchRecorder
from kbuild.measure.verify.autodiff.tape import NotDifferentiable
from kbuild.measure.verify.data import as_stored, make_input, make_inputs, source_of
from kbuild.measure.verify.python import run_python
from kbuild.measure.verify.reference import Nudge, Reference, WrittenReference, written_references
from kbuild.plan.plan import Buffer, Plan
from kbuild.recipe.model import Arg, Recipe
from kbuild.runtime.signature import GRADIENT

# An intermediate gradient is nudged by this much less than an input, since there are many of them.
_INTERMEDIATE_SHARE = 1 / 3
_COPIES = 10  # roughly how many f64 arrays a reference and its gradient hold for each buffer


def derived_outputs(plan: Plan, forward: Recipe) -> list[Buffer]:
    """Return the gradients that the backward writes, and has no reference of its own for."""
    names = {GRADIENT + name for name, arg in forward.buffers.items() if arg.is_input}
    written = plan.config.recipe.reference
    return [each for each in plan.outputs if each.name in names and each.name not in written]


def outputs_needed(plan: Plan, forward: Recipe) -> list[Arg]:
    """Return the forward's outputs that the backward reads, or reads the gradient of."""
    read = {buffer.name for buffer in plan.inputs}
    return [arg for arg in forward.args if arg.is_output and {arg.name, GRADIENT + arg.name} & read]


@dataclass(frozen=True)
class ForwardCall:
    plan: Plan
    inputs: Mapping[str, Array]  # as they were before the call
    saved: Mapping[str, Array]  # the outputs that the backward reads, before they were rounded


def backward_inputs(
    plan: Plan, forward: Plan, round_: int, default: str
) -> tuple[dict[str, Array], ForwardCall]:
    """Make the forward's inputs, and from them and its reference, the backward's."""
    before: dict[str, Array] = {}
    for buffer in forward.inputs:
        # Data that the backward names may use the values of either recipe.
        owner = forward
        if buffer.data and not forward.config.recipe.has_written(buffer.data.source):
            owner = replace(plan, values={**forward.values, **plan.values})
        before[buffer.name] = make_input(owner, buffer, round_, default, before)
        if buffer.name in plan.buffers and not buffer.arg.is_output:
            before[buffer.name] = as_stored(plan.buffers[buffer.name], before[buffer.name])

    names = _saved_names(plan, forward)
    saved = {}
    for reference in written_references(forward, before):
        if any(output.name in names for output in reference.outputs):
            saved.update({name: want for name, want in reference.wanted.items() if name in names})
    given = {name: array for name, array in before.items() if name in plan.buffers}
    given.update({name: _rounded(exact, forward.buffers[name]) for name, exact in saved.items()})
    for name, array in given.items():
        buffer = plan.buffers[name]
        if array.shape != buffer.shape:
            message = f"`{name}` is {buffer}, and in the forward it is {forward.buffers[name]}"
            raise RecipeError(message, buffer.arg.where, "give both the same sizes")
        given[name] = array.astype(buffer.dtype.numpy, copy=False)
    return make_inputs(plan, round_, default, given), ForwardCall(forward, before, saved)


def _saved_names(plan: Plan, forward: Plan) -> list[str]:
    """Return the forward's outputs that the backward must be given as the forward wrote them."""
    names = []
    for buffer in (
        plan.buffers[each.name] for each in forward.outputs if each.name in plan.buffers
    ):
        is_inout = forward.buffers[buffer.name].arg.is_input
        has_own_data = not is_inout and source_of(buffer, "auto") != "auto"
        if not has_own_data and not buffer.may_overlap:
            names.append(buffer.name)
        elif derived_outputs(plan, forward.config.recipe):
            what = "be given data" if has_own_data else "overlap itself"
            message = f"`{buffer.name}` holds the forward's result, so a case cannot have it {what}"
            hint = "the forward's inputs get their data from the forward's `cases` and `data`"
            raise RecipeError(message, buffer.arg.where, hint)
    return names


def _rounded(exact: Array, buffer: Buffer) -> Array:
    if buffer.dtype.is_storage_only:  # CUDA's conversions saturate
        exact = np.clip(exact, -buffer.dtype.largest, buffer.dtype.largest)
    with np.errstate(all="ignore"):
        return exact.astype(buffer.dtype.numpy)


class Gradient(Reference):
    """The gradients of the forward's inputs, given those of its outputs."""

    def __init__(
        self, plan: Plan, inputs: Mapping[str, Array], call: ForwardCall, is_reused: bool
    ) -> None:
        forward = call.plan
        # An input that the forward was not given has no gradient to compare.
        outputs = [
            output
            for output in derived_outputs(plan, forward.config.recipe)
            if output.name.removeprefix(GRADIENT) in forward.buffers
        ]
        super().__init__(plan, outputs, inputs, is_reused)
        self.call = call
        require_memory(8 * _COPIES * max(buffer.size for buffer in forward.arguments))

    def reweighted(self) -> Gradient:
        """Return this with the outputs' gradients scaled at random, so that no two terms cancel."""
        rng = np.random.default_rng(0)
        inputs = dict(self.inputs)
        for name in (GRADIENT + output.name for output in self.call.plan.outputs):
            if name in inputs:
                inputs[name] = inputs[name].astype(float) * rng.uniform(1, 2, inputs[name].shape)
        return Gradient(self.plan, inputs, self.call, is_reused=False)

    def evaluate(self, nudge: Nudge) -> dict[str, Array]:
        totals = {output.name: np.zeros(output.shape) for output in self.outputs}
        streams = itertools.count(len(self.call.inputs))

        def disturb(gradient: Array) -> Array:
            share = Nudge(nudge.probe, nudge.size * _INTERMEDIATE_SHARE)
            return share.apply(np.asarray(gradient), next(streams))

        for reference in written_references(self.call.plan, self.call.inputs):
            seeds = {
                output.name: nudge.apply(self.inputs[GRADIENT + output.name], next(streams))
                for output in reference.outputs
                if GRADIENT + output.name in self.inputs and output.dtype.kind == "float"
            }
            if not seeds:
                continue
            try:
                found = self._differentiate(
                    reference, seeds, nudge, disturb if nudge.size else None
                )
            except NotDifferentiable as error:
                raise self._refusal(reference, error, reference.code.where) from None
            for name, total in totals.items():
                if (part := found.get(name.removeprefix(GRADIENT))) is not None:
                    total += part.reshape(total.shape)
        return totals

    def _differentiate(
        self,
        reference: WrittenReference,
        seeds: Mapping[str, Array],
        nudge: Nudge,
        disturb: Disturb | None,
    ) -> dict[str, Array]:
        declared = self.plan.config.recipe.buffers
        variables = [
            buffer.name
            for buffer in self.call.plan.inputs
            if GRADIENT + buffer.name in declared and buffer.dtype.kind == "float"
        ]
        recorders: Sequence[Any] = [
            partial(recorder, variables, disturb) for recorder in (NumpyRecorder, TorchRecorder)
        ]
        try:
            made, recorder = run_python(
                reference.code,
                reference.plan,
                reference.suppliers(nudge),
                reference.title,
                recorders,
            )
        except RecipeError as error:
            reference.evaluate(Nudge())  # raises if the reference fails whether traced or not
            raise self._refusal(reference, error.__cause__ or error, error.where) from None
        parts = reference.split(made)
        reference.arrays(parts, recorder)  # checks their shapes
        found: dict[str, Array] = recorder.gradients([(parts[n], seeds[n]) for n in seeds])
        return found

    def _refusal(
        self, reference: WrittenReference, cause: BaseException, where: Location | None
    ) -> CannotRun:
        reason = cause if isinstance(cause, NotDifferentiable) else with_type(cause)
        backward, forward = self.plan.config.recipe.name, self.call.plan.config.recipe.name
        return CannotRun(
            f"{reference.title} in `{forward}` cannot be differentiated: {reason}",
            where,
            f"write it with other NumPy functions or in torch, or give `{backward}` a `reference`",
        )
