"""The wmma API as kernels use it: a tiled product on either device, and what the CPU finds."""

import pytest

PRODUCT = """
    #include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void k(const half* a, const half* b, float* c) {
      __shared__ __align__(32) half tile[32][16 + 8];
      __shared__ __align__(32) float staged[2][16][16];
      const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
      fragment<matrix_a, 16, 16, 16, half, row_major> fa;
      fragment<matrix_b, 16, 16, 16, half, col_major> fb;
      fragment<accumulator, 16, 16, 16, float> sums;
      fill_fragment(sums, 0);
      for (int step = 0; step < 48; step += 16) {
        for (int i = threadIdx.x; i < 512; i += 64) tile[i / 16][i % 16] = a[i / 16 * 48 + step + i % 16];
        __syncthreads();
        load_matrix_sync(fa, tile[16 * warp], 24);
        load_matrix_sync(fb, b + step, 48);
        mma_sync(sums, fa, fb, sums);
        __syncthreads();
      }
      // Each element gains the number of its row.
      for (int i = 0; i < 8; ++i) sums.x[i] += lane / 4 + i % 4 / 2 * 8;
      store_matrix_sync(staged[warp][0], sums, 16, mem_row_major);
      for (int i = lane; i < 256; i += 32) c[256 * warp + i] = staged[warp][i / 16][i % 16];
    }
"""
RECIPE = """
    args = ["a: f16[32, 48]", "b: f16[16, 48]", "c: out f32[32, 16]"]
    launch = { grid = 1, block = 64 }
    reference = { c = "a @ b.T + np.arange(32)[:, None] % 16" }
    cases = [{ a = "rng.integers(-9, 9, shape)", b = "rng.integers(-9, 9, shape)" }]
"""


def test_a_product_that_indexes_its_fragment_passes(box, device):
    box.kernel(PRODUCT, RECIPE, source="k.cu")
    outcome = box.json("verify", "k.toml", "--device", device, "--no-edges")
    assert outcome.statuses == ["pass"], outcome.out


def test_a_long_product_of_one_sign_needs_no_tolerance(box, device):
    """Tensor cores truncate, so this error grows with the length and not with its root."""
    recipe = """
        args = ["a: f16[32, 496]", "b: f16[16, 496]", "c: out f32[32, 16]"]
        launch = { grid = 1, block = 64 }
        reference = { c = "a @ b.T + np.arange(32)[:, None] % 16" }
        cases = [{ a = "positive", b = ["positive", "negative"] }]
    """
    box.kernel(PRODUCT.replace("48", "496"), recipe, source="k.cu")
    outcome = box.json("verify", "k.toml", "--device", device, "--no-edges")
    assert outcome.statuses == ["pass", "pass"], outcome.out


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("warp], 24)", "warp], 20)", "a matrix which is misaligned"),
        ("b + step", "b + step + lane / 16 * 16", "differs from that of its warp's lane 0"),
        ("b + step, 48", "b + step, 64", "past the end of `b`"),
    ],
)
def test_faults_are_found(box, old, new, said):
    box.kernel(PRODUCT.replace(old, new), RECIPE, source="k.cu")
    outcome = box.json("verify", "k.toml", "--device", "cpu", "--no-edges")
    assert outcome.statuses == ["fail"]
    assert said in outcome.only["message"]
