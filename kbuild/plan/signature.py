"""A recipe's arguments as its caller sees them, and how their shapes give the dimensions."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from kbuild.base.errors import RecipeError
from kbuild.plan.config import Config
from kbuild.plan.lock.file import LockEntry
from kbuild.recipe.expr import Expr, evaluate
from kbuild.recipe.expr.syntax import free_names
from kbuild.runtime.signature import Argument, Size


def _linear(config: Config, expr: Expr, node: ast.expr) -> Size | None:
    """Return `node` as a multiple of one dimension plus a constant, if it has that form."""
    if free_names(node) <= config.constants.keys():
        try:
            value = evaluate(expr, config.constants.__getitem__, node)
        except RecipeError:
            return None
        return Size("", 0, int(value)) if isinstance(value, int) else None
    match node:
        case ast.Name(id=name) if name in config.recipe.dimensions:
            return Size(name, 1, 0)
        case ast.Name(id=name) if let := config.recipe.lets.get(name):
            return _linear(config, let, let.tree)
        case ast.IfExp() if (test := _linear(config, expr, node.test)) and not test.dimension:
            return _linear(config, expr, node.body if test.offset else node.orelse)
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult()):
            left = _linear(config, expr, node.left)
            right = _linear(config, expr, node.right)
            if left and right and not (left.dimension and right.dimension):
                return _combine(node.op, left, right)
    return None


def _combine(operator: ast.operator, left: Size, right: Size) -> Size:
    """At most one of the two has a dimension."""
    if isinstance(operator, ast.Mult):
        factor = left.factor * right.offset + right.factor * left.offset
        offset = left.offset * right.offset
    else:
        sign = 1 if isinstance(operator, ast.Add) else -1
        factor = left.factor + sign * right.factor
        offset = left.offset + sign * right.offset
    return Size((left.dimension or right.dimension) if factor else "", factor, offset)


def arguments_of(config: Config, entries: Sequence[LockEntry]) -> tuple[Argument, ...]:
    """`entries` are the lock's for this variant."""
    recipe = config.recipe
    exprs = (expr for expr in recipe.planning_expressions() if expr is not recipe.flops)
    planned = {name for expr in exprs for name in expr.names}
    # Where the lock has a choice to make, it counts integer scalars as a part of the shape.
    lock_has_choice = len(entries) > 1 or any(entry.schedule for entry in entries)
    arguments = []
    for arg in recipe.args:
        dtype = config.dtype(arg)
        if arg.shape is not None:
            sizes = tuple(_linear(config, size, size.tree) for size in arg.shape)
            arguments.append(Argument(arg.name, dtype.name, arg.role, sizes))
        elif arg.name not in recipe.dimensions:
            affects_plan = arg.name in planned or (lock_has_choice and dtype.kind == "int")
            arguments.append(Argument(arg.name, dtype.name, "scalar", (), affects_plan))
    return tuple(arguments)
