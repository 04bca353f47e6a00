"""What a header that CMake or `configure` would write says of a macro. Neither of them is run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kbuild.base.errors import display_path
from kbuild.base.files import read_text

_VARIABLE = re.compile(r"@(\w+)@|\$\{(\w+)\}")
_DIRECTIVE = re.compile(r"\s*#\s*(\w+)\s*(\w*)(.*)")
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
# A line that starts with a variable may become any directive, and another header may have any.
_OPAQUE = re.compile(r'\s*([@$]|#\s*include\s*"|#\s*\w+\s+\w*[@$])')
_FALSE = re.compile(r"(?i)|0|off|no|false|n|ignore|(.*-)?notfound")


@dataclass(frozen=True)
class Setting:
    value: str | None  # None if the header leaves the macro undefined
    origin: str  # the end of a sentence that says where the value is from


class _Definition(NamedTuple):
    keyword: str  # "define", "cmakedefine" or "cmakedefine01"
    text: str
    is_conditional: bool


class HeaderTemplate:
    """A file such as `config.h.in`. `defaults` has the CMake variables whose values are plain."""

    def __init__(self, path: Path, defaults: Mapping[str, str]) -> None:
        self.path = path
        self._defaults = defaults
        self._lines = _COMMENT.sub(" ", read_text(path)).splitlines()

    def may_define(self, macro: str) -> bool:
        return any(macro in re.findall(r"\w+", each) or _OPAQUE.match(each) for each in self._lines)

    def setting(self, macro: str) -> Setting | None:
        """Return what the header has for a macro with CMake's defaults, if that is certain."""
        found = list(self._definitions(macro))
        if len(found) != 1 or found[0].is_conditional or found[0].text.startswith("("):
            return None
        keyword, text, _ = found[0]
        variables = {each[1] or each[2] for each in _VARIABLE.finditer(text)}
        if keyword != "define":
            variables.add(macro)
        if not variables <= self._defaults.keys():
            return None
        origin = f"as {display_path(self.path)} has it"
        if variables:
            origin += " with CMake's defaults"
        is_off = keyword != "define" and bool(_FALSE.fullmatch(self._defaults[macro]))
        if keyword == "cmakedefine01":
            return Setting("0" if is_off else "1", origin)
        value = _VARIABLE.sub(lambda each: self._defaults[each[1] or each[2]], text)
        return Setting(None if is_off else value.strip(), origin)

    def _definitions(self, macro: str) -> Iterator[_Definition]:
        directives = [each for each in map(_DIRECTIVE.match, self._lines) if each]
        first = [(each[1], each[2]) for each in directives[:2]]
        has_guard = bool(first) and first == [("ifndef", first[0][1]), ("define", first[0][1])]
        depth = 0
        for each in directives[1:] if has_guard else directives:
            if each[1].startswith("if"):
                depth += 1
            elif each[1] == "endif":
                depth -= 1
            elif "define" in each[1] and each[2] == macro:
                yield _Definition(each[1], each[3], depth > 0)
