"""The options that several commands share."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kbuild.base.errors import KbuildError, Location, UsageError
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.cli.output import Report
from kbuild.hardware.target import Arch, find_card
from kbuild.plan.selection import Selection, select
from kbuild.recipe.cases import parse_settings
from kbuild.recipe.model import Word
from kbuild.recipe.project import find_project, recipe_names

if TYPE_CHECKING:
    from kbuild.base.ray_cluster import RayCluster


class CompilerName(str, Enum):
    nvrtc = "nvrtc"
    nvcc = "nvcc"
    pycuda = "pycuda"


class DeviceName(str, Enum):
    auto = "auto"
    cuda = "cuda"
    cpu = "cpu"


def complete_recipe(incomplete: str) -> list[str]:
    """Names; and for a word that is no name's start, files and folders."""
    with contextlib.suppress(KbuildError, OSError):
        if names := [n for n in recipe_names(find_project(Path())) if n.startswith(incomplete)]:
            return names
    paths = sorted(glob.glob(f"{glob.escape(incomplete)}*"))
    return [path for path in paths if path.endswith(".toml") or os.path.isdir(path)]


Recipes = Annotated[
    list[str] | None,
    typer.Argument(
        help="Recipe names or paths. With none, the whole project.",
        show_default=False,
        autocompletion=complete_recipe,
    ),
]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Work on this Ray cluster, such as auto.")
]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N", help="Do only the I-th of N parts of the work.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="Set a variant, param, dimension or argument. Repeat a name for several values.",
    ),
]
Arches = Annotated[
    list[str] | None,
    typer.Option("--arch", metavar="ARCH", help="An architecture such as sm_90a. May be repeated."),
]
Card = Annotated[
    str | None, typer.Option("--target", metavar="CARD", help="The card to plan for, such as H100.")
]
Compiler = Annotated[
    CompilerName | None, typer.Option(help="Use this in place of each recipe's compiler.")
]
Device = Annotated[DeviceName, typer.Option(help="Where to run.")]
CacheDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The cache. Overrides KBUILD_CACHE_DIR and kbuild.toml."),
]
Jobs = Annotated[
    int | None,
    typer.Option(
        "--jobs", "-j", min=1, metavar="N", help="Compiles at a time. Default: one for each core."
    ),
]
AllParams = Annotated[
    bool, typer.Option("--all-params", help="Every configuration, not only the default params.")
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The seed of the data.")]
Timeout = Annotated[
    float, typer.Option(min=0.001, metavar="SECONDS", help="How long one run of a plan may take.")
]
Locked = Annotated[
    bool, typer.Option("--locked", help="Fail if kbuild.lock is missing, or an entry is outdated.")
]
NoLock = Annotated[bool, typer.Option("--no-lock", help="Use the defaults, and not kbuild.lock.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="A line for every case.")]
MaxTime = Annotated[
    float,
    typer.Option(min=0, metavar="SECONDS", help="Stop sampling a case after this, even if noisy."),
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Also write the files to this folder.")
]
Carveouts = Annotated[
    list[str] | None,
    typer.Option(
        "--carveout",
        metavar="[RUN=]VALUE",
        help="A percentage, a size such as 64KB, auto or default; for one run, or for all.",
    ),
]


def parse_carveouts(carveouts: list[str] | None) -> list[Word]:
    start = "--carveout "
    return [Word(x, Location(None, start + x, len(start), len(x))) for x in carveouts or ()]


def parse_arches(arches: list[str] | None) -> list[Arch]:
    return [arch for listed in arches or () for arch in Arch.parse_list(listed)]


def _parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UsageError(f"`{text}` is not a shard", hint="write such as 1/4, from 1/N to N/N")
    return int(found[1]), int(found[2])


def make_selection(
    report: Report,
    recipes: list[str] | None,
    settings: list[str] | None,
    arches: list[str] | None,
    card: str | None,
    all_params: bool = False,
    no_lock: bool = False,
    shard: str | None = None,
) -> Selection:
    parsed = parse_arches(arches)
    target = find_card(card) if card else None
    given = parse_settings(settings or ())
    selection = select(recipes or (), given, parsed, target, all_params, not no_lock)
    if shard is not None:
        selection = replace(selection, shard=_parse_shard(shard))
    for error in selection.errors:
        report.fail(error)
    for recipe in selection.left_out:
        chips = ", ".join(map(str, recipe.arch))
        report.note(f"note: `{recipe.name}` is left out, because it is only for {chips}")
    return selection


def for_cluster(selection: Selection) -> Selection:
    from kbuild.measure.verify.python import with_python

    return replace(selection, recipes=tuple(map(with_python, selection.recipes)))


def make_builder(
    cache_dir: Path | None,
    compiler: CompilerName | None,
    jobs: int | None,
    explain: bool = False,
    cluster: RayCluster | None = None,
) -> Builder:
    return Builder(
        lambda config: Cache.choose(cache_dir, config.recipe.project),
        compiler.value if compiler else None,
        jobs,
        explain,
        _compile_bar,
        lambda text: print(f"warning: {text}", file=sys.stderr, flush=True),
        cluster,
    )


@contextmanager
def _compile_bar(count: int) -> Iterator[Callable[[], None]]:
    done = itertools.count(1)
    with progress_bar("compiling") as show:
        show(0, count)
        yield lambda: show(next(done), count)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Its value is called with how many are done, of how many."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        title,
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
