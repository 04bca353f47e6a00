"""Verify every case of a selection."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from kbuild.base.errors import CannotRun, KbuildError, RecipeError
from kbuild.build.builder import Builder
from kbuild.device.pool import spread
from kbuild.device.protocol import TimedOut
from kbuild.device.worker import DeviceWorker
from kbuild.measure.verify.check import check
from kbuild.measure.verify.edges import edge_cases
from kbuild.measure.verify.sanitize import sanitize
from kbuild.measure.verify.shrink import shrink
from kbuild.measure.verify.trials import Trial, make_trials
from kbuild.measure.verify.verdicts import VerdictStore
from kbuild.plan.plan import Plan
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import bindable
from kbuild.recipe.model import Case


@dataclass(frozen=True)
class VerifyOptions:
    seed: int = 0
    time_limit: float = 30.0
    edges: bool = True
    sanitize: bool = False


def verify(
    selection: Selection, builder: Builder, lanes: Sequence[DeviceWorker], options: VerifyOptions
) -> Iterator[Trial]:
    """Each trial, with an error unless it passed. The `lanes` are devices of one model."""
    trials = make_trials(selection, builder, lanes[0], "cases", options.seed)
    groups = [list(group) for _, group in itertools.groupby(trials, _configuration)]

    def work(listed: list[Trial], remote: DeviceWorker) -> list[Trial]:
        added = edge_trials(listed, selection.settings) if options.edges else []
        done = list(_verify_config(listed + added, remote, options))
        done = _sanitized(done, remote, options) if options.sanitize else done
        _note(done, selection, remote, options)
        return done

    def give_up(listed: list[Trial], error: KbuildError) -> list[Trial]:
        return [replace(trial, error=trial.error or error) for trial in listed]

    for done in spread(groups, lanes, work, give_up):
        yield from done


def _note(
    trials: list[Trial], selection: Selection, remote: DeviceWorker, options: VerifyOptions
) -> None:
    """A pass counts for `kbuild pack` only if --set has left the recipe's cases as they are."""
    recipe, config, build = trials[0].recipe, trials[0].config, trials[0].build
    if not (config and build and build.built):
        return
    ledger, device = VerdictStore(recipe, config, build.built), remote.name
    plans = [trial.program.plan for trial in trials if trial.program]
    if plans and not config.arch.runs_on(plans[0].target.arch):
        device += ", from its PTX"

    def identity(trial: Trial) -> str:
        return trial.replay(["--device", remote.kind, *["--sanitize"] * options.sanitize])

    ledger.clear_failures(device, (identity(t) for t in trials if t.program and not t.error))
    for trial in (trial for trial in trials if trial.is_wrong):
        ledger.note_failure(device, identity(trial))
    narrowed = selection.settings.keys() & {*bindable(recipe), *recipe.knobs}
    is_whole = narrowed <= {*recipe.variants, *recipe.params} and not config.knobs
    if is_whole and not any(trial.error for trial in trials):
        ledger.note_pass(device)


def _configuration(trial: Trial) -> object:
    return trial.recipe.path, trial.config and trial.config.label


def edge_trials(listed: list[Trial], fixed: Collection[str]) -> list[Trial]:
    ready = [trial for trial in listed if trial.program]
    plans = [trial.program.plan for trial in ready if trial.program]

    def plan_for(case: Case) -> Plan | None:
        program = ready[0].vary(case).program
        return program.plan if program else None

    cases = edge_cases(plans, fixed, plan_for)
    return [replace(ready[0].vary(case), is_edge=True) for case in cases]


def _verify_config(
    trials: list[Trial], remote: DeviceWorker, options: VerifyOptions
) -> Iterator[Trial]:
    def run(trial: Trial) -> Trial:
        try:
            if trial.program:
                remote.call(check, trial.program, options.time_limit)
        except KbuildError as error:
            return replace(trial, error=error)
        return trial

    has_failed = has_hung = False
    for trial in trials:
        if trial.is_edge and has_hung:
            return  # each of the rest could cost the whole time limit, and the verdict is known
        trial = run(trial)
        if trial.is_edge and isinstance(trial.error, RecipeError):
            continue  # the recipe's data or reference is written for its own sizes only
        has_hung |= isinstance(trial.error, TimedOut)
        if trial.is_wrong and not has_failed and not has_hung:
            has_failed = True
            trial = replace(trial, shrunk=shrink(trial, run))
        yield trial


def _sanitized(trials: list[Trial], remote: DeviceWorker, options: VerifyOptions) -> list[Trial]:
    """`trials`, with those that have passed so far also put through compute-sanitizer."""
    passed = {i: t.program for i, t in enumerate(trials) if t.program and not t.error}
    verdicts: list[KbuildError | None] = [
        CannotRun("--sanitize needs a GPU", hint="the CPU device makes such checks by itself")
    ] * len(passed)
    if passed and remote.kind == "cuda":
        verdicts = sanitize(list(passed.values()), options.time_limit)
    for index, verdict in zip(passed, verdicts, strict=True):
        trials[index] = replace(trials[index], error=verdict)
    return trials
