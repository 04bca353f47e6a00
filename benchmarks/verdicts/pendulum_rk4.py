import math

import numpy as np


def integrate(theta, omega, steps, dt, damping):
    def f(t, y):
        return np.array([y[1], 0.5 * math.cos(t) - np.sin(y[0]) - damping * y[1]])

    y, t = np.array([theta, omega]), 0.0
    for _ in range(steps):
        k1 = dt * f(t, y)
        k2 = dt * f(t + dt / 2, y + k1 / 2)
        k3 = dt * f(t + dt / 2, y + k2 / 2)
        k4 = dt * f(t + dt, y + k3)
        y = y + (k1 + 2 * k2 + 2 * k3 + k4) / 6
        t += dt
    return y[0], y[1]
