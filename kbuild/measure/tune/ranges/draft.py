"""A rule before it is written: fitted to the table, and changed as little as the times allow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kbuild.base.errors import KbuildError
from kbuild.device.protocol import Array
from kbuild.measure.tune.fit import DEFAULT_KEEP, Loss, TimingTable, fit_rule
from kbuild.measure.tune.fit.table import DEFAULT
from kbuild.measure.tune.ranges.goals import RuleGoal
from kbuild.plan.lock.model import PlaceInRule
from kbuild.plan.lock.rule import Choice
from kbuild.recipe.expr import parse

# The lock's rule stays as it is unless a new one lowers the mean penalty by this much.
_WORTH_A_NEW_RULE = 0.005
# In a new rule, choices keep their old formulas while that adds no more than this in all.
_WORTH_NEW_FORMULAS = 0.001


class DraftChoice(NamedTuple):
    column: int
    place: PlaceInRule
    costs: Array  # at each row, as a call works them out; infinite where it is passed over


@dataclass(frozen=True, eq=False)
class Draft:
    choices: Sequence[DraftChoice]
    model: str
    picks: Array  # the column that each row gets
    held_out: Loss | None
    default_held_out: Loss | None
    fitted: Loss | None
    default_fitted: Loss | None


class Drafter:
    def __init__(self, goal: RuleGoal, rows: Sequence[int], table: TimingTable) -> None:
        """`rows` are the shapes of the sample that the table has."""
        self._goal = goal
        self._table = table
        self._shapes = [goal.sample.shapes[row] for row in rows]
        self._is_exhaustive = goal.sample.is_exhaustive and len(rows) == len(goal.sample.shapes)
        weights = np.array([shape.weight for shape in self._shapes], float)
        is_held_out = np.array([shape.is_held_out for shape in self._shapes])
        if is_held_out.all():
            is_held_out[:] = False
        self._held_out = weights * is_held_out
        self._fitted = weights if self._is_exhaustive else weights - self._held_out

    def draft(self, eligible: Sequence[int]) -> Draft:
        goal, table = self._goal, self._table
        keep = goal.recipe.tuning.keep or DEFAULT_KEEP
        old = self._in_lock(eligible)
        preferred = [choice.column for choice in old]
        fitted = fit_rule(table, self._fitted, keep, eligible, preferred, self._is_exhaustive)
        model, new = fitted.model, []
        for number, each in enumerate(fitted.choices, 1):
            when, cost = (
                parse(text, goal.recipe.where, verbatim=False) if text else None
                for text in (each.when, each.cost)
            )
            new.append(self._choice(each.candidate, PlaceInRule(number, when, cost)))
        is_whole = 0 < len(old) == len(goal.in_lock) <= keep
        if is_whole and self._penalty(old) <= self._penalty(new) + _WORTH_A_NEW_RULE:
            model, new = "unchanged", old
        else:
            new = self._with_old_formulas(new, old)

        picks = unseen_picks = self._picks(new)
        if self._is_exhaustive and self._held_out.any():
            # The rule itself is fitted to every shape, so a second fit says how well it predicts.
            unseen_picks = fit_rule(table, self._fitted - self._held_out, keep, eligible).picks
        defaults = np.full_like(picks, DEFAULT)
        return Draft(
            new,
            model,
            picks,
            held_out=table.loss(unseen_picks, self._held_out),
            default_held_out=table.loss(defaults, self._held_out),
            fitted=table.loss(picks, self._fitted),
            default_fitted=table.loss(defaults, self._fitted),
        )

    def _choice(self, column: int, place: PlaceInRule) -> DraftChoice:
        choice = Choice(self._goal.candidates[column].configs[0], place)
        costs = [
            choice.cost(shape.case, self._goal.target) if accepts else math.inf
            for shape, accepts in zip(self._shapes, self._table.accepts[:, column], strict=True)
        ]
        return DraftChoice(column, place, np.array(costs))

    def _in_lock(self, eligible: Sequence[int]) -> list[DraftChoice]:
        """Return those choices of the lock's rule that could be kept."""
        choices = []
        for entry in self._goal.in_lock:
            assert entry.in_rule
            for column in eligible:
                config = self._goal.candidates[column].configs[0]
                if (config.params, config.knobs) == (entry.params, entry.schedule):
                    try:
                        choices.append(self._choice(column, entry.in_rule))
                    except KbuildError:  # Its formulas no longer suit the recipe.
                        break
        return choices

    def _picks(self, choices: Sequence[DraftChoice]) -> Array:
        costs = np.stack([choice.costs for choice in choices], axis=1)
        columns = np.array([choice.column for choice in choices])
        return np.where(np.isinf(costs.min(axis=1)), DEFAULT, columns[costs.argmin(axis=1)])

    def _penalty(self, choices: Sequence[DraftChoice]) -> float:
        penalties = self._table.penalties_of(self._picks(choices))
        return float(np.average(penalties, weights=self._fitted))

    def _with_old_formulas(
        self, new: Sequence[DraftChoice], old: Sequence[DraftChoice]
    ) -> list[DraftChoice]:
        most = self._penalty(new) + _WORTH_NEW_FORMULAS
        earlier = {choice.column: choice for choice in old}
        choices = list(new)
        for position, choice in enumerate(new):
            before, place = earlier.get(choice.column), choice.place
            # A choice with no `when` may be the one that serves all the shapes outside the sample.
            if (
                before
                and before.place.cost
                and place.cost
                and (place.when or not before.place.when)
            ):
                trial = list(choices)
                trial[position] = before._replace(place=before.place._replace(number=place.number))
                if self._penalty(trial) <= most:
                    choices = trial
        return choices
