"""A recipe as its caller sees it: the arguments, and how their shapes tell the dimensions."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from kbuild.base.errors import RecipeError
from kbuild.plan.config import Config
from kbuild.plan.lock.file import LockEntry
from kbuild.recipe.expr import Expr, evaluate
from kbuild.recipe.expr.syntax import free_names
from kbuild.recipe.names import planning_expressions
from kbuild.runtime.work import Argument, Size


def _linear(config: Config, expr: Expr, node: ast.expr) -> Size | None:
    """`node` as a multiple of one dimension plus a constant, if it is that."""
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
            a, b = _linear(config, expr, node.left), _linear(config, expr, node.right)
            if not a or not b or (a.dimension and b.dimension):
                return None
            if isinstance(node.op, ast.Mult):
                factor, offset = a.factor * b.offset + b.factor * a.offset, a.offset * b.offset
            else:
                sign = 1 if isinstance(node.op, ast.Add) else -1
                factor, offset = a.factor + sign * b.factor, a.offset + sign * b.offset
            return Size((a.dimension or b.dimension) if factor else "", factor, offset)
    return None


def arguments_of(config: Config, winners: Sequence[LockEntry]) -> tuple[Argument, ...]:
    recipe = config.recipe
    planned = {n for e in planning_expressions(recipe) if e is not recipe.flops for n in e.names}
    # The lock tells shapes apart by whole scalars too.
    has_choice = len(winners) > 1 or any(winner.schedule for winner in winners)
    arguments = []
    for arg in (arg for arg in recipe.args if arg.name not in recipe.dimensions):
        dtype = config.dtype(arg)
        if arg.shape is not None:
            sizes = tuple(_linear(config, size, size.tree) for size in arg.shape)
            arguments.append(Argument(arg.name, dtype.name, arg.role, sizes))
        elif arg.name in planned or not dtype.struct_code or (has_choice and dtype.kind == "int"):
            arguments.append(Argument(arg.name, dtype.name, "planned", None))
        else:
            arguments.append(Argument(arg.name, dtype.name, "scalar", None))
    return tuple(arguments)


def passed_scalars(arguments: Sequence[Argument]) -> set[str]:
    """Those that only pass through to a kernel, so that one plan serves all their values."""
    return {each.name for each in arguments if each.role == "scalar"}
