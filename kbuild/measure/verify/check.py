"""Verify one program on one device."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from kbuild.base.errors import CannotRun, CheckFailed
from kbuild.device.program import Program
from kbuild.device.protocol import Array, Device, Session
from kbuild.measure.verify.compare import compare
from kbuild.measure.verify.data import make_inputs, source_of
from kbuild.measure.verify.reference import Reference
from kbuild.plan.plan import Buffer, Plan


class RoundKind(NamedTuple):
    data: str  # the distribution for inputs whose case names none
    poison: int  # the byte that fills what a kernel must not read


# As floats, the poisons are NaN, a huge number and a hugely negative one. So a stray read spoils a
# sum, a maximum or a minimum.
ROUNDS = (RoundKind("normal", 0xFF), RoundKind("ints", 0x7B), RoundKind("negative", 0xFB))


def first_inputs(plan: Plan) -> dict[str, Array]:
    """Return the inputs of the first round, which are also what gets timed, counted and traced."""
    return make_inputs(plan, 0, ROUNDS[0].data)


def require_reference(plan: Plan) -> None:
    recipe = plan.config.recipe
    if not plan.outputs:
        raise CannotRun(
            "the recipe has no output to check",
            recipe.args[0].where if recipe.args else recipe.where,
            "mark one `out` or `inout`",
        )
    for output in plan.outputs:
        if output.name not in recipe.reference:
            hint = f'add reference = {{ {output.name} = "<a NumPy expression>" }}'
            raise CannotRun(
                f"`{output.name}` has no reference to be checked against", output.arg.where, hint
            )


class Round:
    """One set of inputs and what they should give. It serves any plan with the same arguments."""

    def __init__(self, plan: Plan, index: int, count: int, is_reused: bool = False) -> None:
        self.index = index
        self._count = count
        self._default, self._poison = ROUNDS[index]
        self.inputs = make_inputs(plan, index, self._default)
        self._references = [Reference(plan, each, self.inputs, is_reused) for each in plan.outputs]
        self._wanted = [reference.evaluate() for reference in self._references]

    def poison(self, session: Session, plan: Plan) -> None:
        stale = [b for b in plan.outputs if not b.arg.is_input]
        if self.index == 0:  # later rounds get the scratch that the one before has left
            stale += [b for b in plan.scratch if b.arg.clear != "clean"]
        session.poison([buffer.name for buffer in stale], self._poison)

    def judge(self, session: Session, plan: Plan, settled: Container[str] = ()) -> None:
        """Raise CheckFailed unless each buffer is right. The `settled` ones are known to be."""
        problems = [
            compare(session.read(reference.output.name), want, reference, self._poison)
            for reference, want in zip(self._references, self._wanted, strict=True)
            if reference.output.name not in settled
        ]
        problems += _side_effects(plan, session, self.inputs, settled)
        if any(problems):
            raise CheckFailed("\n".join(filter(None, problems)))

    @contextlib.contextmanager
    def explained(self, plan: Plan) -> Iterator[None]:
        """Add the round and its data to the message of a failure."""
        try:
            yield
        except CheckFailed as failure:
            data = ", ".join(f"{b.name}: {source_of(b, self._default)}" for b in plan.inputs)
            context = f"on launch {self.index + 1} of {self._count}"
            if data:
                context += f", with the data {data}"
            message = f"{failure.message}\n{context}"
            raise type(failure)(message, failure.where, failure.hint) from None


def check(device: Device, program: Program, time_limit: float, rounds: int = len(ROUNDS)) -> None:
    """Raise CheckFailed unless the program gives the right results in every round."""
    plan = program.plan
    require_reference(plan)
    with device.open(program) as session:
        for index in range(rounds):
            round_ = Round(plan, index, rounds)
            round_.poison(session, plan)
            for name, array in round_.inputs.items():
                session.write(name, array)
            with round_.explained(plan):
                session.run(time_limit)
                round_.judge(session, plan)
            del round_  # so that two rounds' data are never held at once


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
        buffer.to_bytes(array).view(f"u{buffer.dtype.size}")
        for array in (before, session.read(buffer.name))
    )
    places = np.flatnonzero(old != new)
    if not places.size:
        return ""
    first = [int(i) for i in np.unravel_index(places[0], buffer.shape)]
    return f"in {places.size} element(s), first at {first}"
