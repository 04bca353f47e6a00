"""Printing what `verify` found."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from kbuild.cli.output import Report, status_of
from kbuild.device.worker import DeviceWorker
from kbuild.measure.verify.trials import Trial
from kbuild.recipe.cases import describe

INDENT = " " * 9
_MOST_SHOWN = 3  # failures of one configuration, without --verbose


def label(trial: Trial) -> str:
    return trial.config.label if trial.config else trial.recipe.name


def _failure(trial: Trial, replay: Sequence[str]) -> str:
    return f"{str(trial.error).removeprefix('error: ')}\nreplay: {trial.replay(replay)}"


def record(
    report: Report,
    trial: Trial,
    remote: DeviceWorker,
    status: str,
    replay: Sequence[str],
    **fields: Any,
) -> str:
    """Add a trial's result. Returns what to print below it, if its kernel was found wrong."""
    for warning in trial.build.warnings if trial.build else ():
        report.warn(warning)
    plan = trial.program.plan if trial.program else None
    if plan and remote.kind == "cuda" and not plan.config.arch.runs_on(plan.target.arch):
        report.warn(
            f"{plan.target.name} cannot run an {plan.config.arch} cubin, so its PTX is what runs"
        )
    message = _failure(trial, replay) if trial.is_wrong else str(trial.error or "")
    if small := trial.shrunk:
        fields["shrunk"] = {"case": small.case, "replay": small.replay(replay)}
        message += f"\nshrunk to {describe(small.case or {})}:\n"
        message += textwrap.indent(_failure(small, replay), "  ")
    if trial.error:
        report.fail(trial.error, show=not trial.is_wrong)
    report.add(
        trial.recipe,
        trial.config,
        status,
        device=remote.kind,
        device_name=remote.name,
        target=plan.target.name if plan else None,
        case=trial.case or {},
        message=message,
        replay=trial.replay(replay) if trial.is_wrong else None,
        **fields,
    )
    return f"\n{textwrap.indent(message, INDENT)}" * trial.is_wrong


def summarise(report: Report, remote: DeviceWorker) -> None:
    own = (result for result in report.results if result["device_name"] == remote.name)
    if counts := Counter(result["status"] for result in own):
        totals = ", ".join(f"{count} {status}" for status, count in counts.items())
        report.say(totals + (f" on {remote.name}" if remote.name else ""))


def report_verdicts(
    report: Report,
    trials: Iterable[Trial],
    remote: DeviceWorker,
    seed: int,
    replay: Sequence[str],
    verbose: bool,
) -> None:
    for name, group in itertools.groupby(trials, label):
        quiet: Counter[str] = Counter()
        shown = 0
        for trial in group:
            status = status_of(trial.error, "pass", "fail")
            detail = record(report, trial, remote, status, replay, seed=seed, edge=trial.is_edge)
            is_own_fault = status == "fail" and trial.build and not trial.build.error
            if verbose or (is_own_fault and shown < _MOST_SHOWN) or trial.case is None:
                shown += 1
                added = "  (an edge size)" * trial.is_edge
                report.status(status, f"{name}  {describe(trial.case or {})}{added}{detail}")
            else:
                quiet[status] += 1
        for status, count in quiet.items():
            more = " more" * (status == "fail" and shown > 0)
            report.status(status, f"{name}  {count}{more} case(s)")
    summarise(report, remote)
