"""A configuration: one recipe with its compile-time choices made. It compiles to one artifact."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kbuild.base.errors import RecipeError
from kbuild.hardware.occupancy import BlockResources, occupancy
from kbuild.hardware.target import Arch, default_target
from kbuild.recipe.cases import Settings, describe, multiply, read_settings
from kbuild.recipe.declarations import IDENTIFIER
from kbuild.recipe.expr import Expr, Kind, Value, evaluate, parse
from kbuild.recipe.model import Arg, Case, Data, LaunchSpec, Recipe, Word
from kbuild.recipe.names import value_names
from kbuild.recipe.scope import Scope, Unmet, runtime_error
from kbuild.runtime.dtypes import DTYPES, DType

MAX_CONFIGS = 100_000


def code_of(
    recipe: Recipe, variants: Mapping[str, Value], params: Mapping[str, Value], arch: Arch
) -> object:
    """Equal for configurations that differ only in their knobs, and so share an artifact."""
    return recipe.path, describe({**variants, **params}), arch


@dataclass(frozen=True, eq=False)  # hashed by identity, so that its planner can be cached
class Config:
    recipe: Recipe  # with its schedule lowered
    variants: Mapping[str, Value]
    params: Mapping[str, Value]
    arch: Arch
    constants: Mapping[str, Value]  # every compile-time value
    launches: tuple[tuple[str, LaunchSpec], ...]  # the kernel's C++ name, for each that may run
    bounds: Mapping[str, tuple[int, int]]  # threads and blocks, for the kernels that are given them
    knobs: Mapping[str, Value]  # those that are not "auto". They change launches, never the code.
    is_traced: bool = False  # its blocks record where and when they run
    tuned_as: str = ""  # the entry of the lock that it came from

    @property
    def choices(self) -> dict[str, Value]:
        return {**self.variants, **self.params, **self.knobs}

    @property
    def code(self) -> object:
        return code_of(self.recipe, self.variants, self.params, self.arch)

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(kernel for kernel, _ in self.launches))

    @property
    def layout_queries(self) -> dict[tuple[str, str], Expr]:
        """Each variable and struct's member that is set, by its owner and its name in that."""
        recipe = self.recipe
        owned = list(recipe.symbols.items())
        found = {(owner, ""): expr for owner, expr in owned}
        for kernel, launch in self.launches if recipe.structs else ():
            owned += [(self.owner(kernel, at), arg) for at, arg in enumerate(launch.call.args)]
        for owner, expr in owned:
            found |= {(owner, name): e for name, e in recipe.structs.get(expr.text, {}).items()}
        return found

    def owner(self, kernel: str, position: int) -> str:
        """A name for a kernel's parameter, which no variable can have."""
        return f"{self.kernels.index(kernel)}:{position}"

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.recipe.name, describe(self.choices), str(self.arch))))

    def scope(self, bindings: Mapping[str, Value] | None = None) -> Scope:
        return Scope(self.recipe, {**self.constants, **(bindings or {})})

    @cached_property
    def _types(self) -> Scope:
        return self.scope()

    def dtype(self, arg: Arg) -> DType:
        return self._types.dtype(arg)

    def kind(self, expr: Expr) -> Kind:
        return self._types.kind(expr)


def configure(recipe: Recipe, choices: Mapping[str, Value], arch: Arch) -> Config:
    """`recipe` with `choices` made, and every other variant and param at its first value."""
    variants = {name: choices.get(name, values[0]) for name, values in recipe.variants.items()}
    params = {name: choices.get(name, values[0]) for name, values in recipe.params.items()}
    knobs = {name: choices[name] for name in recipe.knobs if choices.get(name, "auto") != "auto"}
    given = {**variants, **params, "arch": arch.number}
    scope = Scope(recipe, given).compile_time()
    if recipe.schedule:
        recipe = recipe.schedule.lower(scope, knobs)
        scope = Scope(recipe, given).compile_time()
    for arg in (*recipe.args, *recipe.scratch):
        if arg.name in recipe.dimensions and scope.dtype(arg).kind != "int":
            raise RecipeError(
                f"`{arg.name}` is a dimension, so it must be an integer", arg.dtype.where
            )
        scope.dtype(arg)
    launches = tuple(
        (_kernel_name(launch, scope), launch)
        for launch in recipe.launches
        if not (launch.when and scope.knows(launch.when) and not scope.value(launch.when))
    )
    bounds = _bounds(launches, scope, arch)
    return Config(recipe, variants, params, arch, scope.values, launches, bounds, knobs)


def _bounds(
    launches: Sequence[tuple[str, LaunchSpec]], scope: Scope, arch: Arch
) -> dict[str, tuple[int, int]]:
    found: dict[str, tuple[int, int]] = {}
    for kernel, launch in ((kernel, launch) for kernel, launch in launches if launch.bounds):
        for expr in launch.bounds:
            scope.need_known(expr, "in `bounds`")
        threads, blocks = (*(scope.integer(e, "`bounds`", least=1) for e in launch.bounds), 0)[:2]
        card, where = default_target(arch), launch.bounds[0].where
        most = occupancy(BlockResources(threads, 1, 0), card).blocks
        if threads > card.threads_per_block:
            raise RecipeError(f"a block has at most {card.threads_per_block} threads", where)
        if blocks > most:
            message = f"an SM of {arch} holds {most} block(s) of {threads} threads, not {blocks}"
            raise RecipeError(message, launch.bounds[1].where)
        if found.setdefault(kernel, (threads, blocks)) != (threads, blocks):
            message = f"another launch gives `{kernel}` other bounds"
            raise RecipeError(message, where, "a kernel is compiled once, for all its launches")
    return found


def configurations(
    recipe: Recipe,
    settings: Settings,
    arches: Iterable[Arch],
    cases: Sequence[Case] = (),
    all_params: bool = False,
) -> list[Config]:
    """Every variant, at the default params and at those that `settings` or `cases` name.

    A combination that `require` rules out is left out, unless that leaves nothing.
    """
    fixed = read_settings(recipe, settings, [*recipe.variants, *recipe.params, *recipe.knobs])
    spaces = {**recipe.variants, **(recipe.params if all_params else {}), **fixed}
    pins = [{name: case[name] for name in recipe.params if name in case} for case in ({}, *cases)]
    pins = list({describe(pinned): pinned for pinned in pins}.values())
    if len(pins) * math.prod(map(len, spaces.values())) > MAX_CONFIGS:
        message = f"`{recipe.name}` has over {MAX_CONFIGS} configurations"
        raise RecipeError(message, recipe.where, "narrow them with --set")
    found: dict[str, Config] = {}
    refusals = []
    for arch, pinned, row in itertools.product(arches, pins, multiply(spaces)):
        choices = {n: v for n, v in {**pinned, **row}.items() if not isinstance(v, Data)}
        try:
            config = configure(recipe, choices, arch)
        except Unmet as refusal:
            if not all_params and refusal.names(recipe) & recipe.params.keys():
                raise  # a variant must not vanish because of its default params
            refusals.append(refusal)
        else:
            found.setdefault(config.label, config)
    if not found:
        raise refusals[0]
    return list(found.values())


def cpp_text(value: Value) -> str:
    """A compile-time value as C++ spells it."""
    if isinstance(value, bool):
        return str(value).lower()
    return DTYPES[value].ctype if value in DTYPES else str(value)


def _kernel_name(launch: LaunchSpec, scope: Scope) -> str:
    call, name = launch.call, launch.call.kernel
    if call.template_args is not None:
        name += f"<{', '.join(_template_arg(arg, scope) for arg in call.template_args)}>"
    if launch.overload:
        known = {key: cpp_text(value) for key, value in scope.values.items()}
        name += f"({re.sub(IDENTIFIER, lambda m: known.get(m[0], m[0]), launch.overload.text)})"
    return name


def _template_arg(arg: Word, scope: Scope) -> str:
    """A recipe expression's value; or C++ text, with the recipe's names in it replaced."""
    declared = value_names(scope.recipe)

    def replace(match: re.Match[str]) -> str:
        name = match[0]
        if name in declared and name not in scope.values:
            where = arg.where.within(match.start(), len(name))
            raise runtime_error(name, "as a template argument", where)
        return cpp_text(scope.values.get(name, name))

    as_cpp = re.sub(rf"(?<![\w:.]){IDENTIFIER}(?:\.{IDENTIFIER})*", replace, arg.text)
    try:
        expr = parse(arg.text, arg.where)
    except RecipeError:
        return " ".join(as_cpp.split())
    return cpp_text(evaluate(expr, scope.lookup)) if scope.knows(expr) else " ".join(as_cpp.split())
