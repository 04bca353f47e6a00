"""Recognise a kernel that is written for sizes up to a limit which its recipe does not state."""

from __future__ import annotations

from collections.abc import Iterator

from kbuild.build.ptx.call_graph import reachable
from kbuild.build.ptx.parser import parse_ptx
from kbuild.build.ptx.syntax import Function, Label, names_in
from kbuild.device.program import Program
from kbuild.measure.verify.branch_hints import Slicer
from kbuild.measure.verify.conditions import Conditions
from kbuild.plan.artifact import Place
from kbuild.recipe.model import Recipe


def largest_listed(recipe: Recipe, name: str) -> int:
    """Return the largest value of a dimension or an integer scalar in `cases` and `bench`."""
    values = (case.get(name) for case in (*recipe.cases, *recipe.bench))
    return max((value for value in values if isinstance(value, int)), default=0)


def unlisted_sizes(program: Program) -> dict[str, int]:
    """Return each dimension that is larger here than in any of `cases` and `bench`."""
    plan = program.plan
    recipe = plan.config.recipe
    sizes = {name: int(plan.values[name]) for name in recipe.dimensions}
    return {name: size for name, size in sizes.items() if size > largest_listed(recipe, name) > 0}


def sizes_beyond_design(program: Program) -> dict[str, int]:
    """Return the unlisted sizes with which nothing grows: no launch, and no loop in a kernel.

    Such a kernel has a limit by design, as one block with a thread for each element has.
    """
    unlisted = unlisted_sizes(program)
    if not unlisted:
        return {}
    plan = program.plan
    recipe = plan.config.recipe
    exprs = [condition.test for condition in recipe.require]
    module = parse_ptx(program.built.artifact.ptx)
    for planned, launch in zip(plan.launches, program.launches, strict=True):
        exprs += planned.spec.expressions()
        kernel, *used = reachable(module, [launch.function.symbol])
        if any(any(_loops(module.functions[n])) for n in used if n in module.functions):
            return {}  # A function that is not inlined may be passed anything.
        slicer = Slicer(module.functions[kernel])
        for place in set(_loops(module.functions[kernel])):
            exprs += slicer.hints(place).arguments(recipe, planned.spec)
    conditions = Conditions(plan.config)
    growing = {name for expr in exprs for name in conditions.inputs_of(expr.tree)}
    return {name: size for name, size in unlisted.items() if name not in growing}


def _loops(function: Function) -> Iterator[Place]:
    """Yield the place of each guarded instruction in a loop, since any of them may end it."""
    body = function.body or []
    labels: dict[str, int] = {}
    for index, statement in enumerate(body):
        if isinstance(statement, Label):
            labels[statement.name] = index
        elif statement.opcode.startswith("bra") and statement.operands:
            start = labels.get(names_in(statement.operands[0])[0], index + 1)
            for inner in body[start : index + 1]:
                if not isinstance(inner, Label) and inner.guard:
                    yield inner.place
