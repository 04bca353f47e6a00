"""`bench --sweep`, on the simulated GPU unless a test says otherwise."""

import html
import json
import math
import random
import re
import statistics
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import ROOT
from test_gate import commit
from tunable import RECIPE, SOURCE

from kbuild.base.errors import CannotRun, CheckFailed
from kbuild.measure.bench import gate
from kbuild.measure.bench.stats import Timing
from kbuild.measure.bench.sweep.parallel import Job, JobQueue, run_jobs

SHAPES = """
    [[shapes]]
    family = "short"
    sizes = { n = { min = 300, max = 600 } }

    [[shapes]]
    family = "long"
    sizes = { n = { min = 1000, max = 4000, step = 8 } }
"""
WITH_PEER = RECIPE + '    peers = { other = { recipe = "other.toml" } }\n'
FILE = ("--shapes", "shapes.txt")


@pytest.fixture
def swept(box, simulated):
    """A recipe with ranges of shapes, a peer, and a file of three shapes."""
    box.kernel(SOURCE, WITH_PEER + SHAPES)
    box.write("other.cu.j2", SOURCE)
    box.write("other.toml", '    source = "other.cu.j2"' + RECIPE)
    box.write("shapes.txt", "n\n400\n500\n600\n500\n")
    simulated.noise = 0


def sizes(outcome):
    return [result["case"]["n"] for result in outcome.results]


def only_sweep(outcome):
    (sweep,) = outcome.json["sweeps"]
    return sweep


def test_drawn_shapes_are_all_verified_and_then_timed_beside_the_peer(box, simulated, swept):
    verified_when_timing_began = []

    def cost(plan):
        verified_when_timing_began.append(len(simulated.ran))
        return 1000.0 if plan.config.recipe.name == "k" else plan.case["n"]

    simulated.cost = cost
    box.edit("k.toml", "args", 'require = "n % 16 == 0"\nargs')
    outcome = box.json("bench", "k.toml", "--sweep", 6, "--seed", 3, "--family", "long")
    drawn, sweep = sizes(outcome), only_sweep(outcome)
    assert (outcome.code, outcome.statuses) == (0, ["measured"] * 6), outcome.err
    assert all(n >= 1000 and n % 16 == 0 for n in drawn)
    # Each launch that verifies comes first. Then each shape has one for each side's result.
    first = {(plan.config.recipe.name, plan.case["n"]) for plan in simulated.ran[:12]}
    assert first == {(name, n) for name in ("k", "other") for n in drawn}
    assert (verified_when_timing_began[0], len(simulated.ran)) == (12 + 2, 12 + 12)
    assert sweep["geometric_mean"] == pytest.approx(statistics.geometric_mean(drawn) / 1000)
    assert (sweep["figure"], sweep["least"]) == ("speedup", pytest.approx(min(drawn) / 1000))
    assert [shape["case"]["n"] for shape in sweep["worst"]] == sorted(drawn)[:5]
    assert (sweep["seed"], sweep["family"], sweep["unrated"]) == (3, "long", [])


def test_the_seed_and_set_choose_the_shapes(box, swept):
    def drawn(*options):
        return box.json("bench", "k.toml", "--no-peers", "--sweep", *options)

    first = drawn(3)
    assert sizes(drawn(2)) == sizes(first)[:2] != sizes(drawn(2, "--seed", 1))
    fixed = drawn(3, "--set", "n=700")
    assert (sizes(fixed), only_sweep(fixed)["figure"]) == ([700], "ceiling_share")
    assert only_sweep(fixed)["geometric_mean"] == pytest.approx(fixed.only["ceiling_share"])
    assert "since no peer ran" in box.run("bench", "k.toml", "--no-peers", *FILE).out


def test_a_shape_with_no_figure_is_in_every_summary(box, swept):
    box.edit("k.cu.j2", "i < n", "i < n && !(n == 500 && i == 499)")
    box.edit("other.toml", "args", 'require = "n != 600"\nargs')
    outcome = box.json("bench", "k.toml", *FILE, "--markdown")
    sweep = only_sweep(outcome)
    assert outcome.statuses == ["measured", "failed", "measured"] and not outcome.json["ok"]
    assert "median_us" not in outcome.results[1] and "x[499]" in outcome.results[1]["message"]
    unrated = [(shape["case"]["n"], shape["status"]) for shape in sweep["unrated"]]
    assert unrated == [(500, "failed"), (600, "measured")]
    assert "over 1 of 3 shapes" in outcome.json["markdown"]
    assert "| n=500 | **failed** |" in outcome.json["markdown"]
    text = box.run("bench", "k.toml", *FILE).out
    assert "over 1 of 3 shapes" in text and "failed  n=500" in text and "no peer ran" in text
    assert box.run("report", "--from", box.write("saved.json", outcome.out)).code == 0
    section = re.search(
        r'<section class="sweep">.*?</section>', Path("report.html").read_text(), re.S
    )[0]
    assert all(word in section for word in ("1 of 3", "n=500", "n=600"))
    plotted = json.loads(html.unescape(re.search(r'data-figure="(.*?)"', section)[1]))["data"][0]
    assert (plotted["name"], plotted["hovertext"]) == ("against other", ["n=400: 1.000x"])


def test_a_wrong_recipe_peer_gets_no_time(box, swept):
    box.edit("other.cu.j2", "i < n", "i < n && !(n == 500 && i == 499)")
    outcome = box.json("bench", "k.toml", *FILE)
    statuses = [result["peers"][0]["status"] for result in outcome.results]
    assert (outcome.code, statuses) == (1, ["measured", "failed", "measured"])


def test_the_gate_pairs_shapes_and_judges_the_mean_and_each_shape(box, simulated, swept):
    assert box.run("bench", "k.toml", *FILE, "--no-peers", "--save", "base.json").code == 0

    def gated(cost):
        simulated.cost = lambda plan: cost(plan.case["n"])
        outcome = box.json("bench", "k.toml", *FILE, "--against", "base.json")
        shapes = [result["comparison"]["verdict"] for result in outcome.results]
        return outcome.code, only_sweep(outcome)["comparison"]["verdict"], shapes

    assert gated(lambda n: 1040) == (1, "slower", ["same"] * 3)
    assert gated({400: 1040, 500: 1000, 600: 990}.get) == (0, "same", ["same"] * 3)
    one_loses = {400: 1200, 500: 1000, 600: 830}.get
    assert gated(one_loses) == (1, "same", ["slower", "same", "faster"])


def test_the_gate_times_a_revision_at_every_shape(box, simulated, swept):
    commit()
    box.edit("k.toml", "[64, 128, 256]", "[128, 64, 256]")
    simulated.cost = lambda plan: {64: 1000, 128: 1050}[plan.config.params["BLOCK"]]
    outcome = box.json("bench", "k.toml", *FILE, "--against-ref", "HEAD")
    comparison = only_sweep(outcome)["comparison"]
    assert (outcome.code, comparison["verdict"]) == (1, "slower")
    assert comparison["ratio"] == pytest.approx(1.05)


def test_forty_noisy_shapes_give_few_false_alarms_and_show_a_small_slowdown():
    rng = random.Random(0)

    def verdict(slowdown):
        def figures(level):
            level *= rng.lognormvariate(0, 0.01)  # where a shape's buffers happen to lie
            samples = [level * rng.lognormvariate(0, 0.02) for _ in range(15)]
            return gate.Figures(Timing.of(samples))

        limit = gate.THRESHOLD
        shapes = [gate.compare_saved(figures(1), figures(slowdown), limit) for _ in range(40)]
        if any(gate.as_one_of_many(each, 40, limit).verdict == "slower" for each in shapes):
            return "slower"
        return gate.compare_mean(shapes, limit).verdict

    assert Counter(verdict(1) for _ in range(50)) == {"same": 50}
    assert Counter(verdict(1.04) for _ in range(20)) == {"slower": 20}


def test_the_cpu_device_gives_counts_and_gates_on_them(box, swept):
    options = ("bench", "k.toml", *FILE, "--device", "cpu")
    outcome = box.run(*options, "--save", "base.json")
    assert (outcome.code, "counts, not times" in outcome.out) == (0, True)
    assert " us" not in outcome.out
    assert json.loads(Path("base.json").read_text())["sweeps"][0]["geometric_mean"] == 1
    box.edit("k.cu.j2", "x[i] += 1", "x[i % 100 * (n / 100) + i / 100] += 1")
    outcome = box.json(*options, "--against", "base.json")
    sweep = only_sweep(outcome)
    assert (outcome.code, sweep["comparison"]["verdict"]) == (1, "slower")
    assert sweep["figure"] == "sector_share" and sweep["geometric_mean"] < 0.5


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["k.toml", "--sweep", 2, "--family", "lon"], "did you mean `long`"),
        (["k.toml", "--family", "long"], "add --sweep N"),
        (["k.toml", "--family", "long", *FILE], "not both"),
        (["other.toml", "--sweep", 2], "does not state its shapes"),
        (["k.toml", "--shapes", "missing.txt"], "missing.txt"),
        (["k.toml", "--peer", "othr"], "did you mean `other`"),
        (["k.toml", "--peer", "other", "--no-peers"], "not both"),
        (["k.toml", "--sweep", 2, "--against", "sweep.json"], "run with --family long --seed 5"),
        (["k.toml", "--sweep", 2, "--against", "plain.json"], "holds no sweep"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(box, simulated, swept, options, said):
    sample = json.loads((ROOT / "tests/formats/bench-v1-sweep.json").read_text())
    box.write("sweep.json", json.dumps(sample))
    del sample["sweeps"]
    box.write("plain.json", json.dumps(sample))
    outcome = box.run("bench", *options)
    assert (outcome.code, said in outcome.err, simulated.ran) == (2, True, []), outcome.err


GATHER = """
    __global__ void k(const float* x, const float* scale, const float* table, const int* order,
                      float* y, int n) {
      const int i = threadIdx.x;
      if (i < n) y[i] = x[i] * scale[i] + table[order[i]];
    }
"""
GATHER_RECIPE = """
    args = ["x: f32[n]", "scale: f32[n]", "table: f32[n]", "order: i32[n]", "y: out f32[n]", "n: i32"]
    launch = { grid = 1, block = 1024 }
    data = { scale = "positive", order = "made.py:order" }
    reference = { y = "x * scale + table[order]" }
    flops = "2 * n"
"""


def test_a_product_is_verified_on_exact_data_and_timed_on_normal_data(box, simulated, monkeypatch):
    box.kernel(GATHER, GATHER_RECIPE)
    made = "def order(table):\n    open('calls', 'a').write('.')\n    return table.argsort()\n"
    box.write("made.py", made)
    box.write("shapes.txt", "n=1000")
    written = {}
    monkeypatch.setattr(
        "kbuild.device.buffers.BufferSet.write",
        lambda self, name, array, gap=0: (
            written.setdefault(name, []).append(array),
            simulated.upload(self.addresses[name], self.buffers[name].to_bytes(array, gap)),
        ),
    )
    assert box.json("bench", "k.toml", *FILE).statuses == ["measured"]
    (exact, normal), (powers, positive) = written["x"], written["scale"]
    assert set(exact) == {-3, -2, -1, 1, 2, 3} and len(set(normal)) > 900
    assert set(powers) == {0.25, 0.5, 1, 2} and len(set(positive)) > 900 and positive.min() > 0
    for table, order in zip(written["table"], written["order"], strict=True):
        assert len(set(table)) > 900 and (table.argsort() == order).all()
    assert Path("calls").read_text() == "."


def test_a_sweep_has_the_variants_and_the_floats_of_bench(box, simulated):
    source = "__global__ void k({{ T }}* x, float a, int n) { if (threadIdx.x < n) x[threadIdx.x] *= a; }"
    recipe = """
        args = ["x: inout T[n]", "a: f32", "n: i32"]
        variants = { T = ["f64", "f32"] }
        launch = { grid = 1, block = 32 }
        reference = { x = "a * x" }
        bench = [{ T = "f32", n = 32, a = 2 }]
    """
    box.kernel(source, recipe)
    box.write("shapes.txt", "n=5\nn=6 a=3")
    outcome = box.json("bench", "k.toml", *FILE)
    assert [result["case"] for result in outcome.results] == [{"n": 5, "a": 2}, {"n": 6, "a": 3}]
    assert only_sweep(outcome)["variants"] == {"T": "f32"}


def job_of(elements, work, flops=0):
    buffer = SimpleNamespace(nbytes=4 * elements, size=elements)
    return Job(SimpleNamespace(arguments=[buffer], buffers={"x": buffer}, flops=flops), work)


def test_jobs_run_together_only_as_far_as_memory_allows():
    huge, first, second, small = (job_of(n, None) for n in (1000, 60, 60, 10))
    queue = JobQueue([small, first, huge, second], job_of(100, None).host_bytes, math.inf)
    assert queue.take() is huge
    queue.finish(huge)
    assert (queue.take(), queue.take()) == (first, small)
    queue.finish(first)
    assert (queue.take(), queue.take()) == (second, None)


def test_a_job_that_could_not_run_beside_others_is_tried_again_alone():
    retired, both_run = [], threading.Barrier(2, timeout=60)
    main, helper = (SimpleNamespace(info=dict, retire=lambda: retired.append(1)) for _ in range(2))

    def needs_the_whole_card(worker):
        if not retired:
            both_run.wait()
            raise CannotRun("no memory")

    def is_wrong(worker):
        both_run.wait()
        raise CheckFailed("wrong")

    jobs = [job_of(1, needs_the_whole_card), job_of(1, is_wrong)]
    run_jobs(jobs, JobQueue(jobs, math.inf, math.inf), main, [helper], dict, lambda *counts: None)
    assert (jobs[0].error, jobs[1].error.message, retired) == (None, "wrong", [1])


@pytest.mark.gpu
def test_a_sweep_on_a_gpu_beside_torch(box):
    pytest.importorskip("torch")
    peers = """
        [peers]
        plain = { torch = "x + one", setup = { one = "torch.ones_like(x)" } }
        picky = { torch = "x.view(8, -1) + 1", compile = false }
    """
    box.kernel(SOURCE, RECIPE + peers)
    box.write("shapes.txt", "n\n80000\n100001\n4000000\n")
    outcome = box.json("bench", "k.toml", *FILE)
    assert (outcome.code, outcome.statuses) == (0, ["measured"] * 3), outcome.err
    ran = {peer["name"]: peer["measured"] for peer in only_sweep(outcome)["peers"]}
    assert ran == {"plain eager": 3, "plain compiled": 3, "picky eager": 2}
