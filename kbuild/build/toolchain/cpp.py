"""Read just enough of C++ text to find its kernels. The compiler has the last word.

This reads a source as it is written, in which `#if` may leave brackets unbalanced, and it runs on
every cached build. declarations.py reads preprocessed text, and only after a compile has failed.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import lru_cache

from kbuild.base.record import record
from kbuild.runtime.dtypes import DTYPES, DType

# A number comes before a character, so that the separators in 1'000'000 open no literal.
LITERAL = (
    r"""\b(?:u8|[uUL])?R"(?P<delimiter>\w*)\((?s:.*?)\)(?P=delimiter)"|\b\d[\w.']*"""
    r"""|"(?:\\(?s:.)|[^"\\\n])*"|'(?:\\.|[^'\\\n])+'"""
)
_COMMENT_OR_LITERAL = re.compile(rf"//(?:\\\n|[^\n])*|/\*(?s:.*?)\*/|{LITERAL}")
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_QUALIFIERS = re.compile(
    r"\b(?:const|volatile|static|extern|struct|class|enum|typename|constexpr|inline)\b"
)
_TYPE_WORDS = ("const", "volatile", "char", "short", "int", "long", "float", "double", "unsigned")
# CUDA's built-in vectors, such as float4, by the stems of their names.
_VECTOR_STEMS = {
    "float": "f32",
    "double": "f64",
    "char": "i8",
    "short": "i16",
    "int": "i32",
    "long": "i64",
    "longlong": "i64",
    "uchar": "u8",
    "ushort": "u16",
    "uint": "u32",
    "ulong": "u64",
    "ulonglong": "u64",
}
_IN_BRACKETS = r"(?:[^()]|\((?:[^()]|\([^()]*\))*\))*"
_NAME_AND_PARAMETERS = re.compile(rf"([\w:]+)\s*(<[^()]*>)?\s*\(({_IN_BRACKETS})\)")
_HEAD = re.compile(rf"(?:[^{{;()]|\({_IN_BRACKETS}\))*\{{")  # up to a function's body


def _known_types() -> dict[str, tuple[DType, int]]:
    """Map the name of each C++ type to the dtype of its elements, and to their number."""
    types = {
        "size_t": (DTYPES["u64"], 1),
        "unsigned long": (DTYPES["u64"], 1),
        "ptrdiff_t": (DTYPES["i64"], 1),
        "unsigned int": (DTYPES["u32"], 1),
        "dim3": (DTYPES["u32"], 3),
    }
    for stem, name in _VECTOR_STEMS.items():
        types[stem] = DTYPES[name], 1
        types.update({f"{stem}{lanes}": (DTYPES[name], lanes) for lanes in (1, 2, 3, 4)})
    for dtype in DTYPES.values():
        for ctype, lanes in zip((dtype.ctype, *dtype.vector_ctypes), (1, 2, 4), strict=False):
            types[ctype] = dtype, lanes
            types[ctype.removeprefix("__")] = dtype, lanes  # as `half2` stands for `__half2`
        if dtype.kind == "int":
            types[f"{dtype.long_name}_t"] = dtype, 1
    return types


_TYPES = _known_types()


@record
class KernelDeclaration:
    name: str  # with its namespaces
    is_template: bool
    parameters: tuple[str, ...]  # as written
    template_parameters: tuple[str, ...] = ()
    shares_name: bool = False  # with a function that is no kernel, such as the one that launches it

    def __str__(self) -> str:
        name = f"{self.name}<...>" if self.is_template else self.name
        return f"{name}({', '.join(self.parameters)})"


@record
class CppVariable:
    """A parameter, a member or a variable, as far as its text describes it."""

    name: str
    type: str
    base: str  # the type without qualifiers, stars or extents
    is_pointer: bool
    is_const: bool  # for a pointer, whether what it points to is const
    extents: tuple[str, ...]  # the sizes of an array
    default: str

    @property
    def dtype(self) -> DType | None:
        """The dtype of its elements, if its type is one that kbuild knows."""
        return _TYPES[self.base][0] if self.base in _TYPES else None

    @property
    def lanes(self) -> int:
        """The number of elements in its type: 4 for float4, and 1 for a scalar."""
        return _TYPES[self.base][1] if self.base in _TYPES else 1


def base_type(spelled: str) -> str:
    """Return one spelling of a type's name: `long` for `long int`, for example."""
    words = [word for word in spelled.split() if not _QUALIFIERS.fullmatch(word)]
    if "int" in words and {"long", "short"} & set(words):
        words.remove("int")
    name = " ".join(words).removeprefix("::").removeprefix("cuda::").removeprefix("std::")
    return {"unsigned": "unsigned int", "uint": "unsigned int"}.get(name, name)


def read_variable(text: str) -> CppVariable:
    text, _, default = (part.strip() for part in text.partition("="))
    extents = tuple(extent.strip() for extent in re.findall(r"\[([^\]]*)\]", text))
    bare = re.sub(r"\[[^\]]*\]|\b(?:__(?:align|attribute)__|alignas)\s*\(.*?\)+", " ", text)
    bare = re.sub(r"\b__(?:restrict|grid_constant|constant|device)(?:__)?\b", " ", bare).strip()
    type_text, name = bare, ""
    # The last word is a name, unless it is part of the type, as in `unsigned int` or `const T`.
    split = re.fullmatch(r"(.*?[\s*&>])(\w+)", bare, re.DOTALL)
    if split and split[2] not in _TYPE_WORDS and _QUALIFIERS.sub("", split[1]).strip():
        type_text, name = split[1], split[2]
    type_text = " ".join(type_text.split())
    return CppVariable(
        name=name,
        type=type_text + "".join(f"[{extent}]" for extent in extents),
        base=base_type(_QUALIFIERS.sub(" ", type_text).replace("*", " ", 1)),
        is_pointer="*" in type_text,
        is_const=bool(re.search(r"\bconst\b", type_text.partition("*")[0])),
        extents=extents,
        default=default,
    )


def split_list(text: str) -> list[str]:
    """Split `text` at the commas that are outside all brackets."""
    parts, depth, start = [], 0, 0
    # Operators that look like angle brackets are matched first, and ignored.
    for token in re.finditer(r"->|<<|[<>]=| [<>]+ |[,<>(){}\[\]]", text):
        if token[0] in ("<", "(", "{", "["):
            depth += 1
        elif token[0] in (">", ")", "}", "]"):
            depth -= 1
        elif token[0] == "," and depth <= 0:
            parts.append(text[start : token.start()])
            start = token.end()
    return [" ".join(part.split()) for part in (*parts, text[start:]) if part.strip()]


def c_string(text: str) -> str:
    """Return `text` as a C string literal, with every unusual byte escaped."""
    characters = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}"
        for byte in os.fsencode(text)
    )
    return '"' + "".join(characters) + '"'


def seems_to_define(text: str, name: str) -> bool:
    """Return whether a source has a device function's body, or a device variable's value."""
    word = re.escape(name.rpartition("::")[2])
    return bool(re.search(rf"__(device|constant)__[^;{{}}]*\b{word}\b[^;]*[{{=]", text))


def _without_comments(text: str) -> str:
    """Return `text` with a space in place of each comment, string and character."""
    return _COMMENT_OR_LITERAL.sub(lambda match: match[0] if match[0][0].isdigit() else " ", text)


def _find_keyword(code: str, word: str) -> Iterator[tuple[list[str], str, str]]:
    """Yield, for each use of `word`: its namespaces, its statement so far, and all that follows."""
    scopes: list[str] = []  # a name for each open namespace, and "" for any other brace
    statement_start = 0
    for token in re.finditer(rf"\bnamespace\b\s*([\w:]*)\s*\{{|[{{}};]|\b{word}\b", code):
        if token[0] == word:
            namespaces = list(filter(None, scopes))
            yield namespaces, code[statement_start : token.start()], code[token.end() :]
            continue
        statement_start = token.end()
        if token[0].endswith("{"):
            scopes.append(token[1] or "")
        elif token[0] == "}" and scopes:
            scopes.pop()


def _other_functions(code: str) -> set[str]:
    """Return the names of the functions that `code` declares, other than its kernels."""
    return {
        name
        for before, name in re.findall(r"(?:^|[;{}])([^;{}()]*[\s*&])(\w+)\s*\(", code)
        if before.strip() and not re.search(r"\b(?:__global__|return|else)\b|=\s*$", before)
    }


@lru_cache(maxsize=64)
def find_kernels(text: str) -> tuple[KernelDeclaration, ...]:
    """Return the kernels that `text` defines, leaving out any that a macro writes."""
    code = _DIRECTIVE.sub("", _without_comments(text))
    other_functions = _other_functions(code) if "__global__" in code else set()
    kernels = []
    for namespaces, before, after in _find_keyword(code, "__global__"):
        head = _HEAD.match(after)
        if head is None:  # It is only a prototype.
            continue
        # The kernel's name is the last that is not an attribute, or a macro for one.
        calls = _NAME_AND_PARAMETERS.finditer(head[0])
        named = [call for call in calls if not re.fullmatch(r"__\w+__|noexcept", call[1])]
        if not named:
            continue
        found = named[-1]
        template = re.search(r"\btemplate\s*<(.*)>", before, re.DOTALL)
        kernels.append(
            KernelDeclaration(
                name="::".join((*namespaces, found[1])),
                is_template=bool(template),
                parameters=tuple(part for part in split_list(found[3]) if part != "void"),
                template_parameters=tuple(split_list(template[1])) if template else (),
                shares_name=found[1] in other_functions,
            )
        )
    return tuple(kernels)
