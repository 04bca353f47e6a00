"""Litmus tests: what PTX orders passes on both devices, and the CPU device reports the rest."""

import re
from pathlib import Path

import numpy as np
import pytest
from on_cpu import line_of, run_on_cpu

LITMUS = Path(__file__).with_name("litmus.cu").read_text()
NUMBERS = {
    name: number
    for names in re.findall(r"enum \w+ \{(.*?)\}", LITMUS, re.DOTALL)
    for number, name in enumerate(re.findall(r"\w+", names))
}
RECIPE = """
    compiler = "nvrtc"
    args = ["x: f32[blocks]", "y: out f32[blocks]", "test: i32", "release: i32", "acquire: i32", "load: i32"]
    scratch = ["data: zero f32[32 * blocks]", "flag: zero u32[32 * blocks]"]
    require = ["blocks <= 64"]  # the last block of `ticket` has a thread for each
    reference = {{ y = "x" }}
    cases = [{{ {case} }}]
    [launch]
    call = "k(x, y, data, flag, test, release, acquire, load)"
    grid = "blocks"
    block = 64
    {launch}
"""
UNORDERED = "no fence and atomic orders the two accesses"
STALE = "its L1 cache may hold the old value"
SCOPE = "the scope of one of them does not include the other thread"
WARNING = "warning"

# A test, or the release, the acquire and the load of a message; the cluster's size; the verdict.
TESTS = [
    ("st_release ld_acquire plain_after_neighbour", 1, None),
    ("fence_gpu fence_after_poll plain_after_neighbour", 1, None),
    ("st_release fence_after_poll plain", 1, None),
    ("threadfence ld_acquire plain", 1, None),
    ("fence_before_barrier fence_after_barrier plain_after_neighbour", 1, None),
    ("fence_cluster cluster_fence plain_after_neighbour", 2, None),
    ("st_release_cluster ld_acquire plain", 2, None),
    ("release_sequence", 1, None),
    ("relay", 1, None),
    ("ticket", 1, None),
    ("lock", 1, None),
    ("look_back", 1, None),
    ("flag_reset", 1, None),
    ("grid_sync", 1, None),
    ("threadfence no_acquire is_volatile", 1, WARNING),
    ("st_release no_acquire cache_global", 1, WARNING),
    ("threadfence no_acquire plain", 1, WARNING),
    ("no_release ld_acquire plain", 1, UNORDERED),
    ("no_release no_acquire is_volatile", 1, UNORDERED),
    ("fence_cluster ld_acquire plain", 1, UNORDERED),
    ("fence_block ld_acquire plain", 2, UNORDERED),
    ("fence_only_acquires ld_acquire plain", 1, UNORDERED),
    ("fence_after_flag ld_acquire plain", 1, UNORDERED),
    ("fence_without_barrier ld_acquire plain", 1, UNORDERED),
    ("release_elsewhere ld_acquire plain", 1, UNORDERED),
    ("broken_sequence", 1, STALE),
    ("lock_without_release", 1, UNORDERED),
    ("st_release no_acquire plain", 1, STALE),
    ("threadfence no_acquire plain_after_neighbour", 1, STALE),
    ("st_release fence_before_poll plain", 1, STALE),
    ("st_release cluster_fence plain", 1, STALE),
    ("st_release fence_only_releases plain", 1, STALE),
    ("st_release acquire_elsewhere plain", 1, STALE),
    ("st_release_cluster ld_acquire plain", 1, SCOPE),
    ("cluster_atomics", 2, SCOPE),
    ("st_release ld_acquire non_coherent", 1, "with a non-coherent load"),
]


def write_litmus(box, words, cluster, blocks):
    names = words.split()
    names = (
        [*names, "no_release", "no_acquire", "plain"] if len(names) == 1 else ["message", *names]
    )
    case = {"blocks": blocks}
    case.update(zip(("test", "release", "acquire", "load"), map(NUMBERS.get, names), strict=True))
    launch = "cooperative = true" if words == "grid_sync" else f"cluster = {cluster}"
    text = ", ".join(f"{name} = {value}" for name, value in case.items())
    box.kernel(LITMUS, RECIPE.format(case=text, launch=launch), "k.cu")
    return case


@pytest.mark.parametrize(("words", "cluster", "verdict"), TESTS)
def test_a_litmus_test_gets_its_verdict_in_any_order(box, words, cluster, verdict):
    case = write_litmus(box, words, cluster, blocks=6)
    for seed in range(2):
        run = run_on_cpu(box, case, seed)
        if verdict not in (None, WARNING):
            assert verdict in run.fault.message
            continue
        assert run.fault is None
        assert np.array_equal(run.session.read("y"), run.inputs["x"])
        assert [w.kind for w in run.observed.warnings] == (["race"] if verdict else [])


@pytest.mark.gpu
@pytest.mark.parametrize(("words", "cluster"), [t[:2] for t in TESTS if t[2] in (None, WARNING)])
def test_what_passes_here_never_goes_wrong_on_a_gpu(box, words, cluster):
    write_litmus(box, words, cluster, blocks=64)
    for seed in range(3):
        outcome = box.json("verify", "k.toml", "--device", "cuda", "--seed", seed)
        assert outcome.code == 0, outcome.out


RESTRICTED = """\
#include <cooperative_groups.h>
#define PTX(text) asm volatile(text ::: "memory")
// Block 0 writes a value, and block 1 reads it. Both also use an mbarrier of block 0.
__global__ void k(const float* x, float* y, float* data, int place, int fence, int signal) {
  __shared__ float slot;
  __shared__ unsigned long long mbarrier;
  __shared__ unsigned flag;
  auto cluster = cooperative_groups::this_cluster();
  volatile unsigned* remote_flag = cluster.map_shared_rank(&flag, 1);
  float* value = place == 3 ? data : cluster.map_shared_rank(&slot, place == 2);
  void* remote_mbarrier = cluster.map_shared_rank(&mbarrier, 0);
  flag = 0;
  cluster.sync();
  if (blockIdx.x == 0) {
    asm volatile("mbarrier.init.b64 [%0], 1;" ::"l"(&mbarrier) : "memory");
    if (place) *value = x[0];
    if (fence == 1) PTX("fence.mbarrier_init.release.cluster;");
    if (fence == 2) PTX("fence.release.sync_restrict::shared::cta.cluster;");
    if (fence >= 3) PTX("fence.release.cluster;");
    if (signal) *remote_flag = 1;
  } else if (signal) {
    while (!*remote_flag) {}
    if (fence == 4) PTX("fence.acquire.sync_restrict::shared::cluster.cluster;");
    else PTX("fence.acquire.cluster;");
  }
  if (!signal) PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
  if (blockIdx.x == 1) {
    asm volatile("mbarrier.arrive.release.cluster.b64 _, [%0];" ::"l"(remote_mbarrier) : "memory");
    y[0] = place ? *value : x[0];
  }
  cluster.sync();
}
"""
PLACES = ["nowhere", "the writer's shared memory", "the reader's shared memory", "global memory"]
FENCES = ["none", "mbarrier_init", "shared::cta", "whole", "whole, acquired for shared::cluster"]


@pytest.mark.parametrize("signal", ["a relaxed arrival", "a flag"])
def test_a_restricted_fence_orders_only_its_own_kind_of_access(box, signal):
    box.kernel(
        RESTRICTED,
        """
        compiler = "nvrtc"
        args = ["x: f32[1]", "y: out f32[1]", "place: i32", "fence: i32", "signal: i32"]
        scratch = ["data: f32[1]"]
        launch = { call = "k(x, y, data, place, fence, signal)", grid = 2, block = 1, cluster = 2 }
        """,
        "k.cu",
    )
    is_flag = signal == "a flag"
    ordered = {}
    for fence, name in enumerate(FENCES):
        ordered[name] = []
        for place, where in enumerate(PLACES):
            run = run_on_cpu(box, {"place": place, "fence": fence, "signal": int(is_flag)})
            if run.fault:
                assert "race" in run.fault.message
            else:
                assert not run.observed.warnings
                ordered[name].append(where)
    assert ordered == {
        "none": [],
        "mbarrier_init": PLACES[:1],
        "shared::cta": PLACES[:2],
        "whole": PLACES,
        "whole, acquired for shared::cluster": PLACES[:3] if is_flag else PLACES,
    }


OVERLAP = """\
__global__ void first(const float* x, float* a, float* b, int test) {
  asm volatile("griddepcontrol.launch_dependents;");
  a[threadIdx.x] = x[threadIdx.x] + b[threadIdx.x];
}
__global__ void between(int test) {
  if (test != 5) asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
}
__global__ void last(const float* x, volatile float* a, float* b, float* y, int test) {
  const int t = threadIdx.x;
  y[t] = x[t] + b[t];
  __syncthreads();
  if (test == 2) b[t] = 1;
  if (test == 3 || test == 5 || test == 6) y[t] = ((float*)a)[63 - t];
  if (t == 0 || test == 0) asm volatile("griddepcontrol.wait;" ::: "memory");
  if (test != 4) __syncthreads();
  y[t] += 0 * ((float*)a)[t];
}
"""


@pytest.mark.parametrize(
    ("test", "line", "doing"),
    [
        pytest.param(0, None, None, id="all-wait"),
        pytest.param(1, None, None, id="one-waits-before-a-barrier"),
        pytest.param(2, "b[t] = 1", "reading", id="writes-early"),
        pytest.param(3, "a)[63 - t]", "writing", id="reads-early"),
        pytest.param(4, "0 * (", "writing", id="one-waits-alone"),
        pytest.param(5, "a)[63 - t]", "writing", id="overlaps-two-launches"),
        pytest.param(6, None, None, id="the-launch-between-has-waited"),
    ],
)
def test_an_overlapped_launch_must_wait_before_it_shares_memory(box, test, line, doing):
    box.kernel(
        OVERLAP,
        """
        compiler = "nvrtc"
        args = ["x: f32[64]", "y: out f32[64]", "test: i32"]
        scratch = ["a: f32[64]", "b: zero f32[64]"]
        launch = [
          { call = "first(x, a, b, test)", grid = 1, block = 64 },
          { call = "between(test)", grid = 1, block = 1, overlap = true, when = "test >= 5" },
          { call = "last(x, a, b, y, test)", grid = 1, block = 64, overlap = true },
        ]
        """,
        "k.cu",
    )
    fault = run_on_cpu(box, {"test": test}).fault
    if line is None:
        assert fault is None
    else:
        assert f"the launch ahead may still be {doing}" in fault.message
        assert fault.where.line == line_of(OVERLAP, line)


STREAM_OVERLAP = """\
__global__ void first(const float* x, float* a, int test) {
  const float early = test == 1 ? x[threadIdx.x] : 0;
  if (test == 2) asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
  a[threadIdx.x] = ((const volatile float*)x)[threadIdx.x] + early;
}
__global__ void last(const volatile float* x, const volatile float* a, float* y) {
  const float before_the_wait = x[threadIdx.x];
  asm volatile("griddepcontrol.wait;" ::: "memory");
  y[threadIdx.x] = before_the_wait + a[threadIdx.x];
}
"""


@pytest.mark.parametrize(("test", "line"), [(0, None), (1, "early ="), (2, "before_the_wait =")])
def test_a_launch_that_overlaps_the_caller_must_wait_even_to_read_an_input(box, test, line):
    box.kernel(
        STREAM_OVERLAP,
        """
        compiler = "nvrtc"
        args = ["x: f32[64]", "y: out f32[64]", "test: i32"]
        scratch = ["a: f32[64]"]
        launch = [
          { call = "first(x, a, test)", grid = 1, block = 64, overlap_stream = true },
          { call = "last(x, a, y)", grid = 1, block = 64, overlap = true },
        ]
        """,
        "k.cu",
    )
    fault = run_on_cpu(box, {"test": test}).fault
    if line is None:
        assert fault is None
    else:
        assert "the caller's kernel may still be writing" in fault.message
        assert fault.where.line == line_of(STREAM_OVERLAP, line)


SPECULATION = """
__global__ void k(const volatile unsigned* ids, const float* x, const volatile float* other,
                  float* y, int test) {
  const unsigned guess = ids[threadIdx.x];
  if (guess < 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(x + guess));
  const float unchecked = test == 2 ? float(ids[guess]) : 0;
  const float undeclared = test == 3 ? other[0] : 0;
  asm volatile("griddepcontrol.wait;" ::: "memory");
  y[threadIdx.x] = x[test == 1 ? guess % 64 : ids[threadIdx.x]] + 0 * (unchecked + undeclared);
}
"""
SPECULATING_RECIPE = """
compiler = "nvrtc"
args = ["ids: u32[64]", "x: f32[64]", "other: f32[1]", "y: out f32[64]", "test: i32"]
data = { ids = "rng.permutation(64)" }
reference = { y = "x[ids]" }
launch = { grid = 1, block = 64, overlap_stream = true, speculative_reads = ["ids"] }
"""


@pytest.mark.parametrize(
    ("test", "failure"),
    [(0, ""), (1, "`y`"), (2, "`ids`"), (3, "the caller's kernel may still be writing")],
)
def test_a_speculative_read_may_guide_a_prefetch_and_nothing_else(box, test, failure):
    box.kernel(SPECULATION, SPECULATING_RECIPE, "k.cu")
    result = box.json("verify", "k.toml", "--device=cpu", f"--set=test={test}").only
    assert result["status"] == ("fail" if failure else "pass")
    assert failure in (result["message"] or "")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["ids"] }', '["y"] }', "`y` is not an input buffer"),
        ("overlap_stream = true, ", "", "only a launch that starts early"),
    ],
)
def test_speculative_reads_need_an_input_and_an_early_start(box, old, new, message):
    box.kernel(SPECULATION, SPECULATING_RECIPE.replace(old, new), "k.cu")
    outcome = box.run("plan", "k.toml", "--set=test=0")
    assert outcome.code == 2 and message in outcome.err


def test_the_seed_decides_the_order_of_blocks_and_warps(box):
    box.kernel(
        """
        __global__ void k(int* y, int* next) {
          if (threadIdx.x % 32 == 0) y[atomicAdd(next, 1)] = blockIdx.x * 4 + threadIdx.x / 32;
        }
        """,
        """
        compiler = "nvrtc"
        args = ["y: out i32[100, 4]"]
        scratch = ["next: zero i32[1]"]
        launch = { call = "k(y, next)", grid = 100, block = 128 }
        """,
        "k.cu",
    )
    ascending, one, again, two = (run_on_cpu(box, {}, s).session.read("y") for s in (0, 1, 1, 2))
    assert ascending.ravel().tolist() == sorted(one.ravel()) == list(range(400))
    assert np.array_equal(one, again)
    assert not np.array_equal(one // 4, two // 4)
    assert not np.array_equal(one % 4, two % 4)
