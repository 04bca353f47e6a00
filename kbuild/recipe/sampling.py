"""Get the shapes to tune or to time: draw them from a recipe's ranges, or read them from a file."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.base.files import read_text
from kbuild.recipe.cases import bindable, read_binding
from kbuild.recipe.expr import evaluate
from kbuild.recipe.model import Case, Recipe, ShapeRange, SizeRange, Word
from kbuild.runtime.rounding import cdiv

_MOST_TRIES = 10_000  # for one shape


class NoShapes(RecipeError):
    """A recipe has none of the shapes that were asked for."""


def draw_shapes(
    recipe: Recipe,
    count: int,
    seed: object,
    family: str | None = None,
    accepts: Callable[[Case], bool] = lambda shape: True,
) -> list[Case]:
    """Draw shapes that `accepts` takes. A larger count starts with the same shapes."""
    ranges = _ranges(recipe, family)
    weights = [each.weight for each in ranges]
    rng = random.Random(f"shapes {seed}")
    return [_draw(rng.choices(ranges, weights)[0], rng, accepts) for _ in range(count)]


def _ranges(recipe: Recipe, family: str | None) -> Sequence[ShapeRange]:
    if not recipe.shapes:
        hint = "add [[shapes]] to the recipe, or give a file of shapes with --shapes"
        raise NoShapes(f"`{recipe.name}` does not state its shapes", recipe.where, hint)
    if family is None:
        return recipe.shapes
    families = {each.family for each in recipe.shapes if each.family}
    if family not in families:
        message = f"`{recipe.name}` has no family of shapes named `{family}`"
        raise NoShapes(message, hint=suggest(family, families))
    return [each for each in recipe.shapes if each.family == family]


def _draw(shapes: ShapeRange, rng: random.Random, accepts: Callable[[Case], bool]) -> Case:
    for _ in range(_MOST_TRIES):
        shape = {name: _draw_size(size, rng) for name, size in shapes.sizes.items()}
        if all(evaluate(test, shape.__getitem__) for test in shapes.require) and accepts(shape):
            return shape
    message = f"none of {_MOST_TRIES} shapes from these ranges meets the conditions"
    raise RecipeError(message, shapes.where, "narrow the ranges, or give them a `step`")


def _draw_size(size: SizeRange | tuple[int, ...], rng: random.Random) -> int:
    """Each factor of two within a range is as likely as any other."""
    if isinstance(size, tuple):
        return rng.choice(size)
    drawn = math.exp(rng.uniform(math.log(size.least), math.log(size.most)))
    fewest_steps, most_steps = cdiv(size.least, size.step), size.most // size.step
    return min(max(round(drawn / size.step), fewest_steps), most_steps) * size.step


def read_shape_file(recipe: Recipe, path: Path) -> list[Case]:
    """Return the shape on each line, in order and with any repeats.

    A line has bindings such as `m=8 n=64`, or else values in the order of a header line. It is
    skipped if it starts with the name of another recipe and a colon.
    """
    text = read_text(path)
    columns = list(recipe.shapes[0].sizes) if recipe.shapes else []
    shapes: list[Case] = []
    for line in re.finditer(r"^(?:[ \t]*([^\n#=]+):)?([^\n#]*)", text, re.MULTILINE):
        words = [
            Word(
                word[0].strip('"'), Location(path, text, line.start(2) + word.start(), len(word[0]))
            )
            for word in re.finditer(r"[^\s,;]+", line[2])
        ]
        if not words or line[1] not in (None, recipe.name):
            continue
        if not shapes and all(word.text.isidentifier() for word in words):
            columns = [_known_name(recipe, word) for word in words]
        else:
            shapes.append(_read_line(recipe, words, columns))
    if not shapes:
        message = f"this file has no shapes for `{recipe.name}`"
        raise NoShapes(message, Location(path, text), _example(recipe))
    return shapes


def _read_line(recipe: Recipe, words: list[Word], columns: list[str]) -> Case:
    if all("=" in word.text for word in words):
        pairs = [word.text.split("=", 1) for word in words]
        names = [
            _known_name(recipe, Word(pair[0], w.where))
            for pair, w in zip(pairs, words, strict=True)
        ]
        texts = [pair[1] for pair in pairs]
    elif len(words) == len(columns):
        names, texts = columns, [word.text for word in words]
    else:
        message = f"this line has {len(words)} values, and {len(columns)} columns are named"
        raise RecipeError(message, words[0].where, _example(recipe))
    shape = {
        name: read_binding(recipe, name, text, word.where)
        for name, text, word in zip(names, texts, words, strict=True)
    }
    if missing := [name for name in recipe.dimensions if name not in shape]:
        message = f"this shape gives the dimension `{missing[0]}` no value"
        raise RecipeError(message, words[0].where, _example(recipe))
    return shape


def _known_name(recipe: Recipe, word: Word) -> str:
    known = [name for name in bindable(recipe) if name not in recipe.params]
    if word.text not in known:
        message = f"a shape of `{recipe.name}` has no `{word.text}`"
        raise RecipeError(message, word.where, suggest(word.text, known))
    return word.text


def _example(recipe: Recipe) -> str:
    bindings = " ".join(f"{name}=64" for name in recipe.dimensions)
    return f"write a line such as `{bindings}`, or start the file with a line of names"
