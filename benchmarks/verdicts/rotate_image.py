import math

import numpy as np


def rotate(src, degrees):
    h, w = src.shape
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    dst = np.zeros((h, w))
    for i in range(h):
        for j in range(w):
            u, v = j - (w - 1) / 2, i - (h - 1) / 2
            x = cos * u + sin * v + (w - 1) / 2
            y = cos * v - sin * u + (h - 1) / 2
            for p in (math.floor(y), math.floor(y) + 1):
                for q in (math.floor(x), math.floor(x) + 1):
                    if 0 <= p < h and 0 <= q < w:
                        dst[i, j] += src[p, q] * (1 - abs(y - p)) * (1 - abs(x - q))
    return dst
