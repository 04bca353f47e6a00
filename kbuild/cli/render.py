"""`kbuild render`."""

from __future__ import annotations

from kbuild.base.errors import KbuildError, display_path
from kbuild.build.compile import list_configs
from kbuild.build.sources import RenderResult, first_for_each_setting
from kbuild.cli import options as opt
from kbuild.cli.output import Output, write_config_file


def render(
    recipes: opt.Recipes = None,
    settings: opt.Set = None,
    arch: opt.Arches = None,
    target: opt.Card = None,
    out: opt.Out = None,
    as_json: opt.Json = False,
) -> None:
    """Print the CUDA of the first variant, or of those that --set names. --out writes them all."""
    with Output(as_json) as output:
        selection = opt.make_selection(output, recipes, settings, arch, target)
        configs, failures = list_configs(selection)
        for recipe, failure in failures:
            output.fail(failure)
            output.add(RenderResult.failure(recipe, None, failure))
        if not out and not as_json:
            configs = first_for_each_setting(configs, selection.settings)
        for config in configs:
            try:
                result = RenderResult.of(config)
            except KbuildError as error:
                output.fail(error)
                output.add(RenderResult.failure(config.recipe, config, error))
                continue
            output.add(result)
            source = result.source or ""
            if out:
                output.say(display_path(write_config_file(out, config, ".cu", source.encode())))
                continue
            if len(configs) > 1:
                output.say(f"// {config.label}")
            output.say(source.rstrip("\n"))
