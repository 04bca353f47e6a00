"""Conversions to and from e4m3 and e5m2, compared bit for bit with ml_dtypes."""

import pytest

KERNEL = """
    #include <cuda_fp8.h>
    using Fp8 = __nv_fp8_FORMAT;
    using Fp8x2 = __nv_fp8x2_FORMAT;

    // Each thread converts a pair of values in each way, and fills its place in a row for each.
    __global__ void k(const float2* x, const __half2* h, unsigned short* narrow, unsigned* wide) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x, row = gridDim.x * blockDim.x;
      const float2 floats = x[i];
      const unsigned halves = reinterpret_cast<const unsigned*>(h)[i];
      narrow[i] = Fp8x2(floats).__x;
      narrow[row + i] = Fp8(floats.x).__x | Fp8(floats.y).__x << 8;
      narrow[2 * row + i] = Fp8x2(h[i]).__x;
      asm("cvt.rn.satfinite.relu.FORMATx2.f32 %0, %1, %2;"
          : "=h"(narrow[3 * row + i]) : "f"(floats.y), "f"(floats.x));
      asm("cvt.rn.satfinite.relu.FORMATx2.f16x2 %0, %1;"
          : "=h"(narrow[4 * row + i]) : "r"(halves));

      if (i >= 256) return;
      Fp8x2 codes;
      codes.__x = i | (255 - i) << 8;
      reinterpret_cast<__half2*>(wide)[i] = __half2(codes);
      asm("cvt.rn.relu.f16x2.FORMATx2 %0, %1;" : "=r"(wide[256 + i]) : "h"(codes.__x));
    }
"""
REFERENCE = """
    import ml_dtypes
    import numpy as np

    FP8 = ml_dtypes.{dtype}
    CODES = np.arange(256, dtype=np.uint8).view(FP8)

    def edge_values(dtype):
        # Every fp8 value, every tie between two, and the next `dtype` on each side of those.
        exact = np.unique(abs(CODES.astype(dtype)))
        exact = exact[np.isfinite(exact)]
        first_overflow = exact[-1] + (exact[-1] - exact[-2]) / 2
        ties = exact[:-1] + np.diff(exact) / 2
        points = np.array([*exact, *ties, first_overflow], dtype)
        below, above = np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf))
        values = np.array([*points, *below, *above, np.finfo(dtype).max, np.inf, np.nan], dtype)
        assert 2 * len(values) <= 2048
        return np.resize(np.concatenate([values, -values]), 2048)

    def x():
        return edge_values(np.float32)

    def h():
        return edge_values(np.float16)

    def relu(values):
        return np.where(values <= 0, np.zeros_like(values), values)

    def to_fp8(values):
        largest = float(ml_dtypes.finfo(FP8).max)
        codes = np.clip(values, -largest, largest).astype(FP8).view(np.uint8)
        return np.where(np.isnan(values), np.uint8(0x7F), codes).view(np.uint16)

    def to_f16(values):
        return np.where(np.isnan(values), np.uint16(0x7FFF), values.view(np.uint16)).view(np.uint32)

    def narrow():
        return np.stack([to_fp8(values) for values in (x(), x(), h(), relu(x()), relu(h()))])

    def wide():
        pairs = np.stack([CODES, CODES[::-1]], axis=1).astype(np.float16).ravel()
        return np.stack([to_f16(pairs), to_f16(relu(pairs))])
"""


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2")])
def test_every_code_tie_overflow_subnormal_and_nan(box, device, name, dtype):
    box.write("ref.py", REFERENCE.format(dtype=dtype))
    box.kernel(
        KERNEL.replace("FORMAT", name),
        """
        args = ["x: f32[2048]", "h: f16[2048]", "narrow: out u16[5, 1024]", "wide: out u32[2, 256]"]
        launch = { grid = 4, block = 256 }
        cases = [{ x = "ref.py:x", h = "ref.py:h" }]
        reference = { narrow = "ref.py:narrow", wide = "ref.py:wide" }
        """,
        "k.cu",
    )
    outcome = box.run("verify", "k.toml", "--device", device)
    assert outcome.code == 0, outcome.out + outcome.err
