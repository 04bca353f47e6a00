"""Verify one program on one device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbuild.base.errors import CannotRun, RecipeError
from kbuild.device.observations import Observations
from kbuild.device.program import Program
from kbuild.device.protocol import Array, Device, KernelFailed
from kbuild.measure.verify.arithmetic import Arithmetic
from kbuild.measure.verify.data import USUAL_DATA, make_inputs
from kbuild.measure.verify.forward import forward_plans
from kbuild.measure.verify.gradient import backward_inputs
from kbuild.measure.verify.judge import Judge
from kbuild.measure.verify.reference_program import references_of, unavailable_references
from kbuild.measure.verify.round import Round, RoundKind
from kbuild.measure.verify.unreferenced import missing_references, with_what_was_checked
from kbuild.measure.verify.wide import kinds_for
from kbuild.plan.plan import Buffer, Plan

# As floats, the poisons are NaN, a huge number and a hugely negative one. So a stray read spoils a
# sum, a maximum or a minimum.
ROUNDS = (RoundKind(USUAL_DATA, 0xFF), RoundKind("ints", 0x7B), RoundKind("negative", 0xFB))


@dataclass(frozen=True)
class CheckReport:
    observations: Observations
    uncompared: CannotRun | None = None  # why some outputs' values were not compared


def first_inputs(plan: Plan) -> dict[str, Array]:
    """Return the inputs of the first round, which are also what gets timed, counted and traced."""
    if forwards := forward_plans(plan):
        return backward_inputs(plan, forwards[0], 0, USUAL_DATA)[0]
    return make_inputs(plan, 0, USUAL_DATA)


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


def check(
    device: Device,
    program: Program,
    time_limit: float,
    rounds: int = len(ROUNDS),
    dump: Path | None = None,
    has_wide_data: bool = True,
    needs_reference: bool = True,
) -> CheckReport:
    """Raise KernelFailed unless the program gives the right results in every round.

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
            if round_.wide and missing:
                break  # Only a reference can show that such values are outside the kernel's domain.
            expected = round_.expected
            expected.uncompared.update(unavailable_references(program))
            expected.add_reference_kernels(plan, references_of(program), device, time_limit)
            judge = Judge(round_, session, program, time_limit)
            try:
                if round_.wide:
                    expected.run_reference_kernels()
                    if expected.uncompared:  # The reference refuses such values.
                        continue
                with round_.explained(plan):
                    round_.run(session, plan, time_limit)
                    judge.require_right()
            except KernelFailed as failure:
                failure.observations = session.observations()
                if dump:
                    round_.save(dump, judge.got)
                raise
            if needs_reference:
                expected.require_values()
            missing = {**expected.uncompared, **missing}
            if dump and number == 0:
                round_.save(dump, judge.got)
            del round_, expected, judge  # so that two rounds' data are never held at once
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
    round_ = Round(plan, forward, ROUNDS[0]._replace(data=data), 0, 1, given=given)
    round_.expected.add_reference_kernels(plan, references_of(program), device, time_limit)
    round_.expected.require_values()
    if blind := round_.expected.blind_outputs(plan):
        raise _nothing_compared(forward or plan, plan.buffers[min(blind)])
    with device.open(program) as session, round_.explained(plan):
        round_.run(session, plan, time_limit)
        Judge(round_, session, program, time_limit).require_right()
    return round_.inputs


def _rounds(program: Program, count: int, has_wide_data: bool) -> Iterator[Round]:
    plan = program.plan
    forwards: Sequence[Plan | None] = forward_plans(plan)
    first, *others = forwards or [None]
    blind = {output.name for output in plan.outputs}
    for index in range(count):
        round_ = Round(plan, first, ROUNDS[index], index, count)
        yield round_
        blind &= round_.expected.blind_outputs(plan) if blind else blind
        del round_
    if count < len(ROUNDS):
        return
    if blind:
        raise _nothing_compared(first or plan, plan.buffers[min(blind)])
    for forward in others:  # A full check follows each other call of the forward once.
        yield Round(plan, forward, ROUNDS[0], 0, 1)
    if first or not has_wide_data:
        return
    kinds = kinds_for(plan, Arithmetic(plan, program.built.artifact.ptx))
    for index, wide in enumerate(kinds, count):
        kind = RoundKind(USUAL_DATA, ROUNDS[index % len(ROUNDS)].poison)
        # The reference, or data that the case computes, may refuse such values.
        with contextlib.suppress(RecipeError, MemoryError):
            yield Round(plan, None, kind, index, count, wide=wide)


def _nothing_compared(source: Plan, output: Buffer) -> RecipeError:
    names = [buffer.name for buffer in source.inputs if buffer.dtype.kind == "float"]
    data = ", ".join(f'{name} = "positive"' for name in names)
    return RecipeError(
        f"every wanted value of `{output.name}` is NaN or infinite, so nothing could be compared",
        output.arg.where,
        f"give the inputs data on which the reference is finite, such as data = {{ {data} }}",
    )
