"""A TOML file whose every key and value knows its location, for strict reading."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import tomli

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.base.files import read_text

MOST_BYTES = 4 << 20
T = TypeVar("T")
KeyPath = tuple[str | int, ...]  # the keys and list indices that lead to a value
Span = tuple[int, int]  # an offset in the text, and a width

# After any spaces and comments: a string of one of the four kinds, punctuation, a word, or the end.
_TOKEN = re.compile(
    r"""\s*(?:\#[^\n]*\s*)*
        ( \"\"\"(?:\\.|[^\\])*?\"{3,5} | '''.*?'{3,5} | "[^"\\]*(?:\\.[^"\\]*)*" | '[^']*'
        | [\[\]{},=] | [^\s\[\]{},=\#"']+ | \Z )""",
    re.VERBOSE | re.DOTALL,
)
_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


class _Positions:
    """Finds the spans of keys and values in text that tomli has already accepted."""

    def __init__(self, text: str) -> None:
        self.keys: dict[KeyPath, Span] = {}
        self.values: dict[KeyPath, Span] = {}
        self._text = text
        # Each token with its offset, the last first, so that `pop` takes the next one.
        self._tokens = [(match[1], match.start(1)) for match in _TOKEN.finditer(text)][::-1]
        self._array_lengths: dict[KeyPath, int] = {}  # of each [[array]] of tables, so far
        table: KeyPath = ()
        while self._peek():
            if self._peek() == "[":
                table = self._header()
            else:
                self._pair(table)

    def _peek(self) -> str:
        return self._tokens[-1][0] if self._tokens else ""

    def _header(self) -> KeyPath:
        """Consume a [table] or [[array]] header, and return the path of the table that it opens."""
        self._tokens.pop()
        is_array = self._peek() == "["
        if is_array:
            self._tokens.pop()
        parts, span = self._key(closer="]")
        if is_array:
            self._tokens.pop()
        table: KeyPath = ()
        for index, part in enumerate(parts):
            table = (*table, part)
            self.keys.setdefault(table, span)
            if is_array and index == len(parts) - 1:
                self._array_lengths[table] = self._array_lengths.get(table, 0) + 1
            if table in self._array_lengths:
                table = (*table, self._array_lengths[table] - 1)
                self.keys.setdefault(table, span)
        return table

    def _key(self, closer: str) -> tuple[list[str], Span]:
        """Consume a key and its `closer`. Return the parts between its dots, and its span."""
        _, start = self._tokens[-1]
        while self._peek() != closer:
            self._tokens.pop()
        _, end = self._tokens.pop()
        spelled = self._text[start:end].rstrip()
        span = (start, len(spelled))
        if spelled.isidentifier():
            return [spelled], span
        parts = []
        nested: Any = tomli.loads(f"{spelled} = 0")  # tomli knows the rules for quotes and dots
        while isinstance(nested, dict):
            ((part, nested),) = nested.items()
            parts.append(part)
        return parts, span

    def _pair(self, path: KeyPath) -> None:
        parts, span = self._key(closer="=")
        for part in parts:
            path = (*path, part)
            self.keys.setdefault(path, span)
        self._value(path)

    def _value(self, path: KeyPath) -> None:
        token, start = self._tokens.pop()
        self.values[path] = (start, len(token))
        if token in ("[", "{"):
            index = 0
            while self._peek() not in ("]", "}"):
                if token == "[":
                    self._value((*path, index))
                else:
                    self._pair(path)
                index += 1
                if self._peek() == ",":
                    self._tokens.pop()
            _, closer = self._tokens.pop()
            self.values[path] = (start, closer + 1 - start)
        elif token[0] in "\"'":
            quotes = 3 if token.startswith(token[0] * 3) else 1
            skipped = quotes
            if token.startswith("\n", quotes):  # TOML drops a newline after the opening quotes
                skipped += 1
            self.values[path] = (start + skipped, len(token) - skipped - quotes)
        elif re.fullmatch(r"\d{4}-\d\d-\d\d", token) and re.match(r"\d\d:", self._peek()):
            self._tokens.pop()  # the time that follows a date after a space


@lru_cache(maxsize=64)  # A file is read again for each recipe that extends it or derives from it.
def _positions_in(text: str) -> _Positions:
    return _Positions(text)


def _syntax_hint(text: str, error: tomli.TOMLDecodeError) -> str:
    line = text.split("\n")[error.lineno - 1]
    character = text[error.pos : error.pos + 1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "replace the curly quotes with straight ones"
    if character > "~":
        return f"replace the character U+{ord(character):04X}, which TOML does not allow here"
    if error.msg.startswith(("Invalid value", "Expected newline", "Unclosed")):
        return "text and expressions go in quotes, and commas separate list items"
    return ""


class Node:
    """One value of a document."""

    __slots__ = ("origin", "path", "positions", "value")

    def __init__(self, value: Any, path: KeyPath, origin: Location, positions: _Positions) -> None:
        self.value = value
        self.path = path
        self.origin = origin  # the start of the file
        self.positions = positions

    @classmethod
    def load(cls, path: Path) -> Node:
        """Read a file, and return its top-level table."""
        return cls.parse(path, read_text(path, MOST_BYTES))

    @classmethod
    def parse(cls, path: Path, text: str) -> Node:
        try:
            return cls(tomli.loads(text), (), Location(path, text), _positions_in(text))
        except tomli.TOMLDecodeError as error:
            where = Location(path, text, error.pos)
            raise RecipeError(f"bad TOML: {error.msg}", where, _syntax_hint(text, error)) from None
        except (RecursionError, ValueError) as error:
            raise RecipeError(f"bad TOML: {error}", Location(path, text)) from None

    @property
    def name(self) -> str:
        """The value's key or, for an item of a list, the list's."""
        return next((part for part in reversed(self.path) if isinstance(part, str)), "")

    @property
    def is_inline(self) -> bool:
        """Whether it is written after an `=`, and not as a table with a header or dotted keys."""
        return self.path in self.positions.values

    @property
    def where(self) -> Location:
        span = self.positions.values.get(self.path) or self.positions.keys.get(self.path, (0, 1))
        return self.origin.within(*span)

    @property
    def key_where(self) -> Location:
        span = self.positions.keys.get(self.path)
        return self.origin.within(*span) if span else self.where

    def error(self, message: str, hint: str = "") -> RecipeError:
        return RecipeError(message, self.where, hint)

    def expect(self, kind: type[T]) -> T:
        if type(self.value) is not kind:
            raise self.wrong_type(_TYPE_NAMES[kind])
        value: T = self.value
        return value

    def wrong_type(self, wanted: str) -> RecipeError:
        found = _TYPE_NAMES.get(type(self.value), "a date")
        return self.error(f"`{self.name}` needs {wanted} here, not {found}")

    def text(self) -> str:
        if "\0" in self.expect(str):
            raise self.error(f"`{self.name}` contains a NUL character")
        return self.expect(str)

    def choice(self, choices: Collection[str]) -> str:
        if self.text() not in choices:
            raise self.error(f"unknown {self.name} `{self.value}`", suggest(self.value, choices))
        return self.text()

    def many(self) -> list[Node]:
        """Return the items of a list. Any other value counts as a list of one."""
        if not isinstance(self.value, list):
            return [self]
        return [self._child(index) for index in range(len(self.value))]

    def items(self) -> Iterator[tuple[str, Node]]:
        return ((key, self._child(key)) for key in self.expect(dict))

    def table(self, keys: Collection[str], top_keys: Collection[str] = ()) -> Table:
        """Return this table, which may hold only `keys`. `top_keys` belong at the file's top."""
        children = dict(self.items())
        for key, child in children.items():
            if key not in keys:
                hint = child.misplaced(top_keys) or suggest(key, keys)
                inside = f" in `{self.name}`" if self.path else ""
                raise RecipeError(f"unknown key `{key}`{inside}", child.key_where, hint)
        return Table(self, children)

    def misplaced(self, top_keys: Collection[str]) -> str:
        """Return a hint if this looks like a top-level key written below a [table] header."""
        if self.name not in top_keys or len(self.path) < 2:
            return ""
        return (
            f"TOML puts every key below [{self.path[0]}] inside that table; "
            f"move `{self.name}` above the first [table] header"
        )

    def _child(self, key: str | int) -> Node:
        return Node(self.value[key], (*self.path, key), self.origin, self.positions)


class CombinedNode(Node):
    """A table or a list whose parts may come from several files. It stands where `place` does."""

    __slots__ = ("_children",)

    def __init__(self, place: Node, children: dict[str, Node] | list[Node]) -> None:
        value: object
        if isinstance(children, dict):
            value = {key: child.value for key, child in children.items()}
        else:
            value = [child.value for child in children]
        super().__init__(value, place.path, place.origin, place.positions)
        self._children: Any = children

    def _child(self, key: str | int) -> Node:
        child: Node = self._children[key]
        return child


class Table:
    """A table whose keys have been checked. An absent key reads as None or as empty."""

    def __init__(self, node: Node, children: dict[str, Node]) -> None:
        self.node = node
        self.children = children

    def get(self, key: str) -> Node | None:
        return self.children.get(key)

    def optional(self, key: str, read: Callable[[Node], T]) -> T | None:
        return read(self.children[key]) if key in self.children else None

    def need(self, key: str, example: str) -> Node:
        if key not in self.children:
            raise self.missing(key, example)
        return self.children[key]

    def missing(self, key: str, example: str) -> RecipeError:
        owner = f"`{self.node.name}`" if self.node.path else "the recipe"
        return RecipeError(f"{owner} needs `{key}`", self.node.key_where, f"add {key} = {example}")

    def many(self, key: str) -> list[Node]:
        return self.children[key].many() if key in self.children else []

    def items(self, key: str) -> list[tuple[str, Node]]:
        return list(self.children[key].items()) if key in self.children else []

    def text(self, key: str, default: str = "") -> str:
        return self.children[key].text() if key in self.children else default
