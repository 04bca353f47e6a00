"""Write C++ that bounds an element expression, when each integer in it lies in an interval.

It uses `kb::Interval` of `kbuild/interval.cuh`. A truth value is an interval of 0 and 1. The bounds
may be wider than the values that the expression takes, and are never narrower.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import reduce

from kbuild.recipe.expr.emit import INFIX, Emitter, variable
from kbuild.recipe.expr.syntax import comparison_links

_MAYBE = "kb::Interval(0, 1)"
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "({} + {})",
    ast.Sub: "({} - {})",
    ast.Mult: "({} * {})",
    ast.FloorDiv: "kb::floor_div({}, {})",
    ast.Mod: "kb::mod({}, {})",
    ast.USub: "(-{})",
    ast.UAdd: "{}",
}
_FUNCTIONS = {"abs": "kb::magnitude({})", "clamp": "kb::maximum({1}, kb::minimum({0}, {2}))"}


def truth_bounds(emitter: Emitter, node: ast.expr) -> str:
    """Return the bounds of whether `node` is true."""
    bounds = _bounds(emitter, node)
    if bounds is None:
        return _MAYBE
    return bounds if emitter.kind(node) == "bool" else f"({bounds} != 0)"


def _bounds(emitter: Emitter, node: ast.expr) -> str | None:
    """Return None for a value that has no bounds here, such as a float or a shift."""
    if emitter.kind(node) not in ("int", "bool"):
        return None
    if emitter.is_constant(node):
        return f"kb::Interval({int(emitter.constant_value(node))}LL)"

    def applied(form: str | None, operands: Sequence[ast.expr]) -> str | None:
        parts = [_bounds(emitter, operand) for operand in operands]
        return None if form is None or None in parts else form.format(*parts)

    match node:
        case ast.Name(id=name):
            return variable(name)
        case ast.UnaryOp(op=ast.Not()):
            return f"(!{truth_bounds(emitter, node.operand)})"
        case ast.UnaryOp(op=op):
            return applied(_OPERATORS[type(op)], [node.operand])
        case ast.BinOp(op=op):
            return applied(_OPERATORS.get(type(op)), [node.left, node.right])
        case ast.BoolOp(op=op):
            joint = " && " if isinstance(op, ast.And) else " || "
            return f"({joint.join(truth_bounds(emitter, value) for value in node.values)})"
        case ast.IfExp():
            form = f"kb::choose({truth_bounds(emitter, node.test)}, {{}}, {{}})"
            return applied(form, [node.body, node.orelse])
        case ast.Compare():
            links = comparison_links(node)
            tests = [applied(f"({{}} {INFIX[type(op)]} {{}})", [a, b]) for a, op, b in links]
            return f"({' && '.join(test or _MAYBE for test in tests)})"
        case ast.Call(func=ast.Name(id="min" | "max" as name)):
            form = reduce(lambda a, b: f"kb::{name}imum({a}, {b})", ["{}"] * len(node.args))
            return applied(form, node.args)
        case ast.Call(func=ast.Name(id=name)):
            return applied(_FUNCTIONS[name], node.args)
    raise AssertionError(node)
