"""Printing the check of the lock."""

from __future__ import annotations

from kbuild.build.lock_check import LockCheck
from kbuild.cli.output import Output


def print_lock_check(output: Output, check: LockCheck) -> None:
    output.fail(*check.errors)
    for warning in check.warnings:
        output.note(f"warning: {warning}")
    output.attach(check.summary)
