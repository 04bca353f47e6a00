"""Put the lock's entries in the form that `kbuild.runtime.choice` chooses from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from kbuild.base.errors import KbuildError
from kbuild.plan.lock.entries import sizes, why_unusable
from kbuild.plan.lock.file import LockEntry
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Recipe
from kbuild.runtime.choice import TunedChoice

T = TypeVar("T")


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
        if entry.variants == variants and not why_unusable(recipe, entry)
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
