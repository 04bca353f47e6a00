"""The commands, put together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import typer

import kbuild
from kbuild.base.errors import Exit, UsageError
from kbuild.cli import (
    cache,
    compile,
    doctor,
    execute,
    init,
    inspect,
    occupancy,
    pack,
    page,
    plan,
    render,
    scenarios,
    schema,
    tune,
)
from kbuild.cli.list import list_recipes
from kbuild.cli.output import Report

COMMANDS: dict[str, Callable[..., None]] = {
    "init": init.init,
    "list": list_recipes,
    "plan": plan.plan,
    "render": render.render,
    "compile": compile.compile_recipes,
    "inspect": inspect.inspect,
    "verify": execute.verify,
    "bench": execute.bench,
    "tune": tune.tune,
    "report": page.report,
    "pack": pack.pack,
    "occupancy": occupancy.show_occupancy,
    "colocate": scenarios.colocate,
    "trace": scenarios.trace,
    "schema": schema.schema,
    "doctor": doctor.doctor,
}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kbuild {kbuild.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Build, verify and benchmark CUDA kernels from TOML recipes."""


def run(arguments: list[str]) -> None:
    """Carry out a command line, and end with SystemExit."""
    # typer works out the options of every command that it is given, which takes a while.
    named = [name for name in arguments[:1] if name in COMMANDS]
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=not named,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in named or COMMANDS:
        app.command(name)(COMMANDS[name])
    if not named:
        app.add_typer(cache.app, name="cache")
    Report.started = False
    try:
        app(arguments, prog_name="kbuild")
    except SystemExit as stop:
        if stop.code == Exit.USAGE and "--json" in arguments and not Report.started:
            report = Report(as_json=True)  # the parser refused the command line, and has said why
            report.errors.append(UsageError("the command line is not valid: see standard error"))
            report.print_json(Exit.USAGE)
        raise
