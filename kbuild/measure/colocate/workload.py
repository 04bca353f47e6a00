"""A scenario's runs, planned for one card and built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kbuild.base.errors import UsageError, suggest
from kbuild.build.builder import Builder
from kbuild.device.program import Program, bind
from kbuild.hardware.target import Arch, Target
from kbuild.plan.plan import Plan
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import Settings, settable
from kbuild.recipe.expr import Expr, constant
from kbuild.recipe.model import Word
from kbuild.recipe.scenario import DEFAULT, Carveout, Run, Scenario, read_carveout
from kbuild.runtime.work import Launch


@dataclass(frozen=True)
class Workload:
    run: Run
    program: Program
    traced: Program | None = None

    @property
    def name(self) -> str:
        return self.run.name

    def label(self, launch: Launch) -> str:
        """Return the run's name, with the kernel's if the run has several launches."""
        if len(self.program.launches) > 1:
            return f"{self.name} ({launch.function.name})"
        return self.name

    def with_carveout(self, carveout: Expr | None) -> Workload:
        """Plan the workload again, with this carveout in place of each launch's own."""

        def replanned(program: Program) -> Program:
            plan = program.plan
            launches = [(k, replace(spec, carveout=carveout)) for k, spec in plan.config.launches]
            config = replace(plan.config, launches=tuple(launches))
            return bind(make_plan(config, plan.case, plan.target, plan.seed), program.built)

        return Workload(self.run, replanned(self.program), self.traced and replanned(self.traced))


def with_carveouts(workloads: Sequence[Workload], percents: Mapping[int, int]) -> list[Workload]:
    """`percents` has a carveout for some of the workloads, by their positions."""
    changed = list(workloads)
    for index, percent in percents.items():
        carveout = constant(percent, changed[index].run.recipe.where)
        changed[index] = changed[index].with_carveout(carveout)
    return changed


def amend(scenario: Scenario, settings: Settings, carveouts: Sequence[Word]) -> Scenario:
    """Apply each --set to the runs that have its name, and each --carveout of `[RUN=]VALUE`."""
    known = {name for run in scenario.runs for name in settable(run.recipe)}
    for name, words in settings.items():
        if name not in known:
            raise UsageError(f"no run has a `{name}`", words[0].where, suggest(name, known))
        if len(words) > 1:
            raise UsageError(f"here `{name}` can have only one value", words[1].where)
    chosen: dict[str, Carveout] = {}
    names = [run.name for run in scenario.runs]
    for word in carveouts:
        name, _, text = word.text.rpartition("=")
        if name and name not in names:
            raise UsageError(f"no run is named `{name}`", word.where, suggest(name, names))
        where = word.where.within(len(word.text) - len(text), len(text))
        chosen |= dict.fromkeys([name] if name else names, read_carveout(text, where))

    def amended(run: Run) -> Run:
        own = {name: list(settings[name]) for name in settable(run.recipe) if name in settings}
        carveout = chosen.get(run.name, run.carveout)
        return replace(run, settings={**run.settings, **own}, carveout=carveout)

    return replace(scenario, runs=tuple(map(amended, scenario.runs)))


def prepare(
    scenario: Scenario,
    builder: Builder,
    target: Target,
    arches: Sequence[Arch],
    seed: int,
    is_traced: bool,
) -> list[Workload]:
    """Plan and build each run, with its own carveout. One that says "auto" is chosen later."""
    plans = [_plan(run, builder, target, arches, seed) for run in scenario.runs]
    configs = [plan.config for plan in plans]
    if is_traced:
        configs += [replace(config, is_traced=True) for config in configs]
    builds = builder.build(configs)

    def program(index: int) -> Program:
        plan = plans[index % len(plans)]
        return bind(replace(plan, config=configs[index]), builds[index].need())

    workloads = []
    for index, run in enumerate(scenario.runs):
        workload = Workload(run, program(index), program(len(plans) + index) if is_traced else None)
        if run.carveout == DEFAULT:
            workload = workload.with_carveout(None)
        elif isinstance(run.carveout, Expr):
            run.carveout.check_names(plans[index].values)
            workload = workload.with_carveout(run.carveout)
        workloads.append(workload)
    return workloads


def _plan(run: Run, builder: Builder, target: Target, arches: Sequence[Arch], seed: int) -> Plan:
    selection = Selection((run.recipe,), (), run.settings, tuple(arches), target)
    selection = replace(selection, arches=(selection.arch_to_run(run.recipe, target),))

    def can_launch(plan: Plan) -> Program:
        return bind(plan, builder.build_one(plan.config))

    plan = selection.first_plans(run.recipe, seed, can_launch)[0]
    if not plan.launches:
        raise UsageError(f"`{run.name}` launches nothing for this case")
    return plan
