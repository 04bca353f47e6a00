"""Which lock entries a command audits before it runs, and what `--locked` makes of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError, UsageError, display_path
from kbuild.base.record import record
from kbuild.base.results import OPTIONAL, Bindings
from kbuild.build.builder import Builder
from kbuild.build.lock_audit import Outdated, audit, one_for_each_rule
from kbuild.build.results import Build
from kbuild.plan.lock.entries import is_shipped, lock_path
from kbuild.plan.lock.model import LockEntry
from kbuild.plan.selection import Selection
from kbuild.recipe.model import Recipe


@record
class OutdatedResult:
    recipe: str
    variants: Bindings
    case: Bindings
    card: str
    reason: str
    choice: int | None = field(default=None, metadata=OPTIONAL)  # its number, in a rule

    @classmethod
    def of(cls, outdated: Outdated) -> OutdatedResult:
        entry = outdated.entry
        choice = entry.in_rule.number if entry.in_rule else None
        card = entry.card.name
        return cls(entry.recipe, entry.variants, entry.case, card, outdated.reason, choice)


@record
class LockSummary:
    # This is None if there was no entry to audit.
    outdated: Sequence[OutdatedResult] | None = field(default=None, metadata=OPTIONAL)


@record
class LockCheck:
    summary: LockSummary
    errors: Sequence[KbuildError]
    warnings: Sequence[str]
    may_proceed: bool


def check_lock(
    selection: Selection,
    builder: Builder,
    locked: bool,
    is_whole_project: bool,
    finished_builds: Sequence[Build] = (),
    is_thorough: bool = False,
) -> LockCheck:
    """Audit the lock. An outdated entry is an error if `locked`, and otherwise a warning.

    If `locked` or `is_thorough`, every choice of a rule is compiled, and its cubin is compared.
    """
    if locked and (
        selection.locks is None or any(map(selection.has_manual_params, selection.recipes))
    ):
        raise UsageError(
            "--locked uses the lock's choices, so it cannot be combined with --no-lock,"
            " --all-params or --set of a param"
        )
    entries: list[tuple[Recipe, LockEntry]] = []
    errors: list[KbuildError] = []
    for recipe in selection.recipes:
        try:
            entries += [(recipe, e) for e in _entries_to_audit(recipe, selection, builder, locked)]
        except KbuildError as error:
            errors.append(error)
    try:
        outdated = audit(
            selection.in_this_shard(entries), builder, finished_builds, locked or is_thorough
        )
    except CannotRun as error:
        if locked:  # otherwise the command's own builds will meet this problem, and report it
            errors.append(error)
        return LockCheck(LockSummary(), errors, [], may_proceed=not locked)

    if selection.locks and is_whole_project and selection.is_complete and not errors:
        orphans = selection.locks.orphans(selection.recipes)
        reason = "the project has no such recipe"
        outdated += one_for_each_rule([Outdated(entry, reason) for entry in orphans])
    summary = LockSummary()
    if entries or outdated:
        summary = LockSummary([OutdatedResult.of(each) for each in outdated])
    if locked:
        errors += [each.error() for each in outdated]
        return LockCheck(summary, errors, [], may_proceed=not errors)
    return LockCheck(summary, errors, [each.error().message for each in outdated], may_proceed=True)


def _entries_to_audit(
    recipe: Recipe, selection: Selection, builder: Builder, locked: bool
) -> list[LockEntry]:
    """Return the entries for the architectures being built.

    Under `--locked` with no `--arch` or `--target`, return the entries of every card.
    """
    entries, lock = selection.lock_entries(recipe), lock_path(recipe)
    if locked and not lock.exists() and not is_shipped(recipe):
        raise CheckFailed(f"there is no {display_path(lock)}", hint="run `kbuild tune` on a GPU")
    if locked and not selection.arches and not selection.target:
        return entries
    arches = selection.arches_to_build(recipe)
    entries = [e for e in entries if any(arch.runs_on(e.card.arch) for arch in arches)]
    if locked:
        return entries
    if builder.compiler:  # --compiler asks for other bytes than those that were timed
        return []
    # Users cannot retune the lock that ships with kbuild, so they are not warned about it.
    return [entry for entry in entries if entry.lock == lock]
