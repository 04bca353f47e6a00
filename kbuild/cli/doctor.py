"""`kbuild doctor`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import CannotRun
from kbuild.build.cache.store import Cache
from kbuild.cli import options as opt
from kbuild.cli.output import Report
from kbuild.recipe.project import find_project


def doctor(
    install_pycuda: Annotated[
        bool,
        typer.Option(
            "--install-pycuda", help="First build pycuda from source into this environment."
        ),
    ] = False,
    cache_dir: opt.CacheDir = None,
    as_json: opt.Json = False,
) -> None:
    """Say what was found, what is missing, and how to get it."""
    from kbuild.deliver import doctor as machine

    with Report(as_json) as report:
        if install_pycuda:
            report.note("building pycuda, which takes a few minutes")
            machine.install_pycuda()
        report.extra["findings"] = findings = []
        for finding in machine.examine(Cache.choose(cache_dir, find_project(Path()))):
            status = "missing" if finding.problem else "found"
            findings.append({"status": status, **vars(finding)})
            text = finding.found or f"{finding.problem} (needed for {finding.needed_for})"
            report.status(
                status,
                f"{finding.name:7} {text}" + f"\n{'':17}fix: {finding.fix}" * bool(finding.fix),
            )
            if finding.problem and finding.essential:
                report.fail(
                    CannotRun(f"{finding.name}: {finding.problem}", hint=finding.fix), show=False
                )
