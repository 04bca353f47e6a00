"""Which files `kbuild init` writes. It never replaces one."""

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
    if os.path.lexists(folder / PROJECT_FILE):
        hint = "to add a recipe, run `kbuild init FILE.cu`"
        raise UsageError(f"{display_path(folder / PROJECT_FILE)} already exists", hint=hint)
    # A `recipes` folder would hide the recipes that are already here.
    has_recipes = any(path.name not in NOT_RECIPES for path in folder.glob("*.toml"))
    examples = () if has_recipes else ("scale.toml", "scale.cu")
    return [_starter(PROJECT_FILE, folder), *(_starter(n, folder / "recipes") for n in examples)]


def _stems(kernels: Sequence[KernelDeclaration]) -> list[str]:
    short = [kernel.name.rpartition("::")[2] for kernel in kernels]
    seen, stems = Counter(Path(name).stem for name in NOT_RECIPES), []
    for kernel, name in zip(kernels, short, strict=True):
        stem = name if short.count(name) == 1 else re.sub(r"\W+", "_", kernel.name)
        seen[stem] += 1
        stems.append(stem if seen[stem] == 1 else f"{stem}_{seen[stem]}")
    return stems


def adopt(file: Path, wanted: Sequence[str], out: Path | None) -> list[NewFile]:
    """A draft for each of the `wanted` kernels, or for all; and a project, if there is none."""
    survey = SourceIndex(file)
    if not survey.kernels:
        hint = "write the recipe by hand if a macro makes the kernel"
        raise UsageError(f"{display_path(file)} defines no __global__ function", hint=hint)
    project = find_project(out or Path())
    folder = out or (
        project.recipes[0] if project.file else Path("recipes" if os.path.isdir("recipes") else ".")
    )
    files = [] if project.file or out else [_starter(PROJECT_FILE, Path())]
    stems, source = _stems(survey.kernels), os.path.relpath(file, folder)
    known = [
        {k.name, k.name.rpartition("::")[2], s} for k, s in zip(survey.kernels, stems, strict=True)
    ]
    if unknown := [name for name in wanted if not any(name in each for each in known)]:
        raise UsageError(
            f"{display_path(file)} has no kernel `{unknown[0]}`", hint=suggest(unknown[0], stems)
        )
    for kernel, stem, names in zip(survey.kernels, stems, known, strict=True):
        if not wanted or names & set(wanted):
            is_overloaded = sum(other.name == kernel.name for other in survey.kernels) > 1
            files.append(
                NewFile(
                    folder / f"{stem}.toml",
                    RecipeDraft(survey, kernel).text(source, is_overloaded),
                    kernel,
                )
            )
    return files
