"""A verdict's key is what release 0.1.0 computed, and depends on all of a recipe that matters."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping
from pathlib import Path

import pytest

from kbuild.base.errors import Location
from kbuild.hardware.target import Arch
from kbuild.measure.verify.verdict_key import IRRELEVANT_FIELDS, serialise, verdict_key
from kbuild.plan.config import configure
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project, Recipe

SAMPLES = Path(__file__).parent.parent / "formats" / "recipes-v1"
# A reduction's key follows the kernels that kbuild writes for it, so it is not here.
RELEASED = {
    ("every_key", 80): "9962813333ca0a008c951692",
    ("every_key", 90): "f3bb2cd52edb55f510c3f63a",
    ("tiled", 80): "ea24d58dc98dee0a1b725484",
    ("tiled", 90): "881aa2932d13f5eba59c4677",
    ("tiled_by_shape", 80): "5646bb18101be17217461c91",
    ("tiled_by_shape", 90): "b85b8f54ef68656de6180814",
}


def configured(path, arch=90):
    return configure(load_recipe(path, Project(), SCHEDULES), {}, Arch(arch))


@pytest.mark.parametrize(("name", "arch"), RELEASED)
def test_a_recipe_has_its_released_key(name, arch):
    assert verdict_key(configured(SAMPLES / f"{name}.toml", arch), "cubin") == RELEASED[name, arch]


def field_names(value):
    """Return the fields of a dataclass or a named tuple, or None for any other value."""
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    return getattr(value, "_fields", None)


def with_field(part, name, value):
    if isinstance(part, tuple):
        return part._replace(**{name: value})
    changed = copy.copy(part)
    object.__setattr__(changed, name, value)
    return changed


def is_only_places(part):
    items = part.values() if isinstance(part, Mapping) and part else [part]
    return all(isinstance(item, Location) for item in items)


def single_changes(value):
    """For each field anywhere in `value`, yield its name and `value` with that field changed."""
    if names := field_names(value):
        for name in names:
            part = getattr(value, name)
            if is_only_places(part) or name in IRRELEVANT_FIELDS.get(type(value), ()):
                continue
            other = () if part else ("changed",)
            yield f"{type(value).__name__}.{name}", with_field(value, name, other)
            for field, changed in single_changes(part):
                yield field, with_field(value, name, changed)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            for field, changed in single_changes(item):
                yield field, {**value, key: changed}
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            for field, changed in single_changes(item):
                yield field, (*value[:index], changed, *value[index + 1 :])


def forgotten_fields(recipe):
    original = serialise(recipe)
    forgotten = set()
    for field, changed in single_changes(recipe):
        with contextlib.suppress(AttributeError):  # it has read the field, and expected a part
            if serialise(changed) == original:
                forgotten.add(field)
    return forgotten


def sample_recipes():
    return [load_recipe(path, Project(), SCHEDULES) for path in sorted(SAMPLES.glob("*.toml"))]


def test_every_field_changes_the_key_or_is_listed_as_irrelevant():
    recipes = sample_recipes()
    assert {recipe.schedule.key for recipe in recipes if recipe.schedule} == set(SCHEDULES)
    assert set().union(*map(forgotten_fields, recipes)) == set()


def test_only_fields_that_exist_are_listed_as_irrelevant():
    for part, names in IRRELEVANT_FIELDS.items():
        assert set(names) <= set(field_names(part))


def test_a_new_field_that_the_key_lacks_is_noticed(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class LaterRecipe(Recipe):
        strides: tuple = ()

    monkeypatch.setitem(IRRELEVANT_FIELDS, LaterRecipe, IRRELEVANT_FIELDS[Recipe])
    recipe = sample_recipes()[0]
    later = LaterRecipe(**{name: getattr(recipe, name) for name in field_names(recipe)})
    assert forgotten_fields(later) == {"LaterRecipe.strides"}
