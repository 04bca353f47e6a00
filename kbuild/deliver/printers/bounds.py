"""What is known of an integer's range at some point of a planner's steps.

The Python printer leaves out each test for overflow, and each check, that cannot fail. An answer
here only ever errs toward a wider range.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kbuild.recipe.expr import Value
from kbuild.recipe.expr.syntax import comparison_links


class Bounds(NamedTuple):
    low: float
    high: float

    def within(self, other: Bounds) -> bool:
        return other.low <= self.low and self.high <= other.high


UNKNOWN = Bounds(-math.inf, math.inf)  # also stands for a value that may be no integer
INT64 = Bounds(-(2**63), 2**63 - 1)
_TRUTH = Bounds(0, 1)
_MIRRORED = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}


class KnownBounds:
    def __init__(
        self, variables: Mapping[str, Bounds], constant: Callable[[ast.expr], Value | None]
    ) -> None:
        """`constant` gives a node's value, if that is known at compile time."""
        self._variables = dict(variables)
        self._constant = constant

    def copy(self) -> KnownBounds:
        return KnownBounds(self._variables, self._constant)

    def assign(self, variable: str, node: ast.expr) -> None:
        self._variables[variable] = self.of(node)

    def of(self, node: ast.expr) -> Bounds:
        """Return the bounds of a node's value. An operation that overflows has no value."""
        low, high = bounds = self.before_overflow(node)
        if bounds == UNKNOWN or isinstance(node, ast.Name):
            return bounds
        return Bounds(max(low, INT64.low), min(high, INT64.high))

    def before_overflow(self, node: ast.expr) -> Bounds:
        """Return the bounds of a node's last operation, done with integers of any size."""
        if (value := self._constant(node)) is not None:
            return Bounds(value, value) if isinstance(value, int) else UNKNOWN
        match node:
            case ast.Name(id=name):
                return self._variables.get(name, UNKNOWN)
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
                return _TRUTH
            case ast.IfExp() if (holds := self._constant(node.test)) is not None:
                return self.of(node.body if holds else node.orelse)
            case ast.IfExp():
                branches = self.of(node.body), self.of(node.orelse)
                return Bounds(min(b.low for b in branches), max(b.high for b in branches))
            case ast.BinOp():
                return _apply(type(node.op).__name__, [self.of(node.left), self.of(node.right)])
            case ast.Call(func=ast.Name(id=name)):
                return _apply(name, list(map(self.of, node.args)))
        return UNKNOWN

    def proves(self, test: ast.expr) -> bool:
        """Return whether a test of variables and constants is sure to hold."""
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
            return all(map(self.proves, test.values))
        match test:
            case ast.Compare(left=ast.Name() as left, ops=[op], comparators=[ast.Constant() as c]):
                allowed = self._allowed_by(type(op), c)
                return allowed != UNKNOWN and self.of(left).within(allowed)
        return False

    def assume(self, test: ast.expr) -> None:
        """Narrow the variables' bounds, given that `test` holds."""
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
            for part in test.values:
                self.assume(part)
        elif isinstance(test, ast.Compare):
            for left, op, right in comparison_links(test):
                if type(op) in _MIRRORED:
                    self._narrow(left, self._allowed_by(type(op), right))
                    self._narrow(right, self._allowed_by(_MIRRORED[type(op)], left))

    def _allowed_by(self, op: type[ast.cmpop], right: ast.expr) -> Bounds:
        """Return the integers `x` for which `x op right` can hold."""
        low, high = self.of(right)
        allowed = {
            ast.Lt: Bounds(-math.inf, high - 1),
            ast.LtE: Bounds(-math.inf, high),
            ast.Gt: Bounds(low + 1, math.inf),
            ast.GtE: Bounds(low, math.inf),
        }
        return allowed.get(op, UNKNOWN)

    def _narrow(self, node: ast.expr, allowed: Bounds) -> None:
        match node:
            case ast.Name(id=name) if self._variables.get(name, UNKNOWN) != UNKNOWN:
                low, high = self._variables[name]
                self._variables[name] = Bounds(max(low, allowed.low), min(high, allowed.high))
            case ast.Call(func=ast.Name(id="max")):
                for argument in node.args:
                    self._narrow(argument, Bounds(-math.inf, allowed.high))


def _apply(operation: str, operands: list[Bounds]) -> Bounds:
    if UNKNOWN in operands:
        return UNKNOWN
    first, last = operands[0], operands[-1]
    if operation in ("min", "max"):
        pick = min if operation == "min" else max
        return Bounds(pick(each.low for each in operands), pick(each.high for each in operands))
    if operation == "clamp":
        return _apply("max", [operands[1], _apply("min", [first, last])])
    if operation == "Add":
        return Bounds(first.low + last.low, first.high + last.high)
    if operation == "Sub":
        return Bounds(first.low - last.high, first.high - last.low)
    if operation == "Mult":
        products = [a * b for a in first for b in last]
        return Bounds(min(products), max(products))
    if any(each.low < 0 for each in operands):  # sizes are what matters, and none is negative
        return UNKNOWN
    if operation == "byte_count":
        most = math.prod(each.high for each in operands)
        return Bounds(0, most) if most <= INT64.high else Bounds(-1, INT64.high)
    least_divisor = max(last.low, 1)  # a division by zero has no value
    by_operation = {
        "FloorDiv": first.high // least_divisor,
        "cdiv": -(-first.high // least_divisor),
        "Mod": last.high,
        "round_up": first.high + last.high,
        "next_pow2": 2 * first.high + 1,
        "prev_pow2": first.high + 1,
    }
    return Bounds(0, by_operation[operation]) if operation in by_operation else UNKNOWN
