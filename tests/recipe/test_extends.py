from pathlib import Path

import pytest

from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

pytestmark = pytest.mark.quick

BASE = """
    name = "base"
    source = "scale.cu.j2"
    args = ["x: f32[n]", "y: out f32[n]", "n: i32"]
    params = { BLOCK = [64, 128] }
    let = { FACTOR = 2, OFFSET = 1 }
    require = "n <= 1000"
    launch = { grid = "cdiv(n, BLOCK)", block = "BLOCK" }
    reference = "scale.py:scale"
    cases = [{ n = 100 }]
    """


@pytest.fixture
def base(box):
    box.write("common/base.toml", BASE)
    box.write("common/scale.py", "def scale(x, FACTOR, OFFSET): return x * FACTOR + OFFSET")
    box.write(
        "common/scale.cu.j2",
        """
        __global__ void scale(const float* x, float* y, int n) {
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < n) y[i] = x[i] * {{ FACTOR }} + {{ OFFSET }};
        }""",
    )
    box.write("k.toml", 'extends = "common/base.toml"\nlet.FACTOR = 3\nrequire = "n >= 10"')


def test_tables_merge_and_conditions_add_up(box, base):
    box.write("last.toml", 'extends = "k.toml"\nparams.BLOCK = 32\nlaunch.smem = 16')
    recipe = load_recipe(Path("last.toml"), Project(), SCHEDULES)
    assert (recipe.name, recipe.params) == ("last", {"BLOCK": (32,)})
    assert {name: let.text for name, let in recipe.lets.items()} == {"FACTOR": "3", "OFFSET": "1"}
    assert [each.test.text for each in recipe.require] == ["n <= 1000", "n >= 10"]
    assert (recipe.launches[0].smem.text, recipe.launches[0].block[0].text) == ("16", "BLOCK")


@pytest.mark.slow
def test_the_base_s_files_are_found_and_an_edit_of_them_counts(box, base):
    assert box.run("verify", "k.toml", "--device", "cpu").code == 0
    assert box.run("pack", "k.toml", "--format", "wheel").code == 0
    box.edit("common/base.toml", "OFFSET = 1", "OFFSET = 5")
    assert "* 3 + 5" in box.run("render", "k.toml").out
    assert box.run("pack", "k.toml", "--format", "wheel").code == 1


def test_an_error_points_into_the_file_that_has_it(box, base):
    box.edit("common/base.toml", "cdiv(n,", "cdiv(m,")
    assert "base.toml:7:25: error: unknown name `m`" in box.run("plan", "k.toml").err


def test_a_recipe_may_extend_the_shipped_one_of_its_own_name(box):
    box.write("saxpy.toml", 'extends = "saxpy.toml"\nparams.BLOCK = 96')
    assert load_recipe(Path("saxpy.toml"), Project(), SCHEDULES).params["BLOCK"] == (96,)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('extends = "../k.toml"', "base.toml:1:12: error: k.toml ends up extending itself"),
        ('extends = "gone.toml"', "base.toml:1:12: error: there is no file `gone.toml` to extend"),
        ('extends = "."', "there is no file `.` to extend"),
        ("extends = [1]", "`extends` needs a string here, not a list"),
        ("let = 3\nargs = 3", "`args` needs a string here"),
    ],
)
def test_a_bad_base_is_refused(box, base, line, said):
    box.write("common/base.toml", line)
    outcome = box.run("plan", "k.toml")
    assert (outcome.code, said in outcome.err) == (2, True), outcome.err


def test_narrower_params_leave_out_the_candidates_of_the_base_that_need_the_others(box):
    path = box.write("narrow.toml", 'extends = "sgemm.toml"\nparams.BM = [64]')
    candidates = load_recipe(path, Project(), SCHEDULES).tuning.candidates
    assert {candidate["BM"] for candidate in candidates} == {64}
