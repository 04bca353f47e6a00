"""Which entry or rule of the lock a shape gets. The commands, `load` and wheels all ask here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .card import Card
from .errors import ArgumentError
from .signature import PlanFunction, Values
from .work import Work

# A tuned schedule suits only shapes like its own: those within this factor of it in every size.
SCHEDULE_REACH = 2

T = TypeVar("T")
R = TypeVar("R")

# A rule, as it is printed. It gives the cost and the position of each choice whose `when` holds.
CostFunction = Callable[[Values], list[tuple[float, int]]]


@dataclass(slots=True)
class TunedChoice(Generic[T]):
    """An entry of the lock, or a rule. T is whatever its user plans with."""

    card: Card
    sizes: Mapping[str, int]  # the shape that it was tuned for; none for a rule, which suits any
    with_schedule: T
    without_schedule: T  # has the entry's params, and leaves the schedule to the automatic rules


def for_card(choices: Iterable[TunedChoice[T]], card: Card) -> list[TunedChoice[T]]:
    """Return the entries of this card, or else of the most similar card of its architecture."""

    def difference(other: Card) -> tuple[bool, int, int, str]:
        sms = abs(other.limits["sms"] - card.limits["sms"])
        l2_bytes = abs(other.limits["l2_bytes"] - card.limits["l2_bytes"])
        return other.name != card.name, sms, l2_bytes, other.name

    usable = [choice for choice in choices if choice.card.arch == card.arch]
    nearest = min((choice.card for choice in usable), key=difference, default=None)
    return [choice for choice in usable if choice.card == nearest]


def nearest_first(choices: Sequence[TunedChoice[T]], sizes: Mapping[str, Any]) -> list[T]:
    """Order the entries by the product of the factors by which `sizes` differ from theirs."""
    ranked = []
    for position, choice in enumerate(choices):
        distance = 1.0
        candidate = choice.with_schedule
        for name, tuned in choice.sizes.items():
            own = sizes.get(name, tuned)
            if own < 1:
                own = 1
            if tuned < 1:
                tuned = 1
            factor = own / tuned if own > tuned else tuned / own
            distance *= factor
            if factor > SCHEDULE_REACH:
                candidate = choice.without_schedule
        ranked.append((distance, position, candidate))
    ranked.sort()
    return [candidate for _, _, candidate in ranked]


def choose(
    choices: Sequence[TunedChoice[T]],
    default: T,
    sizes: Mapping[str, Any],
    attempt: Callable[[T], R],
    refusal: type[Exception] | tuple[type[Exception], ...],
) -> R:
    """Return what `attempt` makes of the nearest entry that it accepts, or else of `default`."""
    if choices:
        for candidate in nearest_first(choices, sizes):
            try:
                return attempt(candidate)
            except refusal:
                continue
    return attempt(default)


def planning_with_rule(costs: CostFunction, choices: Sequence[PlanFunction]) -> PlanFunction:
    """Return a function that plans each call with the cheapest choice that accepts it."""

    def plan(values: Values) -> Work:
        for _, position in sorted(costs(values)):
            try:
                return choices[position](values)
            except ArgumentError:
                continue
        raise ArgumentError("no choice of the rule accepts this call")

    return plan


def planning_with_lock(
    choices: Iterable[TunedChoice[T]],
    default: T,
    card: Card,
    plan_function: Callable[[T], PlanFunction],
) -> PlanFunction:
    """Return a function that plans each call on `card` with the entry that `choose` gives it."""
    plan_function = functools.cache(plan_function)
    plan_default = plan_function(default)
    own = [
        TunedChoice(
            choice.card,
            choice.sizes,
            plan_function(choice.with_schedule),
            plan_function(choice.without_schedule),
        )
        for choice in for_card(choices, card)
    ]
    if all(plan_default is each.with_schedule is each.without_schedule for each in own):
        return plan_default  # there is nothing to choose where tuning has kept the default
    return lambda values: choose(own, plan_default, values, lambda f: f(values), ArgumentError)
