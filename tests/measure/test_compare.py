"""The comparison and the data, with no device."""

import numpy as np
import pytest

from kbuild.base.errors import RecipeError
from kbuild.base.shipped import RECIPES
from kbuild.hardware.target import CARDS, Arch
from kbuild.measure.verify.arithmetic import Arithmetic
from kbuild.measure.verify.compare import compare
from kbuild.measure.verify.data import DISTRIBUTIONS, make_inputs
from kbuild.measure.verify.reference import Reference, written_references
from kbuild.measure.verify.tolerance import ToleranceBasis, sum_error
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project


@pytest.fixture
def judge(box):
    """What `compare` says of `kernel(x)`, for y = reference(x)."""

    def run(reference, kernel, n, out="f32[n]", data="normal", extra="", seed=0):
        recipe = (
            f'args = ["x: f32[n]", "y: out {out}"]\nlaunch = {{ grid = 1, block = 1 }}\n{extra}\n'
        )
        box.kernel(
            "",
            recipe + f'reference = {{ y = "{reference}" }}\ncases = [{{ n = {n}, x = "{data}" }}]',
        )
        config = configure(load_recipe(box.folder / "k.toml", Project(), SCHEDULES), {}, Arch(90))
        plan = make_plan(config, config.recipe.cases[0], CARDS["H100"], seed)
        inputs, (output,) = make_inputs(plan, 0, "normal"), plan.outputs
        (reference,) = written_references(plan, inputs)
        with np.errstate(all="ignore"):
            got = (
                np.asarray(kernel(inputs["x"].copy()))
                .astype(output.dtype.numpy)
                .reshape(output.shape)
            )
        mismatch = compare(got, output, reference, ToleranceBasis(Arithmetic(plan)))
        return mismatch.summary if mismatch else ""

    return run


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


SOFTMAX = "np.exp(x - x.max()) / np.exp(x - x.max()).sum()"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("reference", "kernel", "n", "out", "data"),
    [
        ("x.sum()", lambda x: np.cumsum(x)[-1], 200_000, "f32[1]", "normal"),
        ("x.sum()", lambda x: np.cumsum(x)[-1], 200_000, "f32[1]", "positive"),
        ("x - x.mean()", lambda x: x - x.mean(), 100_000, "f32[n]", "positive"),
        ("x * x - 1", lambda x: x * x - 1, 100_000, "bf16[n]", "normal"),
        ("np.cumsum(x)", np.cumsum, 4096, "f32[n]", "normal"),
        (SOFTMAX, softmax, 131_072, "f16[n]", "normal"),
        ("np.log(x)", np.log, 100, "f32[n]", "ties"),
        ("x * 1e5", lambda x: x * 1e5, 100, "f16[n]", "normal"),
    ],
)
def test_right_f32_arithmetic_passes(judge, reference, kernel, n, out, data, seed):
    assert judge(reference, kernel, n, out, data, seed=seed) == ""


@pytest.mark.parametrize(
    ("reference", "kernel", "n", "out", "data"),
    [
        ("x.sum()", lambda x: x[1:].sum(), 4_000_000, "f32[1]", "ints"),
        ("x.sum()", lambda x: np.cumsum(x, dtype=np.float16)[-1], 5000, "f16[1]", "positive"),
        ("x.sum()", lambda x: x.astype(np.float16).sum(dtype=np.float32), 1000, "f32[1]", "normal"),
        (SOFTMAX, np.zeros_like, 131_072, "f32[n]", "normal"),
        (SOFTMAX, lambda x: softmax(x) * (x > -4), 131_072, "f32[n]", "normal"),
        ("x * 2", lambda x: x * 2.0001, 100, "f32[n]", "normal"),
        ("np.floor(x)", lambda x: x - 1, 100, "f32[n]", "ints"),
        ("x", lambda x: np.where(x > 2, np.nan, x), 1000, "f32[n]", "normal"),
        ("x", np.nan_to_num, 1000, "f32[n]", "nan"),
        ("x", np.abs, 1000, "f32[n]", "neg_inf"),
        ("x.argmax()", lambda x: len(x) - 1 - x[::-1].argmax(), 100, "i64[1]", "ties"),
    ],
)
def test_a_wrong_result_fails(judge, reference, kernel, n, out, data):
    assert "`y` differs in" in judge(reference, kernel, n, out, data)


def test_the_message_gives_the_count_and_the_worst_element(judge):
    message = judge("x", lambda x: x + np.array([0, 0.5, 0, 2]), 4, data="ones")
    assert message.startswith(
        "`y` differs in 2 of 4 elements; the worst is y[3]: got 3, wanted 1 ("
    )


def test_a_recipes_tolerance_cannot_let_zeros_pass(judge):
    loose = "tolerance = { y = { atol = 0.01 } }"
    assert judge(SOFTMAX, lambda x: softmax(x) * 1.1, 10_000, extra=loose) == ""
    assert "differs" in judge(SOFTMAX, np.zeros_like, 10_000, extra=loose)


@pytest.mark.parametrize(
    ("reference", "data", "said"),
    [
        ("np.sum(xx)", "normal", "unknown name `xx`"),
        ("x +", "normal", "bad Python"),
        ("x[:2]", "normal", "has the shape [2], and the buffer is f32[4]"),
        ("x.nope", "normal", "AttributeError"),
        ("None", "normal", "not an array of real numbers"),
        ("missing.py:f", "normal", "there is no file missing.py"),
        ("ref.py:g", "normal", "has no function `g`"),
        ("ref.py:f", "normal", "ref.py:2:5: error: the reference of `y` failed: ZeroDivisionError"),
        ("x", "nromal", "did you mean `normal`?"),
        ("x", "np.ones(3)", "this data does not fit `x`"),
    ],
)
def test_a_bad_reference_or_data_is_a_recipe_error(box, judge, reference, data, said):
    box.write("ref.py", "def f(x, n):\n    return n // 0\n")
    with pytest.raises(RecipeError) as refusal:
        judge(reference, lambda x: x, 4, data=data)
    assert said in str(refusal.value)


@pytest.mark.parametrize("dtype", ["bf16", "f64", "i8", "u32", "bool"])
def test_data_depends_on_the_seed_the_round_and_the_name(box, dtype):
    box.kernel(
        "", f'args = ["x: {dtype}[999]", "y: {dtype}[999]"]\nlaunch = {{ grid = 1, block = 1 }}'
    )
    config = configure(load_recipe(box.folder / "k.toml", Project(), SCHEDULES), {}, Arch(90))

    def draw(seed, round_, name, source="normal"):
        return make_inputs(make_plan(config, {}, CARDS["H100"], seed), round_, source)[
            name
        ].tobytes()

    assert len({draw(0, 0, "x"), draw(1, 0, "x"), draw(0, 1, "x"), draw(0, 0, "y")}) == 4
    assert all(draw(0, 0, "x", source) == draw(0, 0, "x", source) for source in DISTRIBUTIONS)


@pytest.mark.parametrize(("off", "passes"), [(1e-6, True), (1e-4, False)])
def test_weak_first_probes_do_not_fail_a_result_that_is_nearly_within(
    judge, monkeypatch, off, passes
):
    """One element in a million of a right GEMM has them. A result that is far off gets no more."""
    asked = []

    def sensitivity(self, name, probe, places, counts_jumps):
        asked.append(probe)
        return np.full(places.size, 0.2 if probe < 9 else 1.0)

    monkeypatch.setattr(Reference, "sensitivity", sensitivity)
    assert (judge("x * 1e-3", lambda x: x * 1e-3 + off, 4) == "") == passes
    assert len(asked) == (10 if passes else 6)


def test_the_tolerance_holds_the_worst_element_of_a_large_in_order_product(box):
    """c[1449, 3734] of sgemm at 4096 cubed, seed 0: an in-order f32 sum gives 123.571815."""
    config = configure(load_recipe(RECIPES / "sgemm.toml", Project(), SCHEDULES), {}, Arch(90))
    plan = make_plan(config, dict.fromkeys("mnk", 4096), CARDS["H100"])
    relative = sum_error(plan, plan.outputs[0], Arithmetic(plan))
    assert 123.571815 - 123.570972 < relative * 123.57 < 2e-3
