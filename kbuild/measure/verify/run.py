"""Verify every case of a selection."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError, first_line
from kbuild.build.builder import Builder
from kbuild.device.offsets import may_wrap
from kbuild.device.pool import DevicePool, spread
from kbuild.device.protocol import TimedOut
from kbuild.device.worker import DeviceWorker
from kbuild.measure.verify.added import run_added_trials
from kbuild.measure.verify.alignment import needed_alignments
from kbuild.measure.verify.check import check
from kbuild.measure.verify.recorder import VerdictRecorder, runs_own_cases
from kbuild.measure.verify.reference_program import compared_with_itself
from kbuild.measure.verify.result import VerifyOutcome
from kbuild.measure.verify.runner import TrialRunner
from kbuild.measure.verify.sanitize import sanitize
from kbuild.measure.verify.shrink import shrink
from kbuild.measure.verify.trials import Trial, make_trials
from kbuild.measure.verify.unreferenced import with_what_was_checked
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import describe, select_cases

# Takes a title, and gives a function that takes the count done and the total.
Progress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]
# Starts at most so many more processes on a worker's device.
MoreProcesses = Callable[[DeviceWorker, int], Sequence[DeviceWorker]]

_CONFIGS_FOR_A_PROCESS = 4
_MOST_PROCESSES = 8  # Each may need a gigabyte, and this process plans the cases of all of them.


def _no_progress(title: str) -> AbstractContextManager[Callable[[int, int], None]]:
    return nullcontext(lambda done, total: None)


@dataclass(frozen=True)
class VerifyOptions:
    seed: int = 0
    time_limit: float = 30.0
    edges: bool = True
    sanitize: bool = False
    replay: Sequence[str] = ()  # options to add to the command that repeats a failure
    progress: Progress = _no_progress
    more_processes: MoreProcesses = lambda worker, count: []


def device_groups(
    pool: DevicePool, options: VerifyOptions, warn: Callable[[str], None]
) -> list[list[DeviceWorker]]:
    """Return the devices by model. Each model verifies every case.

    compute-sanitizer starts a process of its own on the first GPU, so it is given no other.
    """
    return [[pool.first]] if options.sanitize else pool.groups(warn)


def verify(
    selection: Selection, builder: Builder, workers: Sequence[DeviceWorker], options: VerifyOptions
) -> Iterator[VerifyOutcome]:
    """Verify each case on one of `workers`, which are devices of one model."""
    started_ns = time.time_ns()
    trials = make_trials(selection, builder, workers[0], "cases", options.seed)
    by_config = [list(group) for _, group in itertools.groupby(trials, _config_of)]
    workers = [*workers, *_cpu_helpers(workers[0], by_config, builder.cores, options)]
    recorders = {
        each: VerdictRecorder(each, builder.warn, options.sanitize, started_ns) for each in workers
    }

    def work(listed: list[Trial], worker: DeviceWorker) -> list[Trial]:
        is_complete = options.edges and runs_own_cases(listed[0], selection)
        if is_complete and listed[0].program:
            recorders[worker].watch()
        # Several workers' bars would overwrite one another.
        progress = options.progress if len(workers) == 1 else _no_progress
        with progress(listed[0].label) as show:
            runner = TrialRunner(
                worker,
                recorders[worker],
                options.time_limit,
                show,
                len(listed),
                needs_reference=False,
            )
            done = _verify_config(listed, selection.settings, runner, options)
        if options.sanitize:
            done = _sanitize_passed(done, worker, options)
        _warn_of_dropped_cases(done, builder.warn)
        done = _with_uncompared_as_errors(done, worker.kind)
        recorders[worker].record(done, is_complete)
        return done

    def give_up(listed: list[Trial], error: KbuildError) -> list[Trial]:
        return [replace(trial, error=trial.error or error) for trial in listed]

    for done in spread(by_config, workers, work, give_up):
        for trial in done:
            if trial.error or not trial.is_redundant:
                yield VerifyOutcome.of(trial, workers[0], options.seed, options.replay)


def _warn_of_dropped_cases(trials: Sequence[Trial], warn: Callable[[str], None]) -> None:
    dropped = [(t, t.uncompared) for t in trials if t.uncompared and not t.program]
    for trial, why in dropped[:1]:
        reason = first_line(why.message)
        warn(
            f"{len(dropped)} added case(s) of {trial.label} were not compared, such as"
            f" {describe(trial.case or {})}: {reason}"
        )


def _with_uncompared_as_errors(trials: Sequence[Trial], device_kind: str) -> list[Trial]:
    """A case in which nothing was found is still no pass, unless all its values were compared."""
    vacuous = compared_with_itself([trial.program for trial in trials if trial.program])
    marked = []
    for trial in trials:
        if trial.program and not trial.error:
            uncompared = trial.uncompared
            names = [name for name in vacuous if name in trial.program.plan.buffers]
            if names and not uncompared:
                why = vacuous[names[0]]
                uncompared = with_what_was_checked(why, names, trial.program, device_kind)
            error = None if trial.is_redundant else uncompared
            trial = replace(trial, error=error, uncompared=uncompared)
        marked.append(trial)
    return marked


def _cpu_helpers(
    first: DeviceWorker, by_config: Sequence[Sequence[Trial]], jobs: int, options: VerifyOptions
) -> list[DeviceWorker]:
    """Start more CPU devices for many configurations, since most small cases use only one core."""
    runnable = sum(any(trial.program for trial in trials) for trials in by_config)
    count = min(runnable // _CONFIGS_FOR_A_PROCESS, jobs, _MOST_PROCESSES) - 1
    helpers = []
    for helper in options.more_processes(first, count) if first.kind == "cpu" else ():
        with contextlib.suppress(KbuildError):  # The others do its share.
            helper.info()
            helpers.append(helper)
    return helpers


def dump(trial: Trial, worker: DeviceWorker, path: Path, time_limit: float) -> bool:
    """Run a trial again, and save its arrays. Return whether it has failed this time."""
    assert trial.program
    try:
        worker.call(
            check, trial.program, time_limit, trial.rounds, path.absolute(), needs_reference=False
        )
    except CheckFailed:
        return True
    return False


def _config_of(trial: Trial) -> object:
    return trial.recipe.path, trial.config and trial.config.label


def _verify_config(
    listed: list[Trial], fixed: Collection[str], runner: TrialRunner, options: VerifyOptions
) -> list[Trial]:
    """Run the trials of one configuration, and shrink the first that gives a wrong result."""
    done = list(map(runner.run, listed))
    if options.edges:
        done += list(run_added_trials(done, fixed, runner.run))
        done += _wrapped_offsets(listed[0], fixed, runner)
    needed = needed_alignments(done)
    fails_at = {name: size for trial in reversed(done) for name, size in trial.fails_at.items()}
    done = [replace(trial, alignments=needed, fails_at=fails_at) for trial in done]
    first = next((index for index, trial in enumerate(done) if trial.is_wrong), None)
    if first is not None and done[first].rounds and not isinstance(done[first].error, TimedOut):
        done[first] = replace(done[first], shrunk=shrink(done[first], runner.run))
    return done


def _wrapped_offsets(listed: Trial, fixed: Collection[str], runner: TrialRunner) -> list[Trial]:
    """Return the `bench` cases at which a 32-bit offset wraps. No result of theirs is compared."""
    recipe = listed.recipe
    if not (listed.config and listed.program) or not set(fixed).isdisjoint(recipe.dimensions):
        return []
    cases = select_cases(recipe, recipe.bench, {}, listed.config.choices, all_params=True)
    trials = (replace(listed.vary(case), rounds=0, added_for="large offsets") for case in cases)
    large = (trial for trial in trials if trial.program and may_wrap(trial.program.plan))
    return [trial for trial in map(runner.run, large) if trial.is_wrong]


def _sanitize_passed(
    trials: list[Trial], worker: DeviceWorker, options: VerifyOptions
) -> list[Trial]:
    """Put the trials that have passed so far through compute-sanitizer, and return all of them."""
    passed = {
        i: trial.program for i, trial in enumerate(trials) if trial.program and not trial.error
    }
    errors: Sequence[KbuildError | None]
    if passed and worker.kind == "cuda":
        errors = sanitize(list(passed.values()), options.time_limit)
    else:
        hint = "the CPU device makes such checks by itself"
        errors = [CannotRun("--sanitize needs a GPU", hint=hint) for _ in passed]
    for index, error in zip(passed, errors, strict=True):
        trials[index] = replace(trials[index], error=error)
    return trials
