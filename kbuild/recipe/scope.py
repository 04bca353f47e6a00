"""The values of a recipe's names, with each `let` computed when it is first needed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.recipe.cases import show
from kbuild.recipe.expr import Expr, Kind, Value, evaluate, evaluate_int, infer, kind_of, parse
from kbuild.recipe.model import Arg, Condition, Recipe, Word
from kbuild.recipe.names import let_order, with_dependencies
from kbuild.runtime.dtypes import DTYPES, DType, dtype_name

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")  # an expression in a message


class Unmet(RecipeError):
    """A `require` does not hold."""

    test: Expr

    def names(self, recipe: Recipe) -> set[str]:
        """Return every name that the condition depends on, through any `let`."""
        return with_dependencies(self.test.names, recipe.lets, let_order(recipe))


def message_parts(message: str, where: Location) -> list[str | Expr]:
    """Split a message into its plain text and its `{expression}`s."""
    return [
        parse(piece, where, verbatim=False) if position % 2 else piece
        for position, piece in enumerate(_PLACEHOLDER.split(message))
    ]


def unmet_message(condition: Condition, known: Iterable[str], where: Location) -> list[str | Expr]:
    """Return the parts of the message for a `require` that fails. It shows the `known` names."""
    if condition.message:
        return message_parts(condition.message, where)
    shown = " ".join(f"{name}={{{name}}}" for name in sorted(known))
    return [f"`{condition.test}` does not hold for ", *message_parts(shown, where)]


def runtime_error(name: str, use: str, where: Location | None) -> RecipeError:
    """Return the error for a run-time value in a place that needs a compile-time one."""
    return RecipeError(
        f"`{name}` is a run-time value, so it cannot be used {use}",
        where,
        "one artifact serves every shape: pass it as a kernel argument, or make it a variant",
    )


class Scope:
    def __init__(self, recipe: Recipe, given: Mapping[str, Value]) -> None:
        self.recipe = recipe
        self.values = dict(given)
        self._kinds: dict[str, Kind] = {}

    def constant_names(self) -> set[str]:
        """Return the names that have a value, and the lets that can be computed from those."""
        constant = set(self.values)
        for name in let_order(self.recipe):
            if self.recipe.lets[name].names <= constant and name not in self.recipe.runtime_lets:
                constant.add(name)
        return constant

    def compile_time(self) -> Scope:
        """Check the conditions and compute the lets that need no run-time value. Return `self`."""
        constant = self.constant_names()
        for condition in self.recipe.require:
            if condition.test.names <= constant:
                self.check(condition)
        for name in self.recipe.lets:
            if name in constant:
                self.lookup(name)
        return self

    def lookup(self, name: str) -> Value:
        if name not in self.values:
            self.values[name] = self.value(self.recipe.lets[name])
        return self.values[name]

    def knows(self, expr: Expr) -> bool:
        return expr.names <= self.values.keys()

    def need_known(self, expr: Expr, use: str) -> None:
        if not self.knows(expr):
            raise runtime_error(min(expr.names - self.values.keys()), use, expr.where)

    def value(self, expr: Expr) -> Value:
        try:
            return evaluate(expr, self.lookup)
        except RecursionError:
            hint = "write each `let` below those that it uses"
            raise RecipeError(
                "this value rests on too long a chain of others", expr.where, hint
            ) from None

    def integer(self, expr: Expr, what: str, least: int = 0) -> int:
        return evaluate_int(expr, self.lookup, what, least)

    def check(self, condition: Condition) -> None:
        test = condition.test
        if self.value(test):
            return
        parts = unmet_message(condition, test.names & self.values.keys(), self.recipe.where)
        error = Unmet(self._join(parts), test.where)
        error.test = test
        raise error

    def fill(self, message: str) -> str:
        """Return `message` with each `{expression}` replaced by its value."""
        return self._join(message_parts(message, self.recipe.where))

    def _join(self, parts: Iterable[str | Expr]) -> str:
        return "".join(part if isinstance(part, str) else show(self.value(part)) for part in parts)

    def dtype(self, arg: Arg) -> DType:
        return self.resolve_dtype(arg.dtype)

    def resolve_dtype(self, word: Word) -> DType:
        """Return the dtype that `word` spells, or that is the value of the name `word`."""
        spelled = word.text
        if spelled in self.recipe.lets and spelled not in self.values:
            raise RecipeError(f"the dtype `{spelled}` depends on a run-time value", word.where)
        value = self.values.get(spelled, spelled)
        if isinstance(value, str):
            value = dtype_name(value)
        if value not in DTYPES:
            message = f"`{spelled}` is {value!r}, which is not a dtype"
            raise RecipeError(message, word.where, suggest(str(value), DTYPES))
        return DTYPES[str(value)]

    def kind(self, expr: Expr) -> Kind:
        return infer(expr.tree, self.kind_of_name)

    def _infer_let(self, name: str) -> None:
        """Infer a let's kind without recursion: a chain of lets can exceed Python's stack."""
        pending = [name]

        def known(used: str) -> Kind:
            if used in self.recipe.lets and used not in self.values and used not in self._kinds:
                raise KeyError(used)
            return self.kind_of_name(used)

        while pending:
            try:
                self._kinds[pending[-1]] = infer(self.recipe.lets[pending[-1]].tree, known)
                pending.pop()
            except KeyError as missing:
                pending.append(missing.args[0])

    def kind_of_name(self, name: str) -> Kind:
        if name in self.values:
            return kind_of(self.values[name])
        if name in self.recipe.lets:
            if name not in self._kinds:
                self._infer_let(name)
            return self._kinds[name]
        if name.endswith(".given"):
            return "bool"
        scalar = self.recipe.scalars.get(name)
        return self.dtype(scalar).kind if scalar else "int"
