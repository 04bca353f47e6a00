"""A rule of the lock, made ready for calls: each choice's configuration, and its cost as steps.

The commands evaluate these steps. `load` and packages print them, as they do a planner's.
"""

from __future__ import annotations

import ast
import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kbuild.base.errors import KbuildError, RecipeError
from kbuild.hardware.target import Arch, Target
from kbuild.plan.config import Config
from kbuild.plan.lock.entries import tuned_config
from kbuild.plan.lock.model import LockEntry, PlaceInRule
from kbuild.plan.planner.evaluate import input_values
from kbuild.plan.planner.lets import RunTimeLets
from kbuild.plan.planner.recipe_planner import input_kinds
from kbuild.plan.planner.steps import run
from kbuild.plan.planner.writer import StepWriter
from kbuild.recipe.expr import Expr, Value, constant
from kbuild.recipe.model import Case, Recipe

# The steps' two results. No name of a recipe's starts like these.
WHEN = "%when"
COST = "%cost"


class Choice:
    """One choice of a rule. Its steps assign WHEN and, if that holds, COST.

    They compute only the lets that those two need. If a step fails, as a division by zero does, the
    choice is passed over.
    """

    def __init__(self, config: Config, place: PlaceInRule) -> None:
        recipe = config.recipe
        self.config = config
        self.place = place
        self.inputs = input_kinds(config)
        writer = StepWriter(config.constants, self.inputs, recipe.where)
        self._lets = RunTimeLets(recipe, writer)

        when = place.when or constant(True, recipe.where)
        self._define(when)
        if writer.kind(when.tree) != "bool":
            when = replace(when, tree=ast.BoolOp(ast.And(), [when.tree, ast.Constant(True)]))
        with writer.when(writer.assign(WHEN, when)):
            cost = place.cost or constant(0, recipe.where)
            self._define(cost)
            if writer.kind(cost.tree) == "str":
                raise RecipeError("a cost must be a number", cost.where)
            writer.assign(COST, cost)
        self.steps = writer.steps

    def _define(self, expr: Expr) -> None:
        """Assign the lets that `expr` needs, unless earlier steps have done so."""
        expr.check_names({*self.inputs, *self._lets.names, *self.config.constants})
        self._lets.assign(expr.names)

    def variables(self, case: Case, target: Target) -> dict[str, Value]:
        """Return all that the steps know at this case. Raise if one of them fails."""
        variables = input_values(self.config, case, target)
        run(self.steps, variables)
        return variables

    def cost(self, case: Case, target: Target) -> float:
        """Return the cost in microseconds, or infinity if the choice is passed over."""
        try:
            cost = float(self.variables(case, target).get(COST, math.inf))
        except RecipeError:
            return math.inf
        return math.inf if math.isnan(cost) else cost


class Rule:
    def __init__(self, choices: Sequence[Choice]) -> None:
        self.choices = choices

    @classmethod
    def of(cls, recipe: Recipe, entries: Iterable[LockEntry], arch: Arch) -> Rule:
        """Configure one variant's choices. Any that the recipe now refuses is left out."""
        choices = []
        for entry in entries:
            assert entry.in_rule
            with contextlib.suppress(KbuildError):  # the lock's audit reports it
                config = tuned_config(recipe, entry, arch, with_schedule=True)
                choices.append(Choice(config, entry.in_rule))
        return cls(choices)

    def cheapest_first(self, case: Case, target: Target) -> list[Choice]:
        """Return the choices that compete for this case. Of equal costs, the earlier is first."""
        costs = [(choice.cost(case, target), choice) for choice in self.choices]
        costs.sort(key=lambda pair: pair[0])
        return [choice for cost, choice in costs if cost < math.inf]
