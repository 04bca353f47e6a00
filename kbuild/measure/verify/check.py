"""Verify one program on one device."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kbuild.base.errors import CannotRun, CheckFailed
from kbuild.device.program import Program
from kbuild.device.protocol import Array, Device, Session
from kbuild.measure.verify.compare import compare
from kbuild.measure.verify.data import make_inputs, source_of
from kbuild.measure.verify.dump import save_arrays
from kbuild.measure.verify.forward import forward_configs, forward_plans
from kbuild.measure.verify.gradient import (
    Gradient,
    backward_inputs,
    derived_outputs,
    outputs_needed,
)
from kbuild.measure.verify.leeway import Leeway
from kbuild.measure.verify.reference import Reference, written_references
from kbuild.plan.plan import Buffer, Plan
from kbuild.recipe.cases import describe
from kbuild.recipe.model import Arg, Data, Recipe


class RoundKind(NamedTuple):
    data: str  # the distribution for inputs whose case names none
    poison: int  # the byte that fills what a kernel must not read


# As floats, the poisons are NaN, a huge number and a hugely negative one. So a stray read spoils a
# sum, a maximum or a minimum.
ROUNDS = (RoundKind("normal", 0xFF), RoundKind("ints", 0x7B), RoundKind("negative", 0xFB))


def first_inputs(plan: Plan) -> dict[str, Array]:
    """Return the inputs of the first round, which are also what gets timed, counted and traced."""
    if forwards := forward_plans(plan):
        return backward_inputs(plan, forwards[0], 0, ROUNDS[0].data)[0]
    return make_inputs(plan, 0, ROUNDS[0].data)


def require_reference(plan: Plan) -> None:
    recipe = plan.config.recipe
    if not any(arg.is_output for arg in recipe.args):
        raise CannotRun(
            "the recipe has no output to check",
            recipe.args[0].where if recipe.args else recipe.where,
            "mark one `out` or `inout`",
        )
    derived: list[Buffer] = []
    for config in forward_configs(plan.config)[:1]:
        forward = config.recipe
        derived = derived_outputs(plan, forward)
        for arg in outputs_needed(plan, forward) if derived else ():
            _require(forward, arg, f"to check `{recipe.name}` against")
    for output in plan.outputs:
        if output not in derived:
            _require(recipe, output.arg, "to be checked against")


def _require(recipe: Recipe, output: Arg, purpose: str) -> None:
    if output.name not in recipe.reference:
        hint = f'add reference = {{ {output.name} = "<a NumPy expression>" }}'
        raise CannotRun(f"`{output.name}` has no reference {purpose}", output.where, hint)


class Round:
    """One set of inputs and what they should give. It serves any plan with the same arguments."""

    def __init__(
        self, plan: Plan, forward: Plan | None, index: int, count: int, is_reused: bool = False
    ) -> None:
        """`forward` is the call that `plan` follows, if that is a backward's."""
        self.index = index
        self._count = count
        self._forward = forward
        self._default, self.poison_byte = ROUNDS[index]
        self._references: list[Reference] = []
        if forward:
            self.inputs, call = backward_inputs(plan, forward, index, self._default)
            self._references.append(Gradient(plan, self.inputs, call, is_reused))
        else:
            self.inputs = make_inputs(plan, index, self._default)
        self._references += written_references(plan, self.inputs, is_reused)
        # A reference that fails is reported before any kernel runs.
        self._references = [each for each in self._references if each.outputs and each.wanted]

    def poison(self, session: Session, plan: Plan) -> None:
        stale = [b for b in plan.outputs if not b.arg.is_input]
        if self.index == 0:  # later rounds get the scratch that the one before has left
            stale += [b for b in plan.scratch if b.arg.clear != "clean"]
        session.poison([buffer.name for buffer in stale], self.poison_byte)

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
        plan: Plan,
        time_limit: float,
        settled: Container[str] = (),
        got: dict[str, Array] | None = None,
    ) -> None:
        """Raise CheckFailed unless each buffer is right. The `settled` ones are known to be.

        The outputs are read into `got`, if that is given.
        """
        got = {} if got is None else got
        got.update({b.name: session.read(b.name) for b in plan.outputs if b.name not in settled})
        side_effects = _side_effects(plan, session, self.inputs, settled)

        def rerun(changed: Mapping[str, Array]) -> dict[str, Array]:
            self.run(session, plan, time_limit, {**self.inputs, **changed})
            return {name: session.read(name) for name in got}

        problems = {}
        for reference in self._references:
            leeway = Leeway(reference, got, rerun) if isinstance(reference, Gradient) else None
            for output in (each for each in reference.outputs if each.name in got):
                name = output.name
                problems[name] = compare(got[name], output, reference, self.poison_byte, leeway)
        messages = [*filter(None, map(problems.get, got)), *side_effects]
        if messages:
            raise CheckFailed("\n".join(messages))

    def save(self, path: Path, got: Mapping[str, Array]) -> None:
        wanted = {name: want for each in self._references for name, want in each.wanted.items()}
        save_arrays(path, {"input": self.inputs, "got": got, "wanted": wanted})

    @contextlib.contextmanager
    def explained(self, plan: Plan) -> Iterator[None]:
        """Add the round and its data to the message of a failure."""
        try:
            yield
        except CheckFailed as failure:
            message = f"{failure.message}\n{self._context(plan)}"
            raise type(failure)(message, failure.where, failure.hint) from None

    def _context(self, plan: Plan) -> str:
        sources = {b.name: source_of(b, self._default) for b in plan.inputs}
        context = f"on launch {self.index + 1} of {self._count}"
        if forward := self._forward:
            for output in forward.outputs:
                if sources.get(output.name) == self._default:
                    del sources[output.name]
            sources = {**sources, **{b.name: source_of(b, self._default) for b in forward.inputs}}
            bindings = {**forward.config.variants, **forward.case}
            numbers = {n: value for n, value in bindings.items() if not isinstance(value, Data)}
            context += f", after `{forward.config.recipe.name}` with {describe(numbers)}"
        if sources:
            context += f", with the data {', '.join(f'{n}: {s}' for n, s in sources.items())}"
        return context


def check(
    device: Device,
    program: Program,
    time_limit: float,
    rounds: int = len(ROUNDS),
    dump: Path | None = None,
) -> None:
    """Raise CheckFailed unless the program gives the right results in every round.

    `dump` gets the arrays of the round that fails, or else those of the first.
    """
    plan = program.plan
    require_reference(plan)
    forwards: Sequence[Plan | None] = forward_plans(plan)
    first, *others = forwards or [None]
    schedule = [(first, index, rounds) for index in range(rounds)]
    if rounds == len(ROUNDS):  # a full check follows each other call of the forward once
        schedule += [(forward, 0, 1) for forward in others]
    with device.open(program) as session:
        for number, (forward, index, count) in enumerate(schedule):
            round_ = Round(plan, forward, index, count)
            got: dict[str, Array] = {}
            try:
                with round_.explained(plan):
                    round_.run(session, plan, time_limit, round_.inputs)
                    round_.judge(session, plan, time_limit, got=got)
            except CheckFailed:
                if dump:
                    round_.save(dump, got)
                raise
            if dump and number == 0:
                round_.save(dump, got)
            del round_, got  # so that two rounds' data are never held at once


def _side_effects(
    plan: Plan, session: Session, inputs: dict[str, Array], settled: Container[str]
) -> list[str]:
    found = []
    for buffer in (b for b in plan.inputs if not b.arg.is_output and b.name not in settled):
        if where := _changed(buffer, session, inputs[buffer.name]):
            found.append(
                f"the kernel changed its input `{buffer.name}` {where}; if it should,"
                " mark it `inout`"
            )
    for buffer in plan.scratch:
        if buffer.arg.clear != "clean":
            continue
        if where := _changed(buffer, session, np.zeros(buffer.shape, buffer.dtype.numpy)):
            found.append(f"the kernel left the `clean` scratch `{buffer.name}` non-zero {where}")
    return found


def _changed(buffer: Buffer, session: Session, before: Array) -> str:
    old, new = (
        array.ravel().view(f"u{buffer.dtype.size}") for array in (before, session.read(buffer.name))
    )
    places = np.flatnonzero(old != new)
    if not places.size:
        return ""
    first = [int(i) for i in np.unravel_index(places[0], buffer.shape)]
    return f"in {places.size} element(s), first at {first}"
