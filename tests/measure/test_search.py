"""`verify` finds the cases that reach a kernel's other launches, turns, branches and pointers."""

import re
import shlex
import shutil

import pytest
from conftest import ROOT
from locks import write_lock

# `bug` is a run-time switch, so that all the wrong kernels share one artifact.
SOURCE = """
    __global__ void plain(const float* x, float* y, int n, int bug) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) y[i] = 2 * x[i] + bug;
    }
    __global__ void turns(const float* x, float* y, int n, int bug) {
      for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x + bug)
        y[i] = 2 * x[i];
    }
    __global__ void vectors(const float* x, float* y, int n, int bug) {
      const int i = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
      const size_t tested = size_t(x) | (bug == 2 ? 0 : size_t(y));
      const bool is_aligned = tested % (bug == 3 ? 8 : 16) == 0;
      if (is_aligned && i + 4 <= n) {
        const float4 v = *reinterpret_cast<const float4*>(x + i);
        __stcg(reinterpret_cast<float4*>(y + i), make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w));
      } else {
        const int count = bug == 1 && !is_aligned ? 3 : 4;
        for (int j = i; j < min(n, i + count); ++j) y[j] = 2 * x[j];
      }
    }
    __global__ void skewed(const float* x, float* y, int n, int bug) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) y[i] = 2 * *reinterpret_cast<const float*>((const char*)(x + i) + bug * (n == 65));
    }
    __global__ void branches(const float* x, float* y, int n, int bug) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i >= n) return;
      y[i] = 2 * x[i];
      if (n == 4321)
        atomicAdd(y + i, bug);
      if (x[i] == 12345.5f)
        atomicMax(reinterpret_cast<int*>(y + i), 0);
    }
"""
RECIPE = """
    compiler = "nvrtc"
    args = ["x: f32[n]", "y: out f32[n]"]
    reference = { y = "2 * x" }
    cases = [{ n = 1000 }]
"""


def launch(kernel, bug, grid="cdiv(n, 64)", when="true"):
    return f'{{ call = "{kernel}(x, y, n, {bug})", grid = "{grid}", block = 64, when = "{when}" }}'


def write(box, *launches, extra=""):
    box.kernel(SOURCE, f"{RECIPE}    launch = [{', '.join(launches)}]\n    {extra}", "k.cu")


def verify(box, device="cpu", *options):
    return box.json("verify", "k.toml", "--device", device, *options)


def failures(outcome):
    assert outcome.code == 1, outcome.out + outcome.err
    return [each for each in outcome.results if each["status"] == "fail"]


def assert_replays(box, failure):
    again = box.json(*shlex.split(failure["replay"])[1:]).only
    assert (again["status"], again["case"]) == ("fail", failure["case"])


@pytest.mark.parametrize(
    "condition", ["n > 40_000", "n % 1024 == 0 and n > 5000 and y.alignment == 32", "n == 777"]
)
def test_a_launch_that_no_case_makes_is_found(box, device, condition):
    usual = launch("plain", 0, when=f"not ({condition})")
    write(box, usual, launch("plain", 1, when=condition))
    found = failures(verify(box, device))
    assert "a launch not yet made" in {each["added_for"] for each in found}
    assert all("`y` differs" in each["message"] for each in found)
    assert_replays(box, found[0])
    write(box, usual, launch("plain", 0, when=condition))
    assert verify(box, device).code == 0


def test_the_size_between_two_conditions_is_found(box):
    write(box, launch("plain", 0, when="n < 3000"), launch("plain", 0, when="n > 3000"))
    (failure,) = failures(verify(box))
    assert failure["case"] == {"n": 3000} and "never written" in failure["message"]


@pytest.mark.parametrize(
    "grid", ["min(cdiv(n, 64), 8 * target.sms)", "900 if n > 57_600 else cdiv(n, 64)"]
)
def test_a_capped_grid_takes_a_second_turn(box, device, grid):
    write(box, launch("turns", 1, grid))
    failure = failures(verify(box, device))[0]
    assert failure["added_for"] == "another way of a condition"
    assert failure["case"]["n"] > 57_600 and "never written" in failure["message"]


def test_the_search_is_repeatable_and_keeps_to_require(box):
    require = 'require = ["n % 8 == 0", "n <= 20_000"]'
    write(box, launch("turns", 0, "min(cdiv(n, 64), 100)"), extra=require)
    outcome = verify(box)
    sizes = [each["case"]["n"] for each in outcome.results]
    assert outcome.code == 0 and max(sizes) == 20_000 and all(n % 8 == 0 for n in sizes)
    assert box.spawn("verify", "k.toml", "--device", "cpu", "--json").results == outcome.results


def test_a_wrong_unaligned_branch_fails(box, device):
    write(box, launch("vectors", 1))
    found = failures(verify(box, device))
    assert {each["added_for"] for each in found} == {"misaligned pointers"}
    assert "`y` differs" in found[0]["message"]
    assert_replays(box, found[0])


@pytest.mark.parametrize(
    ("bug", "needed"), [(0, {}), (2, {"y": 16}), (3, {"x": 16, "y": 16})], ids=str
)
def test_a_fault_on_a_misaligned_pointer_passes_with_a_note(box, device, bug, needed):
    write(box, launch("vectors", bug))
    outcome = verify(box, device)
    assert outcome.code == 0, outcome.out
    found = {k: v for each in outcome.results for k, v in each.get("alignments", {}).items()}
    assert found == needed
    line = re.search(r"require = \[.*\]", outcome.err)
    assert bool(line) == bool(needed)
    if line:
        write(box, launch("vectors", bug), extra=line[0])
        assert (verify(box, device).code, verify(box, device).err) == (0, "")


def test_a_misaligned_access_that_no_pointer_explains_fails(box):
    write(box, launch("skewed", 2))
    (failure,) = failures(verify(box))
    assert failure["case"] == {"n": 65} and "which is misaligned" in failure["message"]


def test_a_schedule_that_only_the_lock_chooses_is_run(box):
    box.write("kbuild.toml", 'recipes = ["."]\ntemplates = ["templates"]')
    shutil.copytree(ROOT / "templates", "templates")
    box.edit("templates/kbuild/compute_reducer.cuh", "earlier == blocks - 1", "false")
    shutil.copy(ROOT / "recipes/row_max.toml", ".")
    box.edit("row_max.toml", "{ rows = 70_000, cols = 7 },", "")
    choice = {"T": "bf16", "reduction.split": 32, "reduction.finish": "last-block"}
    write_lock(box, [], {}, [(choice, {"rows": 16, "cols": 2**20})], "row_max.toml")
    outcome = box.json("verify", "row_max.toml", "--set=T=bf16", "--device=cpu", "--no-edges")
    failure, ragged = failures(outcome)
    assert ragged["case"]["cols"] == failure["case"]["cols"] + 1
    assert failure["schedule"]["reduction.finish"] == "last-block"
    assert failure["added_for"] == "a choice of the lock" and "never written" in failure["message"]
    assert_replays(box, failure)


def test_a_size_that_only_the_source_names_is_found(box):
    write(box, launch("branches", 1))
    (failure,) = failures(verify(box))
    assert (failure["case"], failure["added_for"]) == ({"n": 4321}, "a branch not yet taken")
    assert "`y` differs" in failure["message"] and 'require = ["n <= 1000"]' in failure["message"]
    assert_replays(box, failure)


def test_a_fixed_grid_takes_a_second_turn(box):
    write(box, launch("turns", 1, grid="100"))
    (failure,) = failures(verify(box))
    assert failure["added_for"] == "a branch not yet taken"
    assert failure["shrunk"]["case"] == {"n": 6401} and "never written" in failure["message"]


SUM_OF_MAXIMA = """
    __global__ void k(const float* x, float* y, int n, int bug) {
      float carry = 0;
      for (int start = 0; start < n; start += 32) {
        float v = start + threadIdx.x < n ? x[start + threadIdx.x] : bug == 1 ? -100.f : -1e30f;
        for (int d = 16; d > 0; d /= 2) v = fmaxf(v, __shfl_xor_sync(~0u, v, d));
        if (start + threadIdx.x < n) y[start + threadIdx.x] = carry + v;
        carry = bug == 2 ? v : carry + v;
      }
    }
"""


@pytest.mark.parametrize(
    ("bug", "size", "said"),
    [(0, None, None), (1, 31, "every wrong value is -100"), (2, 65, 'require = ["n <= 32"]')],
    ids=["right", "padding", "third-tile"],
)
def test_a_round_case_gets_a_ragged_size_on_wide_data_and_a_third_tile(box, bug, size, said):
    recipe = f"""
        compiler = "nvrtc"
        args = ["x: f32[n]", "y: out f32[n]", "n: i32", "bug: i32"]
        launch = {{ grid = 1, block = 32 }}
        reference = {{ y = "np.cumsum(np.maximum.reduceat(x, np.arange(0, n, 32))).repeat(32)[:n]" }}
        cases = [{{ n = 32, bug = {bug} }}]
    """
    box.kernel(SUM_OF_MAXIMA, recipe, "k.cu")
    if not bug:
        assert verify(box).code == 0
        return
    first = failures(verify(box))[0]
    assert first["case"]["n"] == size and said in first["message"]


def test_kbuild_soon_stops_adding_cases_after_a_failure(box, monkeypatch):
    recipe = """
        compiler = "nvrtc"
        args = ["y: out f32[n]"]
        launch = { grid = "n", block = 1 }
        reference = { y = "np.ones(n)" }
        cases = [{ n = 5 }]
    """
    box.kernel("__global__ void k(float* y) { y[blockIdx.x] = 2; }", recipe, "k.cu")
    assert len(failures(verify(box))) > 1
    monkeypatch.setattr("kbuild.measure.verify.added._SECONDS_AFTER_A_FAILURE", -1)
    assert len(failures(verify(box))) == 1


MODES = """
    __global__ void k(const float* x, float* y, int mode, float beta) {
      y[threadIdx.x] = x[threadIdx.x];
      if (mode == 7) atomicAdd(y + threadIdx.x, 1);
      if (beta == 0) atomicAdd(y + threadIdx.x, 2);
    }
"""


@pytest.mark.parametrize(
    ("reference", "failing"),
    [
        ("x", None),  # It says nothing about other values of the scalars.
        ("x + (mode == 7) + 2 * (beta == 0)", None),
        ("x + (mode == 8)", ("mode", 7)),
        ("x + 0 * beta", ("beta", 0)),
    ],
)
def test_a_scalar_takes_the_values_that_the_kernel_tests(box, reference, failing):
    recipe = f"""
        compiler = "nvrtc"
        args = ["x: f32[32]", "y: out f32[32]", "mode: i32", "beta: f32"]
        launch = {{ grid = 1, block = 32 }}
        reference = {{ y = "{reference}" }}
        cases = [{{ mode = 1 }}]
    """
    box.kernel(MODES, recipe, "k.cu")
    outcome = verify(box)
    if failing:
        (failure,) = failures(outcome)
        assert failing in failure["case"].items() and "`y` differs" in failure["message"]
    else:
        assert outcome.code == 0


def test_a_limit_by_design_is_a_warning_unless_the_recipe_lists_more(box, device):
    write(box, launch("plain", 0, grid="1"))
    box.edit("k.toml", "n = 1000", "n = 16")
    outcome = verify(box, device)
    assert outcome.code == 0 and 'require = ["n < 65"]' in outcome.err
    assert all(each["fails_at"] == {"n": 65} != each["case"] for each in outcome.results)
    box.edit("k.toml", "cases =", "bench = [{ n = 4096 }]\ncases =")
    assert failures(verify(box, device))[0]["case"] == {"n": 65}
    write(box, launch("turns", 1, grid="1"))  # Its loop shows that it is meant for any size.
    box.edit("k.toml", "n = 1000", "n = 16")
    assert failures(verify(box, device))[0]["case"] == {"n": 65}


def test_tune_accepts_a_kernel_that_needs_aligned_pointers(box, simulated):
    box.write("kbuild.toml", 'recipes = ["."]')
    extra = "params = { UNUSED = [1, 2] }\n    bench = [{ n = 4096 }]"
    write(box, launch("vectors", 2), extra=extra)
    outcome = box.run("tune", "k")
    assert outcome.code == 0, outcome.out + outcome.err
