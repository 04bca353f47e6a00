"""What a `[reduction]` computes: its axes, operands, types and fused expressions.

`kbuild/reduction.cu.j2` reads a `Problem`'s attributes by name, and users may have copied it.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.recipe.expr import Expr, Kind, parse
from kbuild.recipe.expr.emit import Emitter, variable
from kbuild.recipe.model import Arg, Word
from kbuild.recipe.names import value_names
from kbuild.recipe.scope import Scope
from kbuild.runtime.dtypes import DTYPES, DType

if TYPE_CHECKING:
    from kbuild.plan.schedule.reduction.schedule import Reduction

Shape = tuple[Expr, ...]
_VECTOR_BYTES = 16
_MAX_VECTOR_ELEMENTS = 8


class AxisGroups(NamedTuple):
    """A shape, cut into the axes before, along and after `over`."""

    outer: Shape
    reduced: Shape
    inner: Shape


class PresentAxes(NamedTuple):
    """The groups of axes that an input has. It is broadcast along the others."""

    outer: bool = False
    reduced: bool = False
    inner: bool = False


class ReductionOperand(NamedTuple):
    """A parameter of the kernels."""

    name: str
    dtype: DType
    axes: PresentAxes = PresentAxes()

    @property
    def variable(self) -> str:
        """The C++ variable through which a fused expression reads it."""
        return variable(self.name)


class Problem:
    """A reduction of the middle axis of a row-major [outer, length, inner] array."""

    def __init__(self, reduction: Reduction, scope: Scope) -> None:
        words = dict.fromkeys(reduction.inputs)
        inputs = [_input_buffer(scope, word) for word in words]
        widest = max(inputs, key=lambda arg: len(_sizes(arg.shape or ())))
        groups = _group_axes(widest, reduction.over)
        result_shape = groups.outer + groups.inner

        self.op = reduction.op.text.removeprefix("arg")  # argmax is max with only an index
        self.outer, self.reduced, self.inner = groups
        self.inputs = tuple(
            ReductionOperand(arg.name, scope.dtype(arg), _present_axes(arg, groups))
            for arg in inputs
        )
        self.value, self.index = _outputs(reduction, scope, result_shape)

        before = _before(reduction, inputs)
        after = reduction.after or parse("value", reduction.where, verbatim=False)
        if reduction.after and self.value is None:
            message = f"`{reduction.op.text}` gives only an index, so `after` has no use"
            raise RecipeError(message, after.where)
        # These have the result's shape, and `after` reads them.
        self.late_inputs = _late_inputs(after, scope, result_shape)
        _refuse_optional_buffers(scope, (*self.inputs, *self.late_inputs, *self.outputs))
        known = value_names(scope.recipe)
        self._check_names(before, after, known, scope)

        self.real = self._real_type()  # what floats are computed in
        used = (before.names | (after.names - {"value"})) & known
        self.scalars = tuple(
            _scalar(name, scope, self.real, before if name in before.names else after)
            for name in sorted(used - scope.values.keys())
        )
        kinds: dict[str, Kind] = {
            operand.name: "float" if operand.dtype.kind == "float" else "int"
            for operand in (*self.inputs, *self.late_inputs, *self.scalars)
        }

        before_emitter = Emitter(before, kinds, scope.values)
        if self.op == "logsumexp" or before_emitter.kind(before.tree) == "float":
            self.accumulator = self.result = self.real
        else:
            self.accumulator = self._integer_accumulator(reduction)
            self.result = DTYPES["f64"] if self.op == "mean" else self.accumulator
        after_emitter = Emitter(after, {**kinds, "value": self.result.kind}, scope.values)
        value = self.value
        if value and value.dtype.kind != "float" and after_emitter.kind(after.tree) == "float":
            message = f"the result is a float, and `{value.name}` is {value.dtype}"
            raise RecipeError(message, reduction.outputs[0].where, f"declare `{value.name}` as f32")
        # The fused expressions, in C++.
        self.before = before_emitter.emit(before.tree)
        self.after = after_emitter.emit(after.tree)

    def _check_names(self, before: Expr, after: Expr, known: set[str], scope: Scope) -> None:
        inputs = {operand.name for operand in self.inputs}
        for use in before.uses():
            if use.id in scope.recipe.buffers and use.id not in inputs:
                message = f"`{use.id}` is not an input of the reduction"
                raise before.error(use, message, "add it to `input`")
        before.check_names(known | inputs)
        after.check_names(known | {"value", *(operand.name for operand in self.late_inputs)})

    def _real_type(self) -> DType:
        """Return f32, unless an input or the output has more precision than that."""
        dtypes = [DTYPES["f32"], *(operand.dtype for operand in self.inputs)]
        if self.value:
            dtypes.append(self.value.dtype)
        return max(dtypes, key=lambda dtype: dtype.precision)

    def _integer_accumulator(self, reduction: Reduction) -> DType:
        """Return i64, except for an extreme of plain i32 elements, which cannot overflow."""
        is_plain_i32 = reduction.before is None and self.inputs[0].dtype == DTYPES["i32"]
        return DTYPES["i32" if is_plain_i32 and self.op in ("min", "max") else "i64"]

    @property
    def outputs(self) -> list[ReductionOperand]:
        return [operand for operand in (self.value, self.index) if operand]

    @property
    def width(self) -> int:
        """The elements in one vector load."""
        if self.inner:
            contiguous = [operand for operand in self.inputs if operand.axes.inner]
        else:
            contiguous = [operand for operand in self.inputs if operand.axes.reduced]
        element_bytes = max(operand.dtype.size for operand in contiguous)
        return min(_MAX_VECTOR_ELEMENTS, _VECTOR_BYTES // element_bytes)

    @property
    def state_bytes(self) -> int:
        """The size of one partial result in shared memory."""
        return self.accumulator.size * (2 if self.extra else 1)

    @property
    def max_threads(self) -> int:
        """A block of 1024 has 64 registers a thread, too few for the states of several columns."""
        return 512 if self.inner else 1024

    @property
    def extra(self) -> DType | None:
        """The type of what a partial result holds beside its value: an index, or a sum."""
        if self.index:
            return DTYPES["u32"]
        return self.accumulator if self.op == "logsumexp" else None


def significant_axes(shape: Shape) -> list[int]:
    """Return the positions of the axes whose size is not a literal 1."""
    return [axis for axis, size in enumerate(shape) if _spelling(size) != "1"]


def _sizes(shape: Shape) -> list[str]:
    """Return the significant sizes in one spelling, to compare shapes."""
    return [_spelling(shape[axis]) for axis in significant_axes(shape)]


def _spelling(size: Expr) -> str:
    return size.tree.id if isinstance(size.tree, ast.Name) else ast.unparse(size.tree)


def _show(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _input_buffer(scope: Scope, word: Word) -> Arg:
    inputs = {name: arg for name, arg in scope.recipe.buffers.items() if arg.is_input}
    if word.text not in inputs:
        message = f"`{word.text}` is not an input buffer in `args`"
        raise RecipeError(message, word.where, suggest(word.text, inputs))
    arg = inputs[word.text]
    if scope.dtype(arg) == DTYPES["u64"]:
        message = f"integers are reduced as i64, which cannot hold every u64 of `{word.text}`"
        raise RecipeError(message, word.where, "declare it i64")
    if arg.is_output:
        raise RecipeError(f"a reduction cannot overwrite its input `{word.text}`", word.where)
    return arg


def _refuse_optional_buffers(scope: Scope, operands: Sequence[ReductionOperand]) -> None:
    for operand in operands:
        arg = scope.recipe.buffers[operand.name]
        if arg.is_optional:
            message = f"a reduction always uses `{arg.name}`, so it cannot be optional"
            raise RecipeError(message, arg.where, "remove `optional`")


def _group_axes(arg: Arg, over: Shape) -> AxisGroups:
    shape = arg.shape or ()
    positions = sorted(_position(arg, axis) for axis in over)
    start, stop = positions[0], positions[-1] + 1
    if positions != list(range(start, stop)):
        message = "the axes of `over` must be distinct and next to each other"
        raise RecipeError(message, over[-1].where)
    inner = shape[stop:] if _sizes(shape[stop:]) else ()
    return AxisGroups(shape[:start], shape[start:stop], inner)


def _position(arg: Arg, axis: Expr) -> int:
    """Return the axis of `arg` that an item of `over` means: by its size, or by its number."""
    shape = arg.shape or ()
    sizes = [_spelling(size) for size in shape]
    text = _spelling(axis)
    is_quoted = axis.verbatim  # `over = "2"` is a size, and `over = 2` is a position
    if is_quoted and sizes.count(text) == 1:
        return sizes.index(text)
    if not is_quoted and text.lstrip("-").isdigit() and -len(shape) <= int(text) < len(shape):
        return int(text) % len(shape)
    if text in sizes:
        message = f"`{arg.name}` has the axis `{text}` twice"
        raise RecipeError(message, axis.where, "give the axis by its position, such as over = 1")
    message = f"`{axis}` is not an axis of `{arg.name}`, which is {_show(shape)}"
    raise RecipeError(message, axis.where, suggest(text, sizes))


def _present_axes(arg: Arg, groups: AxisGroups) -> PresentAxes:
    """Find the one choice of groups that makes up the shape of `arg`."""
    own_sizes = _sizes(arg.shape or ())
    group_sizes = [_sizes(group) for group in groups]
    # Choices that differ only in an empty group are the same. The first counts it as present.
    matches: dict[tuple[int, ...], PresentAxes] = {}
    for present in itertools.product((True, False), repeat=3):
        chosen = tuple(index for index in range(3) if present[index] and group_sizes[index])
        if [size for index in chosen for size in group_sizes[index]] == own_sizes:
            matches.setdefault(chosen, PresentAxes(*present))
    if len(matches) != 1:
        whole = _show(groups.outer + groups.reduced + groups.inner)
        fault = "fits more than one way into" if matches else "does not fit"
        message = f"`{arg.name}` is {_show(arg.shape or ())}, which {fault} {whole}"
        hint = "it must have all or none of the axes before, along and after `over`, by name"
        raise RecipeError(message, arg.where, hint)
    return next(iter(matches.values()))


def _check_result_shape(arg: Arg, result_shape: Shape, where: Location) -> None:
    shape = arg.shape or ()
    if _sizes(shape) != _sizes(result_shape):
        message = f"`{arg.name}` is {_show(shape)}, and the result is {_show(result_shape)}"
        raise RecipeError(message, where, f"declare `{arg.name}` with the result's axes")


def _outputs(
    reduction: Reduction, scope: Scope, result_shape: Shape
) -> tuple[ReductionOperand | None, ReductionOperand | None]:
    """Return the outputs that get the value and the index. Either may be None."""
    op = reduction.op.text
    words = reduction.outputs
    if op in ("min", "max"):
        roles = ["value", "index"]
        wanted = "a value and, optionally, a separate index"
    else:
        roles = ["index" if op.startswith("arg") else "value"]
        wanted = "one output"
    if len(words) > len(roles) or len(set(words)) < len(words):
        raise RecipeError(f"`{op}` has {wanted}", words[-1].where)

    buffers = {name: arg for name, arg in scope.recipe.buffers.items() if arg.is_output}
    outputs = {}
    for role, word in zip(roles, words, strict=False):
        if word.text not in buffers:
            message = f"`{word.text}` is not an `out` buffer in `args`"
            raise RecipeError(message, word.where, suggest(word.text, buffers))
        arg = buffers[word.text]
        _check_result_shape(arg, result_shape, word.where)
        dtype = scope.dtype(arg)
        if role == "index" and not (dtype.kind == "int" and dtype.size >= 4):
            message = f"the index `{arg.name}` cannot be {dtype}"
            raise RecipeError(message, word.where, "declare it i64 or i32")
        outputs[role] = ReductionOperand(arg.name, dtype)
    for arg in buffers.values():
        if all(arg.name != word.text for word in words):
            hint = "add it to `outputs`, or remove it"
            raise RecipeError(f"nothing writes `{arg.name}`", arg.where, hint)
    return outputs.get("value"), outputs.get("index")


def _before(reduction: Reduction, inputs: Sequence[Arg]) -> Expr:
    """Return the expression of each element, which by default is the only input itself."""
    if reduction.before is None:
        if len(inputs) > 1:
            message = "several inputs need a `before` that combines them"
            hint = f'add before = "{" * ".join(arg.name for arg in inputs)}", for example'
            raise RecipeError(message, reduction.inputs[1].where, hint)
        return parse(inputs[0].name, inputs[0].where)
    for word in reduction.inputs:
        if word.text not in reduction.before.names:
            raise RecipeError(f"`before` does not use the input `{word.text}`", word.where)
    return reduction.before


def _late_inputs(after: Expr, scope: Scope, result_shape: Shape) -> tuple[ReductionOperand, ...]:
    late = {}
    for use in after.uses():
        arg = scope.recipe.buffers.get(use.id)
        if arg is None or use.id == "value":
            continue
        if not arg.is_input:
            raise after.error(use, f"`{use.id}` has no value yet", "the reduced value is `value`")
        _check_result_shape(arg, result_shape, after.locate(use))
        late[use.id] = ReductionOperand(arg.name, scope.dtype(arg))
    return tuple(late.values())


def _scalar(name: str, scope: Scope, real: DType, user: Expr) -> ReductionOperand:
    """Return the parameter that carries a run-time value to the expression `user`."""
    if declared := scope.recipe.scalars.get(name):
        return ReductionOperand(name, scope.dtype(declared))
    kind = scope.kind_of_name(name)
    if kind == "str":
        raise RecipeError(f"`{name}` is text, and a number is needed here", user.where)
    return ReductionOperand(name, real if kind == "float" else DTYPES["i64"])
