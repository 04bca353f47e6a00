"""A configuration's CUDA text, and the way back from its lines to the template's."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from kbuild.base import shipped
from kbuild.base.errors import RecipeError, display_path, suggest
from kbuild.base.files import read_text
from kbuild.base.record import record
from kbuild.build.render.memo import DerivedStore, Expanded, recall
from kbuild.plan.config import Config, cpp_text
from kbuild.plan.lock.entries import is_shipped
from kbuild.recipe.declarations import IDENTIFIER
from kbuild.recipe.model import Recipe, Word
from kbuild.recipe.scope import runtime_error
from kbuild.runtime.dtypes import DType


@record
class Source:
    config: Config
    path: Path
    body: str
    defines: Mapping[str, str]
    headers: tuple[str, ...]  # what its dtypes, schedule, formulas and registers need
    folders: tuple[Path, ...]  # where templates and headers are looked for
    linked: tuple[Path, ...] = ()

    @property
    def own_prelude(self) -> str:
        """The recipe's `prelude`, which follows kbuild's."""
        word = self.config.recipe.prelude
        return f"{word.text}\n" if word else ""

    @property
    def prelude(self) -> str:
        """The text that the compiler reads ahead of the body."""
        includes = [f"#include <{header}>\n" for header in self.headers]
        defines = [f"#define {name} {text}\n" for name, text in self.defines.items()]
        return "".join(includes + defines)

    def origin(self, line: int) -> tuple[Path, int]:
        """Return the file and line that the 1-based `line` of the body came from."""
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
        unmarked = [MARK.sub("", line) for line in marked]
        matcher = difflib.SequenceMatcher(None, lines, unmarked, autojunk=False)
        marked_lines = {}
        for start, marked_start, count in matcher.get_matching_blocks():
            for offset in range(count):
                marked_lines[start + offset] = marked[marked_start + offset]
        origins = []
        origin = (self.path, 1)  # a line with no mark takes the origin of the line before it
        for index in range(len(lines)):
            if mark := MARK.search(marked_lines.get(index, "")):
                origin = (Path(mark[1]), int(mark[2]))
            origins.append(origin)
        return origins


def render(config: Config, store: DerivedStore | None = None) -> Source:
    """Return the configuration's CUDA. `store`, if given, remembers what a template expands to."""
    recipe = config.recipe
    assert recipe.source
    beside = (recipe.path.parent, recipe.folder_for(recipe.source))
    homes = (*beside, *recipe.project.templates, shipped.TEMPLATES)
    path = _find(recipe.source, homes if _takes_projects_source(recipe) else (shipped.TEMPLATES,))
    folders = tuple(dict.fromkeys((path.parent, *homes)))
    headers = {dtype.header for dtype in _dtypes(config) if dtype.header}
    if recipe.is_template:
        expanded = _expand(config, path, folders, store)
        body = expanded.text
        headers.update(expanded.headers)
        if recipe.schedule:
            headers.update(recipe.schedule.headers)
        if recipe.formulas:
            headers.add("kbuild/element.cuh")
    else:
        body = read_text(path)
    linked = {_find(word, (recipe.folder_for(word), *folders)): word for word in recipe.link}
    for file, word in linked.items():
        if file == path or file.suffix == ".j2" or re.search(r'["\n]', str(file)):
            hint = "list plain .cu files other than the source, with no quote in their paths"
            raise RecipeError(f"`{word.text}` cannot be linked", word.where, hint)
    defines = _defines(config)
    return Source(config, path, body, defines, tuple(sorted(headers)), folders, tuple(linked))


def _takes_projects_source(recipe: Recipe) -> bool:
    """Return whether a file in the project comes before kbuild's own file of the same name.

    A project replaces a shipped recipe's source on purpose by naming a file after that recipe, or
    by putting it in a `kbuild` folder. A file with any other name may match by chance.
    """
    assert recipe.source
    return not is_shipped(recipe) or recipe.source.text.startswith((f"{recipe.name}.", "kbuild/"))


def _find(source: Word, folders: tuple[Path, ...]) -> Path:
    for folder in folders:
        path = folder / source.text
        if os.path.isfile(path):
            return Path(os.path.normpath(path))
    nearby = [file.name for folder in folders for file in folder.glob("*.cu*")]
    places = ", ".join(dict.fromkeys(map(display_path, folders)))
    message = f"`{source.text}` is not in {places}"
    raise RecipeError(message, source.where, suggest(source.text, nearby))


def _expand(
    config: Config, path: Path, folders: tuple[Path, ...], store: DerivedStore | None
) -> Expanded:
    def run_jinja() -> Expanded:
        from kbuild.build.render.template import expand  # Jinja takes a while to import

        return expand(config, path, folders)

    if store is None:
        return run_jinja()
    return recall(store, config, (path, config.recipe.path.parent, *folders), run_jinja)


def _dtypes(config: Config) -> list[DType]:
    """Return the dtypes that kbuild itself may write into the source or into a kernel's name."""
    recipe = config.recipe
    known = config.known_dtypes
    dtypes = [known[str(value)] for value in config.constants.values() if value in known]
    for kernel in config.kernels:
        dtypes += [dtype for dtype in known.values() if dtype.ctype in kernel]
    if recipe.is_template:
        dtypes += map(config.dtype, (*recipe.args, *recipe.scratch))
        if recipe.schedule:
            dtypes += map(config.scope().resolve_dtype, recipe.schedule.dtypes())
    return dtypes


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
        # A plain source gets each choice as a macro, unless a launch passes it to a C++ template.
        passed = _names_in_kernel_types(recipe)
        names = [name for name in (*config.variants, *config.params) if name not in passed]
    names += [word.text for word in recipe.overrides]
    return {name: cpp_text(config.constants[name], config.known_dtypes) for name in names}


def _names_in_kernel_types(recipe: Recipe) -> set[str]:
    """Return the names in the launches' template arguments and overloads."""
    words: list[Word] = []
    for launch in recipe.launches:
        words += launch.call.template_args or ()
        if launch.overload:
            words.append(launch.overload)
    return {name for word in words for name in re.findall(IDENTIFIER, word.text)}
