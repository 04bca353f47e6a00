"""The shipped attention_decode: each way to divide the keys, views of a cache, and CUDA graphs."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import ROOT
from recorded.programs import program

import kbuild
from kbuild.device.cpu import CpuDevice
from kbuild.device.program import bind
from kbuild.measure.verify.data import make_inputs

RECIPE = ROOT / "recipes/attention_decode.toml"
SIZES = ("batch", "heads", "kv_heads", "d", "page_size", "max_pages")
# Params, sizes, and the values of the plan which show that they take the path
PATHS = {
    "one team for each sequence": (
        {}, (3, 4, 2, 64, 16, 3), {"sequence_teams": 1, "has_merge": False},
    ),
    "a cluster, with more blocks than steps": (
        {}, (3, 11, 1, 128, 16, 19), {"sequence_teams": 3, "head_warps": 2},
    ),
    "a cluster, with several key heads in a block": (
        {"KV_HEADS": 2}, (2, 6, 2, 64, 5, 50), {"sequence_teams": 8, "block_kv_heads": 2},
    ),
    "a second kernel, whose lanes share the parts": (
        {"SMALL_MB": 0}, (1, 3, 1, 64, 256, 12), {"has_merge": True, "part_lanes": 8},
    ),
    "runs of several steps and sequences": (
        {"KV_HEADS": 2}, (75, 9, 9, 64, 48, 2), {"has_merge": True, "teams": 29},
    ),
    "more query heads than a block takes": (
        {}, (2, 71, 1, 64, 1, 150), {"group_blocks": 2, "warps": 8},
    ),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_each_path_is_right_and_has_the_same_bits_in_any_order_of_blocks(box, path):
    params, sizes, values = PATHS[path]
    case = dict(zip(SIZES, sizes, strict=True), pages=5, scale=0.25)
    made = program(RECIPE, {"T": "f16", **params}, case)
    assert {name: made.plan.values[name] for name in values} == values
    inputs = make_inputs(made.plan, 0, "normal")
    results = []
    for seed in range(2):
        with CpuDevice().open(bind(replace(made.plan, seed=seed), made.built)) as session:
            for buffer, array in inputs.items():
                session.write(buffer, array)
            session.run(60)
            results.append([session.read(name).copy() for name in ("out", "lse")])
    assert all(map(np.array_equal, *results))
    assert_attends(*results[0], **inputs, scale=0.25)


def assert_attends(out, lse, q, k, v, block_table, lengths, scale):
    group = q.shape[1] // k.shape[2]
    for i, length in enumerate(lengths):
        used = block_table[i, : -(-length // k.shape[1])]
        keys, values = (
            cache[used].reshape(-1, *k.shape[2:])[:length].repeat(group, 1).astype(float)
            for cache in (k, v)
        )
        scores = np.einsum("khd,hd->kh", keys, q[i].astype(float)) * scale
        wanted_lse = np.logaddexp.reduce(scores, axis=0)
        wanted = np.einsum("kh,khd->hd", np.exp(scores - wanted_lse), values)
        np.testing.assert_allclose(lse[i], wanted_lse, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(out[i], wanted, rtol=2e-3, atol=2e-3)


@pytest.mark.slow
def test_it_reads_views_and_nothing_past_the_lengths(box, torch, device):
    torch.manual_seed(0)
    fused = torch.randn(4, 12, 64, dtype=torch.float16, device=device)
    # Each page holds its keys and then its values, head by head.
    cache = torch.randn(6, 2, 2, 16, 64, dtype=torch.float16, device=device)
    cache[0], cache[1, :, :, 5:] = torch.nan, torch.inf
    wild = 2**31 - 1
    rows = [[4, 1, wild, 0], [-1, wild, 0, 0], [2, 5, 3, wild], [wild, wild, wild, 0]]
    table = torch.tensor(rows, dtype=torch.int32, device=device)[:, :3]
    inputs = [fused[:, :8], *cache.transpose(2, 3).unbind(1), table]
    lengths = table.new_tensor([21, 0, 1000, -7])
    out, lse = kbuild.load("attention_decode", device=device)(*inputs, lengths, lse=True)
    arrays = [tensor.cpu().numpy() for tensor in (out, lse, *inputs)]
    assert_attends(*arrays, lengths=[21, 0, 48, 0], scale=1 / 8)
    assert not out[1::2].any()


@pytest.mark.slow
@pytest.mark.parametrize("slope", [-3, 0.02, 0.3, 3])
def test_scores_that_rise_or_fall_along_the_keys_are_rescaled(box, device, slope):
    """The odd heads' scores stay level, so only some heads of a warp rescale."""
    q = np.zeros((1, 4, 64), np.float16)
    q[0, ::2, 0] = slope
    k, v = np.random.default_rng(0).normal(size=(2, 1, 256, 1, 64)).astype(np.float16)
    k[0, :, 0, 0] = np.arange(256)
    # A full GPU of empty sequences leaves the first one to a single block.
    lengths = np.array([256] + [0] * 99, np.int32)
    inputs = [q.repeat(100, 0), k, v, np.zeros((100, 1), np.int32), lengths]
    out, lse = kbuild.load("attention_decode", device=device)(*inputs, scale=1, lse=True)
    assert_attends(out, lse, *inputs[:4], lengths[:1], scale=1)


@pytest.mark.parametrize(
    ("setting", "condition"),
    [
        ("d=96", "d in (64, 128)"),
        ("heads=12", "heads % kv_heads == 0"),
        ("kv_heads=0", "kv_heads > 0"),
        ("page_size=0", "0 < page_size"),
        ("v.stride(2)=132", "v.alignment >= 16"),
    ],
)
def test_a_shape_that_it_cannot_serve_is_refused(box, setting, condition):
    outcome = box.run("plan", "attention_decode", "--set=T=bf16", f"--set={setting}")
    assert outcome.code == 2 and condition in outcome.err


@pytest.mark.gpu
@pytest.mark.parametrize("max_pages", [32, 2048])  # merged in clusters, and by the second kernel
def test_a_graph_is_replayed_while_the_lengths_change(box, torch, max_pages):
    torch.manual_seed(0)
    batch, capacity = 5, 16 * max_pages
    q = torch.randn(batch, 8, 128, dtype=torch.float16, device="cuda")
    k, v = torch.randn(2, 500, 16, 2, 128, dtype=torch.float16, device="cuda")
    table = torch.randint(500, (batch, max_pages), dtype=torch.int32, device="cuda")
    lengths, given = table.new_zeros(batch), table.new_zeros(batch)
    decode, graph = kbuild.load("attention_decode"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.add(given, 1, out=lengths)  # The kernel just ahead writes what this one reads first.
        out, lse = decode(q, k, v, table, lengths, lse=True)
    for wanted in ([1] * 5, [capacity, 0, 17, 300, 1], [0] * 5, [511, 65, capacity - 1, 64, 129]):
        given.copy_(given.new_tensor(wanted) - 1)
        graph.replay()
        arrays = [tensor.cpu().numpy() for tensor in (out, lse, q, k, v, table)]
        assert_attends(*arrays, lengths=wanted, scale=128**-0.5)


@pytest.mark.gpu
def test_pages_past_2_to_the_32_elements_are_read(box, torch):
    torch.manual_seed(0)
    pages = 2**18 + 3
    cache = torch.empty(pages, 2, 16, 4, 128, dtype=torch.float16, device="cuda")
    used = [pages - 1, 0, 2**17 + 1]
    cache[used] = torch.randn_like(cache[:3])
    q = torch.randn(1, 8, 128, dtype=torch.float16, device="cuda")
    table = torch.tensor([used], dtype=torch.int32, device="cuda")
    decode = kbuild.load("attention_decode")
    out, lse = decode(q, *cache.unbind(1), table, table.new_tensor([40]), lse=True)
    arrays = [tensor.cpu().numpy() for tensor in (out, lse, q, *cache[used].unbind(1))]
    assert_attends(*arrays, np.array([[0, 1, 2]]), lengths=[40], scale=128**-0.5)
