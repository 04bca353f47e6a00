"""What `kbuild list` says about a recipe."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from kbuild.base.results import INLINE
from kbuild.plan.config_id import ConfigId
from kbuild.recipe.model import Recipe


@dataclass(frozen=True)
class ListResult:
    config: ConfigId = field(metadata=INLINE)  # with all the values of each variant and param
    status: str
    version: str
    description: str
    path: Path

    @classmethod
    def of(cls, recipe: Recipe) -> ListResult:
        config = ConfigId(recipe.name, recipe.variants, recipe.params, arch=None)
        return cls(config, "ok", recipe.version, recipe.description, recipe.path)
