"""`kbuild schema`."""

import json
from typing import Annotated

import typer

from kbuild.cli.output import echo
from kbuild.recipe import keys


def schema(
    project: Annotated[bool, typer.Option("--project", help="That of kbuild.toml.")] = False,
) -> None:
    """Print the JSON Schema of a recipe, for an editor."""
    echo(json.dumps(keys.schema(project), indent=2))
