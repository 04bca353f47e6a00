"""Expand a template in Jinja's sandbox, and locate what goes wrong."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2

from kbuild.base import shipped
from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.base.files import read_text
from kbuild.build.registers import library
from kbuild.build.render import bounded
from kbuild.build.render.extensions import DeclareRegisters, MarkLines
from kbuild.build.render.formulas import TemplateFormula, scalar_members
from kbuild.build.render.memo import Expanded, digest
from kbuild.plan.config import Config, cpp_text
from kbuild.recipe.formula_scalars import FORMULA_SCALARS
from kbuild.recipe.model import Recipe
from kbuild.recipe.names import value_names
from kbuild.recipe.scope import runtime_error
from kbuild.runtime.dtypes import DTYPES, DType, dtype_name

MARK = re.compile("\0([^\0]*):([0-9]+)\0")  # a file and a line, as `MarkLines` writes them
# Inline PTX writes vectors as {%0, %1}. That is never valid Jinja, so this character is put after
# the brace while Jinja has the text.
_SHIELD = "\1"
_SOURCE = "<source>"  # Jinja's name for the recipe's own template


class TemplateType(str):
    """A dtype in a template. It prints as the C++ type, and equals the recipe's name for it."""

    name: str
    size: int
    kind: str

    def __new__(cls, dtype: DType) -> TemplateType:
        self = super().__new__(cls, dtype.ctype)
        self.name = dtype.name
        self.size = dtype.size
        self.kind = dtype.kind
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and dtype_name(str.__str__(other)) == self.name

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.name)


class _UnlocatedError(jinja2.TemplateError):
    """Holds a RecipeError that still lacks its place in the template."""

    def __init__(self, error: RecipeError, word: str = "") -> None:
        super().__init__(error.message)
        self.error = error
        self.word = word  # what to underline on the template's line


class _RuntimeValue(jinja2.StrictUndefined):
    """Stands for a run-time name: any use of it is an error."""

    def __init__(self, name: str) -> None:
        def refusal(_: str) -> _UnlocatedError:
            return _UnlocatedError(runtime_error(name, "in a template", None), name)

        super().__init__(name=name, exc=refusal)  # type: ignore[arg-type]


class _Loader(jinja2.BaseLoader):
    """Finds templates, and records the digest of each file that it looks for."""

    def __init__(self, source: Path, folders: tuple[Path, ...]) -> None:
        self.source = source  # has been found already, and is asked for as _SOURCE
        self.folders = folders
        # This is never cleared, since Jinja does not ask again for what a cached module imported.
        self.consulted: dict[str, str] = {}

    def get_source(self, environment: Any, template: str) -> tuple[str, str, Callable[[], bool]]:
        parts = jinja2.loaders.split_template_path(template)
        paths = [folder.joinpath(*parts) for folder in self.folders]
        for path in [self.source] if template == _SOURCE else paths:
            # With the digest taken first, an edit in between causes a miss and not a stale hit.
            self.consulted[str(path)] = digest(path)
            if os.path.isfile(path):
                text = read_text(path)
                shielded = re.sub(r"\{%(?=[0-9%])", "{" + _SHIELD + "%", text)
                return shielded, str(path), partial(self._is_current, environment, template, text)
        raise jinja2.TemplateNotFound(template, f"there is no template `{template}`")

    def _is_current(self, environment: Any, template: str, text: str) -> bool:
        return self.get_source(environment, template)[0].replace(_SHIELD, "") == text


def _printed(value: object) -> object:
    """Return what `{{ value }}` writes."""
    if library.has_declarations():
        hint = "write `{% set r = reg.scalar(u32) %}` first, which declares it there"
        raise RecipeError("a new register needs a `{% set %}` of its own", hint=hint)
    if isinstance(value, tuple):
        hint = "for a C++ initialiser, put a space between the braces: `{ {1, 2} }`"
        raise RecipeError("Jinja reads `{{a, b}}` as a tuple", hint=hint)
    return cpp_text(value, DTYPES) if isinstance(value, bool) else value


def _error(message: str) -> NoReturn:
    raise RecipeError(str(message))


@lru_cache(32)
def _environment(path: Path, folders: tuple[Path, ...], marks: bool) -> jinja2.Environment:
    """Make an environment for each template, so that its loader records only that one's files."""
    environment = bounded.BoundedEnvironment(
        loader=_Loader(path, folders),
        undefined=jinja2.StrictUndefined,
        extensions=[DeclareRegisters, MarkLines] if marks else [DeclareRegisters],
        finalize=_printed,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update({name: TemplateType(dtype) for name, dtype in DTYPES.items()})
    environment.globals.update(error=_error, reg=library.Reg(), ptx=library.ptx)
    return environment


def _context(config: Config) -> dict[str, object]:
    """Return the names that a configuration gives its template."""
    context: dict[str, object] = {
        name: _RuntimeValue(name)
        for name in ("target", *value_names(config.recipe))
        if "." not in name
    }
    for name, expr in config.recipe.formulas.items():
        context[name] = TemplateFormula(name, expr, config)
    if FORMULA_SCALARS in config.recipe.structs:
        context[FORMULA_SCALARS] = scalar_members(config)
    dtypes = config.known_dtypes
    for name, value in config.constants.items():
        context[name] = TemplateType(dtypes[str(value)]) if value in dtypes else value
    if config.recipe.schedule:
        context.update(config.recipe.schedule.template_values(config.scope()))
    return context


def _in_search_order(recipe: Recipe, folders: tuple[Path, ...]) -> tuple[Path, ...]:
    """Put the recipe's folders first, and the project's templates and then kbuild's last.

    That leaves between them the template's own folder, if it is none of these.
    """
    assert recipe.source
    beside = (recipe.path.parent, recipe.folder_for(recipe.source))
    shared = [*recipe.project.templates, shipped.TEMPLATES]
    shared += [folder for folder in folders if folder.is_relative_to(shipped.TEMPLATES)]
    others = [folder for folder in folders if folder not in shared]
    return tuple(dict.fromkeys((*beside, *others, *shared)))


def expand(config: Config, path: Path, folders: tuple[Path, ...], marks: bool = False) -> Expanded:
    """Expand the template at `path`. With `marks`, each line ends with a MARK of its origin."""
    context = _context(config)
    environment = _environment(path, _in_search_order(config.recipe, folders), marks)
    loader = environment.loader
    assert isinstance(loader, _Loader)
    try:
        with library.expansion() as state:
            text = bounded.render(environment.get_template(_SOURCE), context)
        return Expanded(text.replace(_SHIELD, ""), sorted(state.headers), dict(loader.consulted))
    except jinja2.TemplateSyntaxError as error:
        file = Path(error.filename or path)
        where = Location.of_line(file, read_text(file), error.lineno)
        hint = "`{{`, `{%` and `{#` start Jinja; in C++, put a space after the first brace"
        raise RecipeError(f"bad template: {error.message}", where, hint) from None
    except Exception as error:  # template code can raise anything
        if isinstance(error, RecipeError) and error.where:
            raise
        file, line = _failing_line(error, loader.consulted) or (path, 1)
        explained = _explain(error, config)
        where = Location.of_line(file, read_text(file), line, explained.word)
        raise RecipeError(explained.error.message, where, explained.error.hint) from None


def _failing_line(error: Exception, templates: Collection[str]) -> tuple[Path, int] | None:
    """Return the innermost template line in the error's traceback."""
    lines = [
        (Path(frame.f_code.co_filename), line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename in templates
    ]
    # A fault inside one of kbuild's macros is the fault of the line that called it.
    for file, line in reversed(lines):
        if not file.is_relative_to(shipped.TEMPLATES / "kbuild"):
            return file, line
    return lines[-1] if lines else None


def _explain(error: Exception, config: Config) -> _UnlocatedError:
    if isinstance(error, _UnlocatedError):
        return error
    if isinstance(error, RecipeError):
        return _UnlocatedError(error)
    if undefined := re.fullmatch(r"'(\w+)' is undefined", str(error)):
        word = undefined[1]
        hint = suggest(word, (name for name in config.constants if "." not in name))
        return _UnlocatedError(RecipeError(f"unknown name `{word}`", hint=hint), word)
    return _UnlocatedError(RecipeError(f"the template failed: {error}"))
