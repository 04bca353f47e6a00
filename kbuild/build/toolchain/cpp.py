"""Just enough reading of C++ text to find its kernels. The compiler has the last word."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from kbuild.runtime.dtypes import DTYPES, DType

_COMMENT_OR_STRING = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""",
    re.DOTALL,
)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_QUALIFIERS = re.compile(r"\b(?:const|volatile|static|extern|struct|enum|constexpr|inline)\b")
_TYPE_WORDS = ("const", "volatile", "char", "short", "int", "long", "float", "double", "unsigned")
_VECTORS = {"float": "f32", "double": "f64", "char": "i8", "short": "i16", "int": "i32"}
_VECTORS |= {"long": "i64", "longlong": "i64"}
_VECTORS |= {f"u{name}": f"u{kind[1:]}" for name, kind in _VECTORS.items() if kind[0] == "i"}
# Each C++ type's dtype and lanes.
_TYPES = {
    **{dtype.ctype: (dtype.name, 1) for dtype in DTYPES.values()},
    **{f"{d.long_name}_t": (d.name, 1) for d in DTYPES.values() if d.kind == "int"},
    **{f"{name}{n}": (kind, n) for name, kind in _VECTORS.items() for n in (1, 2, 3, 4)},
    **{name: (kind, 1) for name, kind in _VECTORS.items()},
    **dict.fromkeys(("size_t", "unsigned long"), ("u64", 1)),
    **dict.fromkeys(("half2", "__half2"), ("f16", 2)),
    **dict.fromkeys(("nv_bfloat162", "__nv_bfloat162"), ("bf16", 2)),
    "half": ("f16", 1),
    "nv_bfloat16": ("bf16", 1),
    "ptrdiff_t": ("i64", 1),
    "unsigned int": ("u32", 1),
    "dim3": ("u32", 3),
}
_NAME_AND_PARAMETERS = re.compile(
    r"([\w:]+)\s*(<[^()]*>)?\s*\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)"
)


@dataclass(frozen=True)
class KernelDeclaration:
    name: str  # with its namespaces
    is_template: bool
    parameters: tuple[str, ...]  # as written
    template_parameters: tuple[str, ...] = ()
    body: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.name}{'<...>' if self.is_template else ''}({', '.join(self.parameters)})"


@dataclass(frozen=True)
class CppVariable:
    """A parameter, a member or a variable, as far as its text tells."""

    name: str
    type: str
    base: str  # the type without qualifiers, stars or extents
    is_pointer: bool
    is_const: bool  # of a pointer, what it points to
    extents: tuple[str, ...]
    default: str

    @property
    def dtype(self) -> DType | None:
        """Of its elements."""
        return DTYPES[_TYPES[self.base][0]] if self.base in _TYPES else None

    @property
    def lanes(self) -> int:
        return _TYPES.get(self.base, ("", 1))[1]


def read_variable(text: str) -> CppVariable:
    text, _, default = (part.strip() for part in text.partition("="))
    extents = tuple(extent.strip() for extent in re.findall(r"\[([^\]]*)\]", text))
    bare = re.sub(r"\[[^\]]*\]|\b(?:__(?:align|attribute)__|alignas)\s*\(.*?\)+", " ", text)
    bare = re.sub(r"\b__(?:restrict|grid_constant|constant|device)(?:__)?\b", " ", bare).strip()
    named = re.fullmatch(r"(.*?[\s*&>])(\w+)", bare, re.DOTALL)
    if named and (named[2] in _TYPE_WORDS or not _QUALIFIERS.sub("", named[1]).strip()):
        named = None
    kind = " ".join((named[1] if named else bare).split())
    base = " ".join(_QUALIFIERS.sub(" ", kind).replace("*", " ", 1).split())
    base = re.sub(r"^(?:(?:cuda::)?std::|::)|(?<=long) int$|(?<=short) int$", "", base)
    is_const = bool(re.search(r"\bconst\b", kind.partition("*")[0]))
    whole = kind + "".join(f"[{extent}]" for extent in extents)
    return CppVariable(
        named[2] if named else "", whole, base, "*" in kind, is_const, extents, default
    )


def split_list(text: str) -> list[str]:
    """The parts between those commas that are in no bracket."""
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"->|<<|[<>]=| [<>]+ |[,<>(){}\[\]]", text):
        depth += (mark[0] in "<({[") - (mark[0] in ">)}]")
        if mark[0] == "," and depth <= 0:
            parts.append(text[start : mark.start()])
            start = mark.end()
    return [" ".join(part.split()) for part in (*parts, text[start:]) if part.strip()]


def without_comments(text: str) -> str:
    return _COMMENT_OR_STRING.sub(" ", text)


def brace_contents(text: str, start: int) -> str:
    """What follows the `{` before `start`, up to its `}`."""
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return text[start : brace.start()]
    return text[start:]


def find_keyword(text: str, word: str) -> Iterator[tuple[list[str], str, str]]:
    """For each use of `word`: its namespaces, its statement so far, and all that follows."""
    text = _DIRECTIVE.sub("", without_comments(text))
    scopes: list[str] = []
    statement = 0
    for mark in re.finditer(rf"\bnamespace\b\s*([\w:]*)\s*\{{|[{{}};]|\b{word}\b", text):
        if mark[0] == word:
            yield list(filter(None, scopes)), text[statement : mark.start()], text[mark.end() :]
            continue
        statement = mark.end()
        if mark[0].endswith("{"):
            scopes.append(mark[1] or "")
        elif mark[0] == "}" and scopes:
            scopes.pop()


@lru_cache(maxsize=64)
def find_kernels(text: str) -> tuple[KernelDeclaration, ...]:
    """The kernels that `text` defines, leaving out any that a macro writes."""
    kernels = []
    for scopes, before, after in find_keyword(text, "__global__"):
        head = re.match(r"[^{;]*\{", after)
        calls = list(_NAME_AND_PARAMETERS.finditer(head[0])) if head else []
        found = next((call for call in calls if not re.fullmatch(r"__\w+__", call[1])), None)
        if head and found:
            template = re.search(r"\btemplate\s*<(.*)>", before, re.DOTALL)
            kernels.append(
                KernelDeclaration(
                    "::".join((*scopes, found[1])),
                    bool(template),
                    tuple(part for part in split_list(found[3]) if part != "void"),
                    tuple(split_list(template[1])) if template else (),
                    brace_contents(after, head.end()),
                )
            )
    return tuple(kernels)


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
