"""Arithmetic on values that are not known yet.

A Term stands for a value that only a call will give, such as a dimension. Python's operators on a
Term build a larger Term, and on plain numbers they compute as always. So a formula that is written
with operators and with the functions here serves both: it gives a number at once if it can, and
otherwise an expression that the planner evaluates later, or prints as Python or C.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

Formula = Any  # a bool, an int, a float or a str; or a Term that stands for one


def node_of(value: Formula) -> ast.expr:
    return value.node if isinstance(value, Term) else ast.Constant(value)


def _binary(operator: ast.operator, is_reflected: bool = False) -> Callable[[Term, Formula], Term]:
    def apply(self: Term, other: Formula) -> Term:
        if is_reflected:
            return Term(ast.BinOp(node_of(other), operator, self.node))
        return Term(ast.BinOp(self.node, operator, node_of(other)))

    return apply


def _comparison(operator: ast.cmpop) -> Callable[[Formula, Formula], Term]:
    return lambda left, right: Term(ast.Compare(node_of(left), [operator], [node_of(right)]))


class Term:
    __slots__ = ("node",)

    def __init__(self, node: ast.expr) -> None:
        self.node = node

    @classmethod
    def variable(cls, name: str) -> Term:
        return cls(ast.Name(name, ast.Load()))

    def __bool__(self) -> bool:
        raise TypeError("a Term is not known yet: use select, all_of or any_of")

    def __neg__(self) -> Term:
        return Term(ast.UnaryOp(ast.USub(), self.node))

    __add__ = _binary(ast.Add())
    __radd__ = _binary(ast.Add(), is_reflected=True)
    __sub__ = _binary(ast.Sub())
    __mul__ = _binary(ast.Mult())
    __rmul__ = _binary(ast.Mult(), is_reflected=True)
    __truediv__ = _binary(ast.Div())
    __rtruediv__ = _binary(ast.Div(), is_reflected=True)
    __floordiv__ = _binary(ast.FloorDiv())
    __rfloordiv__ = _binary(ast.FloorDiv(), is_reflected=True)
    __mod__ = _binary(ast.Mod())
    __rmod__ = _binary(ast.Mod(), is_reflected=True)
    __lt__ = _comparison(ast.Lt())
    __le__ = _comparison(ast.LtE())
    __gt__ = _comparison(ast.Gt())
    __ge__ = _comparison(ast.GtE())
    __eq__ = _comparison(ast.Eq())  # type: ignore[assignment]
    __ne__ = _comparison(ast.NotEq())  # type: ignore[assignment]


def is_known(*values: Formula) -> bool:
    return not any(isinstance(value, Term) for value in values)


def call(function: str, *arguments: Formula) -> Term:
    """Return the Term for a call of one of the planning functions."""
    return Term(ast.Call(ast.Name(function, ast.Load()), list(map(node_of, arguments)), []))


def minimum(*values: Formula) -> Formula:
    return min(values) if is_known(*values) else call("min", *values)


def maximum(*values: Formula) -> Formula:
    return max(values) if is_known(*values) else call("max", *values)


def product(*factors: Formula) -> Formula:
    result: Formula = 1
    for factor in factors:
        if is_known(result) and result == 1 and isinstance(result, int):
            result = factor
        elif not (is_known(factor) and factor == 1):
            result = result * factor
    return result


def select(test: Formula, if_true: Formula, if_false: Formula) -> Formula:
    """Return `if_true if test else if_false`. Of two Terms, only the chosen one is evaluated."""
    if is_known(test):
        return if_true if test else if_false
    return Term(ast.IfExp(test.node, node_of(if_true), node_of(if_false)))


def negate(test: Formula) -> Formula:
    return not test if is_known(test) else Term(ast.UnaryOp(ast.Not(), test.node))


def all_of(*tests: Formula) -> Formula:
    if not all(test for test in tests if is_known(test)):
        return False
    unknown = [test.node for test in tests if isinstance(test, Term)]
    return Term(ast.BoolOp(ast.And(), unknown)) if unknown else True


def any_of(*tests: Formula) -> Formula:
    if any(test for test in tests if is_known(test)):
        return True
    unknown = [test.node for test in tests if isinstance(test, Term)]
    return Term(ast.BoolOp(ast.Or(), unknown)) if unknown else False
