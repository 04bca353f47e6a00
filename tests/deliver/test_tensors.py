"""Calls on tensors of any rank, on views, and with arguments left out."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from conftest import EXAMPLES
from tensors import RECIPES, REPEATS

import kbuild


def refusal(call, *args, **named):
    with pytest.raises((TypeError, ValueError)) as caught:
        call(*args, **named)
    assert type(caught.value).__name__ == "ArgumentError"  # a wheel has its own
    return str(caught.value)


def test_the_example_takes_any_rank_views_none_and_a_default(load, torch, randn):
    scale_rows, fused = load("scale_rows"), randn(2, 3, 4, 40, dtype=torch.bfloat16)
    bias = fused[0, 0, 0, 7:20]
    views = [
        fused[..., :13].contiguous(),
        fused[..., 3:16],
        fused[:, 1, 2, 1:14],
        fused[1, 1, 1, :13],
        fused[0, 0, 0, :13].expand(2, 5, 13),
        fused[:, :1, :1, :13],
        fused[:0, ..., :13],
    ]
    for x in views:
        for _ in REPEATS:
            for y, wanted in (
                (scale_rows(x), x.float()),
                (scale_rows(x, None, 2), 2 * x.float()),
                (scale_rows(x, gain=0.5, bias=bias), (x.float() + bias.float()) / 2),
            ):
                assert (y.shape, y.dtype, y.is_contiguous()) == (x.shape, torch.float8_e4m3fn, True)
                assert torch.equal(y.float(), wanted.to(y.dtype).float())


def test_a_view_is_written_in_place_and_its_gaps_are_left_alone(load, torch, randn):
    affine, x, w = load("affine"), randn(2, 3, 5), randn(5)
    for _ in REPEATS:
        whole = torch.zeros_like(randn(2, 3, 9))
        y, sums = affine(x, w, y=(view := whole[..., 1:6]))
        assert y is view and sums is None
        torch.testing.assert_close(whole, torch.nn.functional.pad(1.5 * x * w, (1, 3)))


def test_an_optional_output_is_made_only_when_it_is_asked_for(load, torch, randn):
    affine, x, w, own = load("affine"), randn(2, 3, 5), randn(5), randn(2, 3)
    for _ in REPEATS:
        assert affine(x, w)[1] is affine(x, w, sums=False)[1] is affine(x, w, sums=None)[1] is None
        torch.testing.assert_close(affine(x, w, sums=True)[1], (1.5 * x * w).sum(-1))
        assert affine(x, w, sums=own)[1] is own
        assert affine(x[0, 0], w, sums=True)[1].shape == ()
    assert "`y` is not optional" in refusal(affine, x, w, y=False)


def test_a_layout_that_the_recipe_cannot_take_is_refused_by_name(load, torch, randn):
    affine, x, w = load("affine"), randn(2, 4, 4), randn(4)
    for _ in REPEATS:
        affine(x, w, y=randn(2, 4, 4))
    for wrong, said in (
        ({"x": x.transpose(0, 1), "y": randn(4, 2, 4)}, "`x` has leading axes that cannot be merged"),
        ({"x": randn(2, 5, 4)[:, :4]}, "`x` has leading axes that cannot be merged"),
        ({"x": randn(2, 4, 8)[..., ::2]}, "contiguous array, or have the recipe read `x.stride(1)`"),
        ({"w": randn(8)[::2]}, "`w` has strides that are not contiguous"),
        ({"y": randn(4).expand(2, 4, 4)}, "`y` is written to, and overlaps itself"),
        ({"y": randn(99).as_strided((2, 4, 4), (12, 3, 1))}, "`y` is written to, and overlaps itself"),
        ({"y": randn(4, 2, 4)}, "`y` has the leading axes [4, 2], and `x` has [2, 4]"),
        ({"y": randn(8, 4)}, "`y` has the leading axes [8], and `x` has [2, 4]"),
        ({"x": randn()}, "`x` has 0 axes, and needs at least 1"),
    ):  # fmt: skip
        assert said in refusal(affine, **{"x": x, "w": w, "y": randn(2, 4, 4), **wrong})


def test_a_tensor_whose_memory_does_not_hold_its_values_is_refused(load, torch, randn):
    class Wrapper(torch.Tensor):  # as a DTensor is made
        @staticmethod
        def __new__(cls, like):
            return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

        @classmethod
        def __torch_dispatch__(cls, *args, **named):
            raise NotImplementedError

    evens, x = load("evens"), randn(6)
    freed, freed_at_an_offset = randn(6), randn(70)[64:]
    freed.untyped_storage().resize_(0)
    freed_at_an_offset.untyped_storage().resize_(0)
    for wrong, said in (
        (Wrapper(x), "this Wrapper has no storage"),
        (freed, "has no storage"),
        (freed_at_an_offset, "has no storage"),
        (x.to("meta"), "it is on meta"),
        (x.to_sparse(), "it is sparse"),
        (x._neg_view(), "Pass its `resolve_neg()`"),
    ):
        for _ in REPEATS:
            evens(x)
        message = refusal(evens, wrong)
        assert message.startswith("evens: `x` cannot be used") and said in message
    assert "has no storage" in refusal(torch.vmap(evens), randn(2, 6))
    with torch.autograd.forward_ad.dual_level():
        assert "it has a tangent" in refusal(evens, torch.autograd.forward_ad.make_dual(x, x))


def test_a_numpy_output_that_overlaps_itself_is_refused(box):
    affine, x = kbuild.load(RECIPES / "affine.toml", device="cpu"), np.ones((2, 3, 4))
    y = np.lib.stride_tricks.as_strided(np.zeros(99), x.shape, (96, 24, 8))
    assert "`y` is written to, and overlaps itself" in refusal(affine, x, x[0, 0], y=y)
    assert affine(x.T, np.ones(2), gain=2)[0].tolist() == (2 * x.T).tolist()


def test_a_module_that_holds_a_kernel_can_be_copied_and_pickled(load, torch, randn, monkeypatch):
    module, x = torch.nn.Linear(1, 1), randn(6)
    module.evens = load("evens")
    module.evens(x)
    monkeypatch.chdir("/")
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(other.evens(x), x[::2])


def test_a_pickle_keeps_the_choices_and_opens_in_another_process(box):
    box.examples()
    kernels = [
        kbuild.load("scale_rows.toml", device="cpu", T=np.float32),
        kbuild.load("saxpy.toml", device="cpu"),
    ]
    script = (
        "import pickle, sys, numpy as np\n"
        "scale_rows, saxpy = pickle.load(sys.stdin.buffer)\n"
        "print(len(scale_rows.signatures), scale_rows(np.ones(2, 'f4'), gain=3).tolist(), saxpy)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(kernels), cwd=EXAMPLES.parent, capture_output=True
    )  # fmt: skip
    assert done.stdout.decode() == "1 [3.0, 3.0] <kernel saxpy(a, x, y)>\n", done.stderr
