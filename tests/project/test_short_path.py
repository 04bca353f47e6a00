"""The manual's first pages, followed as a newcomer would. The tutorial has its own test."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT
from project.test_workflow import commit_all


def blocks(page, start="", end=None):
    """Return the kind and text of a page's code blocks, from one heading up to another."""
    text = (ROOT / "docs" / page).read_text()
    text = text[text.index(start) : text.index(end) if end else None]
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def without_numbers(text):
    """Return the lines of some output. Counts and sizes change whenever kbuild's choices do."""
    return [re.sub(r"\d[\d,.]*", "0", line) for line in text.splitlines()]


def follow(box, steps):
    """Run the steps as with no GPU. The output shown after a command must be in what it prints."""
    printed = None
    for kind, text in steps:
        if kind == "sh":
            for line in text.splitlines():
                program, *arguments = shlex.split(line)
                assert program == "kbuild"
                if arguments[0] in ("verify", "bench"):
                    arguments += ["--device", "cpu"]
                outcome = box.run(*arguments)
                assert outcome.code == 0, line + outcome.out + outcome.err
            printed = without_numbers(outcome.out)
        elif kind == "text" and printed is not None:
            assert [line for line in without_numbers(text) if line not in printed] == []
            printed = None
        elif kind == "python":
            exec(text, {})


@pytest.mark.slow
def test_the_first_formula(box):
    steps = blocks("first-formula.md")
    assert [kind for kind, _ in steps if kind != "text"] == ["toml", "sh", "sh", "sh", "python"]
    box.write("normalize.toml", steps[0][1])
    follow(box, steps)


def start_project(box):
    follow(box, blocks("install.md", "## Check that it works", "## Setting up a GPU"))


def pack_project(box):
    follow(box, blocks("packaging.md", end="## The wheel"))
    (wheel,) = Path("dist").glob("*.whl")
    return wheel


@pytest.mark.slow
def test_a_new_project_passes_ci_and_is_packed(box):
    start_project(box)
    box.edit("recipes/scale.toml", "2**24", "2**12")  # The CPU device counts this sooner.
    commit_all()
    subprocess.run(["git", "update-ref", "refs/remotes/origin/main", "HEAD"], check=True)
    follow(box, blocks("ci.md", end="## GitHub Actions"))
    assert "<testcase" in Path("verify.xml").read_text()

    wheel = pack_project(box)
    page = (ROOT / "docs/packaging.md").read_text()
    assert f"`{wheel}`" in page
    assert all(f"`{file.name}`" in page for file in Path("dist/my_ops-1.2.0").iterdir())


@pytest.mark.gpu
def test_the_wheel_is_called_as_shown(box, torch):
    start_project(box)
    wheel = pack_project(box)
    ((_, code),) = blocks("packaging.md", "## The wheel", "## Options")
    on_path = f"import sys; sys.path.append({str(wheel)!r})\n"
    subprocess.run([sys.executable, "-c", on_path + code], check=True)
