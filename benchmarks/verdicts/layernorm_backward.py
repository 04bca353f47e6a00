import numpy as np


def backward(dy, x, gamma, eps):
    n = x.shape[1]
    centred = x - x.mean(axis=1, keepdims=True)
    var = x.var(axis=1, keepdims=True) + eps
    dnorm = dy * gamma
    dvar = np.sum(dnorm * centred * -0.5 * var**-1.5, axis=1, keepdims=True)
    dmean = np.sum(-dnorm / np.sqrt(var), axis=1, keepdims=True)
    dx = dnorm / np.sqrt(var) + dvar * 2 * centred / n + dmean / n
    return dx, np.sum(dy * centred / np.sqrt(var), axis=0), dy.sum(axis=0)
