"""Leading axes, strides, optional buffers, defaults, shared references and backwards in a recipe."""

import shutil

import pytest
from tensors import RECIPES

from kbuild.plan.selection import select

pytestmark = pytest.mark.quick


@pytest.fixture
def recipes(box):
    shutil.copytree(RECIPES, box.folder, dirs_exist_ok=True)


# Each is an edit of a file, and then the line that the error must point at, and what it must say.
FAULTS = [
    ("affine", "x: f64[*rows, cols]", "x: f64[rows, *cols]", 3, "only the first size can have a `*`"),
    ("affine", "x: f64[*rows, cols]", "x: f64[*2 * rows, cols]", 3, "only a dimension can follow `*`"),
    ("affine", "w: f64[cols]", "w: f64[*]", 4, "this cannot have leading axes"),
    ("affine", "w: f64[cols]", "w: f64[cols] = 0", 4, "only a scalar can have a default"),
    ("affine", "gain: f64 = 1.5", "gain: optional f64", 6, "only a buffer can be `optional`"),
    ("affine", "gain: f64 = 1.5", "gain: i32 = 1.5", 6, "the default of `gain`, 1.5, does not fit i32"),
    ("affine", "gain: f64 = 1.5", "gain: f16 = 1e6", 6, "does not fit f16"),
    ("affine", "gain: f64 = 1.5", "gain: f64 = cols", 6, "cannot use the name `cols`"),
    ("affine", "gain: f64 = 1.5", "gain: f64 = 'one'", 6, "a default is a number"),
    ("affine", "gain: f64 = 1.5\",", "gain: f64\", \"cols: i32 = 4\",", 6, "`cols` is a dimension, so it cannot"),
    ("affine", "y: out f64", "y: zero f64", 7, "`y` is cleared as one block"),
    ("affine", "x.stride(0)", "x.stride(2)", 10, "it has `x.stride(0)`, `x.stride(1)`"),
    ("affine", "x.stride(0)", "x.stride(-1)", 10, "counted from 0"),
    ("affine", "x.stride(0)", "x.stride", 10, "`x` has no `stride`"),
    ("affine", "grid = 1", "grid = 'w.given'", 10, "`w` is not optional"),
    ("affine", "rows = 3,", "rows = 3, bias.given = false,", 13, 'as in "bias.given"'),
    ("affine", "rows = 3,", "rows = 3, 'bias.given' = 0,", 13, "`bias.given` is true or false"),
    ("affine", "rows = 3,", "rows = 3, 'x.stride(0)' = -1,", 13, "the stride `x.stride(0)` must be a whole"),
    ("affine", "rows = 3,", "rows = 3, 'w.stride(0)' = 2,", 4, "the recipe does not read `w.stride(0)`"),
    ("affine", "rows = 3,", "rows = 3, 'y.stride(0)' = 4,", 7, "`y` is written to, and overlaps itself"),
    ("affine", "cases =", "data = { y = 'ones' }\ncases =", 13, "unknown key `y` in `data`"),
    ("columns", "{ sums =", "{ 'sums, total' =", 4, "`total` is not an output"),
    ("columns", "{ sums =", "{ 'sums, sums' =", 4, "`sums` has two references"),
    ("affine", '"affine_backward"', '"affine_bakward"', 12, "no recipe is named `affine_bakward`"),
    ("affine", '"affine_backward"', '"evens"', 3, "`x` is a buffer of rank 1, and `x` in `affine` is a buffer with leading"),
    ("affine_backward", '"gain: f64",', '"gain: f64", "grad_z: f64[cols]",', 5, "`grad_z` is not an argument of `affine`"),
    ("affine_backward", '"grad_y: f64', '"grad_y: out f64', 6, "`grad_y` must be an input"),
    ("affine_backward", '"grad_y: f64', '"grad_y: f32', 6, "`grad_y` is f32, and `y` in `affine` is f64"),
    ("affine_backward", "grad_sums: optional", "grad_sums:", 7, "`sums` is optional in `affine`"),
    ("affine_backward", "grad_w: optional out", "grad_w:", 9, "`grad_w` must be marked `out`"),
    ("columns_backward", "*rows, cols]\"]\nlaunch", "*m, cols]\"]\nlet = { rows = 'm' }\nlaunch", 5, "has the dimension `m`"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "old", "new", "line", "said"), FAULTS)
def test_a_fault_is_named_at_its_line(box, recipes, name, old, new, line, said):
    box.edit(f"{name}.toml", old, new)
    outcome = box.run("plan", f"{name.removesuffix('_backward')}.toml")
    assert outcome.code == 2 and said in outcome.err and f".toml:{line}:" in outcome.err, (
        outcome.err
    )


def test_a_backward_comes_along_with_its_forward_s_cases(box, recipes):
    box.edit(
        "affine.toml", "rows = 3,", "rows = 3, 'x.stride(0)' = [5, 9], bias = 'ones', x = '@1',"
    )
    forward, backward = select(["affine.toml"], {}, with_backwards=True).recipes
    (alone,) = select(["affine_backward.toml"], {}).recipes
    assert (forward.name, len(forward.cases), backward.name) == ("affine", 2, "affine_backward")
    for recipe in (backward, alone):
        assert recipe.scalars["gain"].default == 1.5
        assert [{n: str(v) for n, v in case.items()} for case in recipe.cases] == [{"rows": "3", "x": "auto@1", "cols": "5"}]  # fmt: skip


def test_a_shipped_backward_gives_way_to_a_user_s_recipe_of_its_name(box, recipes):
    shutil.copy("evens.toml", "softmax_backward.toml")
    selection = select(["softmax", "softmax_backward.toml"], {}, with_backwards=True)
    assert [recipe.path.parent == box.folder for recipe in selection.recipes] == [False, True]
    assert selection.errors == ()
