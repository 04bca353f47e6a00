"""Arithmetic on the host's numbers, some of which are not known until a call."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce

from kbuild.base.errors import KbuildError, Location
from kbuild.recipe import expr


@dataclass(eq=False)
class Symbol:
    """A variable of the host, a macro, or a size of a tensor."""

    name: str
    definition: Term | None = None
    is_unknown: bool = False  # whether the host computes it in a way that could not be followed
    type: str = ""  # in C++, if it is a variable
    is_flag: bool = False
    is_stride: bool = False
    is_checked: bool = False  # whether its definition comes from an assertion
    assumption: Term | None = None  # a condition without which the definition does not hold
    recipe_name: str = ""  # once the draft has a value that stands for it

    @cached_property
    def weight(self) -> int:
        return 1 if self.definition is None else weight(self.definition)


@dataclass(frozen=True)
class Operation:
    operator: str  # as a recipe spells it: an operator, a function's name, or "if"
    operands: tuple[Term, ...]


Term = int | float | Symbol | Operation
_OPPOSITES = {"<": ">=", ">=": "<", ">": "<=", "<=": ">", "==": "!=", "!=": "=="}
TERMS = (int, float, Symbol, Operation)


@lru_cache(maxsize=4096)
def parsed(text: str) -> expr.Expr:
    return expr.parse(text, Location(None, text))


def weight(term: Term) -> int:
    """Return how many parts a term has once it is written out."""
    if isinstance(term, Operation):
        return 1 + sum(map(weight, term.operands))
    return term.weight if isinstance(term, Symbol) else 1


def apply(operator: str, *operands: Term) -> Term:
    """Return the operation, in a simpler form if there is one."""
    whole = Operation(operator, operands)
    if all(isinstance(each, int | float) for each in operands):
        with contextlib.suppress(KbuildError):
            value = expr.evaluate(parsed(spell(whole)), lambda name: 0)
            return whole if isinstance(value, str) else value
    first, last = operands[0], operands[-1]
    if operator == "if" and isinstance(first, int):
        return operands[1] if first else last
    if operator == "if" and operands[1] is True and last is False:
        return first
    if operator == "if" and operands[1] == last:
        return last
    if (operator, last) in (("*", 1), ("//", 1), ("cdiv", 1), ("+", 0), ("-", 0)):
        return first
    if (operator, first) in (("*", 1), ("+", 0)):
        return last
    if operator == "not" and isinstance(first, Operation) and first.operator in _OPPOSITES:
        return Operation(_OPPOSITES[first.operator], first.operands)
    if operator == "not" and isinstance(first, Operation) and first.operator == "not":
        return first.operands[0]
    if (operator, last) == ("+", 1) and isinstance(first, Operation) and first.operator == "//":
        dividend, divisor = first.operands  # `(n - 1) / d + 1` rounds up.
        if isinstance(dividend, Operation) and dividend == Operation(
            "-", (dividend.operands[0], 1)
        ):
            return apply("cdiv", dividend.operands[0], divisor)
    if operator == "//":
        return _quotient(first, last)
    return whole


def _quotient(dividend: Term, divisor: Term) -> Term:
    remaining = factors(dividend)
    with contextlib.suppress(ValueError):
        for factor in factors(divisor):
            remaining.remove(factor)
        return product(remaining)
    added = _summands(dividend, 1)
    constant = sum(sign * term for sign, term in added if isinstance(term, int))
    others = [(sign, term) for sign, term in added if not isinstance(term, int)]
    if constant == -1 and (1, divisor) in others:
        others.remove((1, divisor))
    elif not isinstance(divisor, int) or constant != divisor - 1:
        return Operation("//", (dividend, divisor))
    total: Term = 0
    for sign, term in others:
        total = apply("+" if sign > 0 else "-", total, term)
    return apply("cdiv", total, divisor)


def _summands(term: Term, sign: int) -> list[tuple[int, Term]]:
    if isinstance(term, Operation) and term.operator in ("+", "-"):
        left, right = term.operands
        return _summands(left, sign) + _summands(right, sign if term.operator == "+" else -sign)
    return [(sign, term)]


def factors(term: Term) -> list[Term]:
    if isinstance(term, Operation) and term.operator == "*":
        return [factor for operand in term.operands for factor in factors(operand)]
    return [term]


def factors_of_text(text: str) -> list[str]:
    """Return `a` and `b // 2` for the expression `a * (b // 2)`."""
    node = ast.parse(text, mode="eval").body
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return [*factors_of_text(ast.unparse(node.left)), *factors_of_text(ast.unparse(node.right))]
    return [text]


def rounded_up_in(text: str) -> list[str]:
    """Return the `n * m` of each `cdiv(n * m, 256)` in an expression."""
    calls = (each for each in ast.walk(ast.parse(text, mode="eval")) if isinstance(each, ast.Call))
    return [ast.unparse(each.args[0]) for each in calls if ast.unparse(each.func) == "cdiv"]


def product(terms: Iterable[Term]) -> Term:
    one: Term = 1
    return reduce(lambda left, right: apply("*", left, right), terms, one)


def expand(term: Term) -> Term:
    """Write out the definition of each symbol that has no name in the recipe."""
    if isinstance(term, Symbol) and not term.recipe_name and term.definition is not None:
        return expand(term.definition)
    if isinstance(term, Operation):
        return apply(term.operator, *map(expand, term.operands))
    return term


def value_of(term: Term) -> Term:
    """Write out every definition, which leaves a number if the file fixes the term's value."""
    if isinstance(term, Symbol) and term.definition is not None:
        return value_of(term.definition)
    if isinstance(term, Operation):
        return apply(term.operator, *map(value_of, term.operands))
    return term


def symbols_on_the_way(term: Term) -> list[Symbol]:
    """Return each symbol that `expand` would write out, after those that its definition uses."""
    found: dict[Symbol, None] = {}

    def visit(term: Term) -> None:
        for each in parts(term):
            if isinstance(each, Symbol) and not each.recipe_name and each not in found:
                if each.definition is not None:
                    visit(each.definition)
                found[each] = None

    visit(term)
    return [each for each in found if each.definition is not None]


def operators_in(term: Term) -> set[str]:
    return {each.operator for each in parts(term) if isinstance(each, Operation)}


def last_alias(term: Term) -> Symbol | None:
    """Follow `a = b` to the symbol that is defined in another way, or not at all."""
    while isinstance(term, Symbol) and isinstance(term.definition, Symbol) and not term.recipe_name:
        term = term.definition
    return term if isinstance(term, Symbol) else None


def parts(term: Term) -> Iterator[Term]:
    yield term
    if isinstance(term, Operation):
        for operand in term.operands:
            yield from parts(operand)


def symbols_in(term: Term) -> list[Symbol]:
    return [each for each in parts(expand(term)) if isinstance(each, Symbol)]


def is_followed(term: Term) -> bool:
    """Return whether every part of a term could be followed through the host's code."""
    return not any(each.is_unknown and not each.recipe_name for each in symbols_in(term))


def spell(term: Term) -> str:
    """Return an expanded term as a recipe's expression."""
    return ast.unparse(ast.parse(_in_parentheses(term), mode="eval"))


def _in_parentheses(term: Term) -> str:
    if isinstance(term, Symbol):
        return term.recipe_name
    if not isinstance(term, Operation):
        return f"({str(term).lower()})"
    operands = [_in_parentheses(each) for each in term.operands]
    if term.operator == "if":
        return f"({operands[1]} if {operands[0]} else {operands[2]})"
    if term.operator == "not":
        return f"(not {operands[0]})"
    if term.operator.isidentifier() and term.operator not in ("and", "or"):
        return f"{term.operator}({', '.join(operands)})"
    return f"({f' {term.operator} '.join(operands)})"
