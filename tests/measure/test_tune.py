import json
import math
import shutil
from pathlib import Path

import pytest
from conftest import ROOT
from tunable import RECIPE, SOURCE, by_block, by_choice

from kbuild.measure.tune.budget import Budget
from kbuild.measure.tune.records import Record, read_records
from kbuild.plan.lock.file import read_lock

LOCK = Path("kbuild.lock")
QUICK = ("--max-time", 0)
MODES = RECIPE.replace("BLOCK = [64, 128, 256]", "BLOCK = [64], MODE = [0, 1, 2, 3]")


def with_mode(**lines):
    """The kernel, with one more line for each of these modes."""
    extra = "".join(f"{{% if MODE == {mode[1:]} %}}{line}{{% endif %}}\n" for mode, line in lines.items())  # fmt: skip
    return SOURCE.replace("if (i < n)", f"{extra}if (i < n)")


def test_the_fastest_wins_and_slow_ones_are_dropped_early(box, simulated):
    box.kernel(SOURCE, RECIPE)
    simulated.cost = by_block({64: 100, 128: 80, 256: 200})
    outcome = box.json("tune", "k.toml")
    result = outcome.only
    assert (outcome.code, result["status"], result["params"]) == (0, "tuned", {"BLOCK": 128})
    assert (result["median_us"], result["default_us"]) == pytest.approx((80, 100), rel=0.01)
    assert by_choice(result, "BLOCK") == {64: "timed", 128: "timed", 256: "dropped"}
    assert by_choice(result, "BLOCK", "median_us")[256] is None
    (entry,) = read_lock(LOCK)
    assert (entry.card.name, entry.case, entry.params) == ("Simulated H100", {"n": 1000}, {"BLOCK": 128})  # fmt: skip


def test_each_candidate_starts_from_the_original_input(box, any_gpu):
    box.kernel(SOURCE, RECIPE)
    outcome = box.json("tune", "k.toml", *QUICK)
    assert (outcome.code, outcome.only["measured"]) == (0, 3), outcome.err
    assert set(outcome.only["counts"]) <= {"timed", "dropped"}
    assert box.run("verify", "k.toml", "--locked", "--device", "cpu").code == 0


def test_a_wrong_candidate_is_excluded_however_fast(box, any_gpu):
    box.kernel(with_mode(m1="return;", m2="if (i == 999) return;"), MODES)
    if any_gpu:
        any_gpu.cost = lambda plan: {0: 100, 1: 1, 2: 2, 3: 90}[plan.config.params["MODE"]]
    outcome = box.json("tune", "k.toml", *QUICK)
    result = outcome.only
    assert outcome.code == 0 and result["params"]["MODE"] == 0
    assert by_choice(result, "MODE") == {0: "timed", 1: "wrong", 2: "wrong", 3: "duplicate"}
    assert "`x` differs in 1 of 1000 elements; the worst is x[999]" in by_choice(result, "MODE", "reason")[2]  # fmt: skip
    assert "BLOCK=64 MODE=1 is excluded: `x` differs in 1000 of 1000" in outcome.err


def test_a_fault_and_a_hang_are_recorded_and_the_sweep_goes_on(box, any_gpu):
    fault, hang = "x[1ll << 40] = 1;", "while (((volatile float*)x)[0] != 1e30f) {}"
    box.kernel(with_mode(m0=fault, m1=hang, m3="if (n < 0) x[0] = 0;"), MODES)
    first = box.json("tune", "k.toml", "--timeout", 1, *QUICK)
    statuses = by_choice(first.only, "MODE")
    assert (first.code, statuses[0], statuses[1], statuses[2]) == (0, "fault", "timeout", "timed")
    assert first.only["params"]["MODE"] in (2, 3) and first.only["default_us"] is None
    again = box.json("tune", "k.toml", "--timeout", 1, *QUICK).only
    assert (again["measured"], again["recalled"]) == (0, 4)
    if any_gpu:
        assert box.json("tune", "k.toml", "--timeout", 1.1).only["measured"] == 1


def test_a_winner_must_also_pass_the_cases_and_their_edges(box, simulated):
    box.kernel(with_mode(m1="if (n == 65) return;", m2="if (n == 300) return;"), MODES)
    simulated.cost = lambda plan: {0: 100, 1: 10, 2: 50}[plan.config.params["MODE"]]
    result = box.json("tune", "k.toml").only
    reasons = by_choice(result, "MODE", "reason")
    assert result["params"]["MODE"] == 0
    assert reasons[1].startswith("for n=65, `x` differs") and reasons[2].startswith("for n=300, ")


def test_a_changed_input_is_caught_though_the_output_has_been_seen(box, simulated):
    source = """
        __global__ void k(float* x, float* y) {
          y[threadIdx.x] = x[threadIdx.x];
          {% if MODE %}x[threadIdx.x] = 0;{% endif %}
        }
    """
    box.kernel(source, """
        args = ["x: f32[32]", "y: out f32[32]"]
        params = { MODE = [0, 1] }
        launch = { grid = 1, block = 32 }
        reference = { y = "x" }
    """)  # fmt: skip
    result = box.json("tune", "k.toml").only
    assert "`x`" in by_choice(result, "MODE", "reason")[1] and result["params"] == {"MODE": 0}


def test_with_no_right_candidate_the_lock_is_left_alone(box, simulated):
    box.kernel(SOURCE, RECIPE)
    box.run("tune", "k.toml")
    before = LOCK.read_bytes()
    box.edit("k.cu.j2", "+= 1", "+= 2")
    outcome = box.json("tune", "k.toml")
    assert (outcome.code, outcome.only["status"], LOCK.read_bytes()) == (1, "failed", before)
    assert "no candidate can win; BLOCK=64: `x` differs" in outcome.err


def test_every_exclusion_has_its_reason_and_costs_no_gpu_time(box, simulated):
    source = """
        {% if BLOCK == 32 %}not C++{% endif %}
        __global__ void k(float* x, float* y, int n) {
          {% if BLOCK == 96 %}__shared__ volatile float big[4096]; big[threadIdx.x] = 0;{% endif %}
          const int i = blockIdx.x * {{ BLOCK }} + threadIdx.x;
          if (i < n) x[i] += 1;
        }
    """
    recipe = RECIPE.replace("[64, 128, 256] }", '[64, 32, 48, 96, 160, 2048] }\n    require = ["BLOCK % 32 == 0"]\n    budget = { shared_bytes = 1024 }')  # fmt: skip
    box.kernel(source, recipe.replace('"n: i32"', '"y: f32[2 if BLOCK == 160 else 1]", "n: i32"'))
    result = box.json("tune", "k.toml").only
    reasons = by_choice(result, "BLOCK", "reason")
    assert by_choice(result, "BLOCK") == {64: "timed", 32: "failed", 48: "pruned", 96: "pruned", 160: "pruned", 2048: "pruned"}  # fmt: skip
    assert reasons[48] == "`BLOCK % 32 == 0` does not hold for BLOCK=48"
    assert reasons[96] == "`k` uses 16384 shared bytes, over its budget of 1024"
    assert reasons[160] == "it changes an argument to `y: f32[2]`"
    assert reasons[2048] == "block.x is 2048, over its limit of 1024"
    assert {plan.config.params["BLOCK"] for plan in simulated.ran} == {64}


def test_a_time_under_the_floor_is_flagged(box, simulated):
    box.kernel(SOURCE, RECIPE)
    simulated.cost = by_block({64: 10, 128: 0.0001, 256: 10})
    outcome = box.json("tune", "k.toml")
    assert by_choice(outcome.only, "BLOCK", "suspect") == {64: False, 128: True, 256: False}
    assert "1 time(s) are shorter than the card's peak rates allow" in outcome.err


def test_an_interrupted_run_resumes_and_a_wider_space_measures_only_what_is_new(box, simulated):
    box.kernel(SOURCE, RECIPE)

    def interrupt(plan):
        if plan.config.params["BLOCK"] == 256:
            raise KeyboardInterrupt
        return 100

    def work(*options):
        result = box.json("tune", "k.toml", *options).only
        return result["measured"], result["recalled"]

    simulated.cost = interrupt
    assert box.run("tune", "k.toml").code == 130 and not LOCK.exists()
    simulated.cost = lambda plan: 100
    (records,) = box.cache.glob("v1/tuning/k/*.jsonl")
    records.write_bytes(records.read_bytes() + b'\n{"format": 1, "key": "cut sh')
    assert work() == (1, 2)
    written = LOCK.read_bytes()
    assert work() == (0, 3) and LOCK.read_bytes() == written
    box.edit("k.toml", "256]", "256, 512]")
    assert work() == (1, 3)
    assert work("--fresh") == (4, 0)
    box.edit("k.toml", '"x + 1"', '"1 + x"')
    assert work() == (4, 0)
    box.edit("k.cu.j2", "i < n", "i + 1 <= n && n > 0")
    assert work() == (4, 0)
    simulated.become("Another card")
    assert work() == (4, 0) and len(read_lock(LOCK)) == 2


def test_a_recalled_winner_is_verified_again(box, simulated):
    box.kernel(with_mode(m1="return;"), MODES)
    box.run("tune", "k.toml")
    (records,) = box.cache.glob("v1/tuning/k/*.jsonl")
    records.write_text(records.read_text().replace('"wrong", "us": null', '"timed", "us": 1.0'))
    result = box.json("tune", "k.toml").only
    assert (result["params"]["MODE"], by_choice(result, "MODE")[1]) == (0, "wrong")


def test_a_gain_within_the_noise_does_not_move_the_lock(box, simulated):
    box.kernel(SOURCE, RECIPE)
    for times, wanted in [((100, 99.8, 110), 64), ((100, 90, 110), 128), ((89.8, 90, 89.7), 128)]:
        simulated.cost = by_block(dict(zip((64, 128, 256), times, strict=True)))
        assert box.json("tune", "k.toml", "--fresh").only["params"] == {"BLOCK": wanted}


def test_a_large_space_is_searched_by_a_model_within_its_budget(box, simulated):
    recipe = RECIPE.replace("[64, 128, 256]", f"[64], A = {list(range(1, 13))}, B = {list(range(1, 13))}")  # fmt: skip
    box.kernel(SOURCE.replace("int n", "int n, int a, int b"), recipe.replace("{ grid", '{ call = "k(x, n, A, B)", grid'))  # fmt: skip

    def cost(plan):
        a, b = plan.config.params["A"], plan.config.params["B"]
        return 100 * (1 + math.log(a / 9) ** 2 + math.log(b / 4) ** 2)

    simulated.cost = cost
    result = box.json("tune", "k.toml", "--budget", 29).only
    assert (result["strategy"], result["measured"], result["counts"]["untried"]) == ("guided", 29, 115)  # fmt: skip
    assert result["median_us"] < 102
    assert box.json("tune", "k.toml", "--budget", 29).only["measured"] == 0
    assert box.json("tune", "k.toml", "--budget", 31).only["measured"] == 2
    timed = box.json("tune", "k.toml", "--budget", "0.001s", "--fresh").only
    assert (timed["status"], timed["measured"]) == ("tuned", 1)


def test_a_reduction_s_split_is_tuned_and_serves_only_nearby_shapes(box, any_gpu):
    box.examples()
    options = ["row_max.toml", "--set", "T=f32"]
    box.edit("row_max.toml", 'rows = 16, cols = "2**20"', "rows = 2, cols = 60_000")
    if any_gpu:
        any_gpu.cost = lambda plan: 100 + abs(plan.values["reduction.splits"] - 32)
    splits = ["--set", "reduction.split=1", "--set", "reduction.split=32"]
    outcome = box.json("tune", *options, *splits, "--set", "reduction.threads=256", *QUICK)
    assert outcome.code == 0 and outcome.only["counts"]["duplicate"] == 4, outcome.err
    tuned = outcome.only["schedule"]["reduction.split"]
    assert tuned == 32 or not any_gpu

    def planned(cols, *more):
        result = box.json("plan", *options, "--set", f"cols={cols}", *more).only
        return result["values"]["reduction.splits"]

    assert planned(60_000) == planned(100_000) == tuned
    assert planned(2**24) == planned(2**24, "--no-lock") != tuned
    assert len(box.json("compile", *options, "--locked").results) == 1
    verified = box.json("verify", *options, "--device", "cpu", "--no-edges")
    assert verified.code == 0
    assert {r["case"]["cols"] for r in verified.results if "schedule" in r} == {70_001}


@pytest.mark.parametrize("name", ["row_max", "col_sum"])
def test_no_knob_changes_the_artifact(box, name):
    knobs = {"split": (1, 8), "threads": ("auto", 128), "finish": ("auto", "last-block", "cluster")}
    options = [f"--set=reduction.{knob}={value}" for knob in knobs for value in knobs[knob]]
    results = box.json("compile", name, "--set", "T=f32", *options).results
    assert len(results) == 12
    assert {r["key"] for r in results} == {box.json("compile", name, "--set", "T=f32").only["key"]}


def test_a_fixed_split_is_left_alone(box):
    box.examples()
    box.edit("row_max.toml", 'split = "auto"', "split = 4")
    assert box.json("tune", "row_max.toml", "--set", "T=f32", "--dry-run").only["space"] == 1


def test_a_bench_case_s_own_params_are_kept(box, simulated):
    box.kernel(with_mode(m1="if (n < 0) x[0] = 0;"), MODES.replace("[64]", "[64, 128]").replace("n = 1000", "n = 1000, BLOCK = 64"))  # fmt: skip
    simulated.cost = lambda plan: 100 - plan.config.params["MODE"] * 5
    assert box.json("tune", "k.toml").only["space"] == 4
    assert box.json("bench", "k.toml").only["params"] == {"BLOCK": 64, "MODE": 1}


@pytest.mark.own_cache
def test_with_no_gpu_nothing_is_tuned(box):
    box.kernel(SOURCE, RECIPE)
    outcome = box.json("tune", "k.toml", "--device", "cpu")
    assert (outcome.code, outcome.statuses, LOCK.exists()) == (3, ["not_run"], False)
    assert "tuning times kernels, so it needs a GPU" in outcome.err
    dry = box.json("tune", "k.toml", "--dry-run")
    assert (dry.code, dry.only["status"], dry.only["counts"]) == (0, "planned", {"untried": 3})
    assert not box.entries()


def test_without_a_reference_nothing_can_win(box, simulated):
    box.kernel(SOURCE, RECIPE.replace('reference = { x = "x + 1" }', ""))
    outcome = box.json("tune", "k.toml")
    assert (outcome.code, outcome.statuses, LOCK.exists()) == (3, ["not_run"], False)


@pytest.mark.parametrize(
    ("text", "count", "seconds"),
    [("200", 200, math.inf), ("90s", math.inf, 90), ("1.5 min", math.inf, 90), ("ALL", math.inf, math.inf)],
)  # fmt: skip
def test_budgets(text, count, seconds):
    assert Budget.parse(text) == Budget(count, seconds)


@pytest.mark.parametrize("text", ["0", "-3", "1.5", "soon", "0s", ""])
def test_a_bad_budget_is_refused(box, text):
    outcome = box.run("tune", "saxpy", "--budget", text, "--dry-run")
    assert outcome.code == 2 and f"`{text}` is not a budget" in outcome.err


def test_stored_records_open_and_unsound_lines_are_passed_over(tmp_path):
    path = shutil.copy(ROOT / "tests/formats/tuning-v1.jsonl", tmp_path)
    kept = list(read_records(Path(path)))
    assert [(r.status, r.us) for r in kept] == [("timed", 12.5), ("wrong", None), ("timeout", None)]
    sound = {"format": 1, **vars(Record("k", {}, "s", "timed", 1.0))}
    changes = [
        {"format": "1"},
        {"us": "1"},
        {"us": None},
        {"us": -1},
        {"status": "x"},
        {"choices": 1},
    ]
    Path(path).write_text("\n".join(["[]", "7", *(json.dumps(sound | c) for c in changes)]))
    assert not list(read_records(Path(path)))


def test_the_fingerprint_kernel_is_right(box, device):
    assert box.run("verify", ROOT / "recipes/internal", "--device", device).code == 0
