"""A shorthand for the expressions and messages that a schedule generates."""

from __future__ import annotations

from collections.abc import Iterable

from kbuild.base.errors import Location
from kbuild.recipe.expr import Expr, parse
from kbuild.recipe.model import Condition


class Shorthand:
    """Reads `$name` as the let `KEY.name`, where KEY is the name of the schedule's table."""

    def __init__(self, key: str) -> None:
        self._prefix = f"{key}."

    def expand(self, text: str) -> str:
        return text.replace("$", self._prefix)

    def expr(self, text: str, where: Location) -> Expr:
        """Parse generated text. An error in its value is reported at `where`."""
        return parse(self.expand(text), where, verbatim=False)

    def condition(self, test: str, where: Location, message: str) -> Condition:
        return Condition(self.expr(test, where), self.expand(message))


def product(terms: Iterable[str]) -> str:
    return " * ".join(terms) or "1"
