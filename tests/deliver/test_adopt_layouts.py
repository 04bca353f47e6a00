"""`kbuild init` on crops, arrays of sizes, and sizes that a first look at the runs gets wrong."""

import shutil
from pathlib import Path

import pytest
from conftest import ROOT
from test_adopt_fallbacks import draft
from test_adopt_habits import read

from kbuild.deliver.adopt import trial
from kbuild.deliver.adopt.building import _remedies
from kbuild.deliver.adopt.cases import _with_repaired_cases
from kbuild.deliver.adopt.sampling import Sampler

# For each kernel: its buffers, and some other keys of its draft.
EXPECTED = {
    "crop": (["x: f32[planes, height, width]", "y: out f32[planes, rows, cols]"], {"require": ["cols + left <= width", "rows + top <= height"]}),
    "pack": (["x: f32[rows, cols]", "y: out f32[rows, cols]"], {"arrays": {"shape_": ["size0", "size1"], "strides": ["size1", 1]}}),
    "partial_sums": (["x: f32[n]", "sums: out f32[cdiv(n, 8192)]"], {}),
    "count_digits": (["digits: u8[n]", "counts: out i32[10]"], {"data": {"digits": "rng.integers(10, size=shape)"}}),
    "weigh": (["x: f32[n]", "weights: f32[n]", "y: out f32[n]"], {}),
    "clear": (["values: out f32[length]"], {}),
    "sum_row": (["x: f32[rows, cols]", "y: out f32[rows]"], {"let": None}),
}  # fmt: skip


@pytest.mark.parametrize("kernel", EXPECTED)
def test_a_draft_lacks_only_a_reference(box, kernel):
    shutil.copy(ROOT / "tests/deliver/adopted/layouts.cu", "layouts.cu")
    result, recipe = draft(box, "layouts.cu", "--kernel", kernel)
    buffers, others = EXPECTED[kernel]
    assert (result["trial"], result["guesses"]) == ("ran", [])
    assert [each for each in recipe["args"] if "[" in each] == buffers
    assert {key: recipe.get(key) for key in others} == others


def test_accessors_give_a_template_their_types(box):
    source = """
        template <class A, class T> __global__ void k(A x, at::PackedTensorAccessor32<T, 1> y) {}
        void f(Tensor x, Tensor y) {
            auto rows = x.packed_accessor64<int8_t, 2, torch::RestrictPtrTraits>();
            k<<<1, 1>>>(rows, y.packed_accessor32<double, 1>());
        }
    """
    found = read(box, source)
    assert found.callee == "k<at::PackedTensorAccessor64<int8_t, 2, at::RestrictPtrTraits>, T>"
    assert found.variants == {"T": ["f64"]}
    assert [(each.dtype, len(each.sizes)) for each in found.buffers] == [("i8", 2), ("T", 1)]


def test_a_kernel_s_own_question_to_an_accessor_bounds_a_guessed_grid(box):
    source = """
        __global__ void k(at::PackedTensorAccessor32<float, 2> x) {
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < x.size(1)) x[0][i] = 0;
        }
    """
    assert read(box, source).launch["grid"] == ["cdiv(x_size1, threads_x)"]


def test_a_complex_tensor_has_two_numbers_for_each_element(box):
    source = """
        __global__ void k(cuFloatComplex* y, cufftComplex* z, int n) {}
        void f(int n) {
            auto y = torch::zeros({n}), z = torch::zeros({n, 2});
            k<<<1, 1>>>((cuFloatComplex*)y.data_ptr(), (cufftComplex*)z.data_ptr(), n);
        }
    """
    buffers = read(box, source).buffers
    assert [(each.dtype, each.host_sizes) for each in buffers] == [("f32", ["n", "2"])] * 2


def test_the_start_of_a_workspace_does_not_get_the_size_of_the_whole(box):
    source = """
        __global__ void k(float* a, float* b, float* c, int n) {}
        void f(int n) {
            float *work, *c;
            cudaMalloc(&work, 3 * n * sizeof(float));
            cudaMalloc(&c, n * sizeof(float));
            k<<<1, 1>>>(work, work + n, c, n);
        }
    """
    assert [each.host_sizes for each in read(box, source).buffers] == [[], [], ["n"]]


def test_a_launch_in_a_lambda_gets_the_arguments_of_its_first_call(box):
    source = """
        template <class T, int N, class U> __global__ void k(T* y, int n) {}
        template <int kind> void f(double* y, int n) {
            auto launch = [&](auto value, auto width, int blocks) {
                using T = decltype(value);
                k<T, decltype(width)::value, Of<kind>><<<blocks, 1>>>(y, n);
            };
            int blocks = n + 3;
            if (n > 4) launch(double{}, std::integral_constant<int, 8>{}, blocks);
        }
    """
    found = read(box, source)
    assert (found.variants, found.params) == ({"T": ["f64"], "U": ["f32"]}, {"N": [8]})
    assert (found.launch["grid"], found.require) == (["n + 3"], ["n > 4"])


def test_a_search_for_a_divisor_becomes_a_condition(box):
    source = "__global__ void k(int n) {}\nvoid f(int n) { int w = 4; while (n % w != 0) w--; k<<<n / w, w>>>(n); }"  # fmt: skip
    found = read(box, source)
    assert (found.launch["block"], found.require) == (["4"], ["n % 4 == 0"])


def test_a_condition_that_pins_a_size_to_one_is_a_guess(box):
    found = read(box, "__global__ void k(int m, int n) {}\nvoid f(int m, int n) { k<<<m, n>>>(m, n); }")  # fmt: skip
    found.cases, found.require = [{"m": 5, "n": 5}], ["m >= m * n"]
    (narrowed,) = _with_repaired_cases(found)
    assert narrowed.guesses == ["`require` leaves `n` at 1, so the cases test little"]


def test_headers_are_found_deep_in_a_repository_and_after_a_comment(box):
    box.write("pyproject.toml", "")
    box.write("lib/core/public/api/deep/threads.cuh", "constexpr int kThreads = 96;")
    source = '/*\n#include <old.h> */\n#include "deep/threads.cuh"\n__global__ void k() {}\n'
    found = read(box, source + "void f() { k<<<1, kThreads>>>(); } /* the end */")
    assert found.include == [Path("lib/core/public/api").absolute()]
    assert Sampler(found).size(found.launch["block"], {}) == 96


def test_a_test_for_a_header_does_not_end_the_file(box):
    source = "#if __has_include(<lost.h>)\n#endif\n#define K k\n__global__ void K() {}"
    assert read(box, f"int before;\n{source}").callee == "k"


def test_the_last_launch_is_tried_if_no_size_leads_to_the_first(box):
    source = """
        template <int STEP> __global__ void k(float* y, int n) { y[blockIdx.x] = STEP; }
        template <int STEP> void f(float* y, int n) {
            if (n % STEP != 0) k<STEP + 1><<<n / STEP + 1, 1>>>(y, n);
            else k<STEP><<<n / STEP, 1>>>(y, n);
        }
        template void f<1>(float*, int);
    """
    box.write("k.cu", source)
    result, recipe = draft(box, "k.cu")
    assert (result["guesses"], recipe["params"]) == ([], {"STEP": [1]})


def test_the_file_that_defines_a_device_function_is_linked(box):
    box.write("one.cu", "__device__ float one() { return 1; }")
    box.write("k.cu", "__device__ float one();\n__global__ void k(float* y) { *y = one(); }")
    result, recipe = draft(box, "k.cu")
    assert (result["trial"], recipe["link"]) == ("ran", ["one.cu"])


def test_variants_of_a_file_that_is_slow_to_compile_are_left_out(box, monkeypatch):
    monkeypatch.setattr(trial, "_MOST_PTX", 1)
    box.write("k.cu", "template <bool B> __global__ void k(float* y) { *y = B; }")
    result, recipe = draft(box, "k.cu")
    assert recipe["variants"] == {"B": [False]}
    assert "B = true is left out: the file is slow to compile" in result["notes"]


def test_errors_call_for_other_template_arguments_and_for_headers(box):
    found = read(box, "template <class T, class U, bool B, int N> __global__ void k(T* x, U* y) {}")

    def remedies(error):
        return list(_remedies(found, f"error: {error}"))

    integral = remedies("expression must have integral type\n during instantiation of k")
    assert "k<int, int, B, N>" in [each.callee for each in integral]
    assert [True] in [each.variants["B"] for each in integral]
    assert remedies("`k` uses too much shared data")[0].params == {"N": [1]}
    assert remedies('expected a ")" (in /cuda/include/cuda.h:9)')[0].headers == ["cuda.h"]
    assert remedies("ScalarTypeToCPPTypeT is not a template")[0].headers == [
        "c10/core/ScalarType.h"
    ]
    assert remedies('identifier "concept" is undefined')[0].flags == ["-std=c++20"]
