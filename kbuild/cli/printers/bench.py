"""Printing what `bench` measured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kbuild.base.errors import CannotRun, display_path
from kbuild.cli.output import Report, status_of, table
from kbuild.cli.printers.gate import comparison_json, report_comparison
from kbuild.cli.printers.verify import INDENT, label, record, summarise
from kbuild.device.monitor import driver_version
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.counts import Counted
from kbuild.measure.bench.measure import Measurement, PeerTiming
from kbuild.measure.bench.run import Bench, BenchOutcome
from kbuild.measure.bench.stats import NOISE_GOAL, Timing
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import describe


def report_timings(
    report: Report,
    bench: Bench,
    selection: Selection,
    remote: DeviceWorker,
    replay: Sequence[str],
    warm: bool,
    insist: bool,
) -> None:
    for outcome in bench.run(selection):
        trial, fields = outcome.trial, {}
        if outcome.measurement:
            fields = _figures(outcome, warm)
        elif outcome.counted:
            fields = {"counts": _counts(outcome.counted), "bench_case": outcome.asked}
        if fields:
            fields["resources"] = outcome.figures.resources
        if outcome.is_swept:
            fields["swept"] = True
        if outcome.comparison:
            fields["comparison"] = comparison_json(outcome.comparison)
        status = status_of(trial.error, "measured", "failed")
        name = f"{label(trial)}  {describe(trial.case or {})}"
        report.status(status, name + record(report, trial, remote, status, replay, **fields))
        if outcome.measurement:
            _report_measurement(report, name, outcome.measurement, fields, insist)
        elif outcome.counted:
            if outcome.asked != trial.case:
                report.say(f"{INDENT}reduced from {describe(outcome.asked or {})}, to be quick")
            report.say(_counts_text(outcome.counted))
            if insist and trial.recipe.peers:
                report.fail(CannotRun("peers are timed, so they need a GPU"))
        if outcome.comparison:
            report_comparison(report, name, outcome.comparison)
    has_times = any("median_us" in result for result in report.results)
    driver = remote.call(driver_version) if has_times else None
    report.extra["machine"] = {"device": remote.kind, "name": remote.name, "driver": driver}
    if bench.ceilings and bench.ceilings.rates:
        _report_ceilings(report, bench.ceilings.rates)
    summarise(report, remote)


def _report_measurement(
    report: Report, name: str, measurement: Measurement, fields: dict[str, Any], insist: bool
) -> None:
    rows = [("kbuild", *_time_cells(measurement.timing), _rate_text(fields))]
    rows += [_peer_row(peer, measurement.timing) for peer in measurement.peers]
    report.say(table(rows, INDENT))
    for peer in measurement.peers:
        if (error := peer.error) and (insist or not isinstance(error, CannotRun)):
            message = f"the peer `{peer.name}`: {error.message}"
            report.fail(type(error)(message, error.where, error.hint))
    if (noise := measurement.timing.noise) > NOISE_GOAL:
        report.warn(
            f"{name}: the noise is {noise:.2%}, over the goal of {NOISE_GOAL:.1%};"
            " sampling stopped at --max-time"
        )
    if (clocks := measurement.clocks) and clocks.throttled:
        reasons = ", ".join(clocks.throttled)
        report.warn(f"{name}: the card was throttled ({reasons}), to {clocks.sm_mhz} MHz")
    if fields["suspect"]:
        report.warn(
            f"{name}: this time is under the card's floor;"
            " it is suspect unless the kernel skips part of its buffers"
        )


def _report_ceilings(report: Report, rates: dict[str, float]) -> None:
    report.extra["ceilings"], texts = {}, []
    for name, per_us in rates.items():
        is_memory = name in ("read", "copy")
        key, unit, scale = ("gb", "GB/s", 1e3) if is_memory else ("tflop", "TFLOP/s", 1e6)
        report.extra["ceilings"][f"{name}_{key}_per_s"] = per_us / scale
        texts.append(f"{name} {per_us / scale:.0f} {unit}")
    report.say(f"ceilings measured in this run: {', '.join(texts)}")


def _timing_fields(timing: Timing) -> dict[str, Any]:
    return {"median_us": timing.median_us, "spread": timing.spread, "samples": timing.samples}


def _figures(outcome: BenchOutcome, warm: bool) -> dict[str, Any]:
    assert outcome.measurement and outcome.floor and outcome.trial.program
    plan, timing, floor = outcome.trial.program.plan, outcome.measurement.timing, outcome.floor
    peers = [
        {
            "name": peer.name,
            "status": status_of(peer.error, "measured", "failed"),
            "message": peer.error.message if peer.error else "",
            **(
                {**_timing_fields(peer.timing), "speedup": peer.timing.median_us / timing.median_us}
                if peer.timing
                else {}
            ),
        }
        for peer in outcome.measurement.peers
    ]
    return {
        **_timing_fields(timing),
        "gb_per_s": plan.bytes_moved / timing.median_us / 1e3,
        "tflop_per_s": plan.flops / timing.median_us / 1e6 if plan.flops else None,
        "bound": "memory" if floor.us == floor.memory_us else "arithmetic",
        "ceiling_share": floor.us / timing.median_us,
        "input_sets": outcome.measurement.sets,
        "peers": peers,
        "warm": warm,
        "suspect": not warm and floor.makes_suspect(timing.median_us),
        "clocks": outcome.measurement.clocks and vars(outcome.measurement.clocks),
    }


def _time_cells(timing: Timing) -> tuple[str, str]:
    return f"{timing.median_us:9.2f} us", f"spread {timing.spread:.1%}"


def _rate_text(fields: dict[str, Any]) -> str:
    rates = f"{fields['gb_per_s']:.0f} GB/s" + (
        f", {fields['tflop_per_s']:.3g} TFLOP/s" if fields["tflop_per_s"] else ""
    )
    return f"{rates}, {fields['ceiling_share']:.0%} of the {fields['bound']} ceiling"


def _peer_row(peer: PeerTiming, own: Timing) -> tuple[str, str, str, str]:
    if peer.timing is None:
        reason = peer.error.message.partition("\n")[0] if peer.error else ""
        return peer.name, status_of(peer.error, "", "failed").rjust(12), "", reason
    return (
        peer.name,
        *_time_cells(peer.timing),
        f"{peer.timing.median_us / own.median_us:.2f}x kbuild's time",
    )


def _counts(counted: Counted) -> dict[str, Any]:
    worst = {
        key: [{"file": line.file, "line": line.line, "count": line.counts[key]} for line in lines]
        for key, lines in counted.worst.items()
    }
    return {**counted.totals, "worst_lines": worst}


def _counts_text(counted: Counted) -> str:
    n = counted.totals
    ratio = f" ({n['sectors'] / n['ideal_sectors']:.2f}x)" if n["ideal_sectors"] else ""
    rows = [
        ("instructions", f"{n['instructions']:,} of PTX, over all threads"),
        ("global memory", f"{n['global_bytes']:,} bytes in {n['global_requests']:,} requests"),
        ("32-byte sectors", f"{n['sectors']:,}, against an ideal of {n['ideal_sectors']:,}{ratio}"),
        ("bank conflicts", f"{n['bank_conflicts']:,} in {n['shared_requests']:,} requests"),
        ("barriers", f"{n['barriers']:,}"),
    ]
    for key, lines in counted.worst.items():
        for index, line in enumerate(lines):
            title = "" if index else f"most {key.replace('_', ' ')}"
            rows.append((title, f"{display_path(line.file)}:{line.line}: {line.counts[key]:,}"))
    return table(rows, INDENT)
