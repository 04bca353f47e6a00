"""Formulas of integers in a template: their values, their bounds, and the scalars that they use."""

import json
import random

import numpy as np

import kbuild

RECIPE = """
args = ["span: i32", "weight: f16", "values: out i32[count, 16, 16]", "bounds: out i32[count, 4, 4, 2]"]
let = { count = COUNT }
launch = { call = "evaluate(values, bounds, formula_scalars)", grid = 1, block = [16, 16] }
cases = [{ span = [3, -2, 0], weight = 1.5 }]
reference.values = "WANTED"
reference.bounds = "np.full((count, 4, 4, 2), 1)"
tolerance.bounds = { atol = 1 }  # The test checks these.
"""
CUDA = """
#include <kbuild/interval.cuh>
struct Scalars {
  {{ formula_scalars }}
  __device__ void run(int* values, int* bounds) const {
    {% for formula in [NAMES] %}
    {
      const int row = threadIdx.y - 8, col = threadIdx.x - 8;
      values[{{ loop.index0 }} * 256 + threadIdx.y * 16 + threadIdx.x] = bool({{ formula.typed(row=i32, col=i32) }});
    }
    if (threadIdx.x < 4 && threadIdx.y < 4) {
      const int top = 4 * threadIdx.y - 8, left = 4 * threadIdx.x - 8;
      const kb::Interval row(top, top + 3), col(left, left + 3);
      const kb::Interval truth = {{ formula.bounds(row=i32, col=i32) }};
      int* pair = bounds + {{ loop.index0 }} * 32 + threadIdx.y * 8 + threadIdx.x * 2;
      pair[0] = truth.is_always_true();
      pair[1] = truth.may_be_true();
    }
    {% endfor %}
  }
};
__global__ void evaluate(int* values, int* bounds, Scalars scalars) { scalars.run(values, bounds); }
"""
# On tiles of 4 x 4, the bounds of these are exact.
TIGHT = ["col <= row", "row - col < span and col <= row", "row // 4 == col // 4", "col % 8 < 4"]


def number(rng, depth):
    if depth == 0:
        return rng.choice(["row", "col", "row", "col", "span", "2", "5"])
    a, b = number(rng, depth - 1), number(rng, rng.randrange(depth))
    forms = [f"({a} {sign} {b})" for sign in ("+", "-", "*", "&")]
    forms += [f"({a} {sign} {rng.choice(['3', 'span', 'col'])})" for sign in ("//", "%")]
    forms += [f"abs({a})", f"-{a}", f"min({a}, {b})", f"max({a}, {b}, row)", f"clamp({a}, -2, {b})"]
    return rng.choice([*forms, f"({a} if {truth(rng, depth - 1)} else {b})"])


def truth(rng, depth):
    a, b = number(rng, depth), number(rng, rng.randint(0, depth))
    if "row" not in a and "col" not in a:
        a = "row"
    forms = [f"({a} {sign} {b})" for sign in ("<", "<=", ">", ">=", "==", "!=")]
    forms += [f"(-3 < {a} <= {b})", f"({a} * weight > {b})", f"(not {a})"]
    if depth:
        forms += [f"({truth(rng, depth - 1)} {word} {a} < {b})" for word in ("and", "or")]
    return rng.choice(forms)


def write(box, formulas):
    names = [f"mask{i}" for i in range(len(formulas))]
    grid = "row=np.arange(-8, 8)[:, None], col=np.arange(-8, 8)"
    wanted = ", ".join(f"np.broadcast_to({name}({grid}) != 0, (16, 16))" for name in names)
    recipe = RECIPE.replace("COUNT", str(len(names))).replace("WANTED", f"np.stack([{wanted}])")
    lines = [
        f"formulas.{n} = {json.dumps(text)}\n" for n, text in zip(names, formulas, strict=True)
    ]
    box.kernel(CUDA.replace("NAMES", ", ".join(names)), recipe + "".join(lines))


def test_random_formulas_agree_with_their_reference_and_lie_within_their_bounds(box):
    rng = random.Random(0)
    write(box, [*TIGHT, *(truth(rng, 2) for _ in range(40)), "row * 2**31 > col * 2**33"])
    outcome = box.run("verify", "k.toml", "--device=cpu", "--no-edges")
    assert outcome.code == 0, outcome.out + outcome.err
    evaluate = kbuild.load("k.toml", device="cpu")
    for span in (3, -2, 0):
        values, bounds = np.zeros((45, 16, 16), np.int32), np.zeros((45, 4, 4, 2), np.int32)
        evaluate(span, 1.5, values, bounds)
        tiles = values.reshape(-1, 4, 4, 4, 4)
        exact = np.stack([tiles.min((2, 4)), tiles.max((2, 4))], axis=-1)
        assert (bounds[..., 0] <= exact[..., 0]).all() and (exact[..., 1] <= bounds[..., 1]).all()
        assert span < 1 or np.array_equal(bounds[: len(TIGHT)], exact[: len(TIGHT)])


def test_a_name_that_the_template_does_not_offer_is_an_error_in_the_recipe(box):
    write(box, ["col <= rwo"])
    outcome = box.run("render", "k.toml")
    assert outcome.code == 2 and "k.toml:" in outcome.err
    assert "the formula `mask0` cannot use `rwo`" in outcome.err and "row, col" in outcome.err
