import numpy as np


def rope(x, position, h):
    angle = position[:, None, None] * 10000.0 ** (-np.arange(h) / h)
    cos, sin = np.cos(angle), np.sin(angle)
    first, second = x[..., :h], x[..., h:]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
