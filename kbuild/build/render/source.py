"""A configuration's CUDA text, and the way back from its lines to the template's."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kbuild.base import shipped
from kbuild.base.errors import RecipeError, display_path, suggest
from kbuild.base.files import read_text
from kbuild.build.render.memo import DerivedStore, Expanded, recall
from kbuild.plan.config import Config, cpp_text
from kbuild.recipe.declarations import IDENTIFIER
from kbuild.recipe.scope import runtime_error
from kbuild.runtime.dtypes import DTYPES


@dataclass(frozen=True)
class Source:
    config: Config
    path: Path
    body: str
    defines: Mapping[str, str]
    headers: tuple[str, ...]  # those that declare the configuration's dtypes and tiles
    folders: tuple[Path, ...]  # where templates and headers are looked for

    @property
    def prelude(self) -> str:
        lines = [f"#include <{header}>\n" for header in self.headers]
        return "".join(lines + [f"#define {name} {text}\n" for name, text in self.defines.items()])

    def origin(self, line: int) -> tuple[Path, int]:
        """The file and line that the 1-based `line` of the body came from."""
        if not self.config.recipe.is_template:
            return self.path, line
        return self._origins[min(max(line, 1), len(self._origins)) - 1]

    @cached_property
    def _origins(self) -> list[tuple[Path, int]]:
        # Render again with a mark on every template line. A filter may treat marked text
        # differently, so the two renderings are aligned rather than assumed equal.
        from kbuild.build.render.template import MARK, expand

        lines = self.body.split("\n")
        try:
            marked = expand(self.config, self.path, self.folders, marks=True).text.split("\n")
        except RecipeError:
            marked = []
        matcher = difflib.SequenceMatcher(None, lines, [MARK.sub("", m) for m in marked], False)
        twins = {
            a + i: b + i for a, b, count in matcher.get_matching_blocks() for i in range(count)
        }
        origins = [(self.path, 1)]
        for index in range(len(lines)):
            found = MARK.search(marked[twins[index]]) if index in twins else None
            origins.append((Path(found[1]), int(found[2])) if found else origins[-1])
        return origins[1:]


def _expand(
    config: Config, path: Path, folders: tuple[Path, ...], notebook: DerivedStore | None
) -> Expanded:
    def afresh() -> Expanded:
        from kbuild.build.render.template import expand  # Jinja takes a while to import

        return expand(config, path, folders)

    return recall(notebook, config, (path, *folders), afresh) if notebook else afresh()


def render(config: Config, notebook: DerivedStore | None = None) -> Source:
    recipe = config.recipe
    assert recipe.source
    homes = (recipe.path.parent, *recipe.project.templates, shipped.TEMPLATES)
    name = recipe.source.text
    path = next((home / name for home in homes if os.path.isfile(home / name)), None)
    if path is None:
        nearby = [file.name for home in homes for file in home.glob("*.cu*")]
        places = ", ".join(dict.fromkeys(map(display_path, homes)))
        raise RecipeError(
            f"`{name}` is not in {places}", recipe.source.where, suggest(name, nearby)
        )
    path = Path(os.path.normpath(path))
    folders = tuple(dict.fromkeys((path.parent, *homes)))
    expanded = _expand(config, path, folders, notebook) if recipe.is_template else None
    body, needed = (expanded.text, list(expanded.headers)) if expanded else (read_text(path), [])
    named = [DTYPES[str(value)] for value in config.constants.values() if value in DTYPES]
    named += [config.dtype(arg) for arg in (*recipe.args, *recipe.scratch) if recipe.is_template]
    named += [d for d in DTYPES.values() if any(d.ctype in kernel for kernel in config.kernels)]
    if recipe.schedule and recipe.is_template:
        named += map(config.scope().resolve_dtype, recipe.schedule.dtypes())
        needed += recipe.schedule.headers
    if recipe.formulas and recipe.is_template:
        needed.append("kbuild/element.cuh")
    headers = tuple(sorted({*needed, *(dtype.header for dtype in named if dtype.header)}))
    return Source(config, path, body, _defines(config), headers, folders)


def _defines(config: Config) -> dict[str, str]:
    recipe = config.recipe
    for word in (*(recipe.defines or ()), *recipe.overrides):
        if word.text not in config.constants:
            raise runtime_error(word.text, "as a macro", word.where)
    if recipe.defines is not None:
        names = [word.text for word in recipe.defines]
    elif recipe.is_template:
        names = []
    else:
        words = [
            word.text for launch in recipe.launches for word in launch.call.template_args or ()
        ]
        words += [launch.overload.text for launch in recipe.launches if launch.overload]
        taken = re.findall(IDENTIFIER, " ".join(words))
        names = [name for name in config.choices if name not in taken]
    names += [word.text for word in recipe.overrides]
    return {name: cpp_text(config.constants[name]) for name in names}
