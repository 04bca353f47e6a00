"""A mistake in `[compute]` is reported at its place in the recipe, with what to do about it."""

import pytest
from formulas import write_compute

ARGS = "x: f32[m, n]; ids: i32[m]; y: out f32[m]"
# The formulas, the text that the error underlines, and what it says.
MISTAKES = [
    ("y = sum(z, over=n)", "z", "unknown name `z`"),
    ("y = summ(x, over=n)", "summ", "did you mean `sum`"),
    ("y = sum(x, over=k)", "k", "`k` is not an axis of this value"),
    ("y = sum(ids, over=n)", "n", "there are [m]"),
    ("y = sum(x)", "sum(x)", "write sum(x, over=d)"),
    ("y = max(x)", "max(x)", "`max` of one value needs `over`"),
    ("y = sum(x, over=(n, n))", "(n, n)", "each only once"),
    ("y = x * 2", "x * 2", "this varies along `n`, and `y` is [m]"),
    ("y = t; t = sum(x, over=n)", "t", "`t` has no value yet"),
    ("y = y + 1", "y", "`y` has no value yet"),
    ("x = 1; y = 0", "x", "mark it `inout`"),
    ("m = 1; y = 0", "m", "is the name of another value"),
    ("y = at(x, n=ids / 2)", "ids / 2", "a position must be an integer"),
    ("y = at(x)", "at(x)", "write at(x, d=position)"),
    ("y = exp(ids, 2)", "exp(ids, 2)", "`exp` takes 1 argument(s), not 2"),
    ("y = where(ids, 1, 2)", "where", "write `a if test else b`"),
    ("y = sign(ids)", "sign", "write `(x > 0) - (x < 0)`"),
    ("y = np.exp(ids)", "np.exp(ids)", "call a function by its name alone"),
    ("y = x[0]", "x[0]", "at(x, d=position) indexes one"),
    ("y = sum(x & 1, over=n)", "x & 1", "`&` needs integers"),
    ("y = index(k)", "k", "`k` is not an axis of any buffer"),
    ("y = ids + 'text'", "'text'", "is text, and a number is needed"),
]


def underlined(error):
    lines = error.splitlines()
    (number,) = (i for i, line in enumerate(lines) if set(line) == {" ", "^"})
    return lines[number - 1][lines[number].index("^") : len(lines[number])]


@pytest.mark.quick
@pytest.mark.parametrize(("formulas", "place", "said"), MISTAKES, ids=[m[0] for m in MISTAKES])
def test_a_mistake_in_a_formula_is_underlined(box, formulas, place, said):
    write_compute(box, ARGS, formulas, ["m = 2, n = 3"])
    outcome = box.run("plan", "k.toml")
    assert (outcome.code, said in outcome.err) == (2, True), outcome.err
    assert outcome.err.startswith("k.toml:") and underlined(outcome.err) == place


@pytest.mark.parametrize(
    ("args", "formulas", "extra", "said"),
    [
        ("x: f32[m]; y: out f32[m]", "t = x", "", "nothing writes `y`"),
        ("x: f32[m]", "t = x", "", "[compute] has no output"),
        ("x: f32[n, n]; y: out f32[n]", "y = sum(x, over=n)", "", "has the axis `n` twice"),
        ("x: f32[2 * n]; y: out f32[n]", "y = at(x, n=0)", "", 'let = { d = "2 * n" }'),
        ("x: u64[m]; y: out f32[m]", "y = x", "", "declare it i64"),
        ("x: f32[m]; y: out f32[m]", "y = x", 'scratch = ["s: f32[m]"]', "makes its own scratch"),
        ("x: i32[m]; y: out f32[m]", "y = x", 'backward = "auto"', "needs a float input"),
        (
            "x: f32[m, n]; i: i32[k]; y: out f32[k, n]",
            "y = at(x, m=i)",
            'backward = "auto"',
            "no gradient can be derived: for `x`",
        ),
    ],
)
def test_what_cannot_be_computed_is_refused_with_the_reason(box, args, formulas, extra, said):
    write_compute(box, args, formulas, (), extra)
    outcome = box.run("compile", "k.toml")
    assert (outcome.code, said in outcome.err) == (2, True), outcome.err


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("n=0", "an empty axis has no maximum"),
        ("n=2**31 + 1", "`y` can index 2147483648 elements"),
        ("compute.lanes=48", "`lanes` must be a multiple of 32"),
        ("compute.lanes=0", 'is "auto" or an integer from 1 up'),
        ("compute.finish=clutser", "did you mean `cluster`"),
    ],
)
def test_a_call_that_cannot_be_scheduled_is_refused(box, setting, said):
    write_compute(box, "x: f32[m, n]; y: out i32[m]", "y = argmax(x, over=n)", ["m = 2, n = 3"])
    outcome = box.run("plan", "k.toml", "--set", setting)
    assert (outcome.code, said in outcome.err) == (2, True), outcome.err
