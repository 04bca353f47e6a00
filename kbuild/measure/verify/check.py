"""Verify one program on one device."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator

import numpy as np

from kbuild.base.errors import CannotRun, CheckFailed
from kbuild.device.program import Program
from kbuild.device.protocol import Array, Device, Session, as_bytes
from kbuild.measure.verify.compare import compare
from kbuild.measure.verify.data import make_inputs, source_of
from kbuild.measure.verify.reference import Reference
from kbuild.plan.plan import Buffer, Plan

# Each round's data, for inputs whose case names none, and its poison byte. As floats the poisons
# are NaN, a huge number and a hugely negative one, so a stray read spoils a sum, a max or a min.
ROUNDS = (("normal", 0xFF), ("ints", 0x7B), ("negative", 0xFB))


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
        self.index, self._count = index, count
        self._default, self._poison = ROUNDS[index]
        self.inputs = make_inputs(plan, index, self._default)
        self._references = [Reference(plan, each, self.inputs, is_reused) for each in plan.outputs]
        self._wanted = [reference.evaluate() for reference in self._references]

    def poison(self, session: Session, plan: Plan) -> None:
        stale = [b for b in plan.outputs if not b.arg.is_input]
        stale += [b for b in plan.scratch if self.index == 0 and b.arg.clear != "clean"]
        session.poison([buffer.name for buffer in stale], self._poison)

    def judge(self, session: Session, plan: Plan, settled: Container[str] = ()) -> None:
        """Raises CheckFailed unless each buffer is right, or is known to be."""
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
        """Adds to a failure which round it was."""
        try:
            yield
        except CheckFailed as failure:
            data = ", ".join(f"{b.name}: {source_of(b, self._default)}" for b in plan.inputs)
            context = f"on launch {self.index + 1} of {self._count}"
            context += f", with the data {data}" if data else ""
            message = f"{failure.message}\n{context}"
            raise type(failure)(message, failure.where, failure.hint) from None


def check(device: Device, program: Program, time_limit: float, rounds: int = len(ROUNDS)) -> None:
    """Raises CheckFailed unless every round is right. Later ones get the scratch that was left."""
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
        zeros = np.zeros(buffer.shape, buffer.dtype.numpy) if buffer.arg.clear == "clean" else None
        if zeros is not None and (where := _changed(buffer, session, zeros)):
            found.append(f"the kernel left the `clean` scratch `{buffer.name}` non-zero {where}")
    return found


def _changed(buffer: Buffer, session: Session, before: Array) -> str:
    old, new = (
        as_bytes(array, buffer.dtype.numpy, buffer.shape).view(f"u{buffer.dtype.size}")
        for array in (before, session.read(buffer.name))
    )
    places = np.flatnonzero(old != new)
    if not places.size:
        return ""
    first = [int(i) for i in np.unravel_index(places[0], buffer.shape)]
    return f"in {places.size} element(s), first at {first}"
