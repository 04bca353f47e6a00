"""Printing what `bench` measured."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.base.errors import display_path, first_line
from kbuild.cli.output import INDENT, Output, table
from kbuild.cli.printers.verify import print_case, print_problems, print_totals
from kbuild.measure.bench.outcome import BenchOutcome
from kbuild.measure.bench.result import (
    GB_PER_S,
    TFLOP_PER_S,
    BenchResult,
    BenchSummary,
    CpuCounts,
    GpuResult,
    PeerResult,
    tally_verdicts,
)
from kbuild.recipe.cases import describe


def print_bench_case(output: Output, outcome: BenchOutcome) -> None:
    result = outcome.result
    print_problems(output, outcome.trial, result)
    print_case(output, outcome.label, outcome.trial, result)
    if result.gpu:
        output.say(_times_table(result.gpu))
    elif result.counts:
        if result.bench_case != result.case:
            asked = describe(result.asked_case)
            output.say(f"{INDENT}reduced from {asked}, which would be slow to emulate")
        output.say(_counts_table(result.counts))
    output.fail(*outcome.peer_errors())
    output.warn(*outcome.timing_warnings())
    if comparison := result.comparison:
        output.say(INDENT + comparison.summary)
    if error := outcome.gate_error():
        output.fail(error)


def print_bench_summary(
    output: Output, results: Sequence[BenchResult], summary: BenchSummary
) -> None:
    if summary.ceilings:
        rates = ", ".join(_ceiling_text(key, rate) for key, rate in summary.ceilings.items())
        output.say(f"ceilings measured in this run: {rates}")
    print_totals(output, results)
    if verdicts := tally_verdicts(results):
        output.say(f"against {summary.against}: {verdicts}")


def _ceiling_text(key: str, rate: float) -> str:
    if key.endswith(GB_PER_S):
        return f"{key.removesuffix(GB_PER_S)} {rate:.0f} GB/s"
    return f"{key.removesuffix(TFLOP_PER_S)} {rate:.0f} TFLOP/s"


def _times_table(gpu: GpuResult) -> str:
    rates = [f"{gpu.gb_per_s:.0f} GB/s"]
    if gpu.tflop_per_s:
        rates.append(f"{gpu.tflop_per_s:.3g} TFLOP/s")
    rates.append(f"{gpu.ceiling_share:.0%} of the {gpu.bound} ceiling")
    own = ("kbuild", *_time_cells(gpu), ", ".join(rates))
    return table([own, *map(_peer_row, gpu.peers)], INDENT)


def _time_cells(timed: GpuResult | PeerResult) -> tuple[str, str]:
    return f"{timed.median_us:9.2f} us", f"spread {timed.spread:.1%}"


def _peer_row(peer: PeerResult) -> tuple[str, str, str, str]:
    if peer.median_us is None:
        return peer.name, peer.status.rjust(12), "", first_line(peer.message)
    return (peer.name, *_time_cells(peer), f"{peer.speedup:.2f}x kbuild's time")


def _counts_table(counts: CpuCounts) -> str:
    sectors = f"{counts.sectors:,}, against an ideal of {counts.ideal_sectors:,}"
    if counts.ideal_sectors:
        sectors += f" ({counts.sectors / counts.ideal_sectors:.2f}x)"
    rows = [
        ("instructions", f"{counts.instructions:,} of PTX, over all threads"),
        ("global memory", f"{counts.global_bytes:,} bytes in {counts.global_requests:,} requests"),
        ("32-byte sectors", sectors),
        ("bank conflicts", f"{counts.bank_conflicts:,} in {counts.shared_requests:,} requests"),
        ("barriers", f"{counts.barriers:,}"),
    ]
    for kind, lines in counts.worst_lines.items():
        for index, line in enumerate(lines):
            title = "" if index else f"most {kind.replace('_', ' ')}"
            rows.append((title, f"{display_path(line.file)}:{line.line}: {line.count:,}"))
    return table(rows, INDENT)
