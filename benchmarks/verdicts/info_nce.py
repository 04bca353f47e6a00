import numpy as np


def normalise(x):
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-8)


def info_nce(queries, keys, temperature):
    logits = normalise(queries) @ normalise(keys).T / temperature
    e = np.exp(logits - logits.max(axis=1, keepdims=True))
    return -np.log(np.diag(e) / e.sum(axis=1))
