"""`kbuild init`, and files as people keep them. No test edits a `.cu` to suit kbuild."""

import re
import shutil
from pathlib import Path

import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from tunable import STRUCTS, STRUCTS_RECIPE

from kbuild.deliver.adopt.draft import RecipeDraft
from kbuild.deliver.adopt.source_index import SourceIndex
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

ADOPTED = ROOT / "tests/deliver/adopted"
SMALL = ("[1024, 4096]", "[64, 320]"), ("[64, 256]", "[3, 70]")
# For each draft: its file, its reference, and whatever else its author must settle.
SETTLED = {
    "smooth": ("filters.cu", {"out": "gain * np.convolve(np.pad(in_, RADIUS), taps[::-1], 'valid') + bias"}, [("BLOCK = [128]", "BLOCK = [128, 32]")]),
    "twice": ("filters.cu", {"y": "2 * x"}, []),
    "total": ("sums.cu", {"sum": "x.sum()"}, [("zero T[n]", "zero T[1]")]),
    "row_sums": ("sums.cu", {"y": "x.sum(1)"}, [("out f32[rows, cols]", "out f32[rows]")]),
    "shift": ("mixed.cu", {"target_": "steps0 + 2 * steps1 + 4 * more_x + 8 * more_y - source"}, [("steps1 = 1", "steps1 = -70"), ("more_y = 1", "more_y = 300")]),
    "ops_scale": ("mixed.cu", {"x": "x * factor"}, []),
    "ops_scale_2": ("mixed.cu", {"x": "x * factor"}, []),
}  # fmt: skip


@pytest.fixture
def files(box):
    shutil.copytree(ADOPTED, Path(), dirs_exist_ok=True)


def settle(box, name):
    file, reference, edits = SETTLED[name]
    assert box.run("init", file, "--kernel", name).code == 0
    for old, new in edits:
        box.edit(f"{name}.toml", old, new)
    ((output, code),) = reference.items()
    text = Path(f"{name}.toml").read_text()
    for old, new in (*SMALL, (f'# reference = {{ {output} = "..." }}', f'reference = {{ {output} = "{code}" }}')):  # fmt: skip
        text = text.replace(old, new)
    Path(f"{name}.toml").write_text(text)


@pytest.mark.parametrize("name", SETTLED)
def test_a_draft_passes_once_it_is_settled(box, files, device, name):
    settle(box, name)
    outcome = box.json("verify", name, "--all-params", "--device", device)
    assert (outcome.code, outcome.err) == (0, "")
    if name == "twice":  # its `assert` became a `require`, which the added sizes keep to
        assert len(outcome.results) > 2 and all(r["case"]["n"] % 64 == 0 for r in outcome.results)


def test_a_draft_compiles_and_is_no_pass_without_a_reference(box, files):
    outcome = box.json("init", "filters.cu")
    assert [(r["kernel"], r["status"]) for r in outcome.results] == [("smooth", "written"), ("twice", "written")]  # fmt: skip
    text = Path("smooth.toml").read_text()
    assert 'grid = "(n + BLOCK - 1) // BLOCK"' in text and "REPEATS" not in text
    assert "params = { BLOCK = [128], RADIUS = [2] }" in text and "# TODO" in text
    outcome = box.json("verify", "smooth", "--device", "cpu")
    assert (outcome.code, set(outcome.statuses)) == (
        3,
        {"not_run"},
    ) and "no reference" in outcome.err


def test_init_starts_a_project_that_passes_and_replaces_nothing(box, files):
    assert box.run("init").code == 0 and box.run("verify", "--device", "cpu").code == 0
    assert box.run("init").code == 2
    box.write("recipes/twice.toml", "mine")
    assert box.json("init", "filters.cu").statuses == ["written", "kept"]
    assert Path("recipes/twice.toml").read_text() == "mine"
    assert 'source = "../filters.cu"' in Path("recipes/smooth.toml").read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["helpers.cuh"], "helpers.cuh defines no __global__ function"),
        (["nothing.cu"], "cannot read nothing.cu"),
        (["filters.cu", "--kernel", "smoth"], "did you mean `smooth`?"),
    ],
)
def test_init_refuses_clearly(box, files, arguments, said):
    outcome = box.run("init", *arguments)
    assert outcome.code == 2 and said in outcome.err and not Path("kbuild.toml").exists()


@settings(max_examples=60)
@given(st.sampled_from(sorted(ADOPTED.glob("*.cu"))), st.data())
def test_a_file_with_a_piece_missing_still_gives_a_draft(tmp_path_factory, file, data):
    words = re.split(r"(\W)", file.read_text())
    start = data.draw(st.integers(0, len(words)))
    path = tmp_path_factory.getbasetemp() / "cut.cu"
    path.write_text("".join(words[:start] + words[start + data.draw(st.integers(0, 12)) :]))
    index = SourceIndex(path)
    drafts = [RecipeDraft(index, kernel).text("cut.cu", False) for kernel in index.kernels]
    assert all("[launch]" in text for text in drafts)


def test_names_that_a_recipe_reserves_are_changed(box):
    box.write(
        "k.cu", "__global__ void k(const float* in, float* lambda, int stream, float, int f32) {}"
    )
    box.run("init", "k.cu")
    names = [arg.name for arg in load_recipe(Path("k.toml"), Project(), SCHEDULES).args]
    assert names == ["in_", "lambda_", "stream_", "arg", "f32_"]


@pytest.mark.own_cache
def test_an_overload_is_chosen_by_the_arguments_where_they_tell(box, files):
    recipe = """
        source = "mixed.cu"
        args = ["x: inout T[n]", "factor: T"]
        variants = { T = ["f16", "bf16", "f32"] }
        launch = { call = "ops::scale(x, factor, n)", grid = 1, block = 32 }
    """
    box.write("k.toml", recipe)
    outcome = box.json("compile", "k.toml")
    assert outcome.statuses == ["built", "built", "failed"]
    assert ["6__half" in r["kernels"][0]["symbol"] for r in outcome.results[:2]] == [True, False]
    assert "`ops::scale` is ambiguous" in outcome.err and "`overload`" in outcome.err


def test_structs_and_constants_work_in_a_template_too(box, device):
    box.kernel(STRUCTS, STRUCTS_RECIPE)
    assert box.run("verify", "k.toml", "--no-edges", "--device", device).code == 0
    planned = box.json("plan", "k.toml").only
    assert (planned["structs"], planned["symbols"]) == ({"p": {"n": 5, "x": "x"}}, {"w": "v", "bias": 2.5})  # fmt: skip


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('n = "n", x', 'count = "n", x', "k.toml:3:28: error: cannot set the member `count`"),
        ('n = "n", x = "x"', 'n = "x", x = "n"', "`x` is f32[n], but the member `n` is `int`"),
        ("{ w = ", "{ u = ", "cannot set the variable `u`"),
        ('"v: f32[m]"', '"v: f64[m]"', "`v` is f64[m], but the variable `w` holds `f32`"),
        ('w = "v"', 'w = "y"', "only an input can be copied to `w`"),
        ("m = 2", "m = 5", "`v` is f32[5], and `w` holds only 16 bytes"),
        ("k(p, y)", "k(n, y)", "give its members in `structs`"),
        ('n = "n", x', '"n);" = "n", x', "`n);` is not a member's name"),
        ("grid = 1", 'grid = "p"', "`p` is a struct, and a number is needed here"),
    ],
)
def test_what_does_not_fit_a_struct_or_a_variable_is_refused(box, old, new, said):
    box.kernel(STRUCTS, STRUCTS_RECIPE.replace(old, new))
    outcome = box.run("verify", "k.toml", "--device", "cpu")
    assert outcome.code == 2 and said in outcome.err
