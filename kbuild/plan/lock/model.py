"""What a lock holds: entries, each for one shape, and rules, each for every shape."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import NamedTuple

from kbuild.base.errors import Location
from kbuild.base.record import record
from kbuild.hardware.target import Arch, Target
from kbuild.recipe.cases import describe
from kbuild.recipe.expr import Expr, Value

Variants = Mapping[str, Value]


class PlaceInRule(NamedTuple):
    """Where a choice stands in its rule, and for which calls it competes."""

    number: int  # counted from 1
    when: Expr | None
    cost: Expr | None

    @property
    def expressions(self) -> list[Expr]:
        return [expr for expr in (self.when, self.cost) if expr]


@record
class LockEntry:
    """The fastest verified choices for one recipe, card, variant and shape.

    A choice of a rule, for one variant, takes this form too once the lock has been read. So it is
    compiled, verified, audited and packed by the same code as an entry.
    """

    recipe: str
    file: str  # the recipe's path from the lock's folder, or empty for a shipped recipe
    card: Target
    variants: Variants
    case: Mapping[str, Value]  # the dimensions and scalars that it was timed with
    params: Mapping[str, Value]
    schedule: Mapping[str, Value]  # the values of the schedule's knobs
    unlisted: tuple[str, ...]  # params whose value came from --set, and is not in the recipe
    median_us: float  # 0 for a choice of a rule
    arch: Arch
    compiler: str
    source: str  # a digest of the user's source and flags
    launches: str  # a digest of the plan that was timed
    cubin: str  # a digest of the cubin that was timed
    where: Location | None = field(default=None, compare=False)
    in_rule: PlaceInRule | None = None

    @property
    def lock(self) -> Path | None:
        """The file that it was read from."""
        return self.where.path if self.where else None

    @property
    def label(self) -> str:
        if self.in_rule:
            return f"{self.owner_label}, choice {self.in_rule.number} of the rule"
        return self.owner_label

    @property
    def owner_label(self) -> str:
        """The label of the entry, or of the whole rule that it is a choice of."""
        case = "" if self.in_rule else describe(self.case)
        words = (self.recipe, describe(self.variants), case, "on", self.card.name)
        return " ".join(filter(None, words))

    def sort_key(self) -> tuple[object, ...]:
        shape = sorted(self.case.items())
        return self.recipe, self.file, self.card.name, describe(self.variants), shape


class Digests(NamedTuple):
    """The first digits of the three digests that an entry has in full."""

    source: str
    launches: str
    cubin: str

    @classmethod
    def shortened(cls, source: str, launches: str, cubin: str) -> Digests:
        return cls(source[:6], launches[:8], cubin[:12])


@record
class RuleChoice:
    params: Mapping[str, Value]
    schedule: Mapping[str, Value]
    unlisted: tuple[str, ...]
    when: Expr | None
    cost: Expr | None  # in microseconds
    case: Mapping[str, Value]  # one shape that it serves, at which its launches are digested
    digests: tuple[Digests, ...]  # for each of the rule's variants
    where: Location | None = field(default=None, compare=False)


@record
class LockRule:
    """The configurations that serve a recipe's shapes on one card, and how a call picks one."""

    recipe: str
    file: str
    card: Target
    variants: tuple[Variants, ...]  # The first was timed, and `same_for` adds the others.
    arch: Arch
    compiler: str
    choices: tuple[RuleChoice, ...]
    where: Location | None = field(default=None, compare=False)

    def sort_key(self) -> tuple[object, ...]:
        return self.recipe, self.file, self.card.name, describe(self.variants[0])

    def entries(self) -> Iterator[LockEntry]:
        """Yield each choice for each variant."""
        for index, variants in enumerate(self.variants):
            for number, choice in enumerate(self.choices, 1):
                yield LockEntry(
                    self.recipe,
                    self.file,
                    self.card,
                    variants,
                    choice.case,
                    choice.params,
                    choice.schedule,
                    choice.unlisted,
                    0.0,
                    self.arch,
                    self.compiler,
                    *choice.digests[index],
                    choice.where,
                    PlaceInRule(number, choice.when, choice.cost),
                )

    def without(self, variants: Collection[Variants]) -> LockRule | None:
        """Return the rule for its other variants, or None if it has no others."""
        kept = [index for index, own in enumerate(self.variants) if own not in variants]
        if not kept:
            return None
        choices = tuple(
            replace(choice, digests=tuple(choice.digests[index] for index in kept))
            for choice in self.choices
        )
        return replace(self, variants=tuple(self.variants[i] for i in kept), choices=choices)


LockItem = LockEntry | LockRule
