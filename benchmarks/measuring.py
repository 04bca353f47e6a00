"""What the benchmarks have in common."""

import contextlib
import statistics
import sys

from kbuild.base.errors import KbuildError
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.device.program import bind
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.internal_kernels import InternalKernels
from kbuild.measure.bench.timing import TimingBuffers, TimingMethod, program_operation
from kbuild.measure.tune.goals import list_goals
from kbuild.measure.tune.space import explore
from kbuild.measure.verify.data import make_inputs
from kbuild.plan.selection import select
from kbuild.recipe.cases import parse_settings


def open_worker(kind):
    """Return a context manager that gives a worker for the "cuda" or the "cpu" device."""
    return contextlib.closing(DeviceWorker.first(kind))


def print_row(cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(titles):
    """Start a Markdown table whose first column is text and whose others are numbers."""
    print_row(titles)
    print("|---|" + "--:|" * (len(titles) - 1))


def verdict(is_met):
    return "met" if is_met else "MISSED"


def judge(ratios, min_mean, min_least):
    """Print the ratios' mean and least beside their targets, and return whether both are met."""
    mean, least = statistics.geometric_mean(ratios), min(ratios)
    print(f"\nthe geometric mean: {mean:.3f}x, target {min_mean}x, {verdict(mean >= min_mean)}")
    print(f"the slowest shape: {least:.3f}x, target {min_least}x, {verdict(least >= min_least)}\n")
    return mean >= min_mean and least >= min_least


def measure_case(bench, name, settings, use_lock=False):
    """Time one case and its peers. Exit 1 if it gets no time, and 3 if a peer does not run."""
    (outcome,) = bench.run(select([name], parse_settings(settings), use_lock=use_lock))
    if outcome.measurement is None:
        sys.exit(str(outcome.trial.error))
    for peer in outcome.measurement.peers:
        if peer.error:
            print(f"{peer.name} did not run: {peer.error}", file=sys.stderr)
            sys.exit(3)
    return outcome


def print_ceilings(bench):
    rates = bench.summary().ceilings or {}
    print("\nceilings: " + ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items()))


def make_builder():
    return Builder(lambda config: Cache.choose(None, config.recipe.project))


def only_goal(name, settings, card=None):
    (goal,), _ = list_goals(select([name], parse_settings(settings)), card)
    return goal


def _time_in_turns(device, programs, method):
    with device.scope() as scope:
        plan = programs[0].plan
        buffers = TimingBuffers(device, scope, plan, make_inputs(plan, 0, "normal"), method)
        return buffers.time_in_turns([program_operation(buffers, program) for program in programs])


def time_all(name, settings, is_wanted=lambda choices: True):
    """Time a recipe's candidates in turns.

    Return the card's name, and a list with each candidate's choices and median in microseconds.
    """
    builder = make_builder()
    with open_worker("cuda") as worker:
        goal = only_goal(name, settings, worker.info().target)
        points = [point for point in explore(goal, 0) if point.plan and is_wanted(point.choices)]
        builds = builder.build([point.plan.config for point in points])
        choices = []
        programs = []
        for point, build in zip(points, builds, strict=True):
            with contextlib.suppress(KbuildError):  # The tuner would prune this candidate too.
                programs.append(bind(point.plan, build.need()))
                choices.append(point.choices)
        flush = InternalKernels(builder, goal.recipe.project, goal.target).l2_flush()
        timings = worker.call(_time_in_turns, programs, TimingMethod(flush))
    medians = [timing.median_us for timing in timings]
    return worker.name, list(zip(choices, medians, strict=True))
