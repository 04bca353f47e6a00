"""Rewrite a reference's code so that its arithmetic on single numbers can be intercepted too.

No array sees `j * scale` or `math.cos(t)` in a Python loop, though a kernel rounds both.
"""

from __future__ import annotations

import ast
import math
from typing import TypeVar

HOOK = "__step__"  # the name of the function that gets each result, and returns the one to use

Tree = TypeVar("Tree", ast.Module, ast.Expression)

_SIZES = ("int", "range")  # What is inside these may become a size or an index.
_EXACT = {"ceil", "copysign", "fabs", "floor", "frexp", "ldexp", "modf", "nextafter", "trunc"}
_ROUNDED = {name for name in dir(math) if not name.startswith("_")} - _EXACT


class _Hooks(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return _hooked(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = ast.unparse(node.func).rpartition(".")[2]
        if name in _SIZES:
            return node
        self.generic_visit(node)
        return _hooked(node) if name in _ROUNDED else node

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.MatchValue:
        return node  # A pattern may have no call.


def _hooked(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(HOOK, ast.Load()), [node], []), node)


def with_hooks(tree: Tree) -> Tree:
    """Pass the result of each operator, and of each function that `math` has, through the hook."""
    _Hooks().visit(tree)
    return ast.fix_missing_locations(tree)
