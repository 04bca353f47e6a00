"""The typed Python function that a package has for each recipe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kbuild.deliver.pack.contents import Variant
from kbuild.recipe.model import Recipe
from kbuild.runtime.dtypes import DTYPES


@dataclass(frozen=True)
class PythonFunction:
    recipe: Recipe
    parameters: Sequence[str]
    call: str
    returns: str


def _dimensions_to_pass(recipe: Recipe, variants: Sequence[Variant]) -> list[str]:
    """Return the dimensions that, in some variant, cannot be inferred from the inputs' shapes."""
    inferred = set(recipe.dimensions)
    for variant in variants:
        inputs = (argument for argument in variant.arguments if argument.role != "out")
        inferred &= {size.dimension for argument in inputs for size in argument.sizes if size}
    return [name for name in recipe.dimensions if name not in inferred]


def _parameters(recipe: Recipe, variants: Sequence[Variant]) -> list[str]:
    arguments = variants[0].arguments
    inputs = []
    outputs = []
    for position, argument in enumerate(arguments):
        if argument.role == "out":
            outputs.append(f"{argument.name}: _Array | None = None")
        elif argument.is_buffer:
            inputs.append(f"{argument.name}: _Array")
        else:
            kinds = {DTYPES[variant.arguments[position].dtype].kind for variant in variants}
            inputs.append(f"{argument.name}: {' | '.join(sorted(kinds))}")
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


def python_function(recipe: Recipe, variants: Sequence[Variant]) -> PythonFunction:
    arguments = variants[0].arguments
    passed = [argument.name for argument in arguments]
    passed += [f"{name}={name}" for name in (*_dimensions_to_pass(recipe, variants), "stream")]
    key = "".join(f"{name}, " for name in (repr(recipe.name), *recipe.variants))
    results = ["_Array" for argument in arguments if argument.is_output]
    returns = f"tuple[{', '.join(results)}]" if len(results) > 1 else "".join(results) or "None"
    call = f"[{key}].call({', '.join(passed)})"
    return PythonFunction(recipe, _parameters(recipe, variants), call, returns)
