from pathlib import Path

import pytest

from kbuild.base.errors import KbuildError
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project
from kbuild.recipe.sampling import draw_shapes, read_shape_file

RECIPE = """
source = "k.cu"
args = ["x: T[cols, rows]"]
variants = { T = ["f32", "f16"] }
params = { BLOCK = [64, 128] }
launch = { grid = 1, block = "BLOCK" }

[[shapes]]
family = "wide"
weight = 3
sizes = { rows = { min = 1, max = "2**16" }, cols = { min = 100, max = 1000, step = 64 } }
require = "rows * cols <= 2**25"

[[shapes]]
sizes = { rows = [0, 7], cols = 5 }

[tuning]
candidates = [{ BLOCK = 128 }]
cost_terms = ["cdiv(rows, BLOCK * target.sms)"]
keep = 2
same_for = "T"
"""


def load(tmp_path, text=RECIPE):
    (tmp_path / "k.toml").write_text(text)
    return load_recipe(tmp_path / "k.toml", Project(), SCHEDULES)


def test_draws_follow_the_ranges_and_the_seed(tmp_path):
    recipe = load(tmp_path)
    shapes = draw_shapes(recipe, 2000, seed=1)
    assert draw_shapes(recipe, 10, seed=1) == shapes[:10] != draw_shapes(recipe, 10, seed=2)
    wide = [shape for shape in shapes if shape["cols"] != 5]
    assert 1400 < len(wide) < 1600
    assert {shape["cols"] for shape in wide} == set(range(128, 1000, 64))
    assert all(1 <= shape["rows"] <= 2**25 / shape["cols"] for shape in wide)
    assert 0.45 < sum(shape["rows"] <= 2**8 for shape in wide) / len(wide) < 0.55
    even = draw_shapes(recipe, 50, 0, "wide", accepts=lambda shape: shape["rows"] % 2 == 0)
    assert all(shape["cols"] != 5 and shape["rows"] % 2 == 0 for shape in even)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("min = 100, max = 1000", "min = 100, max = 120", "no multiple of 64"),
        ("min = 1,", "min = 0,", "at least 1"),
        ("step = 64", "step = 0", "at least 1"),
        (", cols = 5", "", "give the dimension `cols` no value"),
        ("cols = 5", "cols = []", "at least one value"),
        ("cols = 5", "cols = 5.5", "whole number"),
        ("cols = 5", "col = 5", "did you mean `cols`"),
        ("weight = 3", "weight = nan", "above zero"),
        ("rows * cols <=", "BLOCK <=", "unknown name `BLOCK`"),
        ("<= 2**25", "< 0", "none of 10000 shapes"),
        ("BLOCK = 128 }", "BLOCK = 32 }", "`BLOCK` does not list 32"),
        ("cdiv(rows,", "cdiv(row,", "unknown name `row`"),
        ("keep = 2", "keep = 0", "at least 1"),
        ('same_for = "T"', 'same_for = "BLOCK"', "unknown same_for `BLOCK`"),
    ],
)
def test_a_bad_range_is_refused_at_its_line(tmp_path, old, new, said):
    with pytest.raises(KbuildError, match=r"k\.toml:\d+") as error:
        draw_shapes(load(tmp_path, RECIPE.replace(old, new)), 5, 0)
    assert said in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "rows=1 cols=2\n\n# a comment\ncols=4, rows=3  # another\n",
        "1 2\n3\t4",
        '\ufeff"cols","rows"\r\n2,1\r\n4,3\r\n',
        "k: rows=1 cols=2\nother: n=5\nk: rows=3 cols=2**2\n",
    ],
)
def test_a_file_of_shapes_is_read_in_every_form(tmp_path, text):
    path = Path(tmp_path, "shapes.txt")
    path.write_bytes(text.encode())
    assert read_shape_file(load(tmp_path), path) == [{"rows": 1, "cols": 2}, {"rows": 3, "cols": 4}]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("1 2\n3", "shapes.txt:2:1: error: this line has 1 values"),
        ("rows=1 col=2", "shapes.txt:1:8: error: a shape of `k` has no `col`"),
        ("rows=1", "gives the dimension `cols` no value"),
        ("1 -2", "must be a whole number"),
        ("other: n=1", "has no shapes for `k`"),
    ],
)
def test_a_bad_file_of_shapes_is_refused(tmp_path, text, said):
    (tmp_path / "shapes.txt").write_text(text)
    with pytest.raises(KbuildError) as error:
        read_shape_file(load(tmp_path), tmp_path / "shapes.txt")
    assert said in str(error.value)
