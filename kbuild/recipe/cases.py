"""Bindings: the entries of `cases` and `bench`, and the values of `--set`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from kbuild.base.errors import Location, RecipeError, UsageError, suggest
from kbuild.recipe.document import Node
from kbuild.recipe.expr import Value, evaluate, kind_of, parse
from kbuild.recipe.model import FINISHES, Case, Data, Recipe, Word
from kbuild.runtime.dtypes import DTYPES, dtype_name

MAX_CASES = 100_000

# What `--set` gave: for each name, its values as typed.
Settings = Mapping[str, Sequence[Word]]


def bindable(recipe: Recipe) -> list[str]:
    buffers = [arg.name for arg in recipe.args if arg.shape is not None]
    names = [*recipe.variants, *recipe.params, *recipe.dimensions, *recipe.scalars, *buffers]
    return list(dict.fromkeys(names))


def settable(recipe: Recipe) -> list[str]:
    return [*bindable(recipe), *recipe.knobs]


def read_choice(raw: object, where: Location) -> Value:
    """A value of a variant or a param. Text ends up in C++, so it is held to one plain line."""
    if not isinstance(raw, int | float | str):
        raise RecipeError("a choice is a number, a string, true or false", where)
    if isinstance(raw, str) and (not raw.isprintable() or re.search(r"\\|/\*|//", raw)):
        raise RecipeError("a choice is one line, with no backslash or comment in it", where)
    if isinstance(raw, int) and not -(2**63) <= raw < 2**63:
        raise RecipeError("this does not fit in 64 bits", where)
    if isinstance(raw, float) and not math.isfinite(raw):
        raise RecipeError("a choice must be finite", where)
    return raw


def read_binding(recipe: Recipe, name: str, raw: object, where: Location) -> Value | Data:
    if name in recipe.buffers:
        return _data(recipe, name, raw, where)
    if name in recipe.knobs:
        return _knob(name, raw, where)
    choices = recipe.variants.get(name) or recipe.params.get(name, ())
    if isinstance(raw, str) and not any(isinstance(choice, str) for choice in choices):
        raw = _number(raw, where)
    elif isinstance(raw, str):
        raw = next(
            (choice for choice in choices if str(choice) == raw),
            dtype_name(raw) if choices[0] in DTYPES else raw,
        )
    if name in recipe.variants and raw not in choices:
        hint = suggest(str(raw), map(str, choices))
        raise RecipeError(f"`{recipe.name}` has no variant {name}={raw}", where, hint)
    if choices:
        value = read_choice(raw, where)
        kinds = set(map(kind_of, choices))
        if kinds == {"float"} and kind_of(value) == "int":
            return float(value)
        if kind_of(value) not in kinds:
            raise RecipeError(f"`{name}` takes values like {choices[0]!r}, not {value!r}", where)
        return value
    if not isinstance(raw, int | float):
        raise RecipeError(f"`{name}` takes a number, or an expression in quotes", where)
    if name in recipe.dimensions:
        if isinstance(raw, float) and raw.is_integer():
            raw = int(raw)
        if type(raw) is not int or not 0 <= raw < 2**63:
            raise RecipeError(f"the dimension `{name}` must be a whole number, not {raw}", where)
    return raw


def _knob(name: str, raw: object, where: Location) -> Value:
    words = ("auto", *FINISHES) if name == "reduction.finish" else ("auto",)
    if raw in words:
        return str(raw)
    if len(words) > 1:
        raise RecipeError(f"unknown finish `{raw}`", where, suggest(str(raw), words))
    count = _number(raw, where) if isinstance(raw, str) else raw
    if type(count) is not int:
        raise RecipeError(f'`{name}` is "auto" or an integer', where)
    return count


def _number(text: str, where: Location) -> Value:
    if text in ("inf", "-inf", "nan"):
        return float(text)
    expr = parse(text, where)
    for use in expr.uses():
        raise expr.error(use, f"a binding cannot use the name `{use.id}`", "write a number")
    return evaluate(expr, dict[str, Value]().__getitem__)


def _data(recipe: Recipe, name: str, raw: object, where: Location) -> Data:
    if not isinstance(raw, str):
        hint = 'write a distribution such as "normal", or a NumPy expression in quotes'
        raise RecipeError(f"`{name}` is a buffer, so its binding selects data", where, hint)
    moved = re.fullmatch(r"(.*)@([0-9]{1,3})", raw, re.DOTALL)
    source, offset = (moved[1] or "auto", int(moved[2])) if moved else (raw, 0)
    if source != "auto" and not recipe.buffers[name].is_input:
        hint = 'an output takes only an offset, such as "@1"'
        raise RecipeError(f"`{name}` is an output, so it has no data", where, hint)
    return Data(Word(source, where.within(0, len(source))), offset)


def multiply(options: Mapping[str, Sequence[Value | Data]]) -> list[Case]:
    return [dict(zip(options, row, strict=True)) for row in itertools.product(*options.values())]


def read_cases(recipe: Recipe, nodes: list[Node], outer_keys: Collection[str]) -> tuple[Case, ...]:
    cases: list[Case] = []
    for node in nodes:
        options = {
            name: [read_binding(recipe, name, item.value, item.where) for item in child.many()]
            for name, child in node.table(bindable(recipe), outer_keys).children.items()
        }
        if missing := [name for name in recipe.dimensions if name not in options]:
            hint = f"add {missing[0]} = 1024, or correct the name in `args`"
            raise node.error(f"this case gives the dimension `{missing[0]}` no value", hint)
        count = math.prod(map(len, options.values()))
        if not 0 < count <= MAX_CASES - len(cases):
            raise node.error(f"these lists multiply to {count} cases", f"use 1 to {MAX_CASES}")
        cases += multiply(options)
    return tuple(cases)


def parse_settings(assignments: Iterable[str]) -> Settings:
    settings: dict[str, list[Word]] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        shown = f"--set {assignment}"
        if not equals or not name.strip():
            where = Location(None, shown, len("--set "), len(assignment))
            raise UsageError("--set takes NAME=VALUE", where)
        where = Location(None, shown, len(shown) - len(text), len(text))
        settings.setdefault(name.strip(), []).append(Word(text, where))
    return settings


def read_settings(
    recipe: Recipe, settings: Settings, names: Iterable[str]
) -> dict[str, list[Value | Data]]:
    """The values that `settings` give to those of `names` that they mention."""
    return {
        name: [read_binding(recipe, name, word.text, word.where) for word in settings[name]]
        for name in names
        if name in settings
    }


def select_cases(
    recipe: Recipe,
    cases: Sequence[Case],
    settings: Settings,
    chosen: Mapping[str, Value],
    all_params: bool = False,
) -> list[Case]:
    """The run-time bindings of those `cases` that apply to the `chosen` variants and params."""
    runtime = [name for name in bindable(recipe) if name not in chosen]
    overrides = multiply(read_settings(recipe, settings, runtime))
    binds_all = all(name in settings for name in recipe.dimensions)

    def applies(case: Case) -> bool:
        wanted = {name: case[name] for name in recipe.variants if name in case}
        for name, values in recipe.params.items():
            if name not in settings and (name in case or not all_params):
                wanted[name] = case.get(name, values[0])
        return all(chosen[name] == value for name, value in wanted.items())

    selected = {}
    for case in list(filter(applies, cases)) or ([{}] if binds_all else []):
        for override in overrides:
            merged = {**case, **override}
            bound = {n: merged[n] for n in runtime if n in merged and str(merged[n]) != "auto"}
            selected[describe(bound)] = bound
    return list(selected.values())


def is_asked(settings: Settings, variants: Mapping[str, Value]) -> bool:
    """Whether `settings` name these values, or leave them open."""
    return all(means(settings[name], v) for name, v in variants.items() if name in settings)


def means(words: Iterable[Word], value: Value) -> bool:
    return any(show(value) in (word.text, dtype_name(word.text)) for word in words)


def describe(bindings: Mapping[str, object]) -> str:
    return " ".join(f"{name}={show(value)}" for name, value in bindings.items())


def show(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
