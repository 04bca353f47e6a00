"""A scenario's runs, planned for one card and built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kbuild.base.errors import UsageError, suggest
from kbuild.build.builder import Builder
from kbuild.device.program import Call, Program, bind
from kbuild.hardware.target import Arch, Target
from kbuild.plan.plan import Plan, carveout_percent
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import Settings, settable
from kbuild.recipe.model import Word
from kbuild.recipe.scenario import DEFAULT, Carveout, Run, Scenario, read_carveout


@dataclass(frozen=True)
class Workload:
    run: Run
    program: Program
    traced: Program | None = None

    @property
    def name(self) -> str:
        return self.run.name

    def label(self, call: Call) -> str:
        """The run's name, and the kernel's if the run has several."""
        return self.name + f" ({call.kernel.name})" * (len(self.program.calls) > 1)

    def with_carveout(self, percent: int | None) -> Workload:
        def changed(program: Program) -> Program:
            steps = tuple(replace(step, carveout=percent) for step in program.plan.launches)
            return bind(replace(program.plan, launches=steps), program.built)

        return Workload(self.run, changed(self.program), self.traced and changed(self.traced))


def with_carveouts(tenants: Sequence[Workload], percents: Mapping[int, int]) -> list[Workload]:
    return [t.with_carveout(percents[i]) if i in percents else t for i, t in enumerate(tenants)]


def amend(scenario: Scenario, settings: Settings, carveouts: Sequence[Word]) -> Scenario:
    """With --set for each run that has the name, and each --carveout of `[RUN=]VALUE`."""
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
    """Each run with its own carveout. AUTO is still to be chosen."""
    plans = [_plan(run, target, arches, seed) for run in scenario.runs]
    configs = [plan.config for plan in plans]
    builds = builder.build([*configs, *(replace(c, is_traced=True) for c in configs if is_traced)])
    programs = [
        bind(replace(plan, config=build.config), build.need())
        for plan, build in zip(plans * 2, builds, strict=False)
    ]
    traced: Mapping[int, Program] = dict(enumerate(programs[len(plans) :]))
    tenants = []
    for index, (run, plan) in enumerate(zip(scenario.runs, plans, strict=True)):
        tenant = Workload(run, programs[index], traced.get(index))
        if run.carveout == DEFAULT:
            tenant = tenant.with_carveout(None)
        elif run.carveout and not isinstance(run.carveout, str):
            scope = plan.config.scope(plan.values)
            run.carveout.check_names(plan.values)
            tenant = tenant.with_carveout(carveout_percent(run.carveout, scope, target))
        tenants.append(tenant)
    return tenants


def _plan(run: Run, target: Target, arches: Sequence[Arch], seed: int) -> Plan:
    selection = Selection((run.recipe,), (), run.settings, tuple(arches), target)
    arch = selection.arch_to_run(run.recipe, target)
    plan = replace(selection, arches=(arch,)).first_plans(run.recipe, seed)[0]
    if not plan.launches:
        raise UsageError(f"`{run.name}` launches nothing for this case")
    return plan
