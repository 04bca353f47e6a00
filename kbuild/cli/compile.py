"""`kbuild compile`."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import typer

from kbuild.build.compile import CompileResult, configs_to_compile
from kbuild.build.lock_check import check_lock
from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Output, tally, write_config_file
from kbuild.cli.printers.compile import print_build
from kbuild.cli.printers.lock import print_lock_check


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
    with Output(as_json) as output, devices.open_cluster(ray) as cluster:
        selection = opt.make_selection(
            output, recipes, settings, arch, target, all_params, no_lock, shard, with_backwards=True
        )
        builder = opt.make_builder(cache_dir, compiler, jobs, explain, cluster)
        configs, failures = configs_to_compile(selection)
        results = [CompileResult.failure(recipe, error) for recipe, error in failures]
        output.add(*results)
        output.fail(*(error for _, error in failures))
        builds = builder.build(configs)
        for build in builds:
            result = CompileResult.of(build)
            if out and build.built and not build.error:
                artifact = build.built.artifact
                write_config_file(out, build.config, ".ptx", artifact.ptx_bytes)
                cubin = write_config_file(out, build.config, ".cubin", artifact.cubin)
                result = replace(result, cubin=cubin.absolute())
            results.append(result)
            output.add(result)
            print_build(output, build, result)
        print_lock_check(output, check_lock(selection, builder, locked, not recipes, builds))
        if results:
            output.say(tally(result.status for result in results))
