"""A configuration's CUDA text, and the way back from its lines to the template's."""

from __future__ import annotations

import difflib
import os
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kbuild import shipped
from kbuild.config import Config, cpp_text, runtime_error
from kbuild.dtypes import DTYPES, DType
from kbuild.errors import Location, RecipeError, display_path, read_text, suggest
from kbuild.recipe.declarations import IDENTIFIER
from kbuild.recipe.names import value_names

_MARK = re.compile("\0([^\0]*):([0-9]+)\0")
# Inline PTX writes vectors as {%0, %1}. That is never valid Jinja, so it is kept from the parser.
_SHIELD = "\1"


@dataclass(frozen=True)
class Source:
    config: Config
    path: Path
    body: str
    defines: Mapping[str, str]
    headers: tuple[str, ...]  # those that declare the configuration's dtypes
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
        lines = self.body.split("\n")
        try:
            marked = _expand(self.config, self.path, self.folders, marks=True).split("\n")
        except RecipeError:
            marked = []
        matcher = difflib.SequenceMatcher(None, lines, [_MARK.sub("", m) for m in marked], False)
        twins = {
            a + i: b + i for a, b, count in matcher.get_matching_blocks() for i in range(count)
        }
        origins = [(self.path, 1)]
        for index in range(len(lines)):
            found = _MARK.search(marked[twins[index]]) if index in twins else None
            origins.append((Path(found[1]), int(found[2])) if found else origins[-1])
        return origins[1:]


def render(config: Config) -> Source:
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
    body = _expand(config, path, folders) if recipe.is_template else read_text(path)
    named = [DTYPES[str(value)] for value in config.constants.values() if value in DTYPES]
    named += [config.dtype(arg) for arg in (*recipe.args, *recipe.scratch) if recipe.is_template]
    named += [d for d in DTYPES.values() if any(d.ctype in kernel for kernel in config.kernels)]
    headers = tuple(sorted({dtype.header for dtype in named if dtype.header}))
    return Source(config, path, body, _defines(config), headers, folders)


def _defines(config: Config) -> dict[str, str]:
    recipe = config.recipe
    if recipe.defines is not None:
        for word in recipe.defines:
            if word.text not in config.constants:
                raise runtime_error(word.text, "as a macro", word.where)
        names = [word.text for word in recipe.defines]
    elif recipe.is_template:
        names = []
    else:
        words = [
            word.text for launch in recipe.launches for word in launch.call.template_args or ()
        ]
        taken = re.findall(IDENTIFIER, " ".join(words))
        names = [name for name in config.choices if name not in taken]
    return {name: cpp_text(config.constants[name]) for name in names}


class TemplateType(str):
    """A dtype in a template. It prints as the C++ type, and equals the recipe's name for it."""

    name: str
    size: int
    kind: str

    def __new__(cls, dtype: DType) -> TemplateType:
        self = super().__new__(cls, dtype.ctype)
        self.name, self.size, self.kind = dtype.name, dtype.size, dtype.kind
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str.__str__(other) in (self.name, str.__str__(self))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.name)


class _Refusal(jinja2.TemplateError):
    """Holds a RecipeError that still lacks its place in the template."""

    def __init__(self, error: RecipeError, word: str = "") -> None:
        super().__init__(error.message)
        self.error, self.word = error, word


class _RuntimeValue(jinja2.StrictUndefined):
    """Stands for a run-time name: any use of it is an error."""

    def __init__(self, name: str) -> None:
        def refusal(_: str) -> _Refusal:
            return _Refusal(runtime_error(name, "in a template", None), name)

        super().__init__(name=name, exc=refusal)  # type: ignore[arg-type]


class _MarkLines(Extension):
    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type == "data":
                *ended, last = token.value.split("\n")
                marked = [
                    f"{text}\0{stream.filename}:{token.lineno + index}\0"
                    for index, text in enumerate(ended)
                ]
                token = Token(token.lineno, "data", "\n".join([*marked, last]))
            yield token


class _Loader(jinja2.BaseLoader):
    def __init__(self, folders: tuple[Path, ...]) -> None:
        self.folders = folders
        self.loaded: set[str] = set()

    def get_source(self, environment: Any, template: str) -> tuple[str, str, Callable[[], bool]]:
        parts = jinja2.loaders.split_template_path(template)
        for folder in self.folders:
            if os.path.isfile(path := folder.joinpath(*parts)):
                text = read_text(path)
                self.loaded.add(str(path))
                shielded = re.sub(r"\{%(?=[0-9%])", "{" + _SHIELD + "%", text)
                return shielded, str(path), partial(self._current, environment, template, text)
        raise jinja2.TemplateNotFound(template, f"there is no template `{template}`")

    def _current(self, environment: Any, template: str, text: str) -> bool:
        return self.get_source(environment, template)[0].replace(_SHIELD, "") == text


def _printed(value: object) -> object:
    if isinstance(value, tuple):
        hint = "for a C++ initialiser, put a space between the braces: `{ {1, 2} }`"
        raise _Refusal(RecipeError("Jinja reads `{{a, b}}` as a tuple", hint=hint))
    return cpp_text(value) if isinstance(value, bool) else value


def _error(message: str) -> NoReturn:
    raise _Refusal(RecipeError(str(message)))


@cache
def _environment(folders: tuple[Path, ...], marks: bool) -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        loader=_Loader(folders),
        undefined=jinja2.StrictUndefined,
        extensions=[_MarkLines] if marks else [],
        finalize=_printed,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(error=_error, **{n: TemplateType(d) for n, d in DTYPES.items()})
    return environment


def _expand(config: Config, path: Path, folders: tuple[Path, ...], marks: bool = False) -> str:
    context: dict[str, object] = {
        name: _RuntimeValue(name) for name in ("target", *value_names(config.recipe))
    }
    for name, value in config.constants.items():
        context[name] = TemplateType(DTYPES[str(value)]) if value in DTYPES else value
    context.update(config.recipe.template_values)
    environment = _environment(folders, marks)
    try:
        return environment.get_template(path.name).render(context).replace(_SHIELD, "")
    except RecipeError:
        raise
    except jinja2.TemplateSyntaxError as error:
        file = Path(error.filename or path)
        where = Location.of_line(file, read_text(file), error.lineno)
        hint = "`{{`, `{%` and `{#` start Jinja; in C++, put a space after the first brace"
        raise RecipeError(f"bad template: {error.message}", where, hint) from None
    except Exception as error:  # template code can raise anything
        assert isinstance(environment.loader, _Loader)
        frames = [
            (Path(frame.f_code.co_filename), line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_code.co_filename in environment.loader.loaded
        ]
        # A fault inside one of kbuild's macros is the fault of the line that called it.
        own = [
            frame for frame in frames if not frame[0].is_relative_to(shipped.TEMPLATES / "kbuild")
        ]
        file, line = (own or frames or [(path, 1)])[-1]
        message, hint, word = f"the template failed: {error}", "", ""
        if isinstance(error, _Refusal):
            message, hint, word = error.error.message, error.error.hint, error.word
        elif unknown := re.fullmatch(r"'(\w+)' is undefined", str(error)):
            word = unknown[1]
            message = f"unknown name `{word}`"
            hint = suggest(word, (name for name in config.constants if "." not in name))
        raise RecipeError(
            message, Location.of_line(file, read_text(file), line, word), hint
        ) from None
