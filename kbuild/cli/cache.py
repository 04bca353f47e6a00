"""`kbuild cache list`, `verify` and `prune`."""

from __future__ import annotations

import contextlib
import math
import time
from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import CannotRun, CheckFailed, NewerFormat, UsageError
from kbuild.build.cache.manifest import DamagedEntry, Manifest
from kbuild.build.cache.store import Cache, CacheEntry
from kbuild.cli import options as opt
from kbuild.cli.output import Report, size_text, table
from kbuild.recipe.caches import remote_of
from kbuild.recipe.project import find_project

subcommands = typer.Typer(
    no_args_is_help=True,
    help="Look at the artifact cache, check it, and trim it.",
    rich_markup_mode=None,
)

Names = Annotated[
    list[str] | None, typer.Argument(help="Only the entries of these recipes.", show_default=False)
]


def _open(
    report: Report, cache_dir: Path | None, names: list[str] | None
) -> tuple[Cache, list[CacheEntry]]:
    cache = Cache.choose(cache_dir, find_project(Path()))
    wanted = {Path(name).name.removesuffix(".toml") for name in names or ()}
    entries = []
    for entry in (entry for entry in cache.entries() if not wanted or entry.recipe in wanted):
        try:
            with contextlib.suppress(DamagedEntry):
                entry.manifest()
            entries.append(entry)
        except NewerFormat as error:
            report.warn(f"{error.message}, so it is left alone")
    return cache, entries


def _record(
    report: Report, entry: CacheEntry, status: str, message: str = ""
) -> tuple[object, ...]:
    try:
        manifest: Manifest = entry.manifest()
    except DamagedEntry as damage:
        manifest, message = (
            {"version": None, "inputs": {"arch": None, "compiler": None}},
            str(damage),
        )
        status = "damaged" if status == "ok" else status
    inputs, size = manifest["inputs"], entry.size()
    report.results.append(
        {
            "recipe": entry.recipe,
            "variants": manifest.get("variants", {}),
            "params": manifest.get("params", {}),
            "arch": inputs["arch"],
            "status": status,
            "key": entry.key,
            "version": manifest["version"],
            "compiler": inputs["compiler"],
            "bytes": size,
            "path": entry.path,
            "message": message,
        }
    )
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used()))
    described = (manifest["version"], inputs["arch"], inputs["compiler"])
    variants = " ".join(f"{name}={value}" for name, value in manifest.get("variants", {}).items())
    return (
        entry.key[:12],
        f"{entry.recipe} {variants}",
        *(part or "?" for part in described),
        size_text(size),
        used,
    )


def _total(report: Report) -> str:
    return (
        f"{len(report.results)} entries,"
        f" {size_text(sum(result['bytes'] for result in report.results))}"
    )


@subcommands.command("list")
def list_entries(
    recipes: Names = None, cache_dir: opt.CacheDir = None, as_json: opt.Json = False
) -> None:
    """Show the entries."""
    with Report(as_json) as report:
        cache, entries = _open(report, cache_dir, recipes)
        if rows := [_record(report, entry, "ok") for entry in entries]:
            report.say(
                table(
                    [("KEY", "RECIPE", "VERSION", "ARCH", "COMPILER", "SIZE", "LAST USED"), *rows]
                )
            )
        report.say(f"{_total(report)} in {cache.root}")


@subcommands.command()
def verify(
    recipes: Names = None, cache_dir: opt.CacheDir = None, as_json: opt.Json = False
) -> None:
    """Check every entry against its checksums."""
    with Report(as_json) as report:
        cache, entries = _open(report, cache_dir, recipes)
        for entry in entries:
            damage = entry.damage()
            _record(report, entry, "damaged" if damage else "ok", damage)
            if damage:
                hint = "`kbuild cache prune` removes it, and `kbuild compile` rebuilds it"
                report.fail(CheckFailed(f"{entry.path}: {damage}", hint=hint))
        report.say(f"{_total(report)} in {cache.root}: {len(report.errors)} damaged")


@subcommands.command()
def push(recipes: Names = None, cache_dir: opt.CacheDir = None, as_json: opt.Json = False) -> None:
    """Upload the entries that the remote cache lacks."""
    from kbuild.build.cache.remote import RemoteCache

    with Report(as_json) as report:
        shared = remote_of(find_project(Path()))
        if shared is None or not shared.write:
            hint = "set `remote` in kbuild.toml, with write = true or KBUILD_REMOTE_WRITE=1"
            raise UsageError("there is no remote cache to write to", hint=hint)
        remote = RemoteCache(shared, lambda problem: None)
        for entry in _open(report, cache_dir, recipes)[1]:
            if not entry.damage() and not remote.fetch(entry.key):
                if not remote.store(entry.key, entry.files()):
                    raise CannotRun(remote.problem)
                _record(report, entry, "pushed")
        report.say(f"pushed {_total(report)} to {shared}")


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
    with Report(as_json) as report:
        cache, entries = _open(report, cache_dir, recipes)
        cutoff = math.inf if everything else time.time() - 86400 * older_than
        for entry in entries:
            if entry.last_used() <= cutoff or entry.damage():
                _record(report, entry, "would_remove" if dry_run else "removed")
                if not dry_run:
                    cache.remove(entry)
        if not dry_run:
            cache.sweep(-math.inf if recipes else cutoff)
        report.say(f"{'would remove' if dry_run else 'removed'} {_total(report)} from {cache.root}")
