"""The commands of the example GitHub Actions workflow, run as its jobs would run them."""

import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from conftest import ROOT
from tunable import RECIPE, SOURCE

JOBS = yaml.safe_load((ROOT / "docs/examples/kernels.yml").read_text())["jobs"]


def run_job(box, name):
    """The first command that fails, if any."""
    for line in (s["run"] for s in JOBS[name]["steps"] if s.get("run", "").startswith("kbuild")):
        command, _, file = line.replace(">>", ">").replace("$BASE", "HEAD").partition(" > ")
        outcome = box.run(*shlex.split(command)[1:])
        if file:
            Path(file.strip('"$')).write_text(outcome.out)
        if outcome.code:
            return command


@pytest.mark.parametrize("job", JOBS)
def test_a_job_passes_and_then_fails_on_an_outdated_lock(box, simulated, job):
    box.write("kbuild.toml", "")
    box.kernel(SOURCE, RECIPE)
    assert box.run("tune").code == 0
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
        subprocess.run([*git, *words], check=True)
    assert run_job(box, job) is None
    assert "1 same" in Path("GITHUB_STEP_SUMMARY").read_text()
    assert Path("report.html").exists() == (job == "gpu")
    box.edit("k.cu.j2", "x[i] += 1", "atomicAdd(x + i, 1.f)")
    assert "--locked" in run_job(box, job)
