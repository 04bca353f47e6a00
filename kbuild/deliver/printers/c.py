"""A planner's steps and formulas as C, over the helpers of `pack/templates/arithmetic.c`.

A value is an `int64_t`, or a `double` if it may be a float. Text is an index into the library's
table of words. A value whose kind depends on the case has a second variable that holds its kind.
An operation that fails notes why in `failure`, and the next check returns that.
"""

from __future__ import annotations

import ast
import string
from collections.abc import Iterator, Sequence
from functools import reduce

from kbuild.base.terms import Formula, Term
from kbuild.build.toolchain.cpp import c_string
from kbuild.deliver.printers.base import FLOAT, INT, PlannerPrinter
from kbuild.plan.planner.artifact_planner import ArtifactPlanner
from kbuild.plan.planner.steps import Assign, Refusal, Step, When
from kbuild.recipe.expr import Value
from kbuild.recipe.expr.emit import INFIX

_KIND_NAMES = {"int": "KB_INT", "float": "KB_FLOAT", "str": "KB_TEXT"}
_UNARY_SIGNS = {ast.USub: "-", ast.UAdd: "+", ast.Not: "(int64_t)!"}
_INDENT = "  "


class CPrinter(PlannerPrinter):
    def __init__(self, planner: ArtifactPlanner, words: dict[str, int]) -> None:
        """`words` is the library's table, to which this adds. Its first entry is the empty text."""
        super().__init__(planner)
        self._words = words

    def type_of(self, variable: str) -> str:
        return "double" if "float" in self.variables[variable] else "int64_t"

    def body(self) -> list[str]:
        """Return the lines that declare the assigned variables and carry out the steps."""
        lines = []
        for name, kinds in self.variables.items():
            if name not in self.inputs:
                lines.append(f"KB_UNUSED {self.type_of(name)} {self.identifier(name)} = 0;")
            if len(kinds) > 1:
                lines.append(f"KB_UNUSED int {self.identifier(name)}_kind = KB_INT;")
        return [*lines, *self._steps(self.steps)]

    def _steps(self, steps: Sequence[Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Assign):
                variable, node = self.identifier(step.name), step.expr.tree
                yield f"{variable} = {self.expression(node)};"
                if len(self.variables[step.name]) > 1:
                    yield f"{variable}_kind = {self._kind(node)};"
            elif isinstance(step, When):
                yield f"if ({self.identifier(step.test)}) {{"
                yield from (_INDENT + line for line in self._steps(step.steps))
                yield "}"
            else:
                test = self.expression(step.test.tree)
                yield f"KB_CHECK({test} != 0, {self._message(step.refusal)});"

    def _message(self, refusal: Refusal) -> str:
        """Return a format string for printf, and its arguments."""
        arguments: list[str] = []

        def conversion(value: Formula, spec: str, is_quoted: bool) -> str:
            if type(value) in (tuple, list):
                items = ", ".join(conversion(item, spec, is_quoted) for item in value)
                return f"({items})" if type(value) is tuple else f"[{items}]"
            if not isinstance(value, Term):
                return format(repr(value) if is_quoted else value, spec).replace("%", "%%")
            if isinstance(value.node, ast.Name) and value.node.id == "target.name":
                arguments.append("call->card.name")
                return "%s"
            text = self.formula(value)
            if spec == ".0%":
                arguments.append(f"100.0 * {text}")
                return "%.0f%%"
            if self.kinds(value.node) == INT:
                arguments.append(f"(long long){text}")
                return "%lld"
            arguments.append(f"kb_show({text}, {self._kind(value.node)}, {int(is_quoted)}).text")
            return "%s"

        format_string = ""
        for literal, name, spec, converter in string.Formatter().parse(refusal.message):
            format_string += literal.replace("%", "%%")
            if name:
                format_string += conversion(refusal.values[name], spec or "", converter == "r")
        return ", ".join([c_string(format_string), *arguments])

    def literal(self, value: Value) -> str:
        if isinstance(value, str):
            return f"INT64_C({self._words.setdefault(value, len(self._words))})"
        if isinstance(value, float):
            return f"({value.hex().replace('inf', 'INFINITY').replace('nan', 'NAN')})"
        return "INT64_MIN" if value == -(2**63) else f"((int64_t){int(value)})"

    def _kind(self, node: ast.expr) -> str:
        """Print the kind that the value of `node` has in the case at hand."""
        kinds = self.kinds(node)
        if len(kinds) == 1:
            return _KIND_NAMES[next(iter(kinds))]
        match node:
            case ast.Name(id=name):
                return f"{self.identifier(name)}_kind"
            case ast.IfExp():
                branches = f"{self._kind(node.body)} : {self._kind(node.orelse)}"
                return f"({self.expression(node.test)} != 0 ? {branches})"
            case ast.BinOp():  # a float on either side makes a float
                return f"({self._kind(node.left)} | {self._kind(node.right)})"
            case ast.UnaryOp():
                return self._kind(node.operand)
            case ast.Call(func=ast.Name(id="abs")):
                return self._kind(node.args[0])
            case ast.Call(func=ast.Name(id=name)):
                # The result is the first of the arguments that has its value.
                candidates = node.args
                if name == "clamp":
                    candidates = [node.args[1], node.args[0], node.args[2]]
                result = self.expression(node)
                tests = "".join(
                    f"{self.expression(each)} == {result} ? {self._kind(each)} : "
                    for each in candidates
                )
                return f"({tests}KB_FLOAT)"
        raise AssertionError(node)

    def _number(self, node: ast.expr) -> str:
        text = self.expression(node)
        if "str" in self.kinds(node):
            return f"(kb_need_number(&failure, {self._kind(node)}), {text})"
        return text

    def _integer(self, node: ast.expr) -> str:
        if self.kinds(node) == INT:
            return self.expression(node)
        return f"kb_integer(&failure, {self._number(node)}, {self._kind(node)})"

    def operation(self, node: ast.expr) -> str:
        match node:
            case ast.Constant():
                return "kb_fail(&failure, KB_OVERFLOW)"
            case ast.BinOp():
                return self._arithmetic(node)
            case ast.UnaryOp(op=ast.USub()) if self.kinds(node) == INT:
                return f"kb_sub(&failure, 0, {self._number(node.operand)})"
            case ast.UnaryOp():
                return f"({_UNARY_SIGNS[type(node.op)]}{self._number(node.operand)})"
            case ast.BoolOp():
                sign = " && " if isinstance(node.op, ast.And) else " || "
                return (
                    f"((int64_t)({sign.join(f'{self.expression(v)} != 0' for v in node.values)}))"
                )
            case ast.IfExp():
                branches = f"{self.expression(node.body)} : {self.expression(node.orelse)}"
                return f"({self.expression(node.test)} != 0 ? {branches})"
            case ast.Compare():
                operands = [node.left, *node.comparators]
                pairs = zip(operands, node.ops, node.comparators, strict=False)
                return f"((int64_t)({' && '.join(self._comparison(*pair) for pair in pairs)}))"
            case ast.Call(func=ast.Name(id=name)):
                return self._call(name, node)
        raise AssertionError(node)

    def _arithmetic(self, node: ast.BinOp) -> str:
        name = type(node.op).__name__.lower()
        left, right = self._integer(node.left), self._integer(node.right)
        if isinstance(node.op, ast.BitAnd | ast.BitOr):
            return f"({left} {INFIX[type(node.op)]} {right})"
        on_integers = f"kb_{name}(&failure, {left}, {right})"
        if self.kinds(node) == INT or isinstance(node.op, ast.LShift | ast.RShift):
            return on_integers
        on_floats = (
            f"kb_float_{name}(&failure, {self._number(node.left)}, {self._number(node.right)})"
        )
        if self.kinds(node) == FLOAT:
            return on_floats
        return f"({self._kind(node)} == KB_INT ? (double){on_integers} : {on_floats})"

    def _comparison(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> str:
        sign = INFIX[type(operator)]
        if "str" in self.kinds(left) | self.kinds(right) and sign in ("==", "!="):
            sides = (f"{self.expression(side)}, {self._kind(side)}" for side in (left, right))
            return f"kb_equal(&failure, {', '.join(sides)}) {sign} 1"
        return f"{self._number(left)} {sign} {self._number(right)}"

    def _call(self, name: str, node: ast.Call) -> str:
        first = node.args[0]
        if name == "is_integer":
            return f"((int64_t)({self._kind(first)} == KB_INT))"
        if name == "as_integer":
            return self._integer(first)
        if name == "sizeof":
            return f"kb_sizeof(&failure, {self.expression(first)}, {self._kind(first)})"
        is_integer = self.kinds(node) == INT
        if name in ("min", "max", "clamp"):
            prefix = "kb_" if is_integer else "kb_float_"
            texts = list(map(self._number, node.args))
            if name == "clamp":
                return f"{prefix}max({texts[1]}, {prefix}min({texts[0]}, {texts[2]}))"
            return reduce(lambda a, b: f"{prefix}{name}({a}, {b})", texts)
        if name == "abs" and not is_integer:
            return f"fabs((double){self._number(first)})"
        return f"kb_{name}(&failure, {', '.join(map(self._integer, node.args))})"
