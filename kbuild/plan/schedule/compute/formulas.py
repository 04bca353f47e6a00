"""Turn a recipe's formulas into a graph, for one configuration, and say what is wrong with them."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.plan.schedule.compute import graph
from kbuild.plan.schedule.compute.graph import Node
from kbuild.plan.schedule.compute.operations import FUNCTIONS
from kbuild.recipe.expr import Expr, evaluate
from kbuild.recipe.expr.emit import INFIX
from kbuild.recipe.expr.syntax import comparison_links, free_names
from kbuild.recipe.model import Arg, Word
from kbuild.recipe.scope import Scope
from kbuild.runtime.dtypes import DTYPES, DType

REDUCTIONS = ("sum", "mean", "min", "max", "argmin", "argmax", "logsumexp")
# A recipe's own name hides one of these.
CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi}
_ARITHMETIC: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "modulo",
    ast.Pow: "power",
}
_OTHER_FUNCTIONS = ("abs", "clamp", "index", "at")
# What to write for other libraries' functions. The nearest name here would mostly be a wrong one.
_REWRITES = {
    "where": "`a if test else b`",
    "pow": "`a ** b`",
    "relu": "`max(x, 0)`",
    "round": "`rint(x)`",
    "sign": "`(x > 0) - (x < 0)`",
    "log10": "`log(x) / log(10)`",
    "float": "`f32(x)`",
    "int": "`i64(x)`, which rounds to the nearest integer",
    "softmax": "`exp(x - logsumexp(x, over=d))`",
    "var": "`mean((x - mean(x, over=d)) ** 2, over=d)`",
}


@dataclass
class Formulas:
    """What one configuration computes."""

    stores: dict[str, Node]  # the value of each output
    real: DType  # what floats are computed in
    names: dict[Node, str] = field(default_factory=dict)
    places: dict[Node, Location] = field(default_factory=dict)


def axis_name(size: ast.expr) -> str:
    return size.id if isinstance(size, ast.Name) else ast.unparse(size)


def numbered_axes(arg: Arg) -> list[tuple[int, str]]:
    """Return the position and name of each axis of a buffer. A literal 1 is no axis."""
    named = enumerate(axis_name(size.tree) for size in arg.shape or ())
    return [(position, name) for position, name in named if name != "1"]


def axes_of(arg: Arg) -> tuple[str, ...]:
    return tuple(name for _, name in numbered_axes(arg))


def show_axes(axes: Sequence[str] | frozenset[str]) -> str:
    ordered = sorted(axes) if isinstance(axes, frozenset) else axes
    return f"[{', '.join(ordered)}]"


def value_uses(formula: Expr) -> Iterator[ast.Name]:
    """Yield the names that stand for values, and not those that say which axis is meant."""
    axes: set[ast.AST] = set()
    for node in ast.walk(formula.tree):
        match node:
            case ast.keyword(arg="over"):
                axes.update(ast.walk(node))
            case ast.Call(func=ast.Name(id="index")):
                axes.update(ast.walk(node))
    return (use for use in formula.uses() if use not in axes)


def read_formulas(formulas: Mapping[str, Expr], scope: Scope) -> Formulas:
    """`scope` has the configuration's compile-time values."""
    buffers = [arg for arg in scope.recipe.args if arg.shape is not None]
    is_double = any(scope.dtype(arg) == DTYPES["f64"] for arg in buffers)
    result = Formulas({}, DTYPES["f64" if is_double else "f32"])
    values: dict[str, Node] = {}
    for arg in buffers:
        _check_buffer(arg, scope)
        if arg.is_input:
            values[arg.name] = graph.load(arg.name, scope.dtype(arg).kind, axes_of(arg))
    all_axes = list(dict.fromkeys(axis for arg in buffers for axis in axes_of(arg)))
    for key, formula in formulas.items():
        reader = FormulaReader(formula, scope, values, all_axes, result)
        value = values[key] = reader.read(formula.tree)
        if value.operands and value.op != "load":
            result.names.setdefault(value, key)
        if output := scope.recipe.buffers.get(key):
            _check_fits(value, output, formula)
            result.stores[key] = value
    return result


def _check_buffer(arg: Arg, scope: Scope) -> None:
    axes = axes_of(arg)
    if twice := [axis for axis in axes if axes.count(axis) > 1]:
        message = f"`{arg.name}` has the axis `{twice[0]}` twice, and formulas know axes by name"
        hint = 'give the two sizes different names, and add require = "m == n"'
        raise RecipeError(message, arg.where, hint)
    if arg.is_input and scope.dtype(arg) == DTYPES["u64"]:
        message = f"integers are computed as i64, which cannot hold every u64 of `{arg.name}`"
        raise RecipeError(message, arg.where, "declare it i64")


def _check_fits(value: Node, output: Arg, formula: Expr) -> None:
    if extra := sorted(value.axes - set(axes_of(output))):
        message = (
            f"this varies along `{extra[0]}`, and `{output.name}` is {show_axes(axes_of(output))}"
        )
        hint = f"reduce it, as in sum(..., over={extra[0]}), or give `{output.name}` that axis"
        raise RecipeError(message, formula.where, hint)


class FormulaReader:
    """Reads one formula. `values` has the inputs and the keys before it."""

    def __init__(
        self,
        formula: Expr,
        scope: Scope,
        values: Mapping[str, Node],
        all_axes: Sequence[str],
        result: Formulas,
    ) -> None:
        self._formula = formula
        self._scope = scope
        self._values = values
        self._all_axes = all_axes
        self._result = result

    def read(self, node: ast.expr) -> Node:
        value = self._constant(node) if self._is_constant(node) else self._computed(node)
        self._result.places.setdefault(value, self._formula.locate(node))
        return value

    def _is_constant(self, node: ast.expr) -> bool:
        has_call = any(isinstance(part, ast.Call) for part in ast.walk(node))
        return not has_call and free_names(node) <= self._scope.values.keys() - self._values.keys()

    def _constant(self, node: ast.expr) -> Node:
        value = evaluate(self._formula, self._scope.lookup, node)
        if isinstance(value, str):
            raise self._formula.error(node, f"{value!r} is text, and a number is needed here")
        return graph.constant(value)

    def _computed(self, node: ast.expr) -> Node:
        match node:
            case ast.Name(id=name):
                return self._named(node, name)
            case ast.BinOp():
                return self._binary(node)
            case ast.UnaryOp(op=ast.Not()):
                return graph.logical("not", self.read(node.operand))
            case ast.UnaryOp(op=sign):
                operand = self.read(node.operand)
                return -operand if isinstance(sign, ast.USub) else operand
            case ast.BoolOp(op=op):
                join = functools.partial(graph.logical, "and" if isinstance(op, ast.And) else "or")
                return functools.reduce(join, map(self.read, node.values))
            case ast.IfExp():
                test = self.read(node.test)
                if test.op == "constant":  # The other branch need not suit this configuration.
                    return self.read(node.body if test.detail else node.orelse)
                return graph.where(test, self.read(node.body), self.read(node.orelse))
            case ast.Compare():
                tests = (
                    graph.compare(INFIX[type(sign)], self.read(left), self.read(right))
                    for left, sign, right in comparison_links(node)
                )
                return functools.reduce(functools.partial(graph.logical, "and"), tests)
            case ast.Call(func=ast.Name(id=name)):
                return self._call(node, name)
        raise AssertionError(node)

    def _named(self, node: ast.expr, name: str) -> Node:
        recipe = self._scope.recipe
        if name in self._values:
            return self._values[name]
        if name in CONSTANTS and name not in (*recipe.lets, *recipe.scalars, *recipe.dimensions):
            return graph.constant(CONSTANTS[name])
        kind = self._scope.kind_of_name(name)
        if kind == "str":
            raise self._formula.error(node, f"`{name}` is text, and a number is needed here")
        return graph.scalar(name, kind)

    def _binary(self, node: ast.BinOp) -> Node:
        left, right = self.read(node.left), self.read(node.right)
        if isinstance(node.op, ast.Div):
            return left / right
        if op := _ARITHMETIC.get(type(node.op)):
            has_minus = right.op == "negate" or (right.op == "constant" and right.detail < 0)
            if op == "power" and has_minus:
                left = graph.as_kind(left, "float")
            return graph.arithmetic(op, left, right)
        if "float" in (left.kind, right.kind):
            raise self._formula.error(node, f"`{INFIX[type(node.op)]}` needs integers")
        return graph.arithmetic(INFIX[type(node.op)], left, right)

    def _call(self, node: ast.Call, name: str) -> Node:
        if name == "at":
            return self._at(node)
        if name in REDUCTIONS and (node.keywords or name not in ("min", "max")):
            return self._reduction(node, name)
        if name in ("min", "max"):
            if len(node.args) < 2:
                hint = f"write {name}(a, b) for two values, or {name}(x, over=d) along an axis"
                raise self._formula.error(node, f"`{name}` of one value needs `over`", hint)
            join = functools.partial(graph.arithmetic, f"{name}imum")
            return functools.reduce(join, map(self.read, node.args))
        dtype = None if name in (*FUNCTIONS, *_OTHER_FUNCTIONS) else self._dtype(node, name)
        self._need_arguments(node, name, 3 if name == "clamp" else 1)
        if name == "index":
            return graph.index(self._axis(node.args[0], self._all_axes, "any buffer"))
        value, *limits = map(self.read, node.args)
        if dtype:
            return graph.round_to(value, dtype)
        if name == "clamp":
            capped = graph.arithmetic("minimum", value, limits[1])
            return graph.arithmetic("maximum", capped, limits[0])
        return graph.arithmetic(name, value) if name == "abs" else graph.function(name, value)

    def _dtype(self, node: ast.Call, name: str) -> DType:
        if name not in DTYPES and not isinstance(self._scope.values.get(name), str):
            known = (*FUNCTIONS, *REDUCTIONS, *_OTHER_FUNCTIONS, *DTYPES)
            hint = f"write {_REWRITES[name]}" if name in _REWRITES else suggest(name, known)
            raise self._formula.error(node.func, f"unknown function `{name}`", hint)
        return self._scope.resolve_dtype(Word(name, self._formula.locate(node.func)))

    def _need_arguments(self, node: ast.Call, name: str, count: int) -> None:
        if node.keywords:
            raise self._formula.error(node, f"`{name}` takes no `{node.keywords[0].arg}=`")
        if len(node.args) != count:
            message = f"`{name}` takes {count} argument(s), not {len(node.args)}"
            raise self._formula.error(node, message)

    def _axis(self, node: ast.expr, axes: Sequence[str], owner: str) -> str:
        name = axis_name(node)
        if name not in axes:
            hint = f"there are {show_axes(axes)}" if axes else "there are none"
            raise self._formula.error(node, f"`{name}` is not an axis of {owner}", hint)
        return name

    def _own_axes(self, value: Node) -> list[str]:
        """Return a value's axes in its widest input's order, by which argmax numbers positions."""
        loads = (each for each in graph.walk([value]) if each.op == "load")
        widest = max(loads, key=lambda each: len(each.axes & value.axes), default=None)
        first = axes_of(self._scope.recipe.buffers[widest.detail]) if widest else ()
        return [axis for axis in dict.fromkeys((*first, *self._all_axes)) if axis in value.axes]

    def _reduction(self, node: ast.Call, name: str) -> Node:
        if len(node.args) != 1 or [keyword.arg for keyword in node.keywords] != ["over"]:
            message = f"`{name}` takes one value, and the axes to reduce"
            hint = f"write {name}(x, over=d), or {name}(x, over=(a, b))"
            raise self._formula.error(node, message, hint)
        value, listed = self.read(node.args[0]), node.keywords[0].value
        items = listed.elts if isinstance(listed, ast.Tuple) else [listed]
        own = self._own_axes(value)
        over = [self._axis(item, own, "this value") for item in items]
        if len(set(over)) < len(over) or not over:
            raise self._formula.error(listed, "`over` lists one axis or more, each only once")
        return graph.reduce(name, value, [axis for axis in own if axis in over])

    def _at(self, node: ast.Call) -> Node:
        if len(node.args) != 1 or not node.keywords:
            message = "`at` takes one value, and a position on one of its axes"
            raise self._formula.error(node, message, "write at(x, d=position)")
        value = self.read(node.args[0])
        own = self._own_axes(value)
        named = {keyword.arg for keyword in node.keywords}
        unnamed = [axis for axis in own if not axis.isidentifier()]
        for keyword in node.keywords:
            if keyword.arg not in own and unnamed:
                message = f"`{keyword.arg}` is not an axis of this value, which is {show_axes(own)}"
                hint = f'name the axis: declare it as `d`, with let = {{ d = "{unnamed[0]}" }}'
                raise self._formula.error(node, message, hint)
            axis = self._axis(
                ast.copy_location(ast.Name(str(keyword.arg)), keyword), own, "this value"
            )
            if isinstance(keyword.value, ast.Tuple):
                raise self._formula.error(keyword.value, "a position is one integer")
            position = self.read(keyword.value)
            if position.kind == "float":
                hint = "use `//` for `/`, or round it with i64(...)"
                raise self._formula.error(keyword.value, "a position must be an integer", hint)
            if position.axes & named - {axis}:
                message = "this position depends on another axis that the same `at` sets"
                raise self._formula.error(keyword.value, message, "write one `at` inside another")
            value = graph.at(value, axis, graph.as_kind(position, "int"))
        return value
