def write(key, value, key_cache, value_cache, slot, page_size):
    key_cache, value_cache = key_cache.copy(), value_cache.copy()
    for token, s in enumerate(slot):
        if s >= 0:
            key_cache[s // page_size, :, s % page_size, :] = key[token]
            value_cache[s // page_size, :, :, s % page_size] = value[token]
    return {"key_cache": key_cache, "value_cache": value_cache}
