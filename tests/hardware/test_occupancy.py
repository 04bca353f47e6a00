"""Occupancy against the toolkit's calculator and the driver; and the launch keys."""

import itertools
import random
import subprocess
from contextlib import closing
from dataclasses import replace

import pytest
from recorded.programs import HERE, program

from kbuild.build.cache.store import Cache
from kbuild.build.toolchain import find_compiler
from kbuild.device.buffers import allocate_set
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.occupancy import (
    BlockResources,
    advise,
    launch_occupancy,
    occupancy,
    step_for,
    waves,
)
from kbuild.hardware.target import CARDS
from kbuild.runtime.driver import Module, gpu

H100 = CARDS["H100"]
CALCULATOR = r"""
    #include <cstdio>
    #include <cuda_occupancy.h>
    int main() {
      cudaOccDeviceProp card; cudaOccFuncAttributes kernel; cudaOccDeviceState state; cudaOccResult r;
      card.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024, card.warpSize = 32, card.numSms = 1;
      card.regsPerBlock = card.regsPerMultiprocessor = 65536;
      card.sharedMemPerBlock = 48 << 10, card.reservedSharedMemPerBlock = 1024;
      kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
      for (int threads; scanf("%d %d %d %zu %zu %d %d %zu %d %d", &card.computeMajor, &card.computeMinor,
                              &card.maxThreadsPerMultiprocessor, &card.sharedMemPerMultiprocessor,
                              &card.sharedMemPerBlockOptin, &threads, &kernel.numRegs,
                              &kernel.maxDynamicSharedSizeBytes, &state.carveoutConfig, &kernel.numBlockBarriers) == 10;) {
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&r, &card, &kernel, &state, threads, kernel.maxDynamicSharedSizeBytes)) return 1;
        printf("%d %d %d %d %d\n", r.activeBlocksPerMultiprocessor, r.blockLimitRegs, r.blockLimitSharedMem,
               r.blockLimitWarps, r.blockLimitBlocks < r.blockLimitBarriers ? r.blockLimitBlocks : r.blockLimitBarriers);
      }
    }
"""


def demands(card, count):
    rng = random.Random(card.name)
    for _ in range(count):
        shared = rng.choice([0, rng.randrange(card.shared_per_block + 1), rng.randrange(20_000)])
        threads = rng.choice([rng.randint(1, 1024), 32 * rng.randint(1, 8)])
        carveout = rng.choice([None, rng.randrange(101)])
        yield BlockResources(
            threads, rng.randint(1, 255), shared, carveout, rng.choice([0, 1, 3, 16])
        )


def test_every_limit_agrees_with_the_toolkits_calculator(box):
    include = find_compiler("nvrtc", Cache(box.cache).memo).system_folders[0]
    subprocess.run(["g++", "-I", include, box.write("calculator.cpp", CALCULATOR)], check=True)
    cards = {card.arch: card for card in reversed(CARDS.values())}.values()
    asked = [(card, demand) for card in cards for demand in demands(card, 10_000)]
    lines = "\n".join(
        f"{c.arch.number // 10} {c.arch.number % 10} {c.threads_per_sm} {c.shared_per_sm} {c.shared_per_block}"
        f" {d.threads} {d.registers} {d.shared_bytes} {-1 if d.carveout is None else d.carveout} {d.barriers}"
        for c, d in asked
    )
    said = subprocess.run("./a.out", input=lines, capture_output=True, text=True, check=True).stdout
    for (card, demand), line in zip(asked, said.splitlines(), strict=True):
        found = occupancy(demand, card)
        assert [found.blocks, *found.limits.values()] == list(map(int, line.split())), found


def ask_the_driver(device, image, launches):
    """The driver's calculator knows the carveout only as an attribute of the function."""
    from cuda.bindings import driver

    module, answers = Module(gpu(0), image), []
    carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    for launch in launches:
        if launch.smem + launch.function.static_smem > 48 << 10:
            module.opt_in_to_shared_memory(launch.function)
        function = driver.CUfunction(module.function(launch.function.symbol))
        driver.cuFuncSetAttribute(function, carveout, -1 if launch.carveout is None else launch.carveout)  # fmt: skip
        status, blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, launch.block[0], launch.smem)  # fmt: skip
        assert not int(status), status
        answers.append(blocks)
    return answers


@pytest.mark.gpu
def test_the_driver_agrees(box):
    with closing(DeviceWorker.first("cuda")) as worker:
        card = worker.info().target
        if card.arch.number != 90:
            pytest.skip("the kernels are built for Hopper")
        for held, static in itertools.product((0, 44, 140), (0, 16384)):
            work = program(HERE / "spin.toml", {"HELD": held, "STATIC": static}, {"blocks": 1, "nanoseconds": 0}).work  # fmt: skip
            launches = [
                replace(work.launches[0], block=(d.threads, 1, 1), smem=max(d.shared_bytes - static, 0), carveout=d.carveout)
                for d in demands(card, 200)
            ]  # fmt: skip
            answers = worker.call(ask_the_driver, work.image, launches)
            assert [launch_occupancy(launch, card).blocks for launch in launches] == answers


@pytest.mark.parametrize(
    ("demand", "grid", "first"),
    [
        (BlockResources(256, 92, 16384), 9999, "80 registers, not 92: 3 block(s) and 24 warps for each SM"),
        (BlockResources(128, 32, 60_000), 9999, "57344 bytes of shared memory, not 60000: 4 block(s) and 16 warps for each SM"),
        (BlockResources(256, 32, 16384, 10), 9999, "a carveout of 15%, not 10%: 3 block(s) and 24 warps for each SM"),
        (BlockResources(32, 16, 0), 9999, "blocks of 64 threads, not 32: 32 block(s) and 64 warps for each SM"),
        (BlockResources(1024, 32, 0), 270, "a grid of 264 blocks, not 270: no last wave that is 98% idle"),
        (BlockResources(256, 92, 0), 16, "a grid of at least 132 blocks: now 116 SMs get none"),
        (BlockResources(256, 92, 0), 264, None),
    ],
)  # fmt: skip
def test_the_nearest_change_that_helps(demand, grid, first):
    advice = advise(occupancy(demand, H100), grid)
    assert next((f"{each.change}: {each.effect}" for each in advice), None) == first


def test_waves_and_steps():
    found = occupancy(BlockResources(256, 92, 16384), H100)
    assert (found.blocks, found.limited_by, found.step) == (2, ["registers"], 64 << 10)
    assert vars(waves(found, 330)) == {
        "count": 1.25,
        "last_blocks": 66,
        "idle": 0.75,
        "idle_sms": 66,
    }
    assert [step_for(101 << 10, CARDS[name]) >> 10 for name in ("A100", "L4")] == [132, 100]


KERNEL = """
    #include <cooperative_groups.h>
    __global__ void k(unsigned* seen, unsigned* count) {
      extern __shared__ unsigned bytes[];
      unsigned smem;
      asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(smem));
      atomicAdd(count, 1);
    {% if GRID_SYNC %}
      cooperative_groups::this_grid().sync();
    {% endif %}
      if (blockIdx.x || threadIdx.x) return;
      seen[0] = smem, seen[1] = cooperative_groups::this_cluster().num_blocks();
      seen[2] = {{ "*count" if GRID_SYNC else 0 }};
    }
"""


def write(box, launch, more="", grid_sync=False):
    source = KERNEL if grid_sync or "cluster" in launch else "__global__ void k(unsigned* seen, unsigned* count) { *seen = 1; }"  # fmt: skip
    box.kernel(
        source,
        f"""
        args = ["seen: out u32[3]"]
        scratch = ["count: zero u32[1]"]
        let = {{ GRID_SYNC = {str(grid_sync).lower()} }}
        launch = {{ call = "k(seen, count)", {launch} }}
        {more}
        """,
    )


@pytest.mark.parametrize(("card", "blocks", "step"), [("A100", 5, 164), ("A10", 3, 100), ("L4", 3, 100), ("H100", 7, 228)])  # fmt: skip
def test_the_command(box, card, blocks, step):
    write(box, "grid = 5000, block = 128, smem = 30_000")
    (kernel,) = box.json("occupancy", "k.toml", "--target", card).only["kernels"]
    assert (kernel["blocks_per_sm"], kernel["limited_by"]) == (blocks, ["shared"])
    assert (kernel["warps_per_sm"], kernel["carveout_step_bytes"]) == (4 * blocks, step << 10)
    assert f"shared {blocks} (binds)" in box.run("occupancy", "k.toml", "--target", card).out


@pytest.mark.parametrize(
    ("launch", "grid_sync", "wanted"),
    [
        ('grid = 8, block = 64, cluster = 4, smem = 70_000, carveout = "100KB", bounds = [64, 2]', False, [70_000, 4, 0]),
        ('grid = "2 * target.sms", block = 32, cooperative = true', True, "[0, 1, threads]"),
    ],
    ids=["cluster", "cooperative"],
)  # fmt: skip
def test_launch_keys_reach_the_kernel(box, device, launch, grid_sync, wanted):
    write(box, launch, f'reference = {{ seen = "{wanted}" }}', grid_sync)
    box.edit("k.toml", "let = {", 'let = { threads = "64 * target.sms",')
    outcome = box.json("verify", "k.toml", "--device", device)
    assert outcome.statuses == ["pass"], outcome.out


def test_a_grid_barrier_needs_a_cooperative_launch(box):
    write(box, "grid = 2, block = 32", 'reference = { seen = "[0, 1, 64]" }', grid_sync=True)
    assert "executes `trap`" in box.json("verify", "k.toml", "--device", "cpu").only["message"]


def attributes(device, made):
    """The carveout and the bounds of the kernel node that a launch leaves in a graph."""
    from cuda.bindings import driver

    with device.scope() as scope:
        loaded = device.load(scope, made)
        buffers = allocate_set(device, scope, list(made.plan.buffers.values()))
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        driver.cuStreamBeginCapture(device.stream, mode)
        loaded.enqueue(buffers.addresses)
        _, graph = driver.cuStreamEndCapture(device.stream)
        _, nodes, count = driver.cuGraphGetNodes(graph, 8)
        kind = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
        (node,) = (each for each in nodes[:count] if driver.cuGraphNodeGetType(each)[1] == kind)
        carveout = driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        threads = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        function = driver.cuGraphKernelNodeGetParams(node)[1].func
        percent = driver.cuGraphKernelNodeGetAttribute(node, carveout)[1].sharedMemCarveout
        return [percent, driver.cuFuncGetAttribute(threads, function)[1]]


@pytest.mark.gpu
def test_carveout_and_bounds_reach_the_driver(box):
    with closing(DeviceWorker.first("cuda")) as worker:
        for carveout, wanted in (("64KB", 15), ("70%", 70)):
            write(box, f'grid = 1, block = 64, bounds = 96, carveout = "{carveout}"')
            assert worker.call(attributes, program(box.folder / "k.toml", {}, {})) == [wanted, 96]


@pytest.mark.own_cache
def test_bounds_limit_the_registers_with_no_edit_to_the_source(box):
    box.write("spin.cu", (HERE / "spin.cu").read_text().replace("void spin", "void __launch_bounds__(32) spin"))  # fmt: skip
    box.write("spin.toml", (HERE / "spin.toml").read_text())
    options = ("spin.toml", "--set", "HELD=140", "--set", "STATIC=0")
    free = box.json("compile", *options).only
    box.edit("spin.toml", "block = 32", "block = 32, bounds = [256, 4]")
    bound = box.json("compile", *options, "--explain").only
    assert free["kernels"][0]["registers"] > 64 >= bound["kernels"][0]["registers"]
    assert bound["status"] == "built" and "bounds" in " ".join(bound["miss"])


@pytest.mark.parametrize(
    ("written", "percent"), [("15", 15), ('"15%"', 15), ('"64KB"', 15), ('"65 KiB"', 29), ('"0KB"', 0), ('"228K"', 86)]
)  # fmt: skip
def test_a_carveout_is_a_percentage_or_a_size(box, written, percent):
    write(box, f"grid = 1, block = 32, carveout = {written}")
    assert box.json("plan", "k.toml").only["launches"][0]["carveout"] == percent


@pytest.mark.parametrize(
    ("launch", "more", "code", "said"),
    [
        ('block = 32, carveout = "229KB"', "", 2, "the carveout is 229KB, over H100's 228 KB for an SM"),
        ("block = 32, carveout = 65536", "", 2, 'write a size with its unit, such as "64KB"'),
        ("block = 32, carveout = 0.5", "", 2, "a carveout is a whole percentage, or a size"),
        ("block = 128, bounds = 64", "", 2, "the block has 128 threads, over the __launch_bounds__(64)"),
        ("block = 32, bounds = [1024, 3]", "", 2, "an SM of sm_90 holds 2 block(s) of 1024 threads, not 3"),
        ("block = 32, bounds = 2048", "", 2, "a block has at most 1024 threads"),
        ('block = 32, bounds = "target.sms"', "", 2, "is a run-time value, so it cannot be used in `bounds`"),
        ("block = 1024, cooperative = true", "", 2, "this has 265 blocks, and H100 holds 2 x 132 = 264"),
        ("block = 32, cooperative = true, overlap = true", "", 2, "it cannot overlap another"),
        ("block = 32", "budget = { occupancy = 0.75 }", 1, "has 32 block(s) for each SM, 50% occupancy, under its budget of 75%"),
        ('block = "target.warp_size * 32"', "budget = { occupancy = 3 }", 1, "under its budget of 3 block(s)"),
        ("block = 32", "budget = { occupancy = 50 }", 2, "50 is not an occupancy"),
    ],
)  # fmt: skip
def test_what_the_target_cannot_do_is_refused_before_the_launch(box, launch, more, code, said):
    write(box, f"grid = 265, {launch}", more)
    outcome = box.run("occupancy", "k.toml")
    assert outcome.code == code
    assert said in outcome.err


def test_an_occupancy_budget_fails_the_compile(box):
    write(box, "grid = 1, block = 64, smem = 100_000", "budget = { occupancy = 2 }")
    assert [box.run("compile", "k.toml", "--arch", arch).code for arch in ("sm_90", "sm_80")] == [
        0,
        1,
    ]
