"""Run a recipe's Python: an expression, or "file.py:function"."""

from __future__ import annotations

import ast
import builtins
import inspect
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kbuild.base.errors import CannotRun, Location, RecipeError, display_path, suggest, with_type
from kbuild.base.files import read_bytes, read_text
from kbuild.measure.verify.complex_numbers import as_complex
from kbuild.measure.verify.formula_functions import formula_functions
from kbuild.measure.verify.libraries import (
    TORCH_NAMES,
    NumpyArrays,
    file_takes_tensors,
)
from kbuild.measure.verify.scalar_steps import HOOK, with_hooks
from kbuild.plan.plan import Plan
from kbuild.recipe.model import Case, Data, Recipe, Word

Suppliers = Mapping[str, Callable[[], Any]]  # a value is made only if the code asks for it
Library = TypeVar("Library", bound=NumpyArrays)


def plan_values(plan: Plan) -> dict[str, Any]:
    """Return the plan's named values, with each float scalar rounded as the kernel receives it.

    An optional input that is not given is among them, as None.
    """
    values: dict[str, Any] = {name: value for name, value in plan.values.items() if "." not in name}
    for name, arg in plan.config.recipe.scalars.items():
        if (dtype := plan.config.dtype(arg)).kind == "float":
            values[name] = float(np.frombuffer(dtype.encode(values[name]), dtype.numpy)[0])
    for name, arg in plan.config.recipe.buffers.items():
        if arg.is_input and name not in plan.buffers:
            values[name] = None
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
def _module(
    path: Path, text: bytes, importer: Callable[..., Any], step: Callable[[Any], Any] | None
) -> dict[str, Any]:
    """Run a file, and return its globals."""
    module = sys.modules["<recipe>"] = types.ModuleType("<recipe>")
    module.__file__ = str(path)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": importer, HOOK: step}
    source = with_hooks(ast.parse(text, path)) if step else text
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return vars(module)


def data_codes(recipe: Recipe, cases: Sequence[Case] = ()) -> list[Word]:
    """Return the sources of the recipe's own `data`, and of the data that `cases` name."""
    values = (value for case in (recipe.data, *cases) for value in case.values())
    return [value.source for value in values if isinstance(value, Data)]


def python_texts(recipe: Recipe) -> dict[Path, bytes]:
    """Return the text of the Python files that a recipe's references and its data name."""
    codes = [*recipe.reference.values(), *data_codes(recipe, (*recipe.cases, *recipe.bench))]
    files = {function_file(code, recipe) for code in codes}
    return {path: _source(path) for path in files if path and path.is_file()}


def function_file(code: Word, recipe: Recipe) -> Path | None:
    """Return the file that "file.py:function" names, or None if `code` is an expression."""
    named = re.fullmatch(r"(.+\.py):\w+", code.text.strip())
    return recipe.folder_for(code) / named[1] if named else None


def python_text(code: Word, recipe: Recipe) -> str:
    """Return an expression, or the whole of the file that "file.py:function" names."""
    if path := function_file(code, recipe):
        return _file_text(path, recipe, code.where).decode(errors="replace")
    return code.text.replace("\n", " ").strip()


def names_read(code: Word, recipe: Recipe, known: set[str]) -> set[str]:
    """Return those of the `known` names that an expression or "file.py:function" may read."""
    if function_file(code, recipe) is None:
        return known.intersection(_names(compile_expression(code)))
    try:
        tree = ast.parse(python_text(code, recipe))
    except (SyntaxError, ValueError):  # running it gives the error with its place
        return known
    for node in reversed(tree.body):
        if isinstance(node, ast.FunctionDef) and node.name == _function_name(code):
            parameters = {each.arg for each in (*node.args.args, *node.args.kwonlyargs)}
            return known if node.args.kwarg else known & parameters
    return known


def _function_name(code: Word) -> str:
    return code.text.strip().rpartition(":")[2]


def plain_callable(
    code: Word, recipe: Recipe, known: set[str], what: str
) -> Callable[[Mapping[str, Any]], Any]:
    """Return what evaluates `code` on values of the `known` names, which it does not convert."""
    path = function_file(code, recipe)
    if path is None:
        compiled = compile_expression(code)
        return lambda values: eval(compiled, dict(values))
    text, name = _file_text(path, recipe, code.where), _function_name(code)
    try:
        module = _module(path, text, NumpyArrays.importer, None)
    except (Exception, SystemExit) as error:
        raise _located(error, code, path, what, known) from None
    function = _function(module, path, name, code.where)
    wanted = _wanted_names(function, name, known, code.where) & known
    return lambda values: function(**{each: values[each] for each in wanted})


def run_python(
    code: Word,
    plan: Plan,
    arrays: Suppliers,
    what: str,
    libraries: Sequence[Callable[[], Library]],
    seed: int = 0,
) -> tuple[Any, Library]:
    """Return the value of `code`, which messages call `what`, and the library that it ran with.

    That is the first of `libraries` if it takes NumPy arrays, and the second if it takes tensors.
    An exception in the code becomes the `__cause__` of the error that reports it.
    """
    recipe = plan.config.recipe
    values = plan_values(plan)
    values = {**formula_functions(recipe, values), **values}
    known = {"np", "math", *values, *arrays}
    path = function_file(code, recipe)
    if path or re.search("""['"]""", code.text):
        import ml_dtypes  # noqa: F401  (so that NumPy knows names such as "bfloat16")
    text = _file_text(path, recipe, code.where) if path else b""
    name = _function_name(code)

    def run(library: Library) -> Any:
        def gather(names: set[str]) -> dict[str, Any]:
            found = {n: value for n, value in {**library.modules, **values}.items() if n in names}
            for each in names & arrays.keys():
                made = arrays[each]()
                if each in recipe.buffers and recipe.buffers[each].is_complex:
                    made = as_complex(made)
                found[each] = library.argument(each, made) if isinstance(made, np.ndarray) else made
            return found

        with library.running(seed):
            if path is None:
                compiled = compile_expression(code)
                names = gather(set(_names(compiled)))
                if library.step:
                    tree = ast.parse(python_text(code, recipe), mode="eval")
                    compiled = compile(with_hooks(tree), "<recipe>", "eval")
                return eval(compiled, {**names, HOOK: library.step})
            with library.loading():
                module = _module(path, text, library.importer, library.step)
            function = _function(module, path, name, code.where)
            return function(**gather(_wanted_names(function, name, known, code.where)))

    errors: list[BaseException] = []
    for takes_tensors in file_takes_tensors(text, name) if path else [_names_torch(code, known)]:
        try:
            library = libraries[takes_tensors]()
            return run(library), library
        except (RecipeError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            errors.append(error)
    raise _located(errors[0], code, path, what, known) from errors[0]


def _file_text(path: Path, recipe: Recipe, where: Location) -> bytes:
    """A Ray node may lack the file, and so the recipe carries it there."""
    if path in recipe.carried:
        return recipe.carried[path]
    if not os.path.isfile(path):
        hint = "it is looked for beside the recipe"
        raise RecipeError(f"there is no file {display_path(path)}", where, hint)
    return _source(path)


def _names_torch(code: Word, known: set[str]) -> bool:
    """Return whether an expression uses `torch` or `F`, and neither it nor the recipe sets it."""
    names = set(TORCH_NAMES.intersection(_names(compile_expression(code))) - known)
    used = set()
    for node in ast.walk(ast.parse(code.text.replace("\n", " ").lstrip(), mode="eval")):
        if isinstance(node, ast.arg):
            names.discard(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.discard(node.id)
        elif isinstance(node, ast.Name):
            used.add(node.id)
    return bool(names & used)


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
) -> RecipeError | CannotRun:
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
    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        hint = "install torch, for which a CPU build is enough, or write it in NumPy"
        return CannotRun(f"{what} uses torch, which is not installed", where, hint)
    return RecipeError(f"{what} failed: {with_type(error)}", where)


def _function(
    module: Mapping[str, Any], path: Path, name: str, where: Location
) -> Callable[..., Any]:
    functions = {key: value for key, value in module.items() if callable(value)}
    if name not in functions:
        raise RecipeError(
            f"{display_path(path)} has no function `{name}`", where, suggest(name, functions)
        )
    found: Callable[..., Any] = functions[name]
    return found
