"""Printing for `colocate` and `trace`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from kbuild.cli.output import Output, size_text, table
from kbuild.measure.colocate.result import (
    ColocateSummary,
    PairResult,
    RunResult,
    SmUsage,
    TraceSummary,
)
from kbuild.measure.colocate.run import ScenarioOutcome
from kbuild.measure.colocate.timeline import Timeline, TracedLaunch
from kbuild.measure.colocate.workload import Workload
from kbuild.recipe.scenario import AUTO

_ANSWERS = {True: "yes", False: "no", None: "unknown"}
_CONCLUSIONS = {True: ", so the prediction held", False: ", so the prediction FAILED", None: ""}
_MOST_GROUPS = 4


def print_runs(output: Output, outcome: ScenarioOutcome, results: Sequence[RunResult]) -> None:
    output.warn(*outcome.warnings)
    output.say(f"{outcome.scenario.name} on {outcome.target.name}")
    rows: list[Sequence[object]] = [
        ("", "repeats", "grid", "threads", "registers", "shared", "carveout", "for each SM")
    ]
    for workload, result in zip(outcome.workloads, results, strict=True):
        for launch, kernel in zip(workload.program.launches, result.kernels or (), strict=True):
            row = (
                workload.label(launch),
                workload.run.repeats,
                math.prod(launch.grid),
                kernel.block.threads,
                kernel.block.registers,
                size_text(kernel.block.shared_bytes),
                _carveout(workload),
                kernel.blocks_per_sm,
            )
            rows.append(row)
    output.say(table(rows, "  "))


def print_colocation(output: Output, outcome: ScenarioOutcome, summary: ColocateSummary) -> None:
    for pair in summary.pairs:
        _print_pair(output, pair)
    if summary.auto_carveouts:
        listed = ", ".join(
            f"{run} at {percent}%" for run, percent in summary.auto_carveouts.items()
        )
        output.say(f'  with carveout = "auto", all would share in any order: {listed}')
    if (observed := outcome.observed) and summary.usage:
        rows = [("", "alone", "together", "slowdown")]
        for index, workload in enumerate(outcome.workloads):
            alone, together = observed.alone[index], observed.together.each[index]
            slowdown = f"{outcome.slowdowns[index]:.2f}x"
            rows.append((workload.name, _time(alone), _time(together), slowdown))
        rows.append(("total", _time(sum(observed.alone)), _time(observed.together.total), ""))
        output.say(table(rows, "  "))
        _print_timeline(output, outcome.timeline, summary.usage)


def print_trace(output: Output, outcome: ScenarioOutcome, summary: TraceSummary) -> None:
    observed = outcome.observed
    assert observed
    _print_timeline(output, outcome.timeline, summary.usage)
    output.say(
        f"  tracing changes the time by {summary.overhead:+.1%}:"
        f" {_time(observed.traced.total)}, against {_time(observed.together.total)} without"
    )


def trace_captions(outcome: ScenarioOutcome, summary: TraceSummary) -> list[str]:
    """Return the facts that stand under the title of a trace's page."""
    carveouts = [
        f"{workload.name} at {_carveout(workload)}"
        for workload in outcome.workloads
        if _carveout(workload) != "default"
    ]
    return [*carveouts, *_usage_facts(outcome.timeline, summary.usage)]


def _print_pair(output: Output, pair: PairResult) -> None:
    first, second = pair.first, pair.second
    output.say(f"  can {second} start beside {first}? {_ANSWERS[pair.shares]}")
    output.say(f"    {pair.reason}")
    for label, ranges in ((first, pair.first_carveouts), (second, pair.second_carveouts)):
        if ranges:
            percents = ", ".join(f"{_range(lowest, highest)}%" for lowest, highest in ranges)
            output.say(f"    it could with {label} at a carveout of {percents}")
    if pair.measurement is None:
        return
    if pair.measurement.shared is None:
        output.say(f"    not shown: {first} is too brief, or leaves enough idle SMs for {second}")
    else:
        seen = "did" if pair.measurement.shared else "did not"
        output.say(f"    measured: it {seen}{_CONCLUSIONS[pair.measurement.held]}")


def _print_timeline(output: Output, timeline: Timeline, usage: SmUsage) -> None:
    rows: list[Sequence[object]] = [
        ("", "launches", "blocks", "median block", "SMs that each launch used")
    ]
    for launches in timeline.kernels.values():
        durations_ns = np.concatenate([launch.end - launch.start for launch in launches])
        median = _time(float(np.median(durations_ns)) / 1000)
        rows.append(
            (launches[0].label, len(launches), durations_ns.size, median, _sms_used(launches))
        )
    output.say(table(rows, "  "))
    output.say("  " + "; ".join(_usage_facts(timeline, usage)))


def _usage_facts(timeline: Timeline, usage: SmUsage) -> list[str]:
    facts = [
        f"{usage.sms_used} of {timeline.sms} SMs used, in {_time(timeline.span_us)}",
        f"{usage.busy_share:.0%} of all SM time had a block",
    ]
    if len({launch.run for launch in timeline.launches}) > 1:
        facts.append(f"{usage.shared_share:.1%} had blocks of two runs")
    return facts


def _sms_used(launches: Sequence[TracedLaunch]) -> str:
    """Consecutive launches that used the same number of SMs are shown as one group."""
    counts = [len(launch.sms) for launch in launches]
    groups = [(count, len(list(same))) for count, same in itertools.groupby(counts)]
    if len(groups) > _MOST_GROUPS:
        return f"{_range(min(counts), max(counts))}, median {int(np.median(counts))}"
    return ", then ".join(
        f"{count} (x{times})" if times > 1 else str(count) for count, times in groups
    )


def _carveout(workload: Workload) -> str:
    percents = dict.fromkeys(launch.carveout for launch in workload.program.launches)
    text = ", ".join("default" if percent is None else f"{percent}%" for percent in percents)
    return f"{text} (auto)" if workload.run.carveout == AUTO else text


def _time(us: float) -> str:
    return f"{us:.1f} us" if us < 1000 else f"{us / 1000:.2f} ms"


def _range(lowest: int, highest: int) -> str:
    return f"{lowest} to {highest}" if highest > lowest else str(lowest)
