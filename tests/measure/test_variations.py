"""`verify` tries strides, absent buffers and other scalars by itself, and each command takes them."""

import re
import shlex

import numpy as np
import pytest

from kbuild.plan.layout import BufferLayout
from kbuild.runtime.dtypes import DTYPES

# `bug` is a run-time switch, so that all the mutants share one artifact.
SOURCE = """
    __global__ void k(const float* x, long xr, long xc, const float* bias, float gain, float* y,
                      long yr, float* copy, int cols, int bug) {
      const long row = blockIdx.x;
      if (bug == 1) xr = cols * xc;
      if (bug == 2) xr = yr;
      if (bug == 3 && xr == 0) xr = cols;
      if (bug == 4) xr = xr == cols ? xr : xr / 4 * 4;
      if (bug == 5 && xc > xr && xr > 0) xc = 1;
      if (bug == 6) gain = 1;
      if (bug == 7 && cols > 32 && xr > cols) xr = cols;
      for (int c = threadIdx.x; c < cols; c += 32) {
        float value = x[row * xr + c * xc];
        if (bug == 8 && xr > cols && xc == 1 && row == 0) value = fmaxf(value, x[cols]);
        if (bug == 9 || bias) value += bias[c];
        y[row * yr + c] = gain * value;
        if (bug == 10 || copy) copy[row * cols + c] = value;
      }
      if (bug == 11 && yr > cols && row == 0 && threadIdx.x == 0) y[cols] = 0;
    }
"""
RECIPE = """
    compiler = "nvrtc"
    args = [
      "x: f32[*rows, cols]", "bias: optional f32[cols]", "gain: f32 = 1.0",
      "y: out f32[*rows, cols]", "copy: optional out f32[*rows, cols]",
    ]
    reference = "gain * (v := x if bias is None else x + bias), v"
    cases = [{ rows = [1, 3], cols = [7, 40] }]
    bench = [{ rows = 4, cols = 8, "x.stride(0)" = 24, "bias.given" = false }]
    [launch]
    call = "k(x, x.stride(0), x.stride(1), bias, gain, y, y.stride(0), copy, cols, BUG)"
    grid = "rows"
    block = 32
"""


def write(box, bug=0, extra=""):
    box.kernel(SOURCE, f"    {extra}" + RECIPE.replace("BUG", str(bug)), "k.cu")


def verify(box, device="cpu", *options):
    return box.json("verify", "k.toml", "--device", device, *options)


def purposes(outcome, status):
    return {each.get("added_for") for each in outcome.results if each["status"] == status}


def test_a_right_kernel_passes_every_variation(box, device):
    write(box)
    outcome = verify(box, device)
    assert outcome.code == 0, outcome.out
    assert purposes(outcome, "pass") == {
        *(None, "absent buffers", "other values than the defaults"),
        *(f"{kind} strides" for kind in ("padded", "misaligned", "zero", "transposed")),
    }
    given = {
        (each["case"].get("bias.given", True), each["case"].get("copy.given", True))
        for each in outcome.results
    }
    assert len(given) == 4
    assert not any(each["case"].get("y.stride(0)") == 0 for each in outcome.results)


@pytest.mark.parametrize(
    ("bug", "purpose", "said"),
    [
        (1, "padded strides", "`y` differs"),
        (2, "padded strides", "`y` differs|out of bounds"),
        (3, "zero strides", "`y` differs|out of bounds"),
        (4, "misaligned strides", "`y` differs"),
        (5, "transposed strides", "`y` differs"),
        (6, "other values than the defaults", "`y` differs"),
        (7, "padded strides", "`y` differs"),
        (8, "padded strides", "`y` differs.*launch 2 of 3"),
        (9, "absent buffers", "null pointer for `bias`|illegal"),
        (10, "absent buffers", "null pointer for `copy`|illegal"),
        (11, "padded strides", "(?=.*a gap between).*`y`"),
    ],
)
def test_a_mutant_fails_only_in_added_cases(box, device, bug, purpose, said):
    write(box, bug)
    outcome = verify(box, device)
    assert outcome.code == 1
    assert None not in purposes(outcome, "fail")
    failure = next(
        each
        for each in outcome.results
        if each["status"] == "fail" and each["added_for"] == purpose
    )
    assert failure["edge"] and re.search(said, failure["message"], re.DOTALL), failure["message"]


def test_a_replay_runs_that_case_alone(box):
    write(box, 1)
    box.edit("k.toml", "cases = [", 'cases = [{ rows = 2, cols = 3, "y.stride(0)" = 4 }, ')
    failure = next(each for each in verify(box).results if each["status"] == "fail")
    for replay in (failure["replay"], failure["shrunk"]["replay"]):
        again = box.json(*shlex.split(replay)[1:]).only
        assert (again["status"], again["replay"]) == ("fail", replay)


def test_what_require_rules_out_is_not_tried(box):
    write(box, 4, 'require = ["x.stride(0) % 4 == 0 or x.stride(0) == cols", "gain >= 1"]')
    outcome = verify(box)
    assert outcome.code == 0
    assert {each["case"]["gain"] for each in outcome.results} == {1, 1.5}


def test_a_reference_must_allow_for_an_absent_buffer(box):
    write(box)
    box.edit("k.toml", "x if bias is None else ", "")
    outcome = verify(box)
    assert outcome.code == 2 and "NoneType" in outcome.err


def test_rows_that_overlap_are_what_the_reference_sees(box):
    write(box)
    settings = ("rows=3", "cols=7", "x.stride(0)=2")
    assert verify(box, "cpu", *(f"--set={each}" for each in settings)).only["status"] == "pass"


def test_guard_bands_notice_a_write_into_a_gap(box, simulated, monkeypatch):
    """The simulated GPU would not let a kernel do it, so the test writes there in its place."""
    write(box)

    def execute(program, addresses, time_limit):
        simulated.fill(addresses["y"] + 4 * 7, 4, 0)

    monkeypatch.setattr(simulated, "_execute", execute)
    outcome = verify(box, "cuda", "--set=rows=2", "--set=cols=7", "--set=y.stride(0)=9")
    said = (
        "wrote into a gap between the elements of `y` (f32[2, 7] with strides [9, 1]), at element 7"
    )
    assert said in outcome.only["message"]


def test_bench_counts_neither_gaps_nor_absent_buffers(box, any_gpu):
    write(box, extra='peers = { same = { recipe = "k" } }')
    gpu = box.json("bench", "k.toml", "--device", "cuda").only
    assert gpu["gb_per_s"] * gpu["median_us"] * 1e3 == pytest.approx(3 * 4 * 8 * 4)
    assert [peer["status"] for peer in gpu["peers"]] == ["measured"]


@pytest.mark.gpu
def test_a_torch_peer_gets_the_same_views_and_none(box):
    pytest.importorskip("torch")
    write(box, extra='peers = { torch = "gain * (v := x if bias is None else x + bias), v + 0" }')
    gpu = box.json("bench", "k.toml", "--device", "cuda").only
    assert gpu["peers"][0]["status"] == "measured", gpu["peers"]


def test_tune_keeps_strides_and_verifies_its_winner_on_the_variations(box, simulated):
    box.write("kbuild.toml", 'recipes = ["."]')
    write(box, extra="params = { UNUSED = [1, 2] }")
    assert box.run("tune", "k", "--set=y.stride(0)=11").code == 0
    assert box.run("compile", "k", "--locked", "--arch", "sm_90").code == 0
    write(box, 6, "params = { UNUSED = [1, 2] }")
    outcome = box.run("tune", "k", "--fresh")
    assert outcome.code == 1 and "gain=0.75" in outcome.out + outcome.err


def test_plan_and_list_show_what_a_call_may_do(box):
    write(box)
    plan = box.json("plan", "k.toml").only
    assert (plan["buffers"][0]["strides"], plan["absent"]) == ([24, 1], ["bias"])
    for result in (plan, box.json("list", "k.toml").only):
        assert result["strides"] == ["x.stride(0)", "x.stride(1)", "y.stride(0)"]
        assert (result["optional"], result["defaults"]) == (["bias", "copy"], {"gain": 1.0})
    assert re.search(r"bias +in +not given", box.run("plan", "k.toml").out)
    assert re.search(r"defaults +gain=1.0", box.run("list", "k.toml").out)


@pytest.mark.parametrize(
    ("strides", "used", "gaps", "overlaps"),
    [
        (None, 12, 0, False),
        ((6, 1), 12, 4, False),
        ((1, 3), 12, 0, False),
        ((0, 1), 4, 0, True),
        ((2, 1), 8, 0, True),
        ((5, 0), 3, 8, True),
    ],
)
def test_a_layouts_elements_and_gaps(strides, used, gaps, overlaps):
    layout = BufferLayout(DTYPES["u8"], (3, 4), 0, strides=strides)
    assert (layout.used_bytes, layout.gaps().sum(), layout.may_overlap) == (used, gaps, overlaps)
    assert ((layout.to_bytes(np.ones((3, 4), np.uint8), 7) == 7) == layout.gaps()).all()


@pytest.mark.parametrize("start", ["threadIdx.x * step + skip", "(threadIdx.x + skip) * step"])
def test_a_scalar_that_shapes_a_buffer_is_moved_off_0_and_1(box, device, start):
    box.kernel(
        f"__global__ void k(const float* x, float* y, int step, int skip, int mode) {{"
        f" y[threadIdx.x] = mode ? 0 : x[{start}]; }}",
        """
        compiler = "nvrtc"
        args = ["x: f32[length]", "y: out f32[32]", "step: i32", "skip: i32", "mode: i32"]
        launch = { grid = 1, block = 32 }
        let = { length = "40 * step + skip" }
        reference = { y = "x[skip::step][:32]" }
        cases = [{ step = 1, skip = 0, mode = 0 }]
        """,
        "k.cu",
    )
    results = box.json("verify", "k.toml", "--device", device).results
    added = {tuple(r["case"].values()): r["status"] for r in results if r.get("added_for")}
    both = "pass" if start.endswith("skip") else "fail"
    assert added == {(2, 0, 0): "pass", (1, 1, 0): "pass", (2, 1, 0): both}
