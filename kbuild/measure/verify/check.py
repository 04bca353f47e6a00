"""Verify one program on one device."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError, RecipeError
from kbuild.device.observations import Observations
from kbuild.device.program import Program
from kbuild.device.protocol import Array, Device, KernelFault, Session
from kbuild.measure.verify.arithmetic import Arithmetic
from kbuild.measure.verify.compare import Mismatch, compare
from kbuild.measure.verify.data import make_inputs, source_of
from kbuild.measure.verify.dump import save_arrays
from kbuild.measure.verify.forward import forward_plans
from kbuild.measure.verify.gradient import Gradient, backward_inputs
from kbuild.measure.verify.leeway import Leeway
from kbuild.measure.verify.poison import fill_with_poison, holds_poison, other_poison
from kbuild.measure.verify.reference import Reference, WrittenReference, written_references
from kbuild.measure.verify.reference_errors import compare_with_kernel
from kbuild.measure.verify.reference_kernel import KernelReference, ReferenceLost
from kbuild.measure.verify.reference_program import (
    ReferenceProgram,
    compared_with_itself,
    references_of,
    unavailable_references,
)
from kbuild.measure.verify.reference_recipe import ReferenceUnavailable
from kbuild.measure.verify.repeatability import problems_without_reference
from kbuild.measure.verify.side_effects import side_effects
from kbuild.measure.verify.tolerance import ToleranceBasis
from kbuild.measure.verify.unreferenced import (
    index_hint,
    missing_references,
    with_what_was_checked,
)
from kbuild.measure.verify.wide import WideData, domain_hint, kinds_for, wide_inputs
from kbuild.plan.plan import Buffer, Plan
from kbuild.recipe.cases import describe
from kbuild.recipe.model import Data


class RoundKind(NamedTuple):
    data: str  # the distribution for inputs whose case names none
    poison: int  # the byte that fills what a kernel must not read


# As floats, the poisons are NaN, a huge number and a hugely negative one. So a stray read spoils a
# sum, a maximum or a minimum.
ROUNDS = (RoundKind("normal", 0xFF), RoundKind("ints", 0x7B), RoundKind("negative", 0xFB))

_FIRST_REDRAW = 100  # the number of a round that is never run
_REDRAWS = 4  # for an output that is too small to show a typical result by itself
_SMALL_OUTPUT = 64


@dataclass(frozen=True)
class CheckReport:
    observations: Observations
    uncompared: CannotRun | None = None  # why some outputs' values were not compared


def report_of(error: KbuildError) -> CheckReport | None:
    """Return what a check had observed when it failed with `error`."""
    report: CheckReport | None = vars(error).get("report")
    return report


def first_inputs(plan: Plan) -> dict[str, Array]:
    """Return the inputs of the first round, which are also what gets timed, counted and traced."""
    if forwards := forward_plans(plan):
        return backward_inputs(plan, forwards[0], 0, ROUNDS[0].data)[0]
    return make_inputs(plan, 0, ROUNDS[0].data)


def require_reference(plan: Plan) -> None:
    _require_an_output(plan)
    for error in missing_references(plan).values():
        raise error


def require_values(program: Program) -> None:
    """Raise unless each output has a reference, and each recipe among those takes this case."""
    require_reference(program.plan)
    for error in unavailable_references(program).values():
        raise error


def _require_an_output(plan: Plan) -> None:
    recipe = plan.config.recipe
    if not any(arg.is_output for arg in recipe.args):
        raise CannotRun(
            "the recipe has no output to check",
            recipe.args[0].where if recipe.args else recipe.where,
            "mark one `out` or `inout`",
        )


class Round:
    """One set of inputs and what they should give. It serves any plan with the same arguments."""

    def __init__(
        self,
        plan: Plan,
        forward: Plan | None,
        index: int,
        count: int,
        is_reused: bool = False,
        wide: WideData | None = None,
        data: str | None = None,
        given: Mapping[str, Array] | None = None,
    ) -> None:
        """`forward` is the call that `plan` follows, if that is a backward's.

        `data` replaces the round's own distribution, and the `given` inputs are not drawn.
        """
        self.index = index
        self._count = count
        self._forward = forward
        self._wide = wide
        self.is_wide = wide is not None
        self._wide_sources: dict[str, str] = {}
        self._default, self.poison_byte = ROUNDS[index % len(ROUNDS)]
        self._default = data or self._default
        self._references: list[Reference] = []
        # Why each output that has no wanted values has none.
        self.uncompared: dict[str, CannotRun] = missing_references(plan)
        self._kernels: list[KernelReference] = []
        self._first_inputs: Mapping[str, Array] = {}  # the forward's, if there is one
        if forward:
            self.inputs, call = backward_inputs(plan, forward, index, self._default)
            gradient = Gradient(plan, self.inputs, call, is_reused)
            if not any(output.name in self.uncompared for output in gradient.outputs):
                self._references.append(gradient)
            self._first_inputs = call.inputs
        elif wide:
            self._default = ROUNDS[0].data
            given = wide_inputs(plan, wide, index)
            self._wide_sources = dict.fromkeys(given, wide.name)
            self.inputs = make_inputs(plan, index, self._default, given)
        else:
            self.inputs = make_inputs(plan, index, self._default, given)
        self._references += written_references(plan, self.inputs, is_reused)
        # A reference that fails is reported before any kernel runs.
        self._references = [each for each in self._references if each.outputs and each.wanted]

    def add_reference_kernels(
        self, plan: Plan, sources: Sequence[ReferenceProgram], device: Device, time_limit: float
    ) -> None:
        """Add the references that are recipes. They run when they are first needed."""
        self._kernels = [
            KernelReference(plan, source, self.inputs, device, time_limit) for source in sources
        ]

    def run_reference_kernels(self) -> None:
        """Get their values. The outputs of one that fails are left uncompared."""
        kernels, self._kernels = self._kernels, []
        for reference in kernels:
            try:
                if reference.wanted:
                    self._references.append(reference)
            except ReferenceLost:
                raise
            except ReferenceUnavailable as error:
                self.uncompared.update({output.name: error for output in reference.outputs})

    def require_values(self) -> None:
        self.run_reference_kernels()
        for error in self.uncompared.values():
            raise error

    def poison(self, session: Session, plan: Plan) -> None:
        # Later rounds get the scratch that the one before has left.
        fill_with_poison(session, plan, self.poison_byte, with_scratch=self.index == 0)

    def run(
        self, session: Session, plan: Plan, time_limit: float, inputs: Mapping[str, Array]
    ) -> None:
        self.poison(session, plan)
        for name, array in inputs.items():
            session.write(name, array)
        session.run(time_limit)

    def judge(
        self,
        session: Session,
        program: Program,
        time_limit: float,
        settled: Container[str] = (),
        got: dict[str, Array] | None = None,
    ) -> None:
        """Raise CheckFailed unless each buffer is right. The `settled` ones are known to be.

        The outputs are read into `got`, if that is given.
        """
        plan = program.plan
        got = {} if got is None else got
        got.update({b.name: session.read(b.name) for b in plan.outputs if b.name not in settled})
        changes = side_effects(plan, session, self.inputs, settled)
        arithmetic = Arithmetic(plan, program.built.artifact.ptx)
        self.run_reference_kernels()  # only now, so that a fault that both have is the kernel's

        def rerun(changed: Mapping[str, Array]) -> dict[str, Array]:
            self.run(session, plan, time_limit, {**self.inputs, **changed})
            return {name: session.read(name) for name in got}

        problems = {}
        for reference in self._references:
            basis = ToleranceBasis(
                arithmetic,
                Leeway(reference, got, rerun) if isinstance(reference, Gradient) else None,
                partial(self._redrawn, reference),
                self._wide,
            )
            for output in (each for each in reference.outputs if each.name in got):
                if isinstance(reference, KernelReference):
                    mismatch = compare_with_kernel(
                        got[output.name], output, reference, program, basis
                    )
                else:
                    mismatch = compare(got[output.name], output, reference, basis)
                if mismatch:
                    problems[output.name] = mismatch
        messages = [
            self._describe(problems[name], plan.buffers[name], session, plan, time_limit)
            for name in got
            if name in problems
        ]
        for reference in self._references:
            if isinstance(reference, KernelReference) and problems.keys() & reference.wanted:
                messages.append(reference.describe())
        if not messages:  # Describing a mismatch may have launched the kernel again.
            identical = compared_with_itself([program])
            messages = problems_without_reference(
                program,
                session,
                {name: got[name] for name in got if name in {*self.uncompared, *identical}},
                self.poison_byte,
                partial(self._repeated, session, plan, time_limit),
                is_first_launch=self.index == 0,
            )
        if messages or changes:
            raise CheckFailed("\n".join([*messages, *changes]))

    def _repeated(
        self, session: Session, plan: Plan, time_limit: float, poison: int
    ) -> dict[str, Array]:
        """Launch again with another poison byte, and return the outputs."""
        own, self.poison_byte = self.poison_byte, poison
        try:
            self.run(session, plan, time_limit, self.inputs)
        finally:
            self.poison_byte = own
        return {output.name: session.read(output.name) for output in plan.outputs}

    def _redrawn(self, reference: Reference) -> Iterator[Reference]:
        """Yield the reference on new data: first the usual data, and then any of this round's."""
        if self._forward or not isinstance(reference, WrittenReference | KernelReference):
            return
        plan = reference.plan
        kinds = [None, self._wide] if self._wide else [None]
        is_small = min(output.size for output in reference.outputs) < _SMALL_OUTPUT
        for index, kind in enumerate(kinds * (_REDRAWS if is_small else 1), _FIRST_REDRAW):
            try:
                given = wide_inputs(plan, kind, index) if kind else {}
                redrawn = reference.on(make_inputs(plan, index, ROUNDS[0].data, given))
                if redrawn.wanted:
                    yield redrawn
            except ReferenceLost:
                raise
            except (RecipeError, ReferenceUnavailable):  # It may refuse such data.
                continue

    def _describe(
        self, mismatch: Mismatch, output: Buffer, session: Session, plan: Plan, time_limit: float
    ) -> str:
        summary, values = mismatch.summary, mismatch.common_values
        if not output.arg.is_input:
            is_unwritten = session.unwritten(output.name)
            if is_unwritten is None:
                is_unwritten = self._follows_the_poison(output, mismatch, session, plan, time_limit)
            if is_unwritten[mismatch.worst]:
                summary += "; it still holds the poison, so it was probably never written"
            count = np.count_nonzero(is_unwritten.take(mismatch.places))
            if count > is_unwritten[mismatch.worst]:
                values = f"{count} of them were never written"
        lines = [summary, mismatch.common_places, values]
        if writer := session.last_writer(output.name, mismatch.worst):
            place = f" at {writer.where}" if writer.where else ""
            lines.append(f"the worst was written{place}, by {writer.thread} of `{writer.kernel}`")
        return "\n".join(filter(None, lines))

    def _follows_the_poison(
        self, output: Buffer, mismatch: Mismatch, session: Session, plan: Plan, time_limit: float
    ) -> Array:
        """Return which elements hold the poison, and hold another after a launch with that."""
        holds = holds_poison(session.read(output.name), self.poison_byte)
        if holds.take(mismatch.places).any():
            other = other_poison(self.poison_byte)
            again = self._repeated(session, plan, time_limit, other)
            holds &= holds_poison(again[output.name], other)
        return holds

    def blind_outputs(self, plan: Plan) -> set[str]:
        """Return the outputs that want no finite value, though the case does not ask for that."""
        blind = {
            name
            for reference in self._references
            for name, wanted in reference.wanted.items()
            if wanted.size and not np.isfinite(wanted.flat[0]) and not np.isfinite(wanted).any()
        }
        if not blind:
            return blind
        source = self._forward or plan
        inputs = {**self.inputs, **self._first_inputs}
        floats = [buffer for buffer in source.inputs if buffer.dtype.kind == "float"]
        named = [b for b in floats if source_of(b, "normal") != "normal"]
        for values in (inputs[buffer.name].astype(float) for buffer in named):
            if not np.isfinite(values).all() or np.unique(values).size <= 1:
                return set()
        is_empty = any(buffer.size == 0 for buffer in source.inputs)
        return set() if is_empty or len(named) == len(floats) else blind

    def save(self, path: Path, got: Mapping[str, Array]) -> None:
        wanted = {name: want for each in self._references for name, want in each.wanted.items()}
        save_arrays(path, {"input": self.inputs, "got": got, "wanted": wanted})

    @contextlib.contextmanager
    def explained(self, plan: Plan) -> Iterator[None]:
        """Add the round and its data to the message of a failure."""
        try:
            yield
        except ReferenceLost:
            raise
        except CheckFailed as failure:
            message = f"{failure.message}\n{self._context(plan)}"
            hint = failure.hint
            if self._wide and not hint:
                hint = domain_hint(self._wide_sources)
            written = [each for each in self._references if not isinstance(each, KernelReference)]
            if not written and isinstance(failure, KernelFault) and not hint:
                hint = index_hint(plan)
            raise type(failure)(message, failure.where, hint) from None

    def _context(self, plan: Plan) -> str:
        sources = {b.name: source_of(b, self._default) for b in plan.inputs}
        context = f"on launch {self.index + 1} of {self._count}"
        if self._wide:
            context = "on a further launch"
        if forward := self._forward:
            for output in forward.outputs:
                if sources.get(output.name) == self._default:
                    del sources[output.name]
            sources = {**sources, **{b.name: source_of(b, self._default) for b in forward.inputs}}
            bindings = {**forward.config.variants, **forward.case}
            numbers = {n: value for n, value in bindings.items() if not isinstance(value, Data)}
            context += f", after `{forward.config.recipe.name}` with {describe(numbers)}"
        sources.update(self._wide_sources)
        if sources:
            context += f", with the data {', '.join(f'{n}: {s}' for n, s in sources.items())}"
        return context


def check(
    device: Device,
    program: Program,
    time_limit: float,
    rounds: int = len(ROUNDS),
    dump: Path | None = None,
    has_wide_data: bool = True,
    needs_reference: bool = True,
) -> CheckReport:
    """Raise CheckFailed unless the program gives the right results in every round.

    `dump` gets the arrays of the round that fails, or else those of the first. Unless it
    `needs_reference`, an output with none gets the other checks, and the report says so.
    """
    plan = program.plan
    _require_an_output(plan)
    if needs_reference:
        require_values(program)
    missing: dict[str, CannotRun] = {}
    with device.open(program) as session:
        for number, round_ in enumerate(_rounds(program, rounds, has_wide_data)):
            if round_.is_wide and missing:
                break  # Only a reference can show that such values are outside the kernel's domain.
            got: dict[str, Array] = {}
            round_.uncompared.update(unavailable_references(program))
            round_.add_reference_kernels(plan, references_of(program), device, time_limit)
            try:
                if round_.is_wide:
                    round_.run_reference_kernels()
                    if round_.uncompared:  # The reference refuses such values.
                        continue
                with round_.explained(plan):
                    round_.run(session, plan, time_limit, round_.inputs)
                    round_.judge(session, program, time_limit, got=got)
            except CheckFailed as failure:
                vars(failure)["report"] = CheckReport(session.observations())
                if dump:
                    round_.save(dump, got)
                raise
            if needs_reference:
                round_.require_values()
            missing = {**round_.uncompared, **missing}
            if dump and number == 0:
                round_.save(dump, got)
            del round_, got  # so that two rounds' data are never held at once
        observations = session.observations()
    if not missing:
        return CheckReport(observations)
    why = next(iter(missing.values()))
    return CheckReport(
        observations, with_what_was_checked(why, list(missing), program, device.info.kind)
    )


def check_once(
    device: Device, program: Program, time_limit: float, data: str, given: Mapping[str, Array]
) -> dict[str, Array]:
    """Check one launch, on `data` for the inputs that are not `given`, and return its inputs."""
    plan = program.plan
    require_values(program)
    forward = next(iter(forward_plans(plan)), None)
    round_ = Round(plan, forward, 0, 1, data=data, given=given)
    round_.add_reference_kernels(plan, references_of(program), device, time_limit)
    round_.require_values()
    if blind := round_.blind_outputs(plan):
        raise _nothing_compared(forward or plan, plan.buffers[min(blind)])
    with device.open(program) as session, round_.explained(plan):
        round_.run(session, plan, time_limit, round_.inputs)
        round_.judge(session, program, time_limit)
    return round_.inputs


def _rounds(program: Program, count: int, has_wide_data: bool) -> Iterator[Round]:
    plan = program.plan
    forwards: Sequence[Plan | None] = forward_plans(plan)
    first, *others = forwards or [None]
    blind = {output.name for output in plan.outputs}
    for index in range(count):
        round_ = Round(plan, first, index, count)
        yield round_
        blind &= round_.blind_outputs(plan) if blind else blind
        del round_
    if count < len(ROUNDS):
        return
    if blind:
        raise _nothing_compared(first or plan, plan.buffers[min(blind)])
    for forward in others:  # A full check follows each other call of the forward once.
        yield Round(plan, forward, 0, 1)
    if first or not has_wide_data:
        return
    kinds = kinds_for(plan, Arithmetic(plan, program.built.artifact.ptx))
    for index, kind in enumerate(kinds, count):
        # The reference, or data that the case computes, may refuse such values.
        with contextlib.suppress(RecipeError, MemoryError):
            yield Round(plan, None, index, count, wide=kind)


def _nothing_compared(source: Plan, output: Buffer) -> RecipeError:
    names = [buffer.name for buffer in source.inputs if buffer.dtype.kind == "float"]
    data = ", ".join(f'{name} = "positive"' for name in names)
    return RecipeError(
        f"every wanted value of `{output.name}` is NaN or infinite, so nothing could be compared",
        output.arg.where,
        f"give the inputs data on which the reference is finite, such as data = {{ {data} }}",
    )
