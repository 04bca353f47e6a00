"""Printing what `verify` found. `bench` prints its cases in the same way."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

from kbuild.cli.output import INDENT, Output, tally
from kbuild.measure.verify.alignment import needed_alignments, requirement
from kbuild.measure.verify.result import CaseResult, VerifyOutcome, trial_warnings
from kbuild.measure.verify.trials import Trial
from kbuild.recipe.cases import describe

_MOST_SHOWN = 3  # failures of one configuration, without --verbose


def print_problems(output: Output, trial: Trial, result: CaseResult) -> None:
    """Report a case's warnings and error. `print_case` shows a wrong result, below its case."""
    output.warn(*trial_warnings(trial, result.device))
    if trial.error:
        output.fail(trial.error, show=not trial.is_wrong)


def print_case(output: Output, title: str, trial: Trial, result: CaseResult) -> None:
    if trial.is_wrong:
        title += "\n" + textwrap.indent(result.message, INDENT)
    output.status(result.status, title)


def print_totals(output: Output, results: Sequence[CaseResult]) -> None:
    if results:
        totals, device = tally(result.status for result in results), results[-1].device_name
        output.say(f"{totals} on {device}" if device else totals)


def print_verification(
    output: Output, outcomes: Iterable[VerifyOutcome], verbose: bool = False
) -> None:
    """Print a configuration's first few failures in full, and only a count of its other cases."""
    results = []
    for name, group in itertools.groupby(outcomes, lambda outcome: outcome.trial.label):
        not_shown: Counter[str] = Counter()
        shown = 0
        trials = []
        for outcome in group:
            trial, result = outcome.trial, outcome.result
            trials.append(trial)
            results.append(result)
            print_problems(output, trial, result)
            # A build error is the same for every case, and has been printed once.
            is_own_failure = result.status == "fail" and trial.build and not trial.build.error
            if verbose or trial.case is None or (is_own_failure and shown < _MOST_SHOWN):
                shown += 1
                title = f"{name}  {describe(result.case)}"
                if trial.added_for:
                    title += f"  ({trial.added_for})"
                print_case(output, title, trial, result)
            else:
                not_shown[result.status] += 1
        for status, count in not_shown.items():
            more = " more" if status == "fail" and shown else ""
            output.status(status, f"{name}  {count}{more} case(s)")
        _print_alignments(output, trials)
    print_totals(output, results)


def _print_alignments(output: Output, trials: Sequence[Trial]) -> None:
    if needed := needed_alignments(trials):
        each = ", ".join(f"`{name}` to {least} bytes" for name, least in needed.items())
        output.note(
            f"note: `{trials[0].recipe.name}` faults unless its pointers are aligned ({each}),"
            f" so calls with others are refused\nhint: to state that, add {requirement(needed)}"
        )
