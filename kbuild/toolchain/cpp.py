"""Just enough reading of C++ text to find its kernels. The compiler has the last word."""

from __future__ import annotations

import re
from dataclasses import dataclass

_COMMENT_OR_STRING = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""",
    re.DOTALL,
)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_LANDMARK = re.compile(r"\bnamespace\b\s*([\w:]*)\s*\{|[{};]|\b__global__\b")
_NAME_AND_PARAMETERS = re.compile(
    r"([\w:]+)\s*(<[^()]*>)?\s*\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)"
)


@dataclass(frozen=True)
class Declaration:
    name: str  # with its namespaces
    is_template: bool
    parameters: tuple[str, ...]  # as written

    def __str__(self) -> str:
        return f"{self.name}{'<...>' if self.is_template else ''}({', '.join(self.parameters)})"


def find_kernels(text: str) -> list[Declaration]:
    """The kernels that `text` defines, leaving out any that a macro writes."""
    text = _DIRECTIVE.sub("", _COMMENT_OR_STRING.sub(" ", text))
    kernels = []
    scopes: list[str] = []
    statement = 0
    for mark in _LANDMARK.finditer(text):
        if mark[0] != "__global__":
            statement = mark.end()
            if mark[0].endswith("{"):
                scopes.append(mark[1] or "")
            elif mark[0] == "}" and scopes:
                scopes.pop()
            continue
        head = re.match(r"[^{;]*\{", text[mark.end() :])
        calls = list(_NAME_AND_PARAMETERS.finditer(head[0])) if head else []
        if found := next((call for call in calls if not re.fullmatch(r"__\w+__", call[1])), None):
            name = "::".join(filter(None, (*scopes, found[1])))
            is_template = bool(re.search(r"\btemplate\b", text[statement : mark.start()]))
            parts = re.findall(r"(?:[^,<(]|<[^<>]*>|\([^()]*\))+", found[3])
            parameters = tuple(
                " ".join(part.split()) for part in parts if part.strip() not in ("", "void")
            )
            kernels.append(Declaration(name, is_template, parameters))
    return kernels


def plain_name(symbol: str) -> str:
    """The qualified name in a kernel's symbol, without template arguments or parameters."""
    start = re.match(r"_Z(N?)L?", symbol)
    if not start:
        return symbol
    parts, position = [], start.end()
    while length := re.match(r"L?(\d+)", symbol[position:]):
        position += length.end() + int(length[1])
        parts.append(symbol[position - int(length[1]) : position])
        if not start[1]:
            break
    return "::".join(part for part in parts if not part.startswith(("_GLOBAL__N", "_INTERNAL_")))


def variable_name(symbol: str) -> str:
    """The unqualified name in a variable's symbol, which may be local to a function."""
    for match in re.finditer(r"(?=E(\d+)(\w+)$)", symbol) if symbol.startswith("_ZZ") else ():
        if re.fullmatch(r"(_\d+)?", match[2][int(match[1]) :]) and len(match[2]) >= int(match[1]):
            return match[2][: int(match[1])]
    return plain_name(symbol).rpartition("::")[2] or symbol
