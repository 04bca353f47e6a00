"""`kbuild pack`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import display_path
from kbuild.build.lock_check import check_lock
from kbuild.cli import options as opt
from kbuild.cli.output import Output
from kbuild.cli.printers.lock import print_lock_check


def pack(
    recipes: opt.Recipes = None,
    name: Annotated[str | None, typer.Option(help="The package's name.")] = None,
    version: Annotated[str | None, typer.Option(help="The package's version.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the package.")] = Path(
        "dist"
    ),
    allow_unverified: Annotated[
        bool, typer.Option("--allow-unverified", help="Also pack what has not passed `verify`.")
    ] = False,
    settings: opt.Set = None,
    arch: opt.Arches = None,
    target: opt.Card = None,
    compiler: opt.Compiler = None,
    locked: opt.Locked = False,
    no_lock: opt.NoLock = False,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Make a wheel and a C library from the recipes and the lock."""
    from kbuild.deliver.pack.release import Release, check_request

    with Output(as_json) as output:
        selection = opt.make_selection(output, recipes, settings, arch, target, no_lock=no_lock)
        if selection.errors:
            return
        name, version = check_request(selection, name, version)
        builder = opt.make_builder(cache_dir, compiler, jobs)
        lock = check_lock(selection, builder, locked, not recipes)
        print_lock_check(output, lock)
        if lock.errors:
            return
        release = Release(name, version, selection, builder, lock.summary, allow_unverified)
        output.warn(*release.warnings)
        output.fail(*release.errors)
        published = release.publish(out)
        for config, result in release.results():
            output.add(result)
            verdict = "not verified"
            if result.verified_on:
                verdict = f"verified on {' and '.join(result.verified_on)}"
            output.status(result.status, f"{config.label}  {verdict}")
        if published:
            output.attach(release.summary(published))
            paths = f"{display_path(published.wheel)} and {display_path(published.folder)}"
            output.say(f"wrote {paths}" if published.is_new else f"{paths} are up to date")
