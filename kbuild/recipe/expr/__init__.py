"""The expression language of recipes: parse, evaluate, emit."""

from kbuild.recipe.expr.evaluate import Kind, Value, evaluate, evaluate_int, infer, kind_of
from kbuild.recipe.expr.syntax import ELEMENT_FUNCTIONS, Expr, constant, parse

__all__ = [
    "ELEMENT_FUNCTIONS",
    "Expr",
    "Kind",
    "Value",
    "constant",
    "evaluate",
    "evaluate_int",
    "infer",
    "kind_of",
    "parse",
]
