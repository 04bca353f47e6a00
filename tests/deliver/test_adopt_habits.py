"""`kbuild init` on the habits of real extensions: counters, lengths, pitches and host checks."""

import shutil
from pathlib import Path

import pytest
import tomli
from conftest import ROOT

from kbuild.deliver.adopt import search
from kbuild.deliver.adopt.build_files import read_build_files
from kbuild.deliver.adopt.building import _remedies
from kbuild.deliver.adopt.fitting import fit_from_above
from kbuild.deliver.adopt.reading import read_drafts
from kbuild.deliver.adopt.repository import Repository
from kbuild.deliver.adopt.runner import _with_fewer_blocks
from kbuild.deliver.adopt.sampling import Sampler

# For each kernel: its buffers, and some other keys of its draft.
EXPECTED = {
    "tally": (["x_ptr: f32[n]", "labels: i32[n]", "sums: out zero f32[num_classes]", "count: out zero i32[1]", "order: out i32[n]"], {}),
    "pool": (["x: f32[batch, steps, D]", "lengths: i32[batch]", "y: out f32[batch]"], {"data": {"lengths": "rng.integers(max(steps + 1, 1), size=shape)"}}),
    "choose": (["x: f32[n]", "fallback: f32[n, 2]", "y: out f32[n]"], {"let": {"count": "n"}}),
    "histogram": (["bins: i8[n]", "x: f32[n]", "sums: out zero f32[rows, count]"], {}),
    "pack": (["words: out u32[n * (n + bits) // 2]"], {}),
    "taps": (["x: f32[rows, cols]", "weights: f32[2 * radius + 1, 2 * radius + 1]", "y: out f32[rows]"], {"let": {"step": "cols * sizeof(f32)"}, "require": None}),
    "advance": (
        ["at: inout i32[n]", "table: f32[at_range]", "sums: inout f32[n]", "best: inout f32[n]", "log: out u8[n, 8]"],
        {"data": {"at": "rng.integers(max(at_range, 1), size=shape)", "best": "np.full(shape, -1)"}},
    ),
}  # fmt: skip


def init(box, kernel):
    shutil.copy(ROOT / "tests/deliver/adopted/habits.cu", "habits.cu")
    result = box.json("init", "habits.cu", "--kernel", kernel).only
    return result, tomli.loads(Path(result["path"]).read_text())


def read(box, source):
    """Return the first draft of a source's one kernel, from its text alone."""
    box.write("k.cu", source)
    repository = Repository()
    index = repository.index(Path("k.cu").absolute())
    return next(read_drafts(repository, index, index.kernels[0]))


@pytest.mark.parametrize("kernel", EXPECTED)
def test_a_draft_lacks_only_a_reference(box, kernel):
    result, recipe = init(box, kernel)
    buffers, others = EXPECTED[kernel]
    assert (result["trial"], result["guesses"]) == ("ran", [])
    assert [each for each in recipe["args"] if "[" in each] == buffers
    assert {key: recipe.get(key) for key in others} == others


def test_only_an_integer_that_is_meant_for_addresses_takes_a_buffer(box):
    box.write("k.cu", "__global__ void k(unsigned long y) {}")
    box.write("k.toml", 'source = "k.cu"\nargs = ["y: out f32[1]"]\nlaunch = { call = "k(y)", grid = 1, block = 1 }')  # fmt: skip
    assert "check the order of the arguments" in box.run("compile", "k.toml").err


def test_the_search_ends_after_a_count_of_instructions(box, monkeypatch):
    monkeypatch.setattr(search, "_MOST_INSTRUCTIONS", 1)
    result, recipe = init(box, "taps")
    assert result["guesses"] and "let" not in recipe


def test_checks_in_helpers_and_in_other_forms_are_required(box):
    source = """
        __global__ void k(float* y, int m, int n) {}
        void check(int m, int n) { if (m <= 0 || m % n != 0) throw 1; if (!(n % 4 == 0)) std::abort(); }
        void maybe(int n) { TORCH_CHECK(n > 99); }
        void f(float* y, int m, int n) { check(m, n); if (m > 9) maybe(n); TORCH_CHECK_LE(n, 64); k<<<m, n>>>(y, m, n); }
    """
    assert read(box, source).require == ["m % n == 0", "n % 4 == 0", "n <= 64"]


def test_shapes_follow_permute_and_a_comparison_of_sizes(box):
    source = """
        __global__ void k(float* y, float* z, int m, int n, __half floor) {}
        void f(Tensor x, Tensor z) {
            TORCH_CHECK(z.sizes() == x.sizes());
            auto y = x.permute({1, 0}).contiguous();
            k<<<1, 1>>>(y.data_ptr<float>(), z.data_ptr<float>(), x.size(0), x.size(1), -INFINITY);
        }
    """
    draft = read(box, source)
    assert [each.host_sizes for each in draft.buffers] == [["n", "m"], ["m", "n"]]
    assert draft.argument("floor").default == -65504


def test_template_arguments_come_from_tables_defaults_and_subscripts(box):
    source = """
        template <class I, int TILE, bool TRACE = false> __global__ void k(float* y, I* rows) { y[rows[0]] = 1; }
        template <class I> void f(float* y, I* rows, int n) {
            constexpr int tiles[2][2] = {{8, 32}, {16, 64}};
            k<I, tiles[1][0]><<<1, tiles[n > 4 ? 1 : 0][1]>>>(y, rows);
            k<I, 4, true><<<1, 1>>>(y, rows);
        }
    """
    draft = read(box, source)
    assert (draft.variants, draft.params) == (
        {"I": ["i64"], "TRACE": [False, True]},
        {"TILE": [16]},
    )
    assert [Sampler(draft).size(draft.launch["block"], {"n": n}) for n in (4, 5)] == [32, 64]


def test_a_helper_with_countless_paths_is_given_up(box):
    tests = "".join(f"if (n == {i}) {{ if (n > m) return {i}; }}" for i in range(60))
    source = f"__global__ void k() {{}}\nint pick(int m, int n) {{ {tests} return 1; }}\n"
    draft = read(box, source + "void f(int m, int n) { int blocks = pick(m, n); k<<<blocks, 32>>>(); }")  # fmt: skip
    assert draft.launch["block"] == ["32"]


def test_a_macro_s_product_before_a_minus_is_not_a_cast(box):
    source = "#define A 8\n#define B 4\n#define TILE (A * (B * 2))\n__global__ void k(int n) {}\n"
    draft = read(box, source + "void f(int n) { k<<<(n + TILE - 1) / TILE, 1>>>(n); }")
    assert [Sampler(draft).size(draft.launch["grid"], {"n": n}) for n in (1, 64, 65)] == [1, 1, 2]


def test_a_size_at_its_limit_is_varied_downwards(box):
    draft = read(box, "__global__ void k(int n) {}\nvoid f(int n) { assert(n <= 4); k<<<n, 1>>>(n); }")  # fmt: skip
    assert {2, 3} <= {each["n"] for each in Sampler(draft).around({"n": 4})}


def test_a_stencil_may_leave_out_a_few_rows_but_not_a_share_of_them():
    rows, cols = (9, 10, 300, 9), (7, 7, 7, 70)
    values = {"rows": rows, "cols": cols}
    fit, is_tight = fit_from_above(tuple((r - 2) * c - 2 for r, c in zip(rows, cols, strict=True)), values)  # fmt: skip
    assert (sorted(fit.sizes()), is_tight) == (["cols", "rows"], True)
    assert not fit_from_above(tuple(r * 2 // 3 * c for r, c in zip(rows, cols, strict=True)), values)[1]  # fmt: skip


def test_only_a_grid_that_fills_the_gpu_is_cut_for_measuring():
    assert _with_fewer_blocks("256 * target.sms") == "min(256 * target.sms, 132)"
    assert _with_fewer_blocks("min(n, target.sms)") == "min(n, target.sms)"


def test_errors_call_for_an_overload_and_for_standard_headers(box):
    draft = read(box, "template <class T> __global__ void k(T* y, int n) {}")
    assert next(_remedies(draft, "error: cannot resolve `k<float>`")).overload == "T*, int"
    assert next(_remedies(draft, 'error: namespace "std" has no member "map"')).headers == ["map"]


def test_a_define_that_is_commented_out_is_not_in_a_missing_header(box):
    draft = read(box, '#include "lost.h"\n// #define WIDE\n__global__ void k() {}')
    assert "commented out" in draft.macros.why_no_header_defines("WIDE", ["lost.h"])
    assert not draft.macros.why_no_header_defines("OTHER", ["lost.h"])


def test_cmake_s_loops_give_their_first_values_and_no_cpu_build_is_taken(box):
    cmake = """
        macro(add_kernels TYPE ORDER)
          target_compile_definitions(host PRIVATE DEVICE=cpu CPU_ONLY)
          target_compile_definitions(kernels PRIVATE REAL=${TYPE} ORDER=${ORDER} DEVICE=cuda)
        endmacro()
        set(TYPES float double)
        foreach(TYPE IN LISTS TYPES)
          foreach(ORDER 2 4)
            add_kernels(${TYPE} ${ORDER})
          endforeach()
        endforeach()
    """
    box.write("CMakeLists.txt", cmake)
    assert read_build_files([Path()]).macros == {"REAL": "float", "ORDER": "2", "DEVICE": "cuda"}
