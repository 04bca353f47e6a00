"""Assign each of a recipe's lets just before the first step that needs it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from kbuild.plan.planner.strides import stride_lets
from kbuild.plan.planner.writer import StepWriter
from kbuild.recipe.model import Recipe
from kbuild.recipe.names import let_order, with_dependencies


class RunTimeLets:
    """The lets that have no compile-time value. The strides that a recipe reads count as lets."""

    def __init__(self, recipe: Recipe, writer: StepWriter) -> None:
        self._lets = {**stride_lets(recipe), **recipe.lets}
        self._writer = writer
        order = let_order(replace(recipe, lets=self._lets))
        self.names = [name for name in order if name not in writer.constants]
        self.unassigned = list(self.names)  # Each comes after those that it uses.

    def assign(self, names: Iterable[str]) -> None:
        """Assign the lets that `names` need, unless earlier steps have done so."""
        needed = with_dependencies(names, self._lets, self.unassigned)
        for name in self.unassigned:
            if name in needed:
                self._writer.assign(name, self._lets[name])
        self.unassigned = [name for name in self.unassigned if name not in needed]
