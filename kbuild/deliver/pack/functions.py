"""The typed Python function that a package has for each recipe."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import kbuild
from kbuild.deliver.pack.contents import Contents, Variant, checksum
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.backward import backward_of
from kbuild.recipe.model import Recipe
from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.signature import Argument, dimensions_to_pass


@dataclass(frozen=True)
class PythonFunction:
    recipe: Recipe
    parameters: Sequence[str]
    key: str  # of its kernel in the package
    call: str  # the arguments of `Kernel.call_with`
    returns: str


def _dimensions_to_pass(recipe: Recipe, variants: Sequence[Variant]) -> list[str]:
    """Return the dimensions that, in some variant, cannot be inferred from the inputs' shapes."""
    needed = {n for each in variants for n in dimensions_to_pass(recipe.dimensions, each.arguments)}
    return [name for name in recipe.dimensions if name in needed]


def _input(argument: Argument, kinds: str, follows_a_default: bool) -> str:
    if argument.is_optional:
        return f"{argument.name}: _Array | None = None"
    parameter = f"{argument.name}: {'_Array' if argument.is_buffer else kinds}"
    if argument.default is None:
        return f"{parameter} = _REQUIRED" if follows_a_default else parameter
    if not math.isfinite(argument.default):  # Python has no literal for it, and None gives it
        return f"{parameter} | None = None"
    return f"{parameter} = {bool(argument.default) if kinds == 'bool' else argument.default!r}"


def _parameters(recipe: Recipe, variants: Sequence[Variant]) -> list[str]:
    arguments = variants[0].arguments
    inputs = []
    outputs = []
    has_had_a_default = False
    for position, argument in enumerate(arguments):
        if argument.role == "out":
            kind = "_Array | bool" if argument.is_optional else "_Array"
            outputs.append(f"{argument.name}: {kind} | None = None")
        else:
            kinds = {DTYPES[variant.arguments[position].dtype].kind for variant in variants}
            inputs.append(_input(argument, " | ".join(sorted(kinds)), has_had_a_default))
            has_had_a_default |= not argument.is_required
    keywords = [f"{name}: int | None = None" for name in _dimensions_to_pass(recipe, variants)]
    for name in recipe.variants:
        values = dict.fromkeys(variant.choices[name] for variant in variants)
        is_float = any(isinstance(value, float) for value in values)
        kind = "float" if is_float else f"_Literal[{', '.join(map(repr, values))}]"
        keywords.append(f"{name}: {kind} | None = None")
    keywords.append("stream: object = None")
    # Positions are those of `args`. So outputs can go by position only if they all come last.
    if all(argument.role == "out" for argument in arguments[len(inputs) :]):
        return [*inputs, *outputs, "*", *keywords]
    return [*inputs, "*", *outputs, *keywords]


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def python_function(recipe: Recipe, variants: Sequence[Variant]) -> PythonFunction:
    arguments = variants[0].arguments
    dimensions = _dimensions_to_pass(recipe, variants)
    given = _tuple([*(argument.name for argument in arguments), *dimensions])
    results = [f"_Array{' | None' if a.is_optional else ''}" for a in arguments if a.is_output]
    return PythonFunction(
        recipe,
        _parameters(recipe, variants),
        key=_tuple([repr(recipe.name), *recipe.variants]),
        call=f"{given}, {tuple(dimensions)!r}, stream",
        returns=f"tuple[{', '.join(results)}]" if len(results) > 1 else "".join(results) or "None",
    )


def _backwards(functions: Sequence[PythonFunction]) -> dict[str, str]:
    found = {each.recipe.name: backward_of(each.recipe, SCHEDULES) for each in functions}
    packed = {each.recipe.path for each in functions}
    return {name: other.name for name, other in found.items() if other and other.path in packed}


def _digest(contents: Contents) -> str:
    """Return what tells this package's kernels from any other's, in the names of torch's ops."""
    recipes = [recipe.where.text for recipe, _ in contents.functions]
    cubins = [checksum(image.files["cubin"]) for image in contents.images]
    described = kbuild.__version__, contents.name, contents.version, recipes, cubins
    return checksum(repr(described).encode())


INIT_FILTERS: dict[str, Callable[..., Any]] = {"backwards": _backwards, "digest": _digest}
