"""A reference may be another recipe, or the same one at a git revision."""

import re
import shlex
import subprocess

import pytest

PLAIN = """
    __global__ void plain(const float* a, const float* v, float* out, int m, int k) {
      int row = blockIdx.x * 32 + threadIdx.x;
      if (row >= m) return;
      float sum = 0;
      for (int i = 0; i < k; ++i) sum += a[row * k + i] * v[i];
      out[row] = sum;
    }
"""
PLAIN_RECIPE = """
    source = "plain.cu"
    compiler = "nvrtc"
    args = ["a: f32[m, k]", "v: f32[k]", "out: out f32[m]"]
    launch = { call = "plain(a, v, out, m, k)", grid = "cdiv(m, 32)", block = 32 }
    cases = [{ m = 4, k = 4 }]
"""
# It sums in another order, and has other names. Each value of `bug` plants a fault.
FAST = """
    #include <cuda_fp16.h>
    template <class T> __global__ void k(const T* x, const T* w, T* y, int cols, int bug) {
      float sum = 0;
      for (int i = threadIdx.x; i < cols - (bug == 1); i += 32) {
        sum += float(x[blockIdx.x * cols + i]) * float(w[i]);
      }
      for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
      if (bug == 2) sum *= 1.0002f;
      if (bug == 3) sum = __half2float(__float2half_rz(sum));
      if (threadIdx.x == 0) y[blockIdx.x] = T(sum);
    }
"""
FAST_RECIPE = """
    compiler = "nvrtc"
    args = ["x: T[rows, cols]", "w: T[cols]", "y: out T[rows]"]
    variants = { T = ["f32", "f16"] }
    let = { bug = 0 }
    launch = { call = "k<T>(x, w, y, cols, bug)", grid = "rows", block = 32 }
    cases = [{ rows = 100, cols = 333 }]
"""


@pytest.fixture
def pair(box):
    box.write("plain.cu", PLAIN)
    box.write("plain.toml", PLAIN_RECIPE)
    box.kernel(
        FAST,
        FAST_RECIPE + '    reference = "recipe:plain"\n    bench = [{ rows = 8, cols = 64 }]\n',
        "k.cu",
    )


def verify(box, *options, device="cpu"):
    return box.json("verify", "k.toml", "--device", device, *options)


def quickly(box, *options, device="cpu"):
    return verify(box, "--no-edges", "--set", "T=f32", *options, device=device)


def pack(box):
    return box.run("pack", "k.toml", "--set", "T=f32", "--arch", "sm_90", "--out", "dist")


def commit():
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "A", "--allow-empty"]):
        subprocess.run(["git", *words], check=True)


def test_a_fast_kernel_passes_against_the_plain_one_until_that_changes(box, pair):
    box.edit("k.toml", "100, cols = 333", "3, cols = 40")
    outcome = verify(box, "--set", "T=f32")
    assert (outcome.code, set(outcome.statuses)) == (0, {"pass"}), outcome.out
    assert pack(box).code == 0
    box.edit("plain.cu", "sum = 0", "sum = 1")
    refused = pack(box)
    assert refused.code and "`recipe:plain` has changed since its pass" in refused.err


def test_it_passes_on_either_device(box, pair, device):
    assert verify(box, "--no-edges", device=device).statuses == ["pass", "pass"]


@pytest.mark.parametrize(("bug", "dtype"), [(1, "f16"), (2, "f32"), (3, "f16")])
def test_a_planted_bug_is_caught(box, pair, bug, dtype):
    box.edit("k.toml", "bug = 0", f"bug = {bug}")
    result = verify(box, "--set", f"T={dtype}", "--no-edges").only
    assert result["status"] == "fail"
    assert "those of `recipe:plain`, with `x` as its `a`, `w` as its `v`" in result["message"]


@pytest.mark.parametrize(
    ("file", "old", "new", "code", "said"),
    [
        ("k.toml", "recipe:plain", "recipe:plain.tom", 2, "no recipe is named `plain.tom`"),
        ("k.toml", "recipe:plain", "git:", 2, "`git:` needs a name"),
        ("k.toml", "recipe:plain", "git:HEAD", 2, "git cannot read the history"),
        ("plain.toml", "cases", 'reference = "recipe:k"\ncases', 2, "cycle: k -> plain -> k"),
        ("plain.toml", "cases", 'require = ["k < 9"]\ncases', 3, "gives no values.*k < 9"),
        ("plain.toml", "cdiv(m, 32)", "1", 3, "never wrote 68 of the elements of `out`"),
        ("plain.toml", "m, k)", "m, k + 1)", 3, "gives no values for this case: in `plain`"),
        ("plain.toml", "v: f32[k]", "v: f32[k + 1]", 3, r"its `v` is f32\[334\]"),
        ("plain.toml", '"out: ', '"b: f32[k]", "out: ', 3, "it needs the input `a`"),
    ],
)
def test_what_is_wrong_with_a_reference_is_no_verdict(box, pair, file, old, new, code, said):
    box.edit(file, old, new)
    outcome = quickly(box)
    assert outcome.code == code and re.search(said, outcome.err), outcome.err
    assert not list(box.cache.rglob("fail-*.json"))


def test_a_reference_that_costs_the_gpu_its_context_is_no_verdict(box, pair, any_gpu):
    box.edit("plain.toml", "m, k)", "m, k + 10000000)")
    outcome = quickly(box, device="cuda")
    assert (outcome.code, outcome.statuses) == (3, ["not_run"]), outcome.out
    assert "`recipe:plain` gives no values" in outcome.err


def test_added_cases_that_the_reference_refuses_are_left_out_with_a_warning(box, pair):
    box.edit("plain.toml", "cases", 'require = ["k > 40"]\ncases')
    outcome = verify(box, "--set", "T=f32", "--set", "rows=2")
    assert outcome.code == 0 and "were not compared" in outcome.err
    assert min(result["case"]["cols"] for result in outcome.results) > 40


def test_an_option_names_the_reference_for_one_run(box, pair):
    box.edit("k.toml", 'reference = "recipe:plain"', "")
    assert quickly(box, "--against-recipe", "plain").code == 0
    box.edit("k.toml", "bug = 0", "bug = 1")
    replay = quickly(box, "--against-recipe", "plain").only["replay"]
    assert box.run(*shlex.split(replay)[1:]).code == 1
    assert not list(box.cache.rglob("fail-*.json"))


def test_a_revision_checks_a_change_and_never_itself(box, pair):
    box.edit("k.toml", "recipe:plain", "git:HEAD")
    box.edit("k.toml", "100, cols = 333", "3, cols = 40")
    commit()
    box.edit("k.cu", "float sum", "// a comment\nfloat sum")
    same = verify(box, "--set", "T=f32", "--set", "rows=3")
    assert (same.code, set(same.statuses)) == (3, {"not_run"})
    assert "has the same code and launches" in same.err

    box.edit("k.cu", "step = 16; step; step /= 2", "step = 1; step < 32; step *= 2")
    assert verify(box, "--set", "T=f32").code == 0 and pack(box).code == 0
    commit()
    assert "`git:HEAD` has changed since its pass" in pack(box).err
    box.edit("k.toml", "bug = 0", "bug = 1")
    assert quickly(box, "--against-ref", "HEAD~1").code == 1
    assert "git knows no revision `nil`" in quickly(box, "--against-ref", "nil").err


def test_bench_and_tune_check_against_a_recipe(box, pair, simulated):
    options = ("k.toml", "--set", "T=f32")
    box.edit("k.toml", "let = { bug = 0 }", "params = { BUG = [0, 1] }")
    box.edit("k.toml", "cols, bug)", "cols, BUG)")
    box.edit("k.toml", "100, cols = 333", "3, cols = 40")
    outcome = box.json("bench", *options)
    assert outcome.statuses == ["measured"], outcome.out
    assert box.json("bench", *options, "--set", "BUG=1").statuses == ["failed"]
    candidates = box.json("tune", *options).only["candidates"]
    assert [each["status"] == "wrong" for each in candidates] == [False, True]


@pytest.mark.parametrize(
    ("dtype", "plain", "right", "wrong"),
    [
        # The reference loses digits of its own.
        ("f32", "(v + 1000) * v - 1000 * v", "v * v", "v * v * 1.002f"),
        # Quotients that differ in their last bit may be rounded apart.
        ("i32", "rintf(v * 7 / 0.014f)", "rintf(v * 500)", "truncf(v * 500)"),
    ],
)
def test_a_references_own_rounding_is_no_alarm(box, dtype, plain, right, wrong):
    source = f"""
        template <class T> __global__ void k(const float* x, T* y, int way) {{
          int i = blockIdx.x * 32 + threadIdx.x;
          float v = x[i];
          y[i] = way == 0 ? {plain} : way == 1 ? {right} : {wrong};
        }}
    """
    recipe = f"""
        compiler = "nvrtc"
        args = ["x: f32[16384]", "y: out {dtype}[16384]"]
        launch = {{ call = "k<{"float" if dtype == "f32" else "int"}>(x, y, 0)", grid = 512, block = 32 }}
        cases = [{{ x = "positive" }}]
    """
    box.kernel(source, recipe, "k.cu")
    box.write("plain.toml", (box.folder / "k.toml").read_text())
    for way, status in ((1, "pass"), (2, "fail")):
        box.kernel(source, recipe.replace("y, 0)", f"y, {way})"), "k.cu")
        result = verify(box, "--against-recipe", "plain", "--no-edges").only
        assert result["status"] == status, result["message"]
