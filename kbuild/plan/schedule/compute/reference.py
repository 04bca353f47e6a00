"""Write formulas as a NumPy expression in f64, which is the reference of a recipe that has none.

It is made from the formulas as they were read, so it shares nothing with their schedule. Every
array in it has all the recipe's axes, in one order, with a length of 1 where it does not vary.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from kbuild.plan.schedule.compute import graph
from kbuild.plan.schedule.compute.formulas import Formulas, axes_of
from kbuild.plan.schedule.compute.graph import Node
from kbuild.plan.schedule.compute.operations import OPERATIONS, Text, number_text, spell
from kbuild.recipe.model import Arg
from kbuild.recipe.scope import Scope
from kbuild.runtime.dtypes import DTYPES, DType

_LONGEST_TEXT = 200  # Python's parser refuses parentheses that nest too deeply.


def write_reference(
    formulas: Formulas, outputs: Sequence[str], scope: Scope
) -> tuple[str, dict[str, str]]:
    """Return an expression whose value is a dict of the `outputs`, and the lets that it needs."""
    writer = _Writer(scope)
    roots = [formulas.stores[name] for name in outputs]
    nodes = graph.walk(roots)
    uses = Counter(operand for node in nodes for operand in node.operands)
    for node in nodes:
        text = writer.text(node)
        if node.operands and (uses[node] > 1 or len(text.text) > _LONGEST_TEXT):
            text = Text(writer.assign(text.text))
        writer.texts[node] = text
    results = [
        f"{name!r}: {writer.stored(root, scope.recipe.buffers[name])}"
        for name, root in zip(outputs, roots, strict=True)
    ]
    last = f"{{{', '.join(results)}}}"
    lets = {name: text for text, name in writer.lets.items()}
    return f"[{', '.join([*writer.steps, last])}][-1]", lets


def _tuple(items: Sequence[object]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class _Writer:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._axes = list(dict.fromkeys(axis for arg in scope.recipe.args for axis in axes_of(arg)))
        self.steps: list[str] = []
        self.lets: dict[str, str] = {}  # by their expressions
        self.texts: dict[Node, Text] = {}

    def assign(self, text: str) -> str:
        name = f"step__{len(self.steps)}"
        self.steps.append(f"({name} := {text})")
        return name

    def _planned(self, expression: str) -> str:
        """A reference sees only plain names, so any other planning expression becomes a let."""
        if expression.isdigit() or expression.isidentifier():
            return expression
        return self.lets.setdefault(expression, f"planned__{len(self.lets)}")

    def _shape(self, axes: frozenset[str]) -> str:
        return _tuple([self._planned(axis) if axis in axes else 1 for axis in self._axes])

    def text(self, node: Node) -> Text:
        operands = [self.texts[operand] for operand in node.operands]
        match node.op:
            case "constant":
                literal = repr(node.detail).replace("inf", "np.inf").replace("nan", "np.nan")
                return number_text(literal)
            case "scalar":
                plain = self._planned(node.detail)
                return Text(f"np.float64({plain})" if node.kind == "float" else plain)
            case "index":
                return Text(
                    f"np.arange({self._planned(node.detail)}).reshape({self._shape(node.axes)})"
                )
            case "load":
                return Text(self._loaded(node))
            case "at":
                return Text(self._at(node))
            case "round_to":
                return Text(self._rounded(operands[0].text, node.operands[0], node.detail))
            case "reduce":
                return Text(self._reduced(node))
            case "power" if node.kind == "int":  # NumPy refuses a negative exponent.
                base, exponent = operands[0].text, self.assign(operands[1].text)
                return Text(f"np.where({exponent} < 0, 0, np.power({base}, abs({exponent})))")
        operation = OPERATIONS[node.op]
        return spell(operation.numpy, operation.precedence, operands)

    def _loaded(self, node: Node) -> str:
        arg = self._scope.recipe.buffers[node.detail]
        own = axes_of(arg)
        text = f"{arg.name}.astype(np.int64)" if node.kind == "int" else arg.name
        order = [own.index(axis) for axis in self._axes if axis in own]
        if order != sorted(order):
            shape = _tuple([self._planned(axis) for axis in own])
            text += f".reshape({shape}).transpose({_tuple(order)})"
        text += f".reshape({self._shape(node.axes)})"
        if arg.is_optional:
            zeros = f"np.zeros({self._shape(node.axes)}, {node.kind!r})"
            return f"({zeros} if {arg.name} is None else {text})"
        return text

    def _at(self, node: Node) -> str:
        """Pad the axis with one element, to which every position outside the axis is sent."""
        value, position = node.operands
        axis, size = self._axes.index(node.detail), self._planned(node.detail)
        shape = self._shape(value.axes - {node.detail})
        filler = f"np.full({shape}, {self.text(graph.outside_value(node.kind)).text})"
        padded = f"np.concatenate([{self.texts[value].text}, {filler}], {axis})"
        at = self.assign(
            f"np.broadcast_to({self.texts[position].text}, {self._shape(position.axes)})"
        )
        inside = f"np.where(({at} >= 0) & ({at} < {size}), {at}, {size})"
        return f"np.take_along_axis({padded}, {inside}, {axis})"

    def _reduced(self, node: Node) -> str:
        (operand,) = node.operands
        value = self.texts[operand].text
        numbers = [self._axes.index(axis) for axis in node.over]
        along = f"axis={_tuple(numbers)}, keepdims=True"
        if node.how == "sum":
            return self._summed(value, node)
        if node.how == "mean":
            return f"({self._summed(value, node)} / np.float64({self._count(node)}))"
        if node.how in ("min", "max"):
            greatest = "np.inf" if node.kind == "float" else str(2**63 - 1)
            initial = greatest if node.how == "min" else f"-{greatest} - 1"
            return f"np.{node.how}({value}, {along}, initial={initial})"
        if node.how == "logsumexp":
            value = self.assign(value)
            largest = self.assign(f"np.max({value}, {along}, initial=-np.inf)")
            shift = self.assign(f"np.where(np.isfinite({largest}), {largest}, 0)")
            total = self._summed(f"np.exp({value} - {shift})", node)
            return f"({shift} + np.log({total}))"
        return f"np.{node.how}({self._as_lines(value, node)}, axis=-1)"

    def _count(self, reduction: Node) -> str:
        return " * ".join(map(self._planned, reduction.over))

    def _as_lines(self, value: str, reduction: Node) -> str:
        """Return `value` with the elements of each result along one more axis, which is last."""
        numbers = [self._axes.index(axis) for axis in reduction.over]
        kept = [number for number in range(len(self._axes)) if number not in numbers]
        shape = f"*{self._shape(reduction.axes)}, {self._count(reduction)}"
        return f"np.transpose({value}, {_tuple([*kept, *numbers])}).reshape({shape})"

    def _summed(self, value: str, reduction: Node) -> str:
        """NumPy adds in pairs only along a contiguous axis, and the copy makes it one.

        Along any other, its own errors would exceed what an f64 kernel is allowed.
        """
        return f"np.sum({self._as_lines(value, reduction)}.copy(), axis=-1)"

    def stored(self, node: Node, output: Arg) -> str:
        """A float output is not rounded here, since the tolerance allows for that."""
        text = self.texts[node].text
        dtype = self._scope.dtype(output)
        if dtype.kind == "bool":
            text = f"np.not_equal({text}, 0)"
        elif dtype.kind == "int":
            text = self._rounded(text, node, dtype.name)
            if dtype == DTYPES["u64"]:  # As an i64, the upper half of its range is negative.
                text += ".astype(np.uint64)"
        own = axes_of(output)
        text = f"np.broadcast_to({text}, {self._shape(frozenset(own))})"
        order = [self._axes.index(axis) for axis in own]
        if order != sorted(order):
            rest = [number for number in range(len(self._axes)) if number not in order]
            text += f".transpose({_tuple([*order, *rest])})"
        return text

    def _rounded(self, text: str, operand: Node, dtype_name: str) -> str:
        dtype = DTYPES[dtype_name]
        if dtype.kind == "int":
            if operand.kind == "float":
                text = self._saturated(f"np.rint(np.nan_to_num({text}))", dtype)
            return f"np.asarray({text}).astype('{dtype.long_name}').astype(np.int64)"
        if dtype.is_storage_only:
            text = f"np.clip({text}, {-dtype.largest}, {dtype.largest})"
        return f"(np.ones(()) * ({text})).astype('{dtype.long_name}').astype(np.float64)"

    def _saturated(self, whole: str, dtype: DType) -> str:
        least, greatest = dtype.limits
        if float(greatest) == greatest:
            return f"np.clip({whole}, {float(least)}, {float(greatest)})"
        # No float is the greatest 64-bit integer, so that is put in after the conversion.
        whole, too_large, name = self.assign(whole), float(greatest), dtype.long_name
        clipped = f"np.clip({whole}, {float(least)}, {math.nextafter(too_large, 0)})"
        return f"np.where({whole} < {too_large}, {clipped}.astype('{name}'), np.{name}({greatest}))"
