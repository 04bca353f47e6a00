"""The keys that say which configuration a result is about."""

from __future__ import annotations

from dataclasses import field

from kbuild.base.record import record
from kbuild.base.results import OPTIONAL, Bindings
from kbuild.plan.config import Config
from kbuild.recipe.model import Recipe


@record
class ConfigId:
    recipe: str
    variants: Bindings
    params: Bindings
    arch: str | None
    schedule: Bindings | None = field(default=None, metadata=OPTIONAL)
    tuned_as: str | None = field(default=None, metadata=OPTIONAL)  # the lock entry that chose it

    @classmethod
    def of(cls, recipe: Recipe, config: Config | None = None) -> ConfigId:
        """Identify `config`, or only the recipe if the work ended before it was configured."""
        if config is None:
            return cls(recipe.name, {}, {}, None)
        return cls(
            recipe.name,
            config.variants,
            config.params,
            str(config.arch),
            config.knobs or None,
            config.tuned_as or None,
        )
