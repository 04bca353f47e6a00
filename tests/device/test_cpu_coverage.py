"""Ordinary CUDA, as both compilers emit it, on the CPU device and on a GPU."""

import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from kbuild.base.errors import CannotRun
from kbuild.build.ptx.parser import parse_ptx
from kbuild.device.emulator.translate import translate

LANGUAGE = """
    #include <cstdio>
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    __constant__ float scales[3] = {0.5f, 2, -3};
    __device__ int table[4] = {3, 1, 4, 1};
    __device__ int* const second = &table[1];
    struct Big { float part[6]; char tag; };
    __device__ __noinline__ float pick(Big big, int i) { return big.part[i % 6] + big.tag; }
    __device__ __noinline__ Big make(float x) { return {{x, 2 * x, 3 * x, 4 * x, 5 * x, 6 * x}, 2}; }
    __device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
    __device__ __noinline__ float twice(float x) { return 2 * x; }
    __device__ __noinline__ float square(float x) { return x * x; }
    __device__ float (*const steps[])(float) = {twice, square};
    __device__ __noinline__ void put(float* anywhere, float x) { *anywhere = x; }

    __global__ void k(const float* x, float* y, int n) {
      __shared__ float tile[32];
      const int i = threadIdx.x;
      const float v = x[i];
      float mine;
      put(&mine, v), put(tile + i, v), put(y + i, v);
      y[32 + i] = mine + tile[i] * scales[i % 3] + table[i % 4] + *second;
      y[64 + i] = pick(make(v), i) + fibonacci(i % 9) + steps[i % 2](v);
      y[96 + i] = sinf(v * 1e6f * (i == 99)) + expf(v) + log1pf(v * v) + erff(v) + powf(fabsf(v), 1.5f);
      y[128 + i] = sin(double(v) * 1e7) + cbrt(double(v)) + sqrt(fabs(double(v))) + 1 / double(v);
      y[160 + i] = float(__hmax(__half(v), __half(0))) + float(__nv_bfloat16(i) * __nv_bfloat16(2));
      y[192 + i] = ((__int128)i << 70) / ((__int128)n << 68) + 1000000007ll * i % n;
      if (n < 0) printf("never %d", n);
    }
"""
LANGUAGE_REFERENCE = """
    import math
    import numpy as np

    def y(x, n):
        i = np.arange(32)
        return np.concatenate([
            x,
            x + x * np.array([0.5, 2, -3])[i % 3] + np.array([3, 1, 4, 1])[i % 4] + 1,
            x * (i % 6 + 1) + 2 + np.array([0, 1, 1, 2, 3, 5, 8, 13, 21])[i % 9] + np.where(i % 2, x * x, 2 * x),
            np.exp(x) + np.log1p(x * x) + np.vectorize(math.erf)(x) + abs(x) ** 1.5,
            np.sin(x * 1e7) + np.cbrt(x) + np.sqrt(abs(x)) + 1 / x,
            np.maximum(x.astype(np.float16), 0) + 2.0 * i,
            4 * i // n + 1000000007 * i % n,
        ])
"""


@pytest.mark.parametrize(("compiler", "flags"), [("nvcc", []), ("nvrtc", []), ("nvcc", ["-G"])])
def test_calls_memory_spaces_and_the_maths_library(box, device, compiler, flags):
    box.write("ref.py", LANGUAGE_REFERENCE)
    box.kernel(
        LANGUAGE if compiler == "nvcc" else LANGUAGE.replace("#include <cstdio>", ""),
        f"""
        args = ["x: f32[32]", "y: out f32[224]", "n: i32"]
        launch = {{ grid = 1, block = 32 }}
        reference = {{ y = "ref.py:y" }}
        cases = [{{ n = 7 }}]
        flags = {flags}
        """,
        "k.cu",
    )
    outcome = box.run("verify", "k.toml", "--device", device, "--compiler", compiler)
    assert outcome.code == 0, outcome.out + outcome.err


def test_cub_and_cooperative_groups(box, device):
    box.kernel(
        """
        #include <cooperative_groups.h>
        #include <cooperative_groups/reduce.h>
        #include <cub/block/block_radix_sort.cuh>
        #include <cub/block/block_reduce.cuh>
        #include <cub/block/block_scan.cuh>
        namespace cg = cooperative_groups;
        __global__ void k(const int* x, int* sorted, int* running, int* sums) {
          using Sort = cub::BlockRadixSort<int, 128, 2>;
          using Scan = cub::BlockScan<int, 128>;
          using Reduce = cub::BlockReduce<int, 128>;
          __shared__ union { Sort::TempStorage sort; Scan::TempStorage scan; Reduce::TempStorage reduce; } temp;
          const int t = threadIdx.x;
          int keys[] = {x[2 * t], x[2 * t + 1]};
          Sort(temp.sort).Sort(keys);
          sorted[2 * t] = keys[0], sorted[2 * t + 1] = keys[1];
          __syncthreads();
          Scan(temp.scan).InclusiveSum(x[t], running[t]);
          __syncthreads();
          const int total = Reduce(temp.reduce).Sum(x[t]);
          const int eighth = cg::reduce(cg::tiled_partition<16>(cg::this_thread_block()), x[t], cg::plus<int>());
          if (t == 0) sums[8] = total;
          if (t % 16 == 0) sums[t / 16] = eighth;
        }
        """,
        """
        args = ["x: i32[256]", "sorted: out i32[256]", "running: out i32[128]", "sums: out i32[9]"]
        launch = { grid = 1, block = 128 }
        [reference]
        sorted = "np.sort(x)"
        running = "np.cumsum(x[:128])"
        sums = "[*x[:128].reshape(8, 16).sum(1), x[:128].sum()]"
        """,
        "k.cu",
    )
    outcome = box.run("verify", "k.toml", "--device", device)
    assert outcome.code == 0, outcome.out + outcome.err


def test_a_tensor_core_tile(box, device):
    box.kernel(
        """
        __global__ void k(const __half* a, const __half* b, float* c) {
          __shared__ __align__(16) __half tile[24][16];
          const int t = threadIdx.x;
          const unsigned base = __cvta_generic_to_shared(tile);
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(base + 16 * t), "l"(a + 8 * t));
          if (t < 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(base + 512 + 16 * t), "l"(b + 8 * t));
          asm volatile("cp.async.wait_all;" ::: "memory");
          __syncwarp();
          unsigned f[6];
          float d[4] = {};
          asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                       : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(base + t % 16 * 32 + t / 16 * 16));
          asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                       : "=r"(f[4]), "=r"(f[5]) : "r"(base + 512 + t % 8 * 32 + t / 8 % 2 * 16));
          asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                       : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3]), "r"(f[4]), "r"(f[5]));
          for (int i = 0; i < 4; ++i) c[(t / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = d[i];
        }
        """,
        'args = ["a: f16[16, 16]", "b: f16[8, 16]", "c: out f32[16, 8]"]\nlaunch = { grid = 1, block = 32 }\nreference = { c = "a @ b.T" }',
    )
    outcome = box.run("verify", "k.toml", "--device", device)
    assert outcome.code == 0, outcome.out + outcome.err


def test_three_axes_of_blocks_and_threads(box, device):
    box.kernel(
        """
        __global__ void k(int* y) {
          const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
          const int i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
          y[i] = i + __syncthreads_count(threadIdx.x == 0);
        }
        """,
        'args = ["y: out i32[24 * 105]"]\nlaunch = { grid = [2, 4, 3], block = [5, 3, 7], cluster = [2, 2] }\nreference = { y = "np.arange(24 * 105) + 21" }',
    )
    assert box.json("verify", "k.toml", "--device", device).statuses == ["pass"]


def test_fibers_work_without_the_x86_switch(box, monkeypatch, unoptimised_cxx):
    box.examples()
    monkeypatch.setenv("CXX", f"{unoptimised_cxx} -DKB_PORTABLE_FIBERS")
    assert box.json("verify", "dot.toml", "--device", "cpu", "--set", "n=1000").statuses == ["pass"]


@pytest.mark.own_cache
def test_damaged_host_code_is_built_again(box):
    box.examples()
    command = ("verify", "saxpy.toml", "--device", "cpu", "--set", "n=5")
    known = set((box.cache / "v1/host").iterdir())
    assert box.run(*command).code == 0
    (library,) = set((box.cache / "v1/host").iterdir()) - known
    whole = library.read_bytes()
    library.write_bytes(whole[: len(whole) // 2])
    assert (box.run(*command).code, len(library.read_bytes())) == (0, len(whole))


def test_without_a_host_compiler_nothing_passes(box, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    outcome = box.json("verify", "saxpy", "--device", "cpu")
    assert (outcome.code, set(outcome.statuses)) == (3, {"not_run"})
    assert "install g++" in outcome.err


SAMPLE = (ROOT / "tests/support/recorded/sample.ptx").read_text()
PIECES = [
    "",
    *'{}[]();,:@!|<>=+-."\n0%_',
    "//",
    "/*",
    ".reg",
    ".loc 1",
    ".v4",
    ".b8",
    ".f16x2",
    "0f",
    "9" * 30,
    "1e999",
    "1.5",
    "call",
    "%r1",
    "\u0663",
]


def test_the_sample_translates():
    module = parse_ptx(SAMPLE)
    assert "kb_unsupported" not in translate(module, ["k"]).source


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(st.integers(0, len(SAMPLE)), st.integers(0, 12), st.sampled_from(PIECES)),
        min_size=1,
        max_size=4,
    )
)
def test_damaged_ptx_translates_or_is_refused(edits):
    text = SAMPLE
    for place, length, piece in edits:
        text = text[:place] + piece + text[place + length :]
    try:
        translation = translate(parse_ptx(text), ["k"])
        short = [
            v
            for v in translation.address_map.variables
            if len(translation.address_map.initial_bytes(v)) < v.size
        ]
    except CannotRun as refusal:
        assert "PTX" in refusal.message
    else:
        assert translation.source.count("{") == translation.source.count("}")
        assert not short
