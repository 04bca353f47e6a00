"""The reference of attention, and of the recipes that extend it with formulas of their own."""

import numpy as np


def reference(q, k, v, scale, mask, score_mod=None):
    """It takes one head at a time, since all the scores of a long sequence would fill memory."""
    batch, heads, q_len, d = q.shape
    kv_heads, kv_len = k.shape[1:3]
    row, key = np.ogrid[:q_len, :kv_len]
    out = np.zeros(q.shape)
    lse = np.zeros(q.shape[:3])
    for sequence, head in np.ndindex(batch, heads):
        kv = sequence, head // (heads // kv_heads)
        place = {"sequence": sequence, "head": head, "query": row + kv_len - q_len, "key": key}
        scores = q[sequence, head] @ k[kv].T * (scale or d**-0.5)
        if score_mod:
            scores = score_mod(score=scores, **place) + np.zeros(scores.shape)
        scores = np.where(mask(**place), scores, -np.inf)
        top = scores.max(1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = weights.sum(1, keepdims=True)
        out[sequence, head] = weights / np.where(total == 0, 1, total) @ v[kv]
        lse[sequence, head] = (top + np.log(total))[:, 0]
    return out, lse
