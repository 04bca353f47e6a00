"""A package as a C library over the driver API."""

from __future__ import annotations

import re
import struct
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from kbuild.base.errors import RecipeError
from kbuild.build.toolchain.cpp import c_string
from kbuild.deliver.pack.contents import Contents, Variant
from kbuild.deliver.pack.names import fill, identifier
from kbuild.deliver.pack.spelling import CSpeller
from kbuild.hardware.target import TARGET_NAMES
from kbuild.recipe.cases import show
from kbuild.recipe.model import Arg, Recipe
from kbuild.runtime.choice import SPLIT_REACH
from kbuild.runtime.driver import map_type
from kbuild.runtime.dtypes import DTYPES

_C_TYPES = {name: f"{dtype.long_name}_t" for name, dtype in DTYPES.items() if dtype.kind == "int"}
_C_TYPES |= {"f32": "float", "f64": "double", "bool": "bool"}


@dataclass(frozen=True)
class _Parameter:
    name: str
    type: str
    member: str  # of `kb_value`
    remark: str


def _parameter(arg: Arg, dtypes: set[str]) -> _Parameter:
    own = _C_TYPES.get(min(dtypes)) if len(dtypes) == 1 else None
    if arg.shape is not None:
        remark = f"{arg.role} {arg.dtype.text}[{', '.join(map(str, arg.shape))}]"
        return _Parameter(arg.name, f"{'const ' * (arg.role == 'in')}{own or 'void'}*", "p", remark)
    if any(DTYPES[name].kind == "float" for name in dtypes):
        return _Parameter(
            arg.name, "float" if dtypes <= {"f16", "bf16", "f32"} else "double", "f", ""
        )
    return _Parameter(arg.name, own or "int64_t", "i", "")


def _parameters(recipe: Recipe, variants: Sequence[Variant]) -> list[_Parameter]:
    """The recipe's arguments, and then those of its dimensions that are not among them."""
    found = {}
    for arg in recipe.args:
        dtypes = {each.dtype for v in variants for each in v.arguments if each.name == arg.name}
        found[arg.name] = _parameter(arg, dtypes or {"i64"})
    extra = [
        _Parameter(name, "int64_t", "i", "") for name in recipe.dimensions if name not in found
    ]
    return [*found.values(), *extra]


def _enums(package: str, recipe: Recipe, variants: Sequence[Variant]) -> dict[str, dict[str, int]]:
    """For each variant, its constants. A value keeps its number whichever others are packed."""
    enums = {}
    for name, values in recipe.variants.items():
        packed = [value for value in values if any(v.choices[name] == value for v in variants)]
        prefix = f"{package}_{recipe.name}_{name}_"
        enums[name] = {identifier(prefix + show(v)).upper(): values.index(v) for v in packed}
        if len(enums[name]) < len(packed):
            message = f"two values of `{name}` would have the same name in C"
            raise RecipeError(message, recipe.where, "make them differ in letters or digits")
    return enums


def _words(data: bytes) -> str:
    """As 64-bit words, which are aligned and quick to compile, with a zero to end PTX."""
    words = struct.iter_unpack("<Q", data + bytes(8 - len(data) % 8))
    return textwrap.fill(" ".join(f"{word:#x}," for (word,) in words), 2000, break_on_hyphens=False)


def _comment(text: str) -> str:
    return re.sub(r"[^ -~]|\\|(?<=\*)/|(?<=/)\*|(?<=\?)\?", " ", text)


def library_files(contents: Contents) -> dict[str, bytes]:
    parameters = {
        recipe.name: _parameters(recipe, variants) for recipe, variants in contents.functions
    }
    functions = [
        {
            "recipe": recipe,
            "name": f"{contents.name}_{identifier(recipe.name)}",
            "variants": variants,
            "enums": _enums(contents.name, recipe, variants),
            "parameters": parameters[recipe.name],
        }
        for recipe, variants in contents.functions
    ]
    places = {
        name: {each.name: index for index, each in enumerate(own)}
        for name, own in parameters.items()
    }
    filters: dict[str, object] = {"string": c_string, "words": _words, "comment": _comment}
    filters["value"] = lambda name, speller: speller.name(name)
    values = {
        "package": contents,
        "functions": functions,
        "places": places,
        "spellers": list(map(CSpeller, contents.scripts)),
        "reals": {
            name: [each.name for each in own if each.member == "f"]
            for name, own in parameters.items()
        },
        "dtypes": DTYPES,
        "map_type": map_type,
        "split_reach": SPLIT_REACH,
        "limits": [name.removeprefix("target.") for name in TARGET_NAMES],
    }
    names = {"header.h.j2": f"{contents.name}.h", "source.c.j2": f"{contents.name}.c"}
    names["CMakeLists.txt.j2"] = "CMakeLists.txt"
    return {file: fill(template, filters, **values) for template, file in names.items()}
