"""The reference of attention_decode, and its data."""

import numpy as np

MOST_KEYS = 600  # in a sequence of the default data, however wide its table is


def reference(q, k, v, block_table, lengths, scale):
    batch, heads, d = q.shape
    kv_heads = k.shape[2]
    out = np.zeros((batch, heads, d))
    lse = np.full((batch, heads), -np.inf)
    for sequence in np.flatnonzero(lengths > 0):
        entry, token = np.divmod(np.arange(lengths[sequence]), k.shape[1])
        page = block_table[sequence, entry]
        keys, values = (cache[page, token].transpose(1, 0, 2) for cache in (k, v))
        queries = q[sequence].reshape(kv_heads, -1, d)
        scores = queries @ keys.transpose(0, 2, 1) * (scale or d**-0.5)
        top = scores.max(-1, keepdims=True)
        weights = np.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        out[sequence] = (weights / total @ values).reshape(heads, d)
        lse[sequence] = (top + np.log(total)).reshape(heads)
    return out, lse


# A case's inputs are made in order, and the cache comes before the table and the lengths that say
# which of its entries are unused. So those two depend only on the sizes.


def lengths(batch, pages, page_size, max_pages):
    """The first sequence is about as long as any may be, and the third is empty."""
    most = min(max_pages * page_size, MOST_KEYS) if pages else 0
    drawn = np.random.default_rng([batch, most]).integers(most + 1, size=batch)
    drawn[:1] = most - most % 3
    drawn[2:3] = 0
    return drawn


def block_table(batch, pages, page_size, max_pages):
    """The pages are shuffled, and shared if there are too few. Unused entries are wild."""
    rng = np.random.default_rng([batch, pages, max_pages])
    table = rng.choice([-(2**31), -1, 2**31 - 1], (batch, max_pages))
    is_used = (
        page_size * np.arange(max_pages) < lengths(batch, pages, page_size, max_pages)[:, None]
    )
    table[is_used] = np.resize(rng.permutation(pages), is_used.sum())
    return table


def cache(rng, shape, batch, max_pages):
    """The entries that some sequence has are normal values, and all others are NaN."""
    pages, page_size = shape[:2]
    sizes = batch, pages, page_size, max_pages
    is_used = np.zeros((pages, page_size, 1, 1), bool)
    for row, length in zip(block_table(*sizes), lengths(*sizes), strict=True):
        entry, token = np.divmod(np.arange(length), page_size)
        is_used[row[entry], token] = True
    return np.where(is_used, rng.standard_normal(shape), np.nan)
