import numpy as np


def gelu_backward(inp, dout):
    s = np.sqrt(2 / np.pi)
    t = np.tanh(s * (inp + 0.044715 * inp**3))
    return dout * (0.5 * (1 + t) + 0.5 * inp * (1 - t * t) * s * (1 + 3 * 0.044715 * inp**2))
