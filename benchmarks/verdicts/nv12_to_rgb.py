import numpy as np

MATRIX = np.array(
    [[1.164383, 0, 1.596027], [1.164383, -0.391762, -0.812968], [1.164383, 2.017232, 0]]
)


def convert(luma, chroma):
    uv = chroma.repeat(2, axis=0).repeat(2, axis=1)
    yuv = np.dstack([luma, uv]).astype(np.float64) - [16, 128, 128]
    return np.clip(np.round(yuv @ MATRIX.T), 0, 255).astype(np.uint8)
