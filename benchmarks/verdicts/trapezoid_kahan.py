import math

import numpy as np


def integrate(y, t):
    samples, channels = y.shape
    area = np.zeros(channels)
    for c in range(channels):
        area[c] = math.fsum(
            (t[i + 1] - t[i]) * (y[i, c] + y[i + 1, c]) / 2 for i in range(samples - 1)
        )
    return area
