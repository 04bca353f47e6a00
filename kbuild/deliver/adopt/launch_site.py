"""Where the file's own host code launches a kernel, put in a recipe's terms."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kbuild.base.errors import Location, RecipeError
from kbuild.build.toolchain import cpp
from kbuild.build.toolchain.cpp import KernelDeclaration
from kbuild.deliver.adopt.source_index import INTEGER, SourceIndex
from kbuild.recipe.expr import parse

_CASTS = r"static_cast\s*<[\w\s]+>|\(\s*(?:unsigned\s*|int\s*|long\s*|size_t\s*)+\)|\bstd::"
_LOCAL_TYPES = r"int|long|unsigned|size_t|auto|dim3|u?int\d\d_t"
_OPERATORS = {"/": "//", "&&": "and", "||": "or", "!": "not "}
_MOST_DEPTH, _MOST_LENGTH = 8, 200


@dataclass(frozen=True)
class LaunchSite:
    template_args: list[str]
    shape: list[str]  # grid, block and shared memory, as far as they are given
    args: list[str]
    before: str  # all the text ahead of it


def find_site(survey: SourceIndex, kernel: KernelDeclaration) -> LaunchSite:
    name = re.escape(kernel.name.rpartition("::")[2])
    pattern = rf"\b{name}\s*(?:<([^;]*?)>)?\s*<<<([^;]*?)>>>\s*\(([^;]*)\)\s*;"
    for found in re.finditer(pattern, survey.text):
        template_args, shape, args = (cpp.split_list(part or "") for part in found.groups())
        if len(args) == len(kernel.parameters):
            return LaunchSite(template_args, shape[:3], args, survey.text[: found.start()])
    return LaunchSite([], [], [], "")


class HostCodeTranslator:
    def __init__(self, survey: SourceIndex, site: LaunchSite, names: Mapping[str, str]) -> None:
        """`names` gives the recipe's name for each C++ name that has one."""
        self._survey, self._before, self._names = survey, site.before or survey.text, names

    def _definition(self, name: str) -> str:
        pattern = rf"(?:\b(?:{_LOCAL_TYPES})\s|,)\s*{name}\s*(=|\(|\{{)(?=([^;]*);)"
        for found in reversed(list(re.finditer(pattern, self._before))):
            is_assigned = found[1] == "="
            return cpp.split_list(("" if is_assigned else f"dim3{found[1]}") + found[2] or "?")[0]
        return self._survey.macros.get(name, "?")

    def _axes(self, text: str, depth: int) -> list[str]:
        if inner := re.fullmatch(r"(?:dim3\s*[({]|\{)(.*)[)}]", text.strip()):
            return cpp.split_list(inner[1])
        if text.isidentifier() and text not in self._names and depth < _MOST_DEPTH:
            return self._axes(self._definition(text), depth + 1) if self._is_dim3(text) else [text]
        return [text]

    def _is_dim3(self, name: str) -> bool:
        return self._definition(name).startswith(("dim3", "{"))

    def _spell(self, text: str, depth: int) -> str:
        def word(found: re.Match[str]) -> str:
            if found["type"]:
                kind = self._survey.resolve(cpp.read_variable(f"{found['type']} x"))
                size = f"sizeof({kind.dtype or self._names.get(kind.base, '?')})"
                return size if kind.lanes == 1 else f"({kind.lanes} * {size})"
            name = found[0]
            if number := re.fullmatch(INTEGER, name):
                return number[1]
            if name in _OPERATORS or name in self._names or name in ("min", "max"):
                return self._names.get(name) or _OPERATORS.get(name, name)
            whole, _, axis = name.partition(".")
            axes = [*self._axes(self._definition(whole), depth), "1", "1"]
            meant = axes["xyz".index(axis)] if axis in ("x", "y", "z") else "?" if axis else axes[0]
            inner = self._spell(meant, depth + 1)
            return inner if re.fullmatch(r"\w+", inner) else f"({inner})"

        if depth > _MOST_DEPTH or len(text) > _MOST_LENGTH:
            return "?"
        pattern = r"sizeof\s*\((?P<type>[\w\s:]+)\)|\w+(?:\.\w+)?|/|&&|\|\||!(?!=)"
        return re.sub(pattern, word, re.sub(_CASTS, "", text))

    def expression(self, text: str) -> str | None:
        """`text` as a recipe's expression, if all of it can be one."""
        spelled = " ".join(self._spell(text, 0).split())
        if (inner := re.fullmatch(r"\((.*)\)", spelled)) and self._is_valid(inner[1]):
            spelled = inner[1]
        return spelled if self._is_valid(spelled) else None

    def _is_valid(self, text: str) -> bool:
        try:
            return parse(text, Location(None, text)).names <= set(self._names.values())
        except RecipeError:
            return False

    def sizes(self, text: str) -> list[str] | None:
        """A grid or a block."""
        found = [self.expression(axis) for axis in self._axes(text, 0)]
        return [size for size in found if size] if found and all(found) else None
