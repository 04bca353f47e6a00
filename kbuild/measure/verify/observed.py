"""Run a check, and keep what its session observed, whether or not it passes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from kbuild.base.errors import CheckFailed, KbuildError
from kbuild.device.observations import Observations
from kbuild.device.program import Program
from kbuild.device.protocol import Device, DeviceInfo, Session
from kbuild.measure.verify import check as checking


@dataclass
class CheckReport:
    observations: Observations = field(default_factory=Observations)


def report_of(error: KbuildError) -> CheckReport | None:
    report: CheckReport | None = vars(error).get("report")
    return report


@dataclass
class _Observed:
    device: Device
    report: CheckReport

    @property
    def info(self) -> DeviceInfo:
        return self.device.info

    @contextlib.contextmanager
    def open(self, program: Program) -> Iterator[Session]:
        with self.device.open(program) as session:
            try:
                yield session
            finally:
                self.report.observations.add(session.observations())


def check(device: Device, program: Program, time_limit: float, rounds: int) -> CheckReport:
    report = CheckReport()
    try:
        checking.check(_Observed(device, report), program, time_limit, rounds)
    except CheckFailed as failure:
        vars(failure)["report"] = report
        raise
    return report
