"""`kbuild inspect`, and what a broken budget says."""

import pytest

SOURCE = """
    #include <kbuild/pack.cuh>
    __global__ void k(const float* x, float* y, int at) {
      using Pack = kb::Pack<float, {{ WIDTH }}>;
      reinterpret_cast<Pack*>(y)[threadIdx.x] = reinterpret_cast<const Pack*>(x)[threadIdx.x];
    }
"""
RECIPE = """
    version = "1.0.0"
    args = ["x: f32[128]", "y: out f32[128]", "at: i32"]
    params = { WIDTH = [4, 1] }
    launch = { grid = 1, block = 32 }
"""
INDEXED = """
    __global__ void k(const float* x, float* y, int at) {
      float values[512];
      for (int i = 0; i < 512; ++i) values[i] = x[i % 64];
      y[0] = values[at];
    }
"""


def test_it_shows_resources_and_load_widths(box):
    box.kernel(SOURCE, RECIPE)
    (kernel,) = box.json("inspect", "k.toml").only["kernels"]
    (compiled,) = box.json("compile", "k.toml").only["kernels"]
    assert kernel["registers"] == compiled["registers"] > 0
    assert (kernel["global_loads"], kernel["global_stores"]) == ({"128": 1}, {"128": 1})
    assert "    global loads   1 x 32-bit" in box.run("inspect", "k.toml", "--set", "WIDTH=1").out


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_code_stands_beside_its_source(box, compiler):
    box.kernel(SOURCE, RECIPE)
    arguments = ("inspect", "k.toml", "--ptx", "--sass", "--compiler", compiler)
    (kernel,) = box.json(*arguments).only["kernels"]
    for language, store in (("ptx", "st.global.v4"), ("sass", "STG.E.128")):
        (passage,) = [p for p in kernel[language] if any(store in line for line in p["code"])]
        assert (passage["line"], passage["source"][:24]) == (4, "reinterpret_cast<Pack*>(")
    assert "      k.cu.j2:4: reinterpret_cast<Pack*>(y)" in box.run(*arguments).out


def test_it_names_tensor_core_instructions(box):
    (kernel,) = box.json("inspect", "gemm_bf16", "--set", "EPILOGUE=none", "--kernel", "gemm").only["kernels"]  # fmt: skip
    assert kernel["tensor_core"]["HGMMA.64x256x16.F32.BF16"] == 4
    assert "UTMALDG.2D.MULTICAST" in kernel["bulk_copies"]
    assert box.run("inspect", "gemm_bf16", "--set", "EPILOGUE=none", "--kernel", "gem_").code == 2


def test_diff_compares_configurations(box):
    box.kernel(SOURCE, RECIPE)
    both = ("inspect", "k.toml", "--diff", "--set", "WIDTH=4", "--set", "WIDTH=1")
    outcome = box.run(*both, "--sass")
    assert outcome.code == 0
    assert "    global loads   1 x 128-bit  ->  1 x 32-bit" in outcome.out
    assert "      -LDG.E.128 R, desc[UR][R.64]\n" in outcome.out
    assert {"global_loads", "global_stores"} <= set(box.json(*both).json["diff"][0]["changed"])
    alone = box.run("inspect", "k.toml", "--diff")
    assert (alone.code, "this selects 1" in alone.err) == (2, True)


@pytest.mark.own_cache
def test_diff_compares_versions(box):
    box.kernel(SOURCE, RECIPE)
    box.run("compile", "k.toml")
    box.edit("k.toml", "1.0.0", "1.1.0")
    assert "the same machine code" in box.run("inspect", "k@1.0.0", "k", "--diff").out
    box.edit("k.cu.j2", "{{ WIDTH }}", "2")
    outcome = box.json("inspect", "k.toml@1.0.0", "k.toml", "--diff")
    assert [(r["version"], r["kernels"][0]["global_loads"]) for r in outcome.results] == [
        ("1.0.0", {"128": 1}),
        ("1.1.0", {"64": 1}),
    ]
    missing = box.run("inspect", "k@0.9", "k", "--diff")
    assert (missing.code, "hint: it has 1.0.0, 1.1.0" in missing.err) == (2, True)


def test_a_budget_names_the_line_that_put_an_array_in_local_memory(box):
    box.kernel(INDEXED, RECIPE + "    budget = { stack_bytes = 0 }")
    outcome = box.run("compile", "k.toml")
    assert outcome.code == 1
    assert outcome.err == (
        "k.toml:6:26: error: `k` uses 2048 stack bytes, over its budget of 0\n"
        "    budget = { stack_bytes = 0 }\n"
        "                             ^\n"
        "k.cu.j2:4:10: `values` (line 2) is in local memory because it has a run-time index here\n"
        "      y[0] = values[at];\n"
        "             ^^^^^^\n"
    )
    looked = box.json("inspect", "k.toml")  # it must work on what is over budget
    assert [cause["line"] for cause in looked.only["kernels"][0]["local_memory"]] == [4]


def test_an_array_whose_address_is_passed_on(box):
    helper = "__device__ __noinline__ float pick(float* all, int at) { return all[at]; }"
    box.kernel(helper + INDEXED.replace("values[at]", "pick(values, at)"), RECIPE)
    (kernel,) = box.json("inspect", "k.toml").only["kernels"]
    assert kernel["local_memory"]
    assert {cause["line"] for cause in kernel["local_memory"]} <= {1, 5}


@pytest.mark.parametrize(
    ("budget", "said"),
    [
        ("registers = 31", "uses 32 registers, over its budget of 31"),
        ("shared_bytes = 100", "uses 512 shared bytes, over its budget of 100"),
        ("spill_bytes = 0", "k.cu.j2:4:3: registers are spilled here"),
    ],
)
def test_each_budget_fails_the_compile(box, budget, said):
    box.kernel(
        """
        __global__ void __launch_bounds__(1024, 2) k(const float* x, float* y, int at) {
          __shared__ volatile float s[128]; float v[64];
        #pragma unroll
          for (int i = 0; i < 64; ++i) v[i] = ((const volatile float*)x)[i];
          s[at] = 0;
        #pragma unroll
          for (int i = 0; i < 64; ++i) ((volatile float*)y)[i] = v[i];
        }
        """,
        RECIPE + f"    budget = {{ {budget} }}",
    )
    outcome = box.run("compile", "k.toml")
    assert outcome.code == 1
    assert said in outcome.err
