"""`kbuild schema`."""

import json
from typing import Annotated

import typer

from kbuild.cli.output import echo
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe import keys


def schema(
    project: Annotated[
        bool, typer.Option("--project", help="Print the schema of kbuild.toml instead.")
    ] = False,
) -> None:
    """Print the JSON Schema of a recipe, for an editor."""
    document = keys.project_schema() if project else keys.recipe_schema(SCHEDULES)
    echo(json.dumps(document, indent=2))
