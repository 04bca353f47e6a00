"""A configuration: one recipe with its compile-time choices made. It compiles to one artifact."""

from __future__ import annotations

import itertools
import math
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kbuild.base.errors import RecipeError
from kbuild.base.pickled_once import PickledOnce
from kbuild.hardware.occupancy import BlockResources, occupancy
from kbuild.hardware.target import Arch, default_target
from kbuild.plan.artifact import member_owner
from kbuild.recipe.cases import Settings, describe, multiply, read_settings, show
from kbuild.recipe.declarations import IDENTIFIER
from kbuild.recipe.expr import Expr, Kind, Value, evaluate, parse
from kbuild.recipe.model import Arg, Case, Data, LaunchSpec, Recipe, Word
from kbuild.recipe.names import value_names
from kbuild.recipe.scope import Scope, Unmet, runtime_error
from kbuild.runtime.dtypes import COMPLEX_DTYPES, DType, dtypes_known_with

MAX_CONFIGS = 100_000


def code_of(
    recipe: Recipe, variants: Mapping[str, Value], params: Mapping[str, Value], arch: Arch
) -> object:
    """Return a key that is equal for configurations which share an artifact, whatever knobs."""
    return recipe.path, describe({**variants, **params}), arch


@dataclass(frozen=True, eq=False)  # hashed by identity, so that its planner can be cached
class Config(PickledOnce):
    recipe: Recipe  # with its schedule lowered
    variants: Mapping[str, Value]
    params: Mapping[str, Value]
    arch: Arch
    constants: Mapping[str, Value]  # every compile-time value
    launches: tuple[tuple[str, LaunchSpec], ...]  # each that may run, with its kernel's C++ name
    bounds: Mapping[str, tuple[int, int]]  # by kernel: threads, and blocks for each SM or 0
    knobs: Mapping[str, Value]  # those that are not "auto". They change launches, never the code.
    is_traced: bool = False  # its blocks record where and when they run
    tuned_as: str = ""  # the lock entry that it came from, if any

    @property
    def choices(self) -> dict[str, Value]:
        return {**self.variants, **self.params, **self.knobs}

    @property
    def code(self) -> object:
        return code_of(self.recipe, self.variants, self.params, self.arch)

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(kernel for kernel, _ in self.launches))

    @cached_property
    def layout_queries(self) -> dict[tuple[str, str], Expr]:
        """The variables and struct members that the recipe sets, whose layout the compiler gives.

        A key is an owner and a member. The owner is what holds a struct, or points to one: a
        variable's name, what `owner` gives for a kernel's parameter, or what `member_owner` gives
        for another struct's member. The member is empty for a variable as a whole.
        """
        recipe = self.recipe
        queries = {(variable, ""): expr for variable, expr in recipe.symbols.items()}
        if not recipe.structs:
            return queries
        assignments = list(recipe.symbols.items())
        for kernel, launch in self.launches:
            for position, arg in enumerate(launch.call.args):
                assignments.append((self.owner(kernel, position), arg))
        for owner, expr in assignments:
            if array := recipe.arrays.get(expr.text):
                assignments += [(owner, item) for item in array.items]
            for member, value in recipe.structs.get(expr.text, {}).items():
                queries[owner, member] = value
                if value.text in recipe.structs or value.text in recipe.arrays:
                    assignments.append((member_owner(owner, member), value))
        return queries

    def owner(self, kernel: str, position: int) -> str:
        """Return a name for a kernel's parameter, which no C++ variable can have."""
        return f"{self.kernels.index(kernel)}:{position}"

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.recipe.name, describe(self.choices), str(self.arch))))

    def scope(self, bindings: Mapping[str, Value] | None = None) -> Scope:
        return Scope(self.recipe, {**self.constants, **(bindings or {})})

    @cached_property
    def _constant_scope(self) -> Scope:
        return self.scope()

    def dtype(self, arg: Arg) -> DType:
        return self._constant_scope.dtype(arg)

    @cached_property
    def known_dtypes(self) -> Mapping[str, DType]:
        """The dtypes that a compile-time value can name. Any other text is passed on as it is."""
        return _known_dtypes(self._constant_scope)

    def kind(self, expr: Expr) -> Kind:
        return self._constant_scope.kind(expr)


def configure(recipe: Recipe, choices: Mapping[str, Value], arch: Arch) -> Config:
    """Make `choices` for `recipe`. Every other variant and param takes its first value."""
    variants = {name: choices.get(name, values[0]) for name, values in recipe.variants.items()}
    params = {name: choices.get(name, values[0]) for name, values in recipe.params.items()}
    knobs = {name: choices[name] for name in recipe.knobs if choices.get(name, "auto") != "auto"}
    given = {**variants, **params, "arch": arch.number}
    scope = Scope(recipe, given).compile_time()
    if recipe.schedule:
        recipe = recipe.schedule.lower(scope, knobs)
        scope = Scope(recipe, given).compile_time()
    for arg in (*recipe.args, *recipe.scratch):
        dtype = scope.dtype(arg)  # which refuses one that is not a compile-time dtype
        if arg.name in recipe.dimensions and dtype.kind != "int":
            message = f"`{arg.name}` is a dimension, so it must be an integer"
            raise RecipeError(message, arg.dtype.where)
        if arg.is_complex and dtype.name not in COMPLEX_DTYPES:
            message = f"the parts of a complex number are f32 or f64, not {dtype}"
            hint = f"declare its parts as a last axis: `{dtype}[..., 2]`"
            raise RecipeError(message, arg.dtype.where, hint)
        if arg.default is not None:
            _check_default(arg, dtype)
    dtypes = _known_dtypes(scope)
    launches = tuple(
        (_kernel_name(launch, scope, dtypes), launch)
        for launch in recipe.launches
        if _may_run(launch, scope)
    )
    bounds = _bounds_by_kernel(launches, scope, arch)
    return Config(recipe, variants, params, arch, scope.values, launches, bounds, knobs)


def _check_default(arg: Arg, dtype: DType) -> None:
    try:
        dtype.encode_in_range(arg.default)
        fits = dtype.kind != "bool" or arg.default in (0, 1)
    except (OverflowError, struct.error):
        fits = False
    if not fits:
        message = f"the default of `{arg.name}`, {show(arg.default)}, does not fit {dtype}"
        raise RecipeError(message, arg.where)


def _may_run(launch: LaunchSpec, constants: Scope) -> bool:
    if launch.when is None or not constants.knows(launch.when):
        return True
    return bool(constants.value(launch.when))


def _bounds_by_kernel(
    launches: Sequence[tuple[str, LaunchSpec]], scope: Scope, arch: Arch
) -> dict[str, tuple[int, int]]:
    by_kernel: dict[str, tuple[int, int]] = {}
    for kernel, launch in launches:
        if not launch.bounds:
            continue
        bounds = _launch_bounds(launch.bounds, scope, arch)
        if by_kernel.setdefault(kernel, bounds) != bounds:
            message = f"another launch gives `{kernel}` other bounds"
            hint = "a kernel is compiled once, for all its launches"
            raise RecipeError(message, launch.bounds[0].where, hint)
    return by_kernel


def _launch_bounds(written: tuple[Expr, ...], scope: Scope, arch: Arch) -> tuple[int, int]:
    """Return the threads, and the blocks for each SM or else 0, if the architecture allows them."""
    for expr in written:
        scope.need_known(expr, "in `bounds`")
    threads = scope.integer(written[0], "`bounds`", least=1)
    blocks = scope.integer(written[1], "`bounds`", least=1) if len(written) == 2 else 0
    card = default_target(arch)
    if threads > card.threads_per_block:
        raise RecipeError(f"a block has at most {card.threads_per_block} threads", written[0].where)
    most = occupancy(BlockResources(threads, 1, 0), card).blocks
    if blocks > most:
        message = f"an SM of {arch} holds {most} block(s) of {threads} threads, not {blocks}"
        raise RecipeError(message, written[1].where)
    return threads, blocks


def configurations(
    recipe: Recipe,
    settings: Settings,
    arches: Iterable[Arch],
    cases: Sequence[Case] = (),
    all_params: bool = False,
) -> list[Config]:
    """Configure every variant, at the default params and at those that `settings` or `cases` name.

    With `all_params`, take the recipe's candidates too, or if it has none, every value of the
    params. A combination that `require` rules out is left out, unless that leaves nothing.
    """
    fixed = read_settings(recipe, settings, [*recipe.variants, *recipe.params, *recipe.knobs])
    spaces: dict[str, Sequence[Value | Data]] = dict(recipe.variants)
    pins = _pinned_params(recipe, cases)
    if all_params and recipe.tuning.candidates:
        pins += recipe.tuning.candidates
    elif all_params:
        spaces.update(recipe.params)
    spaces.update(fixed)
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


def _pinned_params(recipe: Recipe, cases: Sequence[Case]) -> list[Case]:
    """Return each distinct set of params' values that a case names, after the empty set."""
    distinct: dict[str, Case] = {"": {}}
    for case in cases:
        pinned = {name: case[name] for name in recipe.params if name in case}
        distinct[describe(pinned)] = pinned
    return list(distinct.values())


def _known_dtypes(scope: Scope) -> Mapping[str, DType]:
    return dtypes_known_with(map(scope.dtype, (*scope.recipe.args, *scope.recipe.scratch)))


def cpp_text(value: Value, dtypes: Mapping[str, DType]) -> str:
    """Return a compile-time value as C++ spells it."""
    if isinstance(value, bool):
        return str(value).lower()
    return dtypes[str(value)].ctype if value in dtypes else str(value)


def _kernel_name(launch: LaunchSpec, scope: Scope, dtypes: Mapping[str, DType]) -> str:
    """Return C++ such as `ns::kernel<float, 256>`, with the parameters' types for an overload."""
    call = launch.call
    name = call.kernel
    if call.template_args is not None:
        name += f"<{', '.join(_template_arg(arg, scope, dtypes) for arg in call.template_args)}>"
    if launch.overload:

        def substitute(match: re.Match[str]) -> str:
            word = match[0]
            return cpp_text(scope.values[word], dtypes) if word in scope.values else word

        name += f"({re.sub(IDENTIFIER, substitute, launch.overload.text)})"
    return name


def _template_arg(arg: Word, scope: Scope, dtypes: Mapping[str, DType]) -> str:
    """Return the value of a recipe's expression, or else C++ with the recipe's names replaced."""
    declared = value_names(scope.recipe)

    def substitute(match: re.Match[str]) -> str:
        name = match[0]
        if name in declared and name not in scope.values:
            where = arg.where.within(match.start(), len(name))
            raise runtime_error(name, "as a template argument", where)
        return cpp_text(scope.values.get(name, name), dtypes)

    substituted = re.sub(rf"(?<![\w:.]){IDENTIFIER}(?:\.{IDENTIFIER})*", substitute, arg.text)
    as_cpp = " ".join(substituted.split())
    try:
        expr = parse(arg.text, arg.where)
    except RecipeError:
        return as_cpp
    values = {**{name: name for name in dtypes}, **scope.values}
    if not expr.names <= values.keys():
        return as_cpp
    return cpp_text(evaluate(expr, values.__getitem__), dtypes)
