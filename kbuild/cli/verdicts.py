"""Printing what `verify` found."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from kbuild.cli.output import Report, status_of
from kbuild.device.remote import Remote
from kbuild.errors import CheckFailed
from kbuild.recipe.cases import describe
from kbuild.verify.trials import Trial

INDENT = " " * 9


def label(trial: Trial) -> str:
    return trial.config.label if trial.config else trial.recipe.name


def record(
    report: Report, trial: Trial, remote: Remote, status: str, replay: Sequence[str], **fields: Any
) -> str:
    """Add a trial's result. Returns what to print below it, if its kernel was found wrong."""
    for warning in trial.build.warnings if trial.build else ():
        report.warn(warning)
    if trial.program and not (arch := trial.program.plan.config.arch).runs_on(
        trial.program.plan.target.arch
    ):
        report.warn(
            f"{trial.program.plan.target.name} cannot run an {arch} cubin,"
            " so the artifact's PTX is what runs"
        )
    is_wrong = trial.program is not None and isinstance(trial.error, CheckFailed)
    command = trial.replay(replay) if is_wrong else None
    message = str(trial.error or "").removeprefix("error: ") + f"\nreplay: {command}" * is_wrong
    if trial.error:
        report.fail(trial.error, show=not is_wrong)
    report.add(
        trial.recipe, trial.config, status, device=remote.kind, device_name=remote.name,
        case=trial.case or {}, message=message, replay=command, **fields,
    )  # fmt: skip
    return f"\n{textwrap.indent(message, INDENT)}" * is_wrong


def summarise(report: Report, remote: Remote) -> None:
    if counts := Counter(result["status"] for result in report.results):
        totals = ", ".join(f"{count} {status}" for status, count in counts.items())
        report.say(totals + (f" on {remote.name}" if remote.name else ""))


def report_verdicts(
    report: Report,
    trials: Iterable[Trial],
    remote: Remote,
    seed: int,
    replay: Sequence[str],
    verbose: bool,
) -> None:
    for name, group in itertools.groupby(trials, label):
        quiet: Counter[str] = Counter()
        for trial in group:
            status = status_of(trial.error, "pass", "fail")
            detail = record(report, trial, remote, status, replay, seed=seed)
            is_own_fault = trial.error and trial.build and not trial.build.error
            if verbose or is_own_fault or trial.case is None:
                report.status(status, f"{name}  {describe(trial.case or {})}{detail}")
            else:
                quiet[status] += 1
        for status, count in quiet.items():
            report.status(status, f"{name}  {count} case(s)")
    summarise(report, remote)
