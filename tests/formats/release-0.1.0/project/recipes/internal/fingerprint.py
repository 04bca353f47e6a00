import numpy as np


def mix(x):
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def reference(bytes):
    words = np.pad(bytes, (0, -bytes.size % 8)).view(np.uint64)
    places = np.arange(1, bytes.size + 1, 8, dtype=np.uint64)
    return mix(words + mix(places)).sum(dtype=np.uint64)
