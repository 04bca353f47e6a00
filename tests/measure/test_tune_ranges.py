"""Tuning over a recipe's shapes, on a simulated GPU whose times the tests dictate."""

import math
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tunable import RECIPE, SOURCE, by_choice

from kbuild.base.worker import WorkerDied
from kbuild.device.protocol import DeviceLost, TimedOut
from kbuild.plan.lock.file import read_lock
from kbuild.plan.lock.model import LockEntry, LockRule

LOCK = Path("kbuild.lock")
SHAPES = """
    let = { blocks = "cdiv(n, BLOCK)" }
    shapes = { family = "all", sizes = { n = { min = 1, max = 4096 } } }
"""
RANGED = RECIPE.replace("[1, 300]", "300") + SHAPES
COSTED = RANGED + '    tuning = { cost_terms = "blocks" }\n'
FEW = ("k.toml", "--samples", 20)


def by_blocks(plan):
    """Small blocks start sooner, and large ones are quicker for each element. 128 never wins."""
    start, each = {64: (100, 20), 128: (400, 40), 256: (160, 20)}[plan.values["BLOCK"]]
    return start + each * math.ceil(plan.values["n"] / plan.values["BLOCK"])


def block(box, n):
    return box.json("plan", "k.toml", "--set", f"n={n}").only["params"]["BLOCK"]


def kept(result):
    return [choice["choices"]["BLOCK"] for choice in result["rule"]["choices"]]


@pytest.fixture
def gpu(box, simulated):
    box.kernel(SOURCE, COSTED)
    simulated.cost = by_blocks
    return simulated


def test_a_rule_is_fitted_judged_on_unseen_shapes_and_left_alone_when_tuned_again(box, gpu):
    outcome = box.json("tune", "k.toml", "--samples", 40)
    result = outcome.only
    assert (outcome.code, result["status"], sorted(kept(result))) == (0, "tuned", [64, 256])
    held_out = [shape for shape in result["shapes"] if shape["held_out"]]
    losses = [shape["us"][shape["candidate"]] / min(shape["us"]) - 1 for shape in held_out]
    loss = result["rule"]["held_out"]
    assert (loss["shapes"], loss["worst"]) == (len(held_out), pytest.approx(max(losses)))
    assert loss["mean"] < 0.03 < result["rule"]["default_held_out"]["mean"]
    assert result["shapes"][0]["case"] == {"n": 1000} and not result["shapes"][0]["held_out"]
    assert [block(box, n) for n in (3, 3000, 10**8)] == [64, 256, 256]
    assert box.run("compile", "k.toml", "--locked").code == 0
    verified = {(plan.values["BLOCK"], plan.values["n"]) for plan in gpu.ran}
    assert {(64, 300), (256, 300)} < verified and 128 not in {size for size, _ in verified}

    before, gpu.noise = LOCK.read_text(), 0.01
    again = box.run("tune", "k.toml", "--samples", 40, "--fresh", "--verbose")
    assert LOCK.read_text() == before and "the lock is up to date" in again.out
    assert f"on {len(held_out)} held-out shape(s)" in again.out


def test_a_run_resumes_and_a_change_to_tuning_measures_nothing(box, gpu):
    def interrupted(plan):
        if len({each.values["n"] for each, _ in gpu.timed}) > 6:
            raise KeyboardInterrupt
        return by_blocks(plan)

    gpu.cost = interrupted
    assert box.run("tune", *FEW).code == 130 and not LOCK.exists()
    gpu.cost = by_blocks
    resumed = box.json("tune", *FEW).only
    assert (resumed["recalled"], resumed["measured"]) == (18, 3 * len(resumed["shapes"]) - 18)
    box.edit("k.toml", '"blocks" }', '["blocks", "n"], keep = 1 }')
    gpu.ran.clear()
    refitted = box.json("tune", *FEW).only
    assert (refitted["measured"], len(kept(refitted))) == (0, 1)
    assert 300 not in {plan.values["n"] for plan in gpu.ran}


@pytest.fixture
def clock(monkeypatch):
    """The tuner's clock, which only the test moves."""
    clock = SimpleNamespace(now=0.0, sleep=time.sleep)
    clock.monotonic = lambda: clock.now
    for module in ("run", "candidates", "measurements", "timer", "checks"):
        monkeypatch.setattr(f"kbuild.measure.tune.ranges.{module}.time", clock)
    return clock


def test_a_budget_that_ends_while_verifying_keeps_only_what_has_passed(box, gpu, clock):
    open_session = gpu.open

    def slowly(program):
        clock.now += 10
        return open_session(program)

    gpu.open, command = slowly, ("tune", *FEW, "-j", 1, "--budget", "35s")
    first = box.json(*command)
    assert len(kept(first.only)) == 1 and "only what had passed" in first.err
    assert sorted(kept(box.json(*command).only)) == [64, 256]


def test_each_model_of_card_gets_a_rule_and_cards_of_one_model_share_the_variants(box, gpu):
    box.kernel(SOURCE, RANGED + "    variants = { V = [1, 2] }")
    gpu.become_several("A", "A", "B")
    assert box.run("tune", "k.toml", "--samples", 1, "-j", 8).code == 0
    rules = [(rule.card.name, rule.variants[0]["V"]) for rule in read_lock(LOCK)]
    assert rules == [("A", 1), ("A", 2), ("B", 1), ("B", 2)]


def test_a_time_budget_is_kept_and_spares_the_candidates_that_are_far_behind(box, gpu, clock):
    time_us = gpu.time_us

    def ticking(*arguments):
        clock.now += 0.1
        return time_us(*arguments)

    gpu.time_us = ticking
    short = box.json("tune", "k.toml", "--budget", "0.2s")
    assert short.code == 3 and "before any shape was timed" in short.err and not LOCK.exists()
    outcome = box.json("tune", "k.toml", "--budget", "40s")
    timed = [shape for shape in outcome.only["shapes"] if shape["us"]]
    assert outcome.code == 0 and 20 < outcome.only["seconds"] <= 40
    assert f"only {len(timed)} of the" in outcome.err and 15 < len(timed) < 60
    spared = [shape for shape in timed if shape["us"][1] is None]
    assert spared and not any(shape["held_out"] for shape in spared)
    whole = box.json("tune", "k.toml", "--budget", "1h", "--samples", 30).only
    assert all(None not in shape["us"] for shape in whole["shapes"]) and whole["recalled"]


@pytest.mark.parametrize(
    ("error", "status"),
    [(DeviceLost("bad address"), "fault"), (TimedOut("no end"), "timeout"), (WorkerDied("gone"), "fault")],
)  # fmt: skip
def test_a_candidate_that_faults_at_one_shape_is_excluded_and_the_run_goes_on(box, gpu, error, status):  # fmt: skip
    def cost(plan):
        if plan.values["BLOCK"] == 256 and plan.values["n"] < 20:
            raise type(error)(error.message)
        return by_blocks(plan)

    gpu.cost = cost
    for _ in range(2):  # The second run recalls the fault.
        outcome = box.json("tune", "k.toml", "--samples", 10)
        assert (outcome.code, by_choice(outcome.only, "BLOCK")[256]) == (0, status)
        assert "BLOCK=256 is excluded: for n=" in outcome.err and 256 not in kept(outcome.only)
        assert all(shape["us"] for shape in outcome.only["shapes"])
        gpu.cost = by_blocks


def test_same_for_times_one_value_and_checks_them_all(box, gpu):
    wrong = "{% if V == 2 and BLOCK == 256 %}return;{% endif %}"
    recipe = COSTED.replace('"blocks" }', '"blocks", same_for = "V" }') + "    variants = { V = [1, 2] }"  # fmt: skip
    box.kernel(SOURCE.replace("if (i", wrong + "if (i"), recipe)
    gpu.cost = lambda plan: 100 * 64 / plan.values["BLOCK"]
    outcome = box.json("tune", "k.toml", "--samples", 3, "--set", "V=2")
    assert (outcome.code, kept(outcome.only), outcome.only["same_for"]) == (0, [128], [{"V": 2}])
    assert "BLOCK=256 is excluded: for V=2 n=300, `x` differs" in outcome.err
    assert {plan.values["V"] for plan, _ in gpu.timed} == {1}
    assert "variants = [{ V = 1 }, { V = 2 }]" in LOCK.read_text()
    assert box.json("plan", "k.toml", "--set", "V=2").only["params"] == {"BLOCK": 128}
    box.edit("k.toml", "V = [1, 2]", "V = [1]")
    assert "no longer lists V=2" in box.run("compile", "k.toml", "--locked").err
    assert box.run("tune", "k.toml", "--samples", 3).code == 0
    assert box.run("compile", "k.toml", "--locked").code == 0


def test_a_file_s_repeats_weigh_more_and_its_rule_outlives_a_plain_tune(box, gpu):
    box.write("kbuild.toml", "")
    box.kernel(SOURCE, RECIPE + "    tuning = { keep = 1 }")
    shutil.copy("k.toml", "other.toml")
    box.write("calls.txt", "k: n=10\n" * 30 + "k: n=0\nk: n=2000\nk: n=3000\n")
    outcome = box.json("tune", "--shapes", "calls.txt")
    assert (outcome.code, kept(outcome.only)) == (0, [64]) and "n=0 is left out" in outcome.err
    box.write("calls.txt", "n\n10\n2000\n3000\n")
    assert kept(box.json("tune", "k", "--shapes", "calls.txt").only) == [256]
    box.edit("k.toml", '"cdiv(n, BLOCK)"', '"cdiv(n, BLOCK) + 1"')
    assert "tune it with --shapes, or delete it" in box.run("tune", "k", "--max-time", 0).err
    assert [type(item) for item in read_lock(LOCK)] == [LockEntry, LockRule]


def test_an_entry_keeps_its_own_shape_until_it_is_outdated_also_across_shards(box, gpu):
    gpu.cost = lambda plan: abs(plan.values["BLOCK"] - 128) + 100
    box.run("tune", "k.toml", "--set", "n=2000", "--max-time", 0)
    gpu.cost = by_blocks
    box.run("tune", *FEW)
    assert [block(box, n) for n in (2000, 2001)] == [128, 256]
    box.edit("k.toml", '"cdiv(n, BLOCK)", block', '"cdiv(n, BLOCK) + 1", block')
    shutil.copy(LOCK, "before.lock")
    assert "the new rule serves its shape" in box.run("tune", *FEW).err
    assert (box.run("compile", "k.toml", "--locked").code, block(box, 2000)) == (0, 256)
    LOCK.rename("shard.lock")
    shutil.copy("before.lock", LOCK)
    box.run("tune", "k.toml", "--merge", "shard.lock")
    assert LOCK.read_text() == Path("shard.lock").read_text()


def test_calls_take_turns_on_random_data_and_get_the_data_that_the_recipe_names(box, simulated):
    source = """
        __global__ void k(const float* x, const int* at, const float* w, float* y, int n) {
          if (threadIdx.x < n) y[threadIdx.x] += x[at[threadIdx.x]] * w[0];
        }
    """
    box.kernel(source, """
        args = ["x: f32[n]", "at: i32[n]", "w: f32[n]", "y: inout f32[n]", "n: i32"]
        launch = { grid = 1, block = 128 }
        data = { at = "rng.permutation(n)", w = "positive" }
        reference = { y = "y + x[at] * w[0]" }
        shapes = { sizes = { n = [20, 100, 50] } }
    """)  # fmt: skip
    seen, time_us = {}, simulated.time_us

    def looking(*arguments):
        for plan, addresses in simulated.timed:
            read = {n: b.from_bytes(simulated.download(addresses[n], b.nbytes)) for n, b in plan.buffers.items()}  # fmt: skip
            assert sorted(read["at"]) == list(range(plan.values["n"])) and read["w"].min() > 0
            assert 0.5 < np.std(read["x"]) < 2 and 0.5 < np.std(read["y"]) < 2
            seen.setdefault(plan.values["n"], set()).add(addresses["x"])
        simulated.timed.clear()
        return time_us(*arguments)

    simulated.cost, simulated.time_us = lambda plan: 5.0, looking
    outcome = box.json("tune", "k.toml")
    assert outcome.code == 0 and outcome.only["rule"]["fitted"]["shapes"] == 3
    assert {n: len(places) for n, places in seen.items()} == {20: 24, 50: 21, 100: 11}


def test_a_reduction_s_schedule_is_a_part_of_each_choice(box, simulated):
    box.examples()
    box.write("calls.txt", "T=f32 rows=1 cols=3000\nT=f32 rows=300 cols=8\n")
    simulated.cost = lambda plan: 400 + abs(math.prod(plan.launches[0].grid) - 2 * plan.values["rows"])  # fmt: skip
    outcome = box.json("tune", "row_max.toml", "--shapes", "calls.txt", "--set", "reduction.split=2", "--set", "reduction.threads=128", "--budget", 3)  # fmt: skip
    assert outcome.code == 0, outcome.err
    planned = box.json("plan", "row_max.toml", "--set", "T=f32", "--set", "rows=5", "--set", "cols=99999").only  # fmt: skip
    assert planned["schedule"]["reduction.split"] == 2


def test_a_dry_run_lists_the_candidates_and_the_shapes(box):
    box.kernel(SOURCE, RANGED + '    tuning = { candidates = [{ BLOCK = 256 }, { BLOCK = 128 }] }\n    require = "BLOCK != 128 "')  # fmt: skip
    results = [box.json("tune", *FEW, "--dry-run", "--seed", seed).only for seed in (0, 0, 1)]
    assert by_choice(results[0], "BLOCK") == {64: "untried", 256: "untried", 128: "pruned"}
    assert results[0] == results[1] and results[0]["shapes"] != results[2]["shapes"]
    assert (results[0]["status"], results[0]["rule"], LOCK.exists()) == ("planned", None, False)


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ("", ["--family", "al"], "did you mean `all`?"),
        ("", ["--shapes", "none.txt"], "cannot read none.txt"),
        ("", ["--shapes", "k.toml", "--family", "all"], "--shapes replaces"),
        ('require = "n > 5000"', [], "200 drawn shapes in a row cannot be timed: `n > 5000`"),
        ('tuning = { cost_terms = "n // (BLOCK - 64)" }', [], "k.toml:11:26: error: division by zero"),
        ("tuning = { cost_terms = \"'n'\" }", [], "a cost term must be a finite number"),
    ],
)  # fmt: skip
def test_what_cannot_be_tuned_is_refused_with_its_cause(box, more, options, message):
    box.kernel(SOURCE, f"{RANGED}    {more}")
    outcome = box.run("tune", "k.toml", "--dry-run", "--samples", 3, *options)
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.gpu
def test_on_a_gpu_a_rule_survives_a_fault_a_hang_and_a_wrong_candidate(box):
    lines = {1: "x[1ll << 40] = 1;", 2: "while (((volatile float*)x)[0] != 1e30f) {}", 3: "return;"}
    extra = "".join(f"{{% if MODE == {mode} %}}{line}{{% endif %}}\n" for mode, line in lines.items())  # fmt: skip
    listed = [f"{{ BLOCK = {size}, MODE = {mode} }}" for size, mode in [(128, 0), (256, 0), (64, 1), (64, 2), (256, 3)]]  # fmt: skip
    recipe = COSTED.replace("256] }", "256], MODE = [0, 1, 2, 3] }").replace("4096", '"2**26"')
    recipe = recipe.replace('"blocks" }', f'"blocks", candidates = [{", ".join(listed)}] }}')
    box.kernel(SOURCE.replace("if (i < n)", f"{extra}if (i < n)"), recipe)
    outcome = box.json("tune", *FEW, "--timeout", 1)
    result = outcome.only
    assert outcome.code == 0, outcome.err
    assert [each["status"] for each in result["candidates"][3:]] == ["fault", "timeout", "wrong"]
    assert all(shape["us"] for shape in result["shapes"]) and result["rule"]["held_out"]["shapes"]
    assert box.run("verify", "k.toml", "--locked", "--no-edges").code == 0
    assert box.json("tune", *FEW, "--timeout", 1).only["measured"] == 0
