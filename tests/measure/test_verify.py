"""Kernels that try to fool the verifier. Each differs from a right one by a single edit."""

import re
import shlex
import textwrap
from xml.etree import ElementTree

import pytest
from conftest import EXAMPLES

from kbuild.build.toolchain.locate import find_program
from kbuild.device.machine import LocalMachine

SUM = """
    __global__ void k(const float* x, float* y, float* total, unsigned* count, int n) {
      __shared__ float part[64];
      float sum = 0;
      for (int i = threadIdx.x; i < n; i += 64) {
        sum += x[i];
        y[i] = x[i];
      }
      part[threadIdx.x] = sum;
      __syncthreads();
      if (threadIdx.x != 0) return;
      for (int i = 1; i < 64; ++i) sum += part[i];
      *total = sum;
    }
"""
SUM_RECIPE = """
    args = ["x: f32[n]", "y: out f32[n]", "total: out f32[1]"]
    scratch = ["count: u32[1]"]
    launch = { call = "k(x, y, total, count, n)", grid = 1, block = 64 }
    reference = { y = "x", total = "x.sum()" }
    cases = [{ n = 1000 }]
"""


def verify_edited(box, device, old, new, *options, recipe=SUM_RECIPE):
    box.kernel("#include <cuda_fp16.h>" + SUM.replace(old, new), recipe)
    assert old in SUM
    return box.json("verify", "k.toml", "--device", device, *options)


def first_failure(outcome, reason):
    """Return the first failed result, whose message must match the pattern `reason`."""
    assert outcome.code == 1, outcome.out + outcome.err
    failure = next(result for result in outcome.results if result["status"] == "fail")
    assert re.search(reason, failure["message"], re.DOTALL), failure["message"]
    return failure


def test_the_right_kernel_passes(box, device):
    outcome = verify_edited(box, device, "", "")
    assert (outcome.code, set(outcome.statuses)) == (0, {"pass"})
    assert [outcome.results[0][key] for key in ("device", "case", "seed", "message")] == [
        device,
        {"n": 1000},
        0,
        "",
    ]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            "y[i] = x[i];",
            "if (i != 700) y[i] = x[i];",
            "differs in 1 of 1000 elements; the worst is y[700]",
        ),
        ("*total = sum;", "", "probably never written"),
        ("*total = sum;", '*total = sum * nanf("");', "got nan"),
        ("y[i] = x[i];", "y[i] = x[i]; const_cast<float*>(x)[i] = 0;", "changed its input `x`"),
        ("y[i] = x[i];", "y[i] = x[i] == 2 ? 0 : x[i];", "x: ints"),
        ("y[i] = x[i];", "y[i] = fabsf(x[i]);", "`y` differs"),
        ("sum += x[i];", "sum = __half(sum) + __half(x[i]);", "`total` differs"),
        ("*total = sum;", "*total = sum; y[n] = 0;", "past the end of `y`"),
        ("*total = sum;", "*total = sum; y[-1] = 0;", "before the start of `y`"),
    ],
    ids=[
        "partly-written",
        "unwritten",
        "nan",
        "changes-input",
        "ties",
        "positive-only",
        "f16-sum",
        "overrun",
        "underrun",
    ],
)
def test_a_wrong_kernel_fails(box, device, old, new, said):
    first_failure(verify_edited(box, device, old, new), re.escape(said))


def test_reading_past_a_buffer_fails(box, device):
    outcome = verify_edited(box, device, "*total = sum;", "*total = sum + fmaxf(x[n], 0) * 1e-30f;")
    # A GPU shows only that the poison in the guard band has reached the result.
    reasons = {"cpu": "reads .* element 1000 of `x` .* out of bounds", "cuda": "`total` differs"}
    first_failure(outcome, reasons[device])


def test_relying_on_fresh_scratch_fails(box, device):
    outcome = verify_edited(box, device, "*total = sum;", "*total = sum + *count;")
    reasons = {"cpu": "reads .* `count` .* nothing has written", "cuda": "`total` differs"}
    first_failure(outcome, reasons[device])


def test_an_unwritten_output_that_equals_a_poison_fails(box, device):
    box.kernel(
        "__global__ void k(int* y) {}",
        'args = ["y: out i32[1]"]\nlaunch = { grid = 1, block = 1 }\nreference = { y = "-1" }',
    )
    outcome = box.json("verify", "k.toml", "--device", device)
    first_failure(outcome, "`y` differs .* probably never written.*launch 2 of")


def test_dropping_one_element_of_a_long_sum_fails(box, device):
    recipe = SUM_RECIPE.replace("n = 1000", "n = 300_000")
    dropping = "if (i != 299999 || x[i] != rintf(x[i])) sum += x[i];"
    outcome = verify_edited(box, device, "sum += x[i];", dropping, recipe=recipe)
    first_failure(outcome, "`total` differs .* x: ints")


def test_zeros_for_tiny_values_fail(box, device):
    recipe = SUM_RECIPE.replace('y = "x"', 'y = "x * 1e-12"')
    outcome = verify_edited(box, device, "y[i] = x[i];", "y[i] = 0;", recipe=recipe)
    first_failure(outcome, "`y` differs")


def count_the_calls_in_scratch(box, device, mark):
    recipe = SUM_RECIPE.replace("count: u32", f"count: {mark} u32")
    return verify_edited(box, device, "*total = sum;", "*total = sum + (*count)++;", recipe=recipe)


def test_zero_scratch_is_cleared(box, device):
    assert count_the_calls_in_scratch(box, device, "zero").code == 0


def test_clean_scratch_is_checked(box, device):
    outcome = count_the_calls_in_scratch(box, device, "clean")
    first_failure(outcome, "left the `clean` scratch `count` non-zero")


def test_right_only_on_the_first_launch_fails(box, device):
    box.kernel(
        "__device__ int calls;\n__global__ void k(const float* x, float* y) { *y = *x + calls++; }",
        'args = ["x: f32[1]", "y: out f32[1]"]\nlaunch = { grid = 1, block = 1 }\nreference = { y = "x" }',
    )
    first_failure(box.json("verify", "k.toml", "--device", device), "`y` differs .*launch 2 of")


def test_the_replay_command_gives_the_same_failure(box, device):
    recipe = SUM_RECIPE.replace("{ n = 1000 }", '{ n = [9, 1000] }, { n = 1000, x = "ones" }')
    edit = ("y[i] = x[i];", "y[i] = x[i] + (i == 700);")
    outcome = verify_edited(box, device, *edit, "--seed", 5, recipe=recipe)
    failure = first_failure(outcome, r"the worst is y\[700\]")
    again = box.json(*shlex.split(failure["replay"])[1:])
    assert (again.only["status"], again.only["seed"]) == ("fail", 5)
    assert again.only["message"].splitlines()[0] in failure["message"]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("*(volatile int*)8 = 1;", "address 0x8, which is out of bounds|illegal memory access"),
        ('long long t, s = 0; do { asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t)); s = s ? s : t; } while (t - s < NANOSECONDS);', "did not end within 2 s"),
    ],
    ids=["fault", "hang"],
)  # fmt: skip
def test_a_fault_or_a_hang_costs_one_case(box, device, fault, said):
    recipe = SUM_RECIPE.replace("n = 1000", "n = [5, 6, 7]")
    # On a GPU the hang ends by itself, so that it cannot hold a shared card.
    fault = fault.replace("NANOSECONDS", "20e9" if device == "cuda" else "1e18")
    outcome = verify_edited(
        box,
        device,
        "*total = sum;",
        f"*total = sum; if (n == 6) {{ {fault} }}",
        "--timeout",
        2,
        recipe=recipe,
    )
    assert outcome.statuses[:3] == ["pass", "fail", "pass"]
    first_failure(outcome, said)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (', total = "x.sum()"', "", "`total` has no reference"),
        ("cases = [{ n = 1000 }]", "", "`cases` has nothing"),
    ],
)
def test_what_cannot_be_checked_is_not_a_pass(box, device, old, new, said):
    outcome = verify_edited(box, device, "", "", recipe=SUM_RECIPE.replace(old, new))
    assert (outcome.code, set(outcome.statuses)) == (3, {"not_run"})
    assert said in outcome.err


@pytest.mark.parametrize(
    "compiler", ["nvrtc", "nvcc", pytest.param("pycuda", marks=pytest.mark.gpu)]
)
def test_the_examples_pass(box, device, compiler):
    outcome = box.run("verify", EXAMPLES, "--device", device, "--compiler", compiler)
    assert (outcome.code, outcome.err) == (0, ""), outcome.out


def test_the_sm_80_code_passes(box, device):
    assert (
        box.run(
            "verify", "row_max", "col_sum", "--set", "T=f16", "--arch", "sm_80", "--device", device
        ).code
        == 0
    )


def test_edge_sizes_find_what_round_sizes_hide_and_the_case_is_shrunk(box, device):
    recipe = SUM_RECIPE.replace("n = 1000", "n = 1024")
    edit = ("i < n; i += 64", "i < (n > 40 ? n / 64 * 64 : n); i += 64")
    assert verify_edited(box, device, *edit, "--no-edges", recipe=recipe).statuses == ["pass"]
    failure = first_failure(
        verify_edited(box, device, *edit, recipe=recipe), "`y` differs in 63 of 63"
    )
    assert (failure["edge"], failure["case"], failure["shrunk"]["case"]) == (
        True,
        {"n": 63},
        {"n": 41},
    )
    replayed = box.json(*shlex.split(failure["shrunk"]["replay"])[1:])
    assert replayed.results == [first_failure(replayed, "`y` differs in 41 of 41")]


def test_edge_sizes_follow_the_tiles_and_stay_within_require(box, device):
    recipe = 'params = { ITEMS = 3 }\nrequire = ["n % 4 == 0", "n < 196"]\n' + textwrap.dedent(
        SUM_RECIPE
    ).replace("1000", "8")
    sizes = [
        result["case"]["n"] for result in verify_edited(box, device, "", "", recipe=recipe).results
    ]
    assert {60, 64, 68, 188, 192} <= set(sizes)
    assert all(size % 4 == 0 and size < 196 for size in sizes)


def test_stated_tile_sizes_replace_the_guesses(box):
    recipe = 'params = { ITEMS = 3 }\ntile_sizes = { n = "7 * ITEMS" }\n' + textwrap.dedent(
        SUM_RECIPE
    )
    results = verify_edited(box, "cpu", "", "", recipe=recipe.replace("1000", "8")).results
    sizes = {each["case"]["n"] for each in results if each["edge"]}
    assert {20, 21, 22, 43} <= sizes and not sizes & {31, 32, 33, 63, 191}
    box.edit("k.toml", '{ n = "7', '{ m = "7')
    outcome = box.run("verify", "k.toml")
    assert outcome.code == 2 and "`m`" in outcome.err


def test_all_params_checks_every_configuration(box, device):
    box.examples()
    box.edit("saxpy.cu", "i < n", "i < n - (BLOCK == 512)")
    command = ("verify", "saxpy.toml", "--set", "n=100", "--device", device)
    assert box.json(*command).statuses == ["pass"]
    outcome = box.json(*command, "--all-params")
    statuses = [(result["params"]["BLOCK"], result["status"]) for result in outcome.results]
    assert statuses == [(256, "pass"), (128, "pass"), (512, "fail")]
    first_failure(outcome, r"the worst is y\[99\]")


@pytest.mark.parametrize("jobs", [1, 2])
def test_many_configurations_share_the_cores_and_keep_their_own_verdicts(box, jobs):
    source = "__global__ void k(int* y) { *y = {{ N }} == 5; }"
    recipe = """
        args = ["y: out i32[1]"]
        params = { N = [0, 1, 2, 3, 4, 5, 6, 7] }
        compiler = "nvrtc"
        launch = { grid = 1, block = 1 }
        reference = { y = "ref.py:y" }
        cases = [{}]"""
    box.kernel(source, recipe)
    box.write("ref.py", "import os\ndef y():\n    open(f'{os.getpid()}.pid', 'w').close()\n    return [0]")  # fmt: skip
    outcome = box.json("verify", "k.toml", "--device", "cpu", "--all-params", "--jobs", jobs)
    found = [(each["params"]["N"], each["status"], each["device_name"]) for each in outcome.results]
    assert found == [(n, "fail" if n == 5 else "pass", "the CPU device") for n in range(8)]
    assert len(list(box.folder.glob("*.pid"))) == jobs


@pytest.mark.parametrize(("per_block", "large"), [(1, [129]), (4, [31, 32, 33, 63, 64, 65, 129])])
def test_a_batch_of_products_has_edges_only_if_a_block_takes_several(box, per_block, large):
    source = f"""
        __global__ void k(const float* a, const float* b, float* c, int batch) {{
          const int i = blockIdx.x * {per_block} + threadIdx.x;
          if (threadIdx.x < {per_block} && i < batch) c[i] = a[i] * b[i];
        }}"""
    recipe = f"""
        args = ["a: f32[batch, m, k]", "b: f32[batch, k, n]", "c: out f32[batch, m, n]"]
        require = "m == 1 and n == 1 and k == 1"
        flops = "2 * batch * m * n * k"
        launch = {{ call = "k(a, b, c, batch)", grid = "cdiv(batch, {per_block})", block = 64 }}
        reference = {{ c = "a @ b" }}
        cases = [{{ batch = 2, m = 1, n = 1, k = 1 }}]"""
    box.kernel(source, recipe)
    outcome = box.json("verify", "k.toml", "--device", "cpu")
    sizes = [each["case"]["batch"] for each in outcome.results if each["edge"]]
    assert (outcome.code, [size for size in sizes if size > 17]) == (0, large)


def test_junit_has_every_case_and_keeps_text_as_text(box, device):
    box.write("broken.toml", "args = '<&\x7f'")
    recipe = 'name = "a<b&\'c"\n' + textwrap.dedent(SUM_RECIPE).replace("1000", "[1, 2]")
    verify_edited(
        box,
        device,
        "*total = sum;",
        "*total = sum + (n == 2);",
        "broken.toml",
        "--no-edges",
        "--junit",
        "out/j.xml",
        recipe=recipe,
    )
    root = ElementTree.parse("out/j.xml").getroot()
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert root[0].get("name") == "a<b&'c"
    assert "`total` differs" in root.find(".//failure").text
    assert "replay: kbuild verify k.toml" in root.find(".//failure").text


def test_a_crashed_worker_costs_one_case(box, device):
    box.write("ref.py", "import os\ndef y(x, n):\n    return os.abort() if n == 2 else x\n")
    recipe = SUM_RECIPE.replace("1000", "[1, 2, 3]").replace('y = "x"', 'y = "ref.py:y"')
    outcome = verify_edited(box, device, "", "", "--no-edges", recipe=recipe)
    assert (outcome.code, outcome.statuses) == (3, ["pass", "not_run", "pass"])


def test_auto_says_when_it_uses_the_cpu_and_never_hides_a_broken_gpu(box, monkeypatch):
    command = (
        "verify",
        "saxpy",
        "--set",
        "T=f32",
        "--set",
        "n=1",
        "--set",
        "x=auto",
        "--set",
        "y=auto",
    )
    box.machine = LocalMachine()
    box.machine.has_gpu = lambda: False
    outcome = box.json(*command)
    assert (outcome.code, outcome.only["device"], "CPU device" in outcome.err) == (0, "cpu", True)
    box.machine.has_gpu = lambda: True
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    outcome = box.json(*command)
    assert (outcome.code, outcome.only["device"], outcome.only["status"]) == (3, "cuda", "not_run")


def test_sanitize_on_the_cpu_is_not_a_pass(box):
    assert verify_edited(box, "cpu", "", "", "--sanitize", "--no-edges").statuses == ["not_run"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("", "", None),
        ("*total = sum;", "*total = sum; *count = *(volatile unsigned*)(x + n);", "memcheck"),
        (
            "__syncthreads();",
            "__syncthreads(); ((volatile float*)part)[0] = threadIdx.x;",
            "racecheck",
        ),
    ],
)
def test_sanitize_finds_what_the_results_hide(box, old, new, said):
    if not find_program("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    outcome = verify_edited(box, "cuda", old, new, "--sanitize", "--no-edges")
    assert outcome.statuses == ["fail" if said else "pass"], outcome.err
    if said:
        assert said in outcome.only["message"] and "k.cu.j2:" in outcome.only["message"]


def test_a_missing_barrier_fails(box, device):
    options = ["--sanitize"] if device == "cuda" else []
    outcome = verify_edited(box, device, "__syncthreads();", "", "--no-edges", *options)
    # On a GPU the race may spoil the result, and then the sanitizer is not needed.
    reasons = {"cpu": "shared array `part`.* barrier", "cuda": "racecheck|`total` differs"}
    first_failure(outcome, reasons[device])
