"""`kbuild list`."""

from __future__ import annotations

from pathlib import Path

from kbuild.base.errors import KbuildError, display_path
from kbuild.cli import options as opt
from kbuild.cli.output import Output, table
from kbuild.plan.listing import ListResult
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.cases import describe, show
from kbuild.recipe.project import available_recipes, find_project, select_recipes


def list_recipes(recipes: opt.Recipes = None, as_json: opt.Json = False) -> None:
    """Show the project's recipes, and the shipped ones."""
    with Output(as_json) as output:
        project = find_project(Path())
        if recipes:
            listed = select_recipes(recipes, project, SCHEDULES)
        else:
            listed = available_recipes(project, SCHEDULES)
        rows = [("NAME", "VERSION", "VARIANTS", "FROM", "DESCRIPTION")]
        details = []
        for recipe in listed:
            if isinstance(recipe, KbuildError):
                output.fail(recipe)
                continue
            result = ListResult.of(recipe)
            output.add(result)
            variants = {
                name: ",".join(map(show, values)) for name, values in recipe.variants.items()
            }
            is_shipped = not recipes and recipe.path.parent not in project.recipes
            origin = "kbuild" if is_shipped else display_path(recipe.path)
            description = " ".join(recipe.description.split())
            if features := result.call.rows():
                description += f" [{', '.join(title for title, _ in features)}]"
                details.append(f"{recipe.name}\n{table(features, '  ')}")
            rows.append((recipe.name, recipe.version, describe(variants), origin, description))
        output.say(table(rows))
        if recipes and details:
            output.say("\n" + "\n".join(details))
