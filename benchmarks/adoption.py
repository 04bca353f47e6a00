"""How many kernels of other people's projects build unchanged, and get a right draft from `init`.

adoption.toml lists the kernels. Their packages are fetched with pip or apt-get, and none of their
code is kept here. apt-get needs `deb-src` lines for Debian 12. Some kernels use the headers of the
wheels torch, nvidia-curand, nvidia-cufft and cupy-cuda13x, so install those first.
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomli
from measuring import print_header, print_row, verdict

from kbuild.build.toolchain.cpp import read_variable
from kbuild.deliver.adopt.terms import parsed
from kbuild.hardware.target import DEFAULT_ARCH, default_target
from kbuild.plan.config import configure
from kbuild.plan.plan import Buffer
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.expr import evaluate
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

KERNELS = Path(__file__).with_suffix(".toml")
DOWNLOADS = Path(tempfile.gettempdir(), "corpus")
LEAST_BUILT, LEAST_READY = 0.9, 0.6
LACKS_HEADER = "it does not build, and includes a header that its package lacks"


def download(package, folder):
    """Return the folder, within `folder`, in which a package lies unpacked."""
    registry, _, wanted = package.partition(":") if ":" in package else ("", "", package)
    archives = folder / "archives"
    archives.mkdir()
    if registry == "debian":
        command = ["apt-get", "source", "--download-only", "--tar-only", wanted.replace("==", "=")]
    else:
        # With no build backend installed, pip unpacks an sdist and stops before its setup.py runs.
        venv.create(folder / "empty")
        command = [sys.executable, "-m", "pip", "--python", folder / "empty", "download", wanted]
        command += ["--no-deps", "--no-build-isolation", "--no-clean"]
        if registry == "sdist":
            command += ["--no-binary", ":all:"]
    environment = {**os.environ, "TMPDIR": str(folder)}
    done = subprocess.run(command, cwd=archives, env=environment, capture_output=True, text=True)
    for archive in archives.glob("*.whl"):
        shutil.unpack_archive(archive, folder / "unpacked/wheel", "zip")
    for archive in archives.glob("*.orig.tar.*") if registry == "debian" else ():
        if archive.suffix != ".asc":
            # Debian 12's Python has no `filter`, without which a member could land anywhere.
            (folder / "unpacked").mkdir(exist_ok=True)
            subprocess.run(["tar", "-xf", archive, "-C", folder / "unpacked"], check=True)
    found = [*folder.glob("unpacked/*"), *(p.parent for p in folder.glob("pip-*/*/PKG-INFO"))]
    if not found:
        sys.exit(f"cannot fetch {package}:\n{done.stderr}")
    return found[0]


def fetch(package, downloads):
    """Return the folder in which a package such as `rwkv==0.8.26` lies unpacked."""
    folder = downloads / re.sub("^(debian|sdist):", "", package).replace("==", "-")
    if not folder.exists():
        downloads.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=downloads) as temporary:
            unpacked = download(package, Path(temporary))
            (unpacked / "PKG-INFO").touch()  # It marks the root, as it does in an sdist.
            unpacked.rename(folder)
    return folder


def kbuild(folder, *arguments):
    command = [sys.executable, "-m", "kbuild", *map(str, arguments), "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    try:
        return done.returncode, json.loads(done.stdout), done.stderr
    except ValueError:
        return done.returncode, {"results": []}, done.stderr


def wrong_buffers(path, parameters, expected):
    """Compare each buffer's role and count of elements with adoption.toml, in each case."""
    recipe = load_recipe(path, Project(), SCHEDULES)
    config = configure(recipe, {}, DEFAULT_ARCH)
    for case in recipe.cases:
        plan = make_plan(config, case, default_target(DEFAULT_ARCH))
        (launch,) = plan.launches
        names = [read_variable(text).name for text in parameters]
        passed = dict(zip(names, launch.args, strict=True))
        grid = dict(zip(("grid_x", "grid_y", "grid_z"), launch.grid, strict=True))
        block = dict(zip(("block_x", "block_y", "block_z"), launch.block, strict=True))
        values = {**plan.values, **passed, **grid, **block}
        buffers = {name: each for name, each in passed.items() if isinstance(each, Buffer)}
        in_structs = plan.buffers.keys() - {each.name for each in buffers.values()}
        buffers.update({name: plan.buffers[name] for name in in_structs})
        yield from (f"{name} is not in adoption.toml" for name in buffers.keys() - expected.keys())
        for name in buffers.keys() & expected.keys():
            roles, _, size = expected[name].partition(":")
            buffer = buffers[name]
            role = "zero" if buffer.arg.clear else buffer.arg.role
            if role not in roles.split("|"):
                yield f"{name} is {role}"
            elif size and math.prod(buffer.shape) != evaluate(parsed(size.strip()), values.get):
                yield f"{name} is {buffer}"


def assess(row, source, folder):
    """Return whether the kernel builds, and what keeps its draft from being ready."""
    folder.mkdir(parents=True)
    _, drafted, errors = kbuild(folder, "init", source / row["file"], "--kernel", row["kernel"])
    if not drafted["results"]:
        return False, f"no draft: {errors.strip().splitlines()[-1]}"
    draft = drafted["results"][0]
    path = Path(draft["path"])
    if kbuild(folder, "compile", path)[0]:
        lacks_header = "add its folder to `include`" in (draft["problem"] or "")
        return False, LACKS_HEADER if lacks_header else "it does not build"
    if any(each.startswith("no file defines") for each in draft["guesses"]):
        return False, "it builds only with guessed macros"
    if draft["problem"] or "TODO" in path.read_text():
        return True, (draft["problem"] or draft["guesses"][0]).splitlines()[0].rstrip(":")
    code, verified, errors = kbuild(folder, "verify", path, "--device", "cpu", "--no-edges")
    messages = [each.get("message") or "" for each in verified["results"]]
    if code != 3 or not all("reference" in each for each in messages):
        return True, f"verify: {next(iter(errors.splitlines()), code)}"
    wrong = sorted(set(wrong_buffers(path, draft["parameters"], row.get("buffers", {}))))
    return True, f"wrong: {', '.join(wrong)}" if wrong else ""


def summarise(title, results):
    """Print one line with both shares, and return whether both meet their targets."""
    rows, built, flaws = zip(*results, strict=True)
    targets = (
        ("build unchanged", sum(built), LEAST_BUILT),
        ("need only a reference", flaws.count(""), LEAST_READY),
    )
    shares, is_met = [], True
    for what, count, least in targets:
        share = count / len(rows)
        shares.append(f"{count} {what} ({share:.0%}, target {least:.0%} {verdict(share >= least)})")
        is_met &= share >= least
    projects = {row["package"] for row in rows}
    print(f"{title}: of {len(rows)} kernels from {len(projects)} projects, {' and '.join(shares)}")
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only rows whose package or kernel has one")
    parser.add_argument("--downloads", type=Path, default=DOWNLOADS)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the drafts")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    rows = [
        row
        for row in tomli.loads(KERNELS.read_text())["kernel"]
        if any(word in f"{row['package']} {row['kernel']}" for word in options.words or [""])
    ]
    sources = {row["package"]: fetch(row["package"], options.downloads.resolve()) for row in rows}
    results = []
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(options.jobs) as pool:
        root = (options.keep or Path(temporary)).resolve()
        folders = [root / f"{number}-{row['kernel']}" for number, row in enumerate(rows)]
        outcomes = pool.map(assess, rows, [sources[row["package"]] for row in rows], folders)
        print_header(["Package", "Kernel", "Builds", "Draft"])
        for row, (is_built, flaw) in zip(rows, outcomes, strict=True):
            print_row([row["package"], row["kernel"], "yes" if is_built else "no", flaw or "ready"])
            results.append((row, is_built, flaw))
    print()
    unseen = [each for each in results if each[0].get("unseen")]
    groups = {
        "Developed on": [each for each in results if each not in unseen],
        "Unseen": unseen,
        "Unseen, less those that lack a header": [r for r in unseen if r[2] != LACKS_HEADER],
    }
    verdicts = [summarise(title, group) for title, group in groups.items() if group]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
