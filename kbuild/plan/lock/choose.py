"""Which of the lock's winners belong to a recipe, and which of them a case gets."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from kbuild.base import shipped
from kbuild.base.errors import KbuildError
from kbuild.hardware.target import Arch
from kbuild.plan.config import Config, configure
from kbuild.plan.lock.file import LOCK_FILE, LockEntry, read_lock
from kbuild.recipe.cases import describe, read_binding, show
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Case, Recipe
from kbuild.runtime.choice import TunedChoice

T = TypeVar("T")


def is_shipped(recipe: Recipe) -> bool:
    return recipe.path.parent == shipped.RECIPES


def lock_path(recipe: Recipe) -> Path:
    """Where this recipe's winners are written."""
    if recipe.project.file:
        return recipe.project.file.with_name(LOCK_FILE)
    return (Path.cwd() if is_shipped(recipe) else recipe.path.parent) / LOCK_FILE


def file_of(recipe: Recipe, lock: Path) -> str:
    is_foreign = is_shipped(recipe) and os.path.realpath(lock) != str(shipped.LOCK)
    return "" if is_foreign else os.path.relpath(recipe.path, lock.parent)


def belongs(winner: LockEntry, recipe: Recipe, lock: Path) -> bool:
    """Two recipes may share a name, so the file counts too, unless it has moved."""
    if winner.recipe != recipe.name:
        return False
    own = file_of(recipe, lock)
    return winner.file == own or bool(own and not os.path.exists(lock.parent / winner.file))


@dataclass
class Locks:
    """The lock files that one command has read."""

    _read: dict[Path, dict[str, list[LockEntry]]] = field(default_factory=dict)
    _of_recipe: dict[Path, list[LockEntry]] = field(default_factory=dict)

    def _by_name(self, lock: Path) -> dict[str, list[LockEntry]]:
        if lock not in self._read:
            named: dict[str, list[LockEntry]] = {}
            for winner in read_lock(lock):
                named.setdefault(winner.recipe, []).append(winner)
            self._read[lock] = named
        return self._read[lock]

    def winners(self, recipe: Recipe) -> list[LockEntry]:
        """Return the project's entries, and for a shipped recipe kbuild's in the slots left free.

        The answer is kept, so a loaded kernel keeps its entries when the working folder changes.
        """
        if recipe.path not in self._of_recipe:
            locks = [lock_path(recipe)]
            if is_shipped(recipe):
                locks.append(shipped.LOCK)
            found: dict[object, LockEntry] = {}
            for lock in dict.fromkeys(locks):
                for entry in self._by_name(lock).get(recipe.name, ()):
                    if belongs(entry, recipe, lock):
                        found.setdefault(slot(recipe, entry), entry)
            self._of_recipe[recipe.path] = list(found.values())
        return self._of_recipe[recipe.path]

    def orphans(self, recipes: Sequence[Recipe]) -> list[LockEntry]:
        """Given all the recipes of a project, its entries for recipes that it no longer has."""
        lock = lock_path(recipes[0])
        named, paths = {recipe.name: recipe for recipe in recipes}, {r.path for r in recipes}
        return [
            winner
            for name, winners in self._by_name(lock).items()
            for winner in winners
            if winner.file and not (name in named and belongs(winner, named[name], lock))
            if not os.path.exists(file := lock.parent / winner.file)
            or Path(os.path.normpath(file)) in paths
        ]


def sizes(recipe: Recipe, case: Case) -> dict[str, int]:
    """What makes a shape: the dimensions, and any other whole numbers that the caller passes."""
    names = dict.fromkeys((*recipe.dimensions, *recipe.scalars))
    return {name: value for name in names if type(value := case.get(name)) is int}


def slot(recipe: Recipe, winner: LockEntry) -> tuple[str, ...]:
    """A lock has one winner for each of these."""
    return winner.card.name, describe(winner.variants), describe(sizes(recipe, winner.case))


def misfit(recipe: Recipe, winner: LockEntry) -> str:
    """Why the recipe can no longer take this winner's choices, if it cannot."""
    for kind, chosen, known in (
        ("variant", winner.variants, recipe.variants),
        ("param", winner.params, recipe.params),
    ):
        for name, value in chosen.items():
            if name not in known:
                return f"the recipe no longer has the {kind} `{name}`"
            if show(value) not in map(show, known[name]) and name not in winner.unlisted:
                return f"the recipe no longer lists {name}={show(value)}"
    if added := [name for name in recipe.variants if name not in winner.variants]:
        return f"the recipe has a new variant, `{added[0]}`"
    if fixed := [name for name in winner.schedule if name not in recipe.knobs]:
        return f"the recipe no longer leaves `{fixed[0]}` open"
    bound = {*recipe.dimensions, *recipe.scalars}
    if not set(recipe.dimensions) <= winner.case.keys() <= bound:
        return "the recipe's dimensions or scalars have changed"
    try:
        for name, value in {**winner.params, **winner.schedule, **winner.case}.items():
            read_binding(recipe, name, value, winner.where or recipe.where)
    except KbuildError as error:
        return error.message
    return ""


def tuned_config(recipe: Recipe, entry: LockEntry, arch: Arch, with_schedule: bool) -> Config:
    schedule = entry.schedule if with_schedule else {}
    config = configure(recipe, {**entry.variants, **entry.params, **schedule}, arch)
    return replace(config, tuned_as=entry.label)


class EntryUse(NamedTuple):
    """An entry, with or without its schedule."""

    entry: LockEntry
    with_schedule: bool


def tuned_choices(
    recipe: Recipe, entries: Iterable[LockEntry], variants: Mapping[str, Value]
) -> list[TunedChoice[EntryUse]]:
    """Return the entries of one variant that the recipe can still take, ready to choose from."""
    return [
        TunedChoice(
            entry.card.card(),
            sizes(recipe, entry.case),
            with_schedule=EntryUse(entry, with_schedule=bool(entry.schedule)),
            without_schedule=EntryUse(entry, with_schedule=False),
        )
        for entry in entries
        if entry.variants == variants and not misfit(recipe, entry)
    ]


def map_choices(
    choices: Iterable[TunedChoice[EntryUse]], convert: Callable[[EntryUse], T]
) -> list[TunedChoice[T]]:
    """Convert each entry's two uses. An entry that cannot be configured is left out."""
    converted = []
    for choice in choices:
        with contextlib.suppress(KbuildError):  # the lock's audit reports it
            uses = convert(choice.with_schedule), convert(choice.without_schedule)
            converted.append(TunedChoice(choice.card, choice.sizes, *uses))
    return converted
