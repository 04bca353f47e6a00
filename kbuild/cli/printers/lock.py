"""Saying what is outdated in the lock, and --locked."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError, UsageError, display_path
from kbuild.build.builder import Builder
from kbuild.build.lock_audit import Outdated, audit
from kbuild.build.results import Build
from kbuild.cli.output import Report
from kbuild.plan.lock.choose import is_shipped, lock_path
from kbuild.plan.lock.file import LockEntry
from kbuild.plan.selection import Selection
from kbuild.recipe.model import Recipe


def check_lock(
    report: Report,
    selection: Selection,
    builder: Builder,
    locked: bool,
    is_whole_project: bool,
    ready: Sequence[Build] = (),
) -> bool:
    """Whether the command may go on. Without --locked, an outdated entry only gets a warning."""
    if locked and (selection.locks is None or any(map(selection.is_by_hand, selection.recipes))):
        message = "--locked asks for the lock's choices, and --no-lock, --all-params or --set of a"
        raise UsageError(f"{message} param replaces them")
    before, entries = len(report.errors), []
    for recipe in selection.recipes:
        try:
            entries += [(recipe, w) for w in _entries(recipe, selection, builder, locked)]
        except KbuildError as error:
            report.fail(error)
    try:
        outdated = audit(selection.share(entries), builder, ready)
    except CannotRun:
        if locked:
            raise
        return True  # the builds that follow say why
    if (
        selection.locks
        and is_whole_project
        and selection.is_complete
        and len(report.errors) == before
    ):
        orphans = selection.locks.orphans(selection.recipes)
        outdated += (Outdated(winner, "the project has no such recipe") for winner in orphans)
    for each in outdated:
        if locked:
            report.fail(each.error())
        else:
            report.warn(f"warning: {each.error().message}")
    if entries or outdated:
        report.extra["outdated"] = [
            {"recipe": o.winner.recipe, "variants": o.winner.variants, "case": o.winner.case}
            | {"card": o.winner.card.name, "reason": o.reason}
            for o in outdated
        ]
    return not locked or len(report.errors) == before


def _entries(
    recipe: Recipe, selection: Selection, builder: Builder, locked: bool
) -> list[LockEntry]:
    """Under --locked, those of every card unless one is named. Otherwise, those that are built."""
    winners, lock = selection.winners(recipe), lock_path(recipe)
    if locked and not lock.exists() and not is_shipped(recipe):
        raise CheckFailed(f"there is no {display_path(lock)}", hint="run `kbuild tune` on a GPU")
    if locked and not selection.arches and not selection.target:
        return winners
    arches = selection.arches_to_build(recipe)
    winners = [w for w in winners if any(arch.runs_on(w.card.arch) for arch in arches)]
    if locked:
        return winners
    # Nobody can retune the lock that came with kbuild, and --compiler asks for other bytes.
    return [w for w in winners if w.where and w.where.path == lock and not builder.compiler]
