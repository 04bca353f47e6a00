"""`kbuild inspect`."""

from __future__ import annotations

from typing import Annotated

import typer

from kbuild.base.errors import UsageError
from kbuild.cli import options as opt
from kbuild.cli.output import Output


def inspect(
    recipes: Annotated[
        list[str] | None,
        typer.Argument(
            help="Recipe names or paths; NAME@VERSION takes that version from the cache.",
            show_default=False,
        ),
    ] = None,
    settings: opt.Set = None,
    arch: opt.Arches = None,
    target: opt.Card = None,
    compiler: opt.Compiler = None,
    kernel: Annotated[
        str, typer.Option(metavar="TEXT", help="Only the kernels whose name contains this.")
    ] = "",
    ptx: Annotated[bool, typer.Option("--ptx", help="Show the PTX beside the source.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="Show the SASS beside the source.")] = False,
    diff: Annotated[
        bool, typer.Option("--diff", help="Compare two configurations or versions.")
    ] = False,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Show each kernel's resources, load widths and tensor-core instructions."""
    from kbuild.build.inspection.diff import compare_artifacts
    from kbuild.build.inspection.gather import Gathered, group_by_version
    from kbuild.build.inspection.result import inspect_kernels
    from kbuild.cli.printers.inspect import print_diff, print_inspection

    with Output(as_json) as output:
        builder = opt.make_builder(cache_dir, compiler, jobs)
        gathered = Gathered()
        try:
            for names, version in group_by_version(recipes or []):
                selection = opt.make_selection(output, names, settings, arch, target)
                gathered.add(selection, version, builder)
        finally:
            output.warn(*gathered.warnings)
            output.fail(*gathered.errors)
            output.add(*gathered.failures)
        if diff and len(gathered.artifacts) != 2:
            if not gathered.is_complete:
                return  # the errors above explain the count
            raise UsageError(
                f"--diff compares two artifacts, and this selects {len(gathered.artifacts)}",
                hint="set one variant, and give one name two values (--set BK=8 --set BK=16),"
                " or two recipes (old.toml new.toml, or NAME@1.0.0 NAME)",
            )
        languages = [name for name, is_asked in (("ptx", ptx), ("sass", sass)) if is_asked]
        inspections = inspect_kernels(gathered.artifacts, kernel)
        for inspection in inspections:
            result = inspection.result(languages)
            output.add(result)
            if not diff:
                print_inspection(output, inspection, result)
        if diff:
            old, new = inspections
            difference = compare_artifacts(old, new, languages)
            output.attach(difference)
            print_diff(output, old, new, difference)
