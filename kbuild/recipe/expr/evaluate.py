"""Evaluate an expression with 64-bit integers, and infer its kind without evaluating it."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any, Literal, cast

from kbuild.recipe.expr.syntax import KIND_KEEPING_FUNCTIONS, Expr
from kbuild.runtime.arithmetic import (
    FAILURES,
    FUNCTIONS,
    TEXT_FUNCTIONS,
    equal,
    explain,
    fit,
    number,
    power,
    shift_left,
)

Value = bool | int | float | str
Kind = Literal["bool", "int", "float", "str"]


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: power,
    ast.LShift: shift_left,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: equal,
    ast.NotEq: lambda left, right: not equal(left, right),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_INTEGER_FUNCTIONS = (
    "cdiv",
    "round_up",
    "next_pow2",
    "prev_pow2",
    "gcd",
    "sizeof",
    "as_integer",
    "byte_count",
)

NOT_AN_INTEGER = "{what} must be an integer, and is {value!r}"
TOO_SMALL = "{what} must be at least {least}, and is {value}"


def evaluate(expr: Expr, lookup: Callable[[str], Value], node: ast.expr | None = None) -> Value:
    """Return the value of `expr`, or of one `node` in it."""
    node = node or expr.tree
    # A search for cases plans thousands of them, so the commonest kinds of node come first.
    if type(node) is ast.Name:
        return lookup(node.id)
    if type(node) is ast.Constant:
        value = cast(Value, node.value)
        is_small = type(value) is int and 0 <= value < 2**63
        return value if is_small else _apply(expr, node, fit, value)
    if type(node) is ast.BinOp:
        left, right = evaluate(expr, lookup, node.left), evaluate(expr, lookup, node.right)
        return _apply_to_numbers(expr, node, OPERATORS[type(node.op)], left, right)
    if type(node) is ast.Compare:
        return _compare(expr, lookup, node)
    if type(node) is ast.BoolOp:
        decisive = type(node.op) is ast.Or
        for operand in node.values:
            if bool(evaluate(expr, lookup, operand)) is decisive:
                return decisive
        return not decisive
    if type(node) is ast.IfExp:
        taken = node.body if evaluate(expr, lookup, node.test) else node.orelse
        return evaluate(expr, lookup, taken)
    if type(node) is ast.UnaryOp:
        value = evaluate(expr, lookup, node.operand)
        return _apply_to_numbers(expr, node, OPERATORS[type(node.op)], value)
    assert isinstance(node, ast.Call) and isinstance(node.func, ast.Name), node
    apply = _apply if node.func.id in TEXT_FUNCTIONS else _apply_to_numbers
    arguments = [evaluate(expr, lookup, operand) for operand in node.args]
    return apply(expr, node, FUNCTIONS[node.func.id], *arguments)


def _compare(expr: Expr, lookup: Callable[[str], Value], node: ast.Compare) -> bool:
    left = evaluate(expr, lookup, node.left)
    for op, operand in zip(node.ops, node.comparators, strict=True):
        right = evaluate(expr, lookup, operand)
        apply = _apply if type(op) in (ast.Eq, ast.NotEq) else _apply_to_numbers
        if not apply(expr, node, OPERATORS[type(op)], left, right):
            return False
        left = right
    return True


def _apply_to_numbers(
    expr: Expr, node: ast.expr, function: Callable[..., Any], *arguments: Value
) -> Value:
    for argument in arguments:
        if type(argument) is str:
            _apply(expr, node, number, argument)
    return _apply(expr, node, function, *arguments)


def _apply(expr: Expr, node: ast.expr, function: Callable[..., Any], *arguments: Value) -> Value:
    try:
        result: Value = fit(function(*arguments))
    except FAILURES as failure:
        raise expr.error(node, *explain(failure)) from None
    return result


def integer_hint(expr: Expr) -> str:
    """Return the likely fix for an expression that should give an integer and does not."""
    return "`/` gives a float; use `//` or `cdiv`" if "/" in expr.text else ""


def evaluate_int(expr: Expr, lookup: Callable[[str], Value], what: str, least: int = 0) -> int:
    value = evaluate(expr, lookup)
    if not isinstance(value, int):
        message = NOT_AN_INTEGER.format(what=what, value=value)
        raise expr.error(expr.tree, message, integer_hint(expr))
    if value < least:
        raise expr.error(expr.tree, TOO_SMALL.format(what=what, least=least, value=value))
    return int(value)


def kind_of(value: object) -> Kind:
    kinds: dict[type, Kind] = {bool: "bool", int: "int", float: "float", str: "str"}
    return kinds[type(value)]


def infer(node: ast.expr, kinds: Callable[[str], Kind]) -> Kind:
    """Return the kind of value that `node` gives, from the kinds of its names."""

    def widest(*operands: ast.expr) -> Kind:
        found = {infer(operand, kinds) for operand in operands}
        if "str" in found:
            return "str"
        return "float" if "float" in found else "int"

    match node:
        case ast.Constant(value=value):
            return kind_of(value)
        case ast.Name(id=name):
            return kinds(name)
        case ast.BinOp():
            return "float" if isinstance(node.op, ast.Div) else widest(node.left, node.right)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
            return widest(node.operand)
        case ast.IfExp():
            return widest(node.body, node.orelse)
        case ast.Call(func=ast.Name(id=name)) if name in KIND_KEEPING_FUNCTIONS:
            return widest(*node.args)
        case ast.Call(func=ast.Name(id="is_integer")):
            return "bool"
        case ast.Call(func=ast.Name(id=name)):
            return "int" if name in _INTEGER_FUNCTIONS else "float"
    return "bool"
