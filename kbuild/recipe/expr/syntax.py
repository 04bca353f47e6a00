"""Parse an expression: Python's grammar, cut down to an allow-list."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import field
from functools import lru_cache

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.base.record import record
from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.strides import stride_name

MAX_DEPTH = 100
MAX_LENGTH = 10_000
MAX_NODES = 100_000

# Each function's least and greatest number of arguments.
Functions = Mapping[str, tuple[int, int]]
# The result of each of these is a float only if an argument is.
KIND_KEEPING_FUNCTIONS = ("min", "max", "abs", "clamp")
PLANNING_FUNCTIONS: Functions = {
    "min": (2, 99),
    "max": (2, 99),
    "abs": (1, 1),
    "clamp": (3, 3),
    "cdiv": (2, 2),
    "round_up": (2, 2),
    "next_pow2": (1, 1),
    "prev_pow2": (1, 1),
    "gcd": (2, 2),
    "sizeof": (1, 1),
}
ELEMENT_FUNCTIONS: Functions = {
    **{name: PLANNING_FUNCTIONS[name] for name in KIND_KEEPING_FUNCTIONS},
    **dict.fromkeys(("sqrt", "rsqrt", "exp", "log", "log1p", "tanh", "erf", "sin", "cos"), (1, 1)),
}
# With these, any name may be called, also with keywords. The expression's reader checks the calls.
ANY_CALL: Functions = {"*": (0, 99)}

# A recipe may declare these as names of its own. If it does not, they stand for the dtypes.
UNRESERVED_DTYPES = frozenset(name for name, dtype in DTYPES.items() if dtype.is_storage_only)
RESERVED_DTYPES = frozenset(DTYPES) - UNRESERVED_DTYPES

_WORDS: dict[str, bool | str] = {"true": True, "false": False, **{n: n for n in RESERVED_DTYPES}}
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
_BITWISE = (ast.LShift, ast.RShift, ast.BitAnd, ast.BitOr)
_C_HABITS = {
    "&&": "write `and` for `&&`",
    "||": "write `or` for `||`",
    "?": "write `a if condition else b`",
    "^": "write `**` for a power",
    "!": "write `not` for `!`",
}


@record
class Expr:
    """A parsed expression. Two are equal if their texts are."""

    text: str
    tree: ast.expr = field(compare=False, repr=False)
    names: frozenset[str] = field(compare=False, repr=False)
    where: Location = field(compare=False, repr=False)
    # Whether `where` spans `text` itself, so that an error can point at a part of it.
    verbatim: bool = field(default=True, compare=False, repr=False)

    def locate(self, node: ast.expr) -> Location:
        if not self.verbatim:
            return self.where
        return self.where.within(node.col_offset, (node.end_col_offset or 0) - node.col_offset)

    def error(self, node: ast.expr, message: str, hint: str = "") -> RecipeError:
        return RecipeError(message, self.locate(node), hint)

    def uses(self) -> Iterator[ast.Name]:
        """Yield each occurrence of a name, except as a function."""
        return iter(_uses(self.tree))

    def check_names(self, known: Collection[str]) -> None:
        if any(name not in known for name in self.names):
            node = next(node for node in self.uses() if node.id not in known)
            raise self.error(node, f"unknown name `{node.id}`", suggest(node.id, known))

    def __str__(self) -> str:
        return self.text


def _uses(tree: ast.expr) -> list[ast.Name]:
    uses = []
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            uses.append(node)
        elif not isinstance(node, ast.Constant):
            pending += reversed(_operands(node))
    return uses


def _operands(node: ast.expr) -> list[ast.expr]:
    """Return the expressions directly below `node`. `ast.iter_child_nodes` is much slower."""
    match node:
        case ast.BinOp():
            return [node.left, node.right]
        case ast.Call():
            return [*node.args, *(keyword.value for keyword in node.keywords)]
        case ast.Tuple():
            return node.elts
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.BoolOp():
            return node.values
        case ast.IfExp():
            return [node.test, node.body, node.orelse]
        case ast.UnaryOp():
            return [node.operand]
    return []


def free_names(tree: ast.expr) -> frozenset[str]:
    return frozenset([node.id for node in _uses(tree)])


def comparison_links(node: ast.Compare) -> list[tuple[ast.expr, ast.cmpop, ast.expr]]:
    """Split a chain such as `a < b <= c` into `(a, <, b)` and `(b, <=, c)`."""
    lefts = [node.left, *node.comparators[:-1]]
    return list(zip(lefts, node.ops, node.comparators, strict=True))


def constant(value: bool | int | float, where: Location) -> Expr:
    return Expr(str(value).lower(), ast.Constant(value), frozenset(), where, verbatim=False)


def parse(
    text: str, where: Location, functions: Functions = PLANNING_FUNCTIONS, verbatim: bool = True
) -> Expr:
    """Parse `text`, which is written at `where` or, if not `verbatim`, was generated for it."""
    if verbatim:
        where = where.within(len(text) - len(text.lstrip()), len(text.strip()))
    text = text.strip().replace("\n", " ")
    hashable_functions = None if functions is PLANNING_FUNCTIONS else tuple(functions.items())
    try:
        tree, names = _parse(text, hashable_functions)
    except _Refused as refusal:
        if verbatim:
            where = where.within(refusal.offset, refusal.width)
        hint = refusal.hint or next((fix for habit, fix in _C_HABITS.items() if habit in text), "")
        raise RecipeError(refusal.message, where, hint) from None
    return Expr(text, tree, names, where, verbatim)


class _Refused(Exception):
    """A fault in an expression, with its span in the text. `parse` adds the place in the file."""

    def __init__(self, message: str, offset: int = 0, width: int = 1, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.offset = offset
        self.width = width
        self.hint = hint


def _refuse(node: ast.expr, message: str, hint: str = "") -> _Refused:
    return _Refused(message, node.col_offset, (node.end_col_offset or 0) - node.col_offset, hint)


@lru_cache(maxsize=4096)
def _parse(
    text: str, functions: tuple[tuple[str, tuple[int, int]], ...] | None
) -> tuple[ast.expr, frozenset[str]]:
    if len(text) > MAX_LENGTH:
        raise _Refused(f"the expression is over {MAX_LENGTH} characters", hint="split it in [let]")
    if odd := re.search(r"#|[^ -~\t]", text):
        raise _Refused(f"unexpected character {odd[0]!r} in an expression", odd.start())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            raw = ast.parse(text, mode="eval").body
    except SyntaxError as error:
        offset = min(error.offset or len(text) + 1, len(text) + 1) - 1
        why = "the number does not fit in 64 bits" if "the limit" in error.msg else error.msg
        raise _Refused(f"bad expression: {why}", max(offset, 0)) from None
    except (RecursionError, MemoryError):
        raise _Refused("the expression is nested too deeply", hint="split it in [let]") from None
    tree = _admit(raw, dict(functions) if functions else PLANNING_FUNCTIONS, 0)
    may_nest_comparisons = len(re.findall(r"[<>]|[=!]=|in\b", text)) > 1
    if may_nest_comparisons and _size(tree, {}) > MAX_NODES:
        raise _Refused("the expression is too large once written out", hint="split it in [let]")
    return tree, free_names(tree)


def _size(node: ast.AST, known: dict[int, int]) -> int:
    """Count the nodes once written out: `in` repeats its left side, and `a < b < c` repeats `b`."""
    if id(node) not in known:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Compare):
            children += node.comparators[:-1]
        known[id(node)] = 1 + sum(_size(child, known) for child in children)
    return known[id(node)]


def _name_in_place_of(node: ast.expr, name: str) -> ast.Name:
    return ast.copy_location(ast.Name(name, ast.Load()), node)


def _admit(node: ast.expr, functions: Functions, depth: int) -> ast.expr:
    """Check that all of `node` is allowed, and return it simplified.

    A dotted name or `x.stride(0)` becomes one name, `true` and `f32` become constants, and `in`
    becomes `==`.
    """
    if depth > MAX_DEPTH:
        raise _refuse(node, "the expression is nested too deeply", "split it in [let]")

    def admit(child: ast.expr) -> ast.expr:
        return _admit(child, functions, depth + 1)

    match node:
        case ast.Constant(value=int() | float() | str()):
            pass
        case ast.Name(id=word) if word in _WORDS:
            return ast.copy_location(ast.Constant(_WORDS[word]), node)
        case ast.Name():
            pass
        case ast.Attribute(value=ast.Name(id=owner)):
            return _name_in_place_of(node, f"{owner}.{node.attr}")
        case ast.Attribute(value=ast.Attribute(value=ast.Name(id=owner), attr=part)):
            return _name_in_place_of(node, f"{owner}.{part}.{node.attr}")
        case ast.BinOp(op=op) if isinstance(op, _ARITHMETIC + _BITWISE):
            node.left = admit(node.left)
            node.right = admit(node.right)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() | ast.Not()):
            node.operand = admit(node.operand)
        case ast.BoolOp():
            node.values = [admit(value) for value in node.values]
        case ast.IfExp():
            node.test = admit(node.test)
            node.body = admit(node.body)
            node.orelse = admit(node.orelse)
        case ast.Compare(
            ops=[ast.In() | ast.NotIn() as op], comparators=[ast.Tuple() | ast.List() as choices]
        ) if choices.elts:
            left = admit(node.left)
            tests: list[ast.expr] = [
                ast.copy_location(ast.Compare(left, [ast.Eq()], [admit(choice)]), node)
                for choice in choices.elts
            ]
            found = ast.copy_location(ast.BoolOp(ast.Or(), tests), node)
            negated = ast.copy_location(ast.UnaryOp(ast.Not(), found), node)
            return found if isinstance(op, ast.In) else negated
        case ast.Compare(ops=ops) if not any(
            isinstance(op, ast.In | ast.NotIn | ast.Is | ast.IsNot) for op in ops
        ):
            node.left = admit(node.left)
            node.comparators = [admit(operand) for operand in node.comparators]
        case ast.Call(func=ast.Attribute(value=ast.Name(id=buffer), attr="stride"), keywords=[]):
            match node.args:
                case [ast.Constant(value=axis)] if type(axis) is int:
                    return _name_in_place_of(node, stride_name(buffer, axis))
            hint = f"write `{stride_name(buffer, 0)}` for the first of the declared axes"
            raise _refuse(node, "`stride` takes the number of an axis, counted from 0", hint)
        case ast.Call(func=ast.Name()) if functions == ANY_CALL and all(
            k.arg for k in node.keywords
        ):
            node.args = [admit(argument) for argument in node.args]
            for keyword in node.keywords:
                if isinstance(keyword.value, ast.Tuple):
                    keyword.value.elts = [admit(item) for item in keyword.value.elts]
                else:
                    keyword.value = admit(keyword.value)
        case ast.Call(func=ast.Name(id=name), keywords=[]):
            if name not in functions:
                raise _refuse(node.func, f"unknown function `{name}`", suggest(name, functions))
            least, most = functions[name]
            if not least <= len(node.args) <= most:
                count = f"{least} or more" if most > least else least
                raise _refuse(node, f"`{name}` takes {count} argument(s), not {len(node.args)}")
            node.args = [admit(argument) for argument in node.args]
        case ast.Tuple():
            hint = "write 1_000 for 1,000; for several values, use a TOML list"
            raise _refuse(node, "an expression has one value, with no commas", hint)
        case _:
            hint = _formula_hint(node) if functions == ANY_CALL else ""
            raise _refuse(node, "this is not allowed in a recipe expression", hint)
    return node


def _formula_hint(node: ast.expr) -> str:
    """Return what a formula has in place of one of NumPy's forms."""
    match node:
        case ast.Call(func=ast.Attribute()):
            return "call a function by its name alone, as in exp(x) or mean(x, over=d)"
        case ast.Subscript():
            return "values broadcast by the names of their axes, and at(x, d=position) indexes one"
        case ast.BinOp(op=ast.MatMult()):
            return "write sum(a * b, over=k)"
        case ast.UnaryOp(op=ast.Invert()):
            return "write `not` for the opposite of a test"
    return ""
