"""Sources from other projects: host code, missing headers, libraries, linking and flags."""

import re
import sys
from pathlib import Path

import pytest

from kbuild.build.toolchain.declarations import read_declarations
from kbuild.build.toolchain.flags import gather_flags
from kbuild.build.toolchain.libraries import TORCH
from kbuild.recipe.project import find_project

SAMPLES = Path(__file__).parent / "foreign"
RECIPE = """
args = ["x: f32[8]", "y: out f32[8]"]
launch = { call = "k(x, y)", grid = 1, block = 8 }
cases = [{}]
reference = "2 * x"
"""
EXTENSION = """
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cublas_v2.h>
#include <mpi.h>
#include <GL/gl.h>
#include "../private/log.h"
#define CHECK(x) TORCH_CHECK(x.is_cuda(), #x " must be on the GPU {")
namespace ops {
static cublasHandle_t y = nullptr;
using torch::Tensor;
struct Scale {
  float by;
  Scale(const Tensor& t) : by{t.item<float>()} {}
  __device__ Scale(float f) : by(f) {}
  __device__ float operator()(float v) const { return v * by; }
};
const std::map<std::string, int> modes = {{"sum", 0}};
struct Timer { GLuint query; ~Timer() { glFinish(); } };
__device__ float twice(at::Half v) { return 3 * float(v); }
__device__ float twice(float v) { return Scale(2)(v); }
__global__ void other(at::PhiloxCudaState state) {}
template <class T> void launch(Tensor x) { MPI_Barrier(MPI_COMM_WORLD); LOG << R"(})"; }
template void launch<float>(Tensor);
}
__global__ void k(const float* x, float* y) {
  const int64_t i = std::min(threadIdx.x, 7u);
  y[i] = ops::twice(x[i + OFFSET]);
}
std::vector<torch::Tensor> forward(torch::Tensor x) {
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "k", ([&] { k<<<1, 8>>>(x.data_ptr<float>(), 0); }));
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }
"""


def write(box, source, extra=""):
    box.write("k.cu", source)
    return box.write("k.toml", f'source = "k.cu"\n{extra}\n{RECIPE}')


def verify(box, *options):
    return box.run("verify", "k.toml", "--device=cpu", "--no-edges", *options)


def body(statement):
    return f"__global__ void k(const float* x, float* y) {{ int i = threadIdx.x; {statement}; }}\n"


@pytest.fixture
def wheels(box, monkeypatch):
    """A site-packages with no torch, to which a test can add headers."""
    site = box.folder / "site"
    site.mkdir()
    others = [each for each in sys.path if not Path(each, *TORCH.folders).exists()]
    monkeypatch.setattr(
        "kbuild.build.toolchain.libraries.sys", type("Sys", (), {"path": [str(site), *others]})
    )
    monkeypatch.syspath_prepend(site)
    return site


def test_a_torch_extension_builds_with_nothing_installed_and_keeps_its_lines(box, wheels):
    write(box, EXTENSION, "params = { OFFSET = [0, 1] }")
    outcome = verify(box, "--all-params")
    assert re.findall(r"(?m)^(pass|fail) .*OFFSET=(\d)", outcome.out) == [
        ("pass", "0"),
        ("fail", "1"),
    ]
    assert "k.cu:27:" in outcome.out
    assert (
        outcome.err
        == "warning: the kernel was compiled without ../private/log.h, which kbuild cannot find\n"
    )


def test_classes_that_the_kernel_does_not_look_into_may_have_members_of_missing_types(box):
    source = """
    #include "blas.h"
    struct Handle final { void operator=(const Handle&) = delete; blas_t handle; };
    struct Layer { virtual Layer* gain(blas_t); __device__ int operator[](int); blas_t handle; };
    __device__ int Layer::operator[](int) { return 0; }
    template <class T> struct Pair { blas_t first; T second; };
    template <class T> __device__ Pair<T> operator+(Pair<T> a, const Pair<T>& b) { return a; }
    typedef blas_t (*Callback)(int i, float* x);
    struct Context;
    struct Unit { __device__ float value() const; };
    float Unit::value() const { return 1; }
    struct Stream { blas_t handle; };
    struct Context { Stream stream; blas_t handle; };
    struct Params final { float gain; Context* context; };
    namespace b = blas;
    struct Plan { blas_t handle; };
    template <class T> struct Cache { at::Tensor values; };
    template <class T> struct Owner { T* held; };
    struct Base { static constexpr int one = 1; Owner<Plan> plan; Owner<Cache<int>> b; };
    struct Derived : public Base { blas_t handle; };
    __device__ float operator*(Params p, float v) { return p.gain * v; }
    """
    write(box, source + body("y[i] = Params{2} * x[i] * Base::one * Unit().value()"))
    outcome = verify(box)
    assert outcome.code == 0, outcome.err


def test_device_code_gets_the_headers_of_an_installed_torch(box):
    pytest.importorskip("torch")
    source = "#include <torch/extension.h>\n#include <ATen/cuda/Atomic.cuh>\n"
    source += body("y[i] = 0; gpuAtomicAdd(y + i, x[i] * float(at::Half(2.f)))")
    write(box, source + "torch::Tensor f(torch::Tensor x) { return x + 1; }")
    assert verify(box).code == 0


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (  # The primary template must not take the place of a specialisation.
            "#include <curand_kernel.h>\ntemplate <class T> __device__ T f(T v) { return v; }\n"
            "template <> __device__ float f(float v) { return curand_uniform(0); }\n"
            + body("y[i] = f(x[i])"),
            ["k.cu:3:", "curand_kernel.h: run `pip install nvidia-curand`"],
        ),
        (  # Nor may a struct lose a member.
            '#include "types.h"\nstruct P {\n  real_t first;\n  float second;\n};\n'
            + body("y[i] = sizeof(P)"),
            ["k.cu:3:", "types.h: add its folder to `include`"],
        ),
        (  # That holds behind a pointer too.
            '#include "types.h"\nstruct P {\n  real_t first;\n  float second;\n};\n'
            + body("y[i] = ((const P*)x)->second"),
            ["k.cu:3:", "types.h: add its folder to `include`"],
        ),
        (  # Nor may one operator take the place of another.
            '#include "types.h"\nstruct P final {\n  __device__ int operator()(real_t) { return 1; }\n'
            "  __device__ int operator()(double) { return 2; }\n};\n" + body("y[i] = P()(x[i])"),
            ["k.cu:3:", "types.h: add its folder to `include`"],
        ),
        (
            '#include "config.h"\n#ifndef GAIN\n#define GAIN 2\n#endif\n#define F(v) GAIN * v\n'
            + body("y[i] = F(x[i])"),
            ["k.cu:2:", 'depends on "GAIN", which a missing header may define'],
        ),
    ],
)
def test_what_the_kernel_needs_from_a_missing_header_is_never_guessed(box, wheels, source, said):
    outcome = box.run("compile", write(box, source))
    assert outcome.code == 1
    assert all(each in outcome.err for each in said), outcome.err


def test_every_doubtful_macro_and_only_the_headers_that_are_reached_are_reported(box, wheels):
    source = '#include <cublas_v2.h>\n#ifndef CUDA_VERSION\n#include "old.h"\n#endif\n#include "a b.h"\n'  # fmt: skip
    source += "".join(f"#ifndef {name}\n#define {name} 2\n#endif\n" for name in ("GAIN", "BIAS"))
    error = box.run("compile", write(box, source + body("y[i] = GAIN * x[i] + BIAS"))).err
    assert "-UGAIN" in error and "-UBIAS" in error
    assert "a b.h: add its folder" in error and "old.h" not in error


def test_a_flag_settles_a_doubtful_macro_and_a_header_that_appears_is_used(box):
    source = '#include "config.h"\n#ifndef GAIN\n#define GAIN 2\n#endif\n'
    write(box, source + body("y[i] = GAIN * x[i]"), 'flags = "-UGAIN"')
    assert verify(box).code == 0
    box.write("config.h", "#define GAIN 3\n")
    assert verify(box).code == 1


def test_an_error_that_the_kernel_does_not_depend_on_is_a_warning(box):
    outcome = box.run("compile", write(box, body("y[i] = x[i]") + "void f() { cudaGone(); }"))
    assert outcome.code == 0
    assert "k.cu:2: warning: the kernel does not use this code" in outcome.err


def test_a_wheel_s_headers_are_found_by_name_and_are_in_the_key(box, wheels):
    box.write("site/cutlass_library/source/include/cutlass/a.h", '#include "b.h"\n')
    box.write("site/cutlass_library/source/include/cutlass/b.h", "")
    box.write("site/gains/include/gain.h", "template <int T> constexpr int gain = T;\n")
    box.write("site/gains-1.dist-info/METADATA", "Name: gains\nVersion: 1\n")
    box.write("site/gains-1.dist-info/RECORD", "gains/include/gain.h,,\n")
    source = "#include <cutlass/a.h>\n#include <gain.h>\n" + body("y[i] = gain<T> * x[i]")
    write(box, source, 'libraries = "gains"\nparams = { T = 2 }\ncompiler = "nvrtc"')
    assert verify(box).code == 0
    assert box.json("compile", "k.toml").statuses == ["cached"]
    box.write("site/cutlass_library/source/include/cutlass/b.h", "#error edited\n")
    assert "edited" in box.run("compile", "k.toml").err
    box.edit("k.toml", '"gains"', '"losses"')
    outcome = box.run("compile", "k.toml")
    assert "k.toml:2:" in outcome.err and "run `pip install losses`" in outcome.err


def test_a_prelude_completes_a_header_and_its_errors_point_at_the_recipe(box):
    write(box, body("y[i] = real(2) * x[i]"), 'prelude = "using real = float;"\ncompiler = "nvrtc"')
    assert verify(box).code == 0
    assert "using real = float;" in box.run("render", "k.toml").out
    box.edit("k.toml", "float;", "flaot;")
    assert box.run("compile", "k.toml").err.startswith("k.toml:2:")
    box.edit("k.toml", 'prelude = "using real = flaot;"', "")
    assert "If other code must come first, put it in `prelude`" in box.run("compile", "k.toml").err


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_device_code_links_across_files_that_keep_their_own_statics(box, device, compiler):
    shared = "template <class T> __device__ __noinline__ T same(T v) { return v; }\n"
    shared += "static __device__ __noinline__ float own(float v) { return {}; }\n"
    declared = "extern __device__ float scale(float);\nextern __constant__ float gain;\n"
    main = declared + shared.replace("{}", "v / 4") + body("y[i] = same(own(scale(x[i]))) * gain")
    other = shared.replace("{}", "v * 4") + "__constant__ float gain = 2;\n"
    other += "__device__ float absent(float);\n__device__ float unused() { return absent(0); }\n"
    other += "__device__ float scale(float v) { return same(own(v)); }\n"
    if compiler == "nvcc":
        other += "#include <mpi.h>\nint main() { MPI_Finalize(); }\n"
    box.write("other.cu", other)
    write(box, main, f'compiler = "{compiler}"')
    assert (
        "other.cu seems to define it: list that file in `link`" in box.run("compile", "k.toml").err
    )
    write(box, main, f'compiler = "{compiler}"\nlink = "other.cu"')
    assert verify(box, f"--device={device}").code == 0
    box.edit("other.cu", "v * 4", "v * 5")
    assert verify(box, f"--device={device}").code == 1


def test_the_samples_pass(box):
    assert box.run("verify", SAMPLES, "--device=cpu", "--no-edges", "--all-params").code == 0
    assert box.run("compile", SAMPLES / "pragma_unroll.toml", "--compiler=nvrtc").code == 0


def test_the_flags_of_a_setup_py_leave_every_recipe_building(box):
    flags = """
      "-O3", "--expt-relaxed-constexpr", "--expt-extended-lambda", "-Xcompiler", "'-fPIC'", "--threads 4",
      "-gencode", "arch=compute_70,code=sm_70", "-D__CUDA_NO_HALF_CONVERSIONS__", "-std=c++17",
      "-D__CUDA_NO_HALF_OPERATORS__", "-Wall", "-I", "inc", "-Xcudafe --diag_suppress=177", "-lcuda",
    """
    box.write("kbuild.toml", f"flags = [{flags}]")
    box.write("inc/two.h", "constexpr int two = 2;\n")
    write(box, "#include <two.h>\n" + body("y[i] = two * x[i]"))
    outcome = box.run("compile", "k.toml")
    assert outcome.code == 0
    assert re.findall(r"the flag `(.*?)` is set aside", outcome.err) == ["-gencode", "-Wall"]
    assert box.run("compile", "saxpy", "--set=T=f16", "--no-lock").code == 0


@pytest.mark.parametrize(
    ("flags", "for_ptxas"),
    [
        ("-G", "-g --dont-merge-basicblocks --return-at-end"),
        ("-G -dopt=on", "-lineinfo"),
        ("-Werror all-warnings -O3", "-lineinfo --warning-as-error"),
        ("-Werror -O3", "-lineinfo --warning-as-error"),
        ("-Werror=reorder", "-lineinfo"),
    ],
)
def test_ptxas_gets_what_nvcc_would_give_it(flags, for_ptxas):
    assert gather_flags(flags.split(), ()).for_ptxas() == for_ptxas.split()


@pytest.mark.parametrize(
    "flags",
    ["-Ia,b", "-I a -I=b", "-isystem a,b", "-isystema -isystem=b", "--include-path a --system-include=b"],
)  # fmt: skip
def test_include_folders_are_read_alike_in_a_recipe_and_in_the_environment(box, monkeypatch, flags):
    box.write("x,y/kbuild.toml", f'flags = ["{flags}"]')
    monkeypatch.setenv("KBUILD_FLAGS", flags)
    found = gather_flags(find_project(box.folder / "x,y").flags, ())
    assert found.folders == tuple(box.folder / name for name in ("x,y/a", "x,y/b", "a", "b"))
    assert found.options == ()


def test_quotes_keep_the_spaces_in_a_flag(box):
    box.write("kbuild.toml", """flags = ['-O3 -DNAME="a b" -Xptxas "-O2 -v" -I"my headers"']""")
    found = gather_flags(find_project(box.folder).flags, ())
    assert found.spelled() == ["-O3", '-DNAME="a b"', "-Xptxas=-O2 -v"]
    assert found.folders == (box.folder / "my headers",)


def test_declarations_end_where_the_compiler_ends_them():
    text = """# 1 "a.cu"
    namespace a::b { extern "C" { int table[2] = {1, 2}, more; } }
    template <class T = X<1>, int N = (1 > 2)> auto f(T t) noexcept(true) -> T { return '}'; }
    struct S : Base<int> { int (*hook)(); public: S() : a{1}, b(2) {} void g() const; } s;
    S operator<(S, S) { return {}; }
    typedef struct { int v; } Alias;
    """
    found = read_declarations(text, lambda file: True)
    functions = [(*each.names, each.body is not None) for each in found if each.is_function]
    assert functions == [("f", True), ("S", True), ("g", False), ("operator", True)]
    table, whole, alias = (each for each in found if not each.is_function)
    assert table.names >= {"table", "more"} and "Alias" in alias.names
    assert {"S", "s"} <= whole.names and "hook" in whole.words and "g" not in whole.words


def test_a_texture_reference_gets_a_hint(box):
    write(box, "__global__ void k(const float* x, float* y) { y[0] = tex2D(image, 0, 0); }")
    assert "CUDA 12 removed texture references" in box.run("compile", "k.toml").err


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_a_private_member_can_be_set(box, compiler):
    view = "class View { const float* at; public: __device__ float get(int i) { return at[i]; } };"
    kernel = "__global__ void k(View v, float* y) { y[threadIdx.x] = 2 * v.get(threadIdx.x); }"
    write(box, view + kernel, 'structs = { v = { at = "x" } }')
    box.edit("k.toml", "k(x, y)", "k(v, y)")
    assert box.run("verify", "k.toml", "--device", "cpu", "--compiler", compiler).code == 0


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_a_kernel_may_have_the_name_of_the_function_that_launches_it(box, compiler):
    write(
        box,
        """
        namespace ops {
        template <typename T, int N = 2>
        __global__ void k(const T* __restrict__ x, T* y) { y[threadIdx.x] = N * x[threadIdx.x]; }
        template <class T>
        void k(const T* x, T* y, int stream) {}
        }
        """,
    )
    box.edit("k.toml", "k(x, y)", "ops::k<float>(x, y)")
    assert box.run("verify", "k.toml", "--device", "cpu", "--compiler", compiler).code == 0


def test_overloaded_templates_are_told_apart_by_their_type_parameters(box):
    kernel = "template <class T> __global__ void k({} x, T* y) {{ y[threadIdx.x] = {}; }}"
    write(box, kernel.format("const T*", "2 * x[threadIdx.x]") + kernel.format("const int*", "0"))
    box.edit("k.toml", "k(x, y)", "k<float>(x, y)")
    assert box.run("verify", "k.toml", "--device", "cpu").code == 0


def test_a_name_that_is_taken_from_torch_s_host_code_may_be_one_of_the_kernel_s_words(box, wheels):
    source = "#include <torch/extension.h>\nusing torch::Tensor;\n"
    write(box, source + body("const float Tensor = 2; y[i] = Tensor * x[i]"))
    assert verify(box).code == 0


def test_a_word_in_a_library_does_not_make_the_kernel_need_a_host_class(box, wheels):
    twice = "template <class Result> __device__ Result twice(Result v) { return 2 * v; }\n"
    box.write("site/cutlass_library/source/include/cutlass/twice.h", twice)
    source = '#include <cutlass/twice.h>\n#include "blas.h"\nstruct Result { blas_t handle; };\n'
    write(box, source + body("y[i] = twice(x[i])"))
    assert verify(box).code == 0


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_a_source_s_macros_do_not_reach_the_signature_probe(box, compiler):
    macros = "#define volatile\n#define uint unsigned int\n#define real float\n"
    source = "template <class T> __global__ void k(const T* x, T* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }"  # fmt: skip
    recipe = write(box, macros + source)
    box.write("k.toml", Path(recipe).read_text().replace("k(x, y)", "k<real>(x, y)"))
    assert box.run("compile", "k.toml", "--compiler", compiler).code == 0
