import random

import pytest
from conftest import EXAMPLES, ROOT

from kbuild.bench.stats import LEAST_SAMPLES, Timing, is_settled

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
    outcome = box.json("bench", EXAMPLES, "--compiler", compiler, "--max-time", 0.1)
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
