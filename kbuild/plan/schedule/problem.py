"""What a `[reduction]` computes: its axes, operands, types and fused expressions."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.recipe.expr import Expr, Kind, parse
from kbuild.recipe.expr.emit import Emitter, variable
from kbuild.recipe.model import Arg, Reduction, Word
from kbuild.recipe.names import value_names
from kbuild.recipe.scope import Scope
from kbuild.runtime.dtypes import DTYPES, DType

Shape = tuple[Expr, ...]
VECTOR_BYTES = 16


@dataclass(frozen=True)
class Operand:
    """A kernel parameter, and the variable that a fused expression reads from it."""

    name: str
    dtype: DType
    axes: tuple[bool, bool, bool] = (False, False, False)  # has it outer, reduced, inner?

    @property
    def variable(self) -> str:
        return variable(self.name)


@dataclass(frozen=True)
class Problem:
    """A reduction of the middle axis of a row-major [outer, length, inner] array."""

    op: str
    outer: Shape
    reduced: Shape
    inner: Shape
    inputs: tuple[Operand, ...]
    late_inputs: tuple[Operand, ...]  # shaped like the output, and read by `after`
    scalars: tuple[Operand, ...]
    value: Operand | None
    index: Operand | None
    real: DType
    accumulator: DType
    result: DType
    before: str  # C++
    after: str

    @property
    def width(self) -> int:
        """Elements in one vector load."""
        contiguous = [i for i in self.inputs if i.axes[2 if self.inner else 1]]
        return min(8, VECTOR_BYTES // max(operand.dtype.size for operand in contiguous))

    @property
    def state_bytes(self) -> int:
        return self.accumulator.size * (2 if self.extra else 1)

    @property
    def max_threads(self) -> int:
        """A block of 1024 has 64 registers a thread, too few for the states of several columns."""
        return 512 if self.inner else 1024

    @property
    def extra(self) -> DType | None:
        """The type of what a partial result holds beside its value."""
        return DTYPES["u32"] if self.index else self.accumulator if self.op == "logsumexp" else None


def _signature(shape: Shape) -> list[str]:
    """The sizes, spelled uniformly. Those that are literally 1 do not count."""
    return [text for size in shape if (text := ast.unparse(size.tree)) != "1"]


def _show(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def analyse(reduction: Reduction, scope: Scope) -> Problem:
    inputs = [_buffer(scope, word, is_input=True) for word in dict.fromkeys(reduction.inputs)]
    widest = max(inputs, key=lambda arg: len(_signature(arg.shape or ())))
    parts = _split_axes(widest, reduction.over)
    kept = parts[0] + parts[2]
    operands = tuple(Operand(arg.name, scope.dtype(arg), _axes_of(arg, parts)) for arg in inputs)
    op = reduction.op.text.removeprefix("arg")
    value, index = _outputs(reduction, scope, kept)

    if reduction.before is None and len(inputs) > 1:
        hint = f'add before = "{" * ".join(arg.name for arg in inputs)}", for example'
        raise RecipeError(
            "several inputs need a `before` that combines them", reduction.inputs[1].where, hint
        )
    before = reduction.before or parse(widest.name, widest.where)
    after = reduction.after or parse("value", reduction.where, verbatim=False)
    if reduction.after and value is None:
        raise RecipeError(
            f"`{reduction.op.text}` gives only an index, so `after` has no use", after.where
        )
    for word in reduction.inputs:
        if word.text not in before.names:
            raise RecipeError(f"`before` does not use the input `{word.text}`", word.where)
    late = _late_inputs(after, scope, kept)
    names = value_names(scope.recipe)
    for use in before.uses():
        if use.id in scope.recipe.buffers and all(use.id != arg.name for arg in inputs):
            raise before.error(
                use, f"`{use.id}` is not an input of the reduction", "add it to `input`"
            )
    before.check_names(names | {arg.name for arg in inputs})
    after.check_names(names | {"value", *(operand.name for operand in late)})

    is_wide = any(
        operand.dtype.name == "f64" for operand in (*operands, *([value] if value else []))
    )
    real = DTYPES["f64" if is_wide else "f32"]
    used = sorted((before.names | (after.names - {"value"})) & names - scope.values.keys())
    scalars = tuple(
        _scalar(name, scope, real, before if name in before.names else after) for name in used
    )
    kinds: dict[str, Kind] = {
        o.name: "float" if o.dtype.kind == "float" else "int" for o in (*operands, *late, *scalars)
    }

    first = Emitter(before, kinds, scope.values)
    is_float = op == "logsumexp" or first.kind(before.tree) == "float"
    is_plain_i32 = reduction.before is None and operands[0].dtype.name == "i32"
    accumulator = (
        real if is_float else DTYPES["i32" if is_plain_i32 and op in ("min", "max") else "i64"]
    )
    result = DTYPES["f64"] if op == "mean" and not is_float else accumulator
    second = Emitter(after, {**kinds, "value": result.kind}, scope.values)
    if value and value.dtype.kind != "float" and second.kind(after.tree) == "float":
        message = f"the result is a float, and `{value.name}` is {value.dtype}"
        raise RecipeError(message, reduction.outputs[0].where, f"declare `{value.name}` as f32")
    return Problem(
        op,
        *parts,
        operands,
        late,
        scalars,
        value,
        index,
        real,
        accumulator,
        result,
        first.emit(before.tree),
        second.emit(after.tree),
    )


def _buffer(scope: Scope, word: Word, is_input: bool) -> Arg:
    fitting = {
        name: arg
        for name, arg in scope.recipe.buffers.items()
        if (arg.is_input if is_input else arg.is_output)
    }
    if word.text not in fitting:
        role = "an input buffer" if is_input else "an `out` buffer"
        raise RecipeError(
            f"`{word.text}` is not {role} in `args`", word.where, suggest(word.text, fitting)
        )
    if is_input and scope.dtype(fitting[word.text]).name == "u64":
        message = f"integers are reduced as i64, which cannot hold every u64 of `{word.text}`"
        raise RecipeError(message, word.where, "declare it i64")
    if is_input and fitting[word.text].is_output:
        raise RecipeError(f"a reduction cannot overwrite its input `{word.text}`", word.where)
    return fitting[word.text]


def _split_axes(arg: Arg, over: Shape) -> tuple[Shape, Shape, Shape]:
    shape = arg.shape or ()
    sizes = [ast.unparse(size.tree) for size in shape]
    positions = []
    for axis in over:
        text = ast.unparse(axis.tree)
        if axis.verbatim and sizes.count(text) == 1:
            positions.append(sizes.index(text))
        elif (
            not axis.verbatim
            and text.lstrip("-").isdigit()
            and -len(shape) <= int(text) < len(shape)
        ):
            positions.append(int(text) % len(shape))
        elif text in sizes:
            message = f"`{arg.name}` has the axis `{text}` twice"
            raise RecipeError(
                message, axis.where, "give the axis by its position, such as over = 1"
            )
        else:
            message = f"`{axis}` is not an axis of `{arg.name}`, which is {_show(shape)}"
            raise RecipeError(message, axis.where, suggest(text, sizes))
    start, stop = min(positions), max(positions) + 1
    if sorted(positions) != list(range(start, stop)):
        raise RecipeError(
            "the axes of `over` must be distinct and next to each other", over[-1].where
        )
    return shape[:start], shape[start:stop], shape[stop:] if _signature(shape[stop:]) else ()


def _axes_of(arg: Arg, parts: tuple[Shape, Shape, Shape]) -> tuple[bool, bool, bool]:
    """Which of the outer, reduced and inner axes `arg` has. It is broadcast along the others."""
    matches: dict[tuple[bool, ...], tuple[bool, bool, bool]] = {}
    for bits in range(8):
        has = (not bits & 4, not bits & 2, not bits & 1)
        shape = tuple(
            size for part, present in zip(parts, has, strict=True) if present for size in part
        )
        if _signature(shape) == _signature(arg.shape or ()):
            matches.setdefault(
                tuple(h and bool(_signature(p)) for h, p in zip(has, parts, strict=True)), has
            )
    if len(matches) != 1:
        full = _show(parts[0] + parts[1] + parts[2])
        problem = "fits more than one way into" if matches else "does not fit"
        hint = "it must have all or none of the axes before, along and after `over`, by name"
        raise RecipeError(
            f"`{arg.name}` is {_show(arg.shape or ())}, which {problem} {full}", arg.where, hint
        )
    return next(iter(matches.values()))


def _check_kept(arg: Arg, kept: Shape, where: Location) -> None:
    if _signature(arg.shape or ()) != _signature(kept):
        message = f"`{arg.name}` is {_show(arg.shape or ())}, and the result is {_show(kept)}"
        raise RecipeError(message, where, f"declare `{arg.name}` with the result's axes")


def _outputs(
    reduction: Reduction, scope: Scope, kept: Shape
) -> tuple[Operand | None, Operand | None]:
    op, words = reduction.op.text, reduction.outputs
    most = 2 if op in ("min", "max") else 1
    if len(words) > most or len(set(words)) < len(words):
        wanted = "a value and, optionally, a separate index" if most == 2 else "one output"
        raise RecipeError(f"`{op}` has {wanted}", words[-1].where)
    found: list[Operand | None] = [None] if op.startswith("arg") else []
    for word in words:
        arg = _buffer(scope, word, is_input=False)
        _check_kept(arg, kept, word.where)
        dtype = scope.dtype(arg)
        if found and dtype.name not in ("i32", "u32", "i64", "u64"):
            raise RecipeError(
                f"the index `{arg.name}` cannot be {dtype}", word.where, "declare it i64 or i32"
            )
        found.append(Operand(arg.name, dtype))
    for arg in scope.recipe.args:
        if arg.is_output and all(arg.name != word.text for word in words):
            raise RecipeError(
                f"nothing writes `{arg.name}`", arg.where, "add it to `outputs`, or remove it"
            )
    return found[0], found[1] if len(found) > 1 else None


def _late_inputs(after: Expr, scope: Scope, kept: Shape) -> tuple[Operand, ...]:
    late = {}
    for use in after.uses():
        if use.id != "value" and (arg := scope.recipe.buffers.get(use.id)):
            if not arg.is_input:
                raise after.error(
                    use, f"`{use.id}` has no value yet", "the reduced value is `value`"
                )
            _check_kept(arg, kept, after.locate(use))
            late[use.id] = Operand(arg.name, scope.dtype(arg))
    return tuple(late.values())


def _scalar(name: str, scope: Scope, real: DType, user: Expr) -> Operand:
    if declared := scope.recipe.scalars.get(name):
        return Operand(name, scope.dtype(declared))
    kind = scope.kind_of_name(name)
    if kind == "str":
        raise RecipeError(f"`{name}` is text, and a number is needed here", user.where)
    return Operand(name, real if kind == "float" else DTYPES["i64"])
