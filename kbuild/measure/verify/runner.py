"""Run trials on one device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.device.offsets import check_offsets, may_wrap
from kbuild.device.program import Program
from kbuild.device.protocol import Device, KernelFailed
from kbuild.device.worker import DeviceWorker
from kbuild.measure.verify.alignment import is_misaligned_access
from kbuild.measure.verify.check import check
from kbuild.measure.verify.recorder import VerdictRecorder
from kbuild.measure.verify.reference_kernel import ReferenceLost
from kbuild.measure.verify.reference_recipe import ReferenceUnavailable
from kbuild.measure.verify.trials import Trial
from kbuild.recipe.cases import describe


def _check_offsets(device: Device, program: Program, time_limit: float) -> None:
    check_offsets(program, time_limit)


@dataclass
class TrialRunner:
    """Runs the trials of one configuration, and counts them for the progress bar."""

    worker: DeviceWorker
    recorder: VerdictRecorder
    time_limit: float
    show: Callable[[int, int], None] = lambda done, total: None
    listed: int = 0  # the trials that are known before the search adds any
    needs_reference: bool = True
    started: int = 0

    def run(self, trial: Trial) -> Trial:
        """Return the trial with its error, if any, and with what the device observed."""
        if not trial.program:
            return trial
        self.started += 1
        self.show(self.started - 1, max(self.started, self.listed))
        try:
            if may_wrap(trial.program.plan):
                self._check_offsets(trial.program)
            if trial.rounds == 0:
                return trial
            report = self.worker.call(
                check,
                trial.program,
                self.time_limit,
                trial.rounds,
                has_wide_data=trial.has_wide_data,
                needs_reference=self.needs_reference,
            )
            trial = replace(trial, observed=report.observations, uncompared=report.uncompared)
        except ReferenceLost as lost:  # The process has ended, but a pass is still possible.
            self.recorder.watch()
            return replace(trial, error=ReferenceUnavailable(lost.message, lost.where, lost.hint))
        except KernelFailed as failure:
            trial = replace(trial, error=failure, observed=failure.observations)
        except KbuildError as error:
            trial = replace(trial, error=error, observed=None)
        if is_misaligned_access(trial):  # A GPU's process has ended, but a pass is still possible.
            self.recorder.watch()
        return trial

    def _check_offsets(self, program: Program) -> None:
        try:
            self.worker.call(_check_offsets, program, self.time_limit)
        except CannotRun as error:  # Beside a GPU there may be no g++.
            plan = program.plan
            self.recorder.warn(
                f"{plan.config.label} was not checked for offsets that wrap at"
                f" {describe(plan.case)}: {error.message}"
            )
