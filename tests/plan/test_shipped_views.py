"""The shipped recipes on views: the paths that they take, overlapping rows and huge strides."""

from contextlib import closing

import numpy as np
import pytest
from conftest import ROOT
from recorded.programs import program, run

import kbuild
from kbuild.device.worker import DeviceWorker

ROWS = {"rows": 5, "cols": 72}
PRODUCT = {"m": 70, "n": 136, "k": 24}


@pytest.mark.parametrize(
    ("name", "choices", "case"),
    [
        ("softmax", {"T": "bf16"}, ROWS),
        ("rmsnorm", {"T": "bf16"}, ROWS),
        ("softmax_backward", {"T": "bf16"}, ROWS),
        ("rmsnorm_backward", {"T": "bf16"}, ROWS),
        ("rmsnorm_backward", {"T": "bf16"}, {"rows": 600, "cols": 72}),  # in one kernel
        ("transpose", {"T": "f32"}, ROWS),
        ("transpose", {"T": "f32"}, {"rows": 60, "cols": 64}),  # by vectors
        ("row_max", {"T": "f32"}, ROWS),
        ("col_sum", {"T": "f32"}, ROWS),
        ("warp_scan", {}, {"rows": 5}),
        ("sgemm", {}, PRODUCT),
        ("gemm_bf16", {"EPILOGUE": "none"}, PRODUCT),
    ],
)
def test_overlapping_rows_give_the_bits_of_their_dense_copy(box, device, name, choices, case):
    path, rng = ROOT / f"recipes/{name}.toml", np.random.default_rng(0)
    dense = program(path, choices, case)
    inputs, strides = {}, {}
    for buffer in dense.plan.inputs:
        data = (4 * rng.standard_normal(buffer.shape)).astype(buffer.dtype.numpy)
        if data.ndim == 2 and not buffer.arg.is_output:
            strides[f"{buffer.name}.stride(0)"] = 8
            data = np.lib.stride_tricks.as_strided(data, strides=(8 * data.itemsize, data.itemsize))
        inputs[buffer.name] = data
    with closing(DeviceWorker.first(device)) as remote:
        wanted = remote.call(run, dense, inputs)
        found = remote.call(run, program(path, choices, case | strides), inputs)
    assert all(array.any() for array in wanted)
    assert [array.tobytes() for array in found] == [array.tobytes() for array in wanted]


@pytest.mark.parametrize(
    ("setting", "kernels"),
    [
        ("a.stride(0)=192", ["gemm"]),
        ("b.stride(0)=72", ["gemm"]),
        ("c.stride(0)=40", ["gemm"]),
        ("a.stride(0)=0", ["pad_rows", "gemm"]),
        ("b.stride(0)=68", ["pad_rows", "gemm"]),
        ("c.stride(0)=36", ["gemm"]),
    ],
)
def test_gemm_bf16_copies_only_the_views_that_tma_cannot_take(box, setting, kernels):
    settings = ["EPILOGUE=none", "m=16", "n=32", "k=64", setting]
    plan = box.json("plan", "gemm_bf16", *(f"--set={each}" for each in settings)).only
    assert [launch["kernel"] for launch in plan["launches"]] == kernels
    assert ("c_map" in plan["launches"][-1]["args"]) == (setting != "c.stride(0)=36")


@pytest.mark.parametrize(
    ("name", "settings", "kernel"),
    [
        ("sgemm", "m=70 n=132 k=20 a.stride(0)=23 b.stride(0)=136 c.stride(0)=140", "sgemm<true, true, int>"),
        ("sgemm", "m=70 n=132 k=20 b.stride(0)=133", "sgemm<true, false, int>"),
        ("sgemm", "m=7 n=13 k=20 a.stride(0)=23 b.stride(0)=15 c.stride(0)=14", "sgemm<false, false, long long>"),
        ("gemm_bf16", "EPILOGUE=none m=9 n=16 k=24 a.stride(0)=72 b.stride(0)=32 c.stride(0)=24", "gemm"),
        ("gemm_bf16", "EPILOGUE=none m=9 n=16 k=24 c.stride(0)=19", "gemm"),
    ],
)  # fmt: skip
def test_the_gemms_on_padded_rows(box, device, name, settings, kernel):
    options = [f"--set={each}" for each in f"{settings} a=auto b=auto c=auto".split()]
    plan = box.json("plan", name, "--no-lock", *options).only
    assert [launch["kernel"] for launch in plan["launches"]] == [kernel]
    outcome = box.json("verify", name, "--no-lock", "--no-edges", "--device", device, *options)
    assert set(outcome.statuses) == {"pass"}, outcome.out


def test_gemm_bf16_needs_a_bias_only_if_it_adds_one(box):
    def plan(epilogue):
        settings = [f"EPILOGUE={epilogue}", "m=16", "n=32", "k=64", "bias.given=false"]
        return box.run("plan", "gemm_bf16", *(f"--set={each}" for each in settings))

    assert plan("none").code == 0
    refused = plan("bias_relu")
    assert (refused.code, "EPILOGUE=bias_relu bias.given=false" in refused.err) == (2, True)


@pytest.mark.gpu
@pytest.mark.parametrize("gap", [1, 8])
def test_rows_that_are_over_2_to_the_31_elements_apart(box, gap):
    torch = pytest.importorskip("torch")

    def check(name, dtype, inputs, outputs, call, **variants):
        """Compare a call on views of these shapes, side by side in one array, with one on copies."""
        memory = torch.empty(2**31 + 4096, dtype=dtype, device="cuda")
        views = [
            memory.as_strided(shape, (2**31 + gap, 1), 256 * position)
            for position, shape in enumerate(inputs + outputs)
        ]
        for view in views:
            view.copy_(torch.randint(-3, 4, view.shape))
        copies = [view.contiguous() for view in views]
        kernel = kbuild.load(name, device="cuda", **variants)
        call(kernel, *copies)
        call(kernel, *views)
        torch.testing.assert_close(views, copies)

    row, square, bf16 = (2, 64), (2, 2), torch.bfloat16
    weight = torch.ones(64, dtype=bf16, device="cuda")
    check("softmax", bf16, [row], [row], lambda k, x, y: k(x, y))
    check("rmsnorm", bf16, [row], [row], lambda k, x, y: k(x, weight, y=y))
    check("softmax_backward", bf16, [row, row], [row], lambda k, *views: k(*views))
    check(
        "rmsnorm_backward",
        bf16,
        [row, row],
        [row, (1, 64)],
        lambda k, x, grad_y, grad_x, grad_weight: k(
            x, weight, 1e-6, grad_y, grad_x, grad_weight[0]
        ),
    )
    check("transpose", bf16, [square], [square], lambda k, x, y: k(x, y))
    check("row_max", bf16, [row], [(2, 1)], lambda k, x, values: k(x, values=values[:, 0]))
    check("col_max", bf16, [row], [(1, 64)], lambda k, x, values: k(x, values=values[0]))
    check("gemm_bf16", bf16, [row, row], [square], lambda k, a, b, c: k(a, b, c=c))
    check("sgemm", torch.float32, [square, row], [row], lambda k, a, b, c: k(2.0, a, b, 1.0, c))
