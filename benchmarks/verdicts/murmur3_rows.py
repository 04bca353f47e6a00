import numpy as np

MASK = 0xFFFFFFFF


def rotl(x, r):
    return (x << r | x >> (32 - r)) & MASK


def hash_bytes(data, h):
    for i in range(0, len(data), 4):
        k = int.from_bytes(data[i : i + 4], "little")
        h ^= rotl(k * 0xCC9E2D51 & MASK, 15) * 0x1B873593 & MASK
        if i + 4 <= len(data):
            h = (rotl(h, 13) * 5 + 0xE6546B64) & MASK
    h ^= len(data)
    h = (h ^ h >> 16) * 0x85EBCA6B & MASK
    h = (h ^ h >> 13) * 0xC2B2AE35 & MASK
    return h ^ h >> 16


def murmur3(keys, seed):
    return np.array(
        [hash_bytes(row.astype(np.uint8).tobytes(), int(seed)) for row in keys], np.uint32
    )
