"""`[compute]` gives the right results: for each kind of formula, and under any schedule."""

import json
import os

import numpy as np
import pytest
from formulas import random_recipe, write_compute

import kbuild

FUZZ = int(os.environ.get("FUZZ", "1"))


def verified(box, device, *options):
    outcome = box.json("verify", "k.toml", "--no-edges", "--device", device, *options)
    assert set(outcome.statuses) == {"pass"}, [
        r["message"] for r in outcome.results if r["message"]
    ]
    return outcome


def knobs(**values):
    return [f"--set=compute.{name}={value}" for name, each in values.items() for value in each]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3 * FUZZ))
def test_random_formulas_and_their_gradients_agree_with_torch(box, device, torch, seed):
    args, formulas, extra = random_recipe(seed, steps=2)
    cases = ["a = 3, b = 5, c = [7, 16, 264]", "a = 2, b = 37, c = 1", "a = 1, b = 2, c = 1101"]
    write_compute(box, args, formulas, cases, extra)
    verified(box, device, *knobs(split=["auto", [3, 9][seed % 2]]))


PATTERNS = {
    "batch norm with running statistics": (
        "x: f32[n, c, w]; running: inout f32[c]; y: out f32[n, c, w]",
        "mu = mean(x, over=(n, w)); y = (x - mu) * rsqrt(mean((x - mu) ** 2, over=(n, w)) + 0.1);"
        " running = 0.9 * running + 0.1 * mu",
        "(0.9 * running + 0.1 * x.mean((0, 2)),"
        " (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 0.1))",
        "n = 5, c = 3, w = [8, 141]",
    ),
    "group norm, whose weight has one of the reduced axes": (
        "x: f16[g, c, w]; weight: f16[g, c]; y: out f16[g, c, w]",
        "d = x - mean(x, over=(c, w)); y = d * rsqrt(mean(d * d, over=(c, w)) + 0.1) * weight",
        "(x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.1) * weight[..., None]",
        "g = 2, c = 3, w = [8, 141]",
    ),
    "sums down two axes, of buffers that each lack one": (
        "x: f32[a, b, n]; u: f32[a, n]; v: f32[b, n]; y: out f32[n]; z: out f32[a, n]",
        "y = sum(x * u + v, over=(a, b)); z = sum(x * v + u, over=b)",
        "((x * u[:, None] + v).sum((0, 1)), (x * v + u[:, None]).sum(1))",
        "a = 7, b = [3, 50], n = [5, 40]",
    ),
    "a softmax down columns, with its first maxima": (
        "x: f32[m, n]; y: out f32[m, n]; best: out i32[n]",
        "e = exp(x - max(x, over=m)); y = e / sum(e, over=m); best = argmax(x, over=m)",
        "((e := np.exp(x - x.max(0))) / e.sum(0), x.argmax(0))",
        "m = [3, 300], n = [5, 40]",
    ),
    "an embedding with holes, and a transposed output": (
        "table: bf16[v, d]; ids: i32[t]; y: out f32[t, d]; turned: out f32[d, v]",
        "y = 0 if ids < 0 else at(table, v=ids); turned = table",
        "(np.where(ids[:, None] < 0, 0, table[ids]), table.T)",
        'v = 9, d = [7, 24, 200], t = 11, ids = "rng.integers(-1, v, shape)"',
    ),
    "halves of one buffer, quantised to integers": (
        "x: f32[m, width]; q: out i8[m, width // 2]; count: out i64[1]",
        "p = at(x, width=index(width // 2)) * at(x, width=index(width // 2) + width // 2);"
        " q = p / 0.01; count = sum(p > 0, over=(m, width // 2))",
        "(np.clip(np.rint((p := x[:, : width // 2] * x[:, width // 2 :]) / 0.01), -128, 127), (p > 0).sum())",
        "m = 5, width = [6, 16, 400]",
    ),
    "in place, from other elements": (
        "x: inout f32[m, n]; scale: inout f32[m]",
        "x = (at(x, n=(index(n) + 1) % n) - at(x, n=0)) * scale; scale = scale + sum(x, over=n)",
        "((new := (np.roll(x, -1, 1) - x[:, :1]) * scale[:, None]), scale + new.sum(1))",
        "m = 5, n = [3, 16, 1300]",
    ),
    "a mean loss, rounded on the way, with an optional weight": (
        "x: bf16[*m, n]; w: optional f32[n]; loss: out f32[1]; rows: optional out f32[*m]",
        "rows = sum(bf16(x * 3) * (w if w.given else 2), over=n); loss = mean(rows, over=m)",
        "((r := ((x * 3).astype('bfloat16').astype(float) * (2 if w is None else w)).sum(1)).mean(), r)",
        'm = 37, n = [3, 200], "w.given" = [true, false], "rows.given" = [true, false]',
    ),
    "short odd rows of four sizes of element, which may not lie end to end": (
        "x: inout f16[m, n]; on: bool[m, n]; more: optional f64[m, n]; y: optional out f32[m, n]",
        "y = x * on - max(x, over=n) + more; x = -x",
        "(-x, x * on - x.max(1, keepdims=True) + (0 if more is None else more))",
        'm = 301, n = [3, 13], x = ["auto", "@1"], "on.stride(0)" = 13, "more.given" = [true, false]',
    ),
    "names that C++ has": (
        "int: i16[new, NULL]; row: i16[NULL]; span: out i64[new]; exp: out bool[new, NULL]",
        "i = int // 7 + (row & 3); Real = max(i, over=NULL); span = Real - argmin(i, over=NULL); exp = i == Real",
        "((i := int // 7 + (row & 3)).max(1) - i.argmin(1), i == i.max(1, keepdims=True))",
        "new = 3, NULL = [5, 16, 301]",
    ),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", PATTERNS)
def test_each_pattern_agrees_with_numpy_and_with_its_own_formulas(box, device, name):
    args, formulas, reference, case = PATTERNS[name]
    write_compute(box, args, formulas, [case], f"reference = {json.dumps(reference)}")
    verified(box, device, *knobs(split=["auto", 3]))
    if name.startswith("short odd rows"):  # In one lane, they pass through shared memory.
        verified(box, device, *knobs(lanes=[1]))
    write_compute(box, args, formulas, [case])
    verified(box, device)


@pytest.mark.slow
def test_a_thread_takes_several_short_odd_rows_of_a_large_array(box, device):
    args, formulas = "x: f16[m, n]; y: out f16[m, n]", "y = x - max(x, over=n)"
    extra = 'reference = "x - x.max(1, keepdims=True)"'
    cases = {
        "short_two_pair_rows": (660_003, 2, 4),
        "short_single_rows": (150_001, 3, 2),
        "short_odd_rows": (210_001, 5, 2),
    }
    path = write_compute(
        box, args, formulas, [f"m = {m}, n = {n}" for m, n, _ in cases.values()], extra
    )
    for kernel, (m, n, rows) in cases.items():
        plan = box.json("plan", path, "--target=H100", f"--set=m={m}", f"--set=n={n}").only
        assert plan["launches"][0]["kernel"] == kernel
        assert f"1 lane(s) of a warp take {rows} at a time" in " ".join(plan["notes"])
    verified(box, device)


# The lanes and the length of a row that choose each kernel
ROW_KERNELS = {
    "short_single_rows": (16, 61),
    "short_two_pair_rows": (1, 2),
    "short_pair_rows": (4, 26),
    "short_rows": (1, 16),
    "short_odd_rows": (1, 13),
    "lean_aligned_rows": (16, 512),
    "lean_odd_rows": (16, 509),
    "aligned_rows": (16, 520),
    "odd_rows": (16, 515),
    "looped_rows": (16, 1027),
}


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ROW_KERNELS)
def test_each_kernel_along_rows_rotates_a_row_by_any_shift(box, device, kernel):
    lanes, cols = ROW_KERNELS[kernel]
    args = "x: f16[m, n]; shift: i64[m]; gain: optional f32[m]; w: f16[n]; y: out f16[m, n]"
    formulas = "y = at(x, n=(index(n) + shift) % n) - max(x, over=n) + gain + w"
    turned = "np.take_along_axis(x, (np.arange(n) + shift[:, None]) % n, 1)"
    reference = f"{turned} - x.max(1, keepdims=True) + (0 if gain is None else gain[:, None]) + w"
    shifts = "np.resize([0, 1, 8, n - 8, n - 1, n, -1, -8, 3 * n + 5, -2**40, 2**40], shape)"
    case = f'm = 11, n = {cols}, shift = "{shifts}", "gain.given" = {str(lanes > 1).lower()}'
    path = write_compute(box, args, formulas, [case], f'reference = "{reference}"')
    plan = box.json("plan", path, "--target=H100", *knobs(lanes=[lanes])).only
    assert [launch["kernel"] for launch in plan["launches"]] == [kernel]
    verified(box, device, *knobs(lanes=[lanes]))


def kernels_of(box, case):
    settings = (f"--set={name}={value}" for name, value in case.items())
    plan = box.json("plan", "k.toml", "--target=H100", *settings).only
    return [launch["kernel"].rstrip("0123456789") for launch in plan["launches"]]


def verify_kernels(box, device, args, formulas, reference, cases):
    """`cases` has a list of cases for each kernel, all of which must choose it."""
    texts = [
        ", ".join(f'"{name}" = {json.dumps(value)}' for name, value in case.items())
        for own in cases.values()
        for case in own
    ]
    write_compute(box, args, formulas, texts, f"reference = {json.dumps(reference)}")
    for kernel, own in cases.items():
        for case in own:
            assert kernels_of(box, case) == [kernel], case
    verified(box, device)


@pytest.mark.slow
def test_threads_go_on_from_row_to_row_where_nothing_is_reduced(box, device):
    verify_kernels(
        box,
        device,
        "x: inout bf16[a, b, n]; gain: f16[a, b]; w: optional i8[b, n]; y: out f32[a, b, n]",
        "y = x * gain + w + index(n) - index(a); x = -x",
        "(-x, x * gain[..., None] + (0 if w is None else w) + np.arange(n) - np.arange(a)[:, None, None])",
        {
            "flat_vectors": [{"a": 3, "b": 5, "n": 12}, {"a": 1700, "b": 9, "n": 36}],
            "crossing_vectors": [
                *({"a": 7, "b": 43, "n": n} for n in (1, 2, 3, 6, 301)),
                {"a": 2, "b": 1, "n": 65_537},
                {"a": 1, "b": 1, "n": 3, "w.given": False},
            ],
            "flat_elements": [{"a": 5, "b": 7, "n": 9, "x.stride(0)": 70}],
            "looped_rows": [{"a": 2, "b": 3, "n": 257, "x.stride(0)": 800}],
        },
    )  # fmt: skip


def test_vectors_do_not_cross_rows_that_an_input_has_in_another_order(box):
    write_compute(box, "x: f32[b, a, n]; y: out f32[a, b, n]", "y = x")
    assert kernels_of(box, {"a": 4, "b": 5, "n": 3}) == ["flat_elements"]


@pytest.mark.slow
def test_one_thread_takes_rows_of_each_length_under_eight(box, device):
    verify_kernels(
        box,
        device,
        "x: f16[m, n]; w: f16[n]; t: f16[m]; best: out i32[m]; spread: out f32[m]",
        "best = argmax(x, over=n); s = x * t + w + at(x, n=(index(n) + 1) % n);"
        " spread = mean((s - mean(s, over=n)) ** 2, over=n)",
        "x.argmax(1), (x * t[:, None] + w + np.roll(x, -1, 1)).var(1)",
        {
            "tiny_rows": [*({"m": 131, "n": n} for n in range(1, 8)), {"m": 410_001, "n": 2}],
            "single_rows": [{"m": 3, "n": 301}],
        },
    )


@pytest.mark.slow
def test_short_columns_stay_in_registers_for_all_their_passes(box, device):
    verify_kernels(
        box,
        device,
        "x: inout f16[g, c, n]; w: f32[c]; t: optional f16[n]; best: out i32[g, n]",
        "best = argmax(x, over=c); s = x * w + t; x = exp(s - logsumexp(s, over=c))",
        "((e := np.exp(x * w[:, None] + (0 if t is None else t))) / e.sum(1, keepdims=True), x.argmax(1))",
        {
            "tiny_columns": [{"g": 3, "c": c, "n": 45} for c in (1, 4, 7)],
            "short_columns": [
                *({"g": 2, "c": c, "n": 19} for c in (8, 11, 37, 512)),
                {"g": 1, "c": 90, "n": 3, "t.given": False, "x": "ties"},
                {"g": 1, "c": 35, "n": 68_000},
            ],
        },
    )  # fmt: skip
    assert len(kernels_of(box, {"g": 2, "c": 513, "n": 19})) > 1
    assert len(kernels_of(box, {"g": 2, "c": 90, "n": 3})) > 1  # Its loads would not be coalesced.


@pytest.mark.slow
def test_sums_along_odd_rows_and_down_their_columns_share_one_read(box, device):
    args = "x: bf16[m, n]; along: out f32[m]; down: out f32[n]"
    extra = 'reference = "x.sum(1), x.sum(0)"'
    write_compute(box, args, "along = sum(x, over=n); down = sum(x, over=m)", [], extra)
    assert kernels_of(box, {"m": 6301, "n": 1001}) == ["odd_rows_and_columns", "merge_columns"]
    verified(box, device, "--set=m=6301", "--set=n=1001")


@pytest.mark.slow
def test_a_quotient_by_a_row_s_divisor_is_correctly_rounded_before_it_is_made_whole(box, device):
    args = "x: f32[m, n]; b: f32[m]; whole: out f32[m, n]; q: out i8[m, n]; u: out u8[m, n]"
    write_compute(box, args, "whole = floor(x / b); q = x / b; u = x / b")
    b = np.array([0.1, 3, -49, 1e-42, 1e-25, 1e30, 3e38, 0, np.inf, np.nan], np.float32)
    with np.errstate(all="ignore"):
        x = np.arange(-300, 300, 0.5, np.float32) * np.nan_to_num(b, nan=1, posinf=1)[:, None]
        x[:, :3] = 1e30, -np.inf, np.nan
        quotient = x / b[:, None]
    whole, q, u = kbuild.load("k.toml", device=device)(x, b)
    np.testing.assert_array_equal(whole, np.floor(quotient))
    np.testing.assert_array_equal(q, np.clip(np.rint(np.nan_to_num(quotient)), -128, 127))
    np.testing.assert_array_equal(u, np.clip(np.rint(np.nan_to_num(quotient)), 0, 255))


@pytest.mark.slow
@pytest.mark.parametrize("over", ["m", "n"])
@pytest.mark.parametrize("passes", [1, 3])
def test_every_schedule_gives_the_same_results(box, device, over, passes):
    kept, axis = ("n", 0) if over == "m" else ("m", 1)
    args = f"x: f16[m, n]; best: out i64[{kept}]; spread: out f32[{kept}]"
    formulas = f"best = argmax(x, over={over}); spread = mean((x - mean(x, over={over})) ** 2, over={over})"
    reference = f"x.argmax({axis}), x.var({axis})"
    if passes == 3:
        args += "; y: out f16[m, n]"
        formulas += f"; y = x / sum(abs(x - spread), over={over})"
        reference += f", x / abs(x - x.var({axis}, keepdims=True)).sum({axis}, keepdims=True)"
    cases = [
        f"{over} = [2, 3, 64, 1203], {kept} = 8",
        f'{over} = 1200, {kept} = 3, x = ["ties", "@1"]',
    ]
    write_compute(box, args, formulas, cases, f'reference = "{reference}"')
    verified(box, device, *knobs(split=[2, 7], finish=["second-kernel", "last-block", "cluster"]))
    verified(box, device, *knobs(split=[1], lanes=[1, 16, 64], threads=[32, 512]))


@pytest.mark.slow
def test_tiles_of_any_width_and_wide_tiles_in_clusters_give_the_same_results(box, device):
    args = "x: bf16[g, m, n]; total: out f32[g, n]"
    write_compute(box, args, "total = sum(x, over=m)", ["g = 3, m = [5, 90], n = [19, 40]"], "")
    verified(box, device, *knobs(lanes=[3, 19], split=[1, 3], finish=["cluster", "last-block"]))

    wide = ["--set=g=1", *(f"--set=m={m}" for m in (4, 13)), "--set=n=65539"]
    case = {"g": 1, "m": 7, "n": 65539, "compute.split": 1}
    assert kernels_of(box, case) == ["wide_odd_columns"]
    verified(box, device, *wide, *knobs(split=[1, 2], finish=["cluster"]))


@pytest.mark.slow
def test_masked_rows_infinities_empty_axes_and_large_means(box, device):
    write_compute(
        box,
        "x: f32[m, n]; total: out f32[m]; variance: out f32[m]; p: out f32[m, n]",
        "total = logsumexp(x, over=n); variance = mean((x - mean(x, over=n)) ** 2, over=n);"
        " e = exp(x - max(x, over=n)); p = e / sum(e, over=n)",
    )
    x = np.zeros((4, 1001), np.float32)
    x[0], x[1, 1:], x[2, 700], x[3] = -np.inf, -np.inf, np.inf, 10_000 + np.arange(1001) % 7 - 3
    for chosen in ({}, {"compute.split": 3}, {"compute.split": 9}):
        k = kbuild.load("k.toml", device=device, **chosen)
        total, variance, p = k(x)
        assert total[:3].tolist() == [-np.inf, 0, np.inf] and np.isnan(variance[:3]).all()
        assert np.isnan(p[[0, 2]]).all() and p[1].tolist() == [1] + [0] * 1000
        assert variance[3] == pytest.approx(4, rel=1e-3)
        total, variance, p = k(np.zeros((2, 0), np.float32))
        assert total.tolist() == [-np.inf] * 2 and np.isnan(variance).all() and p.shape == (2, 0)


@pytest.mark.slow
def test_at_is_nan_or_zero_outside_its_axis(box, device):
    args = "x: f32[n]; c: i32[n]; i: i64[k]; y: out f32[k]; z: out i32[k]; after: out f32[n]"
    write_compute(box, args, "y = at(x, n=i); z = at(c + 1, n=i); after = at(x, n=index(n) + 1)")
    x, i = np.arange(8, dtype=np.float32), np.array([-1, 0, 7, 8, 2**40])
    y, z, after = kbuild.load("k.toml", device=device)(x, x.astype(np.int32), i)
    np.testing.assert_array_equal(y, [np.nan, 0, 7, np.nan, np.nan])
    np.testing.assert_array_equal(after, [*range(1, 8), np.nan])
    assert z.tolist() == [0, 1, 8, 0, 0]


def test_a_power_of_zero_has_no_gradient_and_a_negated_exponent_gives_a_float(box, device):
    write_compute(
        box,
        "x: f32[n]; y: out f32[n, 3]",
        "y = x ** index(3) * 2 ** -index(3) + x ** 0",
        ['n = 9, x = "ties"'],
        'backward = "auto"\nreference = { y = "(x[:, None] / 2) ** np.arange(3) + 1" }',
    )
    assert verified(box, device).statuses == ["pass", "pass"]


def test_the_formulas_as_a_reference_give_0_for_an_integer_to_a_negative_power(box, device):
    write_compute(box, "y: out i32[n]", "y = 2 ** (index(n) - 3)", ["n = 6"])
    verified(box, device)


def test_the_formulas_as_a_reference_saturate_at_the_ends_of_64_bits(box, device):
    args = "x: f32[n]; y: out i64[n]; z: out u64[n]"
    write_compute(box, args, "y = x * 2.0 ** 62; z = x * 2.0 ** 63", ['n = 40, x = "ints"'])
    verified(box, device)


def test_the_formulas_as_a_reference_are_accurate_enough_down_long_columns_of_f64(box, device):
    case = 'm = 1023, n = 21, "x.stride(0)" = 0'
    write_compute(box, "x: f64[m, n]; y: out f64[m, n]", "y = x - mean(x, over=m)", [case])
    verified(box, device)


def test_floor_division_by_infinity_gives_0_or_minus_1(box, device):
    write_compute(box, "x: f32[n]; b: f32; y: out f32[n]", "y = x // b")
    divide, x = kbuild.load("k.toml", device=device), np.array([-7.5, -1, 0, 1, 7.5], np.float32)
    for b in (np.inf, -np.inf, 2, -0.1):
        np.testing.assert_array_equal(divide(x, b), x // np.float32(b))
