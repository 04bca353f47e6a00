"""Work out from a kernel's text how far it can reach through a pointer, whatever the data.

A run misses the accesses that its data does not lead to. The text gives the greatest value of each
offset instead, where loops and bounds checks limit all of its variables.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tree_sitter import Node

from kbuild.deliver.adopt import syntax
from kbuild.deliver.adopt.syntax import Function, contains, items, part, text_of

_LONGEST = 2000  # of an expression, which may double with each variable
_MOST_DEPTH = 40
_POSITIONS = (("grid", "blockIdx", "gridDim"), ("block", "threadIdx", "blockDim"))
_JUMPS = ("return_statement", "continue_statement", "break_statement")


class _NotLimited(Exception):
    """The text does not show a limit."""


class _Limit(NamedTuple):
    text: str  # the greatest value, as a recipe's expression
    is_constant: bool  # whether every thread has that value


class OffsetLimits:
    def __init__(
        self,
        kernel: Function,
        launch: Mapping[str, Sequence[str]],
        spell: Callable[[Node], str | None],
    ) -> None:
        """`spell` gives a recipe's expression for a parameter or a constant."""
        self._kernel = kernel
        self._spell = spell
        self._positions: dict[str, _Limit] = {}
        for key, index, count in _POSITIONS:
            for axis, size in zip("xyz", [*launch[key], "1", "1"], strict=False):
                self._positions[f"{index}.{axis}"] = _Limit(f"(({size}) - 1)", False)
                self._positions[f"{count}.{axis}"] = _Limit(f"({size})", True)

    def extent(self, pointer: str) -> str:
        """Return an expression for the number of items that it may reach, or else nothing."""
        try:
            offsets = list(dict.fromkeys(self._accesses(pointer, self._kernel.body, "0")))
        except (_NotLimited, RecursionError):
            return ""
        text = f"max(0, {', '.join(offsets)}) + 1"
        return text if offsets and len(text) <= _LONGEST else ""

    def _accesses(self, pointer: str, scope: Node | None, start: str) -> Iterator[str]:
        """Yield the greatest offset of each access through a variable that starts at `start`."""
        for use in syntax.walk(scope):
            is_name = use.type in ("identifier", "field_expression") and text_of(use) == pointer
            if not is_name or use.parent is None or use == part(use.parent, "declarator"):
                continue
            if text_of(part(use.parent, "operator")) == "+=" and use == part(use.parent, "left"):
                if _is_repeated(use, scope):
                    raise _NotLimited
                start = f"{start} + {self._limit(part(use.parent, 'right')).text}"
            else:
                yield from self._accesses_at(use, start)

    def _accesses_at(self, pointer: Node, offset: str) -> Iterator[str]:
        """Follow an expression that is a pointer outwards, to where it is used."""
        above = pointer.parent
        assert above
        operator = text_of(part(above, "operator"))
        if above.type == "parenthesized_expression":
            yield from self._accesses_at(above, offset)
        elif above.type == "binary_expression" and operator == "+":
            added = part(above, "right" if pointer == part(above, "left") else "left")
            yield from self._accesses_at(above, f"{offset} + {self._limit(added).text}")
        elif above.type == "subscript_expression":
            offset = f"{offset} + {self._limit(_last_in(part(above, 'indices'))).text}"
            if above.parent and above.parent.type == "pointer_expression":
                yield from self._accesses_at(above.parent, offset)
            else:
                yield offset
        elif operator in ("*", "->") or _is_atomic(above):
            yield offset
        elif above.type == "init_declarator" and above.parent:
            names = (
                each.name for each in syntax.declared_by(above.parent) if each.value == pointer
            )
            yield from self._accesses(next(names, ""), above.parent.parent, offset)
        elif not _only_tests(pointer, above):
            raise _NotLimited

    def _limit(self, node: Node | None, depth: int = _MOST_DEPTH) -> _Limit:
        if node is None or depth == 0:
            raise _NotLimited
        if text_of(node) in self._positions:
            return self._positions[text_of(node)]
        if node.type == "identifier" and (found := self._variable(node, depth - 1)):
            return found
        if inner := _converted(node):
            return self._limit(inner, depth - 1)
        if node.type == "binary_expression":
            return self._operation(node, depth - 1)
        is_named = node.type in ("identifier", "field_expression", "qualified_identifier")
        if is_named and text_of(node) in syntax.assigned_names(self._kernel.body):
            raise _NotLimited
        spelled = self._spell(node) if is_named or node.type == "number_literal" else None
        if spelled is None:
            raise _NotLimited
        return _Limit(f"({spelled})", True)

    def _operation(self, node: Node, depth: int) -> _Limit:
        """Each operand is taken not to be negative."""
        operator = text_of(part(node, "operator"))
        right = self._limit(part(node, "right"), depth)
        if operator == "%" and right.is_constant:
            return _Limit(f"({right.text} - 1)", False)
        left = self._limit(part(node, "left"), depth)
        grows = operator in ("+", "*") or (operator in ("-", "/", "<<", ">>") and right.is_constant)
        text = f"({left.text} {operator.replace('/', '//')} {right.text})"
        if not grows or len(text) > _LONGEST:
            raise _NotLimited
        return _Limit(text, left.is_constant and right.is_constant)

    def _variable(self, use: Node, depth: int) -> _Limit | None:
        """Look outwards from a variable's use for a test that limits it, or for its definition."""
        name, inner = text_of(use), use
        while inner != self._kernel.body and (outer := inner.parent):
            before = [each for each in items(outer) if each.end_byte <= inner.start_byte]
            for node in reversed(before):
                for bound, is_strict in _bounds(name, node, inner):
                    try:
                        text = self._limit(bound, depth).text
                    except _NotLimited:
                        continue
                    return _Limit(f"({text} - 1)" if is_strict else text, False)
                declared = syntax.declared_by(node) if node.type == "declaration" else ()
                for each in (each for each in declared if each.name == name):
                    if name in syntax.assigned_names(outer):
                        raise _NotLimited
                    return self._limit(each.value, depth)
            inner = outer
        return None


def _last_in(node: Node | None) -> Node | None:
    return next(reversed(items(node)), None)


def _converted(node: Node) -> Node | None:
    """Return the `x` of `(x)`, `(long)x` or `static_cast<long>(x)`."""
    if node.type in ("parenthesized_expression", "cast_expression"):
        return _last_in(node)
    if syntax.split_name(part(node, "function"))[0] == "static_cast":
        return next(iter(items(part(node, "arguments"))), None)
    return None


def _bounds(name: str, before: Node, inner: Node) -> Iterator[tuple[Node | None, bool]]:
    """Yield each `n` for which `name < n`, or `name <= n`, holds in `inner` because of `before`."""
    outer = before.parent
    if before == part(outer, "condition") and inner != part(outer, "alternative"):
        tests, below = _joined_by("&&", before), {"<": True, "<=": False}
    elif before.type == "if_statement" and _jumps(part(before, "consequence")):
        tests, below = _joined_by("||", part(before, "condition")), {">=": True, ">": False}
    else:
        return
    for test in tests:
        operator = text_of(part(test, "operator"))
        if operator in below and text_of(part(test, "left")) == name:
            yield part(test, "right"), below[operator]


def _joined_by(operator: str, test: Node | None) -> list[Node | None]:
    if test and test.type in ("condition_clause", "parenthesized_expression"):
        return _joined_by(operator, _last_in(test))
    if text_of(part(test, "operator")) == operator:
        return [each for side in items(test) for each in _joined_by(operator, side)]
    return [test]


def _jumps(statement: Node | None) -> bool:
    if statement and statement.type == "compound_statement":
        return _jumps(_last_in(statement))
    return statement is not None and statement.type in _JUMPS


def _is_repeated(node: Node, scope: Node | None) -> bool:
    return any(each.type in syntax.LOOPS and contains(each, node) for each in syntax.walk(scope))


def _is_atomic(arguments: Node) -> bool:
    """An atomic function, like `__ldg`, touches only the element whose address it is given."""
    name = text_of(part(arguments.parent, "function")).lower()
    return arguments.type == "argument_list" and ("atomic" in name or name == "__ldg")


def _only_tests(pointer: Node, above: Node) -> bool:
    """Return whether a use of a pointer only asks if it is null."""
    if above.type == "conditional_expression":
        return pointer == part(above, "condition")
    is_compared = text_of(part(above, "operator")) in ("==", "!=", "&&", "||", "!")
    return is_compared or above.type == "condition_clause"
