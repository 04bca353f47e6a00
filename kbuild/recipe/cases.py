"""Bindings: the entries of `cases` and `bench`, and the values of `--set`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from kbuild.base.errors import Location, RecipeError, UsageError, suggest
from kbuild.recipe.document import Node
from kbuild.recipe.expr import Value, evaluate, kind_of, parse
from kbuild.recipe.model import Case, Data, Recipe, Word
from kbuild.runtime.dtypes import DTYPES, dtype_name
from kbuild.runtime.strides import is_stride_name

MAX_CASES = 100_000

# What `--set` gave: for each name, its values as typed.
Settings = Mapping[str, Sequence[Word]]


def bindable(recipe: Recipe) -> list[str]:
    """Return the names to which a case may give a value."""
    buffers = [arg.name for arg in recipe.args if arg.shape is not None]
    names = [*recipe.variants, *recipe.params, *recipe.number_names, *buffers]
    return list(dict.fromkeys((*names, *recipe.layout_names)))


def settable(recipe: Recipe) -> list[str]:
    """Return the names to which --set may give a value."""
    return [*bindable(recipe), *recipe.knobs]


def read_choice(raw: object, where: Location) -> Value:
    """Check a value of a variant or a param. Text ends up in C++, so it must be one plain line."""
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
    """Check the value that a case, a scenario, the lock or --set gives to `name`."""
    if name in recipe.buffers:
        return _data(recipe, name, raw, where)
    if recipe.schedule and name in recipe.knobs:
        return recipe.schedule.read_knob(name, raw, where)
    if name in recipe.variants or name in recipe.params:
        return _variant_or_param(recipe, name, raw, where)
    if isinstance(raw, str):
        raw = read_number(raw, where)
    if not isinstance(raw, int | float):
        raise RecipeError(f"`{name}` takes a number, or an expression in quotes", where)
    if name.endswith(".given"):
        if type(raw) is not bool:
            raise RecipeError(f"`{name}` is true or false, not {raw}", where)
    elif name in recipe.dimensions or name in recipe.layout_names:
        if isinstance(raw, float) and raw.is_integer():
            raw = int(raw)
        if type(raw) is not int or not 0 <= raw < 2**63:
            what = "the dimension" if name in recipe.dimensions else "the stride"
            raise RecipeError(f"{what} `{name}` must be a whole number, not {raw}", where)
    return raw


def _variant_or_param(recipe: Recipe, name: str, raw: object, where: Location) -> Value:
    """A variant must have one of its listed values. A param may have any other of their kind."""
    choices = recipe.variants.get(name) or recipe.params[name]
    if isinstance(raw, str):
        raw = _choice_from_text(raw, choices, where)
    if name in recipe.variants and raw not in choices:
        hint = suggest(str(raw), map(str, choices))
        raise RecipeError(f"`{recipe.name}` has no variant {name}={raw}", where, hint)
    value = read_choice(raw, where)
    kinds = set(map(kind_of, choices))
    if kinds == {"float"} and kind_of(value) == "int":
        return float(value)
    if kind_of(value) not in kinds:
        raise RecipeError(f"`{name}` takes values like {choices[0]!r}, not {value!r}", where)
    return value


def _choice_from_text(text: str, choices: Sequence[Value], where: Location) -> Value:
    if not any(isinstance(choice, str) for choice in choices):
        return read_number(text, where)
    for choice in choices:
        if str(choice) == text:
            return choice
    return dtype_name(text) if choices[0] in DTYPES else text


def read_number(text: str, where: Location) -> Value:
    """Evaluate a number such as "2**20", which may use no names."""
    if text in ("inf", "-inf", "nan"):
        return float(text)
    expr = parse(text, where)
    for use in expr.uses():
        raise expr.error(use, f"a binding cannot use the name `{use.id}`", "write a number")
    no_names: dict[str, Value] = {}
    return evaluate(expr, no_names.__getitem__)


def _data(recipe: Recipe, name: str, raw: object, where: Location) -> Data:
    if not isinstance(raw, str):
        hint = 'write a distribution such as "normal", or a NumPy expression in quotes'
        if isinstance(raw, dict):  # TOML reads `bias.given = false` as a table
            hint = f'put a name with a dot in quotes, as in "{name}.{next(iter(raw), "given")}"'
        raise RecipeError(f"`{name}` is a buffer, so its binding selects data", where, hint)
    source = raw
    offset = 0
    if with_offset := re.fullmatch(r"(.*)@([0-9]{1,3})", raw, re.DOTALL):
        source = with_offset[1] or "auto"
        offset = int(with_offset[2])
    if source != "auto" and not recipe.buffers[name].is_input:
        hint = 'an output takes only an offset, such as "@1"'
        raise RecipeError(f"`{name}` is an output, so it has no data", where, hint)
    return Data(Word(source, where.within(0, len(source))), offset)


def read_data(recipe: Recipe, node: Node | None, top_keys: Collection[str]) -> dict[str, Data]:
    """Read the recipe's `data`, which fills a buffer in each case that names none."""
    if node is None:
        return {}
    inputs = [name for name, arg in recipe.buffers.items() if arg.is_input]
    children = node.table(inputs, top_keys).children
    return {name: _data(recipe, name, each.value, each.where) for name, each in children.items()}


def data_of(recipe: Recipe, case: Case) -> dict[str, Data]:
    """Return the data of each buffer for which the case, or else the recipe, names any."""
    data = dict(recipe.data)
    for name, own in case.items():
        if isinstance(own, Data):
            is_only_an_offset = own.source.text == "auto" and name in data
            data[name] = Data(data[name].source, own.offset) if is_only_an_offset else own
    return data


def multiply(options: Mapping[str, Sequence[Value | Data]]) -> list[Case]:
    """Return every combination of one value for each name."""
    return [dict(zip(options, row, strict=True)) for row in itertools.product(*options.values())]


def read_cases(recipe: Recipe, nodes: list[Node], top_keys: Collection[str]) -> tuple[Case, ...]:
    cases: list[Case] = []
    for node in nodes:
        options = {
            name: [read_binding(recipe, name, item.value, item.where) for item in child.many()]
            for name, child in node.table(bindable(recipe), top_keys).children.items()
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
    """Return the values that `settings` give to each of `names`, if they give it any."""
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
    """Return the run-time bindings of the `cases` that apply to the `chosen` variants and params.

    `settings` replace a case's own bindings. A case that names no value for a param applies to
    the param's default, or with `all_params` to all its values.
    """
    runtime_names = [name for name in bindable(recipe) if name not in chosen]
    overrides = multiply(read_settings(recipe, settings, runtime_names))

    def applies(case: Case) -> bool:
        wanted = {name: case[name] for name in recipe.variants if name in case}
        for name, values in recipe.params.items():
            if name not in settings and (name in case or not all_params):
                wanted[name] = case.get(name, values[0])
        return all(chosen[name] == value for name, value in wanted.items())

    applicable = [case for case in cases if applies(case)]
    if not applicable and all(name in settings for name in recipe.dimensions):
        applicable = [{}]  # the settings alone make a case
    selected = {}
    for case in applicable:
        for override in overrides:
            merged = {**case, **override}
            bound = {
                name: merged[name]
                for name in runtime_names
                if name in merged and str(merged[name]) != "auto"
            }
            selected[describe(bound)] = bound
    return list(selected.values())


def is_asked(settings: Settings, variants: Mapping[str, object]) -> bool:
    """Return whether `settings` name each of these variants' values, or do not mention it."""
    return all(means(settings[name], value) for name, value in variants.items() if name in settings)


def means(words: Iterable[Word], value: object) -> bool:
    """Return whether one of `words` is a spelling of `value`."""
    return any(show(value) in (word.text, dtype_name(word.text)) for word in words)


def describe(bindings: Mapping[str, object]) -> str:
    """Return text such as `T=f32 n=1024`."""
    return " ".join(f"{name}={show(value)}" for name, value in bindings.items())


def show(value: object) -> str:
    """Return `value` as a recipe spells it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def shared_cases(
    cases: Iterable[Case], backward: Recipe, own_names: Collection[str] = ()
) -> tuple[Case, ...]:
    """Return a forward's cases for its backward.

    The forward's strides and `own_names` are left out, and only what the backward reads has data.
    """
    shared = {name for name in bindable(backward) if not is_stride_name(name)} - set(own_names)
    kept = ({name: value for name, value in case.items() if name in shared} for case in cases)
    return tuple({describe(case): case for case in kept}.values())
