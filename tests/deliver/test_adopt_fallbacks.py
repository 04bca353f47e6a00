"""What `kbuild init` tries when a file alone does not say enough to build or to run its kernel."""

from pathlib import Path

import numpy as np
import pytest
import tomli

from kbuild.deliver.adopt.building import _remedies
from kbuild.deliver.adopt.cases import Outcome, are_alike
from kbuild.deliver.adopt.reading import read_drafts
from kbuild.deliver.adopt.repository import Repository


def draft(box, file, *options):
    """Return the result for the file's one kernel, and its recipe."""
    result = box.json("init", file, *options).only
    return result, tomli.loads(Path(result["path"]).read_text())


def test_macros_come_from_the_python_that_compiles_the_file(box):
    box.write("load.py", 'load(cuda_sources, [f"-DWidth={width}"], {"VALUE": "float"})')
    source = (
        "#include <unknown.h>\n__global__ void k(VALUE* y) { y[threadIdx.x] = Width + FLT_MAX; }"
    )
    box.write("k.cu", source + "\nvoid f(VALUE* y) { k<<<1, 8>>>(y); }")
    result, recipe = draft(box, "k.cu")
    assert (result["trial"], recipe["args"]) == ("ran", ["y: out f32[8]"])
    assert result["guesses"] == ["load.py:1 passes `Width` at run time; its value here, 4, is a guess"]  # fmt: skip
    assert (recipe["flags"], recipe["prelude"]) == (["-DVALUE=float"], "#include <cfloat>")


def test_template_arguments_come_from_python_s_strings(box):
    box.write("load.py", 'cupy.RawModule(code, name_expressions=[f"k<{t}, {v}, {n}>", "k<int, int2, 3>", "k<double, double2, 3>"])')  # fmt: skip
    box.write("k.cu", "template <class T, class V, int N> __global__ void k(T* x, V* y) {}")
    _, recipe = draft(box, "k.cu", "--no-try")
    assert (recipe["variants"], recipe["params"]) == ({"T": ["i32"]}, {"N": [3]})
    assert recipe["launch"]["call"] == "k<T, int2, N>(x, y)"


def test_pointers_and_functors_give_their_types_to_a_template(box):
    source = """
        namespace ops {
        template <class T> struct Twice {};
        template <class P, class F> __global__ void k(P y, F f) {}
        template <class T> void run(T* y) { k<<<1, 1>>>(y, Twice<T>()); }
        void all(double* y) { run(y); }
        }
    """
    box.write("k.cu", source)
    _, recipe = draft(box, "k.cu", "--no-try")
    assert recipe["launch"]["call"] == "ops::k<double*, ops::Twice<double>>(y, f)"


def test_a_type_that_a_library_s_dispatch_declares_becomes_a_variant(box):
    host = "void f(Tensor y) { PD_DISPATCH(y.type(), [&] { k<data_t><<<1, 1>>>(y.data<data_t>()); }); }"  # fmt: skip
    box.write("k.cu", "template <class T> __global__ void k(T* y) {}\n" + host)
    assert draft(box, "k.cu", "--no-try")[1]["variants"] == {"T": ["f32"]}


def test_the_compiler_chooses_a_type_that_nothing_gives(box):
    box.write("k.cu", "template <class P> __global__ void k(P y) { y[0] = 1; }")
    result, recipe = draft(box, "k.cu")
    assert recipe["args"] == ["y: out f32[1]"]
    assert result["guesses"][0] == "the template argument `P` is a guess: `float*` compiles"


def test_a_header_is_built_through_its_includer_with_a_private_view(box):
    view = "template <class T, int N> class View { T* at; int shape[N], strides[N]; friend __global__ void k(View<float, 2>); };"  # fmt: skip
    box.write("k.cuh", "__global__ void k(View<float, 2> y) { y.at[blockIdx.x * y.strides[0] + threadIdx.x] = 1; }")  # fmt: skip
    box.write("k.cu", f'{view}\n#include "k.cuh"\nvoid f(View<float, 2> y, int m, int n) {{ k<<<m, n>>>(y); }}')  # fmt: skip
    result, recipe = draft(box, "k.cuh")
    assert (result["trial"], result["guesses"], recipe["source"]) == ("ran", [], "k.cu")
    assert recipe["args"][0] == "y: out f32[y_size0, y_size1]"
    assert recipe["let"] == {"y_size0": "m", "y_size1": "n"}


def test_a_name_that_starts_with_a_digit_is_changed(box):
    host = "void f(void** all, float* y) { k<<<((Matrix*)all[0])->rows, 1>>>(y); }"
    box.write("k.cu", "__global__ void k(float* y) {}\n" + host)
    assert draft(box, "k.cu", "--no-try")[1]["launch"]["grid"] == "v0_rows"


def test_an_instruction_of_one_chip_chooses_the_architecture(box):
    box.write("k.cu", '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }')
    result, recipe = draft(box, "k.cu")
    assert (result["trial"], recipe["arch"]) == ("ran", "sm_90a")


def test_an_axis_that_lies_within_another_is_required_to_fit(box):
    kernel = "__global__ void k(float* y, int cap, int w) { y[(blockIdx.x * cap + blockIdx.y) * w + threadIdx.x] = 1; }"  # fmt: skip
    box.write("k.cu", kernel + "\nvoid f(float* y, int b, int len, int cap, int w) { k<<<dim3(b, len), w>>>(y, cap, w); }")  # fmt: skip
    result, recipe = draft(box, "k.cu")
    assert (result["guesses"], recipe["require"]) == ([], ["len <= cap"])
    assert recipe["args"][0] == "y: inout f32[b, cap, w]"


def test_a_header_that_cmake_writes_is_named(box):
    box.write("config.h.in", "typedef @REAL@ real;")
    box.write("k.cu", '#include "config.h"\n__global__ void k(real* y) { y[0] = 1; }')
    result, _ = draft(box, "k.cu")
    assert result["trial"] == "not_built"
    assert "build writes config.h from config.h.in" in result["notes"][0]


def test_a_kernel_behind_a_macro_is_found(box):
    box.write("k.cu", "#if MY_ARCH >= 800\n__global__ void k(float* y) {}\n#endif")
    result, recipe = draft(box, "k.cu", "--no-try")
    assert recipe["flags"] == ["-DMY_ARCH=900"] and "`MY_ARCH`" in result["guesses"][0]


def test_a_guessed_grid_covers_a_bound_in_a_helper(box):
    helper = "__device__ void fill(float* y, int m) { int b = blockIdx.x, i; i = b * blockDim.x + threadIdx.x; if (m > i) y[i] = 0; }"  # fmt: skip
    box.write("k.cu", helper + "\n__global__ void k(float* y, int n, int m) { fill(y, m); }")
    assert draft(box, "k.cu", "--no-try")[1]["launch"]["grid"] == "cdiv(m, threads_x)"


def test_runs_find_offsets_that_are_searched_and_whole_warps(box):
    source = """
        __global__ void k(const int* starts, float* y, int rows, int nnz) {
          int row = 0;
          while (starts[row + 1] <= (int)blockIdx.x) ++row;
          if (starts[0] != 0 || starts[rows] != nnz) __trap();
          y[blockIdx.x * blockDim.x + threadIdx.x] = __shfl_xor_sync(~0u, row + threadIdx.x, 16);
        }
        void f(int* starts, float* y, int rows, int nnz, int w) { k<<<nnz, w>>>(starts, y, rows, nnz); }
    """
    box.write("k.cu", source)
    result, recipe = draft(box, "k.cu")
    assert (result["trial"], recipe["args"][0]) == ("ran", "starts: i32[rows + 1]")
    assert recipe["data"] == {"starts": "np.linspace(0, nnz, shape[-1])"}
    assert "w % 32 == 0" in recipe["require"]


def test_a_parameter_pack_gets_the_types_of_the_launch_that_an_includer_leads_to(box):
    header = """
        template <class F, class... Args> __global__ void k(F f, Args... args) { f(args...); }
        template <class F, class... Args> void apply(int n, F f, Args... args) { k<<<1, n>>>(f, args...); }
    """
    box.write("k.cuh", header)
    box.write("all.h", '#include "k.cuh"')
    box.write("a.cu", '#include "k.cuh"')
    source = """
        #include "all.h"
        struct Fill { __device__ void operator()(double* y, double a) { y[threadIdx.x] = a; } };
        void fill(double* y, double a, int n) { apply(n, Fill(), y, a); }
    """
    box.write("b.cu", source)
    result, recipe = draft(box, "k.cuh")
    assert (result["trial"], result["guesses"], recipe["source"]) == ("ran", [], "b.cu")
    assert recipe["launch"]["call"] == "k<Fill, double*, double>(f, args0, args1)"
    assert recipe["args"] == ["args0: out f64[n]", "args1: f64"]


def test_a_macro_that_a_missing_header_cannot_define_is_no_guess(box):
    box.write("CMakeLists.txt", "if(POOL)\nadd_definitions(-DUSE_POOL)\nendif()")
    macros = "".join(f"#ifndef {n}\n#define {n} 1\n#endif\n" for n in ("GAIN", "ZLOG_LEVEL"))
    body = "#if defined(USE_POOL) || defined(OTHER)\ny++;\n#endif\ny[0] = GAIN + ZLOG_LEVEL;"
    box.write(
        "k.cu",
        f"#include <zlog/log.h>\n#include <fftw9.h>\n{macros}__global__ void k(float* y) {{\n{body}\n}}",
    )
    result, recipe = draft(box, "k.cu")
    assert (result["trial"], recipe["flags"]) == ("ran", ["-UUSE_POOL", "-UOTHER"])
    assert result["guesses"] == ["no file defines `OTHER`, but a header that is missing may"]


def test_a_macro_is_taken_from_the_neighbours_that_agree_on_it(box):
    box.write("a.cu", "#define MASK 0xff  // low bits\n#define GAIN 2")
    box.write("b.cu", "\n#define MASK 0xff\n#define GAIN 3")
    box.write("k.cu", "__global__ void k(int* y) { y[0] = MASK * GAIN; }")
    result, recipe = draft(box, "k.cu")
    assert (result["trial"], recipe["flags"]) == ("ran", ["-DMASK=0xff"])
    assert result["guesses"][:2] == [
        "`MASK` is taken from a.cu:1, which the source does not include",
        "no file defines `GAIN`, so `params` has a guess",
    ]


def test_spans_and_subscripts_give_sizes_that_no_run_shows(box):
    source = """
        struct Span { size_t size_; float* data_; };
        __global__ void k(Span x, Span y, int* seen, float* bad, const float* z) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < x.size_ && isinf(z[i])) { seen[1] = 1; bad[i] = x.data_[i] + y.data_[0]; }
        }
        void f(Span x, Span y, int* s, float* b, float* z) { k<<<(x.size_ + 63) / 64, 64>>>(x, y, s, b, z); }
    """
    box.write("k.cu", source)
    result, recipe = draft(box, "k.cu")
    assert (result["trial"], result["guesses"]) == ("ran", [])
    sizes = {each.partition(":")[0]: each.partition("[")[2][:-1] for each in recipe["args"]}
    assert [sizes[n] for n in ("x", "y", "seen", "bad")] == ["x_size", "y_size", "2", "x_size"]


def test_offsets_that_a_helper_searches_end_at_the_count_of_threads(box):
    source = """
        __device__ int group_of(int i, const int* at, int groups) {
          for (int g = 0; g < groups; g++) if (at[g + 1] > i) return g;
          return groups - 1;
        }
        __global__ void k(const float* x, const int* of_x, const int* of_y, float* y, int n, int m, int groups) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i >= m) return;
          int g = group_of(i, of_y, groups);
          float sum = 0;
          for (int j = of_x[g]; j < of_x[g + 1]; j++) sum += x[j];
          y[i] = sum;
        }
        void f(Tensor x, Tensor of_x, Tensor of_y, Tensor y) {
          TORCH_CHECK(of_x.numel() == of_y.numel());
          k<<<(y.size(0) + 63) / 64, 64>>>(x.data_ptr<float>(), of_x.data_ptr<int>(), of_y.data_ptr<int>(),
                                           y.data_ptr<float>(), x.size(0), y.size(0), of_x.numel() - 1);
        }
    """
    box.write("k.cu", source)
    result, recipe = draft(box, "k.cu")
    assert (result["trial"], result["guesses"], recipe["args"][0]) == ("ran", [], "x: f32[n]")
    assert recipe["data"] == {"of_x": "np.linspace(0, n, shape[-1])", "of_y": "np.linspace(0, m, shape[-1])"}  # fmt: skip


def test_lengths_that_the_kernel_adds_up_cover_its_rows(box):
    source = """
        __global__ void k(int groups, int m, const int* counts, const float* gains, float* y) {
          int i = blockIdx.x * blockDim.x + threadIdx.x, group = 0, end = counts[0];
          if (i >= m) return;
          for (int g = 1; g < groups; g++) { if (i < end) break; end += counts[g]; group = g; }
          y[i] = gains[group];
        }
        void f(int groups, int m, int* c, float* g, float* y) { k<<<(m + 63) / 64, 64>>>(groups, m, c, g, y); }
    """
    box.write("k.cu", source)
    result, recipe = draft(box, "k.cu")
    assert (result["trial"], result["guesses"]) == ("ran", [])
    assert recipe["args"][2:4] == ["counts: i32[groups]", "gains: f32[groups]"]
    assert recipe["data"]["counts"].startswith("np.diff(np.linspace(0, m,")


def test_functions_and_a_class_s_own_types_as_template_arguments(box):
    source = """
        namespace ops { template <class T> __device__ T twice(T x) { return 2 * x; } }
        template <class T, T (*F)(T), class I> __global__ void k(T* y, I n) { for (I i = 0; i < n; i++) y[i] = F(y[i]); }
        template <class Traits> struct Layer {
          typedef typename Traits::Value Value_;
          void run(Value_* y, typename Traits::Count n) { k<Value_, ops::twice<Value_>, typename Traits::Count><<<1, 1>>>(y, n); }
        };
    """
    box.write("k.cu", source)
    _, recipe = draft(box, "k.cu", "--no-try")
    assert recipe["launch"]["call"] == "k<T, ops::twice<T>, I>(y, n)"
    assert recipe["variants"] == {"T": ["f32"], "I": ["i64"]}


def test_a_copy_of_a_toolkit_s_library_is_left_out_and_the_last_error_is_shown(box):
    box.write("third/nv/target", "#error an old copy")
    box.write("k.cu", "#include <nv/target>\n__global__ void k(float* y) { y[0] = FLT_MAX;\nlost(); }")  # fmt: skip
    result, recipe = draft(box, "k.cu")
    assert "include" not in recipe and recipe["prelude"] == "#include <cfloat>"
    assert '"lost" is undefined' in result["problem"].splitlines()[1]


def test_sizes_that_the_host_has_and_the_runs_do_not_are_tied_or_marked(box):
    source = """
        __global__ void k(const float* a, const float* b, const float* c, float* y, int rows, int cols, int n, int m) {
          int i = blockIdx.x;
          y[i] = a[3 * i + 2] + b[0];
          for (int j = 0; j < m / 8; j++) y[i] += c[j];
        }
        void f(Tensor a, Tensor b, float* c, float* y, int n, int m) {
          k<<<n, 1>>>(a.data_ptr<float>(), b.data_ptr<float>(), c, y, a.size(0), b.size(0), n, m);
        }
    """
    box.write("k.cu", source)
    result, recipe = draft(box, "k.cu")
    assert (recipe["let"], recipe["require"]) == ({"rows": "n"}, ["m % 8 == 0"])
    assert result["guesses"] == ["`b`: the runs show no effect of `cols`, which the host has among its sizes"]  # fmt: skip


def test_shared_memory_suggests_a_block_and_the_ptx_shows_what_the_text_hides(box):
    source = """
        struct Shared { __device__ operator float*() { extern __shared__ float pool[]; return pool; } };
        __global__ void k(float* y) {
          __shared__ float own[2 * 64];
          float* more = Shared();
          own[threadIdx.x] = more[threadIdx.x] = threadIdx.x;
          __syncthreads();
          y[threadIdx.x] = own[127 - threadIdx.x] + more[0];
        }
    """
    box.write("k.cu", source)
    result, recipe = draft(box, "k.cu")
    assert (result["trial"], recipe["let"]) == ("ran", {"threads_x": 128})
    assert recipe["launch"]["smem"] == 512


def test_a_table_that_only_covers_guessed_indices_is_marked(box):
    source = """
        __global__ void k(const float* table, const float* gains, const int* ids, float* y, int e) {
          int i = blockIdx.x;
          y[i] = table[ids[i] + 1] * gains[i * e + ids[i]];
        }
        void f(float* t, float* g, int* ids, float* y, int n, int e) { k<<<n, 1>>>(t, g, ids, y, e); }
    """
    box.write("k.cu", source)
    result, _ = draft(box, "k.cu")
    assert result["guesses"] == ["`table`: this size only covers the indices that `data` gives"]


def test_a_template_argument_from_a_switch_that_was_not_followed_is_marked(box):
    source = """
        template <int WIDTH> __global__ void k(float* y, int n) { if (threadIdx.x < WIDTH) y[blockIdx.x * n + threadIdx.x] = 1; }
        void f(float* y, int m, int n) {
          int width = lost(n);
          switch (width) { case 1: k<1><<<m, 32>>>(y, n); break; case 2: k<2><<<m, 32>>>(y, n); }
        }
    """
    box.write("k.cu", source)
    (guess,) = draft(box, "k.cu")[0]["guesses"]
    assert guess.endswith("check the template arguments against the host's `switch (width)`")


def test_results_of_other_shapes_do_not_confirm_a_launch():
    first, second = (Outcome({"y": np.zeros((rows, 2))}, set()) for rows in (8, 4))
    assert are_alike(first, first) and not are_alike(first, second)


def test_an_array_of_pointers_gets_the_rows_of_a_buffer(box):
    kernel = "__global__ void k(const float* const* x, float* y[], int n) { y[blockIdx.x][threadIdx.x] = x[blockIdx.x][2 * threadIdx.x + 1]; }"  # fmt: skip
    box.write("k.cu", kernel + "\nvoid f(float** x, float** y, int m, int n) { k<<<m, n>>>(x, y, n); }")  # fmt: skip
    result, recipe = draft(box, "k.cu")
    assert (result["trial"], result["guesses"]) == ("ran", [])
    assert recipe["args"][:2] == ["x: f32[m, n, 2]", "y: out f32[m, n]"]
    assert recipe["arrays"] == {"x_pointers": {"slices": "x"}, "y_pointers": {"slices": "y"}}


def test_offsets_size_what_no_run_touches_and_coordinates_get_their_axes(box):
    source = """
        __global__ void k(const int* row, const int* col, const float* image, float* hits, int n, int h, int w) {
          int i = blockIdx.x * 32 + threadIdx.x;
          if (i >= n) return;
          float* own = hits + 3 * i;
          if (image[((i & 1) * h + row[i]) * w + col[i]] == 77) for (int j = 0; j < 3; j++) own[j] = 1;
        }
        void f(int* row, int* col, float* image, float* hits, int n, int h, int w) {
          k<<<(n + 31) / 32, 32>>>(row, col, image, hits, n, h, w);
        }
    """
    box.write("k.cu", source)
    result, recipe = draft(box, "k.cu")
    assert result["guesses"] == []
    assert recipe["args"][2:4] == ["image: f32[h, w, 2]", "hits: inout f32[n, 3]"]
    assert "max(h, 1)" in recipe["data"]["row"] and "max(w, 1)" in recipe["data"]["col"]


def test_a_header_s_template_gives_macros_with_cmake_s_defaults(box):
    box.write("CMakeLists.txt", 'option(FAST "" ON)\noption(SLOW "")\nset(GAIN 3 CACHE STRING "")\nif(X)\nset(ODD 1)\nendif()')  # fmt: skip
    box.write("cmake/config.h.in", "#cmakedefine FAST\n#cmakedefine SLOW\n#cmakedefine ODD\n#define GAIN @GAIN@")  # fmt: skip
    body = "#if defined(FAST) + defined(SLOW) + defined(ODD) + defined(OTHER)\ny[0] = GAIN;\n#endif"
    box.write("k.cu", f'#include "config.h"\n__global__ void k(float* y) {{\n{body}\n}}')
    result, recipe = draft(box, "k.cu")
    assert (recipe["flags"], recipe["params"]) == (["-DFAST=", "-USLOW", "-UODD", "-UOTHER"], {"GAIN": [3]})  # fmt: skip
    assert result["guesses"] == ["no file defines `ODD`, but a header that is missing may"]


def test_traits_and_base_classes_give_types_members_and_a_block(box):
    source = """
        template <int N, class T_> struct Traits { using T = T_; static constexpr int kThreads = 2 * N; };
        struct Base { void* y; };
        struct Params : Base { int n, m; };
        template <class K> __global__ void k(Params p) { using T = typename K::T; ((T*)p.y)[0] = 1; }
        void f(Params p) { using K = Traits<32, double>; k<K><<<p.n, K::kThreads>>>(p); }
    """
    box.write("k.cu", source)
    _, recipe = draft(box, "k.cu", "--no-try")
    assert recipe["args"][0].startswith("y: inout f64[") and recipe["launch"]["block"] == 64


@pytest.mark.parametrize(
    "launch",
    [
        "run(k<double>, blocks(n), y, n);",
        "cudaLaunchConfig_t c = {}; c.gridDim = blocks(n); c.blockDim = 96; cudaLaunchKernelEx(&c, k<double>, y, n);",
    ],
)
def test_a_launch_is_followed_through_a_wrapper_or_a_config(box, launch):
    box.write("tile.h", "#pragma once\nconstexpr int tile = 96;")
    box.write("other.h", '#include "tile.h"')
    source = """
        #ifdef OTHER
        #include "other.h"
        #endif
        #include "tile.h"
        template <class T> __global__ void k(T* y, int n) {}
        template <class K, class... A> void run(K kernel, int grid, A... args) { kernel<<<grid, tile>>>(args...); }
        void f(double* y) {
          int n = 0;
          count(&n);
          auto blocks = [&](int total) { return (total + tile - 1) / tile; };
    """
    box.write("k.cu", source + launch + "}")
    _, recipe = draft(box, "k.cu", "--no-try")
    assert (recipe["launch"]["grid"], recipe["launch"]["block"]) == ("cdiv(n, 96)", 96)
    assert recipe["variants"] == {"T": ["f64"]} and recipe["cases"][0]["n"] > 1


@pytest.mark.parametrize(
    ("error", "flag"),
    [
        ('error: function "operator+(const __half &)" has already been defined', "-D__CUDA_NO_HALF_OPERATORS__"),
        ("error: #error CUB requires\n from cccl/thrust/system/cuda/config.h", "-DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP"),
    ],
)  # fmt: skip
def test_a_clash_with_the_toolkit_s_headers_calls_for_a_flag(tmp_path, error, flag):
    (tmp_path / "k.cu").write_text("__global__ void k() {}")
    repository = Repository()
    index = repository.index(tmp_path / "k.cu")
    first = next(read_drafts(repository, index, index.kernels[0]))
    assert flag in next(_remedies(first, error)).flags
