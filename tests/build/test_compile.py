import os
import textwrap
from pathlib import Path

import pytest

from kbuild.build.toolchain.cpp import find_kernels
from kbuild.build.toolchain.locate import cuda_roots
from kbuild.build.toolchain.mangling import plain_name

ONE = 'args = ["x: out f32[1]"]\nlaunch = { grid = 1, block = 1 }\n'
SCALE = """
    #include <cuda_fp16.h>
    namespace ns {
    template <class T, int N> __global__ void scale(T* x) { x[0] = x[N]; }
    __global__ void fill(float* x) { *x = 1; }
    __global__ void fill(int* x) { *x = 1; }
    __device__ void helper(__half* x) { *x = 1; }
    }
    namespace a { __global__ void twin(__half* x) {} }
    namespace b { __global__ void twin(__half* x) {} }
    namespace { __global__ void hidden(__half* x) {} }
    static __global__ void local(__half* x) {}
    extern "C" __global__ void plain(__half* x) {}
"""


@pytest.fixture(params=["nvrtc", "nvcc", pytest.param("pycuda", marks=pytest.mark.gpu)])
def compiler(request):
    return request.param


def calling(*calls):
    launches = ", ".join(f'{{ call = "{call}", grid = 1, block = 1 }}' for call in calls)
    return f'args = ["x: inout f16[9]"]\nvariants = {{ T = "f16" }}\nparams = {{ N = 2 }}\nlaunch = [{launches}]'


@pytest.mark.own_cache
def test_the_examples_compile(box, compiler):
    box.examples()
    outcome = box.json("compile", ".", "--compiler", compiler)
    assert (outcome.code, outcome.err, outcome.statuses) == (0, "", ["built"] * 7)


def test_names_resolve_without_extern_c(box, compiler):
    box.kernel(
        SCALE,
        calling(
            "ns::scale<__half, 4>(x)", "ns::scale<T, N * 4>(x)", "hidden(x)", "local", "plain(x)"
        ),
    )
    kernels = box.json("compile", "k.toml", "--compiler", compiler).only["kernels"]
    assert [k["name"] for k in kernels] == [
        "ns::scale<__half, 4>",
        "ns::scale<__half, 8>",
        "hidden",
        "local",
        "plain",
    ]
    assert kernels[0]["symbol"] == "_ZN2ns5scaleI6__halfLi4EEEvPT_"


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("ns::fill(x)", "the candidates are:\n  ns::fill(float* x)\n  ns::fill(int* x)"),
        ("twin(x)", "the candidates are:\n  a::twin(__half* x)\n  b::twin(__half* x)"),
        ("scale<T, 1>(x)", "did you mean `ns::scale`?"),
        ("ns::scale(x)", "its template arguments are missing"),
        ("plian(x)", "did you mean `plain`?"),
        ("ns::helper(x)", "not a defined __global__ function"),
    ],
)
def test_a_name_that_does_not_resolve(box, call, said):
    box.kernel(SCALE, calling(call))
    outcome = box.json("compile", "k.toml")
    assert (outcome.code, outcome.only["status"]) == (2, "failed")
    assert outcome.err.startswith("k.toml:5:21: error:")
    assert said in outcome.err


def test_the_only_kernel_is_found_even_if_a_macro_writes_it(box, compiler):
    box.kernel(
        "#define KERNEL(name) __global__ void name(float* x)\nnamespace n { KERNEL(made) { *x = 1; } }",
        ONE,
    )
    assert (
        box.json("compile", "k.toml", "--compiler", compiler).only["kernels"][0]["name"]
        == "n::made"
    )


def test_several_kernels_need_a_call(box):
    box.kernel("__global__ void a(float* x) {}\n__global__ void b(float* x) {}", ONE)
    outcome = box.run("compile", "k.toml")
    assert outcome.code == 2
    assert outcome.err.endswith("It has:\n  a(float* x)\n  b(float* x)\n")


@pytest.mark.own_cache
@pytest.mark.parametrize(
    ("arg", "parameter", "said"),
    [
        ("v: f64", "float a", "`v` is f64, but parameter 1 of `k` is `float a`"),
        ("v: i32", "float a", "`v` is i32, but parameter 1 of `k` is `float a`"),
        ("v: i32", "unsigned a", "`v` is i32, but parameter 1 of `k` is `unsigned a`"),
        ("v: f16[n]", "float* a", "`v` is f16[n], but parameter 1 of `k` is `float* a`"),
        (
            "v: f16[n]",
            "const __nv_bfloat16* a",
            "but parameter 1 of `k` is `const __nv_bfloat16* a`",
        ),
        ("v: i32[n]", "float4* a", "`v` is i32[n], but parameter 1 of `k` is `float4* a`"),
        ("v: i64[n]", "real* a", "is `real* a` (double*)"),
        ("v: f32[n]", "float a", "`v` is f32[n], but"),
        ("v: i64", "float* a", "`v` is i64, but"),
        ("v: f32", "float2 a", "give its members in `structs`"),
        ("v: f32", "float a, int b", "`k` takes 2 argument(s), and the recipe passes 1"),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused(box, arg, parameter, said):
    cuda = f'#include <cuda_bf16.h>\nusing real = double;\nextern "C" __global__ void k({parameter}) {{}}'
    box.kernel(cuda, f'args = ["{arg}"]\nlaunch = {{ grid = 1, block = 1 }}')
    for _ in ("built", "cached"):
        outcome = box.json("compile", "k.toml")
        assert (outcome.code, outcome.only["status"]) == (2, "failed")
        assert said in outcome.err


def test_what_fits_is_accepted_and_what_cannot_be_checked_is_said(box, compiler):
    box.kernel(
        """
        struct Pair { float a; int b; };
        enum class Mode : short { on };
        __global__ void k(const float4* __restrict__ v, volatile long* w, void* raw, Pair* pairs,
                          size_t n, Mode mode, bool flag, double half, float* none) {}
        """,
        """
        args = ["v: f32[n]", "w: out i64[n]", "raw: u8[n]", "pairs: f32[n, 2]"]
        launch = { call = "k(v, w, raw, pairs, n, 0, n > 1, n / 2, 0)", grid = 1, block = 1 }
        """,
    )
    outcome = box.run("compile", "k.toml", "--compiler", compiler)
    assert (outcome.code, outcome.err) == (
        0,
        "warning: the type of `raw` (u8[n]) cannot be checked: parameter 3 of `k` is `void* raw`\n"
        "warning: the type of `pairs` (f32[n, 2]) cannot be checked: parameter 4 of `k` is `Pair* pairs`\n",
    )


def test_an_error_points_at_the_template_line(box, compiler):
    box.write(
        "macros.j2", "{% macro use(name) %}\n  *x += 1;\n  *x += {{ name }};\n{% endmacro %}\n"
    )
    box.kernel(
        """
        {% from "macros.j2" import use %}
        {# two lines
           of comment #}
        __global__ void k(float* x) {
        {% for i in range(40) %}
          x[{{ i }}] = 0;
        {% endfor %}
          *x = oops;
        {{ use("other") }}
        }
        """,
        ONE,
    )
    outcome = box.run("compile", "k.toml", "--compiler", compiler)
    assert outcome.code == 1
    assert outcome.err.startswith(
        'k.cu.j2:8:8: error: identifier "oops" is undefined\n      *x = oops;\n           ^^^^\n'
        'macros.j2:3: error: identifier "other" is undefined\n'
    )


def test_an_error_or_warning_in_a_header_names_the_header(box, compiler):
    box.write("lib/h.cuh", "#pragma once\n__device__ void f() { int unused; }\n")
    box.kernel('#include "lib/h.cuh"\n__global__ void k(float* x) {}', ONE)
    assert box.run("compile", "k.toml", "--compiler", compiler).err.startswith(
        "lib/h.cuh:2: warning"
    )
    box.edit("lib/h.cuh", "int unused", "nothing")
    assert box.run("compile", "k.toml", "--compiler", compiler).err.startswith(
        "lib/h.cuh:2:23: error:"
    )


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("int a[{{ n }}];", "k.cu.j2:2:10: error: `n` is a run-time value"),
        ("{% if half > 2 %}{% endif %}", "`half` is a run-time value"),
        ("int a = {{ target.sms }};", "`target` is a run-time value"),
        ("int a = {{ BLOK }};", "did you mean `BLOCK`?"),
        ("int a[1][2] = {{1, 2}};", "put a space between the braces"),
        ("{% if %}", "bad template"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ('{% include "../outside.j2" %}', "outside.j2"),
        ('{{ error("no good") }}', "error: no good"),
    ],
)
def test_a_fault_in_a_template(box, line, said):
    box.write("../outside.j2", "")
    box.kernel(
        f"// first\n{line}\n",
        'params = { BLOCK = 1 }\nlet = { half = "n // 2" }\n' + ONE.replace("[1]", "[n]"),
    )
    outcome = box.run("render", "k.toml")
    assert (outcome.code, outcome.err[:10]) == (2, "k.cu.j2:2:")
    assert said in outcome.err


def test_values_print_as_cpp(box):
    box.kernel(
        '{{ T }} {{ T.size }} {{ T == "f16" }} {{ ON }} {{ arch }}',
        'variants = { T = "f16", ON = false }\n' + ONE,
    )
    assert box.run("render", "k.toml").out == "#include <cuda_fp16.h>\n__half 2 true false 90\n"


@pytest.mark.own_cache
def test_a_plain_source_gets_macros_that_spare_the_toolkits_headers(box, compiler):
    box.kernel(
        """
        #include <cuda_bf16.h>
        #include <cub/block/block_reduce.cuh>
        #ifndef BLOCK_THREADS
        #define BLOCK_THREADS 32
        #endif
        /*
        #define T int
        */
        static_assert(BLOCK_THREADS == 64 && sizeof(T) == 2 && __LINE__ == 9, "{{ not jinja }}");
        template <int N> __global__ void k(T* x) {}
        """,
        """
        args = ["x: T[1]"]
        variants = { T = "f16" }
        params = { BLOCK_THREADS = 64, N = 1 }
        launch = { call = "k<N>(x)", grid = 1, block = 1 }
        """,
        source="k.cu",
    )
    outcome = box.json("compile", "k.toml", "--compiler", compiler)
    assert (outcome.err, outcome.only["status"]) == ("", "built")


@pytest.mark.parametrize("line", ["#define BLOCK 256", "  #  undef BLOCK"])
def test_a_source_that_redefines_a_param_is_refused(box, line):
    box.kernel(
        f"// first\n{line}\n__global__ void k(float* x) {{}}",
        "params = { BLOCK = 256 }\n" + ONE,
        "k.cu",
    )
    outcome = box.run("compile", "k.toml")
    assert (outcome.code, outcome.err[:7]) == (2, "k.cu:2:")
    assert "the recipe defines `BLOCK`, and the source redefines it" in outcome.err
    box.edit("k.toml", "params", "defines = []\nparams")
    assert box.run("compile", "k.toml").code == 0


def test_wgmma_for_sm_90_suggests_sm_90a(box, compiler):
    box.kernel(
        '__global__ void k(float* x) {\n  asm volatile("wgmma.fence.sync.aligned;");\n}', ONE
    )
    outcome = box.run("compile", "k.toml", "--arch", "sm_90", "--compiler", compiler)
    assert (outcome.code, outcome.err[:10]) == (1, "k.cu.j2:2:")
    assert "--arch sm_90a" in outcome.err
    assert box.run("compile", "k.toml", "--arch", "sm_90a", "--compiler", compiler).code == 0


@pytest.mark.own_cache
def test_every_architecture_that_the_compiler_knows(box):
    box.examples()
    outcome = box.json(
        "compile", "dot.toml", "--arch", "sm_80,sm_86,sm_89,sm_90,sm_90a,sm_100a,sm_120,sm_99"
    )
    assert (outcome.code, outcome.statuses) == (3, ["built"] * 7 + ["not_run"])
    assert len({Path(result["cubin"]).read_bytes() for result in outcome.results[:7]}) == 7


def test_a_budget_fails_the_compile_even_from_the_cache(box):
    box.examples()
    assert box.run("compile", "dot.toml").code == 0
    box.edit("dot.toml", "registers = 64", "shared_bytes = 1000")
    outcome = box.json("compile", "dot.toml")
    assert (outcome.code, outcome.only["status"]) == (1, "failed")
    assert "`demo::partial<256>` uses 1024 shared bytes, over its budget of 1000" in outcome.err


def test_flags_reach_ptxas(box, compiler):
    cuda = """
        __global__ void k(float* x) {
          float held[64];
        #pragma unroll
          for (int i = 0; i < 64; ++i) held[i] = ((volatile float*)x)[i];
        #pragma unroll
          for (int i = 0; i < 64; ++i) ((volatile float*)x)[i] = held[63 - i];
        }
    """
    box.kernel(cuda, 'flags = ["--use_fast_math", "-maxrregcount 32", "-Xptxas -O2"]\n' + ONE)
    (kernel,) = box.json("compile", "k.toml", "--compiler", compiler).only["kernels"]
    assert kernel["registers"] == 32
    assert kernel["spill_bytes"] > 0 < kernel["stack_bytes"]


def test_nvrtc_explains_a_missing_host_header(box):
    box.kernel("#include <cstdint>\n__global__ void k(float* x) {}", ONE)
    assert "NVRTC has no host headers" in box.run("compile", "k.toml").err


@pytest.mark.own_cache
@pytest.mark.parametrize("name", ["nvrtc", "nvcc"])
def test_the_wheels_alone_can_compile(box, monkeypatch, name):
    wheels = [root for root in cuda_roots() if root.name == "cu13" and (root / "bin/nvcc").exists()]
    if not wheels:
        pytest.skip("NVIDIA's compiler wheels are not installed")
    folders = [folder for folder in os.get_exec_path() if not Path(folder, "nvcc").exists()]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    box.examples()
    findings = {f["name"]: f["found"] for f in box.json("doctor").json["findings"]}
    assert str(wheels[0]) in findings[name]
    assert box.json("compile", "saxpy.toml", "--compiler", name).statuses == ["built"]


@pytest.mark.own_cache
def test_each_shipped_header_compiles_alone(box):
    from kbuild.base import shipped

    headers = sorted(path.name for path in (shipped.TEMPLATES / "kbuild").glob("*.cuh"))
    box.kernel(
        "#include <kbuild/{{ H }}>\n__global__ void k(float* x) {}",
        f"variants = {{ H = {headers} }}\n" + ONE,
    )
    assert box.json("compile", "k.toml").statuses == ["built"] * len(headers)


def test_kernels_are_read_from_text():
    text = textwrap.dedent(
        """
        // __global__ void commented(int a) {}
        namespace a::b { struct S { int x; };
        template <class T> __global__ void __launch_bounds__((32), 1) k(Pair<T, int>* p, int n) {}
        }
        __global__ void declared_only(int);
        extern "C" { void __global__ last(void) { puts("__global__ void s() {"); } }
        """
    )
    assert list(map(str, find_kernels(text))) == ["a::b::k<...>(Pair<T, int>* p, int n)", "last()"]


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_ZN1a12_GLOBAL__N_11kIfEEvPT_", "a::k"),
        ("_Z1k4Pair", "k"),
        ("_ZL5table", "table"),
        ("c", "c"),
        ("_ZNK3Vec4normEv", "Vec::norm"),
        ("_ZNVKO3Vec4normEv", "Vec::norm"),
        ("_ZSt4sqrtf", "std::sqrt"),
        ("_Zpl3VecS_", "_Zpl3VecS_"),
    ],
)
def test_a_symbol_gives_its_name(symbol, name):
    assert plain_name(symbol) == name
