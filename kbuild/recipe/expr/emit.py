"""Write an element expression as C++ over the helpers of `kbuild/element.cuh`."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Mapping
from functools import reduce

from kbuild.recipe.expr.evaluate import Kind, Value, evaluate, infer, kind_of
from kbuild.recipe.expr.syntax import Expr, free_names

INFIX: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_HELPERS: dict[type[ast.AST], str] = {ast.FloorDiv: "floor_div", ast.Mod: "mod", ast.Pow: "power"}


def variable(name: str) -> str:
    """Return the C++ variable for `name`. Its prefix keeps it clear of keywords and macros."""
    if "." in name:
        return "t_" + re.sub(r"\W", "_", name.removesuffix(")")).removeprefix("target_")
    return f"v_{name}"


class Emitter:
    """Writes one expression. Floats are computed in the type `Real`, and integers in `integer`."""

    def __init__(
        self,
        expr: Expr,
        variables: Mapping[str, Kind],
        constants: Mapping[str, Value],
        integer: str = "long long",
    ) -> None:
        self.integer = integer
        self.expr = expr
        self.variables = variables  # the names that are C++ variables
        self.constants = constants  # the names whose values are written in

    def kind(self, node: ast.expr) -> Kind:
        return infer(node, lambda name: self.variables.get(name) or kind_of(self.constants[name]))

    def emit(self, node: ast.expr) -> str:
        kind = self.kind(node)
        if self.is_constant(node):
            return self._literal(node, self.constant_value(node))
        match node:
            case ast.Name(id=name):
                return variable(name)
            case ast.BinOp(op=op):
                left, right = self._as(kind, node.left), self._as(kind, node.right)
                if type(op) in _HELPERS:
                    return f"kb::{_HELPERS[type(op)]}({left}, {right})"
                if kind == "float" and INFIX[type(op)] not in "+-*/":
                    raise self.expr.error(node, "this needs integers")
                return f"({left} {INFIX[type(op)]} {right})"
            case ast.UnaryOp(op=op):
                sign = {ast.USub: "-", ast.UAdd: "+", ast.Not: "!"}[type(op)]
                return f"({sign}{self._as(kind, node.operand)})"
            case ast.BoolOp(op=op):
                joint = " && " if isinstance(op, ast.And) else " || "
                return f"({joint.join(self._as('bool', value) for value in node.values)})"
            case ast.IfExp():
                then, otherwise = self._as(kind, node.body), self._as(kind, node.orelse)
                return f"({self._as('bool', node.test)} ? {then} : {otherwise})"
            case ast.Compare():
                return self._comparison(node)
            case ast.Call(func=ast.Name(id=name)):
                texts = [self._as(kind, argument) for argument in node.args]
                if name in ("min", "max"):
                    return reduce(lambda a, b: f"kb::{name}imum({a}, {b})", texts)
                helper = {"abs": "kb::magnitude", "clamp": "kb::clamp"}.get(name, f"::{name}")
                return f"{helper}({', '.join(texts)})"
        raise AssertionError(node)

    def _comparison(self, node: ast.Compare) -> str:
        """Write a chain such as `a < b < c` as `a < b && b < c`."""
        operands = [node.left, *node.comparators]
        common: Kind = "float" if "float" in map(self.kind, operands) else "int"
        texts = [self._as(common, operand) for operand in operands]
        tests = [
            f"{left} {INFIX[type(op)]} {right}"
            for left, op, right in zip(texts, node.ops, texts[1:], strict=False)
        ]
        return f"({' && '.join(tests)})"

    def is_constant(self, node: ast.expr) -> bool:
        has_call = any(isinstance(part, ast.Call) for part in ast.walk(node))
        return not has_call and not free_names(node) & self.variables.keys()

    def constant_value(self, node: ast.expr) -> Value:
        return evaluate(self.expr, self.constants.__getitem__, node)

    def _as(self, kind: Kind, node: ast.expr) -> str:
        """Write `node`, with a cast if it is not of this kind."""
        text = self.emit(node)
        if self.kind(node) == kind:
            return text
        ctype = {"float": "Real", "bool": "bool"}.get(kind, self.integer)
        return f"static_cast<{ctype}>({text})"

    def _literal(self, node: ast.expr, value: Value) -> str:
        if isinstance(value, str):
            raise self.expr.error(node, f"{value!r} is text, and a number is needed here")
        if not math.isfinite(value):
            raise self.expr.error(node, "this constant is not finite")
        if self.kind(node) == "float":
            return f"Real({float(value)!r})"
        if self.kind(node) == "bool":
            return str(value).lower()
        return f"({int(value)})" if self.integer == "int" else f"({int(value)}LL)"
