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


def _gather(path: Path, seen: set[str]) -> str:
    seen.add(os.path.realpath(path))
    text, before = read_text(path), []
    for name in re.findall(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n\0]+)"', text, re.MULTILINE):
        if os.path.isfile(header := path.parent / name) and os.path.realpath(header) not in seen:
            before.append(_gather(header, seen))
    return "\n".join([*before, text])


def declarators(statement: str) -> list[CppVariable]:
    """`int a, *b` as two variables."""
    first, *others = cpp.split_list(statement) or [""]
    head = cpp.read_variable(first)
    shared = re.split(r"[*\[]", head.type)[0]
    return [head, *(cpp.read_variable(f"{shared} {other}") for other in others)]


class SourceIndex:
    def __init__(self, path: Path) -> None:
        whole = _gather(path, set())
        self.text = text = cpp.without_comments(whole).replace("\\\n", " ")
        self.kernels = list(dict.fromkeys(cpp.find_kernels(whole)))
        defined = re.findall(
            r"^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+(\S.*?)\s*$", text, re.MULTILINE
        )
        self.macros: dict[str, str] = dict(reversed(defined))
        self._aliases = {
            name: kind for kind, name in re.findall(r"typedef\s+([^;{}()]+?)\s*\b(\w+)\s*;", text)
        }
        self._aliases |= dict(re.findall(r"\busing\s+(\w+)\s*=\s*([^;{}]+);", text))
        self._aliases |= self.macros
        for name, base in re.findall(
            r"\benum\s+(?:class\s+|struct\s+)?(\w+)\s*(?::([^{;]+))?\{", text
        ):
            self._aliases[name] = base or "int"
        self.constants = {
            "::".join((*scopes, variable.name)): self.resolve(variable)
            for scopes, before, after in cpp.find_keyword(text, "__constant__")
            for variable in declarators(f"{before} {after.partition(';')[0]}")
            if variable.name and not variable.default and "constexpr" not in before
        }

    def resolve(self, variable: CppVariable) -> CppVariable:
        """With any alias in its type written out."""
        for _ in range(8):
            alias = self._aliases.get(variable.base.rpartition("::")[2])
            if variable.dtype or alias is None:
                break
            inner = cpp.read_variable(f"{alias} x")
            is_const = inner.is_const or (variable.is_const and not inner.is_pointer)
            is_pointer = variable.is_pointer or inner.is_pointer
            variable = replace(variable, base=inner.base, is_pointer=is_pointer, is_const=is_const)
        return variable

    def members(self, kind: str) -> list[CppVariable]:
        """Those of a struct that the text defines."""
        name = kind.partition("<")[0].rpartition("::")[2].strip()
        for head in re.finditer(r"\b(?:struct|class)\b([^{};()]|\(\d+\))*\{", self.text):
            body = cpp.brace_contents(self.text, head.end())
            after = re.compile(r"\}\s*(\w*)").match(self.text, head.end() + len(body))
            if name in (*re.findall(r"\w+", head[0].partition(":")[0]), after and after[1]):
                while (flat := re.sub(r"\{[^{}]*\}", ";", body)) != body:
                    body = flat
                statements = re.sub(_NOT_DATA, ";", body).split(";")
                skipped = r"\(|\b(static|using|typedef|friend)\b"
                data = (s for s in statements if not re.search(skipped, s.partition("=")[0]))
                return [self.resolve(v) for s in data for v in declarators(s) if v.name]
        return []

    def number(self, macro: str) -> int | None:
        found = re.fullmatch(rf"\(?\s*{INTEGER}\s*\)?", self.macros.get(macro, ""))
        return int(found[1], 0) if found else None

    def is_guarded(self, macro: str) -> bool:
        guard = rf"#\s*(ifndef\s+|if\s*!\s*defined\s*\(?\s*){macro}\b"
        return bool(re.search(guard, self.text))

    def reached(self, code: str) -> set[str]:
        """The words of `code`, and of the macros and device functions that it uses."""
        bodies = dict(self.macros)
        for head in re.finditer(
            r"(?:#\s*define\s+(\w+)\((.*)|__device__[^;{}]*?(\w+)\s*\([^;{}]*\{)", self.text
        ):
            name, body = head[1] or head[3], head[2] or cpp.brace_contents(self.text, head.end())
            bodies[name] = f"{bodies.get(name, '')} {body}"
        found: set[str] = set()
        pending = [code]
        while pending:
            fresh = set(re.findall(r"\w+", pending.pop())) - found
            found |= fresh
            pending += (bodies[name] for name in fresh if name in bodies)
        return found
