"""What `kbuild list` says about a recipe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.base.results import INLINE, OPTIONAL, Bindings
from kbuild.plan.config_id import ConfigId
from kbuild.recipe.cases import show
from kbuild.recipe.model import Recipe
from kbuild.runtime.strides import stride_name


@dataclass(frozen=True)
class CallFeatures:
    """What a caller may do beyond passing every argument, dense. JSON has only those that apply."""

    leading_axes: Sequence[str] | None = field(metadata=OPTIONAL)  # the buffers of any rank
    strides: Sequence[str] | None = field(metadata=OPTIONAL)  # those that the recipe reads
    optional: Sequence[str] | None = field(metadata=OPTIONAL)
    defaults: Bindings | None = field(metadata=OPTIONAL)
    backward: str | None = field(metadata=OPTIONAL)

    @classmethod
    def of(cls, recipe: Recipe) -> CallFeatures:
        read = recipe.strided_axes.items()
        return cls(
            leading_axes=[arg.name for arg in recipe.args if arg.has_leading_axes] or None,
            strides=[stride_name(name, axis) for name, axes in read for axis in axes] or None,
            optional=[arg.name for arg in recipe.args if arg.is_optional] or None,
            defaults={a.name: a.default for a in recipe.args if a.default is not None} or None,
            backward=recipe.backward.text if recipe.backward else None,
        )

    def rows(self) -> list[tuple[str, str]]:
        listed = {
            "any rank": self.leading_axes,
            "strides": self.strides,
            "optional": self.optional,
            "defaults": [f"{name}={show(value)}" for name, value in (self.defaults or {}).items()],
            "backward": [self.backward] if self.backward else None,
        }
        return [(title, ", ".join(items)) for title, items in listed.items() if items]


@dataclass(frozen=True)
class ListResult:
    config: ConfigId = field(metadata=INLINE)  # with all the values of each variant and param
    status: str
    version: str
    description: str
    path: Path
    call: CallFeatures = field(metadata=INLINE)

    @classmethod
    def of(cls, recipe: Recipe) -> ListResult:
        config = ConfigId(recipe.name, recipe.variants, recipe.params, arch=None)
        call = CallFeatures.of(recipe)
        return cls(config, "ok", recipe.version, recipe.description, recipe.path, call)
