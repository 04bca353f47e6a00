"""Put the lock's entries and rules in the form that `kbuild.runtime.choice` chooses from.

That takes the nearest shape first. A rule counts as tuned for no size in particular, so it is as
near as an entry of the very same shape, which wins the tie, and nearer than any other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from kbuild.base.errors import KbuildError
from kbuild.plan.lock.entries import sizes, why_unusable
from kbuild.plan.lock.model import LockEntry, Variants
from kbuild.recipe.model import Recipe
from kbuild.runtime.choice import TunedChoice

T = TypeVar("T")


class EntryUse(NamedTuple):
    """An entry, with or without its schedule."""

    entry: LockEntry
    with_schedule: bool


@dataclass(frozen=True, eq=False)  # hashed by identity
class RuleUse:
    """A rule, as its choices for one variant."""

    entries: Sequence[LockEntry]


Use = EntryUse | RuleUse


def usable_entries(
    recipe: Recipe, entries: Iterable[LockEntry], variants: Variants
) -> list[LockEntry]:
    """Return the entries and the rules' choices of one variant that the recipe can still take."""
    return [e for e in entries if e.variants == variants and not why_unusable(recipe, e)]


def tuned_choices(
    recipe: Recipe, entries: Iterable[LockEntry], variants: Variants
) -> list[TunedChoice[Use]]:
    """Return what the lock has for one variant, ready to choose from."""
    by_card: dict[str, list[LockEntry]] = {}
    for entry in usable_entries(recipe, entries, variants):
        by_card.setdefault(entry.card.name, []).append(entry)
    return [choice for own in by_card.values() for choice in _of_one_card(recipe, own)]


def _of_one_card(recipe: Recipe, entries: Sequence[LockEntry]) -> list[TunedChoice[Use]]:
    rule = RuleUse([entry for entry in entries if entry.in_rule])
    plain = [entry for entry in entries if not entry.in_rule]
    if not rule.entries:
        return [_of_entry(recipe, entry) for entry in plain]
    first = rule.entries[0]
    shapes: list[Mapping[str, int]] = [{}]
    if users_own := [entry for entry in plain if entry.lock != first.lock]:
        # The rule is kbuild's, and the user's entries keep every shape that is nearest to them.
        # The rule stands at the shapes for which kbuild's lock would otherwise have entries.
        variants = first.variants.items()
        cases = [case for case in recipe.bench if all(case.get(n, v) == v for n, v in variants)]
        cases += [entry.case for entry in plain if entry not in users_own]
        shapes = [sizes(recipe, case) for case in cases]
        plain = users_own
    choices = [_of_entry(recipe, entry) for entry in plain]
    choices += (TunedChoice(first.card.card(), shape, rule, rule) for shape in shapes)
    return choices


def _of_entry(recipe: Recipe, entry: LockEntry) -> TunedChoice[Use]:
    return TunedChoice(
        entry.card.card(),
        sizes(recipe, entry.case),
        with_schedule=EntryUse(entry, with_schedule=bool(entry.schedule)),
        without_schedule=EntryUse(entry, with_schedule=False),
    )


def map_choices(
    choices: Iterable[TunedChoice[Use]],
    of_entry: Callable[[EntryUse], T],
    of_rule: Callable[[RuleUse], T],
) -> list[TunedChoice[T]]:
    """Convert each entry's two uses, and each rule. One that cannot be configured is left out."""
    rules: dict[RuleUse, T] = {}

    def convert(use: Use) -> T:
        if isinstance(use, EntryUse):
            return of_entry(use)
        if use not in rules:
            rules[use] = of_rule(use)
        return rules[use]

    converted = []
    for choice in choices:
        with contextlib.suppress(KbuildError):  # the lock's audit reports it
            uses = convert(choice.with_schedule), convert(choice.without_schedule)
            converted.append(TunedChoice(choice.card, choice.sizes, *uses))
    return converted
