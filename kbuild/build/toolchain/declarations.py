"""Divide preprocessed C++ into its declarations.

The text does not compile, or this would not be needed. So only brackets are taken on trust.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

from kbuild.build.toolchain.cpp import LITERAL

LINE_MARKER = re.compile(r'^# (\d+) "(.*)".*\n', re.MULTILINE)
_TOKEN = re.compile(rf"^[ \t]*#.*|\n|{LITERAL}|[\w$]+|::|->|[=!<>]=|\S", re.MULTILINE)
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_CLASS_KEYS = ("struct", "class", "union", "enum")
# Brackets follow these, which are not names that a declaration gives.
_SPECIFIERS = ("__attribute__", "__declspec", "alignas", "decltype", "noexcept", "__asm__", "asm")
_KEYWORDS = {
    *_CLASS_KEYS,
    *("const", "constexpr", "static", "typedef", "__attribute__", "device", "host"),
    *("void", "bool", "char", "int", "long", "unsigned", "float", "double"),
}
_ACCESS = ("public", "protected", "private")

Place = tuple[str, int]  # a file, and a line


class Token(NamedTuple):
    text: str
    start: int
    place: Place

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class UnbalancedBrackets(Exception):
    pass


@dataclass(eq=False)
class Declaration:
    """A declaration in a namespace, or a function in a class."""

    tokens: list[Token]
    outline: list[str]  # the tokens outside brackets, and each opening bracket
    body: int | None = None  # where a function's body, with any member initialisers, starts
    methods: list[Declaration] = field(default_factory=list)  # A class's tokens leave these out.
    is_declared_for_device: bool = False  # by its class, if it is a method defined outside that

    @property
    def head(self) -> list[Token]:
        """The tokens before the body of a function or of a class."""
        if self.body is not None:
            return self.tokens[: self.body]
        texts = [token.text for token in self.tokens]
        return self.tokens[: texts.index("{")] if "{" in texts else self.tokens

    @cached_property
    def words(self) -> set[str]:
        return {token.text for token in self.tokens}

    @cached_property
    def places(self) -> set[Place]:
        return {token.place for token in self.tokens}

    @cached_property
    def is_function(self) -> bool:
        return _function_name(self.outline) is not None

    @cached_property
    def is_class(self) -> bool:
        """Whether it defines a class, a struct or a union."""
        words = set(self.outline)
        has_members = "{" in words and not words & {"enum", "="}
        return has_members and not words.isdisjoint(_CLASS_KEYS)

    @cached_property
    def is_specialisation(self) -> bool:
        texts = (token.text for token in self.head)
        return any(word in self.names and after == "<" for word, after in pairwise(texts))

    @cached_property
    def names(self) -> set[str]:
        """The names that it declares. There may be a few more."""
        if name := _function_name(self.outline):
            return {name}
        outline = [word for word in self.outline if word != "final"]
        if self.is_class and ":" in outline:  # It does not declare its base classes.
            del outline[outline.index(":") : outline.index("{")]
        followers = (";", ",", "=", "[", "{", ":")
        found = {word for word, after in pairwise(outline) if after in followers}
        if "enum" in outline:
            found = self.words
        elif "(" in outline and "=" not in outline:
            pointer = re.search(r"\( \* (\w+) \) \(", _joined(self.tokens))
            found = {pointer[1]} if pointer and outline.count("(") == 2 else self.words
        return {word for word in found if word.isidentifier()} - _KEYWORDS

    @cached_property
    def operands(self) -> set[str]:
        """For an operator, the words that may name the types of its operands."""
        found = re.search(r"(.*)\boperator (?:\( \) )?[^(]*\((.*)\)", _joined(self.head))
        if found is None:
            return set()
        before, parameters = found.groups()
        owner = re.findall(r"(\w+) :: $", before)  # as in `Vector::operator[]`
        types = re.findall(r"\b\w+\b(?! +::)", re.sub(r"<.*>", "", parameters))
        template_parameters = re.findall(r"(?:class|typename) (\w+)", before)
        return {*owner, *types}.difference(template_parameters)

    @cached_property
    def is_kernel(self) -> bool:
        return self.is_function and any(token.text == "global" for token in self.head)

    @cached_property
    def is_for_host(self) -> bool:
        """Whether it is a function or a variable that device code cannot use."""
        if self.is_declared_for_device:
            return False
        words = {token.text for token in self.head}
        # A macro such as C10_HOST_DEVICE is still there if its header is missing.
        if any(word.isupper() and "DEVICE" in word for word in words):
            return False
        if "__attribute__" in words and words & {"device", "global", "constant", "shared"}:
            return False
        if self.is_function:
            return not words & {"constexpr", "consteval", "default", "delete", "virtual"}
        return not words & {"const", "constexpr", "typedef", "using", "namespace", *_CLASS_KEYS}


def _joined(tokens: list[Token]) -> str:
    return " ".join(token.text for token in tokens)


def _function_name(outline: list[str]) -> str | None:
    if "operator" in outline:
        return "operator"
    for word, after in pairwise(outline):
        if word in ("=", "{", "typedef", "using"):
            return None
        if after == "(":
            return word
    return None


def _tokens(text: str, is_wanted: Callable[[str], bool]) -> Iterator[Token]:
    markers = list(LINE_MARKER.finditer(text))
    for marker, end in zip(markers, [*(m.start() for m in markers[1:]), len(text)], strict=True):
        line, file = int(marker[1]), marker[2]
        if not is_wanted(file):
            continue
        for match in _TOKEN.finditer(text, marker.end(), end):
            if match[0] != "\n" and not match[0].lstrip().startswith("#"):
                yield Token(match[0], match.start(), (file, line))
            line += match[0].count("\n")


class _Reader:
    def __init__(self, tokens: list[Token]) -> None:
        self._tokens = tokens
        self._partner: dict[int, int] = {}  # where each bracket closes
        opened = []
        for index, token in enumerate(tokens):
            if token.text in _CLOSING:
                opened.append(index)
            elif token.text in _CLOSING.values():
                if not opened or _CLOSING[tokens[opened[-1]].text] != token.text:
                    raise UnbalancedBrackets
                self._partner[opened.pop()] = index
        if opened:
            raise UnbalancedBrackets

    def _text(self, index: int) -> str:
        return self._tokens[index].text if index < len(self._tokens) else ""

    def declarations(self, start: int, end: int) -> Iterator[Declaration]:
        while start < end:
            if self._text(start) == ";":
                start += 1
            elif self._text(start) in _ACCESS:
                start += 2
            else:
                start, found = self._one(start, end)
                yield from found

    def _past_angle_brackets(self, index: int, end: int) -> int:
        """Return the index after the template arguments at `index`, or else the next index."""
        depth, position = 0, index
        while position < end and self._text(position) not in (";", "{"):
            depth += {"<": 1, ">": -1}.get(self._text(position), 0)
            position = self._partner.get(position, position) + 1
            if depth == 0:
                return position
        return index + 1

    def _one(self, start: int, end: int) -> tuple[int, list[Declaration]]:
        """Read the declaration at `start`. A namespace gives all those in it."""
        outline: list[str] = []
        methods: list[Declaration] = []
        body = None
        index = start
        while index < end:
            text = self._text(index)
            after = self._partner.get(index, index) + 1
            if text in _SPECIFIERS and self._text(after) == "(":
                index = self._partner[after] + 1
                continue
            if text == "[" and self._text(index + 1) == "[":
                index = after
                continue
            if text == "<" and "=" not in outline and "operator" not in outline[-2:]:
                index = self._past_angle_brackets(index, end)
                continue
            is_function = _function_name(outline) is not None
            if is_function and body is None and text in (":", "{"):
                body = index - start
            if text == "{":
                if "namespace" in outline or (outline[-1:] or [""])[0] in ('"C"', '"C++"'):
                    return after, list(self.declarations(index + 1, after - 1))
                if is_function and self._text(after) not in (",", "{"):
                    return after, [Declaration(self._tokens[start:after], outline, body)]
                if not is_function and "enum" not in outline and "=" not in outline:
                    methods += self._methods(index + 1, after - 1)
            outline.append(text)
            index = after
            if text == ";":
                break
        in_methods = {token.start for method in methods for token in method.tokens}
        own = [token for token in self._tokens[start:index] if token.start not in in_methods]
        return index, [Declaration(own, outline, None, methods)]

    def _methods(self, start: int, end: int) -> Iterator[Declaration]:
        for member in self.declarations(start, end):
            yield from member.methods
            # `int (*pointer)();` and a macro's call look like functions, but may hold data.
            if member.is_function and (member.body is not None or _is_prototype(member)):
                yield member


def _is_prototype(member: Declaration) -> bool:
    texts = [token.text for token in member.tokens]
    has_pointer_in_brackets = ("(", "*") in pairwise(texts)
    return not has_pointer_in_brackets and member.outline.index("(") > 1


def read_declarations(text: str, is_wanted: Callable[[str], bool]) -> list[Declaration]:
    """Return the declarations in the files that are wanted, and their classes' functions."""
    tokens = list(_tokens(text, is_wanted))
    found = list(_Reader(tokens).declarations(0, len(tokens)))
    for_device = {
        (owner, name)
        for each in found
        for owner in each.names
        for method in each.methods
        for name in method.names
        if method.body is None and "device" in method.words
    }
    for each in (each for each in found if each.body is not None):
        owners = [word for word, after in pairwise(each.outline) if after == "::"]
        each.is_declared_for_device = not for_device.isdisjoint(product(owners, each.names))
    return [each for outer in found for each in (outer, *outer.methods)]
