"""Check that a package's names suit both Python and C."""

from __future__ import annotations

import keyword
import re
import sys
from collections.abc import Iterable

from packaging.version import InvalidVersion, Version

from kbuild.base.errors import RecipeError, UsageError
from kbuild.recipe.model import Recipe

_TAKEN = ("load", "error", "version", "manifest", "annotations", "ArgumentError", "DeviceError")


def identifier(text: str) -> str:
    plain = re.sub(r"\W", "_", text, flags=re.ASCII)
    return f"{plain}_" if keyword.iskeyword(plain) else plain


def check_package(name: str, version: str) -> tuple[str, str]:
    """Return the name as a module spells it, and the version in its normal form."""
    module = re.sub(r"[-_. ]+", "_", name).lower()
    is_taken = keyword.iskeyword(module) or module in (*sys.stdlib_module_names, "kbuild", "kb")
    if is_taken or not re.fullmatch(r"[a-z](?:[a-z0-9_]{0,98}[a-z0-9])?", module):
        hint = "pass --name with ASCII letters, digits and `_`, that no standard module has"
        raise UsageError(f"`{name}` cannot be a package's name", hint=hint)
    try:
        return module, str(Version(version))
    except InvalidVersion:
        hint = "pass --version, such as 1.2.0"
        raise UsageError(f"`{version}` cannot be a package's version", hint=hint) from None


def check_functions(recipes: Iterable[Recipe]) -> None:
    owners = dict.fromkeys(_TAKEN, "the package itself")
    for recipe in recipes:
        name = identifier(recipe.name)
        if not name[0].isalpha():
            message = f"`{recipe.name}` cannot be a function's name"
            raise RecipeError(message, recipe.where, "start `name` with an ASCII letter")
        for needed in (
            name,
            f"{name}_scratch",
            *(f"{name}_{variant}" for variant in recipe.variants),
        ):
            if needed in owners:
                message = f"`{recipe.name}` needs the name `{needed}`, and so does {owners[needed]}"
                raise RecipeError(message, recipe.where, "give it another `name`")
            owners[needed] = f"`{recipe.name}`"
