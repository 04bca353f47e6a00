"""Verify every case of a selection."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kbuild.build import Builder
from kbuild.device.base import DeviceInfo
from kbuild.device.remote import Remote
from kbuild.errors import KbuildError
from kbuild.selection import Selection
from kbuild.verify.check import check
from kbuild.verify.trials import Trial, make_trials


@dataclass(frozen=True)
class Options:
    seed: int = 0
    time_limit: float = 30.0


def device_info(remote: Remote) -> DeviceInfo | KbuildError:
    try:
        return remote.info()
    except KbuildError as error:
        return error


def verify(
    selection: Selection, builder: Builder, remote: Remote, options: Options
) -> Iterator[Trial]:
    """Each trial, with an error unless it passed."""
    for trial in make_trials(selection, builder, device_info(remote), "cases", options.seed):
        if trial.program:
            try:
                remote.call(check, trial.program, options.time_limit)
            except KbuildError as error:
                trial = replace(trial, error=error)
        yield trial
