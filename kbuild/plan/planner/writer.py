"""Write steps, working out at once whatever is known at compile time."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Mapping

from kbuild.base.errors import KbuildError, Location, RecipeError
from kbuild.base.terms import Formula, Term, all_of, call, is_known, node_of
from kbuild.plan.planner.steps import Assign, Check, Refusal, Step, When, as_expr
from kbuild.recipe.expr import Expr, Kind, Value, evaluate, infer, kind_of
from kbuild.recipe.expr.evaluate import NOT_AN_INTEGER, TOO_SMALL, integer_hint

_TEMPORARY = "%"  # starts the name of each variable that is the planner's own


def is_temporary(name: str) -> bool:
    return name.startswith(_TEMPORARY)


class StepWriter:
    def __init__(
        self, constants: Mapping[str, Value], kinds: Mapping[str, Kind], where: Location
    ) -> None:
        """`kinds` has each variable that has a value before these steps. `where` is the recipe."""
        self.constants = constants
        self.kinds = dict(kinds)
        self.steps: list[Step] = []
        self._where = where

    def continued(self) -> StepWriter:
        """Return a writer for steps that run after these."""
        return StepWriter(self.constants, self.kinds, self._where)

    def kind(self, node: ast.expr) -> Kind:
        return infer(node, lambda name: self.kinds.get(name) or kind_of(self.constants[name]))

    def lookup(self, name: str) -> Formula:
        return self.constants[name] if name in self.constants else Term.variable(name)

    def assign(self, name: str, expr: Expr) -> Term:
        self.kinds[name] = self.kind(expr.tree)
        self.steps.append(Assign(name, expr))
        return Term.variable(name)

    def _assign_temporary(self, expr: Expr) -> Term:
        return self.assign(f"{_TEMPORARY}{len(self.kinds)}", expr)

    def value(self, expr: Expr) -> Formula:
        """Return the value of a recipe's expression, as a constant or a variable."""
        if isinstance(expr.tree, ast.Name):
            return self.lookup(expr.tree.id)
        if expr.names <= self.constants.keys():
            # One that cannot be evaluated becomes a step, and fails only if a case reaches it.
            with contextlib.suppress(RecipeError):
                return evaluate(expr, self.constants.__getitem__)
        return self._assign_temporary(expr)

    def store(self, formula: Formula, where: Location | None = None) -> Formula:
        """Return `formula` as a constant or a variable, so that it is computed only once."""
        if is_known(formula) or isinstance(formula.node, ast.Name):
            return formula
        return self._assign_temporary(as_expr(formula.node, where or self._where))

    def flag(self, expr: Expr | None, default: bool) -> Formula:
        """Return whether an optional expression holds."""
        if expr is None:
            return default
        value = self.value(expr)
        if not is_known(value) and self.kind(value.node) == "bool":
            return value
        return self.store(all_of(value))

    def integer(self, expr: Expr, what: str, least: int = 0) -> Formula:
        """Return the value of `expr`, checked to be an integer of at least `least`."""
        value = self.value(expr)
        if is_known(value):
            if isinstance(value, int) and value >= least:
                return int(value)
            # It will be refused. As a variable, it cannot upset the steps that are written next.
            value = self._assign_temporary(as_expr(node_of(value), expr.where))
        if self.kind(value.node) != "int":
            is_integer = call("is_integer", value)
            hint = integer_hint(expr)
            self.check(is_integer, NOT_AN_INTEGER, expr.where, hint, what=what, value=value)
            value = self.store(call("as_integer", value))
        self.check(value >= least, TOO_SMALL, expr.where, what=what, least=least, value=value)
        return value

    def check(
        self,
        test: Formula,
        message: str,
        where: Location,
        hint: str = "",
        error_type: type[KbuildError] = RecipeError,
        **values: Formula,
    ) -> None:
        """Refuse the case unless `test` holds. `message` and `hint` are formats over `values`."""
        self.check_with(test, Refusal(message, where, values, hint, error_type))

    def check_with(self, test: Formula, refusal: Refusal) -> None:
        if not is_known(test) or not test:
            self.steps.append(Check(as_expr(node_of(test), refusal.where), refusal))

    @contextlib.contextmanager
    def when(self, test: Formula) -> Iterator[None]:
        """The steps that are written within this run only if `test`, a stored value, holds."""
        outer = self.steps
        inner: list[Step] = []
        self.steps = inner
        try:
            yield
        finally:
            self.steps = outer
        if not is_known(test):
            if inner:
                outer.append(When(test.node.id, inner))
        elif test:
            outer.extend(inner)
