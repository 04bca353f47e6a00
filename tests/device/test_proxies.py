"""A fence.proxy.async counts only if it is ordered between the write and the bulk copy."""

from on_cpu import run_on_cpu

HEAD = r"""
#include <kbuild/hopper.cuh>
#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define FENCE PTX("fence.proxy.async;")
#define FENCE_SHARED PTX("fence.proxy.async.shared::cta;")
#define FENCE_GLOBAL PTX("fence.proxy.async.global;")
#define SYNC __syncthreads()
#define WAIT PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;")
#define STORE(to) if (t == 0) { PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;", "l"(to), "r"(at)); WAIT; }
#define REDUCE if (t == 0) { PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 256;", "l"(y), "r"(at)); WAIT; }
#define LOAD(from) \
  if (t == 0) { bar.arrive_expecting(256); PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];", "r"(at), "l"(from), "r"(bar.address())); } \
  bar.wait(0); y[t] = s[t]
#define SIGNAL if (t == 0) PTX("st.release.gpu.u32 [%0], 1;", "l"(flag))
#define POLL for (int seen = 0; !seen;) asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory")
__global__ void k(const float* x, float* y, float* g, int* flag, int test) {
  __shared__ __align__(128) float s[64]; __shared__ unsigned long long word;
  const int t = threadIdx.x; const kb::Barrier bar{word}; const unsigned at = kb::shared_address(s);
  if (t == 0) bar.init(1), kb::publish_barriers();
  SYNC;
"""
RECIPE = """
    compiler = "nvrtc"
    args = ["x: f32[64]", "y: out f32[64]", "test: i32"]
    scratch = ["g: f32[64]", "flag: zero i32[1]"]
    launch = { call = "k(x, y, g, flag, test)", grid = 2, block = 64 }
"""
PASSES, WARNS, FAILS = "passes", "warns", "fails"
# What the first block does, what the second does, and the verdict.
TESTS = [
    ("s[t] = x[t]; FENCE_SHARED; SYNC; STORE(y)", "", PASSES),
    ("s[t] = x[t]; SYNC; if (t == 0) FENCE; STORE(y)", "", PASSES),
    ("s[t] = x[t]; SYNC; if (t == 40) FENCE; SYNC; STORE(y)", "", PASSES),
    ("s[t] = x[t]; __syncwarp(); if (t % 32 == 0) FENCE; SYNC; STORE(y)", "", PASSES),
    ("s[t] = x[t]; if (t == 63) FENCE; SYNC; STORE(y)", "", FAILS),
    ("s[t] = x[t]; SYNC; if (t) FENCE; __nanosleep(1); STORE(y)", "", FAILS),
    ("FENCE; s[t] = x[t]; SYNC; STORE(y)", "", FAILS),
    ("s[t] = x[t]; FENCE_GLOBAL; SYNC; STORE(y)", "", FAILS),
    ("g[t] = x[t]; FENCE_GLOBAL; SYNC; LOAD(g)", "", PASSES),
    ("g[t] = x[t]; FENCE_SHARED; SYNC; LOAD(g)", "", FAILS),
    ("g[t] = x[t]; __threadfence(); SYNC; LOAD(g)", "", FAILS),
    ("g[t] = x[t]; FENCE; SYNC; SIGNAL", "POLL; LOAD(g)", PASSES),
    ("g[t] = x[t]; SYNC; SIGNAL", "POLL; FENCE; LOAD(g)", PASSES),
    ("g[t] = x[t]; SYNC; SIGNAL; FENCE", "FENCE; POLL; LOAD(g)", FAILS),
    ("s[t] = x[t]; FENCE; SYNC; STORE(g); SYNC; SIGNAL", "POLL; LOAD(g)", PASSES),
    ("s[t] = x[t]; y[t] = 0; FENCE; SYNC; REDUCE; REDUCE", "", PASSES),
    ("s[t] = x[t]; y[t] = 0; FENCE_SHARED; SYNC; REDUCE", "", FAILS),
    ("s[t] = 0; SYNC; LOAD(x)", "", WARNS),
    ('PTX("cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;", "r"(at + 4 * t), "l"(x + t)); SYNC; STORE(y)', "", WARNS),
]  # fmt: skip


def test_a_fence_must_be_ordered_between_the_two(box):
    bodies = "".join(
        f"  if (test == {i}) {{ if (blockIdx.x == 0) {{ {first}; }} else {{ {second}; }} }}\n"
        for i, (first, second, _) in enumerate(TESTS)
    )
    box.kernel(HEAD + bodies + "}\n", RECIPE, source="k.cu")
    for i, (first, second, wanted) in enumerate(TESTS):
        for seed in range(3):
            run = run_on_cpu(box, {"test": i}, seed)
            findings = [run.fault] if run.fault else run.observed.warnings
            verdict = FAILS if run.fault else WARNS if findings else PASSES
            assert verdict == wanted, (first, second, findings)
            assert all("with no fence.proxy.async" in each.message for each in findings)
