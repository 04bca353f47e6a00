"""A recipe's [formulas] as functions of NumPy arrays, which its references and data may call."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from kbuild.base.errors import RecipeError
from kbuild.recipe.expr import Expr
from kbuild.recipe.expr.evaluate import OPERATORS
from kbuild.recipe.model import Recipe

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    **OPERATORS,
    # Those of planning take only single numbers, or refuse a divisor of 0.
    ast.Not: np.logical_not,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.LShift: np.left_shift,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": lambda *values: reduce(np.minimum, values),
    "max": lambda *values: reduce(np.maximum, values),
    "clamp": lambda value, low, high: np.maximum(low, np.minimum(value, high)),
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "erf": np.vectorize(math.erf, otypes=[float]),
}


def formula_functions(recipe: Recipe, values: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """Each takes its variables as keywords. Its other names are among the plan's `values`."""
    return {name: partial(_call, name, expr, values) for name, expr in recipe.formulas.items()}


def _call(name: str, expr: Expr, values: Mapping[str, Any], /, **variables: Any) -> Any:
    known = {**values, **variables}
    if missing := expr.names - known.keys():
        hint = f"pass it as a keyword: {name}({min(missing)}=...)"
        raise RecipeError(f"the formula `{name}` needs `{min(missing)}`", expr.where, hint)
    return _value(expr.tree, known)


def _value(node: ast.expr, known: Mapping[str, Any]) -> Any:
    def of(operand: ast.expr) -> Any:
        return _value(operand, known)

    def number(operand: ast.expr) -> Any:
        value = of(operand)  # NumPy would add two truth values as `or` does.
        return value * 1 if getattr(value, "dtype", None) == np.bool_ else value

    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return known[name]
        case ast.BinOp():
            return _OPERATORS[type(node.op)](number(node.left), number(node.right))
        case ast.UnaryOp():
            return _OPERATORS[type(node.op)](number(node.operand))
        case ast.BoolOp():
            join = np.logical_and if isinstance(node.op, ast.And) else np.logical_or
            return reduce(join, map(of, node.values))
        case ast.IfExp():
            return np.where(of(node.test), of(node.body), of(node.orelse))
        case ast.Compare():
            sides = [of(side) for side in (node.left, *node.comparators)]
            pairs = zip(sides, node.ops, sides[1:], strict=False)
            return reduce(np.logical_and, (_OPERATORS[type(op)](a, b) for a, op, b in pairs))
        case ast.Call(func=ast.Name(id=name)):
            return (_FUNCTIONS.get(name) or getattr(np, name))(*map(number, node.args))
    raise AssertionError(node)
