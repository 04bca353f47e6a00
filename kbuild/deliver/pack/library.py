"""A package as a C library over the driver API."""

from __future__ import annotations

import re
import struct
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.base.errors import RecipeError
from kbuild.build.toolchain.cpp import c_string
from kbuild.deliver.pack.contents import Contents, Variant
from kbuild.deliver.pack.names import fill, identifier
from kbuild.deliver.printers.c import CPrinter
from kbuild.hardware.target import TARGET_NAMES
from kbuild.plan.planner.artifact_planner import ArtifactPlanner
from kbuild.recipe.cases import show
from kbuild.recipe.model import Arg, Recipe
from kbuild.runtime.arithmetic import explain
from kbuild.runtime.choice import SCHEDULE_REACH
from kbuild.runtime.dtypes import DTYPES, DType, dtype_name


@dataclass(frozen=True)
class _CParameter:
    name: str
    type: str
    member: str  # of the union `kb_value`: "address", "integer" or "real"
    remark: str = ""

    @property
    def is_float(self) -> bool:
        return self.member == "real"


@dataclass(frozen=True)
class _CFunction:
    recipe: Recipe
    name: str
    variants: Sequence[Variant]
    enums: Mapping[str, Mapping[str, int]]
    parameters: Sequence[_CParameter]

    @property
    def positions(self) -> dict[str, int]:
        return {parameter.name: position for position, parameter in enumerate(self.parameters)}


class _Word(NamedTuple):
    """An entry of `kb_words`, in arithmetic.c."""

    text: str
    dtype: int
    dtype_bytes: int


def _c_type(dtype: DType) -> str | None:
    """Return the type as C spells it, or None if C has no such type."""
    if dtype.kind == "int":
        return f"{dtype.long_name}_t"
    return None if dtype.header else dtype.ctype


def _parameter(arg: Arg, dtypes: set[DType]) -> _CParameter:
    """`dtypes` are those that the argument has in the variants that are packed."""
    exact = _c_type(next(iter(dtypes))) if len(dtypes) == 1 else None
    if arg.shape is not None:
        qualifier = "const " if arg.role == "in" else ""
        remark = f"{arg.role} {arg.dtype.text}[{', '.join(map(str, arg.shape))}]"
        return _CParameter(arg.name, f"{qualifier}{exact or 'void'}*", "address", remark)
    if any(dtype.kind == "float" for dtype in dtypes):
        fits_float = all(dtype.kind == "float" and dtype.size <= 4 for dtype in dtypes)
        return _CParameter(arg.name, "float" if fits_float else "double", "real")
    return _CParameter(arg.name, exact or "int64_t", "integer")


def _parameters(recipe: Recipe, variants: Sequence[Variant]) -> list[_CParameter]:
    """Return the recipe's arguments, and then those of its dimensions that are not among them."""
    found = {}
    for arg in recipe.args:
        own = (each for variant in variants for each in variant.arguments if each.name == arg.name)
        dtypes = {DTYPES[each.dtype] for each in own}
        found[arg.name] = _parameter(arg, dtypes or {DTYPES["i64"]})  # a dimension has 64 bits
    for name in recipe.dimensions:
        found.setdefault(name, _CParameter(name, "int64_t", "integer"))
    return list(found.values())


def _enums(package: str, recipe: Recipe, variants: Sequence[Variant]) -> dict[str, dict[str, int]]:
    """Return each variant's constants. A value keeps its number whichever others are packed."""
    enums = {}
    for name, values in recipe.variants.items():
        packed = [value for value in values if any(v.choices[name] == value for v in variants)]
        prefix = f"{package}_{recipe.name}_{name}_"
        enums[name] = {identifier(prefix + show(v)).upper(): values.index(v) for v in packed}
        if len(enums[name]) < len(packed):
            message = f"two values of `{name}` would have the same name in C"
            raise RecipeError(message, recipe.where, "make them differ in letters or digits")
    return enums


def _as_uint64(data: bytes) -> str:
    """Spell bytes as 64-bit words, which are aligned and quick to compile. A zero ends PTX."""
    words = struct.iter_unpack("<Q", data + bytes(8 - len(data) % 8))
    return textwrap.fill(" ".join(f"{word:#x}," for (word,) in words), 2000, break_on_hyphens=False)


def _comment(text: str) -> str:
    """Blank out whatever could end a C comment, or continue it."""
    return re.sub(r"[^ -~]|\\|(?<=\*)/|(?<=/)\*|(?<=\?)\?", " ", text)


_FILTERS: dict[str, object] = {"string": c_string, "as_uint64": _as_uint64, "comment": _comment}


def _inputs(planner: ArtifactPlanner, function: _CFunction) -> dict[str, str]:
    """Return the C expression for each value that the planner starts from."""
    positions = function.positions
    inputs = {}
    for name in planner.recipe_planner.inputs:
        if name in positions:
            member = function.parameters[positions[name]].member
            inputs[name] = f"call->values[{positions[name]}].{member}"
        elif name.endswith(".alignment"):
            position = positions[name.removesuffix(".alignment")]
            inputs[name] = f"kb_alignment(call->values[{position}].address)"
        elif name != "target.name":  # only messages use that, and they read it from the card
            inputs[name] = f"call->card.{name.removeprefix('target.')}"
    return inputs


def _word_table(words: Mapping[str, int]) -> list[_Word]:
    table = []
    for text in words:
        dtype = DTYPES.get(dtype_name(text))
        table.append(_Word(text, words[dtype.name], dtype.size) if dtype else _Word(text, 0, 0))
    return table


def library_files(contents: Contents) -> dict[str, bytes]:
    functions = {
        recipe.name: _CFunction(
            recipe,
            f"{contents.name}_{identifier(recipe.name)}",
            variants,
            _enums(contents.name, recipe, variants),
            _parameters(recipe, variants),
        )
        for recipe, variants in contents.functions
    }
    words = {text: index for index, text in enumerate(("", *DTYPES))}
    planners = []
    for number, planner in enumerate(contents.planners):
        config = planner.config
        function = functions[config.recipe.name]
        source = fill(
            "planner.c.j2",
            _FILTERS,
            c=CPrinter(planner, words),
            number=number,
            image=contents.image_of(config),
            inputs=_inputs(planner, function),
            positions=function.positions,
            scalars={name: config.dtype(arg) for name, arg in config.recipe.scalars.items()},
        )
        planners.append(source.decode())
    values = {
        "package": contents,
        "functions": list(functions.values()),
        "planners": planners,
        "words": _word_table(words),
        "failures": {
            "overflow": explain(OverflowError())[0],
            "division": explain(ZeroDivisionError())[0],
            "integers": explain(TypeError())[0],
        },
        "schedule_reach": SCHEDULE_REACH,
        "limits": [name.removeprefix("target.") for name in TARGET_NAMES],
    }
    files = {
        f"{contents.name}.h": "header.h.j2",
        f"{contents.name}.c": "source.c.j2",
        "CMakeLists.txt": "CMakeLists.txt.j2",
    }
    return {file: fill(template, _FILTERS, **values) for file, template in files.items()}
