import numpy as np


def scan(u, delta, A, B, C, D):
    dt = np.logaddexp(0, delta)
    decay = np.exp(np.einsum("ld,dn->ldn", dt, A))
    drive = np.einsum("ld,ln,ld->ldn", dt, B, u)
    state = np.zeros(A.shape)
    ys = []
    for t in range(len(u)):
        state = decay[t] * state + drive[t]
        ys.append(state @ C[t])
    return np.stack(ys) + u * D
