import numpy as np


def attend(q, k_cache, v_cache, page_table, seq_lens, heads, kv_heads):
    o = np.zeros(q.shape)
    for s, length in enumerate(seq_lens):
        k, v = (
            np.repeat(
                cache[page_table[s]].reshape(-1, kv_heads, 64)[:length], heads // kv_heads, axis=1
            )
            for cache in (k_cache, v_cache)
        )
        scores = np.einsum("hd,thd->ht", q[s], k) / 8
        p = np.exp(scores - scores.max(1, keepdims=True))
        o[s] = np.einsum("ht,thd->hd", p / p.sum(1, keepdims=True), v)
    return o
