import json
import random
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from conftest import ROOT
from tunable import RECIPE, SOURCE, by_block

from kbuild.device.monitor import Clocks
from kbuild.measure.bench.baseline import SavedBaseline
from kbuild.measure.bench.gate import THRESHOLD, Figures, compare_paired
from kbuild.measure.bench.stats import Timing

CPU = ("--device", "cpu")
WIDE = RECIPE.replace("n = 1000", "n = 4096").replace("[1, 300]", "[4096]")
STRIDED = ("if (i < n) x[i] += 1;", "if (i < n) x[i % 64 * 64 + i / 64] += 1;")
SPILLED = ("x[i] += 1;", "{ volatile float local[2]; local[i & 1] = 1; x[i] += local[i & 1]; }")


def git(*words):
    who = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    command = ["git", *who, "-c", "protocol.file.allow=always", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def commit(folder="."):
    for words in (["init", "-q"], ["add", "--all"], ["commit", "-qm", "a change"]):
        git("-C", folder, *words)


def verdict(outcome):
    return outcome.code, outcome.only["comparison"]["verdict"]


@pytest.fixture(params=["file", "revision"])
def baseline(request, box):
    """Keeps today's state, and returns the options that compare with it."""

    def keep(*options):
        if request.param == "revision":
            commit()
            return ["k.toml", "--against-ref", "HEAD", *options]
        assert box.run("bench", "k.toml", "--save", "base.json", *options).code == 0
        return ["k.toml", "--against", "base.json", *options]

    return keep


def test_with_no_gpu_broken_coalescing_and_local_memory_fail(box, baseline):
    box.kernel(SOURCE, WIDE)
    options = baseline(*CPU)
    assert verdict(box.json("bench", *options)) == (0, "same")
    for (old, new), reason in [
        (STRIDED, "sectors 1,024 to 8,192"),
        (SPILLED, "stack bytes 0 to 8"),
    ]:
        box.kernel(SOURCE.replace(old, new), WIDE)
        outcome = box.json("bench", *options)
        assert verdict(outcome) == (1, "slower") and reason in outcome.err
        assert outcome.only["comparison"]["ratio"] is None


def test_with_no_gpu_a_new_spill_fails(box, baseline):
    source = """
        __global__ void k(float* x, int n) {
          float held[40];
          for (int j = 0; j < 40; ++j) held[j] = ((volatile float*)x)[threadIdx.x];
          for (int j = 0; j < 40; ++j) ((volatile float*)x)[threadIdx.x] = held[j] + 1;
        }
    """
    box.kernel(source, RECIPE.replace("n = 1000", "n = 64"))
    options = baseline(*CPU)
    box.edit("k.toml", "args", 'flags = ["-maxrregcount=24"]\nargs')
    outcome = box.json("bench", *options)
    assert verdict(outcome) == (1, "slower") and "spill bytes 0 to" in outcome.err


def test_with_no_gpu_mended_coalescing_is_faster(box, baseline):
    box.kernel(SOURCE.replace(*STRIDED), WIDE)
    options = baseline(*CPU)
    box.kernel(SOURCE, WIDE)
    assert verdict(box.json("bench", *options)) == (0, "faster")


def test_counts_are_compared_at_one_shape(box, baseline, monkeypatch):
    box.kernel(SOURCE, RECIPE)
    options = baseline(*CPU)
    monkeypatch.setattr("kbuild.measure.bench.counts.MOST_ELEMENTS", 500)
    assert verdict(box.json("bench", *options)) == (0, "same")


@pytest.mark.parametrize(("factor", "wanted"), [(1, (0, "same")), (1.01, (0, "same")), (1.05, (1, "slower")), (0.9, (0, "faster"))])  # fmt: skip
def test_verdicts_on_times(box, simulated, baseline, factor, wanted):
    box.kernel(SOURCE, RECIPE)
    simulated.cost = by_block({64: 100, 128: 100 * factor})
    options = baseline()
    box.edit("k.toml", "64, 128", "128, 64")
    outcome = box.json("bench", *options)
    assert verdict(outcome) == wanted
    assert outcome.only["comparison"]["ratio"] == pytest.approx(factor, abs=0.005)
    assert verdict(box.json("bench", *options, "--threshold", 20)) == (0, "same")


def test_noise_is_inconclusive_and_never_a_pass(box, simulated, baseline):
    box.kernel(SOURCE, RECIPE)
    options = baseline()
    simulated.noise = 0.3
    assert verdict(box.json("bench", *options, "--max-time", 0)) == (3, "inconclusive")


def test_the_rule_has_few_false_alarms_and_catches_five_percent():
    draw = random.Random(0)

    def verdicts(factor):
        def figures(scale):
            return Figures(Timing.of([scale * draw.gauss(100, 1) for _ in range(40)]))

        return Counter(compare_paired(figures(1), figures(factor), THRESHOLD).verdict for _ in range(500))  # fmt: skip

    assert (verdicts(1), verdicts(1.05)) == ({"same": 500}, {"slower": 500})


def test_clocks_are_recorded_and_a_change_that_they_explain_is_inconclusive(box, simulated):
    box.kernel(SOURCE, RECIPE)
    box.run("bench", "k.toml", "--save", "base.json")
    saved = json.loads(Path("base.json").read_text())
    assert saved["machine"] == {"device": "cuda", "name": "Simulated H100", "driver": "580.0"}
    assert saved["results"][0]["clocks"] == {"sm_mhz": 1980, "memory_mhz": 2619, "throttled": []}
    simulated.cost = lambda plan: 1080
    for clocks, reason in [
        (Clocks(1780, 2619), "the clocks differ by 11% between the runs"),
        (Clocks(1980, 2619, ("temperature",)), "the card was throttled (temperature)"),
    ]:
        simulated.reported_clocks = clocks
        outcome = box.json("bench", "k.toml", "--against", "base.json")
        assert verdict(outcome) == (3, "inconclusive") and reason in outcome.err
    simulated.cost = lambda plan: 2000
    assert verdict(box.json("bench", "k.toml", "--against", "base.json")) == (1, "slower")


def test_results_from_elsewhere_are_refused_before_anything_runs(box, simulated):
    box.kernel(SOURCE, RECIPE)
    box.run("bench", "k.toml", "--save", "base.json")
    simulated.ran.clear()
    for options, here in [([*CPU], "the CPU device, planned for H100"), (["--warm"], "Simulated H100 with --warm"), ([], "Another")]:  # fmt: skip
        simulated.become("Simulated H100" if options else here)
        outcome = box.run("bench", "k.toml", "--against", "base.json", *options)
        assert f"base.json was measured on Simulated H100, and this run is on {here}" in outcome.err
        assert (outcome.code, simulated.ran) == (2, [])


@pytest.mark.gpu
def test_on_a_real_card(box, baseline):
    box.kernel(SOURCE, RECIPE.replace("n = 1000", 'n = "2**24"'))
    options = baseline()
    same = box.json("bench", *options)
    assert same.only["comparison"]["ratio"] > 0 < same.only["clocks"]["sm_mhz"]
    assert same.json["machine"]["driver"][0].isdigit()


def test_a_new_case_is_not_compared_and_only_new_cases_are_no_pass(box, baseline):
    box.kernel(SOURCE, RECIPE)
    options = baseline(*CPU)
    box.write("new.toml", Path("k.toml").read_text())
    both = box.json("bench", "new.toml", *options)
    assert (both.code, [r["comparison"]["verdict"] for r in both.results]) == (0, [None, "same"])
    alone = box.run("bench", "new.toml", *options[1:])
    assert alone.code == 3 and "no case could be compared" in alone.err


def test_each_set_of_params_is_compared_with_its_own(box, simulated, baseline):
    box.kernel(SOURCE, RECIPE)
    simulated.cost = lambda plan: plan.values["BLOCK"]
    outcome = box.json("bench", *baseline("--all-params"))
    assert [r["comparison"]["verdict"] for r in outcome.results] == ["same"] * 3


def test_a_revision_uses_its_own_lock_and_pins(box, simulated):
    box.kernel(SOURCE, RECIPE.replace("n = 1000 }", "n = 1000 }, { n = 2000, BLOCK = 256 }"))
    simulated.cost = by_block({64: 100, 128: 50, 256: 70})
    commit()
    box.run("tune", "k.toml")
    results = box.json("bench", "k.toml", "--against-ref", "HEAD").results
    assert [r["comparison"]["verdict"] for r in results] == ["faster", "same"]
    commit()
    Path("kbuild.lock").unlink()
    assert box.json("bench", "k.toml", "--against-ref", "HEAD").code == 1


def test_a_revision_has_its_own_submodules_and_leaves_the_tree_alone(box):
    box.write("../library/index.h", "#define AT(i) (i)\n")
    commit("../library")
    box.write("fetched/one.h", "#define ONE 1\n")
    box.write(".gitignore", "fetched/\n")
    includes = '#include "lib/index.h"\n#include "fetched/one.h"\n'
    box.kernel(includes + SOURCE.replace("x[i] += 1", "x[AT(i)] += ONE"), WIDE)
    git("init", "-q")
    git("submodule", "add", "-q", str(box.folder.parent / "library"), "lib")
    commit()
    box.edit("lib/index.h", "(i) (i)", "(i) (i % 64 * 64 + i / 64)")
    before = git("status", "--porcelain")
    assert verdict(box.json("bench", "k.toml", *CPU, "--against-ref", "HEAD")) == (1, "slower")
    assert git("status", "--porcelain") == before


def test_a_revision_that_was_wrong_is_not_compared(box):
    box.kernel(SOURCE.replace("+= 1", "+= 2"), RECIPE)
    commit()
    box.kernel(SOURCE, RECIPE)
    outcome = box.json("bench", "k.toml", *CPU, "--against-ref", "HEAD")
    assert verdict(outcome) == (3, None)
    assert outcome.only["comparison"]["reason"].startswith("at HEAD, `x` differs")


def test_a_bad_revision_is_refused(box, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(box.folder.parent))
    box.kernel(SOURCE, RECIPE)
    outcome = box.run("bench", "k.toml", *CPU, "--against-ref", "HEAD")
    assert outcome.code == 2 and "git cannot read the history of k.toml" in outcome.err
    commit()
    for name in ("nowhere", "--all", "HEAD; touch made", ""):
        outcome = box.run("bench", "k.toml", *CPU, f"--against-ref={name}")
        assert outcome.code == 2 and f"git knows no revision `{name}`" in outcome.err


SAVED_ON_A_GPU = (ROOT / "tests/formats/bench-v1-gpu.json").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "base.json:1:2: error: base.json is not JSON"),
        ("[]", "base.json does not hold kbuild's results"),
        ('{"schema": 2}', "base.json has format 2, and this kbuild reads up to 1"),
        ('{"schema": 1, "results": []}', "base.json holds no measurement"),
        ('{"schema": 1, "results": [{"status": "measured"}]}', "base.json is damaged: a result lacks 'recipe'"),
        (SAVED_ON_A_GPU.replace('"spread"', '"other"'), "base.json is damaged: a result lacks 'spread'"),
        (SAVED_ON_A_GPU.replace('"samples": 15', '"samples": 0'), "0 is out of range"),
        (SAVED_ON_A_GPU.replace('"median_us": 18.1926719280852', '"median_us": 0'), "0 is out of range"),
        (SAVED_ON_A_GPU.replace('"samples": 15', '"samples": true'), "True is not a number"),
        (SAVED_ON_A_GPU.replace('"device": "cuda"', '"device": "cpu"'), "must have counts, and no time"),
    ],
    ids=lambda value: value[:50],
)  # fmt: skip
def test_a_bad_baseline_is_refused(box, text, message):
    box.write("base.json", text)
    outcome = box.run("bench", "saxpy", *CPU, "--against", "base.json")
    assert outcome.code == 2 and message in outcome.err


def test_a_baseline_survives_a_run_that_fails_against_it(box):
    box.kernel(SOURCE, WIDE)
    options = ["bench", "k.toml", *CPU, "--save", "base.json"]
    box.run(*options)
    before = Path("base.json").read_bytes()
    box.edit("k.cu.j2", *STRIDED)
    assert box.run(*options, "--against", "base.json").code == 1
    box.edit("k.cu.j2", "+= 1", "+= 2")
    assert box.run(*options).code == 1 and Path("base.json").read_bytes() == before


def test_stored_results_open():
    for name, device in [("bench-v1-cpu.json", "cpu"), ("bench-v1-gpu.json", "cuda")]:
        assert {each.device for each in SavedBaseline(ROOT / "tests/formats" / name).results} == {
            device
        }


def test_markdown_is_one_table_in_which_names_stay_text(box, baseline):
    box.kernel(SOURCE, 'name = "a|b <i>@all *c* d_e"\n' + WIDE.replace("    ", ""))
    options = baseline(*CPU)
    box.edit("k.cu.j2", *STRIDED)
    outcome = box.run("bench", *options, "--markdown")
    title, _, head, rule, row = outcome.out.splitlines()[:5]
    assert outcome.code == 1 and title.endswith("on the CPU device (counts, not times): 1 slower**")
    assert head.count("|") == rule.count("|") == row.count("|") == 8
    assert row.startswith("| a&#124;b &#60;i&#62;&#64;all &#42;c&#42; d_e | n=4096 | BLOCK=64 | ")
    assert row.endswith("| **slower** |")
    assert box.json("bench", *options, "--markdown").json["markdown"] == outcome.out.rstrip("\n")
