"""Printing a sweep: a line for each shape, and then what they add up to."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.cli.output import INDENT, Output, table
from kbuild.cli.printers.verify import print_case, print_problems
from kbuild.measure.bench.outcome import BenchOutcome
from kbuild.measure.bench.result import BenchResult
from kbuild.measure.bench.sweep.result import PeerSummary, SweepSummary
from kbuild.measure.bench.sweep.summary import shape_of
from kbuild.recipe.cases import describe


def print_shape(output: Output, outcome: BenchOutcome) -> None:
    result, trial = outcome.result, outcome.trial
    print_problems(output, trial, result)
    parts = [result.config.recipe, describe(shape_of(result)), ", ".join(_figures(result))]
    if comparison := result.comparison:
        parts.append(comparison.summary)
    if trial.config and trial.config.choices:
        parts.append(f"[{describe(trial.config.choices)}]")
    print_case(output, "  ".join(filter(None, parts)), trial, result)
    output.fail(*outcome.peer_errors())
    output.warn(*outcome.timing_warnings())
    if error := outcome.gate_error():
        output.fail(error)


def _figures(result: BenchResult) -> list[str]:
    if counts := result.counts:
        figures = [f"{counts.instructions:,} instructions", f"{counts.sectors:,} sectors"]
        if result.bench_case != result.case:
            figures.append(f"counted at {describe(result.case)}")
        return figures
    gpu = result.gpu
    if gpu is None:
        return []
    figures = [f"{gpu.median_us:.2f} us (spread {gpu.spread:.1%})"]
    figures.append(f"{gpu.ceiling_share:.0%} of the ceiling")
    for peer in gpu.peers:
        ratio = f"{peer.speedup:.2f}x" if peer.speedup else peer.status
        figures.append(f"{peer.name} {ratio}")
    return figures


def print_sweeps(
    output: Output, sweeps: Sequence[SweepSummary], results: Sequence[BenchResult]
) -> None:
    for sweep in sweeps:
        output.status("sweep", f"{sweep.subject}  {sweep.source.options}")
        output.say(table(_rows(sweep), INDENT))
        if error := sweep.gate_error():
            output.fail(error)
    throttled = [result.gpu.throttled for result in results if result.gpu and result.gpu.throttled]
    if throttled:
        reasons = ", ".join(sorted({why for each in throttled for why in each}))
        output.warn(f"the card was throttled ({reasons}) at {len(throttled)} shape(s)")


def _rows(sweep: SweepSummary) -> list[tuple[str, str]]:
    rows = [
        ("figure", sweep.meaning),
        ("geometric mean", f"{sweep.show(sweep.geometric_mean)}, over {sweep.extent}"),
        ("least", sweep.show(sweep.least)),
    ]
    for index, shape in enumerate(sweep.worst):
        text = f"{sweep.show(shape.value)}  {describe(shape.case)}  {shape.peer or ''}"
        rows.append(("" if index else "worst shapes", text))
    for index, each in enumerate(sweep.unrated):
        text = f"{each.status}  {describe(each.case)}  {each.message}"
        rows.append(("" if index else "not in the mean", text))
    rows += [(peer.name, _peer_text(peer, sweep.shapes)) for peer in sweep.peers]
    if comparison := sweep.comparison:
        rows.append(("gate", comparison.summary))
    return rows


def _peer_text(peer: PeerSummary, shapes: int) -> str:
    text = f"ran at {peer.measured} of {shapes} shapes"
    if peer.geometric_mean and peer.least:
        text = f"mean {peer.geometric_mean:.3f}x, least {peer.least:.3f}x; {text}"
    return f"{text} ({peer.message})" if peer.message else text
