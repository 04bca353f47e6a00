"""What a `[reduction]` asks for: its axes, its operands and its fused expressions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.plan.schedule.compute.formulas import axis_name
from kbuild.recipe.expr import Expr, parse
from kbuild.recipe.model import Arg, Word
from kbuild.recipe.names import value_names
from kbuild.recipe.scope import Scope
from kbuild.runtime.dtypes import DTYPES

if TYPE_CHECKING:
    from kbuild.plan.schedule.reduction.schedule import Reduction

Shape = tuple[Expr, ...]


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


class Problem:
    """A reduction of the middle axis of a row-major [outer, length, inner] array."""

    def __init__(self, reduction: Reduction, scope: Scope) -> None:
        inputs = [_input_buffer(scope, word) for word in dict.fromkeys(reduction.inputs)]
        widest = max(inputs, key=lambda arg: len(_sizes(arg.shape or ())))
        self.groups = _group_axes(widest, reduction.over)
        result_shape = self.groups.outer + self.groups.inner
        self.inputs = [(arg, _present_axes(arg, self.groups)) for arg in inputs]
        self.value, self.index = _outputs(reduction, scope, result_shape)
        self.outputs = [arg for arg in (self.value, self.index) if arg]

        self.before = _before(reduction, inputs)
        self.after = reduction.after or parse("value", reduction.where, verbatim=False)
        if reduction.after and self.value is None:
            message = f"`{reduction.op.text}` gives only an index, so `after` has no use"
            raise RecipeError(message, self.after.where)
        # These have the result's shape, and `after` reads them.
        self.late_inputs = _late_inputs(self.after, scope, result_shape)
        _refuse_optional_buffers((*inputs, *self.late_inputs, *self.outputs))
        self._check_names({arg.name for arg in inputs}, scope)

    def _check_names(self, inputs: set[str], scope: Scope) -> None:
        known = value_names(scope.recipe)
        for use in self.before.uses():
            if use.id in scope.recipe.buffers and use.id not in inputs:
                message = f"`{use.id}` is not an input of the reduction"
                raise self.before.error(use, message, "add it to `input`")
        self.before.check_names(known | inputs)
        self.after.check_names(known | {"value", *(arg.name for arg in self.late_inputs)})


def significant_axes(shape: Shape) -> list[int]:
    """Return the positions of the axes whose size is not a literal 1."""
    return [axis for axis, size in enumerate(shape) if axis_name(size.tree) != "1"]


def _sizes(shape: Shape) -> list[str]:
    """Return the significant sizes in one spelling, to compare shapes."""
    return [axis_name(shape[axis].tree) for axis in significant_axes(shape)]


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


def _refuse_optional_buffers(args: Sequence[Arg]) -> None:
    for arg in args:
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
    sizes = [axis_name(size.tree) for size in shape]
    text = axis_name(axis.tree)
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
) -> tuple[Arg | None, Arg | None]:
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
        outputs[role] = arg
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


def _late_inputs(after: Expr, scope: Scope, result_shape: Shape) -> tuple[Arg, ...]:
    late = {}
    for use in after.uses():
        arg = scope.recipe.buffers.get(use.id)
        if arg is None or use.id == "value":
            continue
        if not arg.is_input:
            raise after.error(use, f"`{use.id}` has no value yet", "the reduced value is `value`")
        _check_result_shape(arg, result_shape, after.locate(use))
        late[use.id] = arg
    return tuple(late.values())
