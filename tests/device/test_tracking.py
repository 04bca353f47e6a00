"""Tracking undefined values stays exact where it takes short cuts."""

import pytest
from on_cpu import line_of, run_on_cpu

from kbuild.build.ptx.parser import parse_ptx
from kbuild.device.emulator.shared_variables import variable_numbers
from kbuild.device.protocol import KernelFault

PTX = """
.version 8.0
.target sm_90
.address_size 64
.visible .entry k() {
  .reg .b32 %first, %second, %third, %guarded, %carried, %later;
  .reg .pred %p;
again:
  mov.u32 %first, 1;
  add.u32 %second, %first, 1;
  add.u32 %third, %second, 1;
  setp.eq.u32 %p, %third, 0;
  @%p mov.u32 %guarded, 1;
  add.u32 %carried, %carried, %guarded;
  mov.u32 %later, 2;
  @%p bra again;
  add.u32 %later, %later, 1;
  ret;
}
"""


def test_only_registers_that_live_within_a_basic_block_share_a_variable():
    numbers = variable_numbers(parse_ptx(PTX).functions["k"])
    assert numbers.pop("%third") == numbers["%first"]
    assert len(set(numbers.values())) == len(numbers) == 6


TWO_KERNELS = """
__global__ void first(const float* x, float* work) {
  __shared__ float s[2];
  s[threadIdx.x] = 1;
  work[0] = s[x[0] > 0 ? 0 : 1];
}
__global__ void second(const float* work, float* y, int at) {
  const volatile float* both = work;
  const float written = both[0], unwritten = both[1];
  y[0] = at ? unwritten : written;
}
"""


def test_a_later_run_may_have_to_track_an_earlier_launch(box):
    recipe = """
        compiler = "nvrtc"
        args = ["x: f32[1]", "y: out f32[1]", "at: i32"]
        scratch = ["work: f32[2]"]
        data = { x = "ones" }
        launch = [
          { call = "first(x, work)", grid = 1, block = 1 },
          { call = "second(work, y, at)", grid = 1, block = 1 },
        ]"""
    box.kernel(TWO_KERNELS, recipe, "k.cu")
    run = run_on_cpu(box, {"at": 0})
    assert run.fault is None
    run.session.write("x", -run.inputs["x"])
    with pytest.raises(KernelFault, match=r"in `first`, .* byte 4 of the shared array `s`"):
        run.session.run(10)


# The last of A's 64 rows is never written. The second product reads only zeros.
PRODUCT = """\
__device__ void multiply(float (&d)[4], const void* a, const void* b, int accumulates) {
  const auto descriptor = [](const void* tile) {
    return __cvta_generic_to_shared(tile) >> 4 | 8ull << 16 | 16ull << 32;
  };
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %6, 0; wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, p, 1, 1, 0, 0;"
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "l"(descriptor(a)), "l"(descriptor(b)), "r"(accumulates) : "memory");
}
__global__ void k(float* y, int rows, int accumulates) {
  __shared__ __align__(128) int4 a[128], zeros[128];
  const int t = threadIdx.x, row = t / 32 * 16 + t % 32 / 4 + 8;
  zeros[t] = {};
  if (t / 16 * 8 + t % 8 < 63) a[t] = {};
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  float d[4] = {};
  multiply(d, a, zeros, 0);
  multiply(d, zeros, zeros, accumulates);
  y[t] = row < rows ? d[2] : 0;
}
"""


@pytest.mark.parametrize(
    ("rows", "accumulates", "is_used"), [(63, 1, False), (64, 1, True), (64, 0, False)]
)
def test_an_undefined_row_stays_in_its_own_sums_of_wgmma(box, rows, accumulates, is_used):
    recipe = """
        arch = "sm_90a"
        compiler = "nvrtc"
        args = ["y: out f32[128]", "rows: i32", "accumulates: i32"]
        launch = { grid = 1, block = 128 }
        reference = { y = "np.zeros(128)" }"""
    box.kernel(PRODUCT, recipe, "k.cu")
    settings = (f"--set=rows={rows}", f"--set=accumulates={accumulates}")
    result = box.json("verify", "k.toml", "--device", "cpu", "--no-edges", *settings).only
    assert result["status"] == ("fail" if is_used else "pass"), result
    if is_used:
        assert "of the shared array `a`, which nothing has written" in result["message"]
        assert f"of `y` (f32[128]), at k.cu:{line_of(PRODUCT, 'y[t] =')}" in result["message"]
