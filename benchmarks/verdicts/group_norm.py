import numpy as np


def group_norm(x, gamma, beta, groups, eps):
    g = x.reshape(x.shape[0], groups, -1)
    g = (g - g.mean(2, keepdims=True)) / np.sqrt(g.var(2, keepdims=True) + eps)
    return g.reshape(x.shape) * gamma[:, None] + beta[:, None]
