"""Printing what `tune` found."""

from __future__ import annotations

from pathlib import Path

from kbuild.base.errors import KbuildError, UsageError, display_path
from kbuild.cli.options import progress_bar
from kbuild.cli.output import Report, status_of, table
from kbuild.cli.printers.verify import INDENT
from kbuild.hardware.target import Target
from kbuild.measure.tune.goals import list_goals, outdated_goals
from kbuild.measure.tune.result import MISBEHAVED, Candidate, TuneOutcome
from kbuild.measure.tune.space import Goal
from kbuild.measure.tune.tuner_pool import TunerPool
from kbuild.plan.lock.choose import lock_path
from kbuild.plan.lock.file import merge_locks, remove_entries
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import describe

_MOST_WARNINGS = 5


def report_search(
    report: Report,
    crew: TunerPool,
    selection: Selection,
    is_whole_project: bool,
    dry_run: bool,
    verbose: bool,
) -> None:
    groups, no_card = [], None
    try:
        groups = [] if dry_run else crew.open_cards(selection, report.warn)
    except KbuildError as error:
        no_card = error
    for goal in [] if groups else selection.share(_goals(report, selection, None)):
        _report_outcome(
            report, TuneOutcome(goal, error=no_card) if no_card else crew.survey(goal), verbose
        )
    changed = set()
    for lanes in groups:
        card = lanes[0].info().target
        assert card
        if len(groups) > 1 or len(lanes) > 1:
            report.say(f"on {len(lanes)} x {card.name}")
        goals = _goals(report, selection, card)
        more, gone = outdated_goals(selection, crew.builder, card, goals, is_whole_project)
        for winner in gone:
            assert winner.where and winner.where.path
            remove_entries(winner.where.path, [winner])
            changed.add(winner.where.path)
            report.note(f"note: the lock's entry for {winner.label} is past use, and was removed")
        goals = selection.share(goals + more)
        for outcome in crew.tune(goals, lanes, lambda: progress_bar("tuning")):
            _report_outcome(report, outcome, verbose)
            changed |= {lock_path(outcome.goal.recipe)} if outcome.lock_changed else set()
    for lock in sorted(changed):
        report.say(f"wrote {display_path(lock)}")
    if groups and not changed and not report.errors:
        report.say("the lock is up to date")


def _goals(report: Report, selection: Selection, card: Target | None) -> list[Goal]:
    goals, refused = list_goals(selection, card)
    for trial in selection.share(refused):
        assert trial.error
        report.fail(trial.error)
        status = status_of(trial.error, "", "failed")
        report.add(trial.recipe, trial.config, status, case={}, message=str(trial.error))
        report.status(status, trial.recipe.name)
    return goals


def report_merge(report: Report, selection: Selection, others: list[Path]) -> None:
    if missing := [path for path in others if not path.is_file()]:
        raise UsageError(f"there is no file {display_path(missing[0])}")
    if report.errors:
        return
    lock = lock_path(selection.recipes[0])
    is_changed = merge_locks(lock, others)
    report.say(f"wrote {display_path(lock)}" if is_changed else "the lock is up to date")


def _report_outcome(report: Report, outcome: TuneOutcome, verbose: bool) -> None:
    goal, winner, fields = outcome.goal, outcome.winner, outcome.as_json()
    status = status_of(outcome.error, "tuned" if winner else "planned", "failed")
    config = winner.program.plan.config if winner and winner.program else None
    known = {"variants": goal.variants, "arch": str(goal.arch), "message": str(outcome.error or "")}
    report.add(goal.recipe, config, status, **known, **fields)
    name = " ".join(filter(None, (goal.recipe.name, describe(goal.variants), str(goal.arch))))
    name += f"  {describe(goal.case)}"
    report.status(status, name)
    if winner and winner.final:
        default, best = fields["default_us"], winner.final.median_us
        gain = f", against {default:.2f} us for the default" if default else ""
        gain = ", which is the default" if winner is outcome.candidates[0] else gain
        report.say(
            f"{INDENT}{describe(winner.choices) or 'nothing to choose'}: {best:.2f} us{gain}"
        )
    if outcome.candidates:
        counts = ", ".join(f"{count} {what}" for what, count in outcome.counts.items())
        drawn = f", drawn from {goal.size}" * (goal.size > len(outcome.candidates))
        work = f"; {fields['measured']} measured and {fields['recalled']} recalled"
        work = f"{work} in {outcome.seconds:.1f} s" * (status != "planned")
        head = f"{len(outcome.candidates)} candidate(s){drawn}, {outcome.strategy} search"
        report.say(f"{INDENT}{head}: {counts}{work}")
    if verbose and outcome.candidates:
        report.say(table(list(map(_row, outcome.candidates)), INDENT))
    bad = [c for c in outcome.candidates if c.status in MISBEHAVED]
    for candidate in bad[:_MOST_WARNINGS]:
        why = candidate.reason.partition("\n")[0]
        report.warn(f"warning: {name}: {describe(candidate.choices)} is excluded: {why}")
    if len(bad) > _MOST_WARNINGS and not verbose:
        report.warn(
            f"warning: {name}: {len(bad) - _MOST_WARNINGS} more are excluded: see --verbose"
        )
    if suspects := sum(candidate.is_suspect for candidate in outcome.candidates):
        report.warn(
            f"warning: {name}: {suspects} time(s) are under the card's floor;"
            " they are suspect unless the kernel skips part of its buffers"
        )
    if outcome.error:
        report.fail(outcome.error)


def _row(candidate: Candidate) -> tuple[str, ...]:
    us = candidate.final.median_us if candidate.final else candidate.us
    status = "finalist" if candidate.final else candidate.status
    reason = "suspect" if candidate.is_suspect else candidate.reason.partition("\n")[0]
    return describe(candidate.choices), status, f"{us:9.2f} us" if us else "", reason
