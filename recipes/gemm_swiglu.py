import numpy as np


def reference(a, b, bias):
    x = a @ b.T if bias is None else a @ b.T + bias
    pairs = x.reshape(len(a), len(b) // 16, 2, 8)
    gate, up = pairs[:, :, 0], pairs[:, :, 1]
    return (gate / (1 + np.exp(-gate)) * up).reshape(len(a), len(b) // 2)
