import math

import numpy as np


def potential(r):
    return 4 * (r**-12 - r**-6)


def forces(pos, box, cutoff):
    n = len(pos)
    force, energy = np.zeros((n, 3)), np.zeros(n)
    for i in range(n):
        for j in range(i + 1, n):
            d = (pos[i] - pos[j] + box / 2) % box - box / 2
            r = math.sqrt(d @ d)
            if r < cutoff:
                f = 24 * (2 * r**-13 - r**-7) * d / r
                force[i] += f
                force[j] -= f
                energy[[i, j]] += (potential(r) - potential(cutoff)) / 2
    return {"force": force, "energy": energy}
