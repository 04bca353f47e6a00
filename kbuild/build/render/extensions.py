"""What kbuild adds to a template's tokens before Jinja parses them."""

from __future__ import annotations

from collections.abc import Iterator

from jinja2 import Environment
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

from kbuild.build.registers import library


def _mark(stream: TokenStream, line: int) -> str:
    return f"\0{stream.filename}:{line}\0"


class MarkLines(Extension):
    """Ends each line of output with the template line that it came from."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type == "data":
                *ended, last = token.value.split("\n")
                marked = [
                    text + _mark(stream, token.lineno + index) for index, text in enumerate(ended)
                ]
                token = Token(token.lineno, "data", "\n".join([*marked, last]))
            yield token


class DeclareRegisters(Extension):
    """Makes `{% set r = ... %}` write the declarations of the registers that it brings about."""

    priority = 1  # it reads the indentation, before marks are added

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        # Not filters: Jinja would call one on constants while it compiles the template.
        environment.globals.update(
            kbuild_hold=library.hold, kbuild_declare=library.take_declarations
        )

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        tag: list[Token] = []
        text, has_marks = "", MarkLines.identifier in self.environment.extensions
        for token in stream:
            if not tag and token.type != "block_begin":
                if token.type in ("data", "variable_begin"):
                    text = text[-200:] + (token.value if token.type == "data" else "x")
                yield token
                continue
            tag.append(token)
            if token.type == "block_end":
                yield from _declaring(
                    tag, _indent_after(text), _mark(stream, tag[0].lineno) * has_marks
                )
                tag = []
        yield from tag


def _indent_after(text: str) -> str:
    last = text.rstrip().rpartition("\n")[2]
    return last[: len(last) - len(last.lstrip())] + "  " * last.endswith("{")


def _declaring(tag: list[Token], indent: str, mark: str) -> list[Token]:
    """`{% set a = b %}` as `{% set a = kbuild_hold((b)) %}{{ kbuild_declare(...) }}`."""
    kinds = [token.type for token in tag]
    start = kinds.index("assign") + 1 if "assign" in kinds else 0
    if not tag[1].test("name:set") or not 0 < start < len(tag) - 1 or "pipe" in kinds[:start]:
        return tag

    def made(*texts: str) -> list[Token]:
        parts = (text.partition(":") for text in texts)
        return [Token(tag[0].lineno, kind, value) for kind, _, value in parts]

    return [
        *tag[:start],
        *made("name:kbuild_hold", "lparen", "lparen"),
        *tag[start:-1],
        *made("rparen", "rparen"),
        tag[-1],
        *made("variable_begin", "name:kbuild_declare", "lparen", f"string:{indent}", "comma"),
        *made(f"string:{mark}", "rparen", "variable_end"),
    ]
