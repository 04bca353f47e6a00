"""The 8-bit floats, from the signature check to verify's verdict."""

from pathlib import Path

import ml_dtypes
import pytest

from kbuild.runtime.dtypes import DTYPES

FP8 = ["f8e4m3", "f8e5m2"]
LAUNCH = 'launch = { grid = "cdiv(n, 64)", block = 64 }\n'


def elementwise(box, parameters, statement, args, reference, case="", header=""):
    box.kernel(
        f"""{header}
        __global__ void k({parameters}, int n) {{
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < n) {{ {statement} }}
        }}
        """,
        f'args = {[*args, "n: i32"]}\nreference = {{ y = "{reference}" }}\n'
        f"cases = [{{ n = 500{case} }}]\n{LAUNCH}",
    )


def verify(box, device):
    return box.json("verify", "k", "--no-edges", "--device", device)


@pytest.mark.parametrize("name", [name for name in DTYPES if DTYPES[name].kind == "float"])
def test_the_table_gives_each_floats_range(name):
    dtype = DTYPES[name]
    limits = ml_dtypes.finfo(dtype.numpy)
    assert dtype.largest == float(limits.max)
    assert 2.0**dtype.least_exponent == float(limits.smallest_normal)


@pytest.mark.parametrize("dtype", FP8)
def test_a_copy_passes_on_special_data(box, device, dtype):
    ctype = DTYPES[dtype].ctype
    args = [f"x: {dtype}[n]", f"y: out {dtype}[n]"]
    data = ', x = ["auto", "nan", "inf", "neg_inf", "rng.normal(size=shape) * 1e3"]'
    elementwise(box, f"const {ctype}* x, {ctype}* y", "y[i] = x[i];", args, "x", data)
    outcome = verify(box, device)
    assert (outcome.code, outcome.err, outcome.statuses) == (0, "", ["pass"] * 5)


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("y[i] = T(float(a) * float(x[i]));", ""),
        ("y[i] = x[i];", "`y` differs in"),
        ("if (i != 7) y[i] = T(float(a) * float(x[i]));", "it still holds the poison"),
    ],
    ids=["right", "unscaled", "unwritten"],
)
def test_scaling_by_an_fp8_scalar(box, device, dtype, statement, said):
    args = [f"a: {dtype}", f"x: {dtype}[n]", f"y: out {dtype}[n]"]
    alias = f"using T = {DTYPES[dtype].ctype};"
    elementwise(box, "T a, const T* x, T* y", statement, args, "a * x", ", a = 1.3", alias)
    outcome = verify(box, device)
    assert outcome.code == (1 if said else 0), outcome.out
    assert said in outcome.out


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize(
    ("value", "is_right"),
    [("v", True), ("fabsf(v) < LEAST_NORMAL ? 0.f : v", False), ("fminf(v, 240.f)", False)],
    ids=["right", "flushes", "saturates-early"],
)
def test_quantising_from_below_to_beyond_the_range(box, device, dtype, value, is_right):
    own = DTYPES[dtype]
    elementwise(
        box,
        f"const float* x, {own.ctype}* y",
        f"float v = x[i]; y[i] = {own.ctype}({value});",
        ["x: f32[n]", f"y: out {dtype}[n]"],
        "x",
        ', x = "rng.normal(size=shape) * 2.0 ** rng.integers(-20, 20, shape)"',
        f"#define LEAST_NORMAL {2.0**own.least_exponent}f",
    )
    outcome = verify(box, device)
    assert outcome.code == (0 if is_right else 1), outcome.out
    assert ("`y` differs in" in outcome.out) != is_right


def compile_call(box, parameter, arg, compiler="nvrtc"):
    box.kernel(
        f"#include <cuda_fp8.h>\n__global__ void k({parameter} x) {{}}",
        f'args = ["x: {arg}"]\ncompiler = "{compiler}"\nlaunch = {{ grid = 1, block = 1 }}',
        source="k.cu",
    )
    return box.run("compile", "k")


@pytest.mark.parametrize(
    ("parameter", "arg", "compiler"),
    [
        ("const __nv_fp8x2_e4m3*", "f8e4m3[n]", "nvrtc"),
        ("__nv_fp8x4_e5m2*", "float8_e5m2[n]", "nvcc"),
    ],
)
def test_a_vector_takes_a_buffer_of_its_elements(box, parameter, arg, compiler):
    outcome = compile_call(box, parameter, arg, compiler)
    assert (outcome.code, outcome.err) == (0, "")


@pytest.mark.parametrize(
    ("parameter", "arg", "hint"),
    [
        ("__nv_fp8_e5m2*", "f8e4m3[n]", "declare it as f8e5m2"),
        ("__nv_fp8x4_e4m3*", "f8e5m2[n]", "declare it as f8e4m3"),
        ("__nv_fp8_e4m3", "f8e5m2", "declare it as f8e4m3"),
        ("float*", "f8e4m3[n]", "declare it as f32"),
    ],
)
def test_another_type_is_refused(box, parameter, arg, hint):
    outcome = compile_call(box, parameter, arg)
    assert outcome.code == 2 and hint in outcome.err


def test_a_recipe_that_declares_no_fp8_may_pass_bytes_and_choose_an_overload(box):
    box.kernel(
        """
        #include <cuda_fp8.h>
        __global__ void k(float* x) {}
        __global__ void k(__nv_fp8_e4m3* x) {}
        """,
        'args = ["x: u8[n]"]\nlaunch = { call = "k(x)", grid = 1, block = 1 }',
        source="k.cu",
    )
    outcome = box.run("compile", "k")
    assert outcome.code == 0 and "the type of `x` (u8[n]) cannot be checked" in outcome.err


@pytest.mark.parametrize(
    ("source", "launch", "use"),
    [("k.cu", "k<F>(x)", "0"), ("k.cu", "k<0>(x)", "F"), ("k.cu.j2", "k<0>(x)", "{{ F }}")],
    ids=["template-argument", "macro", "jinja"],
)
def test_a_recipe_that_declares_no_fp8_may_use_the_names_as_text(box, source, launch, use):
    box.kernel(
        f"enum {{ f8e4m3, f8e5m2 }};\ntemplate <int N> __global__ void k(int* x) {{ *x = N + {use}; }}",
        'args = ["x: out i32[1]"]\nvariants = { F = "f8e5m2" }\ncompiler = "nvrtc"\n'
        f'launch = {{ call = "{launch}", grid = 1, block = 1 }}',
        source=source,
    )
    outcome = box.run("compile", "k")
    assert (outcome.code, outcome.err) == (0, "")


@pytest.mark.parametrize("name", FP8)
@pytest.mark.parametrize(
    "declaration",
    [
        'args = ["y: out i32[1]"]\nparams = { NAME = 7 }\ndefines = []\ncases = [{}]',
        'args = ["y: out i32[1]"]\nlet = { NAME = "3 + 4" }\ncases = [{}]',
        'args = ["y: out i32[cdiv(NAME, 8)]"]\ncases = [{ NAME = 7 }]',
        'args = ["y: out i32[1]", "NAME: i32"]\ncases = [{ NAME = 7 }]',
    ],
    ids=["param", "let", "dimension", "argument"],
)
def test_a_recipe_may_declare_the_name_of_an_fp8_dtype(box, name, declaration):
    recipe = f"""{declaration}
require = ["NAME == 7"]
compiler = "nvrtc"
launch = {{ call = "k(y, 2 * NAME)", grid = 1, block = 1 }}
reference = {{ y = "np.full(1, NAME + 7)" }}"""
    box.kernel("__global__ void k(int* y, int a) { *y = a; }", recipe.replace("NAME", name))
    assert box.json("verify", "k", "--device", "cpu", "--no-edges").only["status"] == "pass"


def test_a_buffer_may_have_the_name_of_an_fp8_dtype(box):
    box.kernel(
        "__global__ void k(int* y) { *y = 7; }",
        'args = ["f8e4m3: out i32[1]"]\ncases = [{}]\ncompiler = "nvrtc"\n'
        'launch = { grid = 1, block = 1 }\nreference = { f8e4m3 = "np.full(1, 7)" }',
    )
    assert box.json("verify", "k", "--device", "cpu").only["status"] == "pass"


@pytest.mark.parametrize(("dtype", "grid", "argument"), [("f8e4m3", 3, "true"), ("f16", 5, "false")])  # fmt: skip
def test_an_undeclared_fp8_name_is_the_dtype(box, dtype, grid, argument):
    box.kernel(
        "template <bool B> __global__ void k(void* x, void* y) {}",
        'args = ["x: f8e4m3[n]", "y: out T[n * sizeof(f8e5m2)]"]\n'
        'variants = { T = ["f8e4m3", "f16"] }\nrequire = ["sizeof(f8e4m3) == 1"]\n'
        'launch = { call = "k<T == f8e4m3>(x, y)", grid = "3 if T == f8e4m3 else 5", block = 1 }',
    )
    (launch,) = box.json("plan", "k", "--set", f"T={dtype}", "--set", "n=4").only["launches"]
    assert (launch["kernel"], launch["grid"]) == (f"k<{argument}>", [grid, 1, 1])


def test_init_drafts_fp8_arguments(box):
    box.write(
        "q.cu",
        """
        #include <cuda_fp8.h>
        __global__ void q(const __nv_fp8x4_e4m3* x, __nv_fp8_e5m2* y, __nv_fp8_e5m2 a, int n) {
          if (threadIdx.x < n) y[threadIdx.x] = a;
        }
        """,
    )
    assert box.run("init", "q.cu").code == 0
    draft = Path("q.toml").read_text()
    assert all(arg in draft for arg in ("x: f8e4m3[4 * n]", "y: out f8e5m2[n]", "a: f8e5m2"))
    outcome = box.run("compile", "q")
    assert (outcome.code, outcome.err) == (0, "")
