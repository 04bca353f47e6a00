"""Printing what `verify` found out about a recipe as a whole, and about its mutants."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from kbuild.base.errors import Location
from kbuild.cli.output import INDENT, Output
from kbuild.measure.verify.mutation import MutationResult
from kbuild.measure.verify.summary import CoverageResult, RecipeSummary

_MOST_RANGES = 12  # of lines, for one file


def print_summary(output: Output, summary: RecipeSummary, verbose: bool) -> None:
    for warning in summary.warnings:
        _warn(output, warning.where, warning.message, warning.hint)
    for waiver in summary.recipe.waivers:
        finding = f"{waiver.finding} at {waiver.file}:{waiver.line}"
        is_used = summary.is_used(waiver)
        if is_used:
            output.status("waived", f"{summary.recipe.name}  {finding}: {waiver.reason}")
        elif is_used is not None:
            message = f"no case needed the waiver for {finding}"
            _warn(output, waiver.where, message, "remove it, or correct its line")
    # What a failed or narrowed run has not reached says little about the recipe's cases.
    if summary.is_whole_pass or verbose:
        _print_unreached(output, summary.coverage_result(), verbose)


def _warn(output: Output, where: Location | None, message: str, hint: str) -> None:
    lines = f"warning: {message}".split("\n")
    if where:
        lines[:1] = [f"{where}: {lines[0]}", where.excerpt()]
    if hint:
        lines.append(f"hint: {hint}")
    output.note("\n".join(lines))


def _print_unreached(output: Output, coverage: CoverageResult, verbose: bool) -> None:
    lines = [
        f"{launch.file}:{launch.line}: `{launch.kernel}` was never launched"
        for launch in coverage.unreached_launches
    ]
    for file in coverage.files:
        if file.unreached_lines:
            lines.append(f"{file.file}: never ran: {_ranges(file.unreached_lines, verbose)}")
        if file.one_way_lines:
            lines.append(f"{file.file}: went one way only: {_ranges(file.one_way_lines, verbose)}")
    if lines:
        title = f"{coverage.recipe}  no case reached all of it"
        if total := sum(file.lines for file in coverage.files):
            reached = sum(file.lines_reached for file in coverage.files)
            title = f"{coverage.recipe}  {reached} of {total} lines ran"
        output.status("coverage", f"\n{INDENT}".join([title, *lines]))


def _ranges(lines: Sequence[int], verbose: bool) -> str:
    """Return text such as "lines 3, 7-9"."""
    ranges = []
    for _, group in itertools.groupby(enumerate(lines), lambda each: each[1] - each[0]):
        first, *rest = (line for _, line in group)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(ranges) > _MOST_RANGES and not verbose:
        ranges[_MOST_RANGES:] = ["and more (see --verbose)"]
    return f"{'lines' if len(lines) > 1 else 'line'} {', '.join(ranges)}"


def print_mutation(output: Output, label: str, result: MutationResult) -> None:
    if result.share is None:
        output.status("mutants", f"{label}  has no instruction to mutate")
        return
    lines = [f"{label}  {result.caught} of {result.mutants} caught ({result.share:.0%})"]
    if result.mutants < result.possible:
        lines[0] += f", in a sample from {result.possible}"
    for survivor, count in Counter(result.survivors).items():
        text = f"{survivor.file}:{survivor.line}: survived: {survivor.kind}"
        text += f" (`{survivor.instruction}`)"
        if count > 1:
            text += f", {count} times"
        if not survivor.reached:
            text += ", which no case reaches"
        lines.append(text)
    output.status("mutants", f"\n{INDENT}".join(lines))
