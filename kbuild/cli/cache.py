"""`kbuild cache list`, `verify`, `push` and `prune`."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from kbuild.build.cache import maintenance
from kbuild.build.cache.maintenance import CacheResult
from kbuild.build.cache.store import Cache, CacheEntry
from kbuild.cli import options as opt
from kbuild.cli.output import Output, size_text, table
from kbuild.recipe.project import find_project

subcommands = typer.Typer(
    no_args_is_help=True,
    help="List, check, upload and prune the entries of the artifact cache.",
    rich_markup_mode=None,
)

Names = Annotated[
    list[str] | None, typer.Argument(help="Only the entries of these recipes.", show_default=False)
]


def _open(
    output: Output, cache_dir: Path | None, recipes: list[str] | None
) -> tuple[Cache, list[CacheEntry]]:
    cache = Cache.choose(cache_dir, find_project(Path()))
    entries, newer = maintenance.select_entries(cache, recipes or ())
    for error in newer:
        output.warn(f"{error.message}, so it is left alone")
    return cache, entries


def _add_each(output: Output, results: Iterable[CacheResult]) -> list[CacheResult]:
    """Add the results one by one, so that an error leaves the earlier ones in the JSON."""
    added = []
    for result in results:
        output.add(result)
        added.append(result)
    return added


def _total(results: Sequence[CacheResult]) -> str:
    return f"{len(results)} entries, {size_text(sum(result.bytes for result in results))}"


def _row(entry: CacheEntry, result: CacheResult) -> tuple[str, ...]:
    variants = " ".join(f"{name}={value}" for name, value in result.config.variants.items())
    return (
        result.key[:12],
        f"{result.config.recipe} {variants}",
        result.version or "?",
        result.config.arch or "?",
        result.compiler or "?",
        size_text(result.bytes),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used())),
    )


@subcommands.command("list")
def list_entries(
    recipes: Names = None, cache_dir: opt.CacheDir = None, as_json: opt.Json = False
) -> None:
    """Show the entries."""
    with Output(as_json) as output:
        cache, entries = _open(output, cache_dir, recipes)
        results = _add_each(output, map(CacheResult.of, entries))
        if results:
            head = ("KEY", "RECIPE", "VERSION", "ARCH", "COMPILER", "SIZE", "LAST USED")
            output.say(table([head, *map(_row, entries, results)]))
        output.say(f"{_total(results)} in {cache.root}")


@subcommands.command()
def verify(
    recipes: Names = None, cache_dir: opt.CacheDir = None, as_json: opt.Json = False
) -> None:
    """Check every entry against its checksums."""
    with Output(as_json) as output:
        cache, entries = _open(output, cache_dir, recipes)
        results = []
        for entry in entries:
            result, error = maintenance.verify_entry(entry)
            results.append(result)
            output.add(result)
            if error:
                output.fail(error)
        damaged = sum(result.status == "damaged" for result in results)
        output.say(f"{_total(results)} in {cache.root}: {damaged} damaged")


@subcommands.command()
def push(recipes: Names = None, cache_dir: opt.CacheDir = None, as_json: opt.Json = False) -> None:
    """Upload the entries that the remote cache lacks."""
    with Output(as_json) as output:
        remote = maintenance.writable_remote(find_project(Path()))
        _, entries = _open(output, cache_dir, recipes)
        results = _add_each(output, maintenance.push_entries(entries, remote))
        output.say(f"pushed {_total(results)} to {remote}")


@subcommands.command()
def prune(
    recipes: Names = None,
    older_than: Annotated[
        float, typer.Option(min=0, metavar="DAYS", help="Remove entries unused for this long.")
    ] = 30,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be removed.")
    ] = False,
    cache_dir: opt.CacheDir = None,
    as_json: opt.Json = False,
) -> None:
    """Remove entries that are damaged, or that have not been used for a while."""
    with Output(as_json) as output:
        cache, entries = _open(output, cache_dir, recipes)
        unused_days = None if everything else older_than
        pruned = maintenance.prune_entries(
            cache, entries, unused_days, dry_run, is_whole_cache=not recipes
        )
        results = _add_each(output, pruned)
        verb = "would remove" if dry_run else "removed"
        output.say(f"{verb} {_total(results)} from {cache.root}")
