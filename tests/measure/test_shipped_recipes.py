"""Every shipped recipe passes `verify`.

A GPU runs all that the lock chooses. A rule has too many choices for the CPU device, so there the
tests pin a configuration for each path through the kernels, whatever the lock says.
"""

import itertools
import shlex

import pytest
from conftest import ROOT

from kbuild.plan.schedule import SCHEDULES
from kbuild.plan.schedule.compute.schedule import Compute
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

pytestmark = pytest.mark.slow

RECIPES = {
    path.stem: load_recipe(path, Project(), SCHEDULES)
    for path in sorted((ROOT / "recipes").glob("*.toml"))
}
VARIANTS = [
    " ".join([name, *map("{}={}".format, recipe.variants, values)])
    for name, recipe in RECIPES.items()
    for values in itertools.product(*recipe.variants.values())
]
# These run only their recipes' own cases. Each differs from a variant for which `verify` adds cases
# only in its dtype, its activation or its tile, or is gemm_bf16's layout in a batch.
NOT_SEARCHED = {
    *(variant for variant in VARIANTS if variant.startswith("gemm ")),
    "gemm_bf16 EPILOGUE=bias",
    "gemm_bf16 EPILOGUE=bias_relu",
    "gemm_int4 T=f16",
    "gemm_swiglu T=f16",
    "attention_decode T=f16",
    "cache_append T=f16",
    *(v for v in VARIANTS if " CAUSAL=" in v and v != "attention T=bf16 CAUSAL=True"),
    *(
        v
        for v in VARIANTS
        if isinstance(RECIPES[v.split()[0]].schedule, Compute) and "=bf16" not in v
    ),
}


def arguments(selection):
    name, *settings = shlex.split(selection)
    return [name, *(f"--set={each}" for each in settings)]


def assert_passes(box, selection, *options):
    outcome = box.run("verify", *arguments(selection), "--no-backward", *options)
    assert (outcome.code, outcome.err) == (0, ""), outcome.out


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_all_that_the_lock_chooses_passes_on_a_gpu(box, variant):
    assert_passes(box, variant, "--device=cuda")


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_shipped_recipes_pass(box, variant):
    has_rule = RECIPES[variant.split()[0]].shapes
    options = ["--no-lock"] if has_rule else []
    if variant in NOT_SEARCHED:
        options.append("--no-edges")
    assert_passes(box, variant, "--device=cpu", *options)


@pytest.mark.parametrize("variant", ["T=bf16 LAYOUT=tn", "T=f16 LAYOUT=nn"])
def test_the_transposed_layouts_pass_the_cases_that_verify_adds(box, variant):
    """Most of those are batches of tiny matrices, and each matrix takes a whole tile."""
    assert_passes(
        box, f"gemm {variant} HEIGHT=64 WIDTH=64 CLUSTER_M=1", "--device=cpu", "--no-lock"
    )


SMALL = "HEIGHT=16 WIDTH=64 CLUSTER_M=1"
# A configuration, a shape, and the values of the plan which show that it takes the path.
PATHS = {
    "swapped": (
        "gemm_bf16 EPILOGUE=bias HEIGHT=48 WIDTH=128 CLUSTER_M=1", "m=100 n=264 k=72",
        {"swapped": True, "warpgroups": 2},
    ),
    "multicast of both operands": (
        "gemm_bf16 EPILOGUE=none HEIGHT=64 WIDTH=64 CLUSTER_M=4 CLUSTER_N=2 STAGES=3", "m=270 n=136 k=264",
        {"cluster_blocks": 8, "tiles": 4},
    ),
    "multicast of transposed operands": (
        "gemm T=bf16 LAYOUT=tn HEIGHT=64 WIDTH=64 CLUSTER_M=2 CLUSTER_N=2", "batch=2 m=136 n=72 k=136",
        {"cluster_blocks": 4},
    ),
    "split in a cluster": (
        "gemm_bf16 EPILOGUE=bias_relu HEIGHT=64 WIDTH=64 CLUSTER_M=1 SPLITS=4", "m=70 n=72 k=584",
        {"splits": 4, "cluster_splits": 4},
    ),
    "split through scratch": (
        "gemm_bf16 EPILOGUE=bias_relu HEIGHT=64 WIDTH=64 CLUSTER_M=2 SPLITS=4", "m=140 n=72 k=584",
        {"splits": 4, "cluster_splits": 1},
    ),
    "swapped, split in clusters and then through scratch": (
        f"gemm_bf16 EPILOGUE=bias {SMALL} SPLITS=16", "m=9 n=72 k=1096",
        {"swapped": True, "splits": 16, "cluster_splits": 8},
    ),
    "two blocks on an SM, each with several tiles": (
        f"gemm_bf16 EPILOGUE=none {SMALL} BLOCKS=2", "m=4300 n=8 k=72",
        {"slots": 264, "waves": 2},
    ),
    "three warpgroups": (
        "gemm_bf16 EPILOGUE=bias HEIGHT=192 WIDTH=64 CLUSTER_M=1 CLUSTER_N=2", "m=200 n=136 k=136",
        {"warpgroups": 3},
    ),
    "two WGMMAs in each warpgroup": (
        "gemm_bf16 EPILOGUE=none HEIGHT=256 WIDTH=32 CLUSTER_M=1", "m=270 n=40 k=136",
        {"wgmma_rows": 256, "warpgroups": 2},
    ),
    "two panels": (
        f"gemm_bf16 EPILOGUE=none {SMALL} PANELS=2 STAGES=3 SPLITS=1", "m=20 n=72 k=584",
        {"depth": 128, "steps": 5},
    ),
    "swapped, with two panels of a transposed b": (
        f"gemm T=f16 LAYOUT=nn {SMALL} BLOCKS=2 PANELS=2", "batch=2 m=20 n=72 k=328",
        {"swapped": True, "depth": 128},
    ),
    "swapped, with two panels of block scales": (
        f"gemm_fp8 SCALING=block {SMALL} BLOCKS=2 PANELS=2", "m=20 n=136 k=656",
        {"swapped": True, "scale_rows": 2},
    ),
    "swapped, with row scales": (
        f"gemm_fp8 SCALING=row {SMALL} BLOCKS=2", "m=20 n=136 k=272",
        {"swapped": True},
    ),
    "4-bit weights in three warpgroups": (
        "gemm_int4 T=bf16 HEIGHT=32 WIDTH=192 PANELS=2", "m=40 n=200 k=384",
        {"warpgroups": 3, "scale_rows": 1},
    ),
    "f32 in small tiles, split through scratch": (
        "sgemm BM=32 BN=32 TM=4 TN=4 STAGES=4 SPLITS=3", "m=70 n=36 k=200",
        {"splits": 3},
    ),
    "a tile that drops columns to fill the wave": (
        "gemm_bf16 EPILOGUE=bias HEIGHT=64 WIDTH=64 CLUSTER_M=1 SHRINK=24 SPLITS=1", "m=330 n=1000 k=72",
        {"tile_width": 48},
    ),
    "only one operand is padded": (
        f"gemm_bf16 EPILOGUE=none {SMALL}", "m=20 n=72 k=136 'a.stride(0)=139'",
        {"a_in_place": False, "b_in_place": True},
    ),
    "transposed in single elements": (
        "transpose T=f16 ITEMS=2 VECTORS=false", "rows=256 cols=256",
        {"by_vectors": False},
    ),
}  # fmt: skip


@pytest.mark.parametrize("path", PATHS)
def test_each_path_through_the_shipped_kernels_passes(box, path):
    """It runs the recipe's own cases, which have empty and unaligned buffers, and then the shape."""
    config, shape, values = PATHS[path]
    plan = box.json("plan", *arguments(f"{config} {shape}")).only
    assert {name: plan["values"][name] for name in values} == values
    for selection in (config, f"{config} {shape}"):
        assert_passes(box, selection, "--device=cpu", "--no-edges")
