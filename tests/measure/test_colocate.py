"""Whether kernels share an SM: the model against an H100's answers, and scenarios."""

import csv
from collections import Counter
from pathlib import Path

import pytest
from recorded.programs import HERE

from kbuild.hardware.coresidency import predict
from kbuild.hardware.occupancy import BlockResources
from kbuild.hardware.target import CARDS


def score(rows):
    def demand(row, which):
        threads, registers, static, dynamic, carveout = (
            int(row[f"{which}_{key}"])
            for key in ("threads", "registers", "static", "dynamic", "carveout")
        )
        return BlockResources(
            threads, registers, static + dynamic, None if carveout < 0 else carveout
        )

    verdicts = Counter()
    for row in rows:
        assert (int(row["first_sms"]), int(row["overtook"])) == (132, 0)
        shares = predict(demand(row, "first"), 1, demand(row, "second"), CARDS["H100"]).shares
        verdicts["unknown" if shares is None else shares == (int(row["beside"]) > 0)] += 1
    return verdicts


@pytest.mark.parametrize("name", ["sharing-fit.csv", "sharing-test.csv"])
def test_the_model_agrees_with_the_measurements(name):
    with open(HERE / name) as file:
        verdicts = score(csv.DictReader(file))
    assert verdicts.total() >= 100
    assert verdicts[True] >= 0.95 * verdicts.total()


def answers(outcome):
    return {(pair["first"], pair["second"]): pair["shares"] for pair in outcome.json["pairs"]}


def colocate(box, *options, scenario="sgemm_fp64"):
    return box.json("colocate", scenario, "--device", "cpu", *options)


def test_the_shipped_case_is_predicted_explained_and_fixed(box):
    outcome = colocate(box)
    assert (outcome.code, outcome.statuses) == (0, ["predicted"] * 2)
    (kernel,), pair = outcome.results[1]["kernels"], outcome.json["pairs"][0]
    assert (kernel["threads"], kernel["shared_bytes"], kernel["blocks_per_sm"]) == (256, 16384, 2)
    assert kernel["registers"] > 80  # so that it is the registers that allow only two
    assert answers(outcome) == {("fp64", "sgemm"): False, ("sgemm", "fp64"): True}
    assert pair["reason"] == (
        "fp64 sets the SM to 32 KB of shared memory, and sgemm wants at least 64 KB, for its full occupancy"
    )
    assert pair["first_carveouts"] == [[15, 100]]
    assert outcome.json["auto_carveouts"] == {"fp64": 15, "sgemm": 15}
    for carveout, shares in (("10", False), ("14%", False), ("15", True), ("64KB", True)):
        assert answers(colocate(box, "--carveout", f"fp64={carveout}"))["fp64", "sgemm"] is shares
    fixed = colocate(box, "--carveout", "auto")
    assert set(answers(fixed).values()) == {True}
    assert [result["kernels"][0]["carveout"] for result in fixed.results] == [15, 15]
    assert answers(colocate(box, "--carveout", "fp64=auto")) == answers(fixed)


def test_another_architecture_is_unknown(box):
    assert set(answers(colocate(box, "--target", "A100")).values()) == {None}


SCENARIO = """
    [[run]]
    name = "{small}"
    recipe = "k.toml"
    set = { blocks = 132, threads = 128, bytes = 0 }

    [[run]]
    name = "big"
    recipe = "k"
    set = { blocks = 64, threads = 256, bytes = 16384 }
    repeats = 3

    [require]
    share = true
"""


@pytest.fixture
def scenario(box):
    box.kernel(
        """
        __global__ void k(float* x, int blocks, int threads, int bytes) {
          for (const long long start = clock64(); clock64() - start < 1000000;) __nanosleep(1000);
          *x = 1;
        }
        """,
        """
        args = ["x: out f32[1]", "blocks: i32", "threads: i32", "bytes: i32"]
        launch = { grid = "blocks", block = "threads", smem = "bytes" }
        """,
    )
    box.write("s.toml", SCENARIO)
    return box


@pytest.mark.parametrize(
    ("old", "new", "code", "said"),
    [
        ("", "", 1, "s.toml:13:1: error: big cannot start beside {small}: {small} sets the SM to 32 KB"),
        ("[[run]]\nname = \"{", "carveout = \"auto\"\n[[run]]\nname = \"{", 0, ""),
        ("repeats = 3", "carveout = 10", 0, ""),
        ("blocks = 132,", "blocks = 9999,", 1, "beside 16 block(s) of {small}, big lacks warps: 64 + 8 is over 64"),
        ("bytes = 0", "bytes = 220_000", 1, "big lacks shared memory"),
        ("share = true", "max_slowdown = 1.5", 3, "a slowdown can be checked only on a GPU"),
        ("share = true", "max_slowdown = 0.5", 2, "`max_slowdown` is a factor of at least 1"),
        ("repeats = 3", "repeats = 0", 2, "`repeats` is 1 to 100000"),
        ("repeats = 3", "repeat = 3", 2, "did you mean `repeats`?"),
        ("repeats = 3", "priority = -1", 2, "a larger number goes first"),
        ("repeats = 3", 'stream = "of {small}"', 2, "only one stream"),
        ("repeats = 3", 'stream = "of {small}"\npriority = 1', 2, "a stream has one priority"),
        ("repeats = 3", 'carveout = "lots"', 2, "unknown name `lots`"),
        ('"big"', '"{small}"', 2, "two runs are named `{small}`"),
        ('recipe = "k"', 'recipe = "sgem"', 2, "s.toml:8:11: error: no recipe is named `sgem`"),
        ("blocks = 64", "block = 64", 2, "did you mean `blocks`?"),
        ("blocks = 64", "blocks = 0", 2, "`big` launches nothing"),
    ],
)  # fmt: skip
def test_a_scenario_is_read_strictly_and_can_be_a_check(scenario, old, new, code, said):
    scenario.edit("s.toml", old, new)
    outcome = scenario.run("colocate", "s.toml", "--device", "cpu")
    assert outcome.code == code
    assert said in outcome.err


def test_a_requirement_that_cannot_be_judged_is_not_a_pass(scenario):
    outcome = scenario.run("colocate", "s", "--device", "cpu", "--target", "L4")
    assert (outcome.code, "cannot tell whether big can start" in outcome.err) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["k.toml"], "it is a recipe"),
        (["sgemm_f64"], "did you mean `sgemm_fp64`?"),
        (["s", "--carveout", "bog=15"], "did you mean `big`?"),
        (["s", "--carveout", "1MB"], 'or a size such as "64KB"'),
        (["s", "--carveout", "big="], 'or a size such as "64KB"'),
        (["s", "--set", "thread=1"], "did you mean `threads`?"),
    ],
)
def test_bad_usage(scenario, arguments, said):
    outcome = scenario.run("colocate", *arguments, "--device", "cpu")
    assert (outcome.code, said in outcome.err) == (2, True)


def test_a_scenario_is_not_taken_for_a_recipe(scenario):
    outcome = scenario.run("compile", "s.toml")
    assert (outcome.code, "this is a scenario" in outcome.err) == (2, True)


def test_an_extension_may_be_in_capitals(scenario):
    expected = answers(colocate(scenario, scenario="s.toml"))
    for name in ("s", "k"):
        Path(f"{name}.toml").rename(f"{name}.TOML")
    Path("s.TOML").write_text(
        Path("s.TOML").read_text().replace('"k.toml"', '"k.TOML"').replace('"k"', '"k.TOML"')
    )
    assert answers(colocate(scenario, scenario="s.TOML")) == expected


def on_hopper(outcome):
    if "H100" not in outcome.results[0]["target"] and "H200" not in outcome.results[0]["target"]:
        pytest.skip("the model is Hopper's")
    return outcome.json


@pytest.mark.gpu(alone=True)
def test_a_gpu_checks_sharing_and_slowdown(scenario):
    scenario.edit("s.toml", "share = true", "share = true\nmax_slowdown = 1.15")
    apart = on_hopper(scenario.json("colocate", "s.toml"))
    assert [(pair["shared"], pair["held"]) for pair in apart["pairs"]] == [
        (False, True),
        (None, None),
    ]
    assert ["cannot start" in error["message"] for error in apart["errors"]] == [True, False]
    fixed = scenario.json("colocate", "s.toml", "--carveout", "auto")
    assert (fixed.code, fixed.json["pairs"][0]["shared"]) == (0, True)


@pytest.mark.gpu(alone=True)
@pytest.mark.parametrize("carveout", ["default", "fp64=10", "fp64=15", "auto"])
def test_the_shipped_case_on_a_gpu(box, carveout):
    found = on_hopper(box.json("colocate", "sgemm_fp64", "--carveout", carveout))
    assert found["pairs"][0]["held"] and found["pairs"][1]["held"] is not False
    assert found["pairs"][0]["shared"] is (carveout in ("fp64=15", "auto"))
    if carveout == "auto":
        used = [{len(launch["sms"]) for launch in run["launches"]} for run in found["results"]]
        assert used == [{132}, {64}]
