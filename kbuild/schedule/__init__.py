"""Declarative schedules, lowered to lets, scratch, launches and values for a template."""

from kbuild.recipe.model import Recipe
from kbuild.recipe.scope import Scope
from kbuild.schedule.reduction import lower_reduction


def lower(recipe: Recipe, constants: Scope) -> Recipe:
    """`recipe` with its schedule written out, for the configuration that `constants` describes."""
    return lower_reduction(recipe, constants) if recipe.reduction else recipe
