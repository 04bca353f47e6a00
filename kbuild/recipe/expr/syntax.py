"""Parse an expression: Python's grammar, cut down to an allow-list."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.runtime.dtypes import DTYPES

MAX_DEPTH = 100
MAX_LENGTH = 10_000
MAX_NODES = 100_000

# Each function's least and greatest number of arguments.
Functions = Mapping[str, tuple[int, int]]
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
    **{name: PLANNING_FUNCTIONS[name] for name in ("min", "max", "abs", "clamp")},
    **dict.fromkeys(("sqrt", "rsqrt", "exp", "log", "log1p", "tanh", "erf", "sin", "cos"), (1, 1)),
}

_WORDS: dict[str, bool | str] = {"true": True, "false": False, **{name: name for name in DTYPES}}
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
_BITWISE = (ast.LShift, ast.RShift, ast.BitAnd, ast.BitOr)
_C_HABITS = {
    "&&": "write `and` for `&&`",
    "||": "write `or` for `||`",
    "?": "write `a if condition else b`",
    "^": "write `**` for a power",
    "!": "write `not` for `!`",
}


@dataclass(frozen=True)
class Expr:
    text: str
    tree: ast.expr = field(compare=False, repr=False)
    names: frozenset[str] = field(compare=False, repr=False)
    where: Location = field(compare=False, repr=False)
    verbatim: bool = field(default=True, compare=False, repr=False)  # `where` spans `text` itself

    def locate(self, node: ast.expr) -> Location:
        if not self.verbatim:
            return self.where
        return self.where.within(node.col_offset, (node.end_col_offset or 0) - node.col_offset)

    def error(self, node: ast.expr, message: str, hint: str = "") -> RecipeError:
        return RecipeError(message, self.locate(node), hint)

    def uses(self) -> Iterator[ast.Name]:
        return _uses(self.tree)

    def check_names(self, known: Collection[str]) -> None:
        if any(name not in known for name in self.names):
            node = next(node for node in self.uses() if node.id not in known)
            raise self.error(node, f"unknown name `{node.id}`", suggest(node.id, known))

    def __str__(self) -> str:
        return self.text


def _uses(node: ast.AST) -> Iterator[ast.Name]:
    if isinstance(node, ast.Name):
        yield node
    for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
        yield from _uses(child)


def free_names(tree: ast.expr) -> frozenset[str]:
    return frozenset(node.id for node in _uses(tree))


def constant(value: bool | int | float, where: Location) -> Expr:
    return Expr(str(value).lower(), ast.Constant(value), frozenset(), where, verbatim=False)


def parse(
    text: str, where: Location, functions: Functions = PLANNING_FUNCTIONS, verbatim: bool = True
) -> Expr:
    """Parse `text`, which stands at `where` or, if not `verbatim`, was generated for it."""
    if verbatim:
        where = where.within(len(text) - len(text.lstrip()), len(text.strip()))
    text = text.strip().replace("\n", " ")
    try:
        own = None if functions is PLANNING_FUNCTIONS else tuple(functions.items())
        tree, names = _parse(text, own)
    except _Refused as refusal:
        message, offset, width, hint = refusal.args
        hint = hint or next((fix for habit, fix in _C_HABITS.items() if habit in text), "")
        raise RecipeError(
            message, where.within(offset, width) if verbatim else where, hint
        ) from None
    return Expr(text, tree, names, where, verbatim)


class _Refused(Exception):
    """Holds the message, the offset and width in the text, and a hint."""


def _refuse(node: ast.expr, message: str, hint: str = "") -> _Refused:
    return _Refused(message, node.col_offset, (node.end_col_offset or 0) - node.col_offset, hint)


@lru_cache(maxsize=4096)
def _parse(
    text: str, functions: tuple[tuple[str, tuple[int, int]], ...] | None
) -> tuple[ast.expr, frozenset[str]]:
    if len(text) > MAX_LENGTH:
        raise _Refused(f"the expression is over {MAX_LENGTH} characters", 0, 1, "split it in [let]")
    if odd := re.search(r"#|[^ -~\t]", text):
        raise _Refused(f"unexpected character {odd[0]!r} in an expression", odd.start(), 1, "")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            raw = ast.parse(text, mode="eval").body
    except SyntaxError as error:
        offset = min(error.offset or len(text) + 1, len(text) + 1) - 1
        why = "the number does not fit in 64 bits" if "the limit" in error.msg else error.msg
        raise _Refused(f"bad expression: {why}", max(offset, 0), 1, "") from None
    except (RecursionError, MemoryError):
        raise _Refused("the expression is nested too deeply", 0, 1, "split it in [let]") from None
    tree = _admit(raw, dict(functions or PLANNING_FUNCTIONS), 0)
    if len(re.findall(r"[<>]|[=!]=|in\b", text)) > 1 and _size(tree, {}) > MAX_NODES:
        raise _Refused("the expression is too large once written out", 0, 1, "split it in [let]")
    return tree, free_names(tree)


def _size(node: ast.AST, known: dict[int, int]) -> int:
    """`in` repeats its left side, and a chain of comparisons its middle."""
    if id(node) not in known:
        again = node.comparators[:-1] if isinstance(node, ast.Compare) else []
        known[id(node)] = 1 + sum(_size(n, known) for n in (*ast.iter_child_nodes(node), *again))
    return known[id(node)]


def _admit(node: ast.expr, functions: Functions, depth: int) -> ast.expr:
    """`node` with dotted names joined and known words made constants, if all of it is allowed."""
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
        case ast.Attribute(value=ast.Name() | ast.Attribute(value=ast.Name())):
            return ast.copy_location(ast.Name(ast.unparse(node), ast.Load()), node)
        case ast.BinOp(op=op) if isinstance(op, _ARITHMETIC + _BITWISE):
            node.left, node.right = admit(node.left), admit(node.right)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() | ast.Not()):
            node.operand = admit(node.operand)
        case ast.BoolOp():
            node.values = [admit(value) for value in node.values]
        case ast.IfExp():
            node.test, node.body, node.orelse = map(admit, (node.test, node.body, node.orelse))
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
            node.left, node.comparators = admit(node.left), [admit(c) for c in node.comparators]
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
            raise _refuse(node, "this is not allowed in a recipe expression")
    return node
