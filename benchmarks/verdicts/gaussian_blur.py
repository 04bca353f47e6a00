import numpy as np


def blur(src, radius, sigma):
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    taps /= taps.sum()
    out = np.pad(src, radius, mode="edge")
    for axis in (0, 1):
        out = np.apply_along_axis(np.convolve, axis, out, taps, mode="valid")
    return out
