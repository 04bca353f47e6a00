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
RELEASED = {
    ("every_key", 80): "9962813333ca0a008c951692",
    ("every_key", 90): "f3bb2cd52edb55f510c3f63a",
    ("tiled", 80): "ea24d58dc98dee0a1b725484",
    ("tiled", 90): "881aa2932d13f5eba59c4677",
    ("tiled_by_shape", 80): "5646bb18101be17217461c91",
    ("tiled_by_shape", 90): "b85b8f54ef68656de6180814",
    ("fused_reduction", 80): "70353ecbf8df1901e530d947",
    ("fused_reduction", 90): "94977817a4714b82c1e2bef9",
}
RELEASED_REDUCTIONS = {
    ("sum", "n"): "bd31eddc5491510be92d97b4",
    ("sum", "m"): "901313bb1c5f53057f08243d",
    ("mean", "n"): "fa0aead92e96e900b3958a5d",
    ("mean", "m"): "e10ff6a8284036244cc27cc7",
    ("min", "n"): "28617816676df9ab1625c653",
    ("min", "m"): "d7f6d4c672535f7c98203387",
    ("max", "n"): "a0b7f675bec0434e86933a13",
    ("max", "m"): "7c7d637844e271a395b8e005",
    ("argmin", "n"): "cb68a31c54269ccc5475f2da",
    ("argmin", "m"): "acdca927247734170c27cfa4",
    ("argmax", "n"): "8974bd3316412c945bd8c127",
    ("argmax", "m"): "e38e4ab75a3b3a08bd7fd45b",
    ("logsumexp", "n"): "e1993cc5e91531f451061b00",
    ("logsumexp", "m"): "8317924f8fe302fbf8571882",
}


def configured(path, arch=90):
    return configure(load_recipe(path, Project(), SCHEDULES), {}, Arch(arch))


@pytest.fixture
def dense_reductions(monkeypatch):
    """The release had no kernels for views. They are more code to verify, so they change the key."""
    monkeypatch.setattr("kbuild.plan.schedule.reduction.lowering.read_strides", lambda *_: None)


def test_a_reduction_s_kernels_for_views_are_in_its_key():
    key = verdict_key(configured(SAMPLES / "fused_reduction.toml"), "cubin")
    assert key != RELEASED["fused_reduction", 90]


@pytest.mark.parametrize(("name", "arch"), RELEASED)
def test_a_recipe_has_its_released_key(dense_reductions, name, arch):
    assert verdict_key(configured(SAMPLES / f"{name}.toml", arch), "cubin") == RELEASED[name, arch]


@pytest.mark.parametrize(("op", "over"), RELEASED_REDUCTIONS)
def test_a_reduction_has_its_released_key(dense_reductions, tmp_path, op, over):
    output = f"{'i64' if op.startswith('arg') else 'f32'}[{'m' if over == 'n' else 'n'}]"
    (tmp_path / "r.toml").write_text(
        f'args = ["x: f16[m, n]", "y: out {output}"]\n'
        f'reduction = {{ op = "{op}", input = "x", over = "{over}", outputs = "y" }}\n'
    )
    assert verdict_key(configured(tmp_path / "r.toml"), "cubin") == RELEASED_REDUCTIONS[op, over]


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


def single_changes(value):
    """For each field anywhere in `value`, yield its name and `value` with that field changed."""
    if names := field_names(value):
        for name in names:
            part = getattr(value, name)
            if isinstance(part, Location) or name in IRRELEVANT_FIELDS.get(type(value), ()):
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
