"""`kbuild doctor`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import KbuildError
from kbuild.build.cache.store import Cache
from kbuild.cli import options as opt
from kbuild.cli.output import INDENT, Output
from kbuild.recipe.project import cuda_of, find_project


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
    from kbuild.deliver.diagnosis import Diagnosis

    with Output(as_json) as output:
        if install_pycuda:
            output.note("building pycuda, which takes a few minutes")
            machine.install_pycuda(cuda_of(find_project(Path())))
        try:
            project = find_project(Path())
            prerequisites = machine.examine(Cache.choose(cache_dir, project), cuda_of(project))
        except (KbuildError, OSError):
            output.attach(Diagnosis(findings=[]))
            raise
        diagnosis = Diagnosis.of(prerequisites)
        output.attach(diagnosis)
        for finding in diagnosis.findings:
            each = finding.prerequisite
            text = each.found or f"{each.problem} (needed for {each.needed_for})"
            output.status(finding.status, f"{each.name:7} {text}")
            if each.fix:
                output.say(f"{INDENT}{'':7} fix: {each.fix}")
        output.fail(*diagnosis.errors, show=False)
