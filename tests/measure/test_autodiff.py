"""The derivative of plain NumPy code, held to finite differences of the same code."""

import builtins
import math
import textwrap

import numpy as np
import pytest

from kbuild.measure.verify.autodiff.elementwise import DERIVATIVES
from kbuild.measure.verify.autodiff.recorders import NumpyRecorder
from kbuild.measure.verify.autodiff.tape import NotDifferentiable

RNG = np.random.default_rng(0)
INPUTS = {"x": RNG.normal(size=(3, 4)), "w": RNG.normal(size=4), "m": RNG.normal(size=(4, 4))}
INDEX = np.array([2, 0, 2])


def run(code, arrays, scope):
    if "return" not in code:
        code = f"return {code}"
    scope = {**scope, "index": INDEX}
    exec("def f(x, w, m):\n" + textwrap.indent(textwrap.dedent(code), "  "), scope)
    with np.errstate(all="ignore"):
        return scope["f"](**arrays)


def plain(code, **changed):
    arrays = {name: array.copy() for name, array in {**INPUTS, **changed}.items()}
    return np.asarray(run(code, arrays, {"np": np, "math": math}))


def derivative(code, seed):
    recorder = NumpyRecorder(INPUTS, None)
    arrays = {name: recorder.argument(name, array.copy()) for name, array in INPUTS.items()}
    names = {**vars(builtins), "__import__": recorder.importer}
    made = run(code, arrays, {**recorder.modules, "__builtins__": names})
    np.testing.assert_allclose(recorder.result(made), plain(code), rtol=1e-12, atol=1e-14)
    return recorder.gradients([(made, seed)])


def assert_matches_finite_differences(code):
    seed = np.random.default_rng(1).normal(size=plain(code).shape)
    found = derivative(code, seed)
    assert any(gradient.any() for gradient in found.values())
    for name, array in INPUTS.items():
        steps = 1e-6 * np.eye(array.size).reshape(-1, *array.shape)
        moves = [plain(code, **{name: array + s}) - plain(code, **{name: array - s}) for s in steps]
        wanted = [(move * seed).sum() / 2e-6 for move in moves]
        np.testing.assert_allclose(found[name].ravel(), wanted, rtol=1e-5, atol=1e-7)


CODE = [
    "(e := np.exp(x - x.max(1, keepdims=True, initial=-np.inf))) / e.sum(1, keepdims=True)",
    "x / np.sqrt((x * x).sum(1, keepdims=True) / 4 + 1e-6) * w",
    "(x - x.mean(-1, keepdims=True)) / x.std(axis=-1, keepdims=True, ddof=1) + np.var(m)",
    "np.where(x > 0, np.sqrt(x), 0.1 * x) + np.clip(x, -0.5, w) + x.clip(min=0)",
    "x[np.arange(3), index] - np.logaddexp.reduce(x, axis=1) + w[index] + x[x > 0].sum()",
    "np.take_along_axis(x, index[:, None], 1) * np.sort(x)[:, ::-2] + np.take(m, [1, 1])",
    "np.einsum('ij,jk->ik', x, m) + np.einsum('...j,j', x, w)[:, None] + np.einsum('ii', m)",
    "np.einsum('ij,k->j', x, w) + np.einsum('ij,ij->j', x, w[None]) + np.einsum('ji', m)",
    "x @ m.T + (x @ w)[:, None] + w @ m + x.dot(m) + np.dot(w, w) + np.inner(x, m)",
    "(x.reshape(3, 2, 2) @ m[:2, :2]).swapaxes(0, 1).ravel() + np.outer(x[:, 0], w).flatten()",
    "np.tensordot(x[..., None] * w, m, 2) + np.tensordot(x, m, ([1], [0]))[:, 1] + np.trace(m)",
    "x.cumsum(1) + np.cumsum(x, axis=0) + np.cumsum(w) + x.cumprod(1) + x.prod(0) + m.prod()",
    "np.maximum.accumulate(x, 1) + np.add.reduce(x) + np.min(x, axis=(0, 1)) + np.amax(m, 0)",
    "np.concatenate([-x[:, 2:], x[:, :2], np.ones((3, 1))], -1) * np.append(w, 2.0)",
    "np.stack(np.split(x, 2, 1)).sum(0) + np.tile(w[:1], 2) + np.repeat(w[1:2], 2)",
    "np.pad(x, 1, constant_values=3) * np.pad(x, 1, 'reflect') + np.tril(m).sum() + np.roll(w, 1)[0]",
    "x / np.linalg.norm(x, axis=1, keepdims=True) + np.linalg.norm(w, 1) + np.linalg.solve(m, w)",
    "np.convolve(x[0], w[:2], 'same') + np.correlate(x.ravel(), w)[:4] + np.diff(w, prepend=0)",
    "np.convolve(w[:3], x.ravel()) + np.correlate(w, x[:2].ravel(), 'same').sum()",
    "np.sum(x, 1, where=x > 0) + np.mean(x, 1, where=w < 0) + np.average(x, 1, weights=w * w)",
    "np.bincount(index, x[:, 0], 4) + np.select([w > 1, w > 0], [w * w, w], 1.0) + np.floor(w)",
    "0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) + math.exp(w[0])",
    "np.vectorize(lambda v: v * v if v > 0 else math.sin(v))(x)",
    "np.array([np.asarray(row, np.float64) @ w for row in x]) + sum(x.T) + max(w)",
    "2**x + abs(x) ** w + x % 0.7 - (x > 0) * x + x.astype(float) + np.full(4, w[0])",
    "np.apply_along_axis(np.cumsum, 0, x) + np.apply_along_axis(np.sum, 0, m) + np.polyval(w, x)",
    "np.mean([x, x * x], axis=0) + np.max([w[0], w[1], 0.0])",
    "y = x * x\ny += w\ny *= y\nx /= 2\nreturn y + x",
    "y = np.exp(x)\nfor row in y:\n  row /= row.sum()\nreturn y",
    "y = np.zeros((3, 4))\nh = 0\nfor t in range(4):\n  h = w[t] * h + x[:, t]\n  y[:, t] = h\nreturn y",
    "y = np.empty_like(x)\nview = y.T\nview[:] = x.T**2\ny[0][1] = w[0]\ny[x < 0] *= 3\nreturn y",
    "import numpy\nfrom numpy import zeros\ny = zeros(4)\nnumpy.add.at(y, index, x[:, 1] ** 2)\nreturn y",
    "y = x.copy()\nnp.exp(y, out=y)\nnp.divide(y, w, out=y, where=w > 0)\nreturn y * x",
    "s = w[0]\nfirst = s\ns += w[1]\nreturn s * first",
    "y = np.zeros(x.shape, np.float64)\nnp.put_along_axis(y, index[:, None], x[:, :1], 1)\nreturn y",
]


@pytest.mark.parametrize("code", CODE)
def test_ordinary_code(code):
    assert_matches_finite_differences(code)


def test_scipys_softmax_and_its_relatives():
    pytest.importorskip("scipy.special")
    imports = "import scipy.special\nfrom scipy import special\nfrom scipy.special import softmax\n"
    code = "softmax(x, axis=1) + special.logsumexp(m, 0) * scipy.special.log_softmax(w)"
    assert_matches_finite_differences(f"{imports}return {code}")


@pytest.mark.parametrize("name", sorted(DERIVATIVES.keys() - {"ldexp"}))
def test_each_elementwise_function(name):
    module = np if hasattr(np, name) else pytest.importorskip("scipy.special")
    operands = [
        "1.5 + np.sin(x) / 3" if name == "arccosh" else "0.5 + np.sin(x) / 3",
        "0.4 + w / 9",
    ]
    call = f"f({', '.join(operands[: len(DERIVATIVES[name])])})"
    assert_matches_finite_differences(f"from {module.__name__} import {name} as f\nreturn {call}")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("np.fft.fft(x).real", "no derivative for `fft`"),
        ("np.median(x)", "no derivative for `median`"),
        ("x.view(np.int64)", "an array's `.view`"),
        ("float(w[0]) * x", "into a Python float"),
        ("y = np.arange(4.0)\ny[:] = w\nreturn y", "into a plain NumPy array"),
    ],
)
def test_what_would_lose_a_gradient_is_refused(code, reason):
    with pytest.raises(NotDifferentiable, match=reason):
        derivative(code, np.ones(()))


def test_sums_down_long_columns_are_accurate_in_both_directions():
    rows = np.full((100_000, 2), 0.1)
    recorder = NumpyRecorder({"x": rows, "w": rows[0]}, None)
    x, w = recorder.argument("x", rows), recorder.argument("w", rows[0])
    wanted = math.fsum(rows[:, 0])
    np.testing.assert_allclose(recorder.result(x.sum(0)), wanted, rtol=1e-14)
    np.testing.assert_allclose(recorder.gradients([(x + w, rows)])["w"], wanted, rtol=1e-14)


def test_the_copy_of_a_transposed_array_is_row_major_as_in_numpy():
    code = "y = x.T.copy()\ny.reshape(-1)[::2] = 0\nreturn y"
    assert_matches_finite_differences(code)
