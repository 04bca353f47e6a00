"""A TOML file whose every key and value knows where it stands, for strict reading."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import tomli

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.base.files import read_text

MOST_BYTES = 4 << 20
T = TypeVar("T")
KeyPath = tuple[str | int, ...]

_TOKEN = re.compile(
    r"""(?:\s|\#[^\n]*)*
        ( \"\"\"(?:\\.|[^\\])*?\"{3,5} | '''.*?'{3,5} | "(?:\\.|[^"\\])*" | '[^']*'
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
        self.keys: dict[KeyPath, tuple[int, int]] = {}
        self.values: dict[KeyPath, tuple[int, int]] = {}
        self._text = text
        self._tokens = [(match[1], match.start(1)) for match in _TOKEN.finditer(text)][::-1]
        lengths: dict[KeyPath, int] = {}
        table: KeyPath = ()
        while self._peek():
            if self._peek() != "[":
                self._pair(table)
                continue
            is_array = self._tokens[-2][0] == "["
            del self._tokens[-1 - is_array :]
            parts, span = self._key("]")
            table = ()
            for index, part in enumerate(parts):
                table = (*table, part)
                self.keys.setdefault(table, span)
                if is_array and index == len(parts) - 1:
                    lengths[table] = lengths.get(table, 0) + 1
                if table in lengths:
                    table = (*table, lengths[table] - 1)
                    self.keys.setdefault(table, span)
            if is_array:
                self._tokens.pop()

    def _peek(self) -> str:
        return self._tokens[-1][0] if self._tokens else ""

    def _key(self, closer: str) -> tuple[list[str], tuple[int, int]]:
        start = self._tokens[-1][1]
        while self._peek() != closer:
            self._tokens.pop()
        spelled = self._text[start : self._tokens.pop()[1]].rstrip()
        parts = []
        nested: Any = {spelled: 0} if spelled.isidentifier() else tomli.loads(f"{spelled} = 0")
        while isinstance(nested, dict):
            ((part, nested),) = nested.items()
            parts.append(part)
        return parts, (start, len(spelled))

    def _pair(self, path: KeyPath) -> None:
        parts, span = self._key("=")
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
            self.values[path] = (start, self._tokens.pop()[1] + 1 - start)
        elif token[0] in "\"'":
            quotes = 3 if token.startswith(token[0] * 3) else 1
            skipped = quotes + (token[quotes : quotes + 1] == "\n")
            self.values[path] = (start + skipped, len(token) - skipped - quotes)
        elif re.fullmatch(r"\d{4}-\d\d-\d\d", token) and re.match(r"\d\d:", self._peek()):
            self._tokens.pop()


@dataclass(frozen=True)
class Node:
    """One value of a document."""

    value: Any
    path: KeyPath
    origin: Location
    positions: _Positions

    @classmethod
    def load(cls, path: Path, most: int = MOST_BYTES) -> Node:
        text = read_text(path, most)
        try:
            return cls(tomli.loads(text), (), Location(path, text), _Positions(text))
        except tomli.TOMLDecodeError as error:
            hint = ""
            if re.search("[\u2018\u2019\u201c\u201d]", text.split("\n")[error.lineno - 1]):
                hint = "replace the curly quotes with straight ones"
            elif text[error.pos : error.pos + 1] > "~":
                hint = (
                    f"replace the character U+{ord(text[error.pos]):04X},"
                    " which TOML does not allow here"
                )
            elif error.msg.startswith(("Invalid value", "Expected newline", "Unclosed")):
                hint = "text and expressions go in quotes, and commas separate list items"
            raise RecipeError(
                f"bad TOML: {error.msg}", Location(path, text, error.pos), hint
            ) from None
        except (RecursionError, ValueError) as error:
            raise RecipeError(f"bad TOML: {error}", Location(path, text)) from None

    @property
    def name(self) -> str:
        return next((part for part in reversed(self.path) if isinstance(part, str)), "")

    @property
    def where(self) -> Location:
        spans = self.positions
        return self.origin.within(
            *(spans.values.get(self.path) or spans.keys.get(self.path, (0, 1)))
        )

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
        """The items of a list; any other value counts as a list of one."""
        if not isinstance(self.value, list):
            return [self]
        return [self._child(index) for index in range(len(self.value))]

    def items(self) -> Iterator[tuple[str, Node]]:
        return ((key, self._child(key)) for key in self.expect(dict))

    def table(self, keys: Collection[str], outer_keys: Collection[str] = ()) -> Table:
        """This table, which may hold only `keys`; `outer_keys` belong at the top of the file."""
        for key, child in self.items():
            if key not in keys:
                hint = child.misplaced(outer_keys) or suggest(key, keys)
                inside = f" in `{self.name}`" if self.path else ""
                raise RecipeError(f"unknown key `{key}`{inside}", child.key_where, hint)
        return Table(self, dict(self.items()))

    def misplaced(self, outer_keys: Collection[str]) -> str:
        """A hint if this looks like a top-level key that was written below a [table] header."""
        if self.name not in outer_keys or len(self.path) < 2:
            return ""
        return (
            f"TOML puts every key below [{self.path[0]}] inside that table; "
            f"move `{self.name}` above the first [table] header"
        )

    def _child(self, key: str | int) -> Node:
        return Node(self.value[key], (*self.path, key), self.origin, self.positions)


@dataclass(frozen=True)
class Table:
    node: Node
    children: dict[str, Node]

    def get(self, key: str) -> Node | None:
        return self.children.get(key)

    def need(self, key: str, example: str) -> Node:
        if key not in self.children:
            owner = f"`{self.node.name}`" if self.node.path else "the recipe"
            raise RecipeError(
                f"{owner} needs `{key}`", self.node.key_where, f"add {key} = {example}"
            )
        return self.children[key]

    def many(self, key: str) -> list[Node]:
        return self.children[key].many() if key in self.children else []

    def items(self, key: str) -> list[tuple[str, Node]]:
        return list(self.children[key].items()) if key in self.children else []

    def text(self, key: str, default: str = "") -> str:
        return self.children[key].text() if key in self.children else default
