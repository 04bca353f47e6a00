"""What `plan` says of a `[compute]`, and what holds at sizes that no test can allocate."""

import json
from pathlib import Path

import pytest
from formulas import write_compute
from on_cpu import program_of

from kbuild.device.offsets import check_offsets

EXAMPLES = Path(__file__).parent / "compute_examples"


def plan(box, name, *settings):
    return box.json("plan", name, "--target=H100", *(f"--set={each}" for each in settings)).only


@pytest.mark.parametrize(
    ("name", "shape", "reads", "why"),
    [
        ("layernorm", (4096, 4096), 1, "a row stays in registers for its 2 passes"),
        ("softmax", (64, 131_072), 1, "a cluster merges the partial results"),
        ("softmax", (4, 2_000_000), 2, "a row is loaded again for each of its 2 passes"),
        ("rmsnorm_backward", (4096, 4096), 1, "those down the columns share one read"),
        ("rmsnorm_backward", (100, 4096), 2, "the array is small"),
        ("rmsnorm_backward", (4096, 4097), 2, "the rows are not aligned"),
    ],
)
def test_plan_says_how_often_an_input_is_read_and_why(box, name, shape, reads, why):
    found = plan(box, name, "T=bf16", "rows={}".format(*shape), "cols={1}".format(*shape))
    assert found["reads"]["x"] == reads
    assert why in " ".join(found["notes"])


@pytest.mark.parametrize(
    ("name", "shape", "kernel", "blocks", "is_late"),
    [
        ("row_sum", (300, 5000), "aligned_rows", 300, False),
        ("row_sum", (345, 6000), "aligned_rows", 345, True),
        ("col_sum", (41, 34_321), "short_columns", 269, True),
        ("col_sum", (528, 10_925), "odd_columns", 342, True),
        ("col_sum", (600, 7001), "odd_columns", 219, False),
    ],
)
def test_a_launch_that_would_crowd_the_next_holds_it_back(
    box, device, name, shape, kernel, blocks, is_late
):
    settings = ["T=f32", "rows={}".format(*shape), "cols={1}".format(*shape)]
    found = plan(box, name, *settings)
    assert [(each["kernel"], each["grid"][0]) for each in found["launches"]] == [(kernel, blocks)]
    assert any("wait for this one's loads" in note for note in found["notes"]) == is_late
    if is_late and (device == "cuda" or shape[0] * shape[1] < 2**22):
        options = [*(f"--set={each}" for each in settings), "--no-edges", "--device", device]
        assert set(box.json("verify", name, *options).statuses) == {"pass"}


@pytest.mark.parametrize(
    ("dtype", "shape", "blocks", "lanes", "launches"),
    [
        ("f32", (3, 150_001), 24, 1024, 1),  # Each row gets a cluster.
        ("f32", (4, 302_129), 132, 1024, 2),  # Each SM gets a block.
        ("f32", (4, 900_001), 880, 256, 2),
        ("bf16", (319, 8266), 319, 192, 1),  # With 288 lanes, the next kernel would not fit.
    ],
)
def test_a_few_megabytes_of_long_rows_spread_evenly(box, dtype, shape, blocks, lanes, launches):
    found = plan(box, "row_sum", f"T={dtype}", "rows={}".format(*shape), "cols={1}".format(*shape))
    first = found["launches"][0]
    assert (first["grid"][0], first["block"][0]) == (blocks, lanes)
    assert len(found["launches"]) == launches


@pytest.mark.slow
def test_the_printed_formulas_of_a_backward_are_a_backward_themselves(box, device):
    args = "x: f32[m, n]; w: f32[n]"
    formula = "y = x * rsqrt(mean(x * x, over=n) + 0.1) * w"
    write_compute(box, f"{args}; y: out f32[m, n]", formula, ["m = 3, n = 40"], 'backward = "auto"')
    printed = plan(box, "k_backward.toml")["formulas"]
    gradients = ["grad_y: f32[m, n]", "grad_x: out f32[m, n]", "grad_w: out f32[n]"]
    lines = [f"args = {json.dumps([*args.split('; '), *gradients])}", "[compute]"]
    box.write("own.toml", "\n".join([*lines, *(f'{k} = "{v}"' for k, v in printed.items())]))
    box.edit("k.toml", '"auto"', '"own"')
    verify = ["verify", "own.toml", "--no-edges", "--device", device]
    assert set(box.json(*verify).statuses) == {"pass"}
    # Its reference is the forward's derivative, and not its own formulas.
    box.edit("own.toml", 'grad_w = "', 'grad_w = "2 * ')
    assert "fail" in box.json(*verify).statuses


@pytest.mark.slow
@pytest.mark.parametrize("name", ["add_rmsnorm_fp8", "cross_entropy"])
def test_the_examples_pass_with_their_formulas_as_the_reference(box, device, name):
    options = ["--set=T=bf16", "--no-edges", "--device", device]
    outcome = box.json("verify", EXAMPLES / f"{name}.toml", *options)
    assert (outcome.code, set(outcome.statuses)) == (0, {"pass"}), outcome.err


@pytest.mark.slow
def test_no_offset_wraps_past_2_to_the_31(box):
    args = "x: bf16[m, n]; i: i64[m]; y: out bf16[m, n]; r: out f32[m]; c: out f32[n]"
    formulas = "r = sum(x, over=n); y = x * r + at(x, n=i); c = sum(y, over=m)"
    write_compute(box, args, formulas)
    for m, n in [(2**30 + 1, 5), (2**29, 16), (2**21, 4096), (2**17, 70_001), (3, 2**31 + 8)]:
        assert check_offsets(program_of(box, {"m": m, "n": n}), 120) is None


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["x * at(x, n=0)", "x - mean(x, over=m)"])
def test_kernels_that_count_in_32_bits_hand_larger_arrays_to_the_others(box, formula):
    write_compute(box, "x: bf16[m, n]; y: out bf16[m, n]", f"y = {formula}")
    shapes = [(2**31 // 5, 5), (2**31, 5), (2**28 - 1, 64), (5, 2**31 - 1), (40, 2**30), (3, 2**32)]
    for m, n in shapes:
        assert check_offsets(program_of(box, {"m": m, "n": n}), 120) is None
