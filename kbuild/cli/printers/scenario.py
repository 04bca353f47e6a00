"""Printing for `colocate` and `trace`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kbuild.base.errors import display_path
from kbuild.cli.output import Report, file_name, size_text, table, write_file
from kbuild.deliver.report.perfetto import trace_json
from kbuild.deliver.report.timeline_page import page
from kbuild.hardware.occupancy import occupancy
from kbuild.measure.colocate.predict import Prediction
from kbuild.measure.colocate.run import ScenarioOutcome
from kbuild.measure.colocate.timeline import Timeline, Traced
from kbuild.measure.colocate.workload import Workload
from kbuild.recipe.scenario import AUTO

_ANSWERS = {True: "yes", False: "no", None: "unknown"}
_MOST_GROUPS = 4


def _time(us: float) -> str:
    return f"{us:.1f} us" if us < 1000 else f"{us / 1000:.2f} ms"


def _spread(counts: Sequence[int]) -> str:
    return str(min(counts)) + f" to {max(counts)}" * (max(counts) > min(counts))


def _carveout(tenant: Workload) -> str:
    percents = dict.fromkeys(call.step.carveout for call in tenant.program.calls)
    text = ", ".join("default" if each is None else f"{each}%" for each in percents)
    return text + " (auto)" * (tenant.run.carveout == AUTO)


def _add_runs(report: Report, study: ScenarioOutcome, status: str) -> None:
    for warning in study.warnings:
        report.warn(warning)
    report.say(f"{study.scenario.name} on {study.target.name}")
    rows: list[tuple[str, ...]] = [
        ("", "repeats", "grid", "threads", "registers", "shared", "carveout", "for each SM")
    ]
    for index, tenant in enumerate(study.tenants):
        plan, run, kernels = tenant.program.plan, tenant.run, []
        for call in tenant.program.calls:
            demand, blocks = call.demand, occupancy(call.demand, study.target).blocks
            name = tenant.label(call)
            sizes = map(
                str, (run.repeats, np.prod(call.step.grid), demand.threads, demand.registers)
            )
            rows.append(
                (name, *sizes, size_text(demand.shared_bytes), _carveout(tenant), str(blocks))
            )
            kernels.append({"name": call.kernel.name, **vars(demand), "blocks_per_sm": blocks})
        fields: dict[str, Any] = {"run": run.name, "case": plan.case, "kernels": kernels}
        if seen := study.observed:
            fields["together_us"] = seen.together.each[index]
            fields["launches"] = [
                {"kernel": x.kernel, "repeat": x.repeat, "sms": x.sms, "span_us": x.span_us}
                for x in seen.launches
                if x.run == run.name
            ]
            if seen.alone:
                fields |= {"alone_us": seen.alone[index], "slowdown": study.slowdowns[index]}
        report.add(run.recipe, plan.config, status, target=study.target.name, **fields)
    report.say(table(rows, "  "))


def _percents(ranges: Sequence[range]) -> str:
    return ", ".join(_spread([each[0], each[-1]]) + "%" for each in ranges)


def _report_pair(report: Report, each: Prediction, shared: bool | None, measured: bool) -> object:
    first, second, verdict = each.first.label, each.second.label, each.verdict
    report.say(f"  can {second} start beside {first}? {_ANSWERS[verdict.shares]}")
    report.say(f"    {verdict.reason}")
    for label, ranges in ((first, each.first_carveouts), (second, each.second_carveouts)):
        if ranges:
            report.say(f"    it could with {label} at a carveout of {_percents(ranges)}")
    held = None if shared is None or verdict.shares is None else shared == verdict.shares
    if measured and shared is None:
        report.say(f"    not shown: {first} is too brief, or leaves enough idle SMs for {second}")
    elif measured:
        outcome = {True: ", so the prediction held", False: ", so the prediction FAILED", None: ""}
        report.say(f"    measured: it {'did' if shared else 'did not'}{outcome[held]}")
    return {
        "first": first,
        "second": second,
        "shares": verdict.shares,
        "reason": verdict.reason,
        "first_carveouts": [[span[0], span[-1]] for span in each.first_carveouts],
        "second_carveouts": [[span[0], span[-1]] for span in each.second_carveouts],
        **({"shared": shared, "held": held} if measured else {}),
    }


def _sms_used(launches: Sequence[Traced]) -> str:
    """Consecutive launches that used the same number of SMs are told together."""
    counts = [len(launch.sms) for launch in launches]
    groups = [(count, len(list(same))) for count, same in itertools.groupby(counts)]
    if len(groups) > _MOST_GROUPS:
        return f"{_spread(counts)}, median {int(np.median(counts))}"
    return ", then ".join(f"{count}" + f" (x{times})" * (times > 1) for count, times in groups)


def _summarise(report: Report, timeline: Timeline) -> list[str]:
    rows = [("", "launches", "blocks", "median block", "SMs that each launch used")]
    for launches in timeline.kernels.values():
        name = launches[0].label
        lasting = np.concatenate([launch.end - launch.start for launch in launches])
        median = _time(float(np.median(lasting)) / 1000)
        rows.append((name, str(len(launches)), str(lasting.size), median, _sms_used(launches)))
    busy, shared = timeline.occupied()
    used = len(np.unique(timeline.column("sm")))
    notes = [
        f"{used} of {timeline.sms} SMs used, in {_time(timeline.span_us)}",
        f"{busy:.0%} of all SM time had a block",
    ]
    if len({launch.run for launch in timeline.launches}) > 1:
        notes.append(f"{shared:.1%} had blocks of two runs")
    report.say(table(rows, "  ") + "\n  " + "; ".join(notes))
    report.extra |= {"sms_used": used, "busy_share": busy, "shared_share": shared}
    return notes


def report_colocation(report: Report, study: ScenarioOutcome) -> None:
    seen = study.observed
    _add_runs(report, study, "measured" if seen else "predicted")
    report.extra["pairs"] = [
        _report_pair(report, each, seen.shared[index] if seen else None, bool(seen))
        for index, each in enumerate(study.predictions)
    ]
    remedy = {study.tenants[index].name: percent for index, percent in (study.remedy or {}).items()}
    report.extra["auto_carveouts"] = remedy or None
    if remedy:
        listed = ", ".join(f"{name} at {percent}%" for name, percent in remedy.items())
        report.say(f'  with carveout = "auto", all would share in any order: {listed}')
    if seen:
        times = zip(study.tenants, seen.alone, seen.together.each, study.slowdowns, strict=True)
        rows = [(t.name, _time(a), _time(b), f"{factor:.2f}x") for t, a, b, factor in times]
        total = ("total", _time(sum(seen.alone)), _time(seen.together.total), "")
        report.say(table([("", "alone", "together", "slowdown"), *rows, total], "  "))
        report.extra["total_us"] = seen.together.total
        _summarise(report, study.timeline)
    for error in study.unmet():
        report.fail(error)


def report_trace(report: Report, study: ScenarioOutcome, folder: Path) -> None:
    seen, timeline = study.observed, study.timeline
    assert seen
    _add_runs(report, study, "measured")
    notes = _summarise(report, timeline)
    overhead = seen.traced.total / seen.together.total - 1
    report.say(
        f"  tracing changes the time by {overhead:+.1%}:"
        f" {_time(seen.traced.total)}, against {_time(seen.together.total)} without"
    )
    carveouts = [f"{t.name} at {_carveout(t)}" for t in study.tenants if _carveout(t) != "default"]
    stem = file_name(study.scenario.name)
    files = {
        "page": write_file(folder / f"{stem}.html", page(timeline, [*carveouts, *notes])),
        "trace": write_file(folder / f"{stem}.trace.json", trace_json(timeline)),
    }
    report.say("  wrote " + " and ".join(map(display_path, files.values())))
    report.extra |= {"overhead": overhead, **{key: path.absolute() for key, path in files.items()}}
