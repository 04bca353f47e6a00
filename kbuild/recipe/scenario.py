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
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import Expr
from kbuild.recipe.model import Project, Recipe, Word
from kbuild.recipe.project import find_project, one_recipe
from kbuild.recipe.schedule import Schedules

FOLDER = "scenarios"  # inside a folder of recipes
AUTO = "auto"
DEFAULT = "default"
MOST_REPEATS = 100_000
_KEYS = ("description", "carveout", "run", "require")
_RUN_KEYS = ("name", "recipe", "set", "stream", "priority", "repeats", "carveout")

Carveout = Expr | str  # an expression as in a launch, AUTO or DEFAULT


@dataclass(frozen=True)
class Run:
    """One [[run]] of a scenario: a recipe that is called repeatedly on a stream."""

    name: str
    recipe: Recipe
    settings: Mapping[str, list[Word]]
    stream: str
    priority: int = 0  # a larger one goes first
    repeats: int = 1
    carveout: Carveout | None = None  # None keeps the carveout that the recipe gives


@dataclass(frozen=True)
class Scenario:
    name: str
    description: str
    runs: tuple[Run, ...]  # in the order of their first launches
    must_share: Location | None = None  # the location of `share = true`, if the scenario has it
    max_slowdown: tuple[float, Location] | None = None  # the limit, and where it is written

    @property
    def has_several_streams(self) -> bool:
        return len({run.stream for run in self.runs}) > 1


def find_scenario(word: str, project: Project) -> Path | None:
    """Return the scenario's file that a command-line word means, or None if it means none."""
    for path in (Path(word), Path(f"{word}.toml")):
        if path.suffix.lower() == ".toml" and os.path.isfile(path):
            return path if "args" not in Node.load(path).value else None
    return next((path for path in _scenario_files(project) if path.stem == word), None)


def _scenario_files(project: Project) -> list[Path]:
    homes = (*project.recipes, shipped.RECIPES)
    return [path for home in homes for path in sorted((home / FOLDER).glob("*.toml"))]


def need_scenario(word: str, project: Project, schedules: Schedules) -> Scenario:
    if path := find_scenario(word, project):
        return load_scenario(path, schedules)
    hint = suggest(word, {path.stem for path in _scenario_files(project)})
    if os.path.isfile(word):
        hint = "it is a recipe; a scenario lists recipes under [[run]]"
    raise UsageError(f"`{word}` is not a scenario", hint=hint)


def read_carveout(raw: object, where: Location) -> Carveout:
    return str(raw) if raw in (AUTO, DEFAULT) else values.carveout(raw, where)


def load_scenario(path: Path, schedules: Schedules) -> Scenario:
    path = Path(os.path.abspath(path))
    top = Node.load(path).table(_KEYS)
    project = find_project(path.parent)
    runs: list[Run] = []
    for node in top.need("run", '[{ recipe = "sgemm" }, { recipe = "row_max" }]').many():
        table = node.table(_RUN_KEYS, _KEYS)
        named = table.need("recipe", '"sgemm"')
        recipe = one_recipe(named.text(), project, schedules, path.parent, named.where)
        run = _run(table, recipe, default_carveout=top.get("carveout"))
        _check_against_earlier(run, runs, node.key_where)
        runs.append(run)
    if not runs:
        raise top.children["run"].error("`run` is empty")

    require = top.get("require")
    checks = require.table(("share", "max_slowdown"), _KEYS).children if require else {}
    share = checks.get("share")
    limit = checks.get("max_slowdown")
    if limit and (type(limit.value) not in (int, float) or not 1 <= limit.value < 1e9):
        hint = "1.5 allows half as long again"
        raise limit.error("`max_slowdown` is a factor of at least 1", hint)
    return Scenario(
        name=path.stem,
        description=top.text("description"),
        runs=tuple(runs),
        must_share=share.key_where if share and share.expect(bool) else None,
        max_slowdown=(float(limit.value), limit.where) if limit else None,
    )


def _check_against_earlier(run: Run, earlier: list[Run], where: Location) -> None:
    for other in earlier:
        if other.name == run.name:
            message = f"two runs are named `{run.name}`"
            raise RecipeError(message, where, "give one of them a `name`")
        if other.stream == run.stream and other.priority != run.priority:
            message = f"`{other.name}` gives this stream the priority {other.priority}"
            raise RecipeError(message, where, "a stream has one priority")


def _run(table: Table, recipe: Recipe, default_carveout: Node | None) -> Run:
    settings = {}
    if given := table.get("set"):
        for name, node in given.table(settable(recipe)).children.items():
            read_binding(recipe, name, node.value, node.where)  # to refuse a wrong value here
            settings[name] = [Word(show(node.value), node.where)]
    repeats = table.get("repeats")
    if repeats and not 1 <= repeats.expect(int) <= MOST_REPEATS:
        raise repeats.error(f"`repeats` is 1 to {MOST_REPEATS}")
    priority = table.get("priority")
    if priority and not 0 <= priority.expect(int) <= 100:
        hint = "a larger number goes first, unlike in CUDA's own calls"
        raise priority.error("`priority` is 0 to 100", hint)
    stream = table.get("stream")
    if stream and type(stream.value) not in (int, str):
        raise stream.wrong_type("a number or a name")
    name = table.text("name", recipe.name)
    if not name or not name.isprintable():
        raise table.children["name"].error("a run's name is one line of text")
    carveout = table.get("carveout") or default_carveout
    return Run(
        name=name,
        recipe=recipe,
        settings=settings,
        stream=str(stream.value) if stream else f"of {name}",
        priority=priority.value if priority else 0,
        repeats=repeats.value if repeats else 1,
        carveout=read_carveout(carveout.value, carveout.where) if carveout else None,
    )
