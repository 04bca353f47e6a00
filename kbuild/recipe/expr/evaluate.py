"""Evaluate an expression with 64-bit integers, and infer its kind without evaluating it."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any, Literal

from kbuild.recipe.expr.syntax import Expr
from kbuild.runtime.arithmetic import FUNCTIONS, fit, power, shift_left, sizeof
from kbuild.runtime.dtypes import DTYPES, dtype_name

Value = bool | int | float | str
Kind = Literal["bool", "int", "float", "str"]


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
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
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_TAKES_TEXT = (operator.eq, operator.ne, sizeof)
_INTEGER_FUNCTIONS = ("cdiv", "round_up", "next_pow2", "prev_pow2", "gcd", "sizeof")


def evaluate(expr: Expr, lookup: Callable[[str], Value], node: ast.expr | None = None) -> Value:
    """The value of `expr`, or of one `node` in it."""

    def apply(node: ast.expr, function: Callable[..., Any], *operands: Value) -> Value:
        texts = [operand for operand in operands if isinstance(operand, str)]
        if texts and (function not in _TAKES_TEXT or len(texts) < len(operands)):
            raise expr.error(node, f"{texts[0]!r} is text, and a number is needed here")
        if any(text in DTYPES for text in texts) or function is sizeof:  # T == 'float32'
            operands = tuple(map(dtype_name, texts)) or operands
        try:
            return checked(node, function(*operands))
        except ZeroDivisionError:
            raise expr.error(node, "division by zero", "rule this case out in `require`") from None
        except OverflowError:
            raise expr.error(node, "the result does not fit in 64 bits") from None
        except TypeError:
            raise expr.error(node, "this needs integers", "`//` and `cdiv` give them") from None
        except ValueError as error:
            raise expr.error(node, str(error)) from None

    def checked(node: ast.expr, value: Any) -> Value:
        try:
            result: Value = fit(value)
        except OverflowError as error:
            raise expr.error(node, str(error)) from None
        return result

    def visit(node: ast.expr) -> Value:
        match node:
            case ast.Constant(value=value):
                return checked(node, value)
            case ast.Name(id=name):
                return lookup(name)
            case ast.BinOp():
                return apply(node, _OPERATORS[type(node.op)], visit(node.left), visit(node.right))
            case ast.UnaryOp():
                return apply(node, _OPERATORS[type(node.op)], visit(node.operand))
            case ast.BoolOp():
                return (all if isinstance(node.op, ast.And) else any)(map(visit, node.values))
            case ast.IfExp():
                return visit(node.body if visit(node.test) else node.orelse)
            case ast.Compare():
                steps = zip(
                    [node.left, *node.comparators], node.ops, node.comparators, strict=False
                )
                return all(
                    apply(node, _OPERATORS[type(o)], visit(a), visit(b)) for a, o, b in steps
                )
            case ast.Call(func=ast.Name(id=name)):
                return apply(node, FUNCTIONS[name], *map(visit, node.args))
        raise AssertionError(node)

    return visit(node or expr.tree)


def evaluate_int(expr: Expr, lookup: Callable[[str], Value], what: str, least: int = 0) -> int:
    value = evaluate(expr, lookup)
    if not isinstance(value, int):
        hint = "`/` gives a float; use `//` or `cdiv`" if "/" in expr.text else ""
        raise expr.error(expr.tree, f"{what} must be an integer, and is {value!r}", hint)
    if value < least:
        raise expr.error(expr.tree, f"{what} must be at least {least}, and is {value}")
    return int(value)


def kind_of(value: object) -> Kind:
    kinds: dict[type, Kind] = {bool: "bool", int: "int", float: "float", str: "str"}
    return kinds[type(value)]


def infer(node: ast.expr, kinds: Callable[[str], Kind]) -> Kind:
    """The kind of value that `node` gives, from the kinds of its names."""

    def widest(*operands: ast.expr) -> Kind:
        found = {infer(operand, kinds) for operand in operands}
        return "str" if "str" in found else "float" if "float" in found else "int"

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
        case ast.Call(func=ast.Name(id="min" | "max" | "abs" | "clamp")):
            return widest(*node.args)
        case ast.Call(func=ast.Name(id=name)):
            return "int" if name in _INTEGER_FUNCTIONS else "float"
    return "bool"
