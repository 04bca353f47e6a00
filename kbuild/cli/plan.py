"""`kbuild plan`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kbuild.base.errors import KbuildError
from kbuild.cli import options as opt
from kbuild.cli.output import Output, size_text, table
from kbuild.plan.config import Config
from kbuild.plan.listing import CallFeatures
from kbuild.plan.lock.explain import ChoiceResult, explain_rule
from kbuild.plan.plan import PlannedLaunch
from kbuild.plan.summary import PlanFailure, PlanSummary, name_or_value, summarise
from kbuild.recipe.cases import describe, show
from kbuild.recipe.schedule import Rows
from kbuild.runtime.work import OVERLAPS_STREAM


def plan(
    recipes: opt.Recipes = None,
    settings: opt.Set = None,
    arch: opt.Arches = None,
    target: opt.Card = None,
    seed: opt.Seed = 0,
    no_lock: opt.NoLock = False,
    as_json: opt.Json = False,
) -> None:
    """Show every value, buffer and launch of the first `bench` case, as --set changes it."""
    with Output(as_json) as output:
        selection = opt.make_selection(output, recipes, settings, arch, target, no_lock=no_lock)
        for recipe in selection.recipes:
            try:
                for found in selection.first_plans(recipe, seed):
                    summary = summarise(found)
                    rule = selection.rule_for(recipe, found.config, found.target)
                    choices = explain_rule(rule, found) if rule else None
                    output.add(replace(summary.result(), rule=choices))
                    _print_plan(output, summary, choices or ())
            except KbuildError as error:
                output.fail(error)
                output.add(PlanFailure.of(recipe, error))


def _print_plan(output: Output, summary: PlanSummary, choices: Sequence[ChoiceResult]) -> None:
    plan = summary.plan
    config = plan.config
    output.say(f"{config.label} on {plan.target.name}: {describe(plan.case)}")
    if any(choice.status == "chosen" for choice in choices):
        output.say(f"  from the lock: {config.tuned_as}")
    elif config.tuned_as:
        output.say(f"  from the lock's entry for {config.tuned_as}")
    if choices:
        listed = table([_choice_row(choice) for choice in choices], "    ")
        output.say(f"  the rule's choices, with the times that their costs estimate\n{listed}")
    for title, rows in _tables(summary).items():
        output.say(f"  {title}\n{table(rows, '    ')}")
    output.say("  launches" if plan.launches else "  no launches: there is nothing to do")
    for launch in plan.launches:
        output.say(f"    {_call_text(launch, config)}\n      {_launch_text(launch, config)}")
    if plan.notes:
        output.say("\n    ".join(["  why", *plan.notes]))


def _choice_row(choice: ChoiceResult) -> tuple[object, ...]:
    config = describe({**choice.params, **(choice.schedule or {})})
    cost = "" if choice.cost_us is None else f"{choice.cost_us:.2f} us"
    return choice.choice, config, cost, "chosen" if choice.status == "chosen" else choice.reason


def _tables(summary: PlanSummary) -> dict[str, Rows]:
    plan = summary.plan
    tables: dict[str, Rows] = {}
    tables["values"] = [(name, show(value)) for name, value in summary.listed_values]
    given = [
        (buffer.name, f"{buffer.arg.role} {buffer.arg.clear}", buffer, size_text(buffer.nbytes))
        for buffer in plan.buffers.values()
    ]
    tables["buffers"] = [*given, *((arg.name, arg.role, "not given", "") for arg in summary.absent)]
    if features := CallFeatures.of(plan.config.recipe).rows():
        tables["calls"] = features
    if schedule := plan.config.recipe.schedule:
        tables.update(schedule.plan_tables(plan.config.scope(plan.values), size_text))
    if summary.tensor_maps:
        tables["tensor maps"] = [
            (
                tensor_map.name,
                f"of {tensor_map.buffer}",
                list(tensor_map.shape),
                f"box {list(tensor_map.box)}",
                f"swizzle {tensor_map.swizzle}",
            )
            for tensor_map in summary.tensor_maps
        ]
    if summary.structs:
        tables["structs"] = [(name, describe(members)) for name, members in summary.structs.items()]
    if summary.symbols:
        tables["symbols"] = list(summary.symbols.items())
    return tables


def _call_text(launch: PlannedLaunch, config: Config) -> str:
    args = []
    for written, arg in zip(launch.spec.call.args, launch.args, strict=True):
        missing = "nullptr" if written.text in config.recipe.buffers else "<unset>"
        args.append(missing if arg is None else show(name_or_value(arg)))
    return f"{launch.kernel or '<the only kernel>'}({', '.join(args)})"


def _launch_text(launch: PlannedLaunch, config: Config) -> str:
    facts = [f"grid {launch.grid}", f"block {launch.block}", f"smem {launch.smem}"]
    if launch.cluster != (1, 1, 1):
        facts.append(f"cluster {launch.cluster}")
    if launch.carveout is not None:
        facts.append(f"carveout {launch.carveout}%")
    if launch.cooperative:
        facts.append("cooperative")
    if launch.kernel in config.bounds:
        facts.append(f"bounds {config.bounds[launch.kernel]}")
    if launch.overlap == OVERLAPS_STREAM:
        facts.append("overlapping any kernel before")
    elif launch.overlap:
        facts.append("overlapping the launch before")
    return ", ".join(facts)
