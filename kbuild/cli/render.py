"""`kbuild render`."""

from __future__ import annotations

from kbuild.base.errors import KbuildError, display_path
from kbuild.build.render import render as render_source
from kbuild.cli import options as opt
from kbuild.cli.compile import all_configs
from kbuild.cli.output import Report, write_out
from kbuild.recipe.cases import describe


def render(
    recipes: opt.Recipes = None,
    settings: opt.Set = None,
    arch: opt.Arches = None,
    target: opt.Card = None,
    out: opt.Out = None,
    as_json: opt.Json = False,
) -> None:
    """Print the CUDA of the first variant, or of those that --set names. --out writes them all."""
    with Report(as_json) as report:
        selection = opt.make_selection(report, recipes, settings, arch, target)
        chosen: dict[object, object] = {}
        configs = []
        for config in all_configs(report, selection, source=None):
            asked = describe({n: v for n, v in config.choices.items() if n in selection.settings})
            if chosen.setdefault((config.recipe.path, asked), config) is config or out or as_json:
                configs.append(config)
        for config in configs:
            try:
                source = render_source(config)
            except KbuildError as error:
                report.fail(error)
                report.add(config.recipe, config, "failed", source=None, message=str(error))
                continue
            text = source.prelude + source.body
            report.add(config.recipe, config, "ok", source=text)
            if out:
                report.say(display_path(write_out(out, config, ".cu", text.encode())))
            else:
                report.say(f"// {config.label}\n" * (len(configs) > 1) + text.rstrip("\n"))
