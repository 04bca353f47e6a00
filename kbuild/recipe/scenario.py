"""A scenario: recipes that run at the same time, on several streams."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kbuild.base import shipped
from kbuild.base.errors import Location, RecipeError, UsageError, suggest
from kbuild.recipe import values
from kbuild.recipe.cases import read_binding, settable, show
from kbuild.recipe.document import Node
from kbuild.recipe.expr import Expr
from kbuild.recipe.model import Project, Recipe, Word
from kbuild.recipe.project import find_project, one_recipe

FOLDER = "scenarios"  # inside a folder of recipes
AUTO, DEFAULT = "auto", "default"
MOST_REPEATS = 100_000
_KEYS = ("description", "carveout", "run", "require")
_RUN_KEYS = ("name", "recipe", "set", "stream", "priority", "repeats", "carveout")

Carveout = Expr | str  # an expression as in a launch, AUTO or DEFAULT


@dataclass(frozen=True)
class Run:
    name: str
    recipe: Recipe
    settings: Mapping[str, list[Word]]
    stream: str
    priority: int = 0  # a larger one goes first
    repeats: int = 1
    carveout: Carveout | None = None  # None leaves the recipe's own


@dataclass(frozen=True)
class Scenario:
    name: str
    description: str
    runs: tuple[Run, ...]  # in the order of their first launches
    must_share: Location | None = None  # where it says so
    max_slowdown: tuple[float, Location] | None = None

    @property
    def has_several_streams(self) -> bool:
        return len({run.stream for run in self.runs}) > 1


def find_scenario(word: str, project: Project) -> Path | None:
    """The scenario that a word on the command line means, if it is not a recipe."""
    for path in (Path(word), Path(f"{word}.toml")):
        if path.suffix.lower() == ".toml" and os.path.isfile(path):
            return path if "args" not in Node.load(path).value else None
    return next((path for path in _known(project) if path.stem == word), None)


def _known(project: Project) -> list[Path]:
    homes = (*project.recipes, shipped.RECIPES)
    return [path for home in homes for path in sorted((home / FOLDER).glob("*.toml"))]


def need_scenario(word: str, project: Project) -> Scenario:
    if path := find_scenario(word, project):
        return load_scenario(path)
    hint = suggest(word, {path.stem for path in _known(project)})
    if os.path.isfile(word):
        hint = "it is a recipe; a scenario lists recipes under [[run]]"
    raise UsageError(f"`{word}` is not a scenario", hint=hint)


def read_carveout(raw: object, where: Location) -> Carveout:
    return str(raw) if raw in (AUTO, DEFAULT) else values.carveout(raw, where)


def load_scenario(path: Path) -> Scenario:
    path = Path(os.path.abspath(path))
    top, project = Node.load(path).table(_KEYS), find_project(path.parent)
    common = top.get("carveout")
    runs: dict[str, Run] = {}
    for node in top.need("run", '[{ recipe = "sgemm" }, { recipe = "row_max" }]').many():
        run = _run(node, common, project, path.parent)
        for other in runs.values():
            if other.name == run.name:
                message = f"two runs are named `{run.name}`"
                raise RecipeError(message, node.key_where, "give one of them a `name`")
            if other.stream == run.stream and other.priority != run.priority:
                message = f"`{other.name}` gives this stream the priority {other.priority}"
                raise RecipeError(message, node.key_where, "a stream has one priority")
        runs[run.name] = run
    if not runs:
        raise top.children["run"].error("`run` is empty")
    require = top.get("require")
    checks = require.table(("share", "max_slowdown"), _KEYS).children if require else {}
    share, limit = checks.get("share"), checks.get("max_slowdown")
    if limit and (type(limit.value) not in (int, float) or not 1 <= limit.value < 1e9):
        raise limit.error(
            "`max_slowdown` is a factor of at least 1", "1.5 allows half as long again"
        )
    return Scenario(
        name=path.stem,
        description=top.text("description"),
        runs=tuple(runs.values()),
        must_share=share.key_where if share and share.expect(bool) else None,
        max_slowdown=(float(limit.value), limit.where) if limit else None,
    )


def _run(node: Node, common: Node | None, project: Project, base: Path) -> Run:
    table = node.table(_RUN_KEYS, _KEYS)
    named = table.need("recipe", '"sgemm"')
    recipe = one_recipe(named.text(), project, base, named.where)
    settings = {}
    given = table.get("set")
    for name, child in given.table(settable(recipe)).children.items() if given else ():
        read_binding(recipe, name, child.value, child.where)
        settings[name] = [Word(show(child.value), child.where)]
    repeats, priority, stream = map(table.get, ("repeats", "priority", "stream"))
    if repeats and not 1 <= repeats.expect(int) <= MOST_REPEATS:
        raise repeats.error(f"`repeats` is 1 to {MOST_REPEATS}")
    if priority and not 0 <= priority.expect(int) <= 100:
        hint = "a larger number goes first, unlike in CUDA's own calls"
        raise priority.error("`priority` is 0 to 100", hint)
    if stream and type(stream.value) not in (int, str):
        raise stream.wrong_type("a number or a name")
    name, carveout = table.text("name", recipe.name), table.get("carveout") or common
    if not name or not name.isprintable():
        raise table.children["name"].error("a run's name is one line of text")
    return Run(
        name=name,
        recipe=recipe,
        settings=settings,
        stream=str(stream.value) if stream else f"of {name}",
        priority=priority.value if priority else 0,
        repeats=repeats.value if repeats else 1,
        carveout=read_carveout(carveout.value, carveout.where) if carveout else None,
    )
