"""The reference of cache_append."""


def appended(cache, new, slots):
    pages, page_size = cache.shape[:2]
    exists = (slots >= 0) & (slots < pages * page_size)
    cache[slots[exists] // page_size, slots[exists] % page_size] = new[exists]
    return cache


def appended_keys(k_cache, k, slots):
    return appended(k_cache, k, slots)


def appended_values(v_cache, v, slots):
    return appended(v_cache, v, slots)
