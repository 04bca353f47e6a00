"""`kbuild.toml`, and finding recipes by name or path."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

import tomli

from kbuild.base import shipped
from kbuild.base.errors import KbuildError, Location, RecipeError, UsageError, display_path, suggest
from kbuild.base.files import read_text
from kbuild.recipe import keys, values
from kbuild.recipe.caches import from_environment, read_remote, read_size
from kbuild.recipe.document import MOST_BYTES, Node
from kbuild.recipe.flags import read_flags
from kbuild.recipe.loader import DERIVED_SUFFIX, derived_backward, load_recipe
from kbuild.recipe.model import CUDA_MAJORS, Project, Recipe
from kbuild.recipe.schedule import Schedules

PROJECT_FILE = "kbuild.toml"
NOT_RECIPES = (PROJECT_FILE, "pyproject.toml")


def find_project(start: Path) -> Project:
    """Return the project of the nearest `kbuild.toml` at or above `start`."""
    start = Path(os.path.abspath(start))
    for folder in (start, *start.parents):
        if os.path.isfile(folder / PROJECT_FILE):
            return _load_project(folder / PROJECT_FILE)
    return Project()


def _load_project(file: Path) -> Project:
    table = Node.load(file).table(keys.PROJECT)
    root = file.parent

    def folders(key: str) -> tuple[Path, ...]:
        if table.get(key) is None and (root / key).is_dir():
            return (root / key,)
        return values.folders(table, key)

    limit = table.get("cache_limit")
    return Project(
        file=file,
        recipes=folders("recipes") or (root,),
        templates=folders("templates"),
        include=values.folders(table, "include"),
        libraries=table.optional("libraries", values.words) or (),
        arch=values.architectures(table),
        flags=read_flags(table),
        cache=table.optional("cache", lambda node: values.path_from(root, node)),
        name=table.text("name"),
        version=table.text("version"),
        license=" ".join(table.text("license").split()),
        modules=tuple(map(values.word, table.many("modules"))),
        requires=tuple(map(values.word, table.many("requires"))),
        cuda=table.optional("cuda", lambda node: _read_cuda(str(node.value), node.where)),
        cache_limit=read_size(str(limit.value), limit.where) if limit else Project.cache_limit,
        remote=table.optional("remote", lambda node: read_remote(node, root)),
    )


def _read_cuda(text: str, where: Location) -> int:
    if text not in map(str, CUDA_MAJORS):
        hint = f"write {' or '.join(map(str, CUDA_MAJORS))}; CUDA_HOME chooses among toolkits"
        raise RecipeError(f"`{text}` is not a major version of CUDA that kbuild uses", where, hint)
    return int(text)


def cuda_of(project: Project) -> int | None:
    """Return the major version of CUDA that is asked for. KBUILD_CUDA replaces the project's."""
    text, where = from_environment("KBUILD_CUDA")
    return _read_cuda(text, where) if text else project.cuda


def recipe_files(folders: Iterable[Path]) -> list[Path]:
    return [
        file
        for folder in folders
        for file in sorted(folder.glob("*.toml"))
        if file.name not in NOT_RECIPES and not file.name.startswith(".")
    ]


def _declared_name(file: Path) -> str:
    try:
        text = read_text(file, MOST_BYTES)
        return str(tomli.loads(text).get("name", file.stem)) if "name" in text else file.stem
    except (RecipeError, ValueError, RecursionError):
        return file.stem  # loading the recipe reports the fault


def recipe_names(project: Project) -> list[str]:
    return sorted(_files_by_name((*project.recipes, shipped.RECIPES)))


def _files_by_name(folders: tuple[Path, ...]) -> dict[str, list[Path]]:
    named: dict[str, list[Path]] = {}
    for file in recipe_files(folders):
        named.setdefault(_declared_name(file), []).append(file)
    return named


def one_recipe(
    name: str, project: Project, schedules: Schedules, base: Path, where: Location | None
) -> Recipe:
    """Return the one recipe that `name` means. An error points at `where`, which names it."""
    recipe, *others = find_recipe(name, project, schedules, base)
    if isinstance(recipe, KbuildError):
        raise recipe if recipe.where else RecipeError(recipe.message, where, recipe.hint)
    if others:
        raise RecipeError("this must be one recipe, not a folder", where)
    return recipe


def find_recipe(
    name: str,
    project: Project,
    schedules: Schedules,
    base: Path = Path(),
    files_by_name: Callable[[tuple[Path, ...]], dict[str, list[Path]]] = _files_by_name,
) -> list[Recipe | KbuildError]:
    """Load what a command-line word means: a recipe's name, or a file or folder from `base`."""
    path = base / name
    is_path = name.lower().endswith(".toml") or os.sep in name or name in (".", "..")
    if derived := _derived_backward(name, is_path, project, schedules, base, files_by_name):
        return derived
    if is_path:
        if not os.path.exists(path):
            files = recipe_files([path.parent])
            siblings = [str(Path(name).with_name(file.name)) for file in files]
            return [UsageError(f"there is no file `{name}`", hint=suggest(name, siblings))]
    else:
        known: set[str] = set()
        for folders in (project.recipes, (shipped.RECIPES,)):
            named = files_by_name(folders)
            if name in named:
                return _load_all(named[name], project, schedules)
            known.update(named)
        if os.path.isfile(f"{path}.toml"):
            path = Path(f"{path}.toml")
        elif not os.path.isdir(path):
            return [UsageError(f"no recipe is named `{name}`", hint=suggest(name, known))]
    if not path.is_dir():
        return _load_all([path], find_project(path.parent), schedules)
    found = _load_folder(path, schedules)
    return found or [UsageError(f"there are no recipes in `{name}`")]


def _derived_backward(
    name: str,
    is_path: bool,
    project: Project,
    schedules: Schedules,
    base: Path,
    files_by_name: Callable[[tuple[Path, ...]], dict[str, list[Path]]],
) -> list[Recipe | KbuildError]:
    """Load what `name` means if that is a derived backward, which has no file."""
    stem = name.removesuffix(".toml")
    if not stem.endswith(DERIVED_SUFFIX) or os.path.exists(base / f"{stem}.toml"):
        return []
    if not is_path and name in files_by_name(project.recipes):
        return []
    forward_name = stem.removesuffix(DERIVED_SUFFIX) + name.removeprefix(stem)
    forward = find_recipe(forward_name, project, schedules, base, files_by_name)[0]
    if isinstance(forward, KbuildError):
        return [] if isinstance(forward, UsageError) else [forward]
    try:
        return [derived_backward(forward)] if forward.derives_backward else []
    except KbuildError as error:
        return [error]


def _load_folder(folder: Path, schedules: Schedules) -> list[Recipe | KbuildError]:
    """Load the recipes in `folder`. A project's top folder stands for all the project's recipes."""
    project = find_project(folder)
    is_top = project.file is not None and project.file.parent.samefile(folder)
    return _load_all(recipe_files(project.recipes if is_top else [folder]), project, schedules)


def _load_all(
    files: Iterable[Path], project: Project, schedules: Schedules
) -> list[Recipe | KbuildError]:
    """Return each file's recipe, or what is wrong with it."""
    loaded: list[Recipe | KbuildError] = []
    first_files: dict[str, Path] = {}
    for file in files:
        try:
            recipe = load_recipe(file, project, schedules)
            first = first_files.setdefault(recipe.name, file)
            if first != file:
                message = f"{display_path(first)} is also named `{recipe.name}`"
                raise RecipeError(message, recipe.where, "rename one of them")
            loaded.append(recipe)
        except KbuildError as error:
            loaded.append(error)
    return loaded


def select_recipes(
    names: Sequence[str], project: Project, schedules: Schedules
) -> list[Recipe | KbuildError]:
    """Load the recipes that a command names or, with no names, all those of the project."""
    if names:
        files_by_name = cache(_files_by_name)  # so that each folder is read once for all the names
        found = []
        for name in dict.fromkeys(names):
            found += find_recipe(name, project, schedules, files_by_name=files_by_name)
        return found
    if project.file is None:
        hint = "name a recipe (see `kbuild list`), or start a project with `kbuild init`"
        raise UsageError(f"there is no {PROJECT_FILE} here or above", hint=hint)
    files = recipe_files(project.recipes)
    if not files:
        folders = ", ".join(map(display_path, project.recipes))
        raise UsageError("the project has no recipes", hint=f"put a .toml recipe in {folders}")
    return _load_all(files, project, schedules)


def available_recipes(project: Project, schedules: Schedules) -> list[Recipe | KbuildError]:
    """Load the project's recipes, then the shipped recipes whose names it does not use."""
    own = _load_all(recipe_files(project.recipes), project, schedules)
    taken = {recipe.name for recipe in own if isinstance(recipe, Recipe)}
    others = [file for file in recipe_files([shipped.RECIPES]) if file.stem not in taken]
    return own + _load_all(others, project, schedules)
