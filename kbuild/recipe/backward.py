"""A recipe and its backward: finding one from the other, and checking that they fit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from kbuild.base import shipped
from kbuild.base.errors import KbuildError, RecipeError, display_path, suggest
from kbuild.base.files import read_text
from kbuild.recipe.cases import shared_cases, show
from kbuild.recipe.loader import derived_backward, load_recipe
from kbuild.recipe.model import Arg, Recipe
from kbuild.recipe.project import find_project, one_recipe, recipe_files
from kbuild.recipe.schedule import Schedules
from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.signature import GRADIENT

# For each role of a forward's buffer, the role that its gradient has in the backward.
GRADIENT_ROLES = {"in": "out", "out": "in", "inout": "inout"}


def backward_of(recipe: Recipe, schedules: Schedules) -> Recipe | None:
    """Load the recipe's backward, if it names one, and check that the two fit."""
    backward = _load_backward(recipe, schedules)
    if backward is None:
        return None
    _check_pair(recipe, backward)
    return _completed(backward, recipe)


def _load_backward(recipe: Recipe, schedules: Schedules) -> Recipe | None:
    """A name means a file beside the recipe before it means one of the project's or kbuild's."""
    if recipe.backward is None:
        return None
    if recipe.derives_backward:
        return derived_backward(recipe)
    name, folder = recipe.backward.text, recipe.path.parent
    if (folder / f"{name}.toml") in recipe_files([folder]):
        return load_recipe(folder / f"{name}.toml", recipe.project, schedules)
    return one_recipe(name, recipe.project, schedules, folder, recipe.backward.where)


def forward_of(recipe: Recipe, schedules: Schedules) -> Recipe | None:
    """Return the first recipe, beside this one or in its project, that has it as its backward."""
    if recipe.carried_forward:
        return recipe.carried_forward
    if recipe.schedule and (forward := recipe.schedule.derived_from):
        return forward
    if not any(arg.is_output and arg.name.startswith(GRADIENT) for arg in recipe.args):
        return None
    folders = (recipe.path.parent, *find_project(recipe.path.parent).recipes)
    for file in recipe_files(dict.fromkeys(folders)):
        with contextlib.suppress(KbuildError):  # a command reports this when it takes that file
            text = read_text(file)
            if "backward" in text and (recipe.name in text or recipe.path.stem in text):
                forward = load_recipe(file, recipe.project, schedules)
                backward = None if forward.derives_backward else _load_backward(forward, schedules)
                if backward and backward.path == recipe.path:
                    return forward
    return None


def with_backwards(
    found: Iterable[Recipe | KbuildError], schedules: Schedules, adds_missing: bool
) -> list[Recipe | KbuildError]:
    """Check each recipe against its backward, and complete each backward from its forward.

    With `adds_missing`, the backwards that are not among the recipes are added after them. A
    shipped one gives way to a user's recipe of the same name.
    """
    result = list(found)
    paths = {recipe.name: recipe.path for recipe in result if isinstance(recipe, Recipe)}
    completed: dict[Path, Recipe] = {}
    for position, recipe in enumerate(result):  # a backward that is added may have one too
        if isinstance(recipe, KbuildError):
            continue
        try:
            backward = backward_of(recipe, schedules)
        except KbuildError as error:
            result[position] = error
            continue
        if backward:
            completed.setdefault(backward.path, backward)
        if recipe.path in completed:
            result[position] = completed[recipe.path]
        elif forward := forward_of(recipe, schedules):
            result[position] = _completed(recipe, forward)
        if backward is None or not adds_missing:
            continue
        if backward.name not in paths:
            paths[backward.name] = backward.path
            result.append(backward)
        elif paths[backward.name] != backward.path and backward.path.parent != shipped.RECIPES:
            message = f"{display_path(paths[backward.name])} is also named `{backward.name}`"
            result.append(RecipeError(message, backward.where, "rename one of them"))
    return result


def _completed(backward: Recipe, forward: Recipe) -> Recipe:
    """Return a backward with its forward's defaults and cases, where it has none of its own."""
    defaults = {name: scalar.default for name, scalar in forward.scalars.items()}
    args = (
        replace(arg, default=defaults.get(arg.name)) if arg.default is None else arg
        for arg in backward.args
    )
    backward = replace(backward, args=tuple(args))
    if backward.cases:
        return backward
    return replace(backward, cases=shared_cases(forward.cases, backward, forward.params))


def _check_pair(forward: Recipe, backward: Recipe) -> None:
    assert forward.backward
    own = {arg.name: arg for arg in forward.args}
    gradients = {GRADIENT + name: arg for name, arg in own.items() if arg.shape is not None}
    for arg in backward.args:
        if arg.name in own:
            _check_argument(forward, own[arg.name], arg, role="in")
            if own[arg.name].is_optional and not arg.is_optional:
                message = f"`{arg.name}` is optional in `{forward.name}`, so it must be here too"
                raise RecipeError(message, arg.where)
        elif source := gradients.get(arg.name):
            _check_argument(forward, source, arg, GRADIENT_ROLES[source.role])
            if source.is_optional and arg.is_input and not arg.is_optional:
                message = f"`{source.name}` is optional in `{forward.name}`, so this must be too"
                raise RecipeError(message, arg.where)
        elif arg.name not in forward.dimensions and arg.default is None:
            message = f"`{arg.name}` is not an argument of `{forward.name}`, or a gradient of one"
            raise RecipeError(message, arg.where, suggest(arg.name, [*own, *gradients]))

    of_gradients = [arg for arg in backward.args if arg.name in gradients and arg.name not in own]
    if not any(arg.is_output for arg in of_gradients):
        message = f"`{backward.name}` writes no gradient of an input"
        hint = f"give it an `out` buffer named `{GRADIENT}` and then the input's name"
        raise RecipeError(message, forward.backward.where, hint)
    if not any(arg.is_input for arg in of_gradients):
        message = f"`{backward.name}` reads no gradient of an output"
        hint = f"give it an input named `{GRADIENT}` and then the output's name"
        raise RecipeError(message, forward.backward.where, hint)
    for name in backward.dimensions:
        if name not in forward.dimensions and name not in forward.scalars:
            message = f"`{backward.name}` has the dimension `{name}`, and `{forward.name}` does not"
            raise RecipeError(message, forward.backward.where, "use the forward's names for sizes")
    for name, values in forward.variants.items():
        for value in values:
            if value not in backward.variants.get(name, values):
                message = f"`{backward.name}` has no variant {name}={show(value)}"
                raise RecipeError(message, forward.backward.where, "list it in its `variants`")


def _check_argument(forward: Recipe, source: Arg, arg: Arg, role: str) -> None:
    """Check `arg` of a backward, which is the forward's `source` or its gradient."""
    there = f"`{source.name}` in `{forward.name}`"
    if arg.role != role:
        wanted = "an input" if role == "in" else f"marked `{role}`"
        raise RecipeError(f"`{arg.name}` must be {wanted} in a backward", arg.where)
    if _axes(arg) != _axes(source):
        message = f"`{arg.name}` is {_axes(arg)}, and {there} is {_axes(source)}"
        raise RecipeError(message, arg.where, "give both the same sizes")
    # Torch converts an input's gradient to that input's dtype, and any number fits a scalar.
    dtypes = {arg.dtype.text, source.dtype.text}
    if arg.is_input and arg.shape is not None and len(dtypes & DTYPES.keys()) == 2:
        message = f"`{arg.name}` is {arg.dtype.text}, and {there} is {source.dtype.text}"
        raise RecipeError(message, arg.dtype.where)


def _axes(arg: Arg) -> str:
    if arg.shape is None:
        return "a scalar"
    if arg.has_leading_axes:
        return f"a buffer with leading axes and {len(arg.shape) - 1} more"
    return f"a buffer of rank {len(arg.shape)}"
