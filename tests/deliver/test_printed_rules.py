"""A printed rule shares work among its choices, and still chooses as the evaluated one does."""

import math
import random

import pytest
from locks import write_lock
from recording import Array

import kbuild
from kbuild.deliver.printers.python import preamble
from kbuild.deliver.printers.python_rule import rule_function
from kbuild.hardware.target import CARDS
from kbuild.plan.planner.evaluate import input_values
from kbuild.plan.selection import select

H100 = CARDS["H100"]


@pytest.mark.parametrize(
    "name", ["gemm_bf16", "gemm", "gemm_fp8", "gemm_int4", "sgemm", "sgemm_in_order", "transpose"]
)
def test_a_shipped_rule_gives_the_same_costs_when_it_is_printed(name):
    selection = select([name], {})
    (recipe,) = selection.recipes
    draw = random.Random(0)
    for config in selection.configs(recipe, [selection.arch_to_run(recipe, H100)])[-3:]:
        rule, scope = selection.rule_for(recipe, config, H100), {}
        exec(preamble("kbuild.runtime") + rule_function("printed", rule), scope)
        costs = scope["printed"](H100.card())
        for _ in range(10):
            step = draw.choice([1, 8, 128])
            case = {size: int(2 ** draw.uniform(0, 8)) * step for size in recipe.dimensions}
            evaluated = [(each.cost(case, H100), at) for at, each in enumerate(rule.choices)]
            wanted = [pair for pair in evaluated if pair[0] < math.inf]
            assert wanted and costs(input_values(config, case, H100)) == wanted, case


def test_a_let_that_fails_takes_out_only_the_choices_that_it_fails_for(box, recorder):
    box.kernel(
        "__global__ void k(float* x) {}",
        """
        args = ["x: inout f32[n]"]
        params = { BLOCK = [32, 64, 96, 128, 160] }
        launch = { call = "k(x)", grid = 1, block = "BLOCK" }
        [let]
        share = "100 // (n - 7) if BLOCK in (64, 96) else 50"
        huge = "n * 2**60 if BLOCK == 128 else 0"
        """,
        "k.cu",
    )
    choices = [
        ({"BLOCK": 64}, "n < 7", "share"),
        ({"BLOCK": 96}, "n < 9", "share + 1"),
        ({"BLOCK": 128}, "n > 6", "1 + 0 * huge"),
        ({"BLOCK": 160}, "", "1000 + share"),
    ]
    write_lock(box, choices, {"n": 5})
    recorder.become(H100)
    loaded = kbuild.load("k.toml", device="cuda")
    for n, block in {6: 64, 7: 128, 8: 96, 9: 160}.items():
        loaded(Array([n]))
        assert recorder.notes()[-1][5] == f"{block},1,1"
        assert box.json("plan", "k.toml", "--set", f"n={n}").only["params"]["BLOCK"] == block
