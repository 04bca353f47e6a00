import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(x_gates, w_hh, h, c):
    i, f, g, o = np.split(x_gates + h @ w_hh.T, 4, axis=1)
    c_next = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return {"h": sigmoid(o) * np.tanh(c_next), "c": c_next}
