"""`kbuild list`."""

from __future__ import annotations

from pathlib import Path

from kbuild.base.errors import KbuildError, display_path
from kbuild.cli import options as opt
from kbuild.cli.output import Report, table
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.cases import describe, show
from kbuild.recipe.project import available_recipes, find_project, select_recipes


def list_recipes(recipes: opt.Recipes = None, as_json: opt.Json = False) -> None:
    """Show the project's recipes, and the shipped ones."""
    with Report(as_json) as report:
        project = find_project(Path())
        rows = [("NAME", "VERSION", "VARIANTS", "FROM", "DESCRIPTION")]
        for recipe in (
            select_recipes(recipes, project, SCHEDULES)
            if recipes
            else available_recipes(project, SCHEDULES)
        ):
            if isinstance(recipe, KbuildError):
                report.fail(recipe)
                continue
            is_own = bool(recipes) or recipe.path.parent in project.recipes
            keys = ("variants", "params", "version", "description", "path")
            report.add(recipe, None, "ok", **{key: getattr(recipe, key) for key in keys})
            variants = describe(
                {name: ",".join(map(show, values)) for name, values in recipe.variants.items()}
            )
            origin = display_path(recipe.path) if is_own else "kbuild"
            rows.append(
                (
                    recipe.name,
                    recipe.version,
                    variants,
                    origin,
                    " ".join(recipe.description.split()),
                )
            )
        report.say(table(rows))
