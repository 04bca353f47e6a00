"""Verify one program on one device."""

from __future__ import annotations

import numpy as np

from kbuild.device.base import Array, Device, Session, as_bytes
from kbuild.device.program import Program
from kbuild.errors import CannotRun, CheckFailed
from kbuild.plan import Buffer, Plan
from kbuild.verify.compare import compare
from kbuild.verify.data import make_inputs, source_of
from kbuild.verify.reference import Reference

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


def check(device: Device, program: Program, time_limit: float, rounds: int = len(ROUNDS)) -> None:
    """Raises CheckFailed unless every round is right. Later ones get the scratch that was left."""
    plan = program.plan
    require_reference(plan)
    with device.open(program) as session:
        for round_, (default, poison) in enumerate(ROUNDS[:rounds]):
            inputs = make_inputs(plan, round_, default)
            references = [Reference(plan, output, inputs) for output in plan.outputs]
            wanted = [reference.evaluate() for reference in references]
            stale = [b for b in plan.outputs if not b.arg.is_input]
            stale += [b for b in plan.scratch if round_ == 0 and b.arg.clear != "clean"]
            session.poison([buffer.name for buffer in stale], poison)
            for name, array in inputs.items():
                session.write(name, array)
            try:
                session.run(time_limit)
                problems = [
                    compare(session.read(reference.output.name), want, reference, poison)
                    for reference, want in zip(references, wanted, strict=True)
                ]
                if problems := list(filter(None, problems + _side_effects(plan, session, inputs))):
                    raise CheckFailed("\n".join(problems))
            except CheckFailed as failure:
                data = ", ".join(f"{b.name}: {source_of(b, default)}" for b in plan.inputs)
                context = f"on launch {round_ + 1} of {rounds}" + (
                    f", with the data {data}" if data else ""
                )
                raise type(failure)(
                    f"{failure.message}\n{context}", failure.where, failure.hint
                ) from None


def _side_effects(plan: Plan, session: Session, inputs: dict[str, Array]) -> list[str]:
    found = []
    for buffer in plan.inputs:
        if not buffer.arg.is_output and (where := _changed(buffer, session, inputs[buffer.name])):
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
