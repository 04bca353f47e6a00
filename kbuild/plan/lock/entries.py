"""Find the lock's entries for a recipe, and the configuration that each one stands for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kbuild.base import shipped
from kbuild.base.errors import KbuildError
from kbuild.hardware.target import Arch
from kbuild.plan.config import Config, configure
from kbuild.plan.lock.file import LOCK_FILE, read_lock
from kbuild.plan.lock.model import LockEntry, LockItem, LockRule
from kbuild.recipe.cases import describe, read_binding, show
from kbuild.recipe.model import Case, Recipe
from kbuild.recipe.names import value_names


def is_shipped(recipe: Recipe) -> bool:
    return recipe.path.parent == shipped.RECIPES


def lock_path(recipe: Recipe) -> Path:
    """Return the lock to which `kbuild tune` writes this recipe's entries."""
    if recipe.project.file:
        return recipe.project.file.with_name(LOCK_FILE)
    return (Path.cwd() if is_shipped(recipe) else recipe.path.parent) / LOCK_FILE


def file_of(recipe: Recipe, lock: Path) -> str:
    """Return the `file` that this recipe's entries have in `lock`."""
    if is_shipped(recipe) and os.path.realpath(lock) != str(shipped.LOCK):
        return ""  # a user's lock must not depend on where kbuild is installed
    return os.path.relpath(recipe.path, lock.parent)


def belongs_to(entry: LockItem, recipe: Recipe, lock: Path) -> bool:
    """Two recipes may share a name, so the file must match too, unless the recipe has moved."""
    if entry.recipe != recipe.name:
        return False
    file = file_of(recipe, lock)
    if entry.file == file:
        return True
    return bool(file) and not os.path.exists(lock.parent / entry.file)


class Locks:
    """The lock files that one command has read."""

    def __init__(self) -> None:
        self._read: dict[Path, dict[str, list[LockEntry]]] = {}
        self._of_recipe: dict[Path, list[LockEntry]] = {}

    def _by_name(self, lock: Path) -> dict[str, list[LockEntry]]:
        if lock not in self._read:
            named: dict[str, list[LockEntry]] = {}
            for item in read_lock(lock):
                entries = item.entries() if isinstance(item, LockRule) else [item]
                named.setdefault(item.recipe, []).extend(entries)
            self._read[lock] = named
        return self._read[lock]

    def entries(self, recipe: Recipe) -> list[LockEntry]:
        """Return the recipe's entries, and its rules' choices.

        For a shipped recipe, kbuild's own lock fills any gaps, and a user's rule leaves none.
        The answer is kept, so a loaded kernel keeps its entries when the working folder changes.
        """
        if recipe.path not in self._of_recipe:
            locks = [lock_path(recipe)]
            if is_shipped(recipe):
                locks.append(shipped.LOCK)
            found: dict[object, LockEntry] = {}
            for lock in dict.fromkeys(locks):
                ruled = {card_and_variant(entry) for entry in found.values() if entry.in_rule}
                for entry in self._by_name(lock).get(recipe.name, ()):
                    if belongs_to(entry, recipe, lock) and card_and_variant(entry) not in ruled:
                        found.setdefault(slot(recipe, entry), entry)
            self._of_recipe[recipe.path] = list(found.values())
        return self._of_recipe[recipe.path]

    def orphans(self, recipes: Sequence[Recipe]) -> list[LockEntry]:
        """Return the entries for recipes that are gone. `recipes` must be all of the project's."""
        lock = lock_path(recipes[0])
        by_name = {recipe.name: recipe for recipe in recipes}
        paths = {recipe.path for recipe in recipes}

        def is_orphan(entry: LockEntry) -> bool:
            if not entry.file:  # it is for a shipped recipe
                return False
            if entry.recipe in by_name and belongs_to(entry, by_name[entry.recipe], lock):
                return False
            file = lock.parent / entry.file
            is_renamed = Path(os.path.normpath(file)) in paths
            return is_renamed or not os.path.exists(file)

        return [e for entries in self._by_name(lock).values() for e in entries if is_orphan(e)]


def sizes(recipe: Recipe, case: Case) -> dict[str, int]:
    """Return a case's shape: its dimensions, and any other integers that the caller passes."""
    return {name: value for name in recipe.number_names if type(value := case.get(name)) is int}


def names_fit(recipe: Recipe, case: Case) -> bool:
    """Return whether a stored case has every dimension, and no name that the recipe has lost."""
    return set(recipe.dimensions) <= case.keys() <= {*recipe.number_names, *recipe.layout_names}


def card_and_variant(entry: LockEntry) -> tuple[str, str]:
    return entry.card.name, describe(entry.variants)


def slot(recipe: Recipe, entry: LockEntry) -> tuple[str, ...]:
    """Return the entry's card, variant and shape. A recipe has one entry for each such slot."""
    if entry.in_rule:
        return *card_and_variant(entry), f"choice {entry.in_rule.number}"
    return *card_and_variant(entry), describe(sizes(recipe, entry.case))


def why_unusable(recipe: Recipe, entry: LockEntry) -> str:
    """Return why the recipe can no longer take this entry's choices, or "" if it can."""
    for kind, chosen, known in (
        ("variant", entry.variants, recipe.variants),
        ("param", entry.params, recipe.params),
    ):
        for name, value in chosen.items():
            if name not in known:
                return f"the recipe no longer has the {kind} `{name}`"
            if show(value) not in map(show, known[name]) and name not in entry.unlisted:
                return f"the recipe no longer lists {name}={show(value)}"
    if added := [name for name in recipe.variants if name not in entry.variants]:
        return f"the recipe has a new variant, `{added[0]}`"
    if fixed := [name for name in entry.schedule if name not in recipe.knobs]:
        return f"the recipe no longer leaves `{fixed[0]}` open"
    if not names_fit(recipe, entry.case):
        return "the recipe's dimensions or scalars have changed"
    if entry.in_rule:
        used = {name for expr in entry.in_rule.expressions for name in expr.names}
        if unknown := used - value_names(recipe):
            return f"the recipe no longer has `{min(unknown)}`"
    try:
        for name, value in {**entry.params, **entry.schedule, **entry.case}.items():
            read_binding(recipe, name, value, entry.where or recipe.where)
    except KbuildError as error:
        return error.message
    return ""


def tuned_config(recipe: Recipe, entry: LockEntry, arch: Arch, with_schedule: bool) -> Config:
    schedule = entry.schedule if with_schedule else {}
    config = configure(recipe, {**entry.variants, **entry.params, **schedule}, arch)
    return replace(config, tuned_as=entry.label)
