"""Benchmark every `bench` case of a selection."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kbuild.bench.ceilings import Ceilings, Floor
from kbuild.bench.counts import MOST_INSTRUCTIONS, Counted, count, quick_shapes
from kbuild.bench.measure import Measurement, PeerTiming, measure
from kbuild.bench.peers import RecipeRival, Rival, TorchRival
from kbuild.bench.rig import Method
from kbuild.build import Builder
from kbuild.config import configure
from kbuild.device.cpu import OverBudget
from kbuild.device.program import Program, bind
from kbuild.device.remote import Remote
from kbuild.errors import KbuildError, RecipeError
from kbuild.plan import Plan, make_plan
from kbuild.recipe.cases import bindable, read_binding
from kbuild.recipe.model import Case, Data, Peer
from kbuild.recipe.project import find_recipe
from kbuild.selection import Selection
from kbuild.verify.trials import Trial, make_trials


@dataclass(frozen=True)
class Options:
    seed: int = 0
    time_limit: float = 30.0
    warm: bool = False
    max_seconds: float = 3.0
    peers: bool = True
    extra_rivals: Callable[[Plan], Sequence[Rival]] = lambda plan: ()


@dataclass(frozen=True)
class Outcome:
    trial: Trial  # has the error if there is no measurement
    measurement: Measurement | None = None
    floor: Floor | None = None
    counted: Counted | None = None  # in place of those two, on the CPU device
    asked: Case | None = None  # the recipe's own case, which the counted one may be smaller than


class Bench:
    def __init__(self, builder: Builder, remote: Remote, options: Options) -> None:
        self._builder, self._remote, self._options = builder, remote, options
        self.ceilings: Ceilings | None = None

    def run(self, selection: Selection) -> Iterator[Outcome]:
        for trial in make_trials(
            selection, self._builder, self._remote, "bench", self._options.seed
        ):
            try:
                if trial.program is None:
                    yield Outcome(trial)
                elif self._remote.kind == "cpu":
                    yield self._count(trial, selection)
                else:
                    yield self._measure(trial, trial.program)
            except KbuildError as error:
                yield Outcome(replace(trial, error=error))

    def _count(self, asked: Trial, selection: Selection) -> Outcome:
        shapes = list(quick_shapes(asked, selection.settings))
        for trial in shapes:
            assert trial.program
            budget = 0 if trial is shapes[-1] else MOST_INSTRUCTIONS
            try:
                counted = self._remote.call(count, trial.program, self._options.time_limit, budget)
                return Outcome(trial, counted=counted, asked=asked.case)
            except OverBudget:
                continue
            except KbuildError as error:
                return Outcome(replace(trial, error=error))
        raise AssertionError("the last shape has no budget")

    def _measure(self, trial: Trial, program: Program) -> Outcome:
        options, plan = self._options, program.plan
        if self.ceilings is None:
            own_compiler = replace(self._builder, compiler=None)
            self.ceilings = Ceilings(self._remote, own_compiler, plan.target, trial.recipe.project)
        rivals, unready = list(options.extra_rivals(plan)), []
        for peer in trial.recipe.peers if options.peers else ():
            try:
                rivals += self._rivals(peer, plan)
            except KbuildError as error:
                unready.append(PeerTiming(peer.name, error=error))
        method = Method(self.ceilings.sweep, options.warm, options.max_seconds, options.time_limit)
        measurement = self._remote.call(measure, program, rivals, method)
        measurement = replace(measurement, peers=(*measurement.peers, *unready))
        return Outcome(trial, measurement, self.ceilings.floor(plan))

    def _rivals(self, peer: Peer, plan: Plan) -> list[Rival]:
        if peer.kind == "torch":
            return [
                TorchRival(f"{peer.name} eager", peer.code, False),
                TorchRival(f"{peer.name} compiled", peer.code, True),
            ]
        own = plan.config.recipe
        recipe, *others = find_recipe(peer.code.text, own.project, own.path.parent)
        if isinstance(recipe, KbuildError):
            raise (
                recipe
                if recipe.where
                else RecipeError(recipe.message, peer.code.where, recipe.hint)
            )
        if others:
            raise RecipeError("a peer is one recipe, not a folder", peer.code.where)
        choices = {
            name: value for name, value in plan.config.variants.items() if name in recipe.variants
        }
        for name, value in choices.items():
            read_binding(recipe, name, value, peer.code.where)
        config = configure(recipe, choices, Selection((), ()).arch_to_run(recipe, plan.target))
        values = {name: plan.values[name] for name in bindable(recipe) if name in plan.values}
        data = {name: value for name, value in plan.case.items() if isinstance(value, Data)}
        theirs = make_plan(config, {**values, **data}, plan.target, plan.seed)
        return [RecipeRival(peer.name, bind(theirs, self._builder.build_one(config)), peer.code)]
