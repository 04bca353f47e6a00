"""Calls in autograd, eager and traced."""

import copy
import pickle
import subprocess
import sys

import pytest
from tensors import RECIPES, REPEATS

import kbuild


@pytest.fixture(params=["eager", "compiled"])
def run(request, torch, place):
    """Returns a function as it is, or compiled. Inductor takes seconds, so only a GPU has it."""
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function: function
    backend = "aot_eager" if place == "cpu" else "inductor"
    return lambda function: torch.compile(function, fullgraph=True, backend=backend)


def assert_same_gradients(torch, ours, theirs, *inputs):
    outputs = [function(*inputs) for function in (ours, theirs)]
    torch.testing.assert_close(*outputs)
    wanted = [each for each in inputs if each.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), wanted) for each in outputs))


def test_gradcheck_passes(load, torch, randn):
    affine, columns, exponentiate = map(load, ("affine", "columns", "exponentiate"))
    x, w, bias = randn(2, 1, 3, grad=True), randn(3, grad=True), randn(3, grad=True)
    assert torch.autograd.gradcheck(lambda *args: affine(*args, 0.5, sums=True), (x, w, bias))
    assert torch.autograd.gradcheck(columns, (x,))
    assert torch.autograd.gradcheck(lambda w: exponentiate(w.clone(), bias.detach()), (w,))


def test_gradients_of_views_and_of_only_some_inputs(load, torch, randn, run):
    affine, columns = load("affine"), load("columns")

    @run
    def ours(fused, w):
        y, _ = affine(fused[..., 2:7], w)
        return columns(y.sin()) + y.transpose(0, 1)

    def theirs(fused, w):
        y = 1.5 * fused[..., 2:7] * w
        return y.sin().sum((0, 1)) + y.transpose(0, 1)

    for of_x, of_w in ((True, True), (False, True)):
        for _ in REPEATS:
            inputs = randn(2, 3, 9, grad=of_x), randn(5, grad=of_w)
            assert_same_gradients(torch, ours, theirs, *inputs)


def test_gradients_through_tensors_that_are_written_in_place(load, torch, randn, run):
    affine, exponentiate = load("affine"), load("exponentiate")

    @run
    def ours(x, w, other):
        whole, wide = x * 2, other * 3
        exponentiate(whole[1], x[0].detach())
        sums = affine(whole, w, y=(y := x * 5), sums=True)[1]
        return y * wide + sums[:, None]

    def theirs(x, w, other):
        y = 1.5 * torch.stack([2 * x[0], (2 * x[1] + x[0].detach()).exp()]) * w
        return y * other * 3 + y.sum(1, keepdim=True)

    for _ in REPEATS:
        inputs = randn(2, 3, grad=True), randn(3, grad=True), randn(3, grad=True)
        assert_same_gradients(torch, ours, theirs, *inputs)


def test_without_a_backward_the_call_works_and_backward_raises(load, torch, randn, run):
    evens, exponentiate = load("evens"), load("exponentiate")
    model = run(lambda x: (evens(x * 2), x.sum()))
    for _ in REPEATS:
        x = randn(6, grad=True)
        y, unrelated = model(x)
        assert torch.equal(y, 2 * x[::2])
        assert torch.autograd.grad(unrelated, x)[0].tolist() == [1] * 6
        with pytest.raises(RuntimeError, match="`evens` has no backward, and `x` requires a grad"):
            model(x)[0].sum().backward()
    with pytest.raises(RuntimeError, match="`exponentiate_backward` has no `grad_shift`"):
        run(lambda x: exponentiate(x * 1, x))(x).sum().backward()


def test_a_write_without_a_backward_never_leaves_a_wrong_gradient(load, torch, randn):
    evens, x = load("evens"), randn(6)
    for _ in REPEATS:
        w = randn(3, grad=True)
        saved = randn(3)
        loss = (w * saved).sum()
        evens(x, saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

        whole = randn(5)
        evens(torch.cat([w, w]), whole[1:4])
        with pytest.raises(RuntimeError, match="`evens` has no backward"):
            whole.sum().backward()

        result = evens(x, w)  # as an optimiser writes to a parameter
        assert torch.equal(w, x[::2]) and w.is_leaf
        with pytest.raises(RuntimeError, match="`evens` has no backward"):
            result.sum().backward()


def test_what_autograd_forbids_is_refused_before_anything_is_written(load, torch, randn):
    exponentiate, leaf = load("exponentiate"), randn(4, grad=True)
    before = leaf.tolist()
    for tensor in (leaf, leaf[1:]):
        with pytest.raises(TypeError, match="`x` is written to, and is a leaf"):
            exponentiate(tensor, tensor.detach())
    assert leaf.tolist() == before
    for mode in (torch.no_grad, torch.inference_mode):
        for _ in REPEATS:
            with mode():
                assert exponentiate(leaf, -leaf).tolist() == [1] * 4
                assert exponentiate(leaf * 0, leaf * 0).grad_fn is None


def test_a_second_derivative_raises(load, torch, randn):
    x, w = randn(2, 3, grad=True), randn(3, grad=True)
    (grad,) = torch.autograd.grad(load("affine")(x, w)[0].sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="`affine_backward` has no backward"):
        grad.sum().backward()


def test_checkpointing_recomputes_a_call(load, torch, randn):
    from torch.utils.checkpoint import checkpoint

    affine = load("affine")

    def ours(x, w):
        return checkpoint(lambda: affine(x.sin(), w)[0].cos(), use_reentrant=False)

    inputs = randn(2, 3, grad=True), randn(3, grad=True)
    assert_same_gradients(torch, ours, lambda x, w: (1.5 * x.sin() * w).cos(), *inputs)


def test_dynamic_shapes_compile_once(load, torch, randn, place):
    affine, evens = load("affine"), load("evens")
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager" if place == "cpu" else "inductor")  # fmt: skip
    def ours(x, w):
        return affine(x[..., 1:], w, gain=2.0)[0] * evens(w.detach()).sum()

    for round_, (batch, length, cols) in enumerate(((2, 3, 6), (5, 4, 9), (3, 7, 12))):
        inputs = randn(batch, length, cols + 1, grad=True), randn(cols, grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if round_ else "default"):
            assert_same_gradients(torch, ours, lambda x, w: 2 * x[..., 1:] * w * w[::2].sum().detach(), *inputs)  # fmt: skip
        affine(
            *(each.detach()[..., :3].contiguous() for each in inputs)
        )  # eager calls change no guard


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_call_and_its_gradient(load, torch, randn, strict):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(randn(4))
            self.affine = load("affine")

        def forward(self, x):
            return self.affine(x.sin(), self.w, gain=2.0)[0]

    model, sizes = Model(), {"x": {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}}
    exported = torch.export.export(model, (randn(2, 3, 4),), dynamic_shapes=sizes, strict=strict)
    torch.export.save(exported, "model.pt2")
    loaded = torch.export.load("model.pt2").module()
    assert_same_gradients(torch, loaded, lambda x: 2 * x.sin() * model.w, randn(5, 7, 4, grad=True))


def test_other_tracers_see_the_call(load, torch, randn):
    from torch.fx.experimental.proxy_tensor import make_fx

    evens, x, other = load("evens"), randn(6), randn(6)
    for trace in (lambda f: make_fx(f)(x), lambda f: torch.jit.trace(f, x)):
        for _ in REPEATS:
            evens(x)
        assert torch.equal(trace(lambda x: evens(x))(other), other[::2])


def test_a_wrong_call_is_named_under_torch_compile_too(box, torch):
    affine, x = kbuild.load(RECIPES / "affine.toml", device="cpu"), torch.ones(3, dtype=float)
    torch.compiler.reset()
    with pytest.raises(kbuild.ArgumentError, match="affine: `w` is missing"):
        torch.compile(lambda x: affine(x), backend="eager")(x)
    with pytest.raises(RuntimeError, match="affine: `w` is missing"):
        torch.compile(lambda x: affine(x), backend="eager", fullgraph=True)(x)
    with pytest.raises(kbuild.ArgumentError, match=r"`w` has the shape \[2\]"):
        torch.compile(lambda x: affine(x, x[:2]), backend="eager", fullgraph=True)(x)


@pytest.mark.parametrize("way", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_opcheck_passes(load, torch, randn):
    affine, columns = load("affine").torch_op(), load("columns").torch_op()
    x, w = randn(2, 3, 8, grad=True), randn(4, grad=True)
    torch.library.opcheck(affine.op, (x.detach()[..., :4].requires_grad_(), w, None, 2.0))
    torch.library.opcheck(columns.op, (x,))
    for other in (copy.deepcopy(columns), pickle.loads(pickle.dumps(columns))):
        assert_same_gradients(torch, other, lambda x: x.sum((0, 1)), x)


@pytest.mark.slow
def test_a_kernel_that_was_loaded_before_torch_compiles_once(box, torch):
    script = f"""
import kbuild
evens = kbuild.load({str(RECIPES / "evens.toml")!r}, device="cpu")
import torch
compiled, x = torch.compile(lambda x: evens(x), fullgraph=True, backend="eager"), torch.arange(4.0).double()
assert compiled(x).tolist() == evens(x).tolist() == [0, 2]
import colorsys
with torch.compiler.set_stance("fail_on_recompile"):
    compiled(x)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_a_derived_backward_gives_torch_s_gradients_and_repeats_its_bits(load, torch, randn, run):
    layernorm = load("layernorm")
    ours = run(lambda x, w, b: layernorm(x[..., :40], w, b).sin())

    def theirs(x, w, b):
        return torch.nn.functional.layer_norm(x[..., :40], (40,), w, b).sin()

    for of_weights in (True, False):
        x = randn(2, 300, 48, grad=True, dtype=torch.float32)
        w, b = (randn(40, grad=of_weights, dtype=torch.float32) for _ in range(2))
        assert_same_gradients(torch, ours, theirs, x, w, b)
    w.requires_grad_()
    first, second = (torch.autograd.grad(ours(x, w, b).sum(), (x, w)) for _ in range(2))
    assert all(map(torch.equal, first, second))
