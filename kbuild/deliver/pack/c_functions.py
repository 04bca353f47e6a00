"""What a C library's header declares for each recipe: its functions, enums and defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kbuild.base import shipped
from kbuild.base.errors import RecipeError
from kbuild.deliver.pack.contents import Contents, Variant
from kbuild.deliver.pack.names import identifier
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.backward import backward_of
from kbuild.recipe.cases import show
from kbuild.recipe.model import Arg, Recipe
from kbuild.runtime.dtypes import DTYPES, DType


@dataclass(frozen=True)
class CParameter:
    name: str
    type: str
    member: str  # of the union `kb_value`: "address", "integer" or "real"
    remark: str = ""

    @property
    def is_float(self) -> bool:
        return self.member == "real"

    @property
    def is_buffer(self) -> bool:
        return self.member == "address"


@dataclass(frozen=True)
class CFunction:
    recipe: Recipe
    name: str
    variants: Sequence[Variant]
    enums: Mapping[str, Mapping[str, int]]
    parameters: Sequence[CParameter]
    defaults: Mapping[str, str]  # each macro's name and value
    backward_of: Sequence[str]  # the functions whose gradients it gives
    has_strided_pair: bool = False

    @property
    def positions(self) -> dict[str, int]:
        return {parameter.name: position for position, parameter in enumerate(self.parameters)}

    @property
    def buffers(self) -> list[CParameter]:
        return [parameter for parameter in self.parameters if parameter.is_buffer]

    @property
    def strided_axes(self) -> dict[str, list[int]]:
        """The strides that any variant reads, whether the recipe or its schedule does so."""
        read: dict[str, set[int]] = {}
        for argument in (each for variant in self.variants for each in variant.arguments):
            read.setdefault(argument.name, set()).update(argument.strided_axes)
        return {name: sorted(axes) for name, axes in read.items() if axes}

    @property
    def optional_buffers(self) -> list[str]:
        return [arg.name for arg in self.recipe.args if arg.is_optional]


def c_type(dtype: DType) -> str | None:
    """Return the type as C spells it, or None if C has no such type."""
    if dtype.kind == "int":
        return f"{dtype.long_name}_t"
    return None if dtype.header else dtype.ctype


def _declaration(arg: Arg) -> str:
    marks = f"optional {arg.role}" if arg.is_optional else arg.role
    star = "*" if arg.has_leading_axes else ""
    return f"{marks} {arg.dtype.text}[{star}{', '.join(map(str, arg.shape or ()))}]"


def _parameter(arg: Arg, dtypes: set[DType]) -> CParameter:
    """`dtypes` are those that the argument has in the variants that are packed."""
    exact = c_type(next(iter(dtypes))) if len(dtypes) == 1 else None
    if arg.shape is not None:
        qualifier = "const " if arg.role == "in" else ""
        return CParameter(arg.name, f"{qualifier}{exact or 'void'}*", "address", _declaration(arg))
    if any(dtype.kind == "float" for dtype in dtypes):
        fits_float = all(dtype.kind == "float" and dtype.size <= 4 for dtype in dtypes)
        return CParameter(arg.name, "float" if fits_float else "double", "real")
    return CParameter(arg.name, exact or "int64_t", "integer")


def _parameters(recipe: Recipe, variants: Sequence[Variant]) -> dict[str, CParameter]:
    """Return the recipe's arguments, and then those of its dimensions that are not among them."""
    found = {}
    for arg in recipe.args:
        own = (each for variant in variants for each in variant.arguments if each.name == arg.name)
        dtypes = {DTYPES[each.dtype] for each in own}
        found[arg.name] = _parameter(arg, dtypes or {DTYPES["i64"]})  # a dimension has 64 bits
    for name in recipe.dimensions:
        found.setdefault(name, CParameter(name, "int64_t", "integer"))
    return found


def _enums(function: str, recipe: Recipe, variants: Sequence[Variant]) -> dict[str, dict[str, int]]:
    """Return each variant's constants. A value keeps its number whichever others are packed."""
    enums = {}
    for name, values in recipe.variants.items():
        packed = [value for value in values if any(v.choices[name] == value for v in variants)]
        prefix = f"{function}_{name}_"
        enums[name] = {identifier(prefix + show(v)).upper(): values.index(v) for v in packed}
        if len(enums[name]) < len(packed):
            message = f"two values of `{name}` would have the same name in C"
            raise RecipeError(message, recipe.where, "make them differ in letters or digits")
    return enums


def _constant(value: float) -> str:
    if isinstance(value, float):
        return repr(value).replace("inf", "INFINITY") if not math.isnan(value) else "NAN"
    if value >= 2**63:
        return f"UINT64_C({value})"
    return "INT64_MIN" if value == -(2**63) else str(int(value))


def _defaults(
    function: str, recipe: Recipe, parameters: Mapping[str, CParameter], taken: set[str]
) -> dict[str, str]:
    """`taken` has the header's other constants, and gains these."""
    defaults = {}
    for arg in recipe.args:
        if arg.default is None:
            continue
        macro = identifier(f"{function}_{arg.name}_default").upper()
        if macro in taken:
            message = f"the default of `{arg.name}` needs the name `{macro}` in C, which is taken"
            raise RecipeError(message, arg.where, "give the argument another name")
        taken.add(macro)
        defaults[macro] = f"(({parameters[arg.name].type}){_constant(arg.default)})"
    return defaults


def _with_strided_pair(function: CFunction, owners: Mapping[str, Recipe]) -> CFunction:
    """Add NAME_strided and NAME_strided_scratch. `owners` has the header's other names."""
    recipe = function.recipe
    for needed in (f"{function.name}_strided", f"{function.name}_strided_scratch"):
        if needed not in owners:
            continue
        # Where it is kbuild that reads the strides, a package that had the name keeps it.
        if recipe.path.is_relative_to(shipped.RECIPES) or not recipe.strided_axes:
            return function
        message = (
            f"`{recipe.name}` reads strides, so it needs the name `{needed}` in C, and so does"
            f" `{owners[needed].name}`"
        )
        hint = "rename the recipe or the variant whose name has `strided`"
        raise RecipeError(message, owners[needed].where, hint)
    return replace(function, has_strided_pair=True)


def c_functions(contents: Contents) -> list[CFunction]:
    names, owners, enums = {}, {}, {}
    forwards: dict[str, list[str]] = {}
    for recipe, variants in contents.functions:
        names[recipe.name] = name = f"{contents.name}_{identifier(recipe.name)}"
        for suffix in ("", "_scratch", *(f"_{variant}" for variant in recipe.variants)):
            owners[name + suffix] = recipe
        enums[recipe.name] = _enums(f"{contents.name}_{recipe.name}", recipe, variants)
        if backward := backward_of(recipe, SCHEDULES):
            forwards.setdefault(backward.name, []).append(name)
    constants = {name for own in enums.values() for enum in own.values() for name in enum}

    functions = []
    for recipe, variants in contents.functions:
        name, parameters = names[recipe.name], _parameters(recipe, variants)
        function = CFunction(
            recipe,
            name,
            variants,
            enums[recipe.name],
            list(parameters.values()),
            _defaults(name, recipe, parameters, constants),
            forwards.get(recipe.name, ()),
        )
        functions.append(
            _with_strided_pair(function, owners) if function.strided_axes else function
        )
    return functions
