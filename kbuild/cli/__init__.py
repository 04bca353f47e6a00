"""The command line: all printing and exit codes, and no logic."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

import kbuild
from kbuild.cli import cache, compile, doctor, inspect, run
from kbuild.cli.output import Report
from kbuild.errors import Exit, UsageError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("list")(inspect.list_recipes)
app.command()(inspect.plan)
app.command()(inspect.render)
app.command("compile")(compile.compile_recipes)
app.command()(run.verify)
app.command()(run.bench)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kbuild {kbuild.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Build, verify and benchmark CUDA kernels from TOML recipes."""


def main() -> None:
    try:
        app(prog_name="kbuild")
    except SystemExit as stop:
        if stop.code == Exit.USAGE and "--json" in sys.argv and not Report.started:
            report = Report(as_json=True)  # the parser refused the command line, and has said why
            report.errors.append(UsageError("the command line is not valid: see standard error"))
            report.print_json(Exit.USAGE)
        raise
