"""What the CPU device finds that a GPU run hides, and the right kernels that it must leave alone."""

import textwrap

import pytest

HEAD = """\
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
__global__ void k(const float* x, float* y, float* work, unsigned* count) {
  __shared__ __align__(16) float s[64]; __shared__ bool last;
  const int t = threadIdx.x, b = blockIdx.x, i = b * 64 + t;
"""
FIRST_LINE = HEAD.count("\n") + 1


def verify(box, body, reference="x", launch="", *options):
    """Four blocks of 64 threads compute y from x."""
    head = HEAD if "cg::" in body else "//\n//\n" + HEAD.split("\n", 2)[2]
    box.kernel(
        head + textwrap.dedent(body).strip("\n") + "\n}\n",
        f"""
        args = ["x: f32[256]", "y: out f32[256]"]
        scratch = ["work: f32[256]", "count: zero u32[8]"]
        launch = {{ call = "k(x, y, work, count)", grid = 4, block = 64{launch} }}
        reference = {{ y = "{reference}" }}
        """,
        "k.cu",
    )
    return box.json("verify", "k.toml", "--device", "cpu", "--compiler", "nvrtc", *options)


REVERSED = "x.reshape(4, 64)[:, ::-1].ravel()"
LAST_BLOCK = """
    work[i] = x[i];
    FENCE;
    __syncthreads();
    if (t == 0) last = atomicAdd(count, 1) == 3;
    __syncthreads();
    if (last) for (int j = t; j < 256; j += 64) y[j] = work[j];
    if (last && t == 0) *count = 0;
"""
COPY = """
    const unsigned to = __cvta_generic_to_shared(s + t);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;" :: "r"(to), "l"(x + i) : "memory");
    asm volatile("cp.async.wait_group LEFT;" ::: "memory");
    __syncthreads();
    y[i] = s[63 - t];
"""
CLUSTER = """
    s[t] = x[i];
    cg::this_cluster().sync();
    y[i] = *cg::this_cluster().map_shared_rank(s + t, b % 2 ^ 1);
    END;
"""


def fault(name, body, line, said, launch=""):
    return pytest.param(body, line, said, launch, id=name)


@pytest.mark.parametrize(
    ("body", "line", "said", "launch"),
    [
        fault("read-past-end", "y[i] = x[i] + 0 * x[i + 1];", 0, "thread (63, 0, 0) of block (3, 0, 0) reads 4 byte(s) at element 256 of `x` (f32[256]), which is out of bounds"),
        fault("far-outside", "y[i] = x[i];\nwork[i - 1000000] = 0;", 1, "at element -1000000 of `work` (f32[256]), which is out of bounds"),
        fault("shared-past-end", "s[t + 1] = x[i];\n__syncthreads();\ny[i] = s[t + 1];", 0, "at byte 256 of the shared array `s`, which is out of bounds"),
        fault("dynamic-too-small", "extern __shared__ float d[];\nd[t] = x[i]; __syncthreads(); y[i] = d[t];", 1, "at byte 128 of the shared array `d` (dynamic)", ", smem = 128"),
        fault("local-past-end", "float a[4] = {1, 2, 3, x[i]};\ny[i] = a[t];", 1, "of its local memory, which is out of bounds"),
        fault("misaligned", "y[i] = reinterpret_cast<const float2*>(x + 1)->y + reinterpret_cast<const float2*>(x + 1)->x;", 0, "at element 1 of `x` (f32[256]), which is misaligned"),
        fault("unwritten-shared", "if (t) s[t] = 0;\n__syncthreads();\ny[i] = x[i] + s[63 - t];", 2, "at byte 0 of the shared array `s`, which nothing has written"),
        fault("unwritten-scratch", "y[i] = x[i] + 0 * work[i];", 0, "of `work` (f32[256]), which nothing has written"),
        fault("no-barrier", "s[t] = 0; __syncthreads();\ns[t] = x[i];\ny[i] = s[63 - t];", None, "of the shared array `s`, in a race with a"),
        fault("no-second-barrier", "s[t] = x[i]; __syncthreads();\ny[i] = s[63 - t];\n*(volatile float*)&s[t] = -x[i];", None, "no barrier orders the two"),
        fault("no-syncwarp", "s[t] = 0; __syncthreads(); s[t] = x[i];\ny[i] = s[t & ~1];", None, "in a race with a write by thread (0, 0, 0) of block (0, 0, 0)"),
        fault("volatile-lockstep", "volatile float* v = s; v[t] = 0; __syncthreads(); v[t] = x[i];\ny[i] = v[t & ~1];", 1, "in a race with a write"),
        fault("syncwarp-across-warps", "s[t] = 0; __syncthreads(); s[t] = x[i]; __syncwarp();\ny[i] = s[63 - t];", None, "in a race"),
        fault("blocks-write-one-place", "y[i] = x[i];\nif (t == 0) work[0] = x[i];", 1, "element 0 of `work` (f32[256]), in a race with a write by thread (0, 0, 0) of block (0, 0, 0)"),
        fault("blocks-without-atomics", "y[i] = x[i];\nif (t == 0) *count += 1;", 1, "no fence and atomic orders the two"),
        fault("one-block-clears", "y[i] = x[i]; if (i == 0) *work = 0;\nif (t == 0) atomicAdd(work, x[i]);", 1, "in a race with a write"),
        fault("block-scoped-atomics", "y[i] = x[i];\natomicAdd_block(count, 1);", 1, "in a race"),
        fault("no-fence", LAST_BLOCK.replace("FENCE", ""), 5, "of `work` (f32[256]), in a race with a write"),
        fault("block-fence", LAST_BLOCK.replace("FENCE", "__threadfence_block()"), 5, "in a race with a write"),
        fault("copy-not-awaited", COPY.replace("LEFT", "1"), 4, "while a cp.async to it has not been waited for"),
        fault("cluster-ends-early", CLUSTER.replace("END", ""), 2, "of its cluster", ", cluster = 2"),
        fault("divergent-barrier", "y[i] = x[i];\nif (t < 16) asm volatile(\"bar.sync 0;\"); else asm volatile(\"bar.sync 1;\");", 1, "waits at a barrier that not all threads reach: thread (16, 0, 0) of block (0, 0, 0) waits at another one"),
        fault("divergent-shuffle", "float v = x[i];\nif (t % 2) v = __shfl_sync(~0u, v, t);\n__syncthreads(); y[i] = v;", None, "not all threads reach"),
        fault("outside-the-mask", "y[i] = __shfl_sync(0xffff, x[i], t);", 0, "is not in the mask 0x0000ffff"),
        fault("endless-loop", "y[i] = x[i];\nwhile (*(volatile unsigned*)count == 0) {}", 1, "did not end within 1 s"),
        fault("assertion", "y[i] = x[i];\nassert(i != 70);", 1, "thread (6, 0, 0) of block (1, 0, 0) fails the assertion `i != 70`"),
    ],
)  # fmt: skip
def test_a_fault_is_found_at_its_line(box, body, line, said, launch):
    outcome = verify(box, body, "x", launch, "--timeout", 1)
    assert (outcome.code, outcome.only["status"]) == (1, "fail"), outcome.err
    assert said in outcome.only["message"]
    assert outcome.only["message"].startswith(
        "k.cu:" + ("" if line is None else f"{FIRST_LINE + line}:")
    )


def right(name, body, reference="x", launch=""):
    return pytest.param(body, reference, launch, id=name)


@pytest.mark.parametrize(
    ("body", "reference", "launch"),
    [
        right("barrier", "s[t] = x[i]; __syncthreads(); y[i] = s[63 - t];", REVERSED),
        right("syncwarp", "s[t] = x[i]; __syncwarp(); y[i] = s[t ^ 1];", "x.reshape(-1, 2)[:, ::-1].ravel()"),
        right("partial-syncwarp", "s[t] = x[i]; __syncwarp(3u << (t & 30)); y[i] = s[t ^ 1];", "x.reshape(-1, 2)[:, ::-1].ravel()"),
        right("same-value", "last = true; work[0] = 1; __syncthreads(); y[i] = x[i] * last;"),
        right("last-block", LAST_BLOCK.replace("FENCE", "__threadfence()")),
        right("one-fence-per-block", LAST_BLOCK.replace("FENCE", "").replace("if (t == 0) last", "if (t == 0) __threadfence(), last")),
        right("atomics", "s[t] = 0; __syncthreads(); atomicAdd(s + t / 2, 1); atomicMax(count, i); __syncthreads(); y[i] = x[i] * s[t / 2];", "2 * x"),
        right(
            "compare-and-swap-loop",
            """
            y[i] = x[i];
            unsigned old = *count, assumed;
            do { assumed = old; old = atomicCAS(count, assumed, __float_as_uint(__uint_as_float(assumed) + x[i])); } while (old != assumed);
            """,
        ),
        right(
            "volatile-flag",
            """
            volatile bool& ready = last;
            ready = false; __syncthreads();
            if (t == 63) { s[0] = 1; __threadfence_block(); ready = true; }
            while (!ready) {}
            y[i] = x[i] * s[0];
            """,
        ),
        right("cp-async", COPY.replace("LEFT", "0"), REVERSED),
        right("cluster", CLUSTER.replace("END", "cg::this_cluster().sync()"), "x.reshape(2, 2, 64)[:, ::-1].ravel()", ", cluster = 2"),
        right(
            "named-barrier",
            """
            if (t < 32) { s[t] = x[i]; s[t + 32] = x[i + 32]; asm volatile("bar.arrive 1, 64;" ::: "memory"); }
            else { asm volatile("bar.sync 1, 64;" ::: "memory"); y[i] = s[t]; y[i - 32] = s[t - 32]; }
            """,
        ),
        right(
            "lock",
            """
            y[i] = x[i];
            while (atomicCAS(count, 0, 1)) {}
            __threadfence(); count[1] += 1; __threadfence();
            atomicExch(count, 0);
            """,
        ),
        right(
            "chain-of-blocks",
            """
            if (b && t == 0) while (((volatile unsigned*)count)[b - 1] == 0) {}
            __syncthreads();
            y[i] = work[t + 64 * b] = x[i] + (b ? work[t] : 0);
            __threadfence(); __syncthreads();
            if (t == 0) ((volatile unsigned*)count)[b] = 1;
            """,
            "x + np.tile(x[:64], 4) * (np.arange(256) >= 64)",
        ),
        right(
            "grid-barrier",
            """
            work[i] = x[i]; __threadfence(); __syncthreads();
            if (t == 0) { atomicAdd(count, 1); while (atomicAdd(count, 0) < 4) {} }
            __syncthreads(); y[i] = work[255 - i];
            """,
            "x[::-1]",
        ),
        right(
            "coalesced-group",
            "y[i] = x[i]; if (t % 4 == 0) y[i] = x[i] * cg::coalesced_threads().size() / 8 * (cg::tiled_partition<1>(cg::this_thread_block()).size());",
        ),
    ],
)  # fmt: skip
def test_a_right_kernel_raises_no_alarm(box, body, reference, launch):
    outcome = verify(box, body, reference, launch)
    assert (outcome.code, outcome.only["message"]) == (0, "")


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (
            'asm volatile("vadd.u32.u32.u32 %0, %0, %0;" : "+r"(count[i % 8]));',
            "vadd.u32.u32.u32",
        ),
        ("*(volatile float**)work = (float*)malloc(4);", "call.uni malloc"),
    ],
)
def test_a_missing_instruction_is_not_run(box, body, name):
    outcome = verify(box, f"y[i] = x[i];\n{body}")
    assert (outcome.code, outcome.only["status"]) == (3, "not_run")
    assert outcome.only["message"].startswith(
        f"k.cu:{FIRST_LINE + 1}:1: error: the CPU device lacks the instruction `{name}`"
    )


def test_a_fault_is_placed_on_the_templates_line_with_the_other_access(box):
    box.kernel(
        """
        __global__ void k(float* y) {
        {% for i in range(9) %}
          y[{{ i }} + 9 * blockIdx.x] = 0;
        {% endfor %}
          atomicAdd(y, blockIdx.x);
        }
        """,
        'args = ["y: out f32[18]"]\nlaunch = { grid = 2, block = 1 }\nreference = { y = "np.arange(18) == 0" }',
    )
    assert box.run("verify", "k.toml", "--device", "cpu").out.splitlines()[:5] == [
        "fail     k sm_90  ",
        "         k.cu.j2:5:3: error: in `k`, thread (0, 0, 0) of block (1, 0, 0) updates 4 byte(s) at element 0 of `y` (f32[18]), in a race with a write by thread (0, 0, 0) of block (0, 0, 0): no fence and atomic orders the two accesses",
        "               atomicAdd(y, blockIdx.x);",
        "               ^^^^^^^^^^^^^^^^^^^^^^^^^",
        "         the other is at k.cu.j2:3:3",
    ]
