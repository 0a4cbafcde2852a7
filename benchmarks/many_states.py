"""Problems with many states, whose value is known at a start; and least-squares Monte Carlo."""

import itertools

import numpy as np
from scipy import stats

# 95% intervals by Becker, Cheridito and Jentzen, and for two assets a value from a fine grid.
MAX_CALL = {2: (13.9015, 13.9025), 5: (26.138, 26.174), 10: (38.3, 38.367), 50: (69.56, 69.945)}


def lqg_value(start, strength=1.0):
    """By the Cole-Hopf transform. |start + sqrt(2) W_1|^2 / 2 is a non-central chi-square."""
    law = stats.ncx2(len(start), max(np.dot(start, start) / 2, 1e-12))
    x = np.linspace(0, law.ppf(1 - 1e-12), 200_001)
    x, step = (x[1:] + x[:-1]) / 2, x[1]
    return -np.log(law.pdf(x) @ (0.5 + x) ** -strength * step) / strength


def least_squares(n, paths, seed=0):
    """Longstaff and Schwartz's lower bound on `max_call`, and three of its standard errors.

    The steps are exact, the regression is on paths in the money, and fresh paths give the price.
    Its terms suit this payoff: cubics in the three dearest prices, and the next three prices.
    """
    rng, dates, step = np.random.default_rng(seed), 9, 1 / 3

    def dearest(count):
        logs = np.zeros((count // 2 * 2, n), np.float32)
        for _ in range(dates):
            noise = rng.standard_normal((count // 2, n), np.float32)
            logs += (-0.05 - 0.2**2 / 2) * step + 0.2 * step**0.5 * np.vstack([noise, -noise])
            yield np.exp(np.sort(logs, axis=1)[:, :-7:-1].astype(float))

    def terms(x):
        picks = itertools.combinations_with_replacement([1 + 0 * x[:, 0], *x.T[:3]], 3)
        return np.transpose([a * b * c for a, b, c in picks] + [*x.T[3:]])

    def payoff(k, x):
        return np.exp(-0.05 * step * (k + 1)) * 100 * np.maximum(x[:, 0] - 1, 0)

    def stops(k, x):
        return (payoff(k, x) > 0) & (k == dates - 1 or payoff(k, x) > terms(x) @ weights[k])

    prices, weights = list(dearest(paths // 8)), {}
    cash = payoff(dates - 1, prices[-1])
    for k, x in reversed(list(enumerate(prices[:-1]))):
        pays = x[:, 0] > 1
        weights[k] = np.linalg.lstsq(terms(x[pays]), cash[pays])[0]
        cash = np.where(stops(k, x), payoff(k, x), cash)
    pairs = []
    for count in np.diff([*range(0, paths, 2**15), paths]):
        cash = 0
        for k, x in enumerate(dearest(count)):
            cash = np.where((cash == 0) & stops(k, x), payoff(k, x), cash)
        pairs.append(cash.reshape(2, -1).mean(axis=0))
    pairs = np.concatenate(pairs)
    return float(pairs.mean()), float(3 * pairs.std() / len(pairs) ** 0.5)
