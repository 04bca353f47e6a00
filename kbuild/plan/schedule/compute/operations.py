"""The operations that work element by element: how each is written, and its derivative."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from kbuild.plan.schedule.compute.graph import Node, arithmetic, compare, constant, function, where

# This takes the result's gradient, the result and the operands, and gives each operand's gradient.
Derivative = Callable[..., tuple[Node | None, ...]]

# The levels of precedence, from the one that binds most tightly.
CALL, UNARY, PRODUCT, SUM, SHIFT, BITS, COMPARISON, LOGICAL, CONDITIONAL = range(9)


class Operation(NamedTuple):
    formula: str  # Each of these three has a `{}` for each operand.
    cpp: str
    numpy: str
    derivative: Derivative | None = None  # It has none where it is constant between its steps.
    precedence: int = CALL  # as an operator


def _infix(sign: str, precedence: int, derivative: Derivative | None = None) -> Operation:
    text = f"{{}} {sign} {{}}"
    return Operation(text, text, text, derivative, precedence)


def _function(
    name: str, derivative: Callable[[Node, Node, Node], Node] | None, cpp: str = "", numpy: str = ""
) -> Operation:
    return Operation(
        f"{name}({{}})",
        f"{cpp or '::' + name}({{}})",
        numpy or f"np.{name}({{}})",
        derivative and (lambda g, y, x: (derivative(g, y, x),)),
    )


def _power_derivative(g: Node, y: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    less_one = constant(exponent.detail - 1) if exponent.op == "constant" else exponent - 1
    of_exponent = where(compare("==", base, 0), 0, g * y * function("log", base))
    of_base = g * exponent * arithmetic("power", base, less_one)
    if exponent.op != "constant" or exponent.equals(0):  # At 0 ** 0, that is 0 times infinity.
        of_base = where(compare("==", exponent, 0), 0, of_base)
    return of_base, of_exponent


def _extreme(name: str, sign: str) -> Operation:
    def derivative(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
        return where(compare(sign, a, b), g, 0), where(compare(sign, a, b), 0, g)

    call = "({}, {})"
    return Operation(name[:3] + call, f"kb::{name}{call}", f"np.{name}{call}", derivative)


def _sign_times(g: Node, x: Node) -> Node:
    return where(compare(">", x, 0), g, where(compare("<", x, 0), -g, 0))


_ONE = constant(1.0)
FUNCTIONS = {
    "sqrt": _function("sqrt", lambda g, y, x: g / (y * 2)),
    "rsqrt": _function("rsqrt", lambda g, y, x: g * (y * y * y * -0.5), numpy="({}) ** -0.5"),
    "exp": _function("exp", lambda g, y, x: g * y),
    "expm1": _function("expm1", lambda g, y, x: g * function("exp", x)),
    "log": _function("log", lambda g, y, x: g / x),
    "log1p": _function("log1p", lambda g, y, x: g / (x + 1)),
    "log2": _function("log2", lambda g, y, x: g / (x * math.log(2))),
    "tanh": _function("tanh", lambda g, y, x: g * (_ONE - y * y)),
    "sigmoid": _function(
        "sigmoid",
        lambda g, y, x: g * (y * (_ONE - y)),
        cpp="kb::sigmoid",
        numpy="np.exp(-np.logaddexp(0, -({})))",
    ),
    "erf": _function(
        "erf",
        lambda g, y, x: g * function("exp", -(x * x)) * (2 / math.sqrt(math.pi)),
        numpy="np.vectorize(math.erf, otypes=[np.float64])({})",
    ),
    "sin": _function("sin", lambda g, y, x: g * function("cos", x)),
    "cos": _function("cos", lambda g, y, x: -(g * function("sin", x))),
    **{name: _function(name, None) for name in ("floor", "ceil", "rint", "isnan", "isinf")},
}
OPERATIONS = {
    **FUNCTIONS,
    "add": _infix("+", SUM, lambda g, y, a, b: (g, g)),
    "subtract": _infix("-", SUM, lambda g, y, a, b: (g, -g)),
    "multiply": _infix("*", PRODUCT, lambda g, y, a, b: (g * b, g * a)),
    "divide": _infix("/", PRODUCT, lambda g, y, a, b: (g / b, -(g * y / b))),
    "negate": Operation("-{}", "-{}", "-{}", lambda g, y, x: (-g,), UNARY),
    "floor_divide": _infix("//", PRODUCT)._replace(cpp="kb::floor_div({}, {})"),
    "modulo": _infix(
        "%", PRODUCT, lambda g, y, a, b: (g, -(g * arithmetic("floor_divide", a, b)))
    )._replace(cpp="kb::mod({}, {})"),
    "power": _infix("**", UNARY, _power_derivative)._replace(cpp="kb::power({}, {})"),
    "minimum": _extreme("minimum", "<"),
    "maximum": _extreme("maximum", ">"),
    "abs": _function("abs", lambda g, y, x: _sign_times(g, x), cpp="kb::magnitude"),
    **{sign: _infix(sign, SHIFT) for sign in ("<<", ">>")},
    **{sign: _infix(sign, BITS) for sign in "&|"},
    **{sign: _infix(sign, COMPARISON) for sign in ("==", "!=", "<", "<=", ">", ">=")},
    "and": Operation("{} and {}", "{} && {}", "np.logical_and({}, {})", None, LOGICAL),
    "or": Operation("{} or {}", "{} || {}", "np.logical_or({}, {})", None, LOGICAL),
    "not": Operation("not {}", "!{}", "np.logical_not({})", None, LOGICAL),
    "where": Operation(
        "{1} if {0} else {2}", "{} ? {} : {}", "np.where({}, {}, {})", None, CONDITIONAL
    ),
    "to_float": Operation("{}", "Real({})", "np.asarray({}, np.float64)"),
    "to_int": Operation("{}", "Int({})", "np.asarray({}, np.int64)"),
}


class Text(NamedTuple):
    """An expression, and how weakly its outermost operator binds."""

    text: str
    precedence: int = CALL


def number_text(text: str) -> Text:
    return Text(text, UNARY if text.startswith("-") else CALL)


def spell(pattern: str, precedence: int, operands: list[Text]) -> Text:
    """Fill in a pattern, with parentheses enough for the precedence of both Python and C++."""
    if pattern == "{}":
        return operands[0]
    if pattern.endswith(")") and not pattern.startswith("{"):
        return Text(pattern.format(*(operand.text for operand in operands)))
    precedence = precedence or UNARY
    texts = []
    for position, operand in enumerate(operands):
        goes_on = (
            position == 0 and operand.precedence == precedence and precedence in (PRODUCT, SUM)
        )
        is_tighter = operand.precedence < precedence and operand.precedence not in (SHIFT, BITS)
        if pattern.startswith("!"):
            is_tighter = operand.precedence == CALL
        texts.append(operand.text if goes_on or is_tighter else f"({operand.text})")
    return Text(pattern.format(*texts), precedence)
