"""`kbuild inspect`. What it needs is imported only once it runs."""

from __future__ import annotations

from typing import Annotated

import typer

from kbuild.base.errors import UsageError
from kbuild.cli import options as opt
from kbuild.cli.output import Report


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
    from kbuild.build.inspection.subjects import InspectedArtifact, from_cache, split_version
    from kbuild.cli.compile import all_configs
    from kbuild.cli.printers import inspect as listings

    with Report(as_json) as report:
        builder = opt.make_builder(cache_dir, compiler, jobs)
        words = [split_version(word) for word in recipes or ()]
        groups = [([name], version) for name, version in words]
        if not any(version for _, version in words):
            groups = [(recipes or [], "")]
        subjects: list[InspectedArtifact] = []
        for names, version in groups:
            selection = opt.make_selection(report, names, settings, arch, target)
            configs = all_configs(report, selection, key=None, kernels=[])
            if version:
                subjects += (from_cache(builder.cache_dir(c), c, version) for c in configs)
            else:
                subjects += listings.built_subjects(report, builder.build(configs))
        if diff and len(subjects) != 2:
            if report.errors:
                return
            raise UsageError(
                f"--diff compares two artifacts, and this selects {len(subjects)}",
                hint="set one variant, and give one name two values (--set BK=8 --set BK=16),"
                " or two recipes (old.toml new.toml, or NAME@1.0.0 NAME)",
            )
        languages = [name for name, is_asked in (("ptx", ptx), ("sass", sass)) if is_asked]
        listings.show(report, subjects, kernel, languages, diff)
