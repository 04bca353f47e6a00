"""What `verify` says about a case. `bench` says the same, and adds its figures."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from kbuild.base.results import INLINE, OPTIONAL, Bindings, Unbounded, status_of
from kbuild.device.worker import DeviceWorker
from kbuild.measure.verify.edges import EDGE_SIZE
from kbuild.measure.verify.trials import Trial
from kbuild.plan.config_id import ConfigId
from kbuild.recipe.cases import describe

R = TypeVar("R", bound="CaseResult")


@dataclass(frozen=True)
class CaseResult:
    config: ConfigId = field(metadata=INLINE)
    status: str
    device: str  # "cuda" or "cpu"
    device_name: str
    target: str | None  # the card that the plan was made for
    case: Bindings
    message: str
    replay: str | None  # the command that repeats a wrong result

    @classmethod
    def of(
        cls: type[R], trial: Trial, status: str, worker: DeviceWorker, replay: Sequence[str]
    ) -> R:
        return cls(
            config=ConfigId.of(trial.recipe, trial.config),
            status=status,
            device=worker.kind,
            device_name=worker.name,
            target=trial.program.plan.target.name if trial.program else None,
            case=trial.case or {},
            message=_message(trial, replay),
            replay=trial.replay(replay) if trial.is_wrong else None,
        )


@dataclass(frozen=True)
class ShrunkCase:
    case: Bindings
    replay: str


@dataclass(frozen=True)
class VerifyResult(CaseResult):
    seed: Unbounded = 0
    edge: bool = False  # whether kbuild added this case
    added_for: str | None = field(default=None, metadata=OPTIONAL)  # unless it is for its size
    shrunk: ShrunkCase | None = field(default=None, metadata=OPTIONAL)
    # For each buffer that makes the kernel fault when it is misaligned, the least bytes that work.
    alignments: Bindings | None = field(default=None, metadata=OPTIONAL)
    # For a dimension with which neither a launch nor a loop grows, an unlisted size that fails.
    fails_at: Bindings | None = field(default=None, metadata=OPTIONAL)
    printed: str | None = field(default=None, metadata=OPTIONAL)  # by `printf`, on the CPU device


@dataclass(frozen=True)
class VerifyOutcome:
    trial: Trial
    result: VerifyResult

    @classmethod
    def of(
        cls, trial: Trial, worker: DeviceWorker, seed: int, replay: Sequence[str]
    ) -> VerifyOutcome:
        shrunk = None
        if trial.shrunk:
            shrunk = ShrunkCase(trial.shrunk.case or {}, trial.shrunk.replay(replay))
        result = VerifyResult.of(trial, status_of(trial.error, "pass", "fail"), worker, replay)
        added_for = None if trial.added_for in ("", EDGE_SIZE) else trial.added_for
        result = replace(result, seed=seed, edge=bool(trial.added_for), added_for=added_for)
        printed = trial.observed.printed if trial.observed else ""
        result = replace(result, alignments=trial.alignments or None, printed=printed or None)
        return cls(trial, replace(result, fails_at=trial.fails_at or None, shrunk=shrunk))


def trial_warnings(trial: Trial, device: str) -> list[str]:
    """Return the compiler's warnings, and one more if the driver must compile the PTX instead."""
    warnings = list(trial.build.warnings) if trial.build else []
    if trial.program and device == "cuda":
        arch, card = trial.program.plan.config.arch, trial.program.plan.target
        if not arch.runs_on(card.arch):
            warnings.append(f"{card.name} cannot run an {arch} cubin, so its PTX is what runs")
    return warnings


def _message(trial: Trial, replay: Sequence[str]) -> str:
    if not trial.is_wrong:
        return str(trial.error or "")
    message = f"{str(trial.error).removeprefix('error: ')}\nreplay: {trial.replay(replay)}"
    if trial.shrunk:
        message += f"\nshrunk to {describe(trial.shrunk.case or {})}:\n"
        message += textwrap.indent(_message(trial.shrunk, replay), "  ")
    return message
