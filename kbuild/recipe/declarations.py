"""The small notations inside recipe strings: `x: out f32[n]` and `ns::kernel<A>(x, n)`."""

from __future__ import annotations

import keyword
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.recipe import values
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import Expr, Value, parse
from kbuild.recipe.model import Arg, KernelCall, Word
from kbuild.runtime.dtypes import DTYPES, dtype_name

RESERVED = ("device", "stream", "arch", "target", "cache_dir", "true", "false")
IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"

_ARG = re.compile(r"\s*([^:\s]+)\s*:\s*((?:\w+\s+)*)([\w.]+)\s*(?:\[(.*)\])?\s*", re.DOTALL)
_SHAPED = re.compile(r"\s*([\w.]+)\s*\[(.*)\]\s*", re.DOTALL)
_KERNEL = re.compile(rf"\s*((?:::)?{IDENTIFIER}(?:::{IDENTIFIER})*)\s*")


def check_name(name: str, where: Location) -> str:
    if not re.fullmatch(IDENTIFIER, name):
        raise RecipeError(f"`{name}` is not a name", where, "use ASCII letters, digits and `_`")
    if name in RESERVED or name in DTYPES or keyword.iskeyword(name):
        raise RecipeError(f"`{name}` is a reserved name", where, f"call it `{name}_`, for example")
    return name


def parse_arg(node: Node, scratch: bool) -> Arg:
    match = _ARG.fullmatch(node.text())
    if not match:
        raise node.error(
            "cannot read this declaration", "write `x: f32[n]`, `y: out T[m, n]` or `a: f32`"
        )

    def span(group: int) -> Location:
        return node.where.within(match.start(group), len(match[group]))

    name = check_name(match[1], span(1))
    allowed = ("zero", "clean") if scratch else ("in", "out", "inout", "zero")
    marks, dtype = match[2].split(), match[3]
    while marks and marks[-1] in ("unsigned", "signed", "long"):
        dtype = f"{marks.pop()} {dtype}"
    for mark in marks:
        if mark not in allowed:
            place = "scratch" if scratch else "an argument"
            raise RecipeError(f"`{mark}` cannot mark {place}", span(2), suggest(mark, allowed))
    roles = [mark for mark in marks if mark in ("in", "out", "inout")]
    clears = [mark for mark in marks if mark not in roles]
    if len(roles) > 1 or len(clears) > 1 or (clears and roles not in ([], ["out"])):
        raise RecipeError(f"`{' '.join(marks)}` do not go together", span(2), "keep one of them")
    role = "scratch" if scratch else roles[0] if roles else "out" if clears else "in"
    if match[4] is None and role != "in":
        hint = f"give it a shape, such as `{match[3]}[1]`"
        raise RecipeError(f"`{name}` is written to, so it must be a buffer", span(3), hint)
    shape = None if match[4] is None else _expressions(Word(match[4], span(4)))
    return Arg(name, Word(dtype, span(3)), shape, role, "".join(clears), span(1))


def respell(args: Iterable[Arg], constants: Collection[str]) -> tuple[Arg, ...]:
    """With `float` or `float32` as `f32`, unless the recipe has a value of that name."""
    return tuple(
        arg
        if arg.dtype.text in constants
        else replace(arg, dtype=Word(dtype_name(arg.dtype.text), arg.dtype.where))
        for arg in args
    )


def respell_choices(
    choices: Mapping[str, tuple[Value, ...]], args: Iterable[Arg]
) -> dict[str, tuple[Value, ...]]:
    """Only those that are a buffer's dtype. Any other text goes to C++ as it is."""
    dtypes = {arg.dtype.text for arg in args}
    return {
        name: tuple(dict.fromkeys(dtype_name(v) if isinstance(v, str) else v for v in listed))
        if name in dtypes
        else listed
        for name, listed in choices.items()
    }


def parse_shaped(node: Node) -> tuple[Word, tuple[Expr, ...]]:
    """The dtype and sizes of a tile such as `f32[m, n]`."""
    match = _SHAPED.fullmatch(node.text())
    if not match:
        raise node.error("cannot read this tile", "write `f32[n]` or `T[m, n]`")
    dtype, sizes = (
        Word(match[g], node.where.within(match.start(g), len(match[g]))) for g in (1, 2)
    )
    if not 1 <= len(shape := _expressions(sizes)) <= 2:
        raise node.error(f"a tile has one or two axes, and this has {len(shape)}")
    return dtype, shape


def parse_sizes(node: Node) -> tuple[Expr, ...]:
    if not node.many():
        raise node.error(f"`{node.name}` is empty")
    return tuple(map(values.expression, node.many()))


def parse_call(node: Node, all_args: tuple[Expr, ...]) -> KernelCall:
    """A `call`; one with no parentheses passes `all_args`."""
    text, where = node.text().rstrip(), node.where
    form = "write `kernel(x, y, n)` or `ns::kernel<BLOCK>(x, y, n)`"
    match = _KERNEL.match(text)
    if not match:
        raise node.error("a call starts with a kernel's name", form)
    start, end = match.end(), len(text)
    args = all_args
    if text.endswith(")"):
        depth = 0
        for end in reversed(range(start, len(text))):
            depth += {")": 1, "(": -1}.get(text[end], 0)
            if depth == 0:
                break
        else:
            raise node.error("the parentheses of this call do not match", form)
        args = _expressions(Word(text[end + 1 : -1], where.within(end + 1, 1)))
    between = text[start:end].rstrip()
    template_args = None
    if between:
        if not re.fullmatch(r"<[\w\s:,<>()+\-*/%.=!&|]*>", between, re.ASCII) or "/*" in between:
            raise RecipeError("cannot read this call", where.within(start, len(between)), form)
        template_args = _split(Word(between[1:-1], where.within(start + 1, 1)), "(<", ")>")
    return KernelCall(match[1], template_args, args, where.within(match.start(1), len(match[1])))


def parse_overload(launch: Table) -> Word:
    node = launch.children["overload"]
    launch.need("call", '"kernel", to say whose overload this is')
    if not re.fullmatch(r"[\w\s:,<>*\[\]]*", node.text(), re.ASCII):
        raise node.error("`overload` lists C++ types", 'write it like "const float*, float*, int"')
    return Word(" ".join(node.text().split()), node.where)


def _expressions(listing: Word) -> tuple[Expr, ...]:
    return tuple(parse(part.text, part.where) for part in _split(listing, "([", ")]"))


def _split(listing: Word, openers: str, closers: str) -> tuple[Word, ...]:
    """The comma-separated parts of `listing`, leaving commas inside brackets alone."""
    parts = []
    depth = start = 0
    # Blank out operators that look like angle brackets.
    masked = re.sub(r"<<|[<>]=| [<>]+ ", lambda match: " " * len(match[0]), listing.text)
    for index, character in enumerate(masked):
        depth += (character in openers) - (character in closers)
        if character == "," and depth == 0:
            parts.append(
                Word(listing.text[start:index], listing.where.within(start, index - start))
            )
            start = index + 1
    if rest := listing.text[start:].rstrip():
        parts.append(Word(rest, listing.where.within(start, len(rest))))
    return tuple(parts)
