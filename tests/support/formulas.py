"""Recipes with `[compute]`, and random formulas beside the same computation in torch."""

import json
import random
from typing import NamedTuple


def write_compute(box, args, formulas, cases=(), extra=""):
    """`args` are separated by `;`, and so are `formulas`, each of which is `key = formula`."""
    lines = [f"args = {json.dumps([arg.strip() for arg in args.split(';')])}", extra]
    lines += [f"cases = [{', '.join(f'{{ {case} }}' for case in cases)}]", "[compute]"]
    for formula in formulas.split(";"):
        key, _, text = formula.partition("=")
        lines.append(f"{key.strip()} = {json.dumps(text.strip())}")
    return box.write("k.toml", "\n".join(lines))


class Value(NamedTuple):
    """In torch, every value has all three axes."""

    formula: str
    torch: str
    axes: str


AXES = "abc"
# Each is smooth, and keeps a moderate value moderate.
UNARY = [
    ("tanh({0})", "torch.tanh({0})"),
    ("sigmoid({0})", "torch.sigmoid({0})"),
    ("sin({0})", "torch.sin({0})"),
    ("rsqrt({0} ** 2 + 1)", "torch.rsqrt({0} ** 2 + 1)"),
    ("log1p(exp(-{0} ** 2))", "torch.log1p(torch.exp(-{0} ** 2))"),
    ("(-{0} * gain)", "(-{0} * gain)"),
]
BINARY = [
    ("({0} + {1})", "({0} + {1})"),
    ("({0} - {1})", "({0} - {1})"),
    ("({0} * {1})", "({0} * {1})"),
    ("({0} / (2 + cos({1})))", "({0} / (2 + torch.cos({1})))"),
    ("max({0}, {1} / 2 - 0.3)", "torch.maximum({0}, {1} / 2 - 0.3)"),
]
REDUCTIONS = {"mean": "mean", "sum": "sum", "max": "amax", "min": "amin", "logsumexp": "logsumexp"}


def _union(*values):
    return "".join(axis for axis in AXES if any(axis in value.axes for value in values))


def _reduced(rng, value):
    count = rng.choice([1, 1, 1, 2])
    over = sorted(rng.sample(value.axes, min(count, len(value.axes))))
    if value.axes[-1] == "c" and rng.random() < 0.4:
        over = ["c"]
    how, dims = rng.choice(list(REDUCTIONS)), [AXES.index(axis) for axis in over]
    formula = f"{how}({value.formula}, over=({', '.join(over)},))"
    torch = f"torch.{REDUCTIONS[how]}({value.torch}, {dims}, keepdim=True)"
    if how == "sum":
        formula, torch = (f"({text} / {' / '.join(over)})" for text in (formula, torch))
    return Value(formula, torch, "".join(axis for axis in value.axes if axis not in over))


def _rolled(rng, value):
    axis, shift = rng.choice(value.axes), rng.choice([1, 8])
    formula = f"at({value.formula}, {axis}=(index({axis}) + {shift}) % {axis})"
    return Value(formula, f"torch.roll({value.torch}, -{shift}, {AXES.index(axis)})", value.axes)


def _masked(rng, value):
    axis = rng.choice(value.axes)
    index = f"torch.arange({axis}).reshape({[-1 if each == axis else 1 for each in AXES]})"
    formula = f"(0.5 if index({axis}) % 3 == 1 else {value.formula})"
    return Value(formula, f"torch.where({index} % 3 == 1, 0.5, {value.torch})", value.axes)


def random_recipe(seed, steps=3):
    """Return the arguments of `write_compute`, less the cases, for a few dependent formulas."""
    rng = random.Random(seed)
    narrow = rng.choice(["f32", "f32", "bf16", "f16", "f64"])
    shapes = {"x": "abc", "u": rng.choice(["abc", "abc", "ac"]), "v": rng.choice(["c", "b", "ab"])}
    args = [f"{name}: {narrow}[{', '.join(axes)}]" for name, axes in shapes.items()]
    args.append("gain: f32 = 0.5")
    values = [
        Value(name, f"{name}[{', '.join(':' if a in axes else 'None' for a in AXES)}]", axes)
        for name, axes in shapes.items()
    ]
    formulas, in_torch = [], []
    last = values[0]
    for number in range(steps):
        first = last if last.axes else values[0]
        if rng.random() < 0.5:
            texts = rng.choice(UNARY)
            first = Value(texts[0].format(first.formula), texts[1].format(first.torch), first.axes)
        first = rng.choice([_reduced, _reduced, _reduced, _rolled, _masked])(rng, first)
        second, texts = rng.choice(values), rng.choice(BINARY)
        formulas.append(f"t{number} = {texts[0].format(first.formula, second.formula)}")
        in_torch.append(f"(t{number} := {texts[1].format(first.torch, second.torch)})")
        last = Value(f"t{number}", f"t{number}", _union(first, second))
        values.append(last)
    results = []
    for name, value in (("y", last), ("z", _reduced(rng, rng.choice(values)))):
        args.append(f"{name}: out {narrow}[{', '.join(value.axes) or 1}]")
        formulas.append(f"{name} = {value.formula}")
        results.append(f"{value.torch}.reshape({', '.join(value.axes) or 1})")
    reference = f"[{', '.join(in_torch)}, ({', '.join(results)})][-1]"
    return (
        "; ".join(args),
        "; ".join(formulas),
        f'backward = "auto"\nreference = {json.dumps(reference)}',
    )
