"""Decide which files `kbuild init` writes, and what they hold."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbuild.base.errors import KbuildError, UsageError, display_path, suggest
from kbuild.build.toolchain.cpp import KernelDeclaration
from kbuild.deliver.adopt.draft import Draft
from kbuild.deliver.adopt.preprocess import source_files
from kbuild.deliver.adopt.reading import read_drafts
from kbuild.deliver.adopt.repository import CUDA_SUFFIXES, Repository
from kbuild.deliver.adopt.source_index import SourceIndex
from kbuild.deliver.adopt.syntax import Function, text_of
from kbuild.recipe.model import Project
from kbuild.recipe.project import NOT_RECIPES, PROJECT_FILE, find_project

_STARTER = Path(__file__).parent / "starter"


@dataclass(frozen=True)
class NewFile:
    path: Path
    text: str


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


def has_kernels(folder: Path) -> bool:
    return next(_files_with_kernels(folder), None) is not None


def _files_with_kernels(folder: Path) -> Iterator[Path]:
    """Yield the `.cu` files first, since a header may not compile alone."""
    for file in sorted(source_files(folder, CUDA_SUFFIXES), key=lambda each: each.suffix):
        with contextlib.suppress(OSError):
            content = file.read_bytes() if file.is_file() else b""
            if b"__global__" in content or b"<<<" in content:
                yield file


def _find_kernels(
    repository: Repository, path: Path, warn: Callable[[str], None]
) -> list[tuple[SourceIndex, Function]]:
    """A kernel that several files include belongs to the first that launches it."""
    found: dict[object, tuple[SourceIndex, Function]] = {}
    for file in _files_with_kernels(path) if path.is_dir() else [path]:
        try:
            index = repository.index(file)
        except KbuildError as error:
            if file == path:
                raise
            warn(f"{display_path(file)} is left out: {error.message}")
            continue
        for kernel in index.kernels:
            key = kernel.declaration, text_of(kernel.body)
            earlier = found.get(key)
            if not earlier or (not earlier[0].calls_of(earlier[1]) and index.calls_of(kernel)):
                found[key] = index, kernel
    return list(found.values())


@dataclass(frozen=True)
class Adoption:
    """The recipes to write for a file or a folder."""

    project: Project
    project_files: list[NewFile]  # kbuild.toml, if there is none
    drafts: dict[Path, Iterator[Draft]]  # for each recipe, the ways to read its kernel's launch


def adopt(
    path: Path, wanted: Sequence[str], out: Path | None, warn: Callable[[str], None]
) -> Adoption:
    """Draft each `wanted` kernel, or all."""
    repository = Repository()
    kernels = _find_kernels(repository, path, warn)
    if not kernels:
        hint = "name the file that has the kernel's body, or its folder"
        raise UsageError(f"{display_path(path)} defines no __global__ function", hint=hint)
    project = find_project(out or Path())
    files = []
    if out:
        folder = out
    elif project.file:
        folder = project.recipes[0]
    else:
        folder = Path("recipes" if os.path.isdir("recipes") else ".")
        files.append(_starter(PROJECT_FILE, Path()))

    names = _recipe_names([kernel.declaration for _, kernel in kernels])
    matched: set[str] = set()
    drafts = {}
    for (index, kernel), name in zip(kernels, names, strict=True):
        spellings = {kernel.declaration.name, kernel.name, name}
        matched |= spellings
        if not wanted or spellings.intersection(wanted):
            drafts[folder / f"{name}.toml"] = read_drafts(repository, index, kernel)
    for name in wanted:
        if name not in matched:
            message = f"{display_path(path)} has no kernel `{name}`"
            raise UsageError(message, hint=suggest(name, names))
    return Adoption(project, files, drafts)
