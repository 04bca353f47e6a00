"""`kbuild compile`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from kbuild.base.errors import KbuildError
from kbuild.build.builder import Builder
from kbuild.build.cache.manifest import CUBIN
from kbuild.build.results import Build
from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Report, status_of, write_out
from kbuild.cli.printers.lock import check_lock
from kbuild.plan.artifact import RESOURCES
from kbuild.plan.config import Config
from kbuild.plan.selection import Selection


def compile_recipes(
    recipes: opt.Recipes = None,
    settings: opt.Set = None,
    arch: opt.Arches = None,
    target: opt.Card = None,
    compiler: opt.Compiler = None,
    all_params: opt.AllParams = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say why each artifact was not cached.")
    ] = False,
    out: opt.Out = None,
    locked: opt.Locked = False,
    no_lock: opt.NoLock = False,
    shard: opt.Shard = None,
    ray: opt.Ray = None,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Compile every variant into the cache."""
    with Report(as_json) as report, devices.open_cluster(ray) as cluster:
        selection = opt.make_selection(
            report, recipes, settings, arch, target, all_params, no_lock, shard
        )
        builder = opt.make_builder(cache_dir, compiler, jobs, explain, cluster)
        builds = report_builds(report, selection, builder, out)
        check_lock(report, selection, builder, locked, not recipes, builds)
        if counts := Counter(result["status"] for result in report.results):
            report.say(", ".join(f"{count} {status}" for status, count in counts.items()))


def report_builds(
    report: Report, selection: Selection, builder: Builder, out: Path | None = None
) -> list[Build]:
    configs = all_configs(report, selection, with_tuned=True, key=None, cubin=None, kernels=[])
    builds = builder.build(selection.share(configs))
    for build in builds:
        _report_build(report, build, out)
    return builds


def all_configs(
    report: Report, selection: Selection, with_tuned: bool = False, **blank: Any
) -> list[Config]:
    configs: list[Config] = []
    for recipe in selection.recipes:
        try:
            arches = selection.arches_to_build(recipe)
            own = {config.label: config for config in selection.configs(recipe, arches)}
            for arch in arches if with_tuned else ():
                for config in selection.tuned_configs(recipe, arch, only_new=True):
                    own.setdefault(config.label, config)
            configs += own.values()
        except KbuildError as error:
            report.fail(error)
            report.add(recipe, None, status_of(error, "", "failed"), **blank, message=str(error))
    return configs


def _report_build(report: Report, build: Build, out: Path | None) -> None:
    config, built = build.config, build.built
    status = status_of(build.error, "cached" if build.cached else "built", "failed")
    kernels = built.artifact.kernels if built else ()
    cubin = built.entry.path / CUBIN if built else None
    if built and out and not build.error:
        write_out(out, config, ".ptx", built.artifact.ptx.encode())
        cubin = write_out(out, config, ".cubin", built.artifact.cubin).absolute()
    report.add(
        config.recipe,
        config,
        status,
        key=built.entry.key if built else None,
        cubin=cubin,
        kernels=[
            {"name": k.name, "symbol": k.symbol, **{r: getattr(k, r) for r in RESOURCES}}
            for k in kernels
        ],
        message=str(build.error or ""),
        warnings=build.warnings,
        miss=build.miss,
        downloaded=build.is_downloaded,
    )
    summary = ""
    if built and kernels:
        most = {
            resource: max(getattr(kernel, resource) for kernel in kernels) for resource in RESOURCES
        }
        used = ", ".join(
            f"{count} {name.replace('_', ' ')}" for name, count in most.items() if count
        )
        summary = f"  {built.entry.key[:12]}  {len(kernels)} kernel(s), up to {used}"
    report.status(status, config.label + summary + ", from the remote cache" * build.is_downloaded)
    for reason in build.miss:
        report.say(f"         missed: {reason}")
    for warning in build.warnings:
        report.warn(warning)
    if build.error:
        report.fail(build.error)
