"""Steps and formulas as Python. A new shape waits for them, so they call few functions."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kbuild.base.terms import Formula, Term
from kbuild.deliver.printers.base import INT, StepPrinter
from kbuild.deliver.printers.bounds import INT64, Bounds, KnownBounds
from kbuild.plan.config import Config
from kbuild.plan.planner.formulas import CARD_KINDS
from kbuild.plan.planner.steps import Assign, Refusal, Step, When
from kbuild.recipe.expr import Kind, Value
from kbuild.recipe.expr.emit import INFIX
from kbuild.recipe.expr.syntax import comparison_links
from kbuild.runtime.arithmetic import TEXT_FUNCTIONS
from kbuild.runtime.dtypes import DTYPES, dtype_name
from kbuild.runtime.strides import DENSE
from kbuild.runtime.work import ALIGNMENT

_SIGNS = {**INFIX, ast.FloorDiv: "//", ast.Mod: "%"}
_CANNOT_OVERFLOW = (ast.Mod, ast.RShift, ast.BitAnd, ast.BitOr, ast.Div)
_FUNCTIONS_THAT_CANNOT_OVERFLOW = ("prev_pow2", "sizeof")
_INDENT = "    "
_SMALL = 2**30 - 1
_LONGEST_INLINED = 1000  # characters. Inlining adds parentheses, and Python nests only 200.


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    return [_INDENT * levels + line for line in lines]


def function(header: str, lines: Iterable[str]) -> str:
    return "".join(f"{line.rstrip()}\n" for line in (f"def {header}:", *indented(lines)))


def as_tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class PythonStepPrinter(StepPrinter):
    def __init__(
        self,
        config: Config,
        inputs: Mapping[str, Kind],
        steps: Sequence[Step],
        shared: dict[str, str] | None = None,
    ) -> None:
        """Printers whose steps go into one function are given the same `shared`."""
        super().__init__(config, inputs, steps)
        self.shared = {} if shared is None else shared  # what no shape changes, by its text
        self._pairs = 0  # counts the inlined calls of min and max, which each need two variables
        self._bounds = KnownBounds(self._input_bounds(), self.constant)

    def body(self) -> list[str]:
        return list(self._steps(self.steps))

    def statement(self, node: ast.expr) -> str:
        """Print an expression that has a line to itself. Equal ones get the same text."""
        self._pairs = 0
        return self.expression(node)

    def set_up(self) -> list[str]:
        """Return the lines that run once for a card, for all that has been printed so far."""
        used = [name for name in self.inputs if name in self.used and name in CARD_KINDS]
        return [
            *(f"{self.identifier(name)} = {_from_card(name)}" for name in used),
            *(f"{variable} = {text}" for text, variable in self.shared.items()),
        ]

    def reads(self) -> list[str]:
        """Return the lines that read a call's `values`, for all that has been printed so far."""
        used = [name for name in self.inputs if name in self.used and name not in CARD_KINDS]
        return [f"{self.identifier(name)} = values[{name!r}]" for name in used]

    def _share(self, text: str) -> str:
        """Return a variable for `text`, which is evaluated once, and not for each shape."""
        return self.shared.setdefault(text, f"shared{len(self.shared)}")

    def _input_bounds(self) -> dict[str, Bounds]:
        """Return what the caller and the driver guarantee of the integers that they give."""
        config = self.config
        bounds = {}
        for name, kind in self.inputs.items():
            if name in config.recipe.dimensions:
                bounds[name] = Bounds(0, INT64.high)
            elif name.endswith(".alignment"):
                bounds[name] = Bounds(1, ALIGNMENT)
            elif name in CARD_KINDS and kind == "int":
                bounds[name] = Bounds(0, 2**31 - 1)
            elif kind == "int" and name not in config.recipe.scalars:  # a stride
                bounds[name] = Bounds(DENSE, INT64.high)
            elif kind == "int":
                own = Bounds(*config.dtype(config.recipe.scalars[name]).limits)
                if own.within(INT64):
                    bounds[name] = own
        return bounds

    def _steps(self, steps: Sequence[Step]) -> Iterator[str]:
        assigned: dict[str, ast.expr] = {}
        for step in steps:
            if isinstance(step, Assign):
                yield f"{self.identifier(step.name)} = {self.statement(step.expr.tree)}"
                self._bounds.assign(step.name, step.expr.tree)
                assigned[step.name] = step.expr.tree
            elif isinstance(step, When):
                outer = self._bounds
                self._bounds = outer.copy()
                lines = indented(self._steps(step.steps))
                self._bounds = outer  # what its checks have shown holds only within it
                if lines:
                    yield f"if {self.identifier(step.test)}:"
                    yield from lines
            elif not self._bounds.proves(test := _definition(step.test.tree, assigned)):
                yield f"if not {self._test(step.test.tree)}:"
                yield f"{_INDENT}raise ArgumentError({self._message(step.refusal)})"
                self._bounds.assume(test)

    def _message(self, refusal: Refusal) -> str:
        def shown(value: Formula) -> str:
            if type(value) is tuple:
                return as_tuple(map(shown, value))
            if type(value) is list:
                return f"[{', '.join(map(shown, value))}]"
            if isinstance(value, Term):
                return self.formula(value)
            return self.literal(value if isinstance(value, int | float) else str(value))

        values = ", ".join(f"{name}={shown(value)}" for name, value in refusal.values.items())
        return f"{refusal.message!r}.format({values})"

    def constant(self, node: ast.expr) -> Value | None:
        """This also knows a node whose constants keep its variables from being read."""
        if isinstance(node, ast.IfExp) and (holds := self.constant(node.test)) is not None:
            return self.constant(node.body if holds else node.orelse)
        if isinstance(node, ast.BoolOp):
            deciding = isinstance(node.op, ast.Or)
            for value in map(self.constant, node.values):
                if value is None:
                    return None
                if bool(value) == deciding:
                    return deciding
        return super().constant(node)

    def literal(self, value: Value) -> str:
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        return f"({value!r})" if repr(value).startswith("-") else repr(value)

    def operation(self, node: ast.expr) -> str:
        match node:
            case ast.Constant():
                return f"fit({node.value!r})"
            case ast.BinOp():
                return self._arithmetic(node)
            case ast.UnaryOp(op=ast.USub()):
                return self._fit(node, f"-{self._number(node.operand)}")
            case ast.UnaryOp(op=ast.UAdd()):
                return f"(+{self._number(node.operand)})"
            case ast.UnaryOp():
                return f"(not {self._number(node.operand)})"
            case ast.BoolOp():
                return f"(True if {self._test(node)} else False)"
            case ast.IfExp() if (holds := self.constant(node.test)) is not None:
                return self.expression(node.body if holds else node.orelse)
            case ast.IfExp():
                chosen, other = self.expression(node.body), self.expression(node.orelse)
                return f"({chosen} if {self._test(node.test)} else {other})"
            case ast.Compare():
                tests = [self._comparison(*link) for link in comparison_links(node)]
                return f"({' and '.join(tests)})"
            case ast.Call(func=ast.Name(id=name)):
                return self._call(name, node)
        raise AssertionError(node)

    def _test(self, node: ast.expr) -> str:
        """Print `node` for a place where only its truth matters."""
        if isinstance(node, ast.BoolOp) and self.constant(node) is None:
            word = " and " if isinstance(node.op, ast.And) else " or "
            return f"({word.join(map(self._test, node.values))})"
        return self.expression(node)

    def _number(self, node: ast.expr) -> str:
        text = self.expression(node)
        return f"number({text})" if "str" in self.kinds(node) else text

    def _is_positive_constant(self, node: ast.expr) -> bool:
        value = self.constant(node)
        return isinstance(value, int) and value > 0

    def _quotient_fits(self, dividend: ast.expr, divisor: ast.expr) -> bool:
        """Only the least integer divided by -1 overflows."""
        return self._bounds.of(dividend).low > INT64.low or self._bounds.of(divisor).low >= 0

    def _arithmetic(self, node: ast.BinOp) -> str:
        left, right = self._number(node.left), self._number(node.right)
        if isinstance(node.op, ast.Pow):
            return f"power({left}, {right})"
        if isinstance(node.op, ast.LShift):
            return self._fit(node, f"shift_left({left}, {right})")
        text = f"({left} {_SIGNS[type(node.op)]} {right})"
        is_safe = (
            isinstance(node.op, _CANNOT_OVERFLOW)
            or "int" not in self.kinds(node)
            or (isinstance(node.op, ast.FloorDiv) and self._quotient_fits(node.left, node.right))
        )
        return text if is_safe else self._fit(node, text)

    def _comparison(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> str:
        sign = _SIGNS[type(operator)]
        kinds = self.kinds(left) | self.kinds(right)
        if "str" not in kinds or not isinstance(operator, ast.Eq | ast.NotEq):
            return f"{self._number(left)} {sign} {self._number(right)}"
        texts = self.expression(left), self.expression(right)
        known = [value for value in map(self.constant, (left, right)) if isinstance(value, str)]
        if kinds == {"str"} and any(dtype_name(text) not in DTYPES for text in known):
            return f"{texts[0]} {sign} {texts[1]}"  # no spelling of a dtype can be involved
        return f"equal({texts[0]}, {texts[1]}) {sign} True"

    def _call(self, name: str, node: ast.Call) -> str:
        nodes = node.args
        callee = self._share(f"FUNCTIONS[{name!r}]")
        if name in TEXT_FUNCTIONS:
            return f"{callee}({self.expression(nodes[0])})"
        arguments = list(map(self._number, nodes))
        if name == "byte_count":
            product = " * ".join(arguments)
            if self._bounds.of(node).low >= 0:
                return f"({product})"
            return f"(t if (t := {product}) <= {INT64.high} else -1)"
        if name in ("cdiv", "round_up") and all(self.kinds(each) == INT for each in nodes):
            quotient = f"(-(-{arguments[0]} // {arguments[1]}))"
            if name == "cdiv":
                return quotient if self._quotient_fits(*nodes) else self._fit(node, quotient)
            if self._is_positive_constant(nodes[1]):
                return self._fit(node, f"{quotient} * {arguments[1]}")
        if name in ("min", "max"):
            return functools.reduce(functools.partial(self._extreme, name), arguments)
        if name == "clamp":
            value, low, high = arguments
            return self._extreme("max", low, self._extreme("min", value, high))
        text = f"{callee}({', '.join(arguments)})"
        return text if name in _FUNCTIONS_THAT_CANNOT_OVERFLOW else self._fit(node, text)

    def _extreme(self, name: str, left: str, right: str) -> str:
        """Print the `min` or the `max` of two values."""
        left_kept, first = _kept_in(f"first{self._pairs}", left)
        right_kept, second = _kept_in(f"second{self._pairs}", right)
        self._pairs += 1
        test = f"{left_kept} {'>' if name == 'min' else '<'} {right_kept}"
        if len(test) < _LONGEST_INLINED:
            return f"({second} if {test} else {first})"
        return f"{self._share(f'FUNCTIONS[{name!r}]')}({left}, {right})"

    def _fit(self, node: ast.expr, text: str) -> str:
        """Print the test that the result of `node` has 64 bits, unless it cannot have more."""
        if self._bounds.before_overflow(node).within(INT64):
            return f"({text})"
        if len(text) > _LONGEST_INLINED:
            return f"fit({text})"
        # Python compares small integers much more quickly than it calls a function.
        return f"(t if {-_SMALL} < (t := {text}) < {_SMALL} else fit(t))"


def _kept_in(variable: str, text: str) -> tuple[str, str]:
    """Return the text that computes a value, and the text that reads it again."""
    if text.isidentifier() or text.isdigit():
        return text, text
    return f"({variable} := {text})", variable


def _definition(test: ast.expr, assigned: Mapping[str, ast.expr]) -> ast.expr:
    """A `require` is assigned first and then checked. Return what the variable stands for."""
    return assigned.get(test.id, test) if isinstance(test, ast.Name) else test


def _from_card(variable: str) -> str:
    key = variable.removeprefix("target.")
    return f"card.{key}" if key in ("name", "arch") else f"card.limits[{key!r}]"
