"""Decide which files `kbuild init` writes, and what they hold."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kbuild.base.errors import UsageError, display_path, suggest
from kbuild.build.toolchain.cpp import KernelDeclaration
from kbuild.deliver.adopt.draft import RecipeDraft
from kbuild.deliver.adopt.source_index import SourceIndex
from kbuild.recipe.project import NOT_RECIPES, PROJECT_FILE, find_project

_STARTER = Path(__file__).parent / "starter"


@dataclass(frozen=True)
class NewFile:
    path: Path
    text: str
    kernel: KernelDeclaration | None = None


def _starter(name: str, folder: Path) -> NewFile:
    return NewFile(folder / name, (_STARTER / name).read_text())


def start(folder: Path) -> list[NewFile]:
    """Return the files of a new project: kbuild.toml, and an example if it has no recipes."""
    if os.path.lexists(folder / PROJECT_FILE):
        hint = "to add a recipe, run `kbuild init FILE.cu`"
        raise UsageError(f"{display_path(folder / PROJECT_FILE)} already exists", hint=hint)
    # A `recipes` folder would hide the recipes that are already here.
    has_recipes = any(path.name not in NOT_RECIPES for path in folder.glob("*.toml"))
    examples = () if has_recipes else ("scale.toml", "scale.cu")
    return [_starter(PROJECT_FILE, folder), *(_starter(n, folder / "recipes") for n in examples)]


def _recipe_names(kernels: Sequence[KernelDeclaration]) -> list[str]:
    """Name each kernel's recipe after it, adding its namespace or a number where names clash."""
    short_names = [kernel.name.rpartition("::")[2] for kernel in kernels]
    uses = Counter(Path(name).stem for name in NOT_RECIPES)
    names = []
    for kernel, short in zip(kernels, short_names, strict=True):
        name = short if short_names.count(short) == 1 else re.sub(r"\W+", "_", kernel.name)
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}_{uses[name]}")
    return names


def adopt(file: Path, wanted: Sequence[str], out: Path | None) -> list[NewFile]:
    """Return a draft for each `wanted` kernel, or for all; and kbuild.toml, if there is none."""
    index = SourceIndex(file)
    if not index.kernels:
        hint = "write the recipe by hand if a macro makes the kernel"
        raise UsageError(f"{display_path(file)} defines no __global__ function", hint=hint)
    project = find_project(out or Path())
    files = []
    if out:
        folder = out
    elif project.file:
        folder = project.recipes[0]
    else:
        folder = Path("recipes" if os.path.isdir("recipes") else ".")
        files.append(_starter(PROJECT_FILE, Path()))

    source = os.path.relpath(file, folder)
    names = _recipe_names(index.kernels)
    matched: set[str] = set()
    for kernel, name in zip(index.kernels, names, strict=True):
        spellings = {kernel.name, kernel.name.rpartition("::")[2], name}
        matched |= spellings
        if not wanted or spellings.intersection(wanted):
            is_overloaded = sum(other.name == kernel.name for other in index.kernels) > 1
            text = RecipeDraft(index, kernel).text(source, is_overloaded)
            files.append(NewFile(folder / f"{name}.toml", text, kernel))
    for name in wanted:
        if name not in matched:
            message = f"{display_path(file)} has no kernel `{name}`"
            raise UsageError(message, hint=suggest(name, names))
    return files
