"""The shipped products: split k, scratch, calls from Python, and building on their base and headers."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from locks import write_short_rule
from on_cpu import run_on_cpu
from recorded.programs import program

import kbuild
from kbuild.build.cache.store import Cache
from kbuild.device.cpu import CpuDevice
from kbuild.device.program import bind
from kbuild.hardware.target import CARDS, Arch
from kbuild.measure.verify.data import make_inputs
from kbuild.plan.config import configurations, configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project
from kbuild.runtime.dtypes import DTYPES

H100 = CARDS["H100"]
BF16, FP8 = DTYPES["bf16"].numpy, DTYPES["f8e4m3"].numpy
# The smallest tiles compile soonest. Setting any param also keeps the lock out of a test.
SMALL_SIMT = {"BM": 32, "BN": 32, "BK": 32, "TM": 4, "TN": 4}
SMALL_WGMMA = {"HEIGHT": 16, "WIDTH": 64, "CLUSTER_M": 1, "STAGES": 4}


def load(path):
    return load_recipe(Path(path), Project(), SCHEDULES)


def small_integers(*shape, dtype):
    """Their products sum exactly, in any order."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def exact(array):
    return array.astype(np.float64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "params", "merges"),
    [
        ("sgemm", SMALL_SIMT | {"SPLITS": 5}, {"splits": 5}),
        (
            "gemm_bf16",
            SMALL_WGMMA | {"EPILOGUE": "none", "SPLITS": 24},
            {"splits": 24, "cluster_splits": 8},
        ),
    ],
    ids=["in scratch", "in clusters and then scratch"],
)
def test_a_split_product_has_the_same_bits_in_any_order_of_blocks(box, name, params, merges):
    case = {"m": 9, "n": 40, "k": 1536} | ({"alpha": 1, "beta": 0} if name == "sgemm" else {})
    made = program(ROOT / f"recipes/{name}.toml", params, case)
    plan = made.plan
    assert merges.items() <= plan.values.items()
    inputs = make_inputs(plan, 0, "normal")
    # The first and the last part nearly cancel, so another order of sums would show even in bf16.
    b_by_k = inputs["b"] if name == "sgemm" else inputs["b"].T
    inputs["a"][:, 0], inputs["a"][:, -1], b_by_k[-1] = 2.0**20, -(2.0**20), b_by_k[0]
    results = []
    for seed in range(3):
        with CpuDevice().open(bind(replace(plan, seed=seed), made.built)) as session:
            for _ in range(2):  # The second run meets the counters as the first left them.
                for buffer, array in inputs.items():
                    session.write(buffer, array)
                session.run(60)
                results.append(session.read("c").copy())
    assert len({each.tobytes() for each in results}) == 1
    np.testing.assert_allclose(exact(results[0]), exact(inputs["a"]) @ exact(b_by_k), 0.01, 4)


@pytest.mark.parametrize("name", ["sgemm", "gemm_bf16", "gemm", "gemm_fp8", "gemm_int4"])
def test_scratch_is_bounded_by_the_tiles_that_the_sms_hold(name):
    recipe = load(ROOT / f"recipes/{name}.toml")
    variants = {key: values[0] for key, values in recipe.variants.items()}
    arch, sizes = (*recipe.arch, Arch(90))[0], []
    for params in ({}, *recipe.tuning.candidates[:3]):
        config = configure(recipe, variants | params, arch)
        for m in (256, 4096, 4352, 33_024, 2**17 + 256):
            case = {"batch": 1, "m": m, "n": 8448 + 256, "k": 16_384}
            plan = make_plan(config, {key: case[key] for key in recipe.dimensions}, H100)
            sizes.append(sum(b.nbytes for b in plan.scratch))
    # Partial sums are accumulators, and an SM has 256 KB of registers.
    assert 0 < max(sizes) <= H100.sms * 4 * H100.registers_per_sm


@pytest.mark.slow
def test_load_infers_the_dimensions_of_a_batch_of_transposed_products(box, device):
    gemm = kbuild.load("gemm", device=device, LAYOUT="tn", **SMALL_WGMMA | {"HEIGHT": 64})
    a, b = small_integers(2, 3, 24, 8, dtype=np.float16), small_integers(2, 3, 24, 16, dtype=np.float16)  # fmt: skip
    c = gemm(a, b)
    assert c.dtype == np.float16 and np.array_equal(c, a.swapaxes(2, 3) @ b)


@pytest.mark.slow
def test_load_infers_the_dimensions_of_a_product_with_block_scales(box, device):
    gemm = kbuild.load("gemm_fp8", device=device, SCALING="block", **SMALL_WGMMA)
    a, b = small_integers(2, 3, 144, dtype=FP8), small_integers(8, 144, dtype=FP8)
    a_scale, b_scale = np.full((2, 3, 2), 0.5, np.float32), np.array([[2, 4]], np.float32)
    wanted = exact(a) @ (exact(b) * np.where(np.arange(144) < 128, 1, 2)).T
    assert np.array_equal(exact(gemm(a, b, a_scale, b_scale)), wanted)


@pytest.mark.slow
def test_load_infers_the_dimensions_of_a_product_with_packed_weights(box, device):
    q = (small_integers(8, 256, dtype=np.int8) + 8).astype(np.uint8)
    a, scales_and_zeros = small_integers(3, 256, dtype=BF16), np.zeros((2, 8, 2), BF16)
    scales_and_zeros[..., 0] = 0.5
    b = kbuild.load("pack_int4", device=device)(q)
    c = kbuild.load("gemm_int4", device=device, **SMALL_WGMMA)(a, b, scales_and_zeros)
    assert np.array_equal(exact(c), exact(a) @ (exact(q) - 8).T / 2)


@pytest.mark.slow
def test_sgemm_in_order_adds_along_k_from_first_to_last(box, device):
    a = np.random.default_rng(0).standard_normal((5, 1024), np.float32)
    b, c = np.ones((1024, 8), np.float32), np.zeros((5, 8), np.float32)
    in_order = np.cumsum(a, axis=1)[:, -1:].repeat(8, axis=1)
    for name, is_in_order in (("sgemm_in_order", True), ("sgemm", False)):
        found = kbuild.load(name, device=device, **SMALL_SIMT)(1.0, a, b, 0.0, c)
        np.testing.assert_allclose(found, in_order, atol=1e-3)
        assert np.array_equal(found, in_order) == is_in_order


def test_no_candidate_of_sgemm_in_order_splits_k():
    recipe = load(ROOT / "recipes/sgemm_in_order.toml")
    for config in configurations(recipe, {}, [Arch(90)], all_params=True):
        assert make_plan(config, {"m": 64, "n": 64, "k": 2**16}, H100).values["splits"] == 1


@pytest.mark.slow
def test_a_call_compiles_only_the_configuration_that_the_rule_gives_it(box):
    write_short_rule(box, "gemm_bf16")
    shutil.copytree(box.cache, "loaded", symlinks=True, ignore=shutil.ignore_patterns("artifacts"))
    gemm = kbuild.load("gemm_bf16", device="cpu", cache_dir="loaded")
    for m in (3, 5):
        a, b = small_integers(m, 64, dtype=BF16), small_integers(8, 64, dtype=BF16)
        assert np.array_equal(exact(gemm(a, b)), exact(a) @ exact(b).T)
    assert len(Cache(Path("loaded")).entries("gemm_bf16")) == 1


def test_all_params_takes_the_candidates_of_a_recipe_that_lists_some(box):
    box.write("k.toml", 'extends = "saxpy.toml"\nparams.BLOCK = [64, 128, 256]\ntuning.candidates = [{ BLOCK = 256 }]')  # fmt: skip
    outcome = box.json("compile", "k.toml", "--all-params", "--set=T=f32")
    assert [result["params"]["BLOCK"] for result in outcome.results] == [64, 256]


@pytest.mark.slow
def test_a_recipe_extends_the_shipped_base_with_an_epilogue_of_its_own(box, device):
    """The recipe and the template are those that the manual shows."""
    page = (ROOT / "docs/templates.md").read_text()
    box.write("scaled.cu.j2", page.partition("// scaled.cu.j2\n")[2].partition("```")[0])
    box.write("k.toml", page.partition("```ini\n")[2].partition("```")[0])
    options = [f"--set={name}={value}" for name, value in SMALL_WGMMA.items()]
    outcome = box.json("verify", "k.toml", "--device", device, "--no-edges", *options)
    assert set(outcome.statuses) == {"pass"}, outcome.out + outcome.err


def test_a_template_of_its_own_splits_a_sum_with_the_shared_headers(box):
    source = """
        #include <kbuild/scheduler.cuh>
        #include <kbuild/split_k.cuh>
        __global__ void k(const float* x, float* y, kb::TileScheduler scheduler, kb::SplitScratch scratch) {
          const kb::Work work = scheduler.work<2>(blockIdx.x);
          const int first = work.tile_n * 128 + threadIdx.x * 4;
          float sums[4] = {};
          for (unsigned row = work.first_step; row < work.end_step; ++row)
            for (int i = 0; i < 4; ++i) sums[i] += x[row * 384 + first + i];
          if (work.splits == 1 || kb::sum_in_scratch(sums, scratch, work.split_tile, work.split, work.splits))
            for (int i = 0; i < 4; ++i) y[first + i] = sums[i];
        }
    """
    recipe = """
        args = ["x: f32[rows, 384]", "y: out f32[384]"]
        scratch = ["partials: f32[2, 3, 128]", "arrivals: clean u32[2]"]
        launch = { call = "k(x, y, scheduler, scratch)", grid = 7, block = 32 }
        [structs]
        scheduler = { tiles_m = 1, tiles_n = 3, steps = "rows", whole_tiles = 1, splits = 3, works = 7 }
        scratch = { partials = "partials", arrivals = "arrivals" }
    """
    box.kernel(source, recipe)
    ran = run_on_cpu(box, {"rows": 11})
    assert ran.fault is None
    np.testing.assert_allclose(ran.session.read("y"), ran.inputs["x"].sum(0), atol=1e-5)


@pytest.mark.parametrize("dtype", ["u8", "u32", "i64", "bf16"])
def test_random_bits_sets_each_bit_about_half_the_time(box, dtype):
    recipe = f'args = ["x: {dtype}[4096]"]\ndata.x = "random_bits"\nlaunch = {{ grid = 1, block = 1 }}'  # fmt: skip
    box.kernel("", recipe)
    plan = make_plan(configure(load("k.toml"), {}, Arch(90)), {}, H100)
    bits = np.unpackbits(make_inputs(plan, 0, "normal")["x"].view(np.uint8)).reshape(4096, -1)
    assert np.abs(bits.mean(axis=0) - 0.5).max() < 0.04


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [SMALL_WGMMA | {"SPLITS": 3}, {"HEIGHT": 256, "WIDTH": 96, "CLUSTER_M": 1, "CLUSTER_N": 2}],
    ids=["swapped and split", "two slabs"],
)
def test_swiglu_takes_the_weights_of_two_linear_layers(box, torch, device, params):
    torch.manual_seed(0)
    x, gate, up = (torch.randn(rows, 200, device=device).half() / 4 for rows in (270, 104, 104))
    b = torch.stack([gate.unflatten(0, (-1, 8)), up.unflatten(0, (-1, 8))], 1).flatten(0, 2)
    got = kbuild.load("gemm_swiglu", device=device, T="f16", **params)(x.view(2, 135, 200), b)
    wanted = torch.nn.functional.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)
    torch.testing.assert_close(got, wanted.half().view(2, 135, 104))
