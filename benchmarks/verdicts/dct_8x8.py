import math

import numpy as np


def dct(image):
    c = np.zeros((8, 8))
    for u in range(8):
        for x in range(8):
            c[u, x] = math.sqrt((1 if u == 0 else 2) / 8) * math.cos(math.pi * (x + 0.5) * u / 8)
    h, w = image.shape
    tiles = image.reshape(h // 8, 8, w // 8, 8)
    return np.einsum("uy,aybx,vx->aubv", c, tiles, c).reshape(h, w)
