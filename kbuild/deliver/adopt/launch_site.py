"""Find the host code that launches a kernel, and translate its sizes into a recipe's terms."""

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
_MOST_DEPTH = 8  # of variables that are defined by other variables
_MOST_LENGTH = 200
_UNKNOWN = "?"  # stands for what cannot be translated. No valid expression contains it.


@dataclass(frozen=True)
class LaunchSite:
    template_args: list[str]
    shape: list[str]  # grid, block and shared memory, as far as they are given
    args: list[str]
    preceding_text: str


def find_site(index: SourceIndex, kernel: KernelDeclaration) -> LaunchSite:
    """Return the first `<<<...>>>` launch of `kernel`, or an empty site if there is none."""
    name = re.escape(kernel.name.rpartition("::")[2])
    pattern = rf"\b{name}\s*(?:<([^;]*?)>)?\s*<<<([^;]*?)>>>\s*\(([^;]*)\)\s*;"
    for found in re.finditer(pattern, index.text):
        template_args, shape, args = (cpp.split_list(part or "") for part in found.groups())
        if len(args) == len(kernel.parameters):
            return LaunchSite(template_args, shape[:3], args, index.text[: found.start()])
    return LaunchSite([], [], [], "")


class HostCodeTranslator:
    def __init__(self, index: SourceIndex, site: LaunchSite, names: Mapping[str, str]) -> None:
        """`names` gives the recipe's name for each C++ name that has one."""
        self._index = index
        self._host_code = site.preceding_text or index.text
        self._names = names

    def _definition(self, name: str) -> str:
        """Return the value of the last local variable of this name, or else of the macro."""
        pattern = rf"(?:\b(?:{_LOCAL_TYPES})\s|,)\s*{name}\s*(=|\(|\{{)(?=([^;]*);)"
        definitions = re.findall(pattern, self._host_code)
        if not definitions:
            return self._index.macros.get(name, _UNKNOWN)
        opener, rest = definitions[-1]
        # `grid(a, b)` and `grid{a, b}` are read as `grid = dim3(a, b)`.
        value = rest if opener == "=" else f"dim3{opener}{rest}"
        return next(iter(cpp.split_list(value)), _UNKNOWN)

    def _axes(self, text: str, depth: int) -> list[str]:
        """Return the components of a dim3, or just `text` if it is a single number."""
        if inner := re.fullmatch(r"(?:dim3\s*[({]|\{)(.*)[)}]", text.strip()):
            return cpp.split_list(inner[1])
        if text.isidentifier() and text not in self._names and depth < _MOST_DEPTH:
            definition = self._definition(text)
            if definition.startswith(("dim3", "{")):
                return self._axes(definition, depth + 1)
        return [text]

    def _translate(self, text: str, depth: int) -> str:
        if depth > _MOST_DEPTH or len(text) > _MOST_LENGTH:
            return _UNKNOWN

        def translate(token: re.Match[str]) -> str:
            return self._sizeof(token["type"]) if token["type"] else self._word(token[0], depth)

        pattern = r"sizeof\s*\((?P<type>[\w\s:]+)\)|\w+(?:\.\w+)?|/|&&|\|\||!(?!=)"
        return re.sub(pattern, translate, re.sub(_CASTS, "", text))

    def _sizeof(self, type_text: str) -> str:
        variable = self._index.resolve(cpp.read_variable(f"{type_text} x"))
        size = f"sizeof({variable.dtype or self._names.get(variable.base, _UNKNOWN)})"
        return size if variable.lanes == 1 else f"({variable.lanes} * {size})"

    def _word(self, word: str, depth: int) -> str:
        """Translate a number, an operator or a name. A host variable becomes its definition."""
        if number := re.fullmatch(INTEGER, word):
            return number[1]
        if word in self._names:
            return self._names[word]
        if word in _OPERATORS or word in ("min", "max"):
            return _OPERATORS.get(word, word)
        variable, _, member = word.partition(".")
        x, y, z = [*self._axes(self._definition(variable), depth), "1", "1", "1"][:3]
        value = {"": x, "x": x, "y": y, "z": z}.get(member, _UNKNOWN)
        inner = self._translate(value, depth + 1)
        return inner if re.fullmatch(r"\w+", inner) else f"({inner})"

    def expression(self, text: str) -> str | None:
        """Return `text` as a recipe's expression, or None if any of it cannot be translated."""
        spelled = " ".join(self._translate(text, 0).split())
        if (inner := re.fullmatch(r"\((.*)\)", spelled)) and self._is_valid(inner[1]):
            spelled = inner[1]
        return spelled if self._is_valid(spelled) else None

    def _is_valid(self, text: str) -> bool:
        try:
            return parse(text, Location(None, text)).names <= set(self._names.values())
        except RecipeError:
            return False

    def sizes(self, text: str) -> list[str] | None:
        """Translate a grid or a block. Return None unless every axis can be translated."""
        found = [self.expression(axis) for axis in self._axes(text, 0)]
        return [size for size in found if size] if found and all(found) else None
