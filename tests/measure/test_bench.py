import random

import pytest
from conftest import EXAMPLES, ROOT

from kbuild.measure.bench.stats import LEAST_SAMPLES, Timing, is_settled

gpu = pytest.mark.gpu


def test_the_summary_is_the_median_and_the_interquartile_range():
    assert Timing.of([10, 12, 8, 9, 1000]) == Timing(10, 0.3, 5)


def test_noisier_samples_take_longer_to_settle():
    def needed(deviation):
        rng, samples = random.Random(0), []
        while not is_settled(samples):
            samples.append(rng.gauss(100, deviation))
        return len(samples)

    assert needed(0.01) == LEAST_SAMPLES < 100 < needed(3)


@gpu
@pytest.mark.parametrize("compiler", ["nvrtc", "pycuda"])
def test_the_examples_are_measured(box, compiler):
    recipes = [EXAMPLES / f"{name}.toml" for name in ("dot", "row_max", "saxpy")]
    outcome = box.json("bench", *recipes, "--compiler", compiler, "--max-time", 0.1)
    assert (outcome.code, outcome.statuses) == (0, ["measured"] * 5), outcome.err
    for result in outcome.results:
        assert (result["device"], result["peers"], result["bound"]) == ("cuda", [], "memory")
        assert result["input_sets"] > 1 and result["samples"] >= LEAST_SAMPLES
    dot = outcome.results[0]
    assert dot["gb_per_s"] * dot["median_us"] * 1e3 == pytest.approx(8 * 2**26 + 4)


@gpu
def test_warm_uses_one_set(box):
    result = box.json(
        "bench", "row_sum", "--set", "T=f32", "--set", "rows=1", "--warm", "--no-peers"
    ).only
    assert (result["status"], result["input_sets"], result["warm"], result["peers"]) == (
        "measured",
        1,
        True,
        [],
    )


@gpu
def test_a_kernel_that_is_wrong_at_the_timed_shape_gets_no_time(box):
    box.examples()
    box.edit("saxpy.cu", "if (i < n)", "if (i < n && i != 2000000)")
    outcome = box.json("bench", "saxpy.toml", "--set", "n=2**21")
    assert (outcome.code, outcome.only["status"], "median_us" in outcome.only) == (
        1,
        "failed",
        False,
    )
    assert "y[2000000]" in outcome.only["message"]


@gpu
def test_peers_are_timed_only_if_they_compute_the_same(box):
    pytest.importorskip("torch")
    box.examples()
    box.write("wrong.toml", (EXAMPLES / "saxpy.toml").read_text().replace("a * x + y", "x"))
    peers = 'peers = { torch = "a * x + y", other = { torch = "x - y" }, recipe = "saxpy", bad = { recipe = "wrong.toml" } }'
    box.edit("saxpy.toml", "cases =", f'{peers}\nflops = "2 * n"\ncases =')
    outcome = box.json("bench", "saxpy.toml", "--set", "n=2**22", "--max-time", 0.1)
    assert (outcome.code, outcome.only["status"]) == (1, "measured"), outcome.err
    assert {peer["name"]: "median_us" in peer for peer in outcome.only["peers"]} == {
        "torch eager": True,
        "torch compiled": True,
        "other eager": False,
        "other compiled": False,
        "saxpy": True,
        "bad": False,
    }
    assert outcome.only["tflop_per_s"] > 0 < outcome.json["ceilings"]["f32_tflop_per_s"]


@gpu
def test_the_ceiling_kernels_do_the_work_that_they_count(box):
    outcome = box.run("verify", ROOT / "recipes/ceilings", "--arch", "sm_80,sm_90a")
    assert outcome.code == 0, outcome.out + outcome.err


TRANSPOSE = """
    __global__ void k(const float* x, float* y, float* z) {
      __shared__ float tile[32][32 + {{ PAD }}];
      const int row = threadIdx.y, col = threadIdx.x;
      tile[row][col] = x[row * 32 + col];
      __syncthreads();
      y[row * 32 + col] = tile[col][row];
      z[col * 32 + row] = 1;
    }
"""
TRANSPOSE_RECIPE = """
    args = ["x: f32[32, 32]", "y: out f32[32, 32]", "z: out f32[32, 32]"]
    params = { PAD = [0, 1] }
    launch = { grid = 1, block = [32, 32] }
    reference = { y = "x.T", z = "np.ones((32, 32))" }
"""


def test_the_cpu_device_gives_counts_and_the_worst_lines_and_no_time(box):
    box.kernel(TRANSPOSE, TRANSPOSE_RECIPE)
    plain, padded = box.json("bench", "k.toml", "--device", "cpu", "--all-params").results
    assert (plain["status"], plain["device"], "median_us" in plain) == ("measured", "cpu", False)
    counts = plain["counts"]
    assert [
        counts[key]
        for key in ("global_bytes", "sectors", "ideal_sectors", "bank_conflicts", "barriers")
    ] == [3 * 4096, 2 * 128 + 1024, 3 * 128, 32 * 31, 1]
    assert counts["instructions"] % 1024 == 0 < counts["instructions"]
    assert [(line["line"], line["count"]) for line in counts["worst_lines"]["bank_conflicts"]] == [
        (6, 992)
    ]
    assert [(line["line"], line["count"]) for line in counts["worst_lines"]["excess_sectors"]] == [
        (7, 896)
    ]
    assert padded["counts"]["bank_conflicts"] == 0


def test_counts_repeat_exactly_and_say_which_shape_they_used(box):
    box.examples()
    box.edit("row_max.toml", 'finish = "auto"', 'finish = "last-block"')
    first, second = (
        box.json("bench", "row_max.toml", "--device", "cpu", "--set", "T=f32").only
        for _ in range(2)
    )
    assert first == second
    assert (first["bench_case"], first["case"]) == (
        {"rows": 16, "cols": 2**20},
        {"rows": 16, "cols": 2**18},
    )
    assert (
        "reduced from rows=16 cols=1048576"
        in box.run("bench", "row_max.toml", "--device", "cpu", "--set", "T=f32").out
    )


def test_too_many_instructions_also_reduce_the_shape(box, monkeypatch):
    monkeypatch.setattr("kbuild.measure.bench.run.MOST_INSTRUCTIONS", 100_000)
    box.examples()
    assert box.json("bench", "saxpy.toml", "--device", "cpu").only["case"]["n"] == 4096


def test_a_wrong_kernel_gets_no_counts(box):
    box.kernel(TRANSPOSE.replace("tile[col][row]", "tile[row][col]"), TRANSPOSE_RECIPE)
    outcome = box.json("bench", "k.toml", "--device", "cpu")
    assert (outcome.code, outcome.only["status"], "counts" in outcome.only) == (1, "failed", False)
