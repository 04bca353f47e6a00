"""`kbuild.toml`, and finding recipes by name or path."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path

import tomli

from kbuild.base import shipped
from kbuild.base.errors import KbuildError, Location, RecipeError, UsageError, display_path, suggest
from kbuild.base.files import read_text
from kbuild.recipe import keys, values
from kbuild.recipe.caches import read_remote, read_size
from kbuild.recipe.document import MOST_BYTES, Node
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project, Recipe

PROJECT_FILE = "kbuild.toml"
NOT_RECIPES = (PROJECT_FILE, "pyproject.toml")


def find_project(start: Path) -> Project:
    """The project of the nearest `kbuild.toml` at or above `start`."""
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
        return values.folders(table, key, root)

    local, limit, remote = map(table.get, ("cache", "cache_limit", "remote"))
    return Project(
        file=file,
        recipes=folders("recipes") or (root,),
        templates=folders("templates"),
        include=values.folders(table, "include", root),
        arch=values.architectures(table),
        flags=values.flags(table),
        cache=values.path_from(root, local) if local else None,
        name=table.text("name"),
        version=table.text("version"),
        cache_limit=read_size(str(limit.value), limit.where) if limit else Project.cache_limit,
        remote=read_remote(remote, root) if remote else None,
    )


def _files(folders: Iterable[Path]) -> list[Path]:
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
    return sorted(_by_name((*project.recipes, shipped.RECIPES)))


def _by_name(folders: tuple[Path, ...]) -> dict[str, list[Path]]:
    named: dict[str, list[Path]] = {}
    for file in _files(folders):
        named.setdefault(_declared_name(file), []).append(file)
    return named


def one_recipe(name: str, project: Project, base: Path, where: Location | None) -> Recipe:
    """`where` is the place that names it."""
    recipe, *others = find_recipe(name, project, base)
    if isinstance(recipe, KbuildError):
        raise recipe if recipe.where else RecipeError(recipe.message, where, recipe.hint)
    if others:
        raise RecipeError("this must be one recipe, not a folder", where)
    return recipe


def find_recipe(
    name: str,
    project: Project,
    base: Path = Path(),
    by_name: Callable[[tuple[Path, ...]], dict[str, list[Path]]] = _by_name,
) -> list[Recipe | KbuildError]:
    """What one command-line word means: a file or folder from `base`, or a recipe's name."""
    path = base / name
    if name.lower().endswith(".toml") or os.sep in name or name in (".", ".."):
        if not os.path.exists(path):
            siblings = [str(Path(name).with_name(file.name)) for file in _files([path.parent])]
            return [UsageError(f"there is no file `{name}`", hint=suggest(name, siblings))]
    else:
        known: list[str] = []
        for folders in (project.recipes, (shipped.RECIPES,)):
            if name in (named := by_name(folders)):
                return load_all(named[name], project)
            known += named
        if os.path.isfile(f"{path}.toml"):
            path = Path(f"{path}.toml")
        elif not os.path.isdir(path):
            return [UsageError(f"no recipe is named `{name}`", hint=suggest(name, set(known)))]
    if not path.is_dir():
        return load_all([path], find_project(path.parent))
    owner = find_project(path)
    is_root = owner.file is not None and owner.file.parent.samefile(path)
    found = load_all(_files(owner.recipes if is_root else [path]), owner)
    return found or [UsageError(f"there are no recipes in `{name}`")]


def load_all(files: Iterable[Path], project: Project) -> list[Recipe | KbuildError]:
    """Each file's recipe, or what is wrong with it."""
    loaded: list[Recipe | KbuildError] = []
    owners: dict[str, Path] = {}
    for file in files:
        try:
            recipe = load_recipe(file, project)
            if (owner := owners.setdefault(recipe.name, file)) != file:
                message = f"{display_path(owner)} is also named `{recipe.name}`"
                raise RecipeError(message, recipe.where, "rename one of them")
            loaded.append(recipe)
        except KbuildError as error:
            loaded.append(error)
    return loaded


def select_recipes(names: Sequence[str], project: Project) -> list[Recipe | KbuildError]:
    """The recipes that a command names; with no names, the whole project."""
    if names:
        find = partial(find_recipe, project=project, by_name=cache(_by_name))
        return [found for name in dict.fromkeys(names) for found in find(name)]
    if project.file is None:
        hint = "name a recipe (see `kbuild list`), or start a project with `kbuild init`"
        raise UsageError(f"there is no {PROJECT_FILE} here or above", hint=hint)
    if not (files := _files(project.recipes)):
        folders = ", ".join(map(display_path, project.recipes))
        raise UsageError("the project has no recipes", hint=f"put a .toml recipe in {folders}")
    return load_all(files, project)


def available_recipes(project: Project) -> list[Recipe | KbuildError]:
    """The project's recipes, then the shipped ones that they do not hide."""
    own = load_all(_files(project.recipes), project)
    hidden = {recipe.name for recipe in own if isinstance(recipe, Recipe)}
    others = [file for file in _files([shipped.RECIPES]) if file.stem not in hidden]
    return own + load_all(others, project)
