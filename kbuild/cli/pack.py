"""`kbuild pack`. What it needs is imported only once it runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kbuild.base.errors import CheckFailed, UsageError, display_path
from kbuild.cli import options as opt
from kbuild.cli.output import Report
from kbuild.cli.printers.lock import check_lock
from kbuild.plan.selection import Selection

if TYPE_CHECKING:
    from kbuild.deliver.pack.contents import Image


def _identity(selection: Selection, name: str | None, version: str | None) -> tuple[str, str]:
    """From the options, else kbuild.toml, else the only recipe, else the project's folder."""
    first, *others = selection.recipes
    project = first.project
    fallback = (project.file or first.path).parent.name if others else first.name
    if others and not (version or project.version):
        hint = 'pass --version, or add version = "0.1.0" to kbuild.toml'
        raise UsageError("a package of several recipes needs a version", hint=hint)
    return name or project.name or fallback, version or project.version or first.version


def _check_settings(selection: Selection) -> None:
    for name, words in selection.settings.items():
        is_variant = any(name in recipe.variants for recipe in selection.recipes)
        is_param = any(name in (*recipe.params, *recipe.knobs) for recipe in selection.recipes)
        if not is_variant and (not is_param or len(words) > 1):
            message = "a package serves every shape: --set takes variants, or one value of a param"
            raise UsageError(message, words[-1].where)


def _objection(image: Image) -> CheckFailed | None:
    config = image.build.config
    if image.failures:
        return CheckFailed(
            f"{config.label} has failed verification", hint=f"see `{image.failures[0]}`"
        )
    if not image.devices:
        hint = (
            f"run `kbuild verify` on this recipe with --arch {config.arch} and the same cache,"
            " or pass --allow-unverified"
        )
        return CheckFailed(f"{config.label} has not been verified as it is now", hint=hint)
    return None


def pack(
    recipes: opt.Recipes = None,
    name: Annotated[str | None, typer.Option(help="The package's name.")] = None,
    version: Annotated[str | None, typer.Option(help="The package's version.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write it.")] = Path("dist"),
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
    from kbuild.deliver.pack import names
    from kbuild.deliver.pack.contents import Contents
    from kbuild.deliver.pack.publish import publish

    with Report(as_json) as report:
        selection = opt.make_selection(report, recipes, settings, arch, target, no_lock=no_lock)
        if report.errors:
            return
        _check_settings(selection)
        identity = names.check_package(*_identity(selection, name, version))
        names.check_functions(selection.recipes)
        builder = opt.make_builder(cache_dir, compiler, jobs)
        if not check_lock(report, selection, builder, locked, not recipes) or report.errors:
            return
        if report.extra.get("outdated"):
            hint = "run `kbuild tune`, or pass --no-lock"
            raise CheckFailed(
                "the lock is outdated, so these are not the bytes that were timed", hint=hint
            )
        contents = Contents(*identity, selection, builder)
        objections = list(map(_objection, contents.images))
        for error in filter(None, objections):
            report.warn(error.message) if allow_unverified else report.fail(error)
        published = None if report.errors else publish(contents, out)
        for image, objection in zip(contents.images, objections, strict=True):
            status = "packed" if published else "failed" if objection else "not_run"
            config, devices = image.build.config, [] if objection else image.devices
            message = objection.message if objection else ""
            report.add(image.recipe, config, status, verified_on=devices, message=message)
            verdict = f"verified on {' and '.join(devices)}" if devices else "not verified"
            report.status(status, f"{config.label}  {verdict}")
        if published:
            paths = {"wheel": published.wheel, "library": published.folder}
            report.extra |= {"name": contents.name, "version": contents.version}
            report.extra |= {key: path.absolute() for key, path in paths.items()}
            shown = " and ".join(map(display_path, paths.values()))
            report.say(f"wrote {shown}" if published.is_new else f"{shown} are up to date")
