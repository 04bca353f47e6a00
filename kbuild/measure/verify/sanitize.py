"""Run programs under NVIDIA's compute-sanitizer. As a module, this is the program that it runs."""

from __future__ import annotations

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError
from kbuild.build.toolchain.diagnostics import rewrite
from kbuild.build.toolchain.locate import find_program
from kbuild.device.program import Program
from kbuild.measure.verify.check import first_inputs

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
_ERROR_EXIT_CODE = 86
_SLOWDOWN = 20  # the time limit is multiplied by this, since the tools slow a kernel down
_MOST_LINES = 12


def sanitize(programs: Sequence[Program], time_limit: float) -> list[KbuildError | None]:
    """Return each program's error, or None. Once one program fails, the others are not run."""
    try:
        for tool in TOOLS:
            # A tool takes seconds to start, so all the programs run in one batch.
            if not _run(tool, programs, time_limit):
                continue
            failing = _bisect(tool, programs, time_limit)
            # If that program passes when it runs alone, the report is that of the whole batch.
            report = _run(tool, [programs[failing]], time_limit) or _run(tool, programs, time_limit)
            skipped = CannotRun(
                "compute-sanitizer did not finish this case, because another failed"
            )
            return [CheckFailed(report) if i == failing else skipped for i in range(len(programs))]
    except CannotRun as error:
        return [error] * len(programs)
    return [None] * len(programs)


def _bisect(tool: str, programs: Sequence[Program], time_limit: float) -> int:
    """Return the index of the first program on which the tool reports an error."""
    low, high = 0, len(programs)
    while high - low > 1:
        middle = (low + high) // 2
        if _run(tool, programs[low:middle], time_limit):
            high = middle
        else:
            low = middle
    return low


def _run(tool: str, programs: Sequence[Program], time_limit: float) -> str:
    """Return the tool's first report, or "" if it has none."""
    sanitizer = find_program("compute-sanitizer")
    if sanitizer is None:
        raise CannotRun("compute-sanitizer was not found", hint="it comes with the CUDA toolkit")
    with tempfile.NamedTemporaryFile() as job:
        pickle.dump((programs, time_limit * _SLOWDOWN), job)
        job.flush()
        options = [
            "--tool",
            tool,
            "--error-exitcode",
            str(_ERROR_EXIT_CODE),
            "--show-backtrace",
            "no",
        ]
        options += ["--print-limit", "1", "--strip-paths", "no", "--report-api-errors", "no"]
        if tool == "memcheck":
            options += ["--padding", "4096"]
        done = subprocess.run(
            [sanitizer, *options, sys.executable, "-m", __name__, job.name],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            text=True,
            errors="replace",
        )
    lines = re.findall(r"^=+ (?!COMPUTE-SANITIZER)(.*\S)", done.stdout, re.MULTILINE)
    report = "\n".join(lines[:_MOST_LINES]).replace("/kbuild/", "")
    if done.returncode == 0:
        return ""
    if not re.search(r"SUMMARY: [1-9]", done.stdout) or "not supported" in report:
        raise CannotRun(f"compute-sanitizer could not run: {report or done.stderr.strip()[-1000:]}")
    built = programs[0].built
    return f"compute-sanitizer's {tool} reports:\n{rewrite(report, built.source, built.job)}"


def _main(job: Path) -> None:
    from kbuild.device.cuda.device import CudaDevice
    from kbuild.device.guarded_session import open_session

    programs, time_limit = pickle.loads(job.read_bytes())
    device = CudaDevice()
    for program in programs:
        # Guard bands and poison would hide from the tools what they look for.
        with open_session(device, program, is_guarded=False) as session:
            for name, array in first_inputs(program.plan).items():
                session.write(name, array)
            session.run(time_limit)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
