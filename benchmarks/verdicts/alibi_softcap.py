import numpy as np


def probabilities(scores, scale, cap):
    heads, length, _ = scores.shape
    slopes = (2 ** (-8 / heads)) ** np.arange(1, heads + 1)
    relative = np.arange(length)[None, :] - np.arange(length)[:, None]
    logits = np.tanh(scores * scale / cap) * cap + slopes[:, None, None] * relative
    logits[:, relative > 0] = -np.inf
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
