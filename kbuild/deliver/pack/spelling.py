"""A script's expressions in Python and in C. Both have 64-bit integers, and fail on overflow."""

from __future__ import annotations

import ast
import contextlib
import math
from functools import partial, reduce

from kbuild.base.errors import RecipeError
from kbuild.build.toolchain.cpp import c_string
from kbuild.deliver.pack.names import identifier
from kbuild.deliver.pack.script import Script, Step
from kbuild.recipe.expr import Expr, Kind, Value, evaluate, infer
from kbuild.recipe.expr.emit import INFIX
from kbuild.recipe.expr.syntax import free_names
from kbuild.recipe.scope import PLACEHOLDER
from kbuild.runtime.dtypes import DTYPES

_SIGNS = {**INFIX, ast.FloorDiv: "//", ast.Mod: "%"}


class Speller:
    def __init__(self, script: Script) -> None:
        self.script = script
        self._variables = {
            n: f"v{i}_{identifier(n).removeprefix('step_')}" for i, n in enumerate(script.kinds)
        }

    def name(self, name: str) -> str:
        """A value, by its name."""
        return self._variables.get(name) or self.literal(self.script.constants[name])

    def kind(self, node: ast.expr) -> Kind:
        return infer(node, self.script.kind_of)

    def spell(self, expr: Expr, node: ast.expr | None = None) -> str:
        node, constants = node or expr.tree, self.script.constants
        if free_names(node) <= constants.keys():
            with contextlib.suppress(RecipeError):
                return self.literal(evaluate(expr, constants.__getitem__, node))
        if isinstance(node, ast.Constant):
            raise expr.error(node, "the result does not fit in 64 bits")
        return self.name(node.id) if isinstance(node, ast.Name) else self.compound(expr, node)

    def literal(self, value: Value) -> str:
        raise NotImplementedError

    def compound(self, expr: Expr, node: ast.expr) -> str:
        raise NotImplementedError


class PythonSpeller(Speller):
    def literal(self, value: Value) -> str:
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        return f"({value!r})" if repr(value).startswith("-") else repr(value)

    def compound(self, expr: Expr, node: ast.expr) -> str:
        part = partial(self.spell, expr)

        match node:
            case ast.BinOp(op=ast.Pow() | ast.LShift()):
                function = "power" if isinstance(node.op, ast.Pow) else "shift_left"
                return f"fit({function}({part(node.left)}, {part(node.right)}))"
            case ast.BinOp():
                return f"fit({part(node.left)} {_SIGNS[type(node.op)]} {part(node.right)})"
            case ast.UnaryOp():
                sign = {ast.USub: "fit(-", ast.UAdd: "(+", ast.Not: "(not "}[type(node.op)]
                return f"{sign}{part(node.operand)})"
            case ast.BoolOp():
                joint = " and " if isinstance(node.op, ast.And) else " or "
                return f"bool({joint.join(map(part, node.values))})"
            case ast.IfExp():
                return f"({part(node.body)} if {part(node.test)} else {part(node.orelse)})"
            case ast.Compare():
                steps = zip(node.ops, node.comparators, strict=True)
                rest = "".join(f" {_SIGNS[type(op)]} {part(other)}" for op, other in steps)
                return f"({part(node.left)}{rest})"
            case ast.Call(func=ast.Name(id=name)):
                return f"fit(F[{name!r}]({', '.join(map(part, node.args))}))"
        raise AssertionError(node)

    def step(self, step: Step) -> str:
        value, guard = self.spell(step.expr), self.name(step.guard) if step.guard else "True"
        if step.name:
            value = f"index({value})" if step.is_whole else value
            return f"{self.name(step.name)} = {value}" + f" if {guard} else 0" * (guard != "True")
        parts = PLACEHOLDER.split(step.message)
        texts = (
            f"str({self.spell(self.script.parse(p))})" if i % 2 else repr(p)
            for i, p in enumerate(parts)
            if p
        )
        test = f"{guard} and " * (guard != "True") + f"not {value}"
        return f"if {test}: raise ValueError({' + '.join(texts)})"


class CSpeller(Speller):
    """Every value is an `int64_t` or a `double`. Arithmetic that fails sets `bad`."""

    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self._words = {"": 0}

    def literal(self, value: Value) -> str:
        if isinstance(value, str):  # a number for each word, whose low bits are a dtype's size
            size = DTYPES[value].size if value in DTYPES else 0
            return f"INT64_C({self._words.setdefault(value, 16 * len(self._words) + size)})"
        if isinstance(value, float):
            return f"({value.hex().replace('inf', 'INFINITY').replace('nan', 'NAN')})"
        return "INT64_MIN" if value == -(2**63) else f"((int64_t){int(value)})"

    def compound(self, expr: Expr, node: ast.expr) -> str:
        part = partial(self.spell, expr)

        def whole(child: ast.expr) -> str:
            return f"kb_whole(&bad, {part(child)})" if self.kind(child) == "float" else part(child)

        is_float = self.kind(node) == "float"
        match node:
            case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult()) if is_float:
                return f"((double){part(node.left)} {INFIX[type(node.op)]} {part(node.right)})"
            case ast.BinOp(op=ast.Div() | ast.FloorDiv() | ast.Mod() | ast.Pow()) if is_float:
                function = type(node.op).__name__.lower()
                return f"kb_real_{function}(&bad, {part(node.left)}, {part(node.right)})"
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
                return f"({whole(node.left)} {INFIX[type(node.op)]} {whole(node.right)})"
            case ast.BinOp():
                function = type(node.op).__name__.lower()
                return f"kb_{function}(&bad, {whole(node.left)}, {whole(node.right)})"
            case ast.UnaryOp(op=ast.USub()) if not is_float:
                return f"kb_sub(&bad, 0, {part(node.operand)})"
            case ast.UnaryOp():
                sign = {ast.USub: "-", ast.UAdd: "+", ast.Not: "(int64_t)!"}[type(node.op)]
                return f"({sign}{part(node.operand)})"
            case ast.BoolOp():
                joint = " && " if isinstance(node.op, ast.And) else " || "
                return f"(int64_t)({joint.join(f'{part(each)} != 0' for each in node.values)})"
            case ast.IfExp():
                return f"({part(node.test)} != 0 ? {part(node.body)} : {part(node.orelse)})"
            case ast.Compare():
                texts = list(map(part, (node.left, *node.comparators)))
                steps = zip(texts, node.ops, texts[1:], strict=False)
                return (
                    f"(int64_t)({' && '.join(f'{a} {INFIX[type(op)]} {b}' for a, op, b in steps)})"
                )
            case ast.Call(func=ast.Name(id="min" | "max" | "clamp" as name)):
                texts, prefix = list(map(part, node.args)), "kb_real_" if is_float else "kb_"
                if name == "clamp":
                    return f"{prefix}max({texts[1]}, {prefix}min({texts[0]}, {texts[2]}))"
                return reduce(lambda a, b: f"{prefix}{name}({a}, {b})", texts)
            case ast.Call(func=ast.Name(id="abs")) if is_float:
                return f"fabs({part(node.args[0])})"
            case ast.Call(func=ast.Name(id=name)):
                return f"kb_{name}(&bad, {', '.join(map(whole, node.args))})"
        raise AssertionError(node)

    def type_of(self, name: str) -> str:
        return "double" if self.script.kind_of(name) == "float" else "int64_t"

    def step(self, step: Step) -> str:
        value, guard = self.spell(step.expr), self.name(step.guard) if step.guard else "1"
        if not step.name:
            message = c_string(PLACEHOLDER.sub("...", step.message))
            return f"if ({guard} && !{value} && !bad) return kb_refuse({message});"
        if step.is_whole and self.kind(step.expr.tree) == "float":
            value = f"kb_whole(&bad, {value})"
        value = f"{guard} ? {value} : 0" if step.guard else value
        return f"KB_VALUE {self.type_of(step.name)} {self.name(step.name)} = {value};"
