"""What a `.cu` file and the headers beside it declare, read from their text."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from kbuild.base.files import read_text
from kbuild.build.toolchain import cpp
from kbuild.build.toolchain.cpp import CppVariable

INTEGER = r"(0[xX][0-9a-fA-F]{1,15}|[1-9][0-9]{0,17}|0)[uUlL]{0,3}"
_NOT_DATA = r"\b(?:public|private|protected)\s*:|#.*|\b(?:alignas|__align__)\s*\(\w+\)"


_MOST_ALIASES = 8  # that are followed in a row, since a macro may name itself


def _with_local_headers(path: Path, seen: set[str]) -> str:
    """Return a file's text, after that of each header that it includes with quotes."""
    seen.add(os.path.realpath(path))
    text = read_text(path)
    headers = []
    for name in re.findall(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n\0]+)"', text, re.MULTILINE):
        if os.path.isfile(header := path.parent / name) and os.path.realpath(header) not in seen:
            headers.append(_with_local_headers(header, seen))
    return "\n".join([*headers, text])


def _declarators(statement: str) -> list[CppVariable]:
    """Read a statement such as `int a, *b` as its separate variables."""
    first, *others = cpp.split_list(statement) or [""]
    head = cpp.read_variable(first)
    common_type = re.split(r"[*\[]", head.type)[0]
    return [head, *(cpp.read_variable(f"{common_type} {other}") for other in others)]


def _type_aliases(text: str, macros: dict[str, str]) -> dict[str, str]:
    """Map each typedef, `using`, macro and enum to the type that it stands for."""
    typedefs = re.findall(r"typedef\s+([^;{}()]+?)\s*\b(\w+)\s*;", text)
    aliases = {name: meaning for meaning, name in typedefs}
    aliases.update(re.findall(r"\busing\s+(\w+)\s*=\s*([^;{}]+);", text))
    aliases.update(macros)
    enums = re.findall(r"\benum\s+(?:class\s+|struct\s+)?(\w+)\s*(?::([^{;]+))?\{", text)
    aliases.update({name: base or "int" for name, base in enums})
    return aliases


class SourceIndex:
    def __init__(self, path: Path) -> None:
        whole = _with_local_headers(path, set())
        self.text = cpp.without_comments(whole).replace("\\\n", " ")
        self.kernels = list(dict.fromkeys(cpp.find_kernels(whole)))
        define = r"^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+(\S.*?)\s*$"
        definitions = re.findall(define, self.text, re.MULTILINE)
        self.macros: dict[str, str] = dict(reversed(definitions))  # The first definition wins.
        self._aliases = _type_aliases(self.text, self.macros)
        # The `__constant__` variables that have no initial value, so that the host must set them.
        self.constants = {
            "::".join((*namespaces, variable.name)): self.resolve(variable)
            for namespaces, before, after in cpp.find_keyword(self.text, "__constant__")
            for variable in _declarators(f"{before} {after.partition(';')[0]}")
            if variable.name and not variable.default and "constexpr" not in before
        }

    def resolve(self, variable: CppVariable) -> CppVariable:
        """Return `variable` with any alias in its type written out."""
        for _ in range(_MOST_ALIASES):
            alias = self._aliases.get(variable.base.rpartition("::")[2])
            if variable.dtype or alias is None:
                break
            inner = cpp.read_variable(f"{alias} x")
            is_const = inner.is_const or (variable.is_const and not inner.is_pointer)
            is_pointer = variable.is_pointer or inner.is_pointer
            variable = replace(variable, base=inner.base, is_pointer=is_pointer, is_const=is_const)
        return variable

    def members(self, struct: str) -> list[CppVariable]:
        """Return the data members of a struct, or none if the text does not define it."""
        body = self._struct_body(struct.partition("<")[0].rpartition("::")[2].strip())
        # Blank out whatever is in braces: the bodies of methods, and nested types.
        while (flat := re.sub(r"\{[^{}]*\}", ";", body)) != body:
            body = flat
        members = []
        for statement in re.sub(_NOT_DATA, ";", body).split(";"):
            if not re.search(r"\(|\b(static|using|typedef|friend)\b", statement.partition("=")[0]):
                members += [self.resolve(each) for each in _declarators(statement) if each.name]
        return members

    def _struct_body(self, name: str) -> str:
        for head in re.finditer(r"\b(?:struct|class)\b([^{};()]|\(\d+\))*\{", self.text):
            body = cpp.brace_contents(self.text, head.end())
            names = re.findall(r"\w+", head[0].partition(":")[0])
            if typedef := re.compile(r"\}\s*(\w*)").match(self.text, head.end() + len(body)):
                names.append(typedef[1])
            if name in names:
                return body
        return ""

    def integer_macro(self, macro: str) -> int | None:
        found = re.fullmatch(rf"\(?\s*{INTEGER}\s*\)?", self.macros.get(macro, ""))
        return int(found[1], 0) if found else None

    def is_guarded(self, macro: str) -> bool:
        """Return whether the file tests for an earlier definition of `macro`, as with `#ifndef`."""
        guard = rf"#\s*(ifndef\s+|if\s*!\s*defined\s*\(?\s*){macro}\b"
        return bool(re.search(guard, self.text))

    def words_used_by(self, code: str) -> set[str]:
        """Return the words of `code`, and of the macros and device functions that it uses."""
        bodies = dict(self.macros)
        # This matches a macro with parameters, or the head of a device function.
        for head in re.finditer(
            r"(?:#\s*define\s+(\w+)\((.*)|__device__[^;{}]*?(\w+)\s*\([^;{}]*\{)", self.text
        ):
            name = head[1] or head[3]
            body = head[2] or cpp.brace_contents(self.text, head.end())
            bodies[name] = f"{bodies.get(name, '')} {body}"
        found: set[str] = set()
        pending = [code]
        while pending:
            fresh = set(re.findall(r"\w+", pending.pop())) - found
            found |= fresh
            pending += (bodies[name] for name in fresh if name in bodies)
        return found
