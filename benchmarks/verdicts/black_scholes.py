import math

import numpy as np


def price(spot, strike, years):
    normal_cdf = np.vectorize(lambda d: 0.5 * math.erfc(-d / math.sqrt(2)))
    spread = 0.3 * np.sqrt(years)
    d1 = (np.log(spot / strike) + (0.02 + 0.045) * years) / spread
    return spot * normal_cdf(d1) - strike * np.exp(-0.02 * years) * normal_cdf(d1 - spread)
