"""The three kinds of step, and how to carry them out."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.base.errors import KbuildError, Location, RecipeError
from kbuild.base.terms import Formula, Term
from kbuild.recipe.expr import Expr, Value, evaluate


class Refusal(NamedTuple):
    """What a failed check says. `message` and `hint` are format strings over `values`."""

    message: str
    where: Location
    values: Mapping[str, Formula]  # a value may also be a tuple or a list of formulas
    hint: str = ""
    error_type: type[KbuildError] = RecipeError

    def error(self, variables: Mapping[str, Value]) -> KbuildError:
        def shown(value: Formula) -> object:
            if type(value) in (tuple, list):
                return type(value)(map(shown, value))
            return value_of(value, variables, self.where)

        values = {name: shown(value) for name, value in self.values.items()}
        hint = self.hint.format_map(values)
        return self.error_type(self.message.format_map(values), self.where, hint)


class Assign(NamedTuple):
    name: str
    expr: Expr


class Check(NamedTuple):
    """Refuses the case unless `test` holds."""

    test: Expr
    refusal: Refusal


class When(NamedTuple):
    """Carries out `steps` only if the variable `test` is true."""

    test: str
    steps: Sequence[Step]


Step = Assign | Check | When


def assignments(steps: Sequence[Step]) -> Iterator[Assign]:
    """Yield each assignment in order, those under a `When` included."""
    for step in steps:
        if isinstance(step, Assign):
            yield step
        elif isinstance(step, When):
            yield from assignments(step.steps)


def as_expr(node: ast.expr, where: Location, names: frozenset[str] = frozenset()) -> Expr:
    """Return a formula of the planner's own as an expression, whose errors point at `where`."""
    return Expr("", node, names, where, verbatim=False)


def value_of(formula: Formula, variables: Mapping[str, Value], where: Location) -> Formula:
    if not isinstance(formula, Term):
        return formula
    if isinstance(formula.node, ast.Name):
        return variables[formula.node.id]
    return evaluate(as_expr(formula.node, where), variables.__getitem__)


def run(steps: Sequence[Step], variables: dict[str, Value]) -> None:
    """Add to `variables` all that the steps assign. Raise the refusal of a check that fails."""
    lookup = variables.__getitem__
    for step in steps:
        if isinstance(step, Assign):
            variables[step.name] = evaluate(step.expr, lookup)
        elif isinstance(step, When):
            if variables[step.test]:
                run(step.steps, variables)
        elif not evaluate(step.test, lookup):
            raise step.refusal.error(variables)
