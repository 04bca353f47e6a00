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
    """Makes `{% set r = ... %}` write the declarations of the registers that it creates."""

    priority = 1  # it reads the indentation, so it must run before marks are added

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        # These are not filters, since Jinja calls a filter of constants while it compiles.
        environment.globals.update(
            kbuild_hold=library.hold, kbuild_declare=library.take_declarations
        )

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        has_marks = MarkLines.identifier in self.environment.extensions
        tag: list[Token] = []  # the tokens so far of the {% ... %} that is being read
        output = ""  # the end of the text before it, with an "x" for each {{ ... }}
        for token in stream:
            if not tag and token.type != "block_begin":
                if token.type == "data":
                    output = output[-200:] + token.value
                elif token.type == "variable_begin":
                    output = output[-200:] + "x"
                yield token
                continue
            tag.append(token)
            if token.type == "block_end":
                mark = _mark(stream, tag[0].lineno) if has_marks else ""
                yield from _with_declarations(tag, _indent_after(output), mark)
                tag = []
        yield from tag


def _indent_after(text: str) -> str:
    """Return the indentation of a C++ statement that follows `text`."""
    last_line = text.rstrip().rpartition("\n")[2]
    indent = last_line[: len(last_line) - len(last_line.lstrip())]
    return indent + "  " if last_line.endswith("{") else indent


def _with_declarations(tag: list[Token], indent: str, mark: str) -> list[Token]:
    """Rewrite `{% set a = b %}` as `{% set a = kbuild_hold((b)) %}{{ kbuild_declare(...) }}`.

    Any other tag stays as it is, and so does the block form, `{% set a | filter(x=1) %}`.
    """
    kinds = [token.type for token in tag]
    if not tag[1].test("name:set") or "assign" not in kinds:
        return tag
    value_start = kinds.index("assign") + 1
    value = tag[value_start:-1]
    if not value or "pipe" in kinds[:value_start]:
        return tag

    def tokens(*texts: str) -> list[Token]:
        """Make a token from each "TYPE" or "TYPE:VALUE"."""
        parts = (text.partition(":") for text in texts)
        return [Token(tag[0].lineno, kind, text) for kind, _, text in parts]

    return [
        *tag[:value_start],
        *tokens("name:kbuild_hold", "lparen", "lparen"),
        *value,
        *tokens("rparen", "rparen"),
        tag[-1],
        *tokens("variable_begin", "name:kbuild_declare", "lparen", f"string:{indent}", "comma"),
        *tokens(f"string:{mark}", "rparen", "variable_end"),
    ]
