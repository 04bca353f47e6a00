"""Printing what `tune` found."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from kbuild.base.errors import display_path, first_line
from kbuild.cli.output import INDENT, Output, table
from kbuild.cli.printers.rule import print_rule
from kbuild.measure.tune.campaign import CardsStarted, EntryRemoved, TuneEvent, Untunable
from kbuild.measure.tune.ranges.result import RuleOutcome
from kbuild.measure.tune.result import MISBEHAVED, CandidateResult, SearchSummary, TuneOutcome
from kbuild.recipe.cases import describe

_MOST_WARNINGS = 5


def print_event(output: Output, event: TuneEvent, verbose: bool) -> None:
    if isinstance(event, CardsStarted):
        output.say(f"on {event.count} x {event.card.name}")
    elif isinstance(event, EntryRemoved):
        kind = "rule" if event.entry.in_rule else "entry"
        reason = "the project can no longer run that case"
        if event.is_superseded:
            reason = "it was outdated, and the new rule serves its shape"
        elif event.entry.in_rule:
            reason = "the project no longer has that recipe or variant"
        output.note(
            f"note: removed the lock's {kind} for {event.entry.owner_label}, because {reason}"
        )
    elif isinstance(event, RuleOutcome):
        print_rule(output, event, verbose)
    elif isinstance(event, Untunable):
        output.add(event.result)
        output.fail(event.error)
        output.status(event.result.status, event.result.config.recipe)
    else:
        _print_search(output, event, verbose)


def print_changed_locks(output: Output, changed: Collection[Path]) -> None:
    for lock in sorted(changed):
        output.say(f"wrote {display_path(lock)}")
    if not changed and not output.errors:
        output.say("the lock is up to date")


def _print_search(output: Output, outcome: TuneOutcome, verbose: bool) -> None:
    goal, result = outcome.goal, outcome.result()
    search = result.search
    output.add(result)
    name = " ".join(filter(None, (goal.recipe.name, describe(goal.variants), str(goal.arch))))
    name += f"  {describe(goal.case)}"
    output.status(result.status, name)
    if search.winner is not None and search.median_us is not None:
        line = f"{describe(search.winner) or 'nothing to choose'}: {search.median_us:.2f} us"
        if outcome.winner is outcome.candidates[0]:
            line += ", which is the default"
        elif search.default_us:
            line += f", against {search.default_us:.2f} us for the default"
        output.say(INDENT + line)
    if search.candidates:
        output.say(INDENT + _effort(search, has_run=result.status != "planned"))
        if verbose:
            output.say(table([_row(candidate) for candidate in search.candidates], INDENT))
    for warning in _warnings(search, verbose):
        output.note(f"warning: {name}: {warning}")
    if outcome.error:
        output.fail(outcome.error)


def _effort(search: SearchSummary, has_run: bool) -> str:
    text = f"{len(search.candidates)} candidate(s)"
    if search.space > len(search.candidates):
        text += f", drawn from {search.space}"
    counts = ", ".join(f"{count} {status}" for status, count in search.counts.items())
    text += f", {search.strategy} search: {counts}"
    if has_run:
        text += f"; {search.measured} measured and {search.recalled} recalled"
        text += f" in {search.seconds:.1f} s"
    return text


def _warnings(search: SearchSummary, verbose: bool) -> list[str]:
    excluded = [candidate for candidate in search.candidates if candidate.status in MISBEHAVED]
    warnings = [
        f"{describe(candidate.choices)} is excluded: {first_line(candidate.reason)}"
        for candidate in excluded[:_MOST_WARNINGS]
    ]
    if len(excluded) > _MOST_WARNINGS and not verbose:
        warnings.append(f"{len(excluded) - _MOST_WARNINGS} more are excluded: see --verbose")
    if suspects := sum(candidate.suspect for candidate in search.candidates):
        warnings.append(
            f"{suspects} time(s) are shorter than the card's peak rates allow;"
            " they are suspect unless the kernel skips part of its buffers"
        )
    return warnings


def _row(candidate: CandidateResult) -> tuple[str, ...]:
    status = candidate.status if candidate.median_us is None else "finalist"
    time = f"{candidate.best_us:9.2f} us" if candidate.best_us else ""
    remark = "suspect" if candidate.suspect else first_line(candidate.reason)
    return describe(candidate.choices), status, time, remark
