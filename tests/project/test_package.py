"""kbuild as users install it: outside the checkout, with its templates and recipes inside it."""

import json
import os
import subprocess
import sys

import pytest
from conftest import ROOT


def install(box, requirement):
    target = box.folder / "site packages"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", target, requirement], check=True)
    return target


def from_wheel(box):
    build = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target",
        "wheel",
        "--directory",
        box.folder,
    ]
    subprocess.run(build, cwd=ROOT, check=True)
    return install(box, next(box.folder.glob("*.whl")))


def from_git(box):
    git = ["git", "--git-dir", box.folder / "repository/.git", "--work-tree", ROOT]
    subprocess.run(["git", "init", "--quiet", "repository"], check=True)
    subprocess.run([*git, "add", "--all"], cwd=ROOT, check=True)
    subprocess.run(
        [*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "all"],
        check=True,
    )
    return install(box, f"git+file://{box.folder}/repository")


@pytest.mark.own_cache
@pytest.mark.parametrize("how", [from_wheel, from_git])
def test_an_installed_kbuild_compiles_a_shipped_recipe(box, how):
    pytest.importorskip("hatchling")
    site = how(box)

    def kbuild(*arguments):
        command = [site / "bin/kbuild", *arguments, "--json"]
        done = subprocess.run(
            command, env={**os.environ, "PYTHONPATH": str(site)}, check=True, capture_output=True
        )
        return json.loads(done.stdout)["results"]

    assert all(result["path"].startswith(str(site)) for result in kbuild("list"))
    for folder in ("recipes", "templates"):  # with the bases, references and headers
        files = {path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.*") if path.suffix != ".pyc"}  # fmt: skip
        assert [file for file in files if not (site / "kbuild/data" / file).is_file()] == []
    built = kbuild("compile", "row_max", "--arch", "sm_90")
    assert [result["status"] for result in built] == ["built"] * 4
    # Where kbuild itself is installed is no part of a key.
    assert box.json("compile", "row_max").statuses == ["cached"] * 4
