import numpy as np


def recur(gate, x):
    keep = 1 / (1 + np.exp(-gate))
    h = np.zeros_like(x)
    state = np.zeros(x.shape[1])
    for t in range(len(x)):
        state = keep[t] * state + (1 - keep[t]) * x[t]
        h[t] = state
    return h
