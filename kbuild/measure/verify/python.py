"""Run a recipe's Python: a NumPy expression, or "file.py:function"."""

from __future__ import annotations

import inspect
import math
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from kbuild.base.errors import Location, RecipeError, display_path, suggest
from kbuild.base.files import read_bytes, read_text
from kbuild.plan.plan import Plan
from kbuild.recipe.model import Data, Recipe, Word

Suppliers = Mapping[str, Callable[[], Any]]  # a value is made only if the code asks for it


def plan_values(plan: Plan) -> dict[str, Any]:
    """Return the plan's named values, with each float scalar rounded as the kernel receives it."""
    values: dict[str, Any] = {name: value for name, value in plan.values.items() if "." not in name}
    for name, arg in plan.config.recipe.scalars.items():
        if (dtype := plan.config.dtype(arg)).kind == "float":
            values[name] = float(np.frombuffer(dtype.encode(values[name]), dtype.numpy)[0])
    return values


def compile_expression(code: Word) -> types.CodeType:
    text = code.text.replace("\n", " ")
    try:
        return compile(text.lstrip(), "<recipe>", "eval")
    except SyntaxError as error:
        offset = len(text) - len(text.lstrip()) + max((error.offset or 1) - 1, 0)
        raise RecipeError(f"bad Python: {error.msg}", code.where.within(offset, 1)) from None


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _source(path: Path) -> bytes:
    try:
        return read_text(path).encode()
    except RecipeError:
        return read_bytes(path)  # it may declare an encoding of its own


@cache
def _module(path: Path, text: bytes | None) -> dict[str, Any]:
    """Run a file, and return its globals. A Ray node may lack the file, and is given its `text`."""
    module = sys.modules["<recipe>"] = types.ModuleType("<recipe>")
    module.__file__ = str(path)
    if text is None:
        text = _source(path)
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return vars(module)


def with_python(recipe: Recipe) -> Recipe:
    """Return `recipe` with the text of the Python files that its references and its data name."""
    codes = list(recipe.reference.values())
    for case in (*recipe.cases, *recipe.bench):
        codes += [value.source for value in case.values() if isinstance(value, Data)]
    files = {function_file(code, recipe) for code in codes}
    texts = {path: _source(path) for path in files if path and path.is_file()}
    return replace(recipe, carried=texts)


def function_file(code: Word, recipe: Recipe) -> Path | None:
    """Return the file that "file.py:function" names, or None if `code` is an expression."""
    named = re.fullmatch(r"(.+\.py):\w+", code.text.strip())
    return recipe.path.parent / named[1] if named else None


def run_python(code: Word, plan: Plan, arrays: Suppliers, what: str) -> Any:
    """Return the value of `code`, which messages call `what`. Any failure is a RecipeError."""
    values = {"np": np, "math": math, **plan_values(plan)}
    known = {*values, *arrays}

    def gather(names: set[str]) -> dict[str, Any]:
        return {n: arrays[n]() if n in arrays else values[n] for n in names & known}

    path = function_file(code, plan.config.recipe)
    if path or re.search("""['"]""", code.text):
        import ml_dtypes  # noqa: F401  (so that NumPy knows names such as "bfloat16")
    try:
        with np.errstate(all="ignore"):
            if path is None:
                compiled = compile_expression(code)
                return eval(compiled, gather(set(_names(compiled))))
            name = code.text.strip().rpartition(":")[2]
            function = _function(path, plan.config.recipe.carried.get(path), name, code.where)
            return function(**gather(_wanted_names(function, name, known, code.where)))
    except (RecipeError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise _located(error, code, path, what, known) from None


def _wanted_names(
    function: Callable[..., Any], name: str, known: set[str], where: Location
) -> set[str]:
    """Return the names to pass to `function`: its parameters, or all if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    for p in parameters:
        if p.name not in known and p.default is p.empty and p.kind is not p.VAR_KEYWORD:
            message = f"`{name}` takes `{p.name}`, which is not an input or a value of the recipe"
            raise RecipeError(message, where, suggest(p.name, known))
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return known - {"np", "math"}
    return {p.name for p in parameters}


def _located(
    error: BaseException, code: Word, path: Path | None, what: str, known: set[str]
) -> RecipeError:
    """Place `error` at the innermost line of the user's file, or else in the recipe."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == str(path)]
    if isinstance(error, SyntaxError) and error.filename == str(path):
        lines.append(error.lineno or 1)
    where = code.where
    if path and lines and os.path.isfile(path):
        where = Location.of_line(path, read_text(path), lines[-1])
    elif isinstance(error, NameError) and error.name:
        where = where.within(max(code.text.find(error.name), 0), len(error.name))
        message = f"unknown name `{error.name}` in {what}"
        return RecipeError(message, where, suggest(error.name, known))
    return RecipeError(f"{what} failed: {type(error).__name__}: {error}", where)


def _function(path: Path, text: bytes | None, name: str, where: Location) -> Callable[..., Any]:
    if text is None and not os.path.isfile(path):
        raise RecipeError(
            f"there is no file {display_path(path)}", where, "it is looked for beside the recipe"
        )
    functions = {key: value for key, value in _module(path, text).items() if callable(value)}
    if name not in functions:
        raise RecipeError(
            f"{display_path(path)} has no function `{name}`", where, suggest(name, functions)
        )
    found: Callable[..., Any] = functions[name]
    return found
