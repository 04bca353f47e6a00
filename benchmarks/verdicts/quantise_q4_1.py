import numpy as np


def quantise(x):
    x = x.astype(np.float32)  # The format is defined by float32 arithmetic.
    low = x.min(1, keepdims=True)
    d = (x.max(1, keepdims=True) - low) / np.float32(15)
    steps = np.where(d != 0, (x - low) / np.where(d != 0, d, np.float32(1)), 0)
    q = np.minimum(15, np.floor(steps.astype(np.float64) + 0.5)).astype(np.uint8)
    return {"qs": q[:, :16] | (q[:, 16:] << 4), "scale": d[:, 0], "offset": low[:, 0]}
