"""`bench`'s results as a Markdown table for a pull request."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kbuild.base.errors import KbuildError, first_line
from kbuild.measure.bench.result import BenchResult, BenchSummary, tally_verdicts
from kbuild.measure.bench.sweep.result import SweepSummary
from kbuild.recipe.cases import describe

# An underscore between two letters or digits starts no emphasis, so it may stay.
_MARKUP = re.compile(r"[\\`*\[\]<>|&@#~$]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class MarkdownTable:
    markdown: str


def bench_table(
    results: Sequence[BenchResult], summary: BenchSummary, errors: Sequence[KbuildError]
) -> MarkdownTable:
    heads = ["Recipe", "Case", "Params"]
    if summary.against:
        heads += ["Before", "Now", "Change", "Verdict"]
    else:
        heads += ["Result", "Speed-up", "Status"]
    rows = [_row(result, is_gate=summary.against is not None) for result in results]
    lines = [f"**{_escape(_title(results, summary))}**", ""]
    if summary.sweeps:
        for sweep in summary.sweeps:
            lines += [*_sweep_lines(sweep), ""]
        lines += ["<details><summary>Every shape</summary>", ""]
        lines += [*_table(heads, rows), "", "</details>"]
    else:
        lines += _table(heads, rows)
    if throttled := {why for result in results if result.gpu for why in result.gpu.throttled}:
        lines += ["", f"The card was throttled: {', '.join(sorted(throttled))}."]
    if errors:
        lines += ["", f"This run did not pass: {_escape(errors[0].message)}"]
    return MarkdownTable("\n".join(lines))


def _table(heads: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows)]


def _sweep_lines(sweep: SweepSummary) -> list[str]:
    """Return a sweep's figures, and a table of its worst shapes and of those with no figure."""
    mean, least = sweep.show(sweep.geometric_mean), sweep.show(sweep.least)
    text = (
        f"**{_escape(sweep.subject)}** ({_escape(sweep.source.options)}):"
        f" a geometric mean of **{mean}** over {sweep.extent}, and at least {least}."
        f" The figure is {sweep.meaning}."
    )
    for peer in sweep.peers:
        if peer.message:
            text += (
                f" {_escape(peer.name)} ran at {peer.measured} of them: {_escape(peer.message)}."
            )
    if comparison := sweep.comparison:
        change = f" ({_escape(comparison.change)})" if comparison.change else ""
        text += f" Verdict: **{comparison.label}**{change}."
    rows = [
        [_escape(describe(shape.case)), f"**{shape.status}**", _escape(shape.message)]
        for shape in sweep.unrated
    ]
    rows += [
        [_escape(describe(shape.case)), sweep.show(shape.value), _escape(shape.peer or "")]
        for shape in sweep.worst
    ]
    return [text, "", *_table(["Worst shapes", "Figure", "Best peer, or reason"], rows)]


def _title(results: Sequence[BenchResult], summary: BenchSummary) -> str:
    machine = summary.machine
    assert machine
    place = machine.name or "no device"
    if machine.driver:
        place += f", driver {machine.driver}"
    if machine.device == "cpu":
        place += " (counts, not times)"
    if not summary.against:
        return f"On {place}"
    title, verdicts = f"Against {summary.against} on {place}", tally_verdicts(results)
    return f"{title}: {verdicts}" if verdicts else title


def _row(result: BenchResult, is_gate: bool) -> list[str]:
    config = result.config
    case = describe({**config.variants, **result.asked_case})
    cells = [_escape(config.recipe), _escape(case), _escape(describe(config.params))]
    if result.status != "measured":
        no_figures = ["", ""] if is_gate else [""]
        problem = _escape(first_line(result.message))
        return [*cells, *no_figures, problem, f"**{result.status}**"]
    now = _amount(result.gpu.median_us if result.gpu else None, result.figures.counts)
    if comparison := result.comparison:
        before = comparison.before
        then = _amount(before.median_us, before.counts) if before else ""
        verdict = f"**{comparison.label}**" if comparison.stops_the_gate else comparison.label
        return [*cells, then, now, _escape(comparison.change), verdict]
    peers = result.gpu.peers if result.gpu else []
    speedups = [f"{peer.speedup:.2f}x {peer.name}" for peer in peers if peer.speedup is not None]
    return [*cells, now, _escape(", ".join(speedups)), "measured"]


def _amount(median_us: float | None, counts: Mapping[str, int] | None) -> str:
    if median_us:
        return f"{median_us:.2f} µs"
    if counts:
        return f"{counts['instructions']:,} instructions, {counts['sectors']:,} sectors"
    return ""


def _escape(text: str) -> str:
    """Write as an HTML entity each character that could end a cell, start markup or mention."""
    line = " ".join(text.split())
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", line)
