"""Outputs that have no reference: which they are, and what `verify` says about them."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.base.errors import CannotRun, listed
from kbuild.device.program import Program
from kbuild.measure.verify.data import source_of
from kbuild.measure.verify.forward import forward_configs
from kbuild.measure.verify.gradient import derived_outputs, outputs_needed
from kbuild.measure.verify.reference_recipe import names_recipe
from kbuild.measure.verify.repeatability import must_repeat
from kbuild.plan.plan import Buffer, Plan
from kbuild.recipe.model import Arg


def missing_references(plan: Plan) -> dict[str, CannotRun]:
    """Return, for each output that has nothing to be compared with, the error that says so."""
    recipe = plan.config.recipe
    missing = {}
    derived: list[Buffer] = []
    for config in forward_configs(plan.config)[:1]:
        forward = config.recipe
        derived = derived_outputs(plan, forward)
        for arg in reversed(outputs_needed(plan, forward)):
            if arg.name not in forward.reference:
                error = _no_reference(arg, f"to check `{recipe.name}` against")
            elif names_recipe(forward.reference[arg.name]):
                error = CannotRun(
                    f"the reference of `{arg.name}` is a kernel, which cannot be differentiated",
                    forward.reference[arg.name].where,
                    f"give `{recipe.name}` a `reference` of its own",
                )
            else:
                continue
            missing.update({output.name: error for output in derived})
    for output in plan.outputs:
        if output not in derived and output.name not in recipe.reference:
            missing[output.name] = _no_reference(output.arg, "to be checked against")
    return missing


def _no_reference(output: Arg, purpose: str) -> CannotRun:
    hint = f'add reference = {{ {output.name} = "<a NumPy expression>" }}'
    return CannotRun(f"`{output.name}` has no reference {purpose}", output.where, hint)


def with_what_was_checked(
    why: CannotRun, uncompared: Sequence[str], program: Program, device_kind: str
) -> CannotRun:
    """Add to `why` what a run that found nothing has checked, and what it has not."""
    checked = ["unwritten outputs", "changed inputs"]
    not_checked = [f"the values of {listed(uncompared)}"]
    if device_kind == "cpu":
        checked[:0] = ["bounds", "races", "barriers", "undefined values"]
    else:
        checked.insert(0, "writes out of bounds")
        not_checked.append("races, barriers and stray reads, without --device cpu or --sanitize")
    if must_repeat(program):
        checked.append("repeatability")
    else:
        not_checked.append("repeatability, since the results may depend on the threads' order")
    if compared := [each.name for each in program.plan.outputs if each.name not in uncompared]:
        checked.append(f"the values of {listed(compared)}")
    lines = [
        why.message,
        f"checked: {', '.join(checked)}",
        f"not checked: {'; '.join(not_checked)}",
    ]
    return type(why)("\n".join(lines), why.where, why.hint)


def index_hint(plan: Plan) -> str:
    """With no reference to refuse them, random integers reach a kernel that expects indices."""
    names = [b.name for b in plan.inputs if b.dtype.kind == "int" and not source_of(b, "")]
    if not names:
        return ""
    return (
        f"the integers in {listed(names)} are random. If they are indices or counts, state their"
        f' range, as in data = {{ {names[0]} = "rng.integers(8, size=shape)" }}'
    )
