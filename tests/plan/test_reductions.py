import itertools
import json
import math
from contextlib import closing

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.device.program import bind
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

FINISHES = ["second-kernel", "last-block", "cluster"]
SPLITS = [
    ("auto", "auto"),
    (1, "auto"),
    (40, "second-kernel"),
    (40, "last-block"),
    (7, "cluster"),
]


def write_reduction(box, args, reference=None, cases=(), extra="", **reduction):
    lines = [f"args = {json.dumps(args)}", extra, f"cases = [{', '.join(cases)}]", "[reduction]"]
    lines += [f"{key} = {json.dumps(value)}" for key, value in reduction.items()]
    lines += [
        "[reference]",
        *(f"{key} = {json.dumps(value)}" for key, value in (reference or {}).items()),
    ]
    return box.write("k.toml", "\n".join(lines))


def run_once(device, program, x):
    with device.open(program) as session:
        session.write("x", x)
        session.run(60)
        return [session.read(buffer.name) for buffer in program.plan.outputs]


@pytest.fixture
def reduce(box, device):
    """Reduce an array on the device, along rows (axis 1) or columns (axis 0)."""
    with closing(DeviceWorker.first(device)) as remote:
        target = remote.info().target or CARDS["H100"]

        def run(op, x, axis, split, finish, strides=()):
            dtype, kept = {"float32": "f32", "float16": "f16"}[x.dtype.name], "ba"[axis]
            outputs = [f"v: out f32[{kept}]", f"i: out i64[{kept}]"][
                : 2 if op in ("min", "max") else 1
            ]
            names = [output[0] for output in outputs]
            path = write_reduction(
                box,
                [f"x: {dtype}[a, b]", *outputs],
                op=op,
                input="x",
                over=axis,
                outputs=names,
                split=split,
                finish=finish,
            )
            config = configure(load_recipe(path, Project(), SCHEDULES), {}, target.arch)
            plan = make_plan(config, dict(zip("ab", x.shape, strict=True)) | dict(strides), target)
            return remote.call(
                run_once, bind(plan, Builder(lambda _: Cache(box.cache)).build_one(config)), x
            )

        yield run


def along(axis, rows):
    return np.array(rows, np.float32) if axis else np.array(rows, np.float32).T


@pytest.mark.parametrize("axis", [0, 1])
def test_ties_nan_and_infinity_under_every_split(reduce, axis):
    tied = np.zeros(5000)
    tied[[3, 4000]] = 9
    signed_zeros = np.full(5000, -1.0)
    signed_zeros[[70, 4000]] = -0.0, 0.0
    for schedule in SPLITS:
        values, indices = reduce("max", along(axis, [tied, signed_zeros]), axis, *schedule)
        assert (values.tolist(), indices.tolist()) == ([9, 0], [3, 70])
        values, indices = reduce(
            "max", along(axis, [[np.nan, np.inf], [np.inf, np.nan]]), axis, *schedule
        )
        assert (np.isnan(values).tolist(), indices.tolist()) == ([True, True], [0, 1])
        values, indices = reduce("max", along(axis, [[-np.inf] * 1001]), axis, *schedule)
        assert (values.tolist(), indices.tolist()) == ([-np.inf], [0])


@pytest.mark.parametrize("axis", [0, 1])
def test_70000_half_ones_sum_exactly(reduce, axis):
    ones = along(axis, [[1] * 70_000]).astype(np.float16)
    assert [reduce("sum", ones, axis, *schedule)[0].tolist() for schedule in SPLITS] == [
        [70_000]
    ] * 5


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op", ["sum", "logsumexp"])
def test_a_fixed_split_gives_the_same_bits_alone_and_among_64(reduce, op, axis):
    for length, schedule in [(33, (1, "auto")), *((5003, s) for s in SPLITS[1:])]:
        # An odd length puts each row at another alignment.
        rows = np.random.default_rng(0).standard_normal((64, length))
        (together,), (again,) = (reduce(op, along(axis, rows), axis, *schedule) for _ in range(2))
        assert together.tobytes() == again.tobytes()
        for row in (1, 2, 63):
            (alone,) = reduce(op, along(axis, rows[row : row + 1]), axis, *schedule)
            assert alone.tobytes() == together[row].tobytes()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_fixed_split_gives_the_same_bits_at_any_stride(reduce, axis):
    for length, schedule in [(40, (1, "auto")), *((5000, s) for s in SPLITS[2:])]:
        x = along(axis, np.random.default_rng(0).standard_normal((8, length)))
        (dense,) = reduce("sum", x, axis, *schedule)
        for gap in (3, 8):  # only the second keeps the rows aligned
            strides = {"x.stride(0)": x.shape[1] + gap} | ({"v.stride(0)": gap} if axis else {})
            assert reduce("sum", x, axis, *schedule, strides)[0].tobytes() == dense.tobytes()
        repeated = np.broadcast_to(x[:1], x.shape)
        (copied,) = reduce("sum", repeated, axis, *schedule)
        (expanded,) = reduce("sum", repeated, axis, *schedule, {"x.stride(0)": 0})
        assert expanded.tobytes() == copied.tobytes()


@pytest.mark.parametrize(
    ("args", "over", "reference", "strides"),
    [
        (["x: f32[a, b, c]", "y: f16[a, c]", "r: out f32[a, c]"], "b", "(x * y[:, None]).sum(1)", {"x.stride(0)": 999, "x.stride(1)": [12, 13], "y.stride(0)": 20}),
        (["x: f32[a, b, c]", "y: f32[a, b]", "r: out f32[a, c]"], "b", "(x * y[..., None]).sum(1)", {"x.stride(1)": 12, "y.stride(0)": [70, 77]}),
        (["x: f32[*a, 1, b, c]", "y: f32[b, c]", "r: out f32[*a, 1]"], ["b", "c"], "(x * y).sum((2, 3))", {"x.stride(0)": [601, 604], "r.stride(0)": 2}),
        (["x: f32[a, b, c]", "y: f32[a, b]", "r: out f32[a, b]"], "c", "x.sum(2) * y", {"x.stride(1)": 11, "r.stride(1)": 3}),
    ],
    ids=["no-reduced-axis", "no-inner-axis", "no-outer-axis", "two-outer-axes"],
)  # fmt: skip
def test_each_input_has_its_own_strides(box, device, args, over, reference, strides):
    bound = ", ".join(f'"{name}" = {value}' for name, value in strides.items())
    cases = [f"{{ a = 3, b = 70, c = 8, {bound} }}"]
    keys = {"op": "sum", "input": ["x", "y"], "over": over, "before": "x * y", "outputs": "r"}
    write_reduction(box, args, {"r": reference}, cases, **keys)
    outcome = box.run("verify", "k.toml", "--no-edges", "--device", device)
    assert (outcome.code, outcome.err) == (0, ""), outcome.out


def test_a_reduction_of_a_whole_array_reads_no_stride(box):
    args = ["x: f32[m, n]", "r: out f32[1]"]
    cases = ['{ m = 2, n = 3, "x.stride(0)" = 4 }']
    write_reduction(box, args, cases=cases, op="sum", input="x", over=["m", "n"], outputs="r")
    outcome = box.run("plan", "k.toml")
    assert (outcome.code, "does not read `x.stride(0)`" in outcome.err) == (2, True), outcome.err


@pytest.mark.parametrize("name", ["x", "b", "r"])
def test_a_reduction_has_no_optional_buffers(box, name):
    args = ["x: f32[m, n]", "b: f32[m]", "r: out f32[m]"]
    write_reduction(box, args, op="sum", input="x", over="n", after="value + b", outputs="r")
    box.edit("k.toml", f'"{name}: ', f'"{name}: optional ')
    outcome = box.run("compile", "k.toml")
    assert (outcome.code, f"always uses `{name}`" in outcome.err) == (2, True), outcome.err


LSE = "np.logaddexp.reduce(x.astype(float), axis={0})"
OPS = {
    "sum": {"v": "x.sum(axis={0})"},
    "mean": {"v": "x.mean(axis={0})"},
    "logsumexp": {"v": LSE},
    "min": {"v": "x.min(axis={0})", "i": "x.argmin(axis={0})"},
    "max": {"v": "x.max(axis={0})"},
    "argmax": {"i": "x.argmax(axis={0})"},
}


@pytest.mark.parametrize(
    ("op", "axis", "finish"),
    [
        (op, axis, FINISHES[(n + axis) % 3])
        for (n, op), axis in itertools.product(enumerate(OPS), range(3))
    ],
)
def test_every_operation_on_every_axis(box, device, op, axis, finish):
    """All four configurations run dense and strided, and `verify` searches for more cases in one.

    Over all these tests, the searches have each dtype, each axis unsplit, and each axis with each
    finish.
    """
    kept = ", ".join("abc".replace("abc"[axis], ""))
    result = "T" if op in ("min", "max") else "f32"
    outputs = {name: f"{name}: out {result if name == 'v' else 'i32'}[{kept}]" for name in OPS[op]}
    first, second = "abc".replace("abc"[axis], "")
    dtypes = [["f32", "bf16"], ["f16", "f64"], ["f32", "i32"]][(axis + len(op)) % 3]
    write_reduction(
        box,
        ["x: T[a, b, c]", *outputs.values()],
        {name: text.format(axis) for name, text in OPS[op].items()},
        [
            f"{{ {'abc'[axis]} = [1, 37, 2051], {first} = 3, {second} = [1, 8] }}",
            f'{{ {"abc"[axis]} = 130, {first} = 2, {second} = 5, x = ["nan", "inf", "neg_inf", "@1"] }}',
            f'{{ {"abc"[axis]} = [37, 130, 2051], {first} = 3, {second} = 8, "x.stride({axis // 2})" = [20_000, 20_003] }}',
        ],
        f"variants = {{ T = {dtypes} }}\nparams = {{ S = [1, 5] }}",
        op=op, input="x", over="abc"[axis], outputs=list(outputs), split="S", finish=finish,
    )  # fmt: skip
    searched_dtype = dtypes[list(OPS).index(op) % 2]
    searched_split = 1 if op in ("sum", "max") else 5
    for options in (
        ["--all-params", "--no-edges"],
        ["--set", f"T={searched_dtype}", "--set", f"S={searched_split}"],
    ):
        outcome = box.run("verify", "k.toml", *options, "--device", device)
        assert (outcome.code, outcome.err) == (0, ""), outcome.out


@pytest.mark.parametrize(
    ("args", "reference", "keys"),
    [
        (["x: f32[m, n]", "y: f16[m, n]", "r: out f32[1]"], "(x * y).sum()", {"input": ["x", "y"], "over": ["m", "n"], "before": "x * y"}),
        (["w: bf16[m, n]", "v: bf16[n]", "b: f32[m]", "a: f32", "r: inout f32[m]"], "np.maximum(a * (w @ v) + b, 0) + r", {"input": ["w", "v"], "over": "n", "before": "w * v", "after": "max(a * value + b, 0) + r"}),
        (["x: f32[m, n]", "mu: f32[n]", "r: out f32[1, n]"], "1 / np.sqrt(((x - mu)**2).sum(0) / m + 1e-5)", {"input": ["x", "mu"], "over": "m", "before": "(x - mu)**2", "after": "rsqrt(value / m + 1e-5)"}),
        (["x: f32[m, n]", "s: f32[m]", "r: out f32[n]"], "(abs(x) * s[:, None]).sum(0)", {"input": ["x", "s"], "over": 0, "before": "abs(x) * s"}),
        (["int: i32[m, n]", "r: out i64[m]"], "np.where(int > 0, int // 7, int % -4).sum(1)", {"input": "int", "over": -1, "before": "int // 7 if int > 0 else int % -4"}),
    ],
    ids=["dot", "gemv", "variance", "weighted", "integers"],
)  # fmt: skip
def test_fused_expressions(box, device, args, reference, keys):
    cases = ["{ m = [1, 70], n = [5, 64, 1003] }", "{ m = 2, n = 40_000 }"]
    write_reduction(box, args, {"r": reference}, cases, op="sum", outputs="r", **keys)
    outcome = box.run("verify", "k.toml", "--device", device)
    assert (outcome.code, outcome.err) == (0, ""), outcome.out


def test_a_forced_split_of_256_gives_16_by_256_partials(box):
    box.examples()
    box.edit("row_max.toml", 'split = "auto"', "split = 256")
    plan = box.json("plan", "row_max.toml").only
    shapes = {buffer["name"]: buffer["shape"] for buffer in plan["buffers"]}
    assert (shapes["reduction.partials"], shapes["values"]) == ([16, 256], [16])
    assert [launch["grid"][0] for launch in plan["launches"]] == [16 * 256, 16]
    assert "the recipe fixes the split at 256" in plan["notes"]


@pytest.mark.parametrize(
    ("rows", "cols", "kernels", "why"),
    [
        ("2**19", 32, ["short_rows"], "lane(s) of a warp"),
        (4096, 4096, ["aligned_rows"], "threads of one block"),
        (16, "2**20", ["aligned_rows", "looped_rows"], "16 row(s) cannot keep 132 SMs busy"),
    ],
)
def test_auto_picks_from_the_shape_and_says_why(box, rows, cols, kernels, why):
    plan = box.json("plan", "row_max", "--set", f"rows={rows}", "--set", f"cols={cols}").only
    assert [launch["kernel"] for launch in plan["launches"]] == kernels
    assert why in " ".join(plan["notes"])


def test_auto_picks_from_the_target(box):
    def splits(card):
        return box.json(
            "plan", "row_max", "--set", "rows=64", "--set", "cols=2**18", "--target", card
        ).only["values"]["reduction.splits"]

    assert splits("L4") == 1 < splits("H100")


@pytest.mark.parametrize(
    ("edit", "options", "said"),
    [
        ("", ["--set", "rows=4", "--set", "cols=0"], "an empty axis has no maximum"),
        ("", ["--set", "cols=2**32"], "can index 4294967295 elements"),
        ('split = 256\nfinish = "cluster"', [], "a cluster cannot merge 256 splits"),
        ('split = 2\nfinish = "cluster"', ["--arch", "sm_80"], "at most 1 block(s)"),
    ],
)
def test_what_a_reduction_refuses(box, edit, options, said):
    box.examples()
    box.edit(
        "row_max.toml", 'split = "auto"   # or a count, or an expression\nfinish = "auto"', edit
    )
    outcome = box.run("plan", "row_max.toml", *options)
    assert (outcome.code, said in outcome.err) == (2, True), outcome.err


CONFIGS = [
    configure(
        load_recipe(ROOT / "recipes" / f"{name}.toml", Project(), SCHEDULES), {"T": dtype}, Arch(80)
    )
    for name in ("row_sum", "col_sum")
    for dtype in ("f32", "f16")
]
SIZES = st.builds(lambda bits, off: max(0, 2**bits + off), st.integers(0, 33), st.integers(-3, 3))


@given(st.sampled_from(CONFIGS), st.sampled_from(list(CARDS.values())), SIZES, SIZES)
def test_every_shape_that_fits_a_card_has_a_plan_with_small_scratch(config, card, rows, cols):
    if max(rows, 1) * max(cols, 1) > 2**36:
        rows = 2**36 // cols
    plan = make_plan(config, {"rows": rows, "cols": cols}, card)
    splits, outputs = plan.values["reduction.splits"], plan.outputs[0].size
    if config.recipe.name == "row_sum":
        assert splits * plan.values["reduction.chunk"] >= cols
    is_in_scratch = plan.values["reduction.finish"] == "second-kernel"
    assert sum(buffer.nbytes for buffer in plan.scratch) == 4 * outputs * splits * is_in_scratch
    assert all(math.prod(step.grid) == step.grid[0] for step in plan.launches)


@pytest.mark.parametrize("card", ["H100", "L4"])
def test_any_number_of_rows_near_that_of_the_sms_has_a_plan(card):
    """The automatic choice changes most often there, and a power of two seldom falls there."""
    lengths = itertools.cycle([1021, 5000, 14_101, 19_000, 70_001])
    for config, rows in itertools.product(CONFIGS, range(1, 3 * CARDS[card].sms)):
        plan = make_plan(config, {"rows": rows, "cols": next(lengths)}, CARDS[card])
        assert all(math.prod(step.block) <= 1024 for step in plan.launches)


def test_fp8_is_reduced_in_f32(box, device):
    box.write(
        "k.toml",
        """
        args = ["x: f8e4m3[m, n]", "v: f8e5m2[n]", "y: out f8e5m2[m]", "at: out i32[m]"]
        reference = { y = "(x * v).max(1)", at = "(x * v).argmax(1)" }
        cases = [{ m = 3, n = [5, 1003] }]

        [reduction]
        op = "max"
        input = ["x", "v"]
        over = "n"
        before = "x * v"
        outputs = ["y", "at"]
        """,
    )
    assert "using Real = float;" in box.run("render", "k.toml").out
    assert box.json("verify", "k.toml", "--no-edges", "--device", device).statuses == ["pass"] * 2


@pytest.mark.parametrize("over", ["m", "n"])
@pytest.mark.parametrize(
    "keys",
    [{"threads": 32, "unroll": 1}, {"lanes": 2, "unroll": 3}, {"threads": 512, "lanes": 32, "unroll": 16}],
    ids=str,
)  # fmt: skip
def test_threads_lanes_and_unroll_decide_the_launch(box, device, over, keys):
    kept, axis = ("n", 0) if over == "m" else ("m", 1)
    cases = [f"{{ {over} = [5, 1000, 9001], {kept} = [3, 8] }}"]
    args, reference = ["x: f32[m, n]", f"r: out f32[{kept}]"], {"r": f"x.sum({axis})"}
    write_reduction(
        box, args, reference, cases, op="sum", input="x", over=over, outputs="r", **keys
    )
    outcome = box.run("verify", "k.toml", "--no-edges", "--device", device)
    assert (outcome.code, outcome.err) == (0, ""), outcome.out
    launch = box.json("plan", "k.toml", f"--set={over}=100", f"--set={kept}=5000").only["launches"][
        0
    ]
    lanes, rows, _ = launch["block"]
    assert (lanes, lanes * rows) == (keys.get("lanes", lanes), keys.get("threads", lanes * rows))


def test_short_columns_stay_in_registers_unless_the_recipe_gives_a_schedule(box):
    def planned(**keys):
        args = ["x: f32[m, n]", "r: out f32[n]"]
        write_reduction(box, args, op="sum", input="x", over="m", outputs="r", **keys)
        return box.json("plan", "k.toml", "--set=m=110", "--set=n=8693").only

    automatic = planned()
    assert [launch["kernel"] for launch in automatic["launches"]] == ["short_columns"]
    assert automatic["values"]["reduction.splits"] == 1
    for keys in ({"split": 1}, {"threads": 128}, {"unroll": 2}):
        assert planned(**keys)["launches"][0]["kernel"] == "odd_columns"
        assert "short_columns" not in box.run("render", "k.toml").out


def test_a_variant_may_leave_the_widest_input_out_of_before(box, device):
    write_reduction(
        box,
        ["x: f32[m, n]", "s: f32[m]", "r: out f32[m]"],
        {"r": "x.sum(1) if WIDE else s * n"},
        ["{ m = 3, n = [5, 1003] }"],
        "variants = { WIDE = [true, false] }",
        op="sum", input=["x", "s"], over="n", before="x if WIDE else s", outputs="r",
    )  # fmt: skip
    outcome = box.run("verify", "k.toml", "--no-edges", "--device", device)
    assert (outcome.code, outcome.err) == (0, ""), outcome.out
