import numpy as np


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def causal(q, k, v, length):
    return softmax(np.where(np.tri(length, dtype=bool), q @ k.T / 4, -np.inf)) @ v


def decode(q, k, v):
    return np.einsum("ht,htd->hd", softmax(np.einsum("hd,htd->ht", q, k) / np.sqrt(32)), v)
