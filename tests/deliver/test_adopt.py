"""`kbuild init`, and files as people keep them. No test edits a `.cu` to suit kbuild."""

import re
import shutil
from pathlib import Path

import pytest
import tomli
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from tunable import STRUCTS, STRUCTS_RECIPE

from kbuild.deliver.adopt.reading import read_drafts
from kbuild.deliver.adopt.recipe_text import recipe_text
from kbuild.deliver.adopt.repository import Repository
from kbuild.deliver.adopt.sizing import guess_the_rest
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

ADOPTED = ROOT / "tests/deliver/adopted"
# For each draft: its file, and its reference.
SETTLED = {
    "smooth": ("filters.cu", {"out": "gain * np.convolve(np.pad(in_, RADIUS), taps[::-1], 'valid') + bias"}),
    "twice": ("filters.cu", {"y": "2 * x"}),
    "total": ("sums.cu", {"sum": "x.sum()"}),
    "row_sums": ("sums.cu", {"y": "x.sum(1)"}),
    "shift": ("mixed.cu", {"target_": "steps0 + 2 * steps1 + 4 * more_x + 8 * more_y + (-1) ** is_negated * source"}),
    "ops_scale_2": ("mixed.cu", {"x": "x * factor"}),
}  # fmt: skip


@pytest.fixture
def files(box):
    shutil.copytree(ADOPTED, Path(), dirs_exist_ok=True)


def drafted(name):
    return tomli.loads(Path(f"{name}.toml").read_text())


@pytest.mark.parametrize("name", SETTLED)
def test_a_draft_passes_once_it_has_a_reference(box, files, device, name):
    file, reference = SETTLED[name]
    assert box.json("init", file, "--kernel", name).only["trial"] == "ran"
    ((output, code),) = reference.items()
    box.edit(f"{name}.toml", f'# reference = {{ {output} = "..." }}', f'reference = {{ {output} = "{code}" }}')  # fmt: skip
    outcome = box.json("verify", name, "--no-edges", "--device", device)
    assert (outcome.code, outcome.err) == (0, "")


def test_templates_macros_and_bounds_are_read(box, files):
    outcome = box.json("init", "forms.cu", "--no-try")
    assert [r["kernel"] for r in outcome.results] == ["copy", "wide", "fill", "bounded", "named", "made_float"]  # fmt: skip
    assert {r["trial"] for r in outcome.results} == {"not_tried"}
    assert drafted("copy")["variants"] == {"T": ["f32", "i32"]}
    assert "require" not in drafted("fill") and drafted("fill")["launch"]["block"] == "n"


def test_the_ptx_and_runs_give_roles_and_sizes(box, files):
    wanted = ["wide", "gather", "spmv", "strided", "tiled", "scale_planes", "racy"]
    outcome = box.json("init", ".", *(word for name in wanted for word in ("--kernel", name)))
    results = {r["kernel"]: r for r in outcome.results}
    assert drafted("wide")["args"] == ["x: f32[1024]", "y: out f32[1024]"]
    assert results["wide"]["guesses"] == [f"the launch's `{key}` is a guess" for key in ("block", "grid")]  # fmt: skip
    for name in wanted[1:-1]:
        assert (results[name]["trial"], results[name]["guesses"]) == ("ran", []), name
    assert drafted("gather")["args"][:3] == ["table: f32[ids_range, cols]", "ids: i32[rows]", "y: out f32[rows, cols]"]  # fmt: skip
    assert drafted("spmv")["args"][:3] == ["starts: i32[rows + 1]", "columns: i32[starts_range]", "x: f32[columns_range]"]  # fmt: skip
    assert drafted("spmv")["data"]["starts"] == "np.linspace(0, starts_range, shape[-1])"
    assert drafted("strided")["let"] == {"ldx": "cols"}
    assert sorted(drafted("tiled")["require"]) == ["m % 8 == 0", "n % 4 == 0"]
    assert drafted("scale_planes")["args"][:2] == ["x: inout f32[batch, height, width]", "scales: f32[batch]"]  # fmt: skip
    assert "that is a bug" in results["tiled"]["notes"][0]
    assert results["racy"]["trial"] == "fault" and "race" in results["racy"]["problem"]
    assert "TODO: it faults" in Path("racy.toml").read_text()


def test_runs_give_accessors_windows_data_shared_memory_and_a_launch(box, files):
    for result in box.json("init", "observed.cu").results:
        assert (result["trial"], result["guesses"]) == ("ran", []), result
    scatter, corner, means = map(drafted, ("scatter_rows", "corner", "row_means"))
    assert scatter["args"][2] == "y: inout f32[y_size0, y_size1]"
    assert (scatter["let"], scatter["require"]) == ({"y_size1": "x_size1"}, ["y_size0 >= x_size0"])
    assert scatter["data"] == {"ids": "rng.choice(y_size0, shape, replace=False)"}
    assert scatter["structs"]["y_struct"] == {"data_": "y", "sizes_": ["y_size0", "y_size1"], "strides_": ["y_size1", 1]}  # fmt: skip
    assert (corner["args"][0], corner["require"]) == ("x: f32[batch, side, side]", ["cut <= side"])
    assert means["args"][:2] == ["x: f32[rows, cols]", "y: out f32[rows]"]
    assert (means["launch"]["grid"], means["launch"]["smem"]) == ("cdiv(rows, threads_x)", 1024)


def test_flags_helpers_early_returns_and_every_caller_s_type_are_read(box):
    box.write("setup.py", "CUDAExtension(extra_compile_args=['-DTILE=64', '-DOTHER'])")
    box.write("grid.c", "dim3 grid_for(int n) { int x = (n - 1) / 64 + 1; if (x > 999) x = lost(); return dim3(x); }")  # fmt: skip
    source = """
        template <class T, class U> __global__ void k(T* y, U* z, int n) { y[TILE] = z[n]; }
        template <class T> void f(T* y, int n) { if (n % 4) return; k<T, T><<<grid_for(n), TILE>>>(y, y, n); }
        void g(float* y, int n) { f(y, n); }
        void h(int* y, int n) { f(y, n); }
        template void f<double>(double*, int);
    """
    box.write("k.cu", source)
    assert box.run("init", "k.cu", "--no-try").code == 0
    recipe = drafted("k")
    assert (recipe["flags"], recipe["variants"]) == (["-DTILE=64"], {"T": ["f32", "i32", "f64"]})
    assert recipe["launch"] == {"call": "k<T, T>(y, z, n)", "grid": "cdiv(n, 64)", "block": 64}
    assert recipe["require"] == ["cdiv(n, 64) <= 999", "not n % 4"]


def test_a_launch_is_followed_through_files_helpers_and_macros(box, files):
    Path("extension/setup.py").touch()
    assert box.run("init", "extension/src/pool.cu", "--no-try").code == 0
    recipe = drafted("pool")
    assert recipe["include"] == ["extension/include"]
    assert recipe["variants"] == {"scalar_t": ["f32", "f64", "f16"], "IS_MEAN": [True, False]}
    assert recipe["let"] == {"half_width": "width // 2"} and recipe["require"] == ["width % 2 == 0"]
    assert "y: out zero scalar_t[x_size0, width // 2]" in recipe["args"]
    assert recipe["launch"] == {
        "call": "pool<scalar_t, IS_MEAN>(x, y, width, half_width)",
        "grid": ["cdiv(width // 2, max(32, next_pow2(min(width // 2, 256))))", "x_size0"],
        "block": "max(32, next_pow2(min(width // 2, 256)))",
        "smem": "sizeof(scalar_t) * 8",
    }


def test_an_allocation_of_a_template_s_type_has_as_many_elements_in_every_variant(box):
    kernel = "template <class T> __global__ void k(T* y, int n) { y[threadIdx.x] = n; }"
    host = "template <class T> void f(int n) { T* y; cudaMalloc(&y, n * 3 * sizeof(T)); k<T><<<1, 3 * n>>>(y, n); }"
    box.write(
        "k.cu",
        f"{kernel}\n{host}\nvoid g(Tensor x, int n) {{ AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), 0, [&] {{ f<scalar_t>(n); }}); }}",
    )
    assert box.run("init", "k.cu", "--no-try").code == 0
    assert drafted("k")["variants"] == {"T": ["f32", "f64"]}
    assert "sizeof" not in drafted("k")["args"][0] and "3" in drafted("k")["args"][0]


def test_a_kernel_that_does_not_build_still_gets_a_draft(box):
    box.write("k.cu", "__global__ void k(const float* x, float* y, int n) { y[0] = missing(x); }")
    result = box.json("init", "k.cu").only
    assert result["trial"] == "not_built" and "missing" in result["problem"]
    assert drafted("k")["args"] == ["x: f32[n]", "y: inout f32[n]", "n: i32"]
    assert "`y`: its size is a guess" in result["guesses"]


def test_a_macro_that_only_the_build_defines_is_tried_or_guessed(box):
    source = "#ifdef GPU\nconst int rows = 2;\n#endif\n__global__ void k(float* y) { y[rows * COLS] = 1; }"
    box.write("k.cu", source + "\nvoid f(float* y) { k<<<1, 1>>>(y); }")
    result = box.json("init", "k.cu").only
    assert result["guesses"] == ["no file defines `COLS`, so `params` has a guess"]
    recipe = drafted("k")
    assert (result["trial"], recipe["flags"], recipe["params"]["COLS"]) == ("ran", ["-DGPU"], [4])


def test_a_folder_survives_an_unreadable_file_and_a_term_that_keeps_doubling(box):
    Path("junk.cu").write_bytes(b"\xff\x80 __global__")
    steps = "n = n + n * n;" * 60 + "if (m > 1) m += 1;" * 60
    box.write("k.cu", f"__global__ void k() {{}} void f(int n, int m) {{ {steps} k<<<n, m>>>(); }}")
    outcome = box.json("init", ".", "--no-try")
    assert outcome.only["guesses"] and "junk.cu is left out" in outcome.err


def test_long_chains_of_variables_still_give_a_draft(box):
    chain = "".join(f"int a{i + 1} = a{i};" for i in range(1100))
    box.write("k.cu", f"__global__ void k(int a0) {{ {chain} }} void f(int a0) {{ {chain} k<<<a1100, 1>>>(a0); }}")  # fmt: skip
    assert "the launch's `grid` is a guess" in box.json("init", "k.cu", "--no-try").only["guesses"]


def test_init_starts_a_project_that_passes_and_replaces_nothing(box, files):
    assert box.run("init").code == 0 and box.run("verify", "--device", "cpu").code == 0
    assert box.run("init").code == 2
    box.write("recipes/twice.toml", "mine")
    assert box.json("init", "filters.cu", "--no-try").statuses == ["written", "kept"]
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


@settings(max_examples=60, deadline=None)
@given(st.sampled_from(sorted(ADOPTED.rglob("*.cu"))), st.data())
def test_a_file_with_a_piece_missing_still_gives_a_draft(tmp_path_factory, file, data):
    words = re.split(r"(\W)", file.read_text())
    start = data.draw(st.integers(0, len(words)))
    path = tmp_path_factory.mktemp("cut") / "cut.cu"
    path.write_text("".join(words[:start] + words[start + data.draw(st.integers(0, 12)) :]))
    repository = Repository()
    index = repository.index(path)
    for kernel in index.kernels:
        for draft in read_drafts(repository, index, kernel):
            guess_the_rest(draft)
            assert "call" in tomli.loads(recipe_text(draft, path.parent))["launch"]


def test_names_that_a_recipe_reserves_are_changed(box):
    box.write(
        "k.cu", "__global__ void k(const float* in, float* lambda, int stream, float, int f32) {}"
    )
    box.run("init", "k.cu", "--no-try")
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
